"""Which of two versions of a package is the older. Each function gives a key to sort by."""

import re
from collections.abc import Callable
from typing import Any

Order = Callable[[str], tuple[Any, ...]]


def _parts(version: str) -> tuple[int, str, str]:
    """The epoch, upstream's version and the revision."""
    epoch, rest = version.split(":", 1) if re.match(r"\d+:", version) else ("0", version)
    upstream, revision = rest.rsplit("-", 1) if "-" in rest else (rest, "")
    return int(epoch), upstream, revision


def without_epoch(version: str) -> str:
    return re.sub(r"^\d+:", "", version)


def is_spelt(version: str, given: str) -> bool:
    """People may leave out the epoch, the revision or both."""
    return any(given in (each, each.rpartition("-")[0]) for each in (version, without_epoch(version)))


def of_dpkg(version: str) -> tuple[Any, ...]:
    """Text and numbers take turns. In text a tilde comes before the end, and letters before other signs."""

    def weight(sign: str) -> int:
        return -1 if sign == "~" else ord(sign) + (0 if sign.isalpha() else 256)

    def key(text: str) -> list[tuple[list[int], int]]:
        pairs = re.findall(r"(\D*)(\d*)", text or "0")
        return [([*map(weight, signs), 0], int(digits or 0)) for signs, digits in pairs]

    epoch, upstream, revision = _parts(version)
    return epoch, key(upstream), key(revision)


def of_rpm(version: str) -> tuple[Any, ...]:
    """From first to last: a tilde, the end, a caret, letters, a number. Other signs only separate."""

    def rank(piece: str) -> tuple[int, int | str]:
        return (4, int(piece)) if piece.isdigit() else ({"~": 0, "": 1, "^": 2}.get(piece, 3), piece)

    epoch, *texts = _parts(version)
    return epoch, *([rank(piece) for piece in re.findall(r"[~^]|\d+|[A-Za-z]+|$", str(text))] for text in texts)
