"""Reading and writing the per-node records from which any run adopts a rollout."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.rollout.contract import AnyDriver
from slipway_operator.activities.rollout.engine import keep
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import OWNER_UID, annotations_of, digest, labels_of, merged
from slipway_operator.core.plan import Plan, Stage
from slipway_operator.core.progress import FAILED, POSITION, NodeProgress, NodeState, State, progress_of
from slipway_operator.core.status import PROGRESS, Event, is_in_hand, summary_of
from slipway_operator.kube import events
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

_OWNER = "slipway.dev/record-of"


async def progress_of_all(
    kube: Kube, kind: Kind, owner: Ref, position: str = ""
) -> AsyncIterator[tuple[str, NodeProgress]]:
    """Each record's position and progress."""
    labels = f"{OWNER_UID}={owner.uid}" + (f",{POSITION}={position}" if position else "")
    async for record in kube.each(kind, labels=labels, metadata_only=True):
        if progress := progress_of(record):
            yield labels_of(record)[POSITION], progress


async def progress_in_wave(driver: AnyDriver, plan: Plan, stage_index: int, wave: int) -> dict[str, NodeProgress]:
    """By node. Each keeps only its log's last entry, without the output, so that thousands fit."""
    stage = plan.stage(stage_index)
    if stage.hook:
        progress = await Record(driver, plan, stage, stage.nodes[0]).progress()
        return {progress.node: progress} if progress else {}
    return {
        progress.node: progress.but(log=[entry.but(output="") for entry in progress.log[-1:]], evicted=[])
        async for _, progress in progress_of_all(driver.kube, driver.record_kind, plan.owner, f"{stage_index}.{wave}")
    }


def owner_of_record(record: Json) -> Ref | None:
    text = annotations_of(record).get(_OWNER)
    return Ref.model_validate_json(text) if text else None


def _hook_record(driver: AnyDriver, plan: Plan, stage: Stage) -> Ref:
    """No API has a kind for the progress of a hook's stage, so that is kept on a ConfigMap."""
    name = f"slipway-record-{digest([plan.owner.uid, stage.name], 20)}"
    return Ref(kind=CONFIG_MAP, namespace=driver.context.namespace, name=name)


async def remove_hook_records(context: Context, owner: Ref) -> None:
    for record in await context.kube.list(CONFIG_MAP, context.namespace, labels=f"{POSITION},{OWNER_UID}={owner.uid}"):
        await context.kube.delete(Ref.to(CONFIG_MAP, record))


