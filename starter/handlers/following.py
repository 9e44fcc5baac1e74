"""Follows a resource until it stops, through API outages, and never takes an old result for the new one."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import typer

from slipway_operator.core.objects import OWNER_UID, is_deleting
from slipway_operator.core.progress import State, progress_of
from slipway_operator.core.status import Phase
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.watch import Informer, watch_objects
from slipway_operator.starter.input.options import Format
from slipway_operator.starter.targets import Target
from slipway_operator.starter.views.printing import warn
from slipway_operator.starter.views.progress import Display, display_for
from slipway_operator.starter.views.status_view import NodeRow, unheard

_PATIENCE = 10
"""Seconds before saying that no worker has picked a change up."""
_FRAME = 0.2


async def follow_all(
    targets: Sequence[Target],
    output: Format = Format.TEXT,
    hoped: Phase | None = Phase.SUCCEEDED,
    *,
    attended: bool = False,
) -> None:
    """Exit 1 unless each of them ends as hoped. `attended` means that the work may stop when this command does."""
    endings = []
    for target in targets:
        try:
            endings.append(await Follower(target, display_for(output)).run())
        except asyncio.CancelledError:
            if not attended:
                warn(f"It goes on without you. To follow it again: slipway watch {target.ref.argument}")
            raise
    if any(ending != hoped for ending in endings):
        raise typer.Exit(1)


class Follower:
    def __init__(self, target: Target, display: Display) -> None:
        self.target, self._display, self._kube = target, display, target.context.kube
        self._rows: dict[str, NodeRow] = {}
        self._gone = False
        self._failures = 0

    async def run(self) -> Phase | None:
        """The phase that it stopped in, or None if it was deleted. One that ignores an edit has failed."""
        try:
            async with asyncio.TaskGroup() as group:
                helpers = [group.create_task(self._watch_nodes()), group.create_task(self._draw())]
                await self._watch_resource()
                for helper in helpers:
                    helper.cancel()
            if self._gone:
                self._display.note(f"{self.target.ref} was deleted.")
                return None
            await self._catch_up()
            self._display.show(self.target, self._rows.values())
            if self.target.summary.edited:
                return Phase.FAILED
            return Phase.SUCCEEDED if self.target.is_at_rest else self.target.summary.phase
        finally:
            self._display.close()

    async def _watch_resource(self) -> None:
        ref, cache = self.target.ref, Informer(lambda obj: obj, lambda *_: None)
        async for change in watch_objects(self._kube, ref.kind, ref.namespace, fields=f"metadata.name={ref.name}"):
            cache.see(change)
            if change.type == "BROKEN":
                self._failures += 1
                if self._failures == 2:  # The first is routine when one of several API servers restarts.
                    self._display.note(f"Lost sight of {ref}, and trying again: {change.object['message']}")
            elif cache.synced:
                self._failures = 0
                obj = next((each for each in cache.marks.values() if each["metadata"]["uid"] == ref.uid), None)
                self._gone = obj is None
                self.target = replace(self.target, obj=obj or self.target.obj)
                if self._gone or (self.target.has_stopped and not is_deleting(self.target.obj)):
                    return

    async def _watch_nodes(self) -> None:
        if not (driver := self.target.served.rollout):
            return
        is_history = True
        labels = f"{OWNER_UID}={self.target.ref.uid}"
        async for event, record in watch_objects(self._kube, driver.record_kind, labels=labels):
            if event == "LISTED":
                is_history = False
            elif event in ("ADDED", "MODIFIED") and (progress := progress_of(record)):
                self._take(NodeRow.of(progress), tell=not (is_history and progress.over))

    async def _catch_up(self) -> None:
        """The nodes have a watch of their own, which may lag behind the resource's last word."""
        with suppress(KubeError):
            async for progress in self.target.records():
                row = NodeRow.of(progress)
                self._take(row, tell=_key(row) in self._rows or row.state == State.FAILED)

    def _take(self, row: NodeRow, *, tell: bool) -> None:
        before, self._rows[_key(row)] = self._rows.get(_key(row)), row
        moved = not before or (before.state, before.step, before.detail) != (row.state, row.step, row.detail)
        # A failure that has just been answered is old news.
        if tell and moved and (row.state != State.FAILED or self.target.is_current):
            self._display.node_moved(self.target, row)

    async def _draw(self) -> None:
        heard, complained = time.monotonic(), False
        while True:
            await asyncio.sleep(_FRAME)
            self._display.show(self.target, self._rows.values())
            if self.target.is_current or self.target.summary.retrying or self._failures:
                heard, complained = time.monotonic(), False
            elif not complained and time.monotonic() - heard > _PATIENCE:
                complained = True
                self._display.note(unheard(self.target))


def _key(row: NodeRow) -> str:
    return f"{row.stage}/{row.node}"
