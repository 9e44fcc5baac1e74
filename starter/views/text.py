"""Plain output. What comes from a cluster or a node is only ever text: it cannot steer the terminal."""

import json
import re
import sys
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import yaml

from slipway_operator.core.text import format_duration, printable


def say(*lines: str) -> None:
    _write(printable("\n".join(lines)))


def warn(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say_json(value: object, *, indent: int | None = 2) -> None:
    _write(json.dumps(value, indent=indent))


def _write(text: str) -> None:
    """In one write, since a reader such as `grep -q` may be gone before a second, and the command would then fail."""
    print(f"{text}\n", end="", flush=True)


def say_yaml(documents: Sequence[object]) -> None:
    # The trip through JSON unshares repeated values, which YAML would write as anchors.
    print(yaml.safe_dump_all(json.loads(json.dumps(documents)), sort_keys=False), end="")


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def clock(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def roughly(duration: timedelta) -> str:
    """The duration in its two largest units, such as 3m20s."""
    exact = format_duration(timedelta(seconds=max(0, round(duration.total_seconds()))))
    return "".join(re.findall(r"\d+[dhms]", exact)[:2])
