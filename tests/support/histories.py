"""Records the histories that tests/test_replay.py replays. To record a new one, run its test with SLIPWAY_RECORD=1."""

import base64
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from temporalio.client import Client

from slipway_operator.lab.blocking import run_blocking
from slipway_operator.starter.replay import with_children

ROOT = Path(__file__).parents[2]
HISTORIES = ROOT / "tests" / "histories"


def save_history(lab, workflow_id, name, *, run_id=None):
    """Writes a run, by default the last, to `<name>.json`, and each type's longest child to `<name>.<Type>.json`."""
    asked = os.environ.get("SLIPWAY_RECORD")
    if asked == "1" or (asked == "missing" and not (HISTORIES / f"{name}.json").exists()):
        write_histories(lab, workflow_id, HISTORIES, name, run_id)


def write_histories(lab, workflow_id, folder, name, run_id=None):
    async def fetch():
        return await with_children(await Client.connect(lab.temporal_address), workflow_id, run_id)

    if taken := sorted([*folder.glob(f"{name}.json"), *folder.glob(f"{name}.*.json")]):
        raise FileExistsError(f"{taken[0].name} is recorded already, and is never replaced. Choose another name.")
    parent, *children = run_blocking(fetch())
    files = {f"{name}.{_type_of(child)}": child for child in sorted(children, key=lambda child: len(child.events))}
    folder.mkdir(exist_ok=True)
    places = (lab.home.path, ROOT, sys.prefix, sys.base_prefix, Path.home(), tempfile.gettempdir())
    local = re.compile("|".join(rf"(?<![\w/.-]){re.escape(str(place))}\b" for place in places if len(str(place)) > 1))
    for stem, history in (files | {name: parent}).items():
        events = [json.dumps(_scrub(event, local), separators=(",", ":")) for event in history.to_json_dict()["events"]]
        (folder / f"{stem}.json").write_text('{"events":[\n' + ",\n".join(events) + "\n]}\n")


def _type_of(history):
    return history.events[0].workflow_execution_started_event_attributes.workflow_type.name


def _scrub(value, local):
    """Without what only describes the machine that recorded it."""
    if isinstance(value, str):
        return local.sub("/lab", value)
    if isinstance(value, list):
        return [_scrub(item, local) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") == "TASK_QUEUE_KIND_STICKY":
        return value | {"name": "sticky"}
    if "data" in value and "metadata" in value:
        text = base64.b64decode(value["data"]).decode("latin-1")
        return value | {"data": base64.b64encode(_scrub(text, local).encode("latin-1")).decode()}
    dropped = ("identity", "stackTrace", "taskId", "requestId", "workerVersion", "binaryChecksum")
    return {key: _scrub(item, local) for key, item in value.items() if key not in dropped}
