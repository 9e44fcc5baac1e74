"""All that can happen to a stage arrives here as a typed event: signals, ended nodes and timers."""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta

from temporalio import workflow

from slipway_operator.activities.rollout.payloads import Note
from slipway_operator.core.progress import NodeState


class ControlsChanged: ...


class StatusDue: ...


class BudgetsRelaxed: ...


class CancelAsked:
    """Someone cancelled the stage or one of its nodes in Temporal."""


@dataclass(frozen=True)
class NodeEnded:
    node: NodeState
    lost: bool = False
    """Its workflow was terminated."""
    seconds: float = 0
    """How long it took, if it went from its first step to its last in one go."""


Event = ControlsChanged | StatusDue | BudgetsRelaxed | CancelAsked | NodeEnded | Note


class Inbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._timers: dict[type, tuple[datetime, asyncio.Task[None]]] = {}

    def put(self, event: Event) -> None:
        self._events.append(event)

    def take_all(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    async def wait(self) -> None:
        await workflow.wait_condition(lambda: bool(self._events))

    def due_at(self, kind: type) -> datetime | None:
        return self._timers[kind][0] if kind in self._timers else None

    def put_at(self, event: Event, at: datetime | None, summary: str) -> None:
        """Replaces any timer for that kind of event. With no time, it only removes the timer."""

        async def ring(at: datetime) -> None:
            await workflow.sleep(max(at - workflow.now(), timedelta(seconds=1)), summary=summary)
            del self._timers[type(event)]
            self.put(event)

        if at == self.due_at(type(event)):
            return
        if earlier := self._timers.pop(type(event), None):
            earlier[1].cancel()
        if at:
            self._timers[type(event)] = at, asyncio.create_task(ring(at))
