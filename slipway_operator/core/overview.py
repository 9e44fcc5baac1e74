"""How a whole rollout is going, in words for people and in counts for its API's status fields."""

from dataclasses import replace
from math import ceil

from slipway_operator.core.controls import how_to_override
from slipway_operator.core.model import Model
from slipway_operator.core.plan import HookSide, Outline
from slipway_operator.core.policy import WIDEST
from slipway_operator.core.progress import State
from slipway_operator.core.schedule import StartNodes, Wait, WaveRef, WaveState, decide, window_wait
from slipway_operator.core.status import Event, Phase, Summary
from slipway_operator.core.text import count, first_line, first_sentence, gist, some
from slipway_operator.core.workloads import Choice

EDITED = "A planned field was edited after the plan was frozen. The edit is ignored; cancel and create a new one."
EDITED_LATE = "It was edited after it had ended, and it runs only once. The edit is not applied; create a new one."
_MOST_EVENTS = 20
_LONGEST_NOTE = 1000


class Overview(Model):
    summary: Summary
    paused: bool = False
    stages: int = 0
    stage: int | None = None
    """The index of the stage in hand. The counts below are of its nodes."""
    running: int = 0
    done: int = 0
    failed: int = 0
    events: list[Event] = []

    def differs_only_in_tally(self, other: "Overview") -> bool:
        def essence(overview: Overview) -> object:
            summary = overview.summary
            return summary.phase, summary.questions, summary.observed, overview.stage, overview.paused, overview.events

        return essence(self) == essence(other)


class Tally(Model):
    """What it takes to foresee the status that follows a choice of nodes."""

    state: WaveState
    shown: Overview

    def after(self, choice: Choice) -> Overview | None:
        """None unless the counts change, and nothing else does."""
        state = replace(self.state, nodes={**self.state.nodes}, in_flight={**self.state.in_flight}, choice=choice)
        if isinstance(action := decide(state), StartNodes):
            state.started(action)
            action = decide(state)
        overview = overview_of(state, action if isinstance(action, Wait) else Wait())
        return overview if overview != self.shown and overview.differs_only_in_tally(self.shown) else None


def overview_of(state: WaveState, wait: Wait) -> Overview:
    at = state.at
    controls = state.controls
    failed = state.failed
    done = state.done + sum(wave.size for wave in at.stage.waves[: at.wave_index])
    notes = {node: note for node, note in sorted(state.in_flight.items()) if note}
    first_note = next((f"{node}: {' '.join(note.split())}" for node, note in notes.items()), "")
    # A budget gets its room back from the nodes in flight, so whatever holds one of those is the cause.
    cause = "" if wait.budgets and first_note else wait.reason
    tally = f"{done} of {count(at.stage.size, 'node')} done in {at.stage.name}"
    in_hand = {"working on": state.placed, "next:": [*state.preparing, *state.prepared]}
    tally += "".join(f"; {what} {some(nodes)}" for what, nodes in in_hand.items() if nodes)
    tally += "; no other was started." if wait.halted and not state.in_flight else "."
    failures = [failed[0].message, *(gist(node.message) for node in failed[1:4])] if failed else []
    warnings = {"InvalidOptions": controls.problem, "PlanEdited": EDITED if controls.edited else ""}
    lines = [*failures, tally] if wait.halted else [tally, *failures]
    lines += [f"{node}: waiting for {note}" for node, note in notes.items()][:3]
    lines += [] if controls.stop else _advice(state, wait)
    lines += filter(None, warnings.values())

    events = [Event(reason=reason, message=text, warning=True) for reason, text in warnings.items() if text]
    events += [
        Event(reason="NodeFailed", message=node.message, warning=True, occasion=f"{at.stage.name}/{node.attempt}")
        for node in failed[:_MOST_EVENTS]
    ]
    events += [Event(reason="ApprovalNeeded", message=wait.reason)] if _asks_approval(wait) else []
    summary = Summary(
        phase=_phase(state, wait),
        blocked=bool(state.blocked),
        waiting_for=cause or first_note[:_LONGEST_NOTE] or some(state.placed or state.in_flight),
        message="\n".join(lines),
        done=done + sum(earlier.size for earlier in at.outline.stages[: at.stage_index]),
        total=at.outline.size,
        nodes=at.outline.nodes,
        stage=at.stage_index + 1,
        stages=len(at.outline.stages),
        stage_name=at.stage.name,
        stage_done=done,
        stage_nodes=at.stage.size,
        seconds_left=0 if state.blocked or not controls.window_open else _seconds_left(state),
        questions=wait.questions[:WIDEST],
        workflow_id=at.owner.workflow_id,
        observed=controls.fingerprint,
    )
    paused = [name for name, node in state.nodes.items() if node.state == State.PAUSED]
    overview = Overview(
        summary=summary,
        paused=controls.paused,
        stages=len(at.outline.stages),
        stage=at.stage_index,
        running=len({*(state.placed or state.in_flight), *paused}),
        done=done,
        failed=len(failed),
        events=events,
    )
    return _counted_beside(overview, at.outline, at.stage.hook) if at.stage.hook else overview


