"""What happened on a node, as its stand-ins saw it. The checks believe this, not Slipway's reports."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

What = Literal["command started", "command ended", "container ready", "container stopping"]
FILE = "events.jsonl"


class Event(BaseModel):
    time: float
    what: What
    subject: str
    """A command line, or a container's name."""
    detail: str = ""
    """The exit code, or the image."""


def record(what: What, subject: str, detail: str = "") -> None:
    with Path("/var/log", FILE).open("a") as file:
        file.write(Event(time=time.time(), what=what, subject=subject, detail=detail).model_dump_json() + "\n")


def most_down_at_once(events_by_node: Iterable[Iterable[Event]], containers: Iterable[str]) -> int:
    """Of the nodes. One is down from when any of these containers is told to stop until each is ready again."""
    watched = set(containers)
    timeline = [(event, node) for node, events in enumerate(events_by_node) for event in events]
    down: set[tuple[int, str]] = set()
    most = 0
    for event, node in sorted(timeline, key=lambda entry: entry[0].time):
        if event.what == "container stopping" and event.subject in watched:
            down.add((node, event.subject))
        elif event.what == "container ready":
            down.discard((node, event.subject))
        most = max(most, len({node for node, _ in down}))
    return most
