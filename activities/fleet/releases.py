"""One patch of each minor for the whole fleet, so that later stages get the release that the first one soaked.

Only a member's worker is sure to reach its mirror, so the first check that passes chooses for all.
"""

from collections.abc import Iterable, Sequence

from slipway_operator.activities.fleet.models import FleetTemplate
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, merged
from slipway_operator.core.versions import Version, is_minor


def asked_for(template: FleetTemplate) -> str:
    """The version or the minor of an upgrade, and nothing for any other change."""
    return str(dig(template.spec, "upgrade", "kubernetesVersion", default=""))


def joined(chosen: Iterable[str], offered: Iterable[str]) -> list[str]:
    """What has been chosen stays, and `offered` fills in the other minors."""
    return [str(version) for version in sorted((_by_minor(offered) | _by_minor(chosen)).values())]


def disagree(chosen: Sequence[str], planned: Sequence[str]) -> bool:
    return not set(planned) <= set(joined(chosen, planned))


def target_of(template: FleetTemplate, chosen: Iterable[str]) -> Version | None:
    text = asked_for(template)
    return _by_minor(chosen).get(int(text.split(".")[1])) if is_minor(text) else Version.find(text)


def pinned(template: FleetTemplate, chosen: Sequence[str], running: Version | None) -> tuple[Json, str]:
    """The spec and the `via` for a cluster. Its planner refuses a `via` that the cluster has left behind."""
    if (target := target_of(template, chosen)) is None:
        return template.spec, ""
    named = [each.strip() for each in str(template.options.get("via", "")).split(",") if each.strip()]
    between = range(running.minor + 1, target.minor) if running else ()
    added = [
        str(each) for minor, each in _by_minor(chosen).items() if minor in between and minor not in _by_minor(named)
    ]
    exact = {"upgrade": {"kubernetesVersion": str(target)}} if is_minor(asked_for(template)) else {}
    return merged(template.spec, exact), ",".join([*named, *added])


def in_words(chosen: Sequence[str]) -> list[str]:
    if not chosen:
        return []
    way = f", by way of {', '.join(chosen[:-1])} where it is behind" if chosen[:-1] else ""
    return [f"The release for every cluster is {chosen[-1]}{way}."]


def _by_minor(releases: Iterable[str]) -> dict[int, Version]:
    return {version.minor: version for version in map(Version.find, releases) if version}
