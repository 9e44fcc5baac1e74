"""How people ask for packages and a reboot, and what a node's record keeps of them."""

import base64
import json
import zlib
from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, TypeAdapter

from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import digest
from slipway_operator.core.packages import PackageUpdates, Pins, Wanted
from slipway_operator.core.policy import Flag, Options, Topic
from slipway_operator.core.text import count

PACKAGES_OPTION = "packages"
PINS_OPTION = "package-pins"
MOST_PIN_BYTES = 900_000
PENDING = "pendingPackages"
INSTALLED = "installedPackages"
"""In a node's progress, each of these two holds a PackageNote."""
INSTALL_FAILED = "installFailed"
"""In a node's progress: an attempt has failed, as when the old container runtime had to come back."""
DONE_ALREADY = "doneAlready"
"""In a node's progress: why the stage's own work is needless there, though the visit may not be."""

_MOST_NOTED = 10

Reboots = Literal["", "always", "if-required"]


def pack_pins(pins: Pins) -> str:
    """An object's annotations hold 256 KiB in all, and one system's pins can take 50."""
    return base64.b64encode(zlib.compress(json.dumps(pins, sort_keys=True).encode())).decode()


def unpack_pins(text: str) -> Pins:
    if not text:
        return {}
    try:
        return TypeAdapter(Pins).validate_json(zlib.decompressobj().decompress(base64.b64decode(text), MOST_PIN_BYTES))
    except (ValueError, zlib.error):
        raise ValueError("only a FleetRollout writes this. Remove it") from None


def _readable(text: str) -> str:
    unpack_pins(text)
    return text


def _reboots(value: object) -> object:
    if value not in get_args(Reboots):
        raise ValueError("should be always or if-required")
    return value


class Visit(Model):
    """What every node of a plan gets, besides the plan's own work."""

    packages: list[str] = []
    reboot: Reboots = ""
    pins: Pins = {}
    """Versions that another cluster has chosen."""

    def __bool__(self) -> bool:
        return bool(self.packages or self.reboot)

    def goal(self, own: str) -> str:
        """The plan's own goal, which may be empty, with the visit's."""
        reboot = "reboot where required" if self.reboot == "if-required" else "reboot" * bool(self.reboot)
        *others, last = filter(None, (own, "update packages" * bool(self.packages), reboot))
        text = " and ".join(filter(None, (", ".join(others), last)))
        return text[0].upper() + text[1:]


class PinOptions(Options):
    PLANNED: ClassVar[frozenset[str]] = Options.PLANNED | {"package_pins"}

    package_pins: Annotated[str, AfterValidator(_readable)] = ""
    """How a fleet's hub hands on the versions that its first cluster chose."""

    @property
    def pins(self) -> Pins:
        return unpack_pins(self.package_pins)


class VisitOptions(PinOptions):
    """For a kind whose spec has no room for a visit."""

    PLANNED: ClassVar[frozenset[str]] = PinOptions.PLANNED | {"packages", "reboot"}

    packages: Annotated[
        Wanted,
        Flag(
            Topic.VISIT, "Also update these in each node's drain: all, security, NAME or NAME=VERSION.", "PACKAGE,..."
        ),
    ] = []
    reboot: Annotated[
        Reboots,
        BeforeValidator(_reboots),
        Flag(Topic.VISIT, "Also reboot in each node's drain: always, or if-required.", "WHEN"),
    ] = ""

    @property
    def visit(self) -> Visit:
        return Visit(packages=self.packages, reboot=self.reboot, pins=self.pins)


class PackageNote(Model):
    """A node's PackageUpdates, cut down so that thousands of records can each hold one."""

    count: int = 0
    changes: list[str] = []
    """The first few, each as NAME=VERSION."""
    digest: str = ""
    """Of them all."""
    kept_back: list[str] = []
    runtime: str = ""

    @classmethod
    def of(cls, updates: PackageUpdates) -> Self:
        changes = sorted(f"{each.name}={each.new}" for each in updates.changes)
        return cls(
            count=len(changes),
            changes=changes[:_MOST_NOTED],
            digest=digest(changes, 12),
            kept_back=sorted(updates.kept_back)[:_MOST_NOTED],
            runtime=updates.runtime,
        )

    @classmethod
    def under(cls, key: str, data: Json) -> Self | None:
        return cls.model_validate(data[key]) if key in data else None

    def __str__(self) -> str:
        rest = self.count - len(self.changes)
        listed = ", ".join(self.changes) + (f" and {rest} more" if rest else "")
        return f"{count(self.count, 'package')} ({listed})"
