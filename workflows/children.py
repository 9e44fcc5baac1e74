"""What runs beside a stage's loop, and the inbox of typed events through which it reports to that loop."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    ChildWorkflowError,
    WorkflowAlreadyStartedError,
    is_cancelled_exception,
)

from slipway_operator.activities.rollout.finish import EndActivities
from slipway_operator.activities.rollout.node_selection import ChoiceActivities
from slipway_operator.activities.rollout.payloads import BudgetsCall, CleanUpCall, NodeJob, Note, Placement
from slipway_operator.activities.rollout.stage import WaveActivities
from slipway_operator.core.plan import CONTROL_PLANES
from slipway_operator.core.progress import Decision, NodeState, State
from slipway_operator.core.schedule import WaveRef, WaveState
from slipway_operator.core.status import child_workflow_id
from slipway_operator.core.text import some
from slipway_operator.workflows import search
from slipway_operator.workflows.calls import cause_of, detail_of, run_activity
from slipway_operator.workflows.node import NODE_FAILED, MaintainNode

_BETWEEN_STARTS = timedelta(milliseconds=200)
_LONGEST_RAMP = timedelta(seconds=3)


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
    """How long it took, if it went through its place in the window in one go."""


Event = ControlsChanged | StatusDue | BudgetsRelaxed | CancelAsked | NodeEnded | Note


class Inbox:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._timers: dict[type, tuple[datetime, asyncio.Task[None]]] = {}

    def put(self, event: Event) -> None:
        self._events.append(event)

    def take_all(self) -> list[Event]:
        events = self._events
        self._events = []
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


class Children:
    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        self._nodes: dict[str, asyncio.Task[None]] = {}
        self._placing: asyncio.Task[None] | None = None
        self._agents_stopped = False
        self._watch: asyncio.Task[None] | None = None
        self._watched: set[str] = set()

    def start(self, state: WaveState, nodes: dict[str, Decision | None]) -> None:
        """Each node's end arrives in the inbox."""
        at = state.at
        # Nodes that start at the same instant go through every step together, and slow one another down.
        spread = not (self._nodes or state.preparing or at.stage.non_disruptive or at.outline.dry_run)
        gap = min(_BETWEEN_STARTS, _LONGEST_RAMP / len(nodes)) if spread else timedelta()
        for index, (node, decision) in enumerate(nodes.items()):
            self._nodes[node] = asyncio.create_task(
                self._maintain(state, _job(at, state.nodes[node], decision, index * gap))
            )
        self._agents_stopped = False
        if at.outline.agents and self._placing is None:
            # No node waits for this or fails with it: one whose turn comes first starts its own agent.
            placement = Placement(owner=at.owner, nodes=list(dict.fromkeys([*nodes, *state.nodes])))
            self._placing = asyncio.create_task(
                run_activity(WaveActivities.place_agents, placement, "Start the agents")
            )

    def watch_budgets(self, at: WaveRef, allowed: dict[str, int]) -> None:
        """`BudgetsRelaxed` arrives in the inbox when a budget allows more. A watch that covers these is kept."""

        async def watch() -> None:
            call = BudgetsCall(owner=at.owner, cluster=at.outline.cluster, allowed=allowed)
            with suppress(ActivityError):
                await run_activity(ChoiceActivities.await_budgets, call, f"Wait for {some(allowed, 3)}")
                self._inbox.put(BudgetsRelaxed())

        if allowed and not (self._watch and not self._watch.done() and allowed.keys() <= self._watched):
            if self._watch:
                self._watch.cancel()
            self._watch = asyncio.create_task(watch())
            self._watched = set(allowed)

    async def finish_placing(self, *, cancel: bool) -> None:
        if placing := self._placing:
            self._placing = None
            if cancel:
                placing.cancel()
            await asyncio.gather(placing, return_exceptions=True)

    async def stop_agents(self, at: WaveRef) -> None:
        if not self._agents_stopped:
            self._agents_stopped = True
            await self.finish_placing(cancel=True)
            call = CleanUpCall(owner=at.owner, ending="cancelled", cluster=at.outline.cluster)
            await run_activity(EndActivities.stop_agents, call, "Remove the agents while nothing runs")

    async def _maintain(self, state: WaveState, job: NodeJob) -> None:
        name = job.node_state.node
        attempt = job.node_state.attempt + bool(job.decision)
        answer = f"{job.decision.verb}, " if job.decision else ""
        part = ["prepare"] if job.node_state.ahead else []
        began = workflow.time() + job.delay.total_seconds()
        try:
            node = await workflow.execute_child_workflow(
                MaintainNode.run,
                job,
                id=child_workflow_id(job.owner, state.at.stage.name, name, *part),
                static_summary=" ".join([*part, name[:160]]) + (f" ({answer}attempt {attempt})" if attempt > 1 else ""),
                search_attributes=search.for_child(job.owner, name),
                memo=workflow.memo(),
            )
            whole = node.state == State.DONE and job.node_state.state in (State.WAITING, State.PREPARED) and not part
            ended = NodeEnded(node, seconds=workflow.time() - began if whole else 0)
        except (ChildWorkflowError, WorkflowAlreadyStartedError) as error:
            ended = self._after_failure(job.node_state, attempt, error)
        held_back = (State.WAITING, State.PAUSED, *(() if part else (State.PREPARED,)))
        if ended.node.state in held_back and not (state.controls.paused or state.controls.stop):
            # The node saw a pause that this stage has not heard of yet. Starting it again at once would spin.
            self._inbox.put(ControlsChanged())
            await workflow.sleep(timedelta(milliseconds=500), summary=f"Before {name} is tried again")
        del self._nodes[name]
        self._inbox.put(ended)

    def _after_failure(self, node: NodeState, attempt: int, error: Exception) -> NodeEnded:
        if failed := detail_of(error, NODE_FAILED):
            return NodeEnded(NodeState.model_validate(failed))
        if is_cancelled_exception(error) or is_cancelled_exception(error.__cause__ or error):
            self._inbox.put(CancelAsked())
            return NodeEnded(node.but(state=State.PAUSED))
        if isinstance(error.__cause__, ActivityError):
            return NodeEnded(node.but(attempt=attempt).failed(f"{node.node}: {cause_of(error)}", workflow.now()))
        return NodeEnded(node.but(state=State.PAUSED), lost=isinstance(error, ChildWorkflowError))


def _job(at: WaveRef, node: NodeState, decision: Decision | None, delay: timedelta) -> NodeJob:
    return NodeJob(
        owner=at.owner,
        stage=at.stage_index,
        wave=at.wave_index,
        node_state=node,
        decision=decision,
        delay=delay,
        steps=at.stage.steps,
        dry_run=at.outline.dry_run,
        control_plane=at.wave.name == CONTROL_PLANES and not at.stage.non_disruptive,
        lock_is_likely_free=not (delay or decision or at.wave.name == CONTROL_PLANES),
        parent=workflow.info().workflow_id,
    )
