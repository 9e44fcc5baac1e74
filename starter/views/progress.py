"""Follows a resource until it stops, and shows its progress: redrawn on a terminal, as plain lines, or as JSON."""

import asyncio
import re
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import typer
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slipway_operator.activities.notifications import standstill
from slipway_operator.core.objects import OWNER_UID, is_deleting
from slipway_operator.core.progress import State, progress_of
from slipway_operator.core.status import Phase, Summary, explanation
from slipway_operator.core.text import printable
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.watch import Informer, watch_objects
from slipway_operator.starter.flags import Format
from slipway_operator.starter.resources import Resource, still_cordoned
from slipway_operator.starter.views.status import (
    NODE_HEADINGS,
    NodeRow,
    headline,
    most_telling,
    resource_json,
    unheard,
)
from slipway_operator.starter.views.text import say, say_json, warn

_MOST_TO_NARRATE = 100
_NODE_NAMES = re.compile(r"([\w.-]+(, )?)*+( and \d+ more)?")
_COLOURS = {State.FAILED: "red", State.RUNNING: "cyan", State.PAUSED: "yellow", State.DONE: "green"}
_PATIENCE = 10
"""Seconds before saying that no worker has picked a change up."""
_LONG_STANDSTILL = 300
"""Seconds before asking whether a standing worker still runs. The cluster cannot tell."""
_FRAME = 0.2


class Display(ABC):
    def node_moved(self, resource: Resource, row: NodeRow) -> None:  # noqa: B027
        pass

    @abstractmethod
    def show(self, resource: Resource, rows: Collection[NodeRow]) -> None:
        """Called often, whether or not anything has changed."""

    def note(self, text: str) -> None:
        warn(text)

    def close(self) -> None:  # noqa: B027
        pass


def display_for(output: Format = Format.TEXT) -> Display:
    if output == Format.JSON:
        return JsonLines()
    console = Console()
    return Screen(console) if sys.stdout.isatty() and not console.is_dumb_terminal else PlainLines()


class PlainLines(Display):
    """A small rollout gets a line for each step. A large one gets its failures, and a line for each percent."""

    def __init__(self) -> None:
        self._told: object = None

    def node_moved(self, resource: Resource, row: NodeRow) -> None:
        if _gets_own_line(resource.summary, row):
            place = f"step {row.step}" if row.state == State.RUNNING else row.shown_state
            self._line(f"{row.node}  {row.stage}  {place}  {row.detail}".rstrip())

    def show(self, resource: Resource, rows: Collection[NodeRow]) -> None:
        summary = resource.summary
        if not resource.is_current and not summary.retrying:
            return
        moving = summary.phase == Phase.RUNNING and not (summary.questions or summary.retrying)
        details = (
            []
            if moving and resource.served.rollout and _repeats_nodes(summary, rows)
            else explanation(resource.summary)
        )
        news = summary.phase, summary.done * 100 // (summary.total or 1), details
        if news != self._told:
            self._told = news
            self._line(headline(resource), *(f"          {line}" for line in details))

    def _line(self, first: str, *rest: str) -> None:
        say(f"{datetime.now():%H:%M:%S}  {first}", *rest)


def _gets_own_line(summary: Summary, row: NodeRow) -> bool:
    return row.state == State.FAILED or (summary.total <= _MOST_TO_NARRATE and row.state != State.WAITING)


def _repeats_nodes(summary: Summary, rows: Collection[NodeRow]) -> bool:
    """Whether the summary adds nothing to the nodes' lines. One that suggests a command is always shown."""
    if _NODE_NAMES.fullmatch(summary.waiting_for):
        return True
    node = summary.waiting_for.partition(": ")[0]
    told = any(row.node == node and row.state == State.RUNNING and _gets_own_line(summary, row) for row in rows)
    return told and "run: " not in summary.message


class JsonLines(Display):
    def __init__(self) -> None:
        self._told: object = None

    def node_moved(self, resource: Resource, row: NodeRow) -> None:
        say_json({"type": "node", **row.json()}, indent=None)

    def show(self, resource: Resource, rows: Collection[NodeRow]) -> None:
        if (news := resource_json(resource)) != self._told:
            self._told = news
            say_json({"type": "resource", **news}, indent=None)


class Screen(Display):
    def __init__(self, console: Console) -> None:
        self._live = Live(console=console, auto_refresh=False)

    def show(self, resource: Resource, rows: Collection[NodeRow]) -> None:
        summary = resource.summary
        head = Table.grid(padding=(0, 2))
        bar = ProgressBar(summary.total, summary.done, width=24, complete_style="cyan") if summary.total else ""
        head.add_row(Text(headline(resource), "bold"), bar)
        text = Text(
            printable("\n".join(explanation(resource.summary) if resource.is_current else ["Waiting for a worker"]))
        )
        nodes = Table(box=None, pad_edge=False, expand=True)
        for heading in NODE_HEADINGS:
            nodes.add_column(heading, no_wrap=True, overflow="ellipsis", ratio=1 if heading == "DETAIL" else None)
        room = self._live.console.height - len(text.wrap(self._live.console, self._live.console.width)) - 5
        for row in most_telling(rows, max(3, min(room, 16))):
            cells = [Text(printable(cell)) for cell in row.cells()]
            cells[2].stylize(_COLOURS.get(row.state, "dim"))
            nodes.add_row(*cells)
        self._live.start()
        self._live.update(Group(head, nodes if rows else "", text), refresh=True)

    def note(self, text: str) -> None:
        self._live.console.print(Text(printable(text), "yellow"))

    def close(self) -> None:
        self._live.stop()


