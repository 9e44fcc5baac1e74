"""The rollout workflow of format 1, with the pure functions that decide its commands. Do not change what it calls.

A run that began here starts no further node, and continues as new in `workflows.rollout` once none is in flight.
"""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError, WorkflowAlreadyStartedError

from slipway_operator.activities.rollout.finish import EndActivities
from slipway_operator.activities.rollout.payloads import (
    NOTE,
    CleanUpCall,
    ControlsCall,
    Ending,
    NodeJob,
    Note,
    Page,
    Placement,
    PlanCall,
    PlanResult,
    ShowCall,
    WaveCall,
)
from slipway_operator.activities.rollout.plan.freeze import PlanActivities
from slipway_operator.activities.rollout.stage import WaveActivities
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.overview import EDITED, Overview
from slipway_operator.core.plan import CANARY, Outline, StageOutline, WaveOutline
from slipway_operator.core.policy import WIDEST, ControlAnnotations, Policy, share
from slipway_operator.core.progress import Decision, NodeState, State, Verb
from slipway_operator.core.status import Event, Phase, Question, Summary
from slipway_operator.core.text import count, first_line, format_duration, some
from slipway_operator.workflows import search
from slipway_operator.workflows.base import CHANGED, ObjectWorkflow, Start, history_is_long
from slipway_operator.workflows.calls import cause_of, run_activity, run_local_activity
from slipway_operator.workflows.node import NODE_FAILED, MaintainNode

_BETWEEN_TALLIES = timedelta(seconds=2)
_BETWEEN_STARTS, _LONGEST_RAMP = timedelta(milliseconds=300), timedelta(seconds=3)
_ENDINGS = {"succeeded": Phase.SUCCEEDED, "cancelled": Phase.CANCELLED, "deleted": Phase.DELETING}
_HARMLESS_WIDTH = 20
_MOST_EVENTS = 20


@dataclass(frozen=True)
class WaveRef:
    """One wave of one stage."""

    outline: Outline
    stage_index: int
    wave_index: int

    @property
    def stage(self) -> StageOutline:
        return self.outline.stages[self.stage_index]

    @property
    def wave(self) -> WaveOutline:
        return self.stage.waves[self.wave_index]

    def approval(self, subject: str) -> str:
        return f"{self.stage.name}/{subject}@{self.outline.id}"

    def gated(self, policy: Policy) -> bool:
        """Whether a person must approve before this wave's first node."""
        if self.stage.non_disruptive:
            return False
        if self.wave_index == 0:
            first = all(stage.non_disruptive for stage in self.outline.stages[: self.stage_index])
            return "stage" in policy.gates or (first and "start" in policy.gates)
        after_canary = self.stage.waves[self.wave_index - 1].name == CANARY
        return ("canary" in policy.gates and after_canary) or (
            "zone" in policy.gates and self.wave.name.startswith("zone-")
        )

    def width(self, policy: Policy) -> int:
        if self.stage.non_disruptive:
            return _HARMLESS_WIDTH
        return 1 if self.wave.serial else min(policy.limit(self.stage.size) or 1, WIDEST)

    def failures_allowed(self, policy: Policy) -> int:
        return 0 if self.wave.serial or self.stage.non_disruptive else share(policy.failure_budget, self.stage.size)


@dataclass
class Move:
    start: dict[str, Decision | None] = field(default_factory=dict)
    waiting_for: str = ""
    questions: list[Question] = field(default_factory=list)
    halted: bool = False
    """Failures keep it from going on."""


def failure_token(stage: str, node: NodeState) -> str:
    return f"{stage}/{node.node}/{node.attempt}"


def next_move(
    place: WaveRef,
    nodes: Sequence[NodeState],
    in_flight: Collection[str],
    controls: Controls,
    *,
    begun: bool,
    admit: bool,
    more: bool = False,
) -> Move:
    """`nodes` are unfinished, in order, and `more` may follow. With `admit` false, only nodes already begun go on."""
    move = Move()
    if controls.stop:
        return move
    idle = [node for node in nodes if node.node not in in_flight]
    failed = []
    for node in idle:
        if node.state == State.FAILED:
            token = failure_token(place.stage.name, node)
            if (verb := _answer(token, controls)) and not controls.paused:
                move.start[node.node] = Decision(verb=verb, attempt=node.attempt)
            else:
                failed.append(node)
                move.questions += [] if verb else [Question(answer="retry", token=token, node=node.node)]
        elif _has_begun(node) and not controls.paused:
            move.start[node.node] = None
    fresh = [node.node for node in idle if node.state == State.WAITING and not _has_begun(node)]
    busy = len(in_flight) + len(move.start)
    # A failed node is still down, so it takes up room wherever nodes that are down are counted.
    room = place.width(controls.policy) - (len(failed) if controls.policy.max_unavailable else 0)
    out_of_budget = len(failed) > place.failures_allowed(controls.policy)
    move.halted = out_of_budget or (bool(failed) and not busy and (room <= 0 or not (fresh or more)))
    if move.halted:
        move.waiting_for = "retry, skip or cancel" if move.questions else "resume"
    elif controls.paused:
        move.waiting_for = "resume"
    elif fresh and admit:
        _admit(move, place, fresh[: max(0, room - busy)], controls, begun=begun)
    return move


