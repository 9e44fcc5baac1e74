"""Kubernetes versions. A vendor's suffix, as in v1.28.3-eks-1-28-9, does not order them."""

import re
from typing import Annotated, NamedTuple, Self

from slipway_operator.core.model import AfterValidator

_VERSION = re.compile(r"[vV]?(0|[1-9]\d{0,3})\.(0|[1-9]\d{0,3})\.(0|[1-9]\d{0,3})([-+][0-9A-Za-z.+-]{1,40})?", re.ASCII)
_MINOR = re.compile(r"[vV]?(0|[1-9]\d{0,3})\.(0|[1-9]\d{0,3})", re.ASCII)


class Version(NamedTuple):
    major: int
    minor: int
    patch: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _VERSION.fullmatch(text.strip())
        if not match:
            raise ValueError(f"{text!r} is not a version. Give major, minor and patch, as in v1.34.3")
        return cls(*map(int, match.groups()[:3]))

    @classmethod
    def find(cls, text: str) -> Self | None:
        """The first version in a program's output or an image's tag."""
        match = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
        return cls(*map(int, match.groups())) if match else None

    @property
    def minor_text(self) -> str:
        return f"v{self.major}.{self.minor}"

    @property
    def minor_before(self) -> Self:
        return self._replace(minor=self.minor - 1, patch=0)

    def __str__(self) -> str:
        return f"{self.minor_text}.{self.patch}"


def image_version(image: str) -> Version | None:
    return Version.find(image.partition("@")[0].rpartition("/")[2].partition(":")[2])


def _with_leading_v(text: str) -> str:
    Version.parse(text)
    return "v" + text.strip().lstrip("vV")


def is_minor(text: str) -> bool:
    """As v1.34 is."""
    return bool(_MINOR.fullmatch(text.strip()))


def suffix_of(text: str) -> str:
    match = _VERSION.fullmatch(text.strip())
    return (match and match[4]) or ""


def version_or_minor(text: str) -> str:
    return "v" + text.strip().lstrip("vV") if is_minor(text) else _with_leading_v(text)


VersionOrMinor = Annotated[str, AfterValidator(version_or_minor)]
VersionText = Annotated[str, AfterValidator(_with_leading_v)]