async def follow_all(
    resources: Sequence[Resource],
    output: Format = Format.TEXT,
    hoped: Phase | None = Phase.SUCCEEDED,
    *,
    attended: bool = False,
) -> None:
    """Exit 1 unless each of them ends as hoped. `attended` means that the work may stop when this command does."""
    endings = []
    for resource in resources:
        try:
            endings.append(await Follower(resource, display_for(output), attended=attended).run())
        except asyncio.CancelledError:
            if not attended:
                again = f"To follow it again: slipway watch {resource.ref.argument}"
                warn("\n".join([f"{resource.ref} goes on without you.", *await still_cordoned([resource]), again]))
            raise
    if any(ending != hoped for ending in endings):
        raise typer.Exit(1)


class Follower:
    def __init__(
        self,
        resource: Resource,
        display: Display,
        *,
        attended: bool = False,
        until: Callable[[Resource], bool] = lambda _: False,
    ) -> None:
        """It ends when the resource stops, or sooner if `until` holds of it."""
        self.resource = resource
        self._until = until
        self._attended = attended
        self._display = display
        self._kube = resource.context.kube
        self._rows: dict[str, NodeRow] = {}
        self._gone = False
        self._failures = 0

    async def run(self) -> Phase | None:
        """The phase that the resource stopped in, or None if it was deleted. An ignored edit counts as Failed."""
        try:
            async with asyncio.TaskGroup() as group:
                helpers = [
                    group.create_task(each) for each in (self._watch_nodes(), self._draw(), self._doubt_worker())
                ]
                await self._watch_resource()
                for helper in helpers:
                    helper.cancel()
            if self._gone:
                self._display.note(f"{self.resource.ref} was deleted.")
                return None
            await self._catch_up()
            self._display.show(self.resource, self._rows.values())
            if self.resource.summary.edited:
                return Phase.FAILED
            return Phase.SUCCEEDED if self.resource.is_at_rest else self.resource.summary.phase
        finally:
            self._display.close()

    async def _watch_resource(self) -> None:
        ref = self.resource.ref
        cache = Informer(lambda obj: obj, lambda *_: None)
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
                self.resource = replace(self.resource, obj=obj or self.resource.obj)
                has_stopped = self.resource.has_stopped and not is_deleting(self.resource.obj)
                if self._gone or has_stopped or self._until(self.resource):
                    return

    async def _watch_nodes(self) -> None:
        if not (driver := self.resource.served.rollout):
            return
        is_history = True
        labels = f"{OWNER_UID}={self.resource.ref.uid}"
        async for event, record in watch_objects(self._kube, driver.record_kind, labels=labels):
            if event == "LISTED":
                is_history = False
            elif event in ("ADDED", "MODIFIED") and (progress := progress_of(record)):
                self._take(NodeRow.of(progress), tell=not (is_history and progress.over))

    async def _catch_up(self) -> None:
        """Read the nodes' records once more, since their watch may lag behind the resource's."""
        with suppress(KubeError):
            async for progress in self.resource.records():
                row = NodeRow.of(progress)
                self._take(row, tell=_key(row) in self._rows or row.state == State.FAILED)

    def _take(self, row: NodeRow, *, tell: bool) -> None:
        before = self._rows.get(_key(row))
        self._rows[_key(row)] = row
        moved = not before or (before.state, before.step, before.detail) != (row.state, row.step, row.detail)
        # Until a worker has seen an answer, the record still shows the failure that was answered.
        if tell and moved and (row.state != State.FAILED or self.resource.is_current):
            self._display.node_moved(self.resource, row)

    async def _draw(self) -> None:
        heard = time.monotonic()
        complained = False
        while True:
            await asyncio.sleep(_FRAME)
            self._display.show(self.resource, self._rows.values())
            if self.resource.is_current or self.resource.summary.retrying or self._failures:
                heard = time.monotonic()
                complained = False
            elif not complained and time.monotonic() - heard > _PATIENCE:
                complained = True
                self._display.note(unheard(self.resource))

    async def _doubt_worker(self) -> None:
        seen = told = None
        while not self._attended:
            now = standstill(self.resource.summary), [(row.state, row.step) for row in self._rows.values()]
            if now[0] and now == seen != told:
                told = now
                self._display.note("Nothing has moved for a while. To check that a worker runs: slipway doctor")
            seen = now
            await asyncio.sleep(_LONG_STANDSTILL)


def _key(row: NodeRow) -> str:
    return f"{row.stage}/{row.node}"