def _admit(move: Move, place: WaveRef, candidates: list[str], controls: Controls, *, begun: bool) -> None:
    gate = place.approval(place.wave.name)
    if controls.problem:
        move.waiting_for = "valid options"
    elif not begun and place.gated(controls.policy) and gate not in controls.approve:
        move.waiting_for = f"approval of {place.wave.name} in {place.stage.name}"
        move.questions.append(Question(answer="approve", token=gate))
    elif not controls.window_open and not place.stage.non_disruptive:
        opens = controls.window_changes_at
        move.waiting_for = "the maintenance window" + (f", which opens {opens:%a %Y-%m-%d %H:%M} UTC" if opens else "")
    else:
        each = "node" in controls.policy.gates and not place.stage.non_disruptive
        for node in candidates:
            if each and place.approval(node) not in controls.approve:
                move.waiting_for = move.waiting_for or f"approval of {node} in {place.stage.name}"
                move.questions.append(Question(answer="approve", token=place.approval(node), node=node))
            else:
                move.start[node] = None


def _has_begun(node: NodeState) -> bool:
    return node.state in (State.RUNNING, State.PAUSED) or (node.state == State.WAITING and node.attempt > 1)


def _answer(token: str, controls: ControlAnnotations) -> Verb | None:
    answers: tuple[tuple[Verb, list[str]], ...] = (
        ("retry", controls.retry),
        ("skip", controls.skip),
        ("skip-node", controls.skip_node),
    )
    return next((verb for verb, tokens in answers if token in tokens), None)


def overview_of(
    owner: Ref,
    place: WaveRef,
    nodes: Sequence[NodeState],
    in_flight: Mapping[str, str],
    move: Move,
    controls: Controls,
    *,
    done_in_wave: int,
) -> Overview:
    """`in_flight` holds each node in flight, with what it is waiting for if that is worth telling."""
    stage = place.stage
    done = done_in_wave + sum(wave.size for wave in stage.waves[: place.wave_index])
    failed = [node for node in nodes if node.state == State.FAILED and node.node not in in_flight]
    notes = [f"{node}: waiting for {note}" for node, note in sorted(in_flight.items()) if note]
    tally = f"{done} of {count(stage.size, 'node')} done in {stage.name}"
    tally += f"; working on {some(in_flight)}." if in_flight else "; no other was started." if move.halted else "."
    failures = [failed[0].message, *(first_line(node.message) for node in failed[1:4])] if failed else []
    lines = [*failures, tally] if move.halted else [tally, *failures]
    lines += notes[:3]
    if failed and not controls.stop:
        allowed = place.failures_allowed(controls.policy)
        lines += [f"{count(len(failed), 'node')} failed; the failure budget is {allowed}."] if allowed else []
        lines.append(f"Fix the cause, then run: slipway retry {owner.argument}")
    if asking := any(question.answer == "approve" for question in move.questions):
        lines.append(f"To go on, run: slipway approve {owner.argument}")
    if controls.paused and not controls.stop:
        lines.append(f"To go on, run: slipway resume {owner.argument}")
    warnings = {"InvalidOptions": controls.problem, "PlanEdited": EDITED if controls.edited else ""}
    lines += filter(None, warnings.values())
    events = [Event(reason=reason, message=text, warning=True) for reason, text in warnings.items() if text]
    events += [
        Event(reason="NodeFailed", message=node.message, warning=True, occasion=f"{stage.name}/{node.attempt}")
        for node in failed[:_MOST_EVENTS]
    ]
    events += [Event(reason="ApprovalNeeded", message=move.waiting_for)] if asking else []
    first_note = next((f"{node}: {' '.join(note.split())}" for node, note in sorted(in_flight.items()) if note), "")
    summary = Summary(
        phase=_phase(move, controls),
        waiting_for=move.waiting_for or first_note[:300] or some(in_flight),
        message="\n".join(lines),
        done=done + sum(earlier.size for earlier in place.outline.stages[: place.stage_index]),
        total=place.outline.size,
        questions=move.questions[:WIDEST],
    )
    return Overview(
        summary=summary,
        paused=controls.paused,
        stages=len(place.outline.stages),
        stage=place.stage_index,
        running=len(in_flight) + sum(node.state == State.PAUSED and node.node not in in_flight for node in nodes),
        done=done,
        failed=len(failed),
        events=events,
    )