def _counted_beside(overview: Overview, outline: Outline, hook: HookSide) -> Overview:
    """A hook's stage changes no node, so the counts stay those of the stage beside it."""
    size = outline.stages[hook.beside].size
    done = size if hook.side == "after" else 0
    earlier = sum(stage.size for stage in outline.stages[: hook.beside])
    summary = overview.summary.but(done=earlier + done, stage=hook.beside + 1, stage_done=done, stage_nodes=size)
    return overview.but(summary=summary, stage=hook.beside, running=0, done=done, failed=0)


def describe_stages(outline: Outline, last: Overview | None, *, ended: bool = False) -> str:
    """A line for each stage, with how many of its nodes are done."""
    current = last.stage if last and last.stage is not None else 0
    in_hand = last.summary.phase.lower() if last and last.summary.phase in (Phase.FAILED, Phase.PAUSED) else "in hand"
    lines = []
    for index, stage in enumerate(outline.stages):
        done = stage.size if index < current else last.done if last and index == current else 0
        mark = "dry run" if outline.dry_run else "done"
        if done < stage.size:
            mark = "to do" if index > current else "stopped" if ended else in_hand
        lines.append(f"  {mark:<9}{stage.name}: {done} of {count(stage.size, 'node')}")
    return "\n".join(["Stages:", *lines]) if lines else ""


def milestone(before: Overview | None, now: Overview) -> str:
    """What is new, in a few words."""
    asked = before.summary.questions if before else []
    new = [question for question in now.summary.questions if question not in asked]
    if failed := [question.node for question in new if question.answer == "retry"]:
        return f"{some(failed, 3)} failed"
    if now.summary.waiting_for and (new or now.summary.blocked or not now.running):
        return f"waiting for {first_sentence(now.summary.waiting_for)}"
    return first_line(now.summary.message).removesuffix(".")


def _seconds_left(state: WaveState) -> int:
    """Stages that need no window are left out, since they take all their nodes side by side."""
    at = state.at.lead
    rounds = 0.0
    for stage_index, stage in enumerate(at.outline.stages):
        for wave_index, wave in enumerate(stage.waves if stage.needs_window else ()):
            width = WaveRef(at.owner, at.outline, stage_index, wave_index).width(state.controls.policy)
            if (stage_index, wave_index) > (at.stage_index, at.wave_index):
                rounds += ceil(wave.size / width)
            elif (stage_index, wave_index) == (at.stage_index, at.wave_index):
                rounds += ceil((wave.size - state.done) / width)
    return ceil(rounds * state.pace)


def _advice(state: WaveState, wait: Wait) -> list[str]:
    name = state.at.owner.argument
    lines = []
    if state.failed and (allowed := state.at.failures_allowed(state.controls.policy)):
        lines.append(f"{count(len(state.failed), 'node')} failed; the failure budget is {allowed}.")
    if state.failed:
        lines.append(f"Fix the cause, then run: slipway retry {name}")
    if state.failed and (hook := state.at.stage.hook):
        override = how_to_override(state.at.owner, state.controls.policy.override, "hook", hook.name)
        lines.append(f"Or, to go on without this hook, run: {override}")
    if state.failed:
        lines.append(f"Or, to give up, run: slipway cancel {name}")
    if _asks_approval(wait):
        lines.append(f"To go on, run: slipway approve {name}")
    if state.controls.paused:
        lines.append(f"To go on, run: slipway resume {name}")
    if wait.reason == window_wait(state.controls):
        lines.append(f"To go on now, run: slipway set {name} --window ''")
    is_advised = any("run: " in note for note in state.in_flight.values())
    if state.blocked and not (state.failed or is_advised):
        lines.append(f"To give up, run: slipway cancel {name}")
    if state.at.stage.is_trial and (state.failed or not state.nodes):
        lines.append(f"To go back and lose no write, run: slipway rollback {name} --control-plane --cancel")
    return lines


def _asks_approval(wait: Wait) -> bool:
    return any(question.answer == "approve" for question in wait.questions)


def _phase(state: WaveState, wait: Wait) -> Phase:
    if state.controls.stop:
        return Phase.DELETING if state.controls.deleting else Phase.CANCELLING
    return Phase.FAILED if wait.halted else Phase.PAUSED if state.controls.paused else Phase.RUNNING
