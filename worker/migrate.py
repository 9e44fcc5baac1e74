"""Replaces the running workflows that this worker cannot continue by ones that adopt the cluster's records.

A resource's workflow is ended and its successor started in one request, so a worker may die at any moment. Only then
are the children ended, since a parent that saw one of them end would pause for a review.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from uuid import NAMESPACE_URL, uuid5

import structlog
from temporalio.api.common.v1 import Memo, Payloads
from temporalio.api.enums.v1 import EventType, WorkflowIdConflictPolicy, WorkflowIdReusePolicy
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from slipway_operator.activities.notifications import Delivery
from slipway_operator.activities.requests import Cursor, ResourceInput, Start
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.worker.watcher import Covers
from slipway_operator.workflows import search
from slipway_operator.workflows.base import GENERATION, GENERATION_MEMO

log = structlog.get_logger()

_REASON = "Migrated. A workflow that adopts the cluster's records goes on with the work."
_ACTIVITY_ENDED = {
    EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED,
    EventType.EVENT_TYPE_ACTIVITY_TASK_FAILED,
    EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT,
}


@dataclass(frozen=True)
class _OldRun:
    id: str
    run_id: str
    input: ResourceInput | Delivery
    relatives: list[str]
    """The ids of its parent and children."""
    first_event: HistoryEvent
    event_types: set[int]

    @property
    def is_child(self) -> bool:
        return isinstance(self.input, ResourceInput) and self.id != self.input.owner.workflow_id

    @property
    def was_cancelled(self) -> bool:
        inherited = isinstance(self.input, Start) and self.input.cancelled
        return inherited or EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CANCEL_REQUESTED in self.event_types


class Migration:
    def __init__(self, temporal: Client, task_queue: str, memo: Json, *, covers: Covers | None = None) -> None:
        """`covers` is for a command's Temporal. It has no other user, so a workflow on any other queue is stranded.

        Those of the resources that it does not cover stay stranded, which is what keeps them from going on.
        """
        self._temporal = temporal
        self._task_queue = task_queue
        self._memo = memo
        self._covers = covers
        self._alone = covers is not None

    async def before_polling(self, unfinished: Sequence[Ref]) -> None:
        """Temporal's list of workflows lags, so those of the `unfinished` resources are also looked up by their ids."""
        await self._migrate({ref.workflow_id for ref in unfinished}, lambda generation: generation != GENERATION)

    async def catch_up(self) -> None:
        """For what an older worker has started since. A newer one's are left, or the two would take turns for ever."""
        await self._migrate(set(), lambda generation: generation < GENERATION)

    async def _migrate(self, ids: set[str], is_other: Callable[[int], bool]) -> None:
        runs = [run for run in await self._find(ids, is_other) if await self._is_covered(run)]
        cancelled = {run.input.owner for run in runs if run.was_cancelled and isinstance(run.input, ResourceInput)}
        for run in sorted(runs, key=lambda run: run.is_child):
            try:
                if isinstance(run.input, ResourceInput) and not run.is_child:
                    owner = run.input.owner
                    await self._replace(run, Start(owner=owner, cursor=Cursor(), cancelled=owner in cancelled))
                elif isinstance(run.input, Delivery) and not run.event_types & _ACTIVITY_ENDED:
                    await self._replace(run, run.input)
                else:
                    await self._temporal.get_workflow_handle(run.id, run_id=run.run_id).terminate(reason=_REASON)
            except RPCError as error:
                if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.ALREADY_EXISTS):  # It has ended.
                    raise
            log.info("migrated a workflow", workflow_id=run.id)

    async def _is_covered(self, run: _OldRun) -> bool:
        return not (self._covers and isinstance(run.input, ResourceInput)) or await self._covers(run.input.owner)

    async def _find(self, ids: set[str], is_other: Callable[[int], bool]) -> list[_OldRun]:
        query = "ExecutionStatus = 'Running'" + ("" if self._alone else f" AND TaskQueue = {self._task_queue!r}")
        ids |= {each.id async for each in self._temporal.list_workflows(query) if await self._is_old(each, is_other)}
        asked: set[str] = set()
        runs: list[_OldRun] = []
        while ids:
            asked |= ids
            found = [run for run in await asyncio.gather(*(self._read(each, is_other) for each in ids)) if run]
            runs += found
            ids = {relative for run in found for relative in run.relatives} - asked
        return runs

    async def _is_old(self, run: WorkflowExecution, is_other: Callable[[int], bool]) -> bool:
        if run.task_queue != self._task_queue:
            return self._alone
        return is_other(await run.memo_value(GENERATION_MEMO, 0))

    async def _read(self, workflow_id: str, is_other: Callable[[int], bool]) -> _OldRun | None:
        """None unless it is a running workflow of Slipway's that must go."""
        try:
            run = await self._temporal.get_workflow_handle(workflow_id).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None
        if run.status != WorkflowExecutionStatus.RUNNING or not await self._is_old(run, is_other):
            return None
        events = (await self._temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()).events
        payloads = events[0].workflow_execution_started_event_attributes.input.payloads
        shape = Delivery if run.workflow_type == "Notify" else ResourceInput if run.parent_id else Start
        relatives = [child.workflow_id for child in run.raw_description.pending_children]
        relatives += [run.parent_id] if run.parent_id else []
        with suppress(ValueError, RuntimeError, LookupError):
            (given,) = await self._temporal.data_converter.decode(payloads, [shape])
            return _OldRun(run.id, run.run_id, given, relatives, events[0], {event.event_type for event in events})
        return None

    async def _replace(self, run: _OldRun, argument: Model) -> None:
        """The request's id comes from the old run, so of two workers that do this at once, only one has an effect."""
        started = run.first_event.workflow_execution_started_event_attributes
        encode = self._temporal.data_converter.encode
        request = StartWorkflowExecutionRequest(
            namespace=self._temporal.namespace,
            identity=self._temporal.identity,
            request_id=str(uuid5(NAMESPACE_URL, run.run_id)),
            workflow_id=run.id,
            workflow_type=started.workflow_type,
            task_queue=TaskQueue(name=self._task_queue),
            input=Payloads(payloads=await encode([argument])),
            memo=Memo(fields=dict(zip(self._memo, await encode(list(self._memo.values())), strict=True))),
            user_metadata=run.first_event.user_metadata,
            workflow_id_conflict_policy=WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING,
            workflow_id_reuse_policy=WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE_FAILED_ONLY,
        )
        for name in started.search_attributes.indexed_fields.keys() & {key.name for key in search.KEYS}:
            request.search_attributes.indexed_fields[name].CopyFrom(started.search_attributes.indexed_fields[name])
        await self._temporal.workflow_service.start_workflow_execution(request, retry=True)