def _phase(move: Move, controls: Controls) -> Phase:
    if controls.stop:
        return Phase.DELETING if controls.deleting else Phase.CANCELLING
    return Phase.FAILED if move.halted else Phase.PAUSED if controls.paused else Phase.RUNNING


def _essence(overview: Overview) -> object:
    return overview.summary.phase, overview.summary.questions, overview.stage, overview.paused, overview.events


class ReleasedRollout(ObjectWorkflow):
    cleans_up = True
    runs_once = True
    honours_cancel = True

    def __init__(self, start: Start, *, insisted: bool) -> None:
        super().__init__(start)
        self._insisted = insisted
        self._chances = 0
        self._handing_over = False
        workflow.set_signal_handler(CHANGED, self.on_changed)
        workflow.set_signal_handler(NOTE, self.on_note)
        self._continued, self._bookmark = start.continued, start.bookmark
        self._recovering = False
        self._controls = Controls()
        self._nodes: dict[str, NodeState] = {}
        self._in_flight: dict[str, str] = {}
        self._children: list[asyncio.Task[None]] = []
        self._done_in_wave = 0
        self._moved = False
        self._shown: Overview | None = None
        self._tally_due: asyncio.Task[None] | None = None

    def on_note(self, note: Note) -> None:
        if note.node in self._in_flight:
            self._in_flight[note.node], self._moved = note.text, True

    def _should_continue_as_new(self) -> bool:
        """True as soon as the history is caught up with. Each call has its own patch, since an answer is remembered."""
        self._chances += 1
        self._handing_over = self._handing_over or workflow.patched(f"hand-over-{self._chances}")
        return self._handing_over or history_is_long()

    async def roll_out(self) -> None:
        resumption = PlanCall(owner=self.owner, position=self._bookmark and self._bookmark[:2])
        opening = await run_activity(PlanActivities.plan_or_adopt, resumption, "Plan, or adopt what is done")
        if opening is None:
            return
        ending = opening.ending or await self._run_stages(opening)
        closing = CleanUpCall(owner=self.owner, ending=ending, cluster=opening.outline.cluster)
        remarks = await run_activity(EndActivities.clean_up, closing, "Remove agents, cordons and locks")
        await self._show_end(opening.outline, ending, remarks)

    async def _run_stages(self, opening: PlanResult) -> Ending:
        # Work that this workflow did not do means that an earlier one was terminated, or lost with Temporal's data.
        self._recovering = opening.furthest is not None and not self._continued
        self._continued = self.changed = True
        outline, bookmark, self._bookmark = opening.outline, self._bookmark, None
        finished = bookmark[2] if bookmark and bookmark[:2] == opening.furthest else 0
        for stage_index, stage in enumerate(outline.stages):
            for wave_index in range(len(stage.waves)):
                if opening.furthest and (stage_index, wave_index) < opening.furthest:
                    continue
                await self._run_wave(WaveRef(outline, stage_index, wave_index), finished)
                finished = 0
                if self._controls.stop:
                    return "deleted" if self._controls.deleting else "cancelled"
        return "succeeded"

    async def _run_wave(self, place: WaveRef, finished: int) -> None:
        wave = WaveCall(owner=self.owner, stage=place.stage_index, wave=place.wave_index)
        while not self._controls.stop:
            if self._should_continue_as_new() and not self._recovering:
                workflow.continue_as_new(Start(owner=self.owner, continued=True))
            wanted, finished = wave.but(finished=finished), 0
            page = await run_local_activity(
                WaveActivities.read_page, wanted, f"Adopt {place.wave.name} of {place.stage.name}"
            )
            if place.stage.taints and place.wave_index == 0 and not page.begun:
                await run_activity(WaveActivities.taint_pending, wave, "Taint the nodes still to come")
            placing = asyncio.create_task(self._place_agents(place, page))
            done = await self._run_page(place, page)
            if self._controls.stop:
                placing.cancel()
            await asyncio.gather(placing, return_exceptions=True)
            if done and (place.wave.name != CANARY or await self._soak(place, wave)):
                return
            if page.more and not (self._nodes or self._recovering or self._controls.stop):
                bookmark = (place.stage_index, place.wave_index, page.end)
                workflow.continue_as_new(Start(owner=self.owner, continued=True, bookmark=bookmark))

    async def _place_agents(self, place: WaveRef, page: Page) -> None:
        """No node waits for this or fails with it: one whose turn comes first starts its own agent."""
        if place.outline.agents and page.nodes:
            placement = Placement(owner=self.owner, nodes=[node.node for node in page.nodes])
            await run_activity(WaveActivities.place_agents, placement, "Start the agents")

    async def _run_page(self, place: WaveRef, page: Page) -> bool:
        """The sliding window. It returns with no node in flight, and says whether the wave is done."""
        self._nodes, self._done_in_wave, begun = {node.node: node for node in page.nodes}, page.done, page.begun
        self.changed = self.changed or any(node.state == State.FAILED for node in page.nodes)
        agents_stopped = False
        while True:
            await self._read_controls(place)
            self._moved = False
            admit = not self._recovering and not self._should_continue_as_new()
            nodes = list(self._nodes.values())
            move = next_move(place, nodes, self._in_flight, self._controls, begun=begun, admit=admit, more=page.more)
            idle = not self._in_flight and not move.start
            if idle and self._recovering and self._nodes and not self._controls.stop:
                await run_activity(StatusActivities.pause, self.about, "Pause until a person has looked")
                self._recovering, self.changed = False, True
                continue
            if idle and page.more and not move.halted and all(node.state == State.FAILED for node in nodes):
                return False
            await self._start(place, move)
            begun, agents_stopped = begun or bool(move.start), agents_stopped and idle
            if idle and (self._controls.stop or not self._nodes or not admit):
                return not self._nodes and not page.more
            if idle and move.halted and not agents_stopped:
                closing = CleanUpCall(owner=self.owner, ending="cancelled", cluster=place.outline.cluster)
                await run_activity(EndActivities.stop_agents, closing, "Remove the agents until a person decides")
                agents_stopped = True
            await self._wait_for_news()

    async def _start(self, place: WaveRef, move: Move) -> None:
        self._in_flight |= dict.fromkeys(move.start, "")
        # A node checks the published phase before it begins, so a failure that is over must be withdrawn first.
        if self._shown is None or self._shown.summary.phase == Phase.FAILED:
            await self._show(place, move)
        self._children = [child for child in self._children if not child.done()]
        # Nodes that open a window at the same instant go through every step together, and slow one another down.
        spread = move.start and not (self._children or place.stage.non_disruptive or place.outline.dry_run)
        gap = min(_BETWEEN_STARTS, _LONGEST_RAMP / len(move.start)) if spread else timedelta()
        self._children += [
            asyncio.create_task(self._maintain(place, node, decision, delay=index * gap))
            for index, (node, decision) in enumerate(move.start.items())
        ]
        await self._show(place, move)

    async def _maintain(self, place: WaveRef, node: str, decision: Decision | None, *, delay: timedelta) -> None:
        job = NodeJob(
            owner=self.owner,
            stage=place.stage_index,
            wave=place.wave_index,
            node_state=self._nodes[node],
            decision=decision,
            delay=delay,
            steps=place.stage.steps,
            dry_run=place.outline.dry_run,
        )
        searchable = workflow.info().typed_search_attributes.get(search.KIND) is not None
        try:
            node_state = await workflow.execute_child_workflow(
                MaintainNode.run,
                job,
                id=f"{self.owner.workflow_id}/{place.stage.name}/{node}",
                static_summary=f"{node}: {place.stage.name}"[:200],
                search_attributes=search.attributes(self.owner, node) if searchable else None,
                memo=workflow.memo(),
            )
        except (ChildWorkflowError, WorkflowAlreadyStartedError) as error:
            node_state = self._after_failed_child(job, error)
        if node_state.state in (State.WAITING, State.PAUSED):
            # It saw something on the resource that this workflow may not have heard of yet.
            await self._let_news_arrive()
        del self._in_flight[node]
        if node_state.over:
            del self._nodes[node]
            self._done_in_wave += 1
        else:
            self._nodes[node], self.changed = node_state, True
        self._moved = True

    def _after_failed_child(self, job: NodeJob, error: Exception) -> NodeState:
        """A child that was terminated is run again from its record, and then the rollout waits for a person."""
        if isinstance(error.__cause__, ApplicationError) and error.__cause__.type == NODE_FAILED:
            return NodeState.model_validate(error.__cause__.details[0])
        if isinstance(error.__cause__, ActivityError):
            message, attempt = f"{job.node_state.node}: {cause_of(error)}", job.node_state.attempt + bool(job.decision)
            return job.node_state.but(state=State.FAILED, message=message, attempt=attempt)
        self._recovering = self._recovering or isinstance(error, ChildWorkflowError)
        return job.node_state.but(state=State.PAUSED)

    async def _let_news_arrive(self) -> None:
        if not (self._controls.paused or self._controls.stop):
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self.changed, timeout=1)

    async def _read_controls(self, place: WaveRef) -> None:
        if self.changed:
            self.changed = False
            failed = [name for name, node in self._nodes.items() if node.state == State.FAILED]
            request = ControlsCall(owner=self.owner, stage=place.stage_index, failed=failed)
            self._controls = await run_local_activity(
                WaveActivities.read_controls, request, "Read pause, answers and pacing"
            )
            self.observed = self._controls.fingerprint

    async def _wait_for_news(self) -> None:
        turns = self._controls.window_changes_at
        timeout = max(turns - workflow.now(), timedelta(seconds=1)) if turns else None
        try:
            await workflow.wait_condition(
                lambda: self.changed or self._moved, timeout=timeout, timeout_summary="Maintenance window"
            )
        except TimeoutError:
            self.changed = True

    async def _show_later(self) -> None:
        await workflow.sleep(_BETWEEN_TALLIES, summary="Next status update")
        self._moved = True

    async def _soak(self, place: WaveRef, wave: WaveCall) -> bool:
        if not (soak := self._controls.policy.soak):
            return True
        await self._show(place, Move(waiting_for=f"the canaries to soak for {format_duration(soak)}"))
        lasted = await run_activity(WaveActivities.soak, wave, "Soak the canaries")
        self.changed = True
        return lasted

    async def _show(self, place: WaveRef, move: Move) -> None:
        nodes = list(self._nodes.values())
        overview = overview_of(
            self.owner, place, nodes, self._in_flight, move, self._controls, done_in_wave=self._done_in_wave
        )
        # A child starts only once this write is over, and in a wide window nodes start and end all the time.
        hurried = bool(move.start) or len(self._in_flight) > 1
        if self._tally_due and self._tally_due.done():
            self._tally_due, hurried = None, False
        if hurried and self._shown and _essence(overview) == _essence(self._shown):
            self._tally_due = self._tally_due or asyncio.create_task(self._show_later())
        else:
            await self._publish(overview)

    async def _show_end(self, outline: Outline, ending: Ending, remarks: list[str]) -> None:
        last = self._shown or Overview(summary=Summary(total=outline.size), stages=len(outline.stages))
        if ending == "succeeded":
            result = "nothing to do" if not outline.stages else "dry run done" if outline.dry_run else "done"
            lines, done = [f"{outline.goal}: {result}.", *remarks], outline.size
        else:
            lines, done = [f"{ending.capitalize()}. Its nodes were uncordoned and unlocked."], last.summary.done
        message = "\n".join([*lines, *([EDITED] if self._controls.edited else [])])
        summary = Summary(phase=_ENDINGS[ending], message=message, done=done, total=outline.size, finished=True)
        events = [Event(reason=ending.capitalize(), message=message)]
        await self._publish(last.but(summary=summary, running=0, events=events))

    async def give_up(self, cause: str) -> None:
        question = Question(answer="retry", token=f"plan/{self.observed}")
        summary = Summary(phase=Phase.FAILED, message=cause, questions=[question], settled=True)
        event = Event(reason="Refused", message=cause, warning=True, occasion=self.observed)
        await self._publish(Overview(summary=summary, events=[event]))

    async def _publish(self, overview: Overview) -> None:
        overview = overview.but(summary=self.stamp(overview.summary))
        if overview != self._shown:
            told, self._shown = self._shown.events if self._shown else [], overview
            news = overview.but(events=[event for event in overview.events if event not in told])
            summary = f"{overview.summary.phase}: {first_line(overview.summary.message)}"
            await run_local_activity(StatusActivities.show, ShowCall(owner=self.owner, overview=news), summary)
