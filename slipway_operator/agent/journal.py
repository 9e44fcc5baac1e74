"""What the agent meant to run and what came of it: one JSON-lines file per step, synced before anything happens."""

import json
import os
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from slipway_operator.agent.host import STATE, Host, sync_folder
from slipway_operator.core.model import Field, Json, Model
from slipway_operator.core.objects import timestamp

JOURNALS = f"{STATE}/journal"
_FOLDER = f"{STATE}/itineraries"


class Entry(Model):
    format: Literal[1] = 1
    event: Literal["intent", "result"]
    command: str
    """Names the command within its step."""
    attempt: int
    argv: list[str]
    unit: str
    boot_id: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    exit_code: int | None = None
    """In a result, None means that the outcome is unknown."""


class DamagedJournal(Exception):
    pass


class Journal:
    def __init__(self, host: Host, step: str) -> None:
        self._file = host.path(f"{JOURNALS}/{step}.jsonl")

    def entries(self) -> list[Entry]:
        return read_entries(self._file)

    def append(self, entry: Entry) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with self._file.open("a+b") as file:
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)
            file.write(entry.model_dump_json().encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())
        sync_folder(self._file.parent)


def read_entries(file: Path) -> list[Entry]:
    """A last line with no newline was cut off by a crash, before anything relied on it."""
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    try:
        return [Entry.model_validate_json(line) for line in lines]
    except ValueError:
        raise DamagedJournal(f"the journal {JOURNALS}/{file.name} is damaged or from a newer Slipway") from None


def open_intents(host: Host, but: str) -> list[Entry]:
    """The commands that were begun and have no result, in the journals of every step but one."""
    found = []
    for file in host.path(JOURNALS).glob("*.jsonl"):
        with suppress(DamagedJournal):  # It fails its own step, and must not stop all others for ever.
            latest = {entry.command: entry for entry in read_entries(file)} if file.stem != but else {}
            found += [entry for entry in latest.values() if entry.event == "intent"]
    return found


def save_planned_steps(host: Host, owner_uid: str, titles: list[str]) -> None:
    host.write(f"{_FOLDER}/{owner_uid}.json", json.dumps(titles).encode())


def note(host: Host, owner_uid: str, step: str, title: str, phase: str, message: str = "") -> None:
    """Logs a step for `slipway agent journal`. Only people read the log, so a full disk does not stop the step."""
    file = host.path(f"{_FOLDER}/{owner_uid}.jsonl")
    entry = {"at": timestamp(datetime.now(UTC)), "step": step, "title": title, "phase": phase, "message": message}
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as log:
            log.write(f"\n{json.dumps(entry)}")


def read(host: Host) -> list[Json]:
    """For each resource that has worked here, oldest first: its steps with their commands, and the steps to come."""
    found = []
    for file in sorted(host.path(_FOLDER).glob("*.jsonl"), key=lambda file: file.stat().st_mtime):
        steps: dict[str, Json] = {}
        for line in file.read_text().splitlines():
            with suppress(ValueError):
                entry = json.loads(line)
                steps[entry["step"]] = entry | {"commands": _commands(host, entry["step"])}
        planned = json.loads(plan.read_text()) if (plan := file.with_suffix(".json")).exists() else []
        done = Counter(step["title"] for step in steps.values() if step["phase"] == "Succeeded")
        remaining = []
        for title in planned:
            done[title] -= 1
            remaining += [title] if done[title] < 0 else []
        found.append({"owner": file.stem, "steps": list(steps.values()), "remaining": remaining})
    return found


def _commands(host: Host, step: str) -> list[Json]:
    latest = {entry.unit: entry for entry in read_entries(host.path(f"{JOURNALS}/{step}.jsonl"))}
    return [
        {"argv": each.argv, "ended": each.event == "result", "exitCode": each.exit_code, "unit": each.unit}
        for each in latest.values()
    ]
