"""Which packages a request updates on one node, and to what. These rules are pure, and the same for apt and dnf."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from slipway_operator.agent.packages.ordering import Order, is_spelt
from slipway_operator.core.errors import BadInput
from slipway_operator.core.packages import ALL, SECURITY, PackageChange, belongs_to_kubernetes, named_in
from slipway_operator.core.text import some

Versions = dict[str, str]


class Installed(NamedTuple):
    version: str
    is_held: bool = False
    is_whole: bool = True
    """False after an install that was cut short."""
    beside: tuple[str, ...] = ()
    """Older versions that are installed too, as rpm keeps kernels."""


class Offer(NamedTuple):
    versions: list[str]
    """All that the node's repositories have, whatever holds the package."""
    newest: str
    """It leaves out what must be asked for by version, such as a backport. So it may be empty."""
    security: Sequence[str] = ()
    """The versions that came as security updates."""


class Resolved(NamedTuple):
    """What a package manager would do."""

    versions: Versions
    removed: Sequence[str] = ()
    displaced: Sequence[str] = ()
    """What dnf takes out by itself: a package that is renamed, and the oldest kernel with all that is built for it."""


@dataclass(frozen=True)
class Choice:
    wanted: list[str]
    pins: Mapping[str, str]
    installed: Mapping[str, Installed]
    offers: Mapping[str, Offer]
    order: Order

    @cached_property
    def exact(self) -> Versions:
        """The packages that are named with a version. Only these go past a hold, or back to an older version."""
        return {name: given for name, given in self._named.items() if given}

    def barred(self) -> dict[str, list[str]]:
        """The versions that the package manager must not choose, not even as a dependency."""
        found = {}
        for name, offer in self.offers.items():
            now = self._version(name)
            others = [each for each in offer.versions if each != now]
            if self._is_frozen(name):
                found[name] = others
            elif name in self.pins and name not in self.exact:
                found[name] = [each for each in others if self._is_older(self.pins[name], each)]
        return {name: versions for name, versions in found.items() if versions}

    def targets(self, free: Versions) -> Versions:
        """`free` is what a plain upgrade would do, within the node's holds and `barred`, if it removed nothing."""
        found = {name: version for name, version in free.items() if ALL in self.wanted and name not in self.installed}
        for name in self.installed.keys() - self.exact.keys():
            self._require_pin(name)
            if self._is_due(name):
                version = free.get(name, "")
                if version == self.pins.get(name, version) and self._is_older(self._version(name), version):
                    found[name] = version
                elif name in self._named:
                    raise BadInput(
                        f"{name} is held or pinned at {self._version(name)}, or its update would remove a package "
                        f"or move one that is held. To go past a hold, which stays, name the version: "
                        f"{name}={self.pins.get(name) or self.offers[name].newest}"
                    )
        for name in self._named:
            if (name in self.exact or name not in self.installed) and (version := self._named_version(name)):
                found[name] = version
        return found

    def strays(self, resolved: Resolved) -> Versions:
        """The pins of the dependencies that came out at another version."""
        pinned = resolved.versions.keys() & self.pins.keys() - self.exact.keys()
        return {name: self.pins[name] for name in pinned if resolved.versions[name] != self.pins[name]}

    def changes(self, resolved: Resolved, free: Versions) -> list[PackageChange]:
        """Refuses whatever goes beyond the request."""
        if gone := [*resolved.removed, *filter(self._is_frozen, resolved.displaced)]:
            raise BadInput(f"that would remove {some(gone)}, and Slipway removes no package. Make this change by hand")
        if theirs := list(filter(belongs_to_kubernetes, resolved.versions)):
            raise BadInput(f"that would move {some(theirs)}, which only `slipway upgrade --to` does. Upgrade first")
        for name, pin in self.strays(resolved).items():
            raise BadInput(f"that needs {name} {resolved.versions[name]}, but the first node got {pin}")
        found = [PackageChange(name=name, old=self._version(name), new=new) for name, new in resolved.versions.items()]
        for each in found:
            is_free = not each.old or (each.name in free and self._is_older(each.old, each.new))
            if not is_free and each.name not in self.exact:
                raise BadInput(
                    f"that needs {each.name} moved from {each.old}, past a hold or to an older version. "
                    f"If you want that, name it too: {each.name}={each.new}"
                )
        return sorted(found, key=lambda each: each.name)

    def kept_back(self, changed: Versions) -> list[str]:
        return sorted(filter(self._is_due, self.installed.keys() - changed.keys() - self.exact.keys()))

    def unchanged(self, changed: Versions) -> Versions:
        """A version that is newer than the repositories' is left out, since no other node could get it."""
        return {
            name: self._version(name)
            for name in sorted(self.installed.keys() & self.offers.keys() - changed.keys() - self.pins.keys())
            if self._is_covered(name)
            and not self._is_frozen(name)
            and not self._is_older(max(self.offers[name].versions, key=self.order), self._version(name))
        }

    @cached_property
    def _named(self) -> Versions:
        return named_in(self.wanted)

    def _version(self, name: str) -> str:
        return self.installed[name].version if name in self.installed else ""

    def _is_older(self, one: str, other: str) -> bool:
        return bool(other) and (not one or self.order(one) < self.order(other))

    def _is_frozen(self, name: str) -> bool:
        is_held = name in self.installed and self.installed[name].is_held
        return belongs_to_kubernetes(name) or (is_held and name not in self.exact)

    def _is_covered(self, name: str) -> bool:
        return name in self._named or ALL in self.wanted or SECURITY in self.wanted

    def _is_due(self, name: str) -> bool:
        """Whether the request would update the installed package, if nothing held it."""
        now = self._version(name)
        offer = self.offers.get(name)
        if offer is None or not self._is_older(now, offer.newest):
            return False
        is_urgent = SECURITY in self.wanted and any(self._is_older(now, each) for each in offer.security)
        is_asked = is_urgent or ALL in self.wanted or name in self._named
        return is_asked and self._is_older(now, self.pins.get(name, offer.newest))

    def _require_pin(self, name: str) -> None:
        """A repository may have moved on from a pin, or may not have got there yet."""
        pin = self.pins.get(name, "")
        offer = self.offers.get(name)
        if offer and self._is_older(self._version(name), pin) and pin not in offer.versions:
            lags = self._is_covered(name) and all(self._is_older(each, pin) for each in offer.versions)
            if (lags or self._is_due(name)) and not self._is_frozen(name):
                raise self._lost(name)

    def _named_version(self, name: str) -> str:
        """Empty if the node has what is asked for."""
        given = self._named[name]
        pin = self.pins.get(name, "")
        pin = pin if not given or is_spelt(pin, given) else ""
        have = [self._version(name), *self.installed[name].beside] if name in self.installed else []
        if any(is_spelt(each, given) and not self._is_older(each, pin) for each in have):
            return ""
        if name not in self.offers:
            raise BadInput(f"no repository of this node has a package named {name}. Check the name")
        offer = self.offers[name]
        if pin and pin not in offer.versions:
            raise self._lost(name)
        fitting = [each for each in offer.versions if not given or is_spelt(each, given)]
        if not fitting:
            raise BadInput(f"no repository of this node has {name} {given}. {self._instead(name)}")
        return pin or ("" if given else offer.newest) or max(fitting, key=self.order)

    def _lost(self, name: str) -> BadInput:
        return BadInput(
            f"the first node got {name} {self.pins[name]}, which no repository of this node has. "
            f"{self._instead(name)}. Put that version on the mirror and retry, or cancel and start again"
        )

    def _instead(self, name: str) -> str:
        return f"They have {', '.join(sorted(self.offers[name].versions, key=self.order, reverse=True)[:3])}"
