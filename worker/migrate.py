"""Replaces the running workflows that this worker cannot continue by ones that adopt the cluster's records.

A resource's workflow is ended and its successor started in one request, so a worker may die at any moment. Only then
are the children ended, since a parent that saw one of them end would pause for a review.

Earlier releases signed nothing, and a key can be lost, so a workflow that is not signed is replaced too. Anyone may
have started it. Its input is therefore believed only if it is older than the key. Otherwise it gets a successor only
if its id is that of an unfinished resource, and that successor's input comes from the cluster.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from uuid import NAMESPACE_URL, uuid5

import structlog
from temporalio.api.common.v1 import Memo, Payloads, WorkflowType
from temporalio.api.enums.v1 import EventType, WorkflowIdConflictPolicy, WorkflowIdReusePolicy
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import StartWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from slipway_operator.activities.notifications import Delivery
from slipway_operator.activities.requests import Cursor, ResourceInput, Start
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.worker.signing.client import key_of
from slipway_operator.worker.signing.key import to_start
from slipway_operator.worker.task_queue import memo_of
from slipway_operator.worker.watcher import Covers
from slipway_operator.workflows import search
from slipway_operator.workflows.base import GENERATION, GENERATION_MEMO

log = structlog.get_logger()

_REASON = "Migrated. A workflow that adopts the cluster's records goes on with the work."
_NOTIFY = "Notify"
_MOST_FAILURES = 10
"""Of one workflow task. A stranger can add to a history what no code can get past."""
_ACTIVITY_ENDED = {
    EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED,
    EventType.EVENT_TYPE_ACTIVITY_TASK_FAILED,
    EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT,
}


@dataclass(frozen=True)
class _OldRun:
    id: str
    run_id: str
    successor: Start | Delivery | None
    cancels: Ref | None
    """Its resource, if Temporal was asked to cancel it."""
    relatives: list[str]
    """The ids of its parent and children."""
    first_event: HistoryEvent


class Migration:
    def __init__(
        self,
        temporal: Client,
        task_queue: str,
        memo: Json,
        kinds: Sequence[Kind],
        unfinished: Callable[[], Awaitable[Sequence[Ref]]],
        *,
        covers: Covers | None = None,
    ) -> None:
        """`covers` is for a command's Temporal. It has no other user, so a workflow on any other queue is stranded.

        Those of the resources that it does not cover stay stranded, which is what keeps them from going on.
        """
        self._temporal = temporal
        self._key = key_of(temporal)
        self._task_queue = task_queue
        self._memo = memo
        self._covers = covers
        self._alone = covers is not None
        self._kinds = kinds
        self._unfinished = unfinished
        self._signed: set[str] = set()
        """The running workflows whose start has been checked, by their runs' ids."""

    async def before_polling(self) -> None:
        """Temporal's list of workflows lags, so those of the unfinished resources are also looked up by their ids."""
        unfinished = await self._unfinished()
        ids = {ref.workflow_id for ref in unfinished} | self._ours(await self._running(), unfinished)
        await self._migrate(ids, unfinished, lambda generation: generation != GENERATION)

    async def catch_up(self) -> None:
        """For what an older worker or a stranger has done since."""
        runs = await self._running()
        self._signed &= {run.run_id for run in runs}
        if unchecked := [run for run in runs if run.run_id not in self._signed]:
            unfinished = await self._unfinished()
            await self._migrate(self._ours(unchecked, unfinished), unfinished, _is_older)
        for run in runs:
            if run.run_id in self._signed and run.task_queue == self._task_queue:
                await self._give_up(run.id, run.run_id, "Its task keeps failing.", failures=_MOST_FAILURES)

    async def end(self, workflow_id: str, run_id: str) -> None:
        """For a run that the gate refused. It is replaced if its start is at fault."""
        await self._migrate({workflow_id}, await self._unfinished(), _is_older)
        await self._give_up(workflow_id, run_id, "Its history holds something that no worker signed.")

    async def _give_up(self, workflow_id: str, run_id: str, reason: str, *, failures: int = 0) -> None:
        """Its work is then adopted, as that of any lost workflow is."""
        handle = self._temporal.get_workflow_handle(workflow_id, run_id=run_id)
        run = await handle.describe()
        is_due = run.raw_description.pending_workflow_task.attempt >= failures
        if is_due and not run.close_time and await memo_of(run, GENERATION_MEMO, 0) <= GENERATION:
            await handle.terminate(reason=reason)
            log.warning("terminated a workflow", workflow_id=workflow_id, cause=reason)

    async def _migrate(self, ids: set[str], unfinished: Sequence[Ref], is_other: Callable[[int], bool]) -> None:
        runs = await self._find(ids, unfinished, is_other)
        cancelled = {run.cancels for run in runs}
        for run in sorted(runs, key=lambda run: run.successor is None):
            try:
                if isinstance(run.successor, Start):
                    owner = run.successor.owner
                    await self._replace(run, owner.kind.name, run.successor.but(cancelled=owner in cancelled))
                elif run.successor:
                    await self._replace(run, _NOTIFY, run.successor)
                else:
                    await self._temporal.get_workflow_handle(run.id, run_id=run.run_id).terminate(reason=_REASON)
            except RPCError as error:
                if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.ALREADY_EXISTS):  # It has ended.
                    raise
            log.info("migrated a workflow", workflow_id=run.id)

    async def _running(self) -> list[WorkflowExecution]:
        """A workflow on another queue can take an id that one of ours needs."""
        places = [f"TaskQueue = {self._task_queue!r}"]
        places += [f"WorkflowId STARTS_WITH '{kind.name.lower()}/'" for kind in self._kinds]
        query = "ExecutionStatus = 'Running'" + ("" if self._alone else f" AND ({' OR '.join(places)})")
        return [run async for run in self._temporal.list_workflows(query)]

    def _ours(self, runs: Sequence[WorkflowExecution], unfinished: Sequence[Ref]) -> set[str]:
        needed = _needed_by(unfinished)
        return {
            run.id for run in runs if self._alone or run.task_queue == self._task_queue or run.id.startswith(needed)
        }

    async def _find(self, ids: set[str], unfinished: Sequence[Ref], is_other: Callable[[int], bool]) -> list[_OldRun]:
        asked: set[str] = set()
        runs: list[_OldRun] = []
        while ids:
            asked |= ids
            found = [
                run for run in await asyncio.gather(*(self._read(each, unfinished, is_other) for each in ids)) if run
            ]
            runs += found
            ids = {relative for run in found for relative in run.relatives} - asked
        return runs

    async def _read(
        self, workflow_id: str, unfinished: Sequence[Ref], is_other: Callable[[int], bool]
    ) -> _OldRun | None:
        """None unless it is a running workflow that must go: one of Slipway's, or one with an id that Slipway needs."""
        try:
            run = await self._temporal.get_workflow_handle(workflow_id).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None
        if run.status != WorkflowExecutionStatus.RUNNING or not self._ours([run], unfinished):
            return None
        history = self._temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history_events(page_size=100)
        first = await anext(history)
        signed = self._is_signed(run, first)
        is_here = run.task_queue == self._task_queue
        if signed and not (is_other(await memo_of(run, GENERATION_MEMO, 0)) if is_here else self._alone):
            self._signed.add(run.run_id)
            return None
        given = await self._input(run, first)
        if not given and not run.id.startswith(_needed_by(unfinished)):
            return None
        events = {event.event_type async for event in history}
        believed = given if signed or run.start_time < self._key.made else None
        successor: Start | Delivery | None = None
        if owner := self._owner(run.id, believed, unfinished):
            successor = Start(owner=owner, cursor=Cursor())
        elif isinstance(believed, Delivery) and not events & _ACTIVITY_ENDED:
            successor = believed
        about = owner or (given.owner if isinstance(given, ResourceInput) else None)
        if about and self._covers and not await self._covers(about):
            return None
        cancelled = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CANCEL_REQUESTED in events
        cancelled = cancelled or (isinstance(believed, Start) and believed.cancelled)
        relatives = [child.workflow_id for child in run.raw_description.pending_children]
        relatives += [run.parent_id] if run.parent_id else []
        return _OldRun(run.id, run.run_id, successor, about if cancelled else None, relatives, first)

    def _is_signed(self, run: WorkflowExecution, first: HistoryEvent) -> bool:
        started = first.workflow_execution_started_event_attributes
        runs = started.parent_workflow_execution.run_id, started.continued_execution_run_id
        purpose = to_start(run.task_queue, run.id, run.workflow_type, started.memo.fields, *runs)
        return self._key.signed(purpose, started.input.payloads)

    async def _input(self, run: WorkflowExecution, first: HistoryEvent) -> object:
        shape = Delivery if run.workflow_type == _NOTIFY else ResourceInput if run.parent_id else Start
        with suppress(ValueError, RuntimeError, LookupError):
            payloads = first.workflow_execution_started_event_attributes.input.payloads
            (given,) = await self._temporal.data_converter.decode(payloads, [shape])
            return given
        return None

    def _owner(self, workflow_id: str, believed: object, unfinished: Sequence[Ref]) -> Ref | None:
        """Only the input can name a resource that is gone and has left something to clean up, which goes by its uid."""
        known = {ref.uid: ref for ref in unfinished}
        if isinstance(believed, Start) and believed.owner.kind in self._kinds:
            known.setdefault(believed.owner.uid, believed.owner)
        owner = known.get(workflow_id.rpartition("/")[2])
        return owner if owner and owner.workflow_id == workflow_id else None

    async def _replace(self, run: _OldRun, workflow_type: str, argument: Model) -> None:
        """The request's id comes from the old run, so of two workers that do this at once, only one has an effect."""
        started = run.first_event.workflow_execution_started_event_attributes
        encode = self._temporal.data_converter.encode
        memo = dict(zip(self._memo, await encode(list(self._memo.values())), strict=True))
        payloads = await encode([argument])
        self._key.sign(to_start(self._task_queue, run.id, workflow_type, memo), payloads)
        request = StartWorkflowExecutionRequest(
            namespace=self._temporal.namespace,
            identity=self._temporal.identity,
            request_id=str(uuid5(NAMESPACE_URL, run.run_id)),
            workflow_id=run.id,
            workflow_type=WorkflowType(name=workflow_type),
            task_queue=TaskQueue(name=self._task_queue),
            input=Payloads(payloads=payloads),
            memo=Memo(fields=memo),
            user_metadata=run.first_event.user_metadata,
            workflow_id_conflict_policy=WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING,
            workflow_id_reuse_policy=WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE_FAILED_ONLY,
        )
        for name in started.search_attributes.indexed_fields.keys() & {key.name for key in search.KEYS}:
            request.search_attributes.indexed_fields[name].CopyFrom(started.search_attributes.indexed_fields[name])
        await self._temporal.workflow_service.start_workflow_execution(request, retry=True)


def _is_older(generation: int) -> bool:
    """A running worker leaves a newer one's workflows, or the two would take turns for ever."""
    return generation < GENERATION


def _needed_by(unfinished: Sequence[Ref]) -> tuple[str, ...]:
    """How the ids of their workflows begin, and of those workflows' children."""
    return tuple(ref.workflow_id for ref in unfinished)
