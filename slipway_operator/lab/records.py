"""What the lab writes down for tests and benchmarks to count: the ledger of programs and the cluster's timeline."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from slipway_operator.core.model import Json


@dataclass(frozen=True)
class Run:
    """One run of a program on a node. Times are Unix seconds; `end` and `exit` are None while it runs."""

    node: str
    argv: list[str]
    start: float
    end: float | None = None
    exit: int | None = None
    # A look at the node, or the handling of a unit, as opposed to a command that does the work.
    probe: bool = False

    @property
    def command(self) -> str:
        return " ".join(self.argv)


@dataclass(frozen=True)
class Moment:
    """A change that the lab made, or saw through its own watches. `revision` is etcd's, and orders them all."""

    revision: int
    time: float
    event: str
    node: str = ""
    name: str = ""
    version: str = ""
    healthy: int | None = None
    desired: int | None = None
    # For `down` and `up`: "reboot", "return" for what a node came back with, or "fault".
    cause: str = ""


def has_words(words: Sequence[str], wanted: str) -> bool:
    """Whether the wanted words all occur, in order."""
    remaining = iter(words)
    return all(word in remaining for word in wanted.split())


def append(path: Path, record: Json) -> None:
    with path.open("a") as file:
        file.write(json.dumps(record) + "\n")


def read_lines(path: Path, offset: int = 0) -> list[Json]:
    """Those that end after so many bytes. Leaves out a last line that is still being written."""
    data = path.read_bytes() if path.exists() else b""
    return [json.loads(line) for line in data[data.rfind(b"\n", 0, offset) + 1 :].split(b"\n")[:-1]]


def read_ledger(path: Path) -> list[Run]:
    """Each run has one line for its start and another for its end."""
    runs: dict[int, Json] = {}
    for line in read_lines(path):
        runs.setdefault(line.pop("id"), {}).update(line)
    return [Run(**run) for run in runs.values()]


def read_timeline(path: Path) -> list[Moment]:
    return sorted((Moment(**line) for line in read_lines(path)), key=lambda moment: moment.revision)
