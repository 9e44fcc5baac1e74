"""Lets a test play a workflow's activities: it says which one must be called next, and what that answers."""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta

from pydantic import TypeAdapter
from temporalio import activity, workflow
from temporalio.common import RawValue
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

from slipway_operator.activities.requests import Request, RequestActivities, Start
from slipway_operator.core.kinds import Ref
from slipway_operator.worker.registry import all_apis, workflows_of
from slipway_operator.worker.temporal import sandbox

REGISTERED = {workflow._Definition.must_from_class(each).name: each for each in workflows_of(all_apis())}
_BRIEF = timedelta(milliseconds=100)


def worker_for(client, queue, activities, workflows=()):
    """An activity hears of its cancellation through a heartbeat, so those are not held back."""
    return Worker(
        client,
        task_queue=queue,
        workflows=[REGISTERED[name] for name in workflows],
        activities=[*activities, RequestActivities.cancel_run.__get__(object())],
        workflow_runner=sandbox(),
        debug_mode=True,
        build_id="stand-ins",  # The default is a digest of every loaded module, which takes a second.
        max_heartbeat_throttle_interval=_BRIEF,
        default_heartbeat_throttle_interval=_BRIEF,
    )


class Call:
    """An activity that runs until the test ends it. Its argument and result must have the real one's types."""

    def __init__(self, payload):
        self.info = activity.info()
        self.result = asyncio.Future()
        self.stopped = asyncio.Event()
        self._payload = payload

    def must_be(self, method):
        real = activity._Definition.must_from_callable(method)
        assert self.info.activity_type == real.name
        self.argument = pydantic_data_converter.payload_converter.from_payload(self._payload, real.arg_types[0])
        self._result_type = TypeAdapter(real.ret_type)
        return self

    def returns(self, result=None):
        self.result.set_result(self._result_type.validate_python(result))

    def fails(self, message, *details, type="BadInput", final=True):
        error = ApplicationError(message, *details, type=type, non_retryable=final, next_retry_delay=_BRIEF)
        self.result.set_exception(error)


class Script:
    def __init__(self, client, workflows):
        self._client = client
        self._workflows = workflows
        self._calls = asyncio.Queue()
        self.queue = str(uuid.uuid4())

    @asynccontextmanager
    async def serving(self, *other_queues):
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(worker_for(self._client, self.queue, [self._stand_in], self._workflows))
            for name in other_queues:
                await stack.enter_async_context(worker_for(self._client, f"{self.queue}-{name}", [self._stand_in]))
            yield self

    @activity.defn(dynamic=True)
    async def _stand_in(self, arguments: Sequence[RawValue]):
        call = Call(arguments[0].payload)
        self._calls.put_nowait(call)
        try:
            while not call.result.done():
                activity.heartbeat()
                await asyncio.wait([call.result], timeout=_BRIEF.total_seconds())
            return call.result.result()
        finally:
            call.stopped.set()

    async def start(self, name, argument, workflow_id=None):
        started = await self._client.start_workflow(name, argument, id=workflow_id or self.queue, task_queue=self.queue)
        self.handle = self._client.get_workflow_handle(started.id)

    async def start_for(self, kind, **request):
        """Starts a resource's workflow, and answers its first question."""
        self.owner = Ref(kind=kind, name="it", namespace="default" if kind.namespaced else "", uid=self.queue)
        await self.start(kind.name, Start(owner=self.owner), self.owner.workflow_id)
        await self.reads_request(**request)

    async def reads_request(self, **request):
        await self.answer(RequestActivities.read_request, Request(**{"fingerprint": "1", "needs_work": True} | request))

    async def next_call(self):
        return await asyncio.wait_for(self._calls.get(), 30)

    async def called(self, method):
        return (await self.next_call()).must_be(method)

    async def answer(self, method, result=None):
        """Returns the call's argument."""
        call = await self.called(method)
        call.returns(result)
        return call.argument

    async def change(self):
        """As the watcher tells of one."""
        await self.handle.signal("changed")

    async def rests(self):
        """Waits until the workflow has nothing to do. Returns the length of its timer, or None if it has none."""
        described = await self._until(lambda raw: not (raw.pending_activities or raw.HasField("pending_workflow_task")))
        assert described.status.name == "RUNNING"
        timers = {}
        for event in (await self.handle.fetch_history()).events:
            if (started := event.timer_started_event_attributes).timer_id:
                timers[started.timer_id] = started.start_to_fire_timeout.ToTimedelta()
            timers.pop(event.timer_fired_event_attributes.timer_id, None)
            timers.pop(event.timer_canceled_event_attributes.timer_id, None)
        return min(timers.values(), default=None)

    async def ends(self):
        """Returns how, such as COMPLETED."""
        return (await self._until(lambda raw: raw.workflow_execution_info.HasField("close_time"))).status.name

    async def _until(self, reached):
        """No activity may be called meanwhile."""
        async with asyncio.timeout(30):
            while True:
                described = await self.handle.describe()
                assert self._calls.empty(), f"{self._calls.get_nowait().info.activity_type} was called"
                if reached(described.raw_description):
                    return described
                await asyncio.sleep(0.025)
