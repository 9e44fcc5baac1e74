"""Three ways to show progress: redrawn on a terminal, as plain lines in a log, and as JSON lines."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from datetime import datetime

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from slipway_operator.core.progress import State
from slipway_operator.core.status import Phase, Summary
from slipway_operator.core.text import printable
from slipway_operator.starter.input.options import Format
from slipway_operator.starter.targets import Target
from slipway_operator.starter.views.printing import say, say_json, warn
from slipway_operator.starter.views.status_view import (
    NODE_HEADINGS,
    NodeRow,
    explanation,
    headline,
    most_telling,
    resource_json,
)

_MOST_TO_NARRATE = 100
_NODE_NAMES = re.compile(r"([\w.-]+(, )?)*+( and \d+ more)?")
_COLOURS = {State.FAILED: "red", State.RUNNING: "cyan", State.PAUSED: "yellow", State.DONE: "green"}


class Display(ABC):
    def node_moved(self, target: Target, row: NodeRow) -> None:  # noqa: B027
        pass

    @abstractmethod
    def show(self, target: Target, rows: Collection[NodeRow]) -> None:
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

    def node_moved(self, target: Target, row: NodeRow) -> None:
        if _gets_own_line(target.summary, row):
            place = f"step {row.step}" if row.state == State.RUNNING else row.shown_state
            self._line(f"{row.node}  {row.stage}  {place}  {row.detail}".rstrip())

    def show(self, target: Target, rows: Collection[NodeRow]) -> None:
        summary = target.summary
        if not target.is_current and not summary.retrying:
            return
        moving = summary.phase == Phase.RUNNING and not (summary.questions or summary.retrying)
        details = [] if moving and target.served.rollout and _repeats_nodes(summary, rows) else explanation(target)
        news = summary.phase, summary.done * 100 // (summary.total or 1), details
        if news != self._told:
            self._told = news
            self._line(headline(target), *(f"          {line}" for line in details))

    def _line(self, first: str, *rest: str) -> None:
        say(f"{datetime.now():%H:%M:%S}  {first}", *rest)


def _gets_own_line(summary: Summary, row: NodeRow) -> bool:
    return row.state == State.FAILED or (summary.total <= _MOST_TO_NARRATE and row.state != State.WAITING)


def _repeats_nodes(summary: Summary, rows: Collection[NodeRow]) -> bool:
    """Whether the nodes' own lines have said it all. A command is worth repeating, on a line where it can be copied."""
    if _NODE_NAMES.fullmatch(summary.waiting_for):
        return True
    node = summary.waiting_for.partition(": ")[0]
    told = any(row.node == node and row.state == State.RUNNING and _gets_own_line(summary, row) for row in rows)
    return told and "run: " not in summary.message


class JsonLines(Display):
    def __init__(self) -> None:
        self._told: object = None

    def node_moved(self, target: Target, row: NodeRow) -> None:
        say_json({"type": "node", **row.json()}, indent=None)

    def show(self, target: Target, rows: Collection[NodeRow]) -> None:
        if (news := resource_json(target)) != self._told:
            self._told = news
            say_json({"type": "resource", **news}, indent=None)


class Screen(Display):
    def __init__(self, console: Console) -> None:
        self._live = Live(console=console, auto_refresh=False)

    def show(self, target: Target, rows: Collection[NodeRow]) -> None:
        summary = target.summary
        head = Table.grid(padding=(0, 2))
        bar = ProgressBar(summary.total, summary.done, width=24, complete_style="cyan") if summary.total else ""
        head.add_row(Text(headline(target), "bold"), bar)
        text = Text(printable("\n".join(explanation(target) if target.is_current else ["Waiting for a worker"])))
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
