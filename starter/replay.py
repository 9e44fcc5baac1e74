"""Runs recorded histories through today's workflow code. Replay runs no activity, so it changes nothing."""

import json
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from temporalio.client import Client, WorkflowHistory
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from slipway_operator.core.errors import BadInput
from slipway_operator.core.text import count
from slipway_operator.starter.flags import TemporalAddress, TemporalNamespace
from slipway_operator.starter.views.text import say
from slipway_operator.worker.connections import connect_temporal
from slipway_operator.worker.registry import all_apis, workflows_of
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.temporal import sandbox
from slipway_operator.workflows.base import GENERATION, GENERATION_MEMO


async def replay(histories: Sequence[WorkflowHistory], workflows: Sequence[type] = ()) -> list[Exception | None]:
    """For each history, why it does not fit the code, or None. By default that is the code which a worker runs."""
    replayer = Replayer(
        workflows=workflows or workflows_of(all_apis()),
        workflow_runner=sandbox(),
        data_converter=pydantic_data_converter,
        debug_mode=True,  # Otherwise a busy machine can trip the deadlock detector, and fail a history that fits.
        runtime=Runtime(telemetry=TelemetryConfig(logging=None)),
    )

    async def each() -> AsyncIterator[WorkflowHistory]:
        for history in histories:
            yield history

    async with replayer.workflow_replay_iterator(each()) as results:
        return [result.replay_failure async for result in results]


def read_history(path: Path) -> WorkflowHistory:
    try:
        history = WorkflowHistory.from_json(path.stem, json.loads(path.read_bytes()))
        started = history.events[0].workflow_execution_started_event_attributes
        if not started.workflow_type.name:
            raise ValueError("its first event starts no workflow")
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except Exception:  # The SDK's parser lets through whatever it trips over.
        raise BadInput(
            f"{path} is not a workflow history. Export one with: temporal workflow show -w ID -o json"
        ) from None
    return WorkflowHistory(started.workflow_id or path.stem, history.events)


async def with_children(client: Client, workflow_id: str, run_id: str | None = None) -> list[WorkflowHistory]:
    """A run's history, followed by those of its children that Temporal still has."""
    found = [await client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()]
    for event in found[0].events:
        child = event.child_workflow_execution_started_event_attributes.workflow_execution
        try:
            found += await with_children(client, child.workflow_id, child.run_id) if child.workflow_id else []
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
    return found


def is_of_this_generation(history: WorkflowHistory) -> bool:
    memo = history.events[0].workflow_execution_started_event_attributes.memo.fields
    return GENERATION_MEMO in memo and memo[GENERATION_MEMO].data == str(GENERATION).encode()


async def check_histories(
    sources: Annotated[
        list[str], typer.Argument(metavar="FILE|WORKFLOW_ID...", help="A history as JSON, a folder of them, or an id.")
    ],
    temporal_address: TemporalAddress = None,
    temporal_namespace: TemporalNamespace = None,
) -> None:
    settings = Settings.load(temporal_address=temporal_address, temporal_namespace=temporal_namespace).with_profile()
    named = [pair for source in sources for pair in await _load(source, settings)]
    logging.getLogger("temporalio").setLevel(logging.CRITICAL)
    failures = await replay([history for _, history in named if is_of_this_generation(history)])
    outcomes = iter(failures)
    for name, history in named:
        if not is_of_this_generation(history):
            say(f"ok      {name} (from another version of Slipway; if it is still running, it will be migrated)")
        elif failure := next(outcomes):
            say(f"FAILED  {name}: {failure}")
        else:
            say(f"ok      {name} ({count(len(history.events), 'event')})")
    if any(failures):
        raise typer.Exit(1)


def _files(source: str) -> list[Path]:
    """Empty for a source that must be a workflow id."""
    path = Path(source)
    if not path.is_dir():
        return [path] if source.endswith(".json") or path.exists() else []
    if files := sorted(path.glob("*.json")):
        return files
    raise BadInput(f"{source} holds no .json file.")


async def _load(source: str, settings: Settings) -> list[tuple[str, WorkflowHistory]]:
    if files := _files(source):
        return [(str(file), read_history(file)) for file in files]
    try:
        histories = await with_children(await connect_temporal(settings), source)
    except RPCError as error:
        raise BadInput(
            f"{source} is not a file, and Temporal says: {error.message}\n`slipway status NAME` shows a workflow id."
        ) from None
    return [(history.workflow_id, history) for history in histories]
