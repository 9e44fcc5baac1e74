"""The scheduler: from where a wave's nodes stand and what people have asked, to what starts now."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from resources.rollout.outline import Outline, StageOutline, WaveOutline
from resources.rollout.plan import CANARY
from resources.rollout.policy import WIDEST, Controls, Policy, share
from resources.rollout.progress import Decision, Standing, State, Verb
from resources.summary import Question

_HARMLESS_WIDTH = 20


class Steering(Controls):
    """Everything about the resource that may change while it runs, from one fresh read."""

    policy: Policy = Policy()
    fingerprint: str = ""
    deleting: bool = False
    problem: str = ""
    """Why its options cannot be understood. No node starts meanwhile."""
    edited: bool = False
    window_open: bool = True
    window_changes_at: datetime | None = None

    @property
    def stop(self) -> bool:
        return self.cancel or self.deleting


@dataclass(frozen=True)
class Place:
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
        if self.stage.harmless:
            return False
        if self.wave_index == 0:
            first = all(stage.harmless for stage in self.outline.stages[: self.stage_index])
            return "stage" in policy.gates or (first and "start" in policy.gates)
        after_canary = self.stage.waves[self.wave_index - 1].name == CANARY
        return ("canary" in policy.gates and after_canary) or (
            "zone" in policy.gates and self.wave.name.startswith("zone-")
        )

    def width(self, policy: Policy) -> int:
        if self.stage.harmless:
            return _HARMLESS_WIDTH
        return 1 if self.wave.serial else min(policy.limit(self.stage.size) or 1, WIDEST)

    def failures_allowed(self, policy: Policy) -> int:
        return 0 if self.wave.serial or self.stage.harmless else share(policy.failure_budget, self.stage.size)


@dataclass
class Move:
    start: dict[str, Decision | None] = field(default_factory=dict)
    waiting_for: str = ""
    questions: list[Question] = field(default_factory=list)
    halted: bool = False
    """Failures keep it from going on."""


def failure_token(stage: str, node: Standing) -> str:
    return f"{stage}/{node.node}/{node.attempt}"


def next_move(
    place: Place,
    nodes: Sequence[Standing],
    flying: Collection[str],
    steering: Steering,
    *,
    begun: bool,
    admit: bool,
    more: bool = False,
) -> Move:
    """`nodes` are unfinished, in order, and `more` may follow. With `admit` false, only nodes already begun go on."""
    move = Move()
    if steering.stop:
        return move
    idle = [node for node in nodes if node.node not in flying]
    failed = []
    for node in idle:
        if node.state == State.FAILED:
            token = failure_token(place.stage.name, node)
            if (verb := _answer(token, steering)) and not steering.paused:
                move.start[node.node] = Decision(verb=verb, attempt=node.attempt)
            else:
                failed.append(node)
                move.questions += [] if verb else [Question(answer="retry", token=token, node=node.node)]
        elif _has_begun(node) and not steering.paused:
            move.start[node.node] = None
    fresh = [node.node for node in idle if node.state == State.WAITING and not _has_begun(node)]
    busy = len(flying) + len(move.start)
    # A failed node is still down, so it takes up room wherever nodes that are down are counted.
    room = place.width(steering.policy) - (len(failed) if steering.policy.max_unavailable else 0)
    out_of_budget = len(failed) > place.failures_allowed(steering.policy)
    move.halted = out_of_budget or (bool(failed) and not busy and (room <= 0 or not (fresh or more)))
    if move.halted:
        move.waiting_for = "retry, skip or cancel" if move.questions else "resume"
    elif steering.paused:
        move.waiting_for = "resume"
    elif fresh and admit:
        _admit(move, place, fresh[: max(0, room - busy)], steering, begun=begun)
    return move


def _admit(move: Move, place: Place, candidates: list[str], steering: Steering, *, begun: bool) -> None:
    gate = place.approval(place.wave.name)
    if steering.problem:
        move.waiting_for = "valid options"
    elif not begun and place.gated(steering.policy) and gate not in steering.approve:
        move.waiting_for = f"approval of {place.wave.name} in {place.stage.name}"
        move.questions.append(Question(answer="approve", token=gate))
    elif not steering.window_open and not place.stage.harmless:
        opens = steering.window_changes_at
        move.waiting_for = "the maintenance window" + (f", which opens {opens:%a %Y-%m-%d %H:%M} UTC" if opens else "")
    else:
        each = "node" in steering.policy.gates and not place.stage.harmless
        for node in candidates:
            if each and place.approval(node) not in steering.approve:
                move.waiting_for = move.waiting_for or f"approval of {node} in {place.stage.name}"
                move.questions.append(Question(answer="approve", token=place.approval(node), node=node))
            else:
                move.start[node] = None


def _has_begun(node: Standing) -> bool:
    return node.state in (State.RUNNING, State.PAUSED) or (node.state == State.WAITING and node.attempt > 1)


def _answer(token: str, controls: Controls) -> Verb | None:
    answers: tuple[tuple[Verb, list[str]], ...] = (
        ("retry", controls.retry),
        ("skip", controls.skip),
        ("skip-node", controls.skip_node),
    )
    return next((verb for verb, tokens in answers if token in tokens), None)