class Record:
    def __init__(self, driver: AnyDriver, plan: Plan, stage: Stage, node: str) -> None:
        self._driver = driver
        self._kube = driver.kube
        self._plan = plan
        self._stage = stage
        self._node = node
        self.ref = driver.record_ref(plan, stage, node) if not stage.hook else _hook_record(driver, plan, stage)
        owner = plan.owner
        self._is_owner = (self.ref.kind, self.ref.namespace, self.ref.name) == (owner.kind, owner.namespace, owner.name)

    async def read(self) -> Json | None:
        """None also for a record of the same name that an earlier rollout left."""
        record = await self._kube.read(self.ref)
        return record if record and self._is_ours(record) else None

    async def progress(self) -> NodeProgress | None:
        return progress_of(await self.read() or {})

    async def create(self, owner: Json, position: str, progress: NodeProgress) -> Json:
        """One that exists already is returned as it is."""
        labels = {OWNER_UID: self._plan.owner.uid, POSITION: position}
        if self._is_owner:
            begin = merged({"metadata": {"labels": labels}}, self._marks(progress))
            return (
                await self._kube.edit(self.ref, lambda now: {} if self._is_ours(now) and progress_of(now) else begin)
                or {}
            )
        if self._stage.hook:
            owners = [] if self._plan.owner.namespace else [self._plan.owner.as_owner()]
            record = CONFIG_MAP.new(self.ref.name, self.ref.namespace, ownerReferences=owners)
        else:
            record = await self._driver.new_record(owner, self._plan, self._stage, self._node)
        meta = record["metadata"]
        meta["labels"] = meta.get("labels", {}) | labels
        meta["annotations"] = meta.get("annotations", {}) | self._marks(progress)["metadata"]["annotations"]
        meta["annotations"][_OWNER] = self._plan.owner.model_dump_json()
        stored = await self._kube.ensure(self.ref.kind, record)
        if not self._is_ours(stored):
            await self._remove_leftover(stored)
            stored = await self._kube.ensure(self.ref.kind, record)
        if not self._is_ours(stored):
            raise NotYet(f"an older {self.ref} is still being deleted")
        return stored

    async def update(
        self, change: Callable[[NodeProgress], NodeProgress], *, known: Json | None = None
    ) -> NodeProgress | None:
        """The progress goes first, in one conditional write. The status and Events follow from it.

        A node that is running does not wait for those two. Its next write does, and mends a status that was lost.
        """
        before: NodeProgress | None = None
        await self._last_written()
        self._driver.last_written.pop(self.ref, None)

        def patch(record: Json) -> Json:
            nonlocal before
            before = progress_of(record) if self._is_ours(record) else None
            if before is None:
                return {}
            after = change(before)
            # An answer left on the record is spent by the write that acts on it, and is void before any failure.
            answer = self._driver.answer_on(record) if after.state != before.state else None
            marks = self._marks(after)
            marks["metadata"]["labels"] = {FAILED: "true" if after.state == State.FAILED else None}
            if "managedFields" in record["metadata"] and not self._is_owner:
                # This turns field tracking off for the record, which is much of the API server's cost for each write.
                marks["metadata"]["managedFields"] = [{}]
            return (answer[1] if answer else {}) | marks

        record = await self._kube.edit(self.ref, patch, known=known)
        if record is None or before is None or (after := progress_of(record)) is None:
            return None
        if self._stage.hook:
            return after
        news = self._driver.record_events(self._stage, before, after)
        if after.state == State.RUNNING:
            keep(self._driver.last_written, self.ref, asyncio.create_task(self._try_to_show(record, news)))
        else:
            await self._show(record, news)
        return after

    async def _show(self, record: Json, news: list[Event]) -> Json | None:
        ref = Ref.to(self.ref.kind, record)
        written, *_ = await asyncio.gather(
            self._kube.edit(ref, self._status, subresource="status", known=record),
            *(events.record(self._kube, ref, each) for each in news),
        )
        return written

    async def _try_to_show(self, record: Json, news: list[Event]) -> Json | None:
        with suppress(KubeError):
            return await self._show(record, news)
        return None

    async def _last_written(self) -> Json | None:
        if (writing := self._driver.last_written.get(self.ref)) is None:
            return None
        await asyncio.wait([writing])
        return None if writing.exception() else writing.result()

    async def as_last_written(self, node_state: NodeState) -> Json | None:
        """The record as this worker last wrote it. It saves the read before a write, which fails if it is stale."""
        record = await self._last_written()
        progress = progress_of(record) if record and self._is_ours(record) else None
        return record if progress and progress.node_state() == node_state else None

    async def as_it_stands(self, node_state: NodeState) -> Json | None:
        return await self.as_last_written(node_state) or await self.read()

    def _status(self, record: Json) -> Json:
        progress = progress_of(record)
        return {"status": self._driver.record_status(record, self._stage, progress)} if progress else {}

    def _marks(self, progress: NodeProgress) -> Json:
        annotations = {PROGRESS: json.dumps(progress.wire(), separators=(",", ":"), ensure_ascii=False)}
        if not self._is_owner:
            annotations |= progress.summary(self._plan.owner.workflow_id).patch()["metadata"]["annotations"]
        return {"metadata": {"annotations": annotations}}

    def _is_ours(self, record: Json) -> bool:
        return labels_of(record).get(OWNER_UID) == self._plan.owner.uid

    async def _remove_leftover(self, record: Json) -> None:
        other = owner_of_record(record) or Ref.to(self.ref.kind, record)
        user = await self._kube.read(other)
        if user and is_in_hand(user) and summary_of(user).workflow_id == other.workflow_id:
            raise BadInput(f"{self.ref} is in use by {other}. Let that finish, or delete it")
        await self._kube.delete(Ref.to(self.ref.kind, record))
