"""Durations and lists as people write and read them."""

import re
import shlex
from collections.abc import Iterable
from datetime import timedelta
from itertools import takewhile
from typing import Annotated

from slipway_operator.core.model import BeforeValidator, PlainSerializer, WithJsonSchema

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_LONGEST_OUTPUT = 300
_TERM = r"(\d{1,6}(?:\.\d+)?)\s*(ms|[dhms])\s*"
_UNPRINTABLE = re.compile(
    r"\x1b\[[0-?]*+[ -/]*+[@-~]"  # Colours and cursor movements.
    r"|\x1b\][^\x07\x1b\n]*+(?:\x07|\x1b\\)"  # Titles, links and the clipboard.
    r"|[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    r"|[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"  # These reorder the text around them.
)


def parse_duration(value: object) -> timedelta:
    if isinstance(value, timedelta):
        return value
    text = str(value).strip().lower()
    if text == "0":
        return timedelta()
    if not re.fullmatch(f"(?:{_TERM})+", text):
        raise ValueError(f"{value!r} is not a duration. Give a unit, as in 90s, 10m or 1h30m")
    seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_TERM, text))
    if seconds > 365 * _UNITS["d"]:
        raise ValueError(f"{value!r} is too long. The limit is 365d")
    return timedelta(seconds=seconds)


def format_duration(duration: timedelta) -> str:
    left = round(duration.total_seconds() * 1000)
    parts = []
    for unit, seconds in _UNITS.items():
        amount, left = divmod(left, round(seconds * 1000))
        if amount:
            parts.append(f"{amount}{unit}")
    return "".join(parts) or "0s"


Duration = Annotated[
    timedelta,
    BeforeValidator(parse_duration),
    PlainSerializer(format_duration, return_type=str),
    WithJsonSchema({"type": "string"}),
]


def split_list(value: object, separator: str = ",") -> object:
    """Annotations and flags hold lists as separated text; typed fields hold real ones."""
    return [item.strip() for item in value.split(separator) if item.strip()] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(lambda value: split_list(value))]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[str], most: int = 5) -> str:
    """Sorted and capped, so that the same state gives the same short text."""
    ordered = sorted(names)
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most} more" if len(ordered) > most else "")


def last_lines(text: str, lines: int = 10, characters: int = 1500) -> str:
    return "\n".join(text.strip().splitlines()[-lines:])[-characters:]


def first_line(text: str) -> str:
    return text.partition("\n")[0]


def gist(text: str) -> str:
    """One line that still has the cause, which may be in the indented lines of a list or of an output."""
    first, *rest = text.split("\n")
    below = [line.strip() for line in takewhile(lambda line: line.startswith("  "), rest) if line.strip()]
    if below and first.endswith(":"):
        return f"{first} {below[0]}" + (" (and more)" if below[1:] else "")
    if below and re.search(r"exited with code \d+\.?$", first):
        errors = [line for line in below if re.match(r"\W*(error|fatal|E:)", line, re.IGNORECASE)]
        return f"{first.removesuffix('.')}: {(errors or below)[-1][:_LONGEST_OUTPUT]}"
    return first


def first_sentence(text: str) -> str:
    """A message says first what is wrong, and then what to do."""
    return re.split(r"(?<=\.) (?=[A-Z])", gist(text), maxsplit=1)[0]


def as_typed(argv: Iterable[str]) -> str:
    """On one line, for a shell to take word for word. What cannot be seen is spelt out, and so cannot hide."""

    def spelt(word: str) -> str:
        if word.isprintable():
            return shlex.quote(word)
        escaped = (c.encode("unicode_escape").decode() if c == "\\" or not c.isprintable() else c for c in word)
        return "$'" + "".join(escaped).replace("'", r"\'") + "'"

    return " ".join(map(spelt, argv))


def printable(text: str) -> str:
    """Without anything that could steer a terminal or disguise the text. Line feeds and tabs stay."""
    return _UNPRINTABLE.sub("", text)
