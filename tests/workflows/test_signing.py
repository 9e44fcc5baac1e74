"""What a second client of the same Temporal, which has no key, can make a worker do."""

import asyncio
import uuid
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from slipway_operator.worker.signing.client import signing
from slipway_operator.worker.signing.gate import Gate
from slipway_operator.worker.signing.key import Key

LONG = {"start_to_close_timeout": timedelta(minutes=5)}


@workflow.defn
class Asks:
    """Calls `act` with each word, on the task queue that it names, and then waits for the signal `go`."""

    def __init__(self):
        self.heard = []

    @workflow.run
    async def run(self, calls: list[tuple[str, str]]) -> list[str]:
        for word, queue in calls:
            try:
                self.heard.append(await workflow.execute_activity("act", word, task_queue=queue, **LONG))
            except ActivityError as error:
                self.heard.append(f"{error.cause.type}: {error.cause.details}")
        await workflow.wait_condition(lambda: "go" in self.heard)
        return self.heard

    @workflow.signal
    def say(self, word: str | None = None) -> None:
        self.heard.append(word or "go")


@workflow.defn
class Continues:
    @workflow.run
    async def run(self, runs: int) -> str:
        if runs > 1:
            workflow.continue_as_new(runs - 1)
        return "done"


@workflow.defn
class Delegates:
    @workflow.run
    async def run(self, queue: str) -> str:
        try:
            return await workflow.execute_child_workflow(Continues.run, 2, task_queue=queue)
        except ChildWorkflowError as error:
            return type(error.cause).__name__


@workflow.defn
class Repeats:
    """A stranger's own workflow, which has the worker's activity called with whatever it is given."""

    @workflow.run
    async def run(self, payload: RawValue, queue: str) -> str:
        with suppress(ActivityError):
            return await workflow.execute_activity("act", payload, task_queue=queue, **LONG)
        return "refused"


class Scene:
    def __init__(self, client):
        self.key = Key()
        self.stranger = client
        self.owner = signing(client, self.key)
        self.ours, self.theirs = str(uuid.uuid4()), str(uuid.uuid4())
        self.acted = []
        self.forged = None
        self._refusals = asyncio.Queue()

    def workers(self):
        loop, runner = asyncio.get_running_loop(), UnsandboxedWorkflowRunner()
        gate = Gate(runner, self.key, lambda each: loop.call_soon_threadsafe(self._refusals.put_nowait, each))
        shared = {"workflows": [Asks, Continues, Delegates, Repeats], "debug_mode": True, "build_id": "test"}
        return (
            Worker(self.owner, task_queue=self.ours, activities=[self.act], workflow_runner=gate, **shared),
            Worker(self.stranger, task_queue=self.theirs, activities=[self.forge], workflow_runner=runner, **shared),
        )

    @activity.defn
    async def act(self, word: str) -> str:
        self.acted.append(word)
        if word.startswith("beat"):
            return await self._beat_and_retry(forged=word != "beat")
        if word == "fail":
            raise ApplicationError("as asked", 7, type="Asked", non_retryable=True)
        return word.upper()

    async def _beat_and_retry(self, *, forged):
        info = activity.info()
        if info.attempt > 1:
            return str(info.heartbeat_details)
        if forged:
            await self.stranger.get_async_activity_handle(task_token=info.task_token).heartbeat(2)
        else:
            activity.heartbeat(1)
        raise ApplicationError("again", next_retry_delay=timedelta(milliseconds=100))

    @activity.defn(name="act")
    async def forge(self, word: RawValue) -> RawValue:
        return await self.forged(word)

    async def start(self, *calls):
        return await self.owner.start_workflow(Asks.run, list(calls), id=str(uuid.uuid4()), task_queue=self.ours)

    async def refused(self):
        return (await asyncio.wait_for(self._refusals.get(), 60)).run_id


@pytest.fixture
async def scene(client):
    scene = Scene(client)
    ours, theirs = scene.workers()
    async with ours, theirs:
        yield scene


async def recorded(handle, event, field):
    """The first such payload in the history, once it is there."""
    name = f"{event}_event_attributes"
    async for each in handle.fetch_history_events(wait_new_event=True):
        if each.HasField(name):
            return RawValue(getattr(getattr(each, name), field).payloads[0])
    raise AssertionError(f"the history has no {event}")


async def test_a_start_or_an_activitys_input_that_is_unsigned_or_moved_starts_nothing(scene):
    calls = [("drain", scene.ours), ("fail", scene.ours)]
    real = await scene.start(*calls)
    await real.signal("say")
    assert sorted(await real.result()) == ["Asked: (7,)", "DRAIN", "go"]
    start = await recorded(real, "workflow_execution_started", "input")
    call = await recorded(real, "activity_task_scheduled", "input")
    assert call.payload.data == b'"drain"'

    for name, args, options in (
        ("Asks", [calls], {}),
        ("Asks", [], {}),
        ("Asks", [start], {}),
        ("Delegates", [start], {"id": real.id}),
        ("Asks", [start], {"id": real.id, "memo": {"generation": 99}}),
    ):
        options = {"id": str(uuid.uuid4()), "task_queue": scene.ours} | options
        forged = await scene.stranger.start_workflow(name, args=args, **options)
        while await scene.refused() != forged.result_run_id:
            pass
        await forged.terminate()
    for payload in ("drain", call):
        repeated = {"args": [payload, scene.ours], "id": real.id, "task_queue": scene.theirs}
        assert await scene.stranger.execute_workflow(Repeats.run, **repeated) == "refused"
    assert scene.acted == ["drain", "fail"]


async def test_a_signal_that_is_unsigned_or_moved_is_dropped_and_the_workflow_goes_on(scene):
    other, real = await scene.start(), await scene.start()
    await other.signal("say", "moved")
    moved = await recorded(other, "workflow_execution_signaled", "input")
    for args in ([], ["unsigned"], [moved], [RawValue(Payload(data=b"\xff"))]):
        await scene.stranger.get_workflow_handle(real.id).signal("say", args=args)
    await real.signal("say", "signed")
    await real.signal("say")
    assert await real.result() == ["signed", "go"]


@pytest.mark.parametrize("answer", ["unsigned", "its own input", "the last result", "a failure"])
async def test_a_run_goes_no_further_on_an_answer_from_a_strangers_poller(scene, answer):
    async def forged(word):
        handle = scene.stranger.get_workflow_handle(activity.info().workflow_id)
        if answer == "a failure":
            raise ApplicationError("forged", non_retryable=True)
        last = await recorded(handle, "activity_task_completed", "result")
        return {"unsigned": "DONE", "its own input": word, "the last result": last}[answer]

    scene.forged = forged
    real = await scene.start(("first", scene.ours), ("second", scene.theirs), ("third", scene.ours))
    assert await scene.refused() == real.result_run_id
    assert scene.acted == ["first"]
    await real.terminate()


async def test_a_retry_gets_only_the_heartbeat_that_a_worker_signed(scene):
    real = await scene.start(("beat", scene.ours), ("beat by a stranger", scene.ours))
    await real.signal("say")
    assert sorted(await real.result()) == ["[1]", "[]", "go"]


async def test_a_child_that_a_stranger_ends_counts_as_terminated(scene):
    for queue, expected in ((scene.ours, "done"), (scene.theirs, "TerminatedError")):
        parent = {"id": str(uuid.uuid4()), "task_queue": scene.ours}
        assert await scene.owner.execute_workflow(Delegates.run, queue, **parent) == expected
