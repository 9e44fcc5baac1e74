"""Turns changes to resources into signals. It keeps no state that matters, so any number of them may run."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

import structlog
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from slipway_operator.activities.api import Related, Served
from slipway_operator.activities.requests import Cursor, Start
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.status import child_workflow_id, fingerprint, is_in_hand, summary_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.watch import Informer, watch_objects
from slipway_operator.workflows import search
from slipway_operator.workflows.base import CHANGED

WINDOW = 4
_PATIENCE = 10.0
log = structlog.get_logger()

_SENDERS = 8
_RPC_TIMEOUT = timedelta(seconds=10)
Delivery = Callable[[], Awaitable[object]]
Covers = Callable[[Ref], Awaitable[bool]]


class Intake:
    """First come, first served, with a few resources at a time between their start and their first status.

    That stretch passes through Temporal, a worker and the API server, so whichever is slowest sets the pace. It does
    not limit how many resources are in progress.
    """

    def __init__(self, *, window: int = WINDOW, patience: float = _PATIENCE) -> None:
        self._window = window
        self._patience = patience
        self._waiting: dict[str, Callable[[], None]] = {}
        self._let_in: dict[str, asyncio.TimerHandle | None] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._waiting or uid in self._let_in

    def offer(self, uid: str, start: Callable[[], None]) -> None:
        """A later offer for the same resource replaces the earlier one, and keeps its place."""
        if uid in self._let_in:
            start()
        else:
            self._waiting[uid] = start
            self._fill()

    def started(self, uid: str) -> None:
        """Its workflow exists. If that never reports, it holds up the others only for a while."""
        if uid in self._let_in and self._let_in[uid] is None:
            self._let_in[uid] = asyncio.get_running_loop().call_later(self._patience, self.forget, uid)

    def taken_up(self, uid: str) -> None:
        """Another watcher may have started it, from an older request than the one that waits here."""
        if start := self._waiting.get(uid):
            start()
        self.forget(uid)

    def forget(self, uid: str) -> None:
        self._waiting.pop(uid, None)
        if timer := self._let_in.pop(uid, None):
            timer.cancel()
        self._fill()

    def _fill(self) -> None:
        while self._waiting and len(self._let_in) < self._window:
            uid = next(iter(self._waiting))
            self._let_in[uid] = None
            self._waiting.pop(uid)()


class Watcher:
    def __init__(
        self,
        kube: Kube,
        temporal: Client,
        served: Sequence[Served],
        *,
        task_queue: str,
        resync: float,
        memo: Json,
        covers: Covers | None = None,
    ) -> None:
        """With `covers`, only the resources for which it is true get a workflow."""
        self._covers = covers
        self._kube = kube
        self._temporal = temporal
        self._served = served
        self._task_queue = task_queue
        self._resync = resync
        self._searchable = True
        self._memo = memo
        self._outbox: dict[tuple[str, str], Delivery] = {}
        self._queue: asyncio.Queue[tuple[str, str]] = asyncio.Queue()
        self._intake = Intake()
        self._synced: set[Kind] = set()

    @property
    def ready(self) -> bool:
        """Every kind has been listed, or found not to be installed."""
        return all(served.kind in self._synced for served in self._served)

    async def run(self) -> None:
        watches: defaultdict[tuple[Kind, str], list[Informer[object]]] = defaultdict(list)
        for served in self._served:
            watches[served.kind, ""] += [self._informer_of_answers(served), self._informer_of_requests(served)]
            for related in served.related:
                watches[related.kind, related.labels].append(self._informer_of_related(served, related))
        async with asyncio.TaskGroup() as group:
            for (kind, labels), informers in watches.items():
                group.create_task(self._follow(kind, labels, informers))
            for served in self._served:
                group.create_task(self._resync_served(served))
            for _ in range(_SENDERS):
                group.create_task(self._send())

    def _informer_of_requests(self, served: Served) -> Informer[object]:
        def changed(obj: Json, deleted: bool) -> None:
            if deleted:
                ref = Ref.to(served.kind, obj)
                self._post(ref.uid, "gone", partial(self._signal_if_running, ref.workflow_id))
            elif served.needs_work(obj):
                self._wake(served, obj, "wake", partial(self._tell, served, obj))

        return Informer(lambda obj: fingerprint(obj, served.triggers), changed)

    def _informer_of_answers(self, served: Served) -> Informer[object]:
        def changed(obj: Json, deleted: bool) -> None:
            if deleted or not served.needs_work(obj):
                self._intake.forget(obj["metadata"]["uid"])
            elif is_in_hand(obj):
                self._intake.taken_up(obj["metadata"]["uid"])

        return Informer(lambda obj: (served.needs_work(obj), is_in_hand(obj)), changed)

    def _informer_of_related(self, served: Served, related: Related) -> Informer[object]:
        async def wake_owners(obj: Json) -> None:
            cause = str(Ref.to(related.kind, obj))
            for ref in await related.wakes(self._kube, obj):
                self._post(ref.uid, "related", partial(self._start, served, ref, signal=cause))

        def changed(obj: Json, deleted: bool) -> None:
            if deleted or related.fingerprint(obj):
                self._post(obj["metadata"]["uid"], f"{served.kind.name}/{id(related)}", partial(wake_owners, obj))

        return Informer(related.fingerprint, changed, _remnant)

    async def resume(self) -> None:
        """Start the workflows that work in hand has lost, with no pause for a review: a person has asked to go on."""
        for served in self._served:
            for obj in filter(is_in_hand, await self._kube.list(served.kind)):
                await self._start(served, Ref.to(served.kind, obj), signal=None, cursor=Cursor())

    async def _follow(self, kind: Kind, labels: str, informers: Sequence[Informer[object]]) -> None:
        problem = ""
        async for change in watch_objects(self._kube, kind, labels=labels):
            event, obj = change
            if event == "LISTED" or (event == "BROKEN" and obj["missingKind"]):
                self._synced.add(kind)
            if event == "LISTED":
                problem = ""
            elif event == "BROKEN" and problem != obj["message"]:
                problem = obj["message"]
                (log.info if obj["missingKind"] else log.warning)("not watching", kind=kind.name, cause=problem)
            for informer in informers:
                informer.see(change)

    async def _resync_served(self, served: Served) -> None:
        """The safety net for a workflow that was terminated or lost. It sends no signal, so it adds no history."""
        while True:
            await asyncio.sleep(self._resync)
            with suppress(KubeError):
                async for obj in self._kube.each(served.kind):
                    if served.needs_work(obj) and obj["metadata"]["uid"] not in self._intake:
                        start = partial(self._start, served, Ref.to(served.kind, obj), signal=None)
                        self._wake(served, obj, "resync", start)

    def _wake(self, served: Served, obj: Json, purpose: str, deliver: Delivery) -> None:
        """A pause or a cancellation of running work never queues behind new work."""
        ref = Ref.to(served.kind, obj)
        post = partial(self._post, ref.uid, purpose, deliver)
        if is_in_hand(obj):
            post()
        else:
            self._intake.offer(ref.uid, post)

    def _post(self, uid: str, purpose: str, delivery: Delivery) -> None:
        """A burst of changes to one object becomes one delivery."""
        if (uid, purpose) not in self._outbox:
            self._queue.put_nowait((uid, purpose))
        self._outbox[uid, purpose] = delivery

    async def _send(self) -> None:
        while True:
            key = await self._queue.get()
            delivery = self._outbox.pop(key)
            try:
                await delivery()
            except (RPCError, KubeError) as error:
                log.warning("cannot reach a workflow; will try again", uid=key[0], cause=str(error))
                await asyncio.sleep(1)
                self._post(*key, self._outbox.get(key, delivery))

    async def _tell(self, served: Served, obj: Json) -> None:
        """A signal is a row in the resource's timeline, so a new run gets none, and a running stage takes it."""
        ref = Ref.to(served.kind, obj)
        stage = summary_of(obj).stage_name
        if stage and await self._signal_if_running(child_workflow_id(ref, stage)):
            return
        if not is_in_hand(obj):
            with suppress(WorkflowAlreadyStartedError):
                await self._start(served, ref, signal=None, if_running=WorkflowIDConflictPolicy.FAIL)
                return
        await self._start(served, ref, signal="")

    async def _start(
        self,
        served: Served,
        ref: Ref,
        *,
        signal: str | None,
        cursor: Cursor | None = None,
        if_running: WorkflowIDConflictPolicy = WorkflowIDConflictPolicy.USE_EXISTING,
    ) -> None:
        if self._covers and not await self._covers(ref):
            self._intake.forget(ref.uid)
            return
        try:
            await self._temporal.start_workflow(
                served.kind.name,
                Start(owner=ref, cursor=cursor),
                id=ref.workflow_id,
                task_queue=self._task_queue,
                id_conflict_policy=if_running,
                start_signal=None if signal is None else CHANGED,
                start_signal_args=[signal] if signal else [],
                search_attributes=search.attributes(ref) if self._searchable else None,
                static_summary=f"{ref.kind.name} {ref.namespace}/{ref.name}".replace(" /", " "),
                memo=self._memo,
                rpc_timeout=_RPC_TIMEOUT,
            )
        except RPCError as error:
            if self._searchable and "search attribute" in error.message.lower():
                log.warning("search attributes are not registered; going on without them", cause=error.message)
                self._searchable = False
            raise
        self._intake.started(ref.uid)

    async def _signal_if_running(self, workflow_id: str) -> bool:
        try:
            await self._temporal.get_workflow_handle(workflow_id).signal(CHANGED, rpc_timeout=_RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True


def _remnant(obj: Json) -> Json:
    """What `Related.wakes` gets of an object that went while the watch was down. Thousands of Nodes must stay small."""
    metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
    return {"metadata": metadata, "spec": obj.get("spec", {})}
