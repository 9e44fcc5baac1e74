"""The scheduler: a pure decision, from where a wave's nodes stand and what people have asked, on what happens next."""

from dataclasses import dataclass, field, replace
from typing import get_args

from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import digest
from slipway_operator.core.plan import CANARY, Outline, StageOutline, WaveOutline
from slipway_operator.core.policy import WIDEST, Policy, share
from slipway_operator.core.progress import Decision, NodeState, State, Verb
from slipway_operator.core.status import Question
from slipway_operator.core.text import some
from slipway_operator.core.workloads import Choice

_NON_DISRUPTIVE_WIDTH = 20
_PACE_SAMPLES = 20


@dataclass(frozen=True)
class WaveRef:
    """One wave of one stage."""

    owner: Ref
    outline: Outline
    stage_index: int
    wave_index: int

    @property
    def stage(self) -> StageOutline:
        return self.outline.stage(self.stage_index)

    @property
    def wave(self) -> WaveOutline:
        return self.stage.waves[self.wave_index]

    @property
    def lead(self) -> "WaveRef":
        """The wave whose approval and maintenance window this one needs. A hook's `before` goes by the next one's."""
        hook = self.stage.hook
        return replace(self, stage_index=hook.beside) if hook and hook.side == "before" else self

    def approval(self, subject: str) -> str:
        """The token that approves one gate of one plan of one resource. Plans of 0.1.0 keep their shorter seal."""
        gate = f"{self.stage.name}/{subject}"
        seal = self.outline.id if self.outline.format == 1 else digest([self.owner.uid, self.outline.id, gate], 8)
        return f"{gate}@{seal}"

    def gated(self, policy: Policy) -> bool:
        """Whether a person must approve before this wave's first node."""
        if self.stage.non_disruptive:
            return False
        if self.wave_index == 0:
            first = all(stage.non_disruptive for stage in self.outline.stages[: self.stage_index])
            return "stage" in policy.gates or (first and "start" in policy.gates)
        after_canary = self.stage.waves[self.wave_index - 1].name == CANARY
        new_zone = self.wave.name.startswith("zone-")
        return ("canary" in policy.gates and after_canary) or ("zone" in policy.gates and new_zone)

    def width(self, policy: Policy) -> int:
        if self.stage.non_disruptive:
            return _NON_DISRUPTIVE_WIDTH
        return 1 if self.wave.serial else min(policy.limit(self.stage.size) or 1, WIDEST)

    def goes_by_workloads(self, policy: Policy) -> bool:
        """Whether pods and budgets order the nodes. Control planes, canaries and gated nodes keep the plan's order."""
        return self.stage.by_workloads and not self.wave.serial and "node" not in policy.gates

    def failures_allowed(self, policy: Policy) -> int:
        return 0 if self.wave.serial or self.stage.non_disruptive else share(policy.failure_budget, self.stage.size)


@dataclass
class WaveState:
    """All that `decide` goes by."""

    at: WaveRef
    controls: Controls
    nodes: dict[str, NodeState]
    """The page's unfinished nodes, in order."""
    in_flight: dict[str, str] = field(default_factory=dict)
    """The nodes whose workflows are running, each with what it waits for if that is worth telling."""
    done: int = 0
    begun: bool = False
    more: bool = False
    """Another page follows."""
    history_full: bool = False
    needs_review: bool = False
    """A workflow was lost. Nodes that have begun are finished, and then a person looks."""
    choice: Choice | None = None
    """What the workloads allow. None until they are asked, and again when that may have changed."""
    pace: float = 0
    """The seconds that a node has lately taken."""

    @property
    def failed(self) -> list[NodeState]:
        return [node for node in self.nodes.values() if node.state == State.FAILED and node.node not in self.in_flight]

    def can_spare_agents(self, wait: "Wait") -> bool:
        """Privileged pods do not wait out a failure or a closed window, unless a command may still be running."""
        long_wait = wait.halted or not self.controls.window_open
        return long_wait and not self.in_flight and not any(node.busy for node in self.failed)

    def started(self, nodes: list[str]) -> None:
        self.in_flight |= dict.fromkeys(nodes, "")
        self.begun = True

    def timed(self, seconds: float) -> None:
        if seconds and not self.at.stage.non_disruptive:
            self.pace = self.pace + (seconds - self.pace) / min(self.done + 1, _PACE_SAMPLES) if self.pace else seconds

    def ended(self, node: NodeState) -> None:
        del self.in_flight[node.node]
        self.choice = None
        self.nodes[node.node] = node
        if node.over:
            del self.nodes[node.node]
            self.done += 1


@dataclass(frozen=True)
class StartNodes:
    nodes: dict[str, Decision | None]
    """Each with the answer to its failure, if it has failed."""


@dataclass(frozen=True)
class AskWorkloads:
    """Find out which of these nodes can be drained now."""

    pending: list[str]
    room: int


@dataclass(frozen=True)
class Wait:
    reason: str = ""
    """Empty when only nodes in flight are waited for."""
    questions: list[Question] = field(default_factory=list)
    halted: bool = False
    """Failures keep it from going on."""
    budgets: dict[str, int] = field(default_factory=dict)
    """Another node could start if one of these allowed more disruptions than this."""


class PauseForReview: ...


class NextPage:
    """Continue as new, with the next page of nodes or with a fresh history."""


class Stop: ...


class Done: ...


Action = StartNodes | AskWorkloads | Wait | PauseForReview | NextPage | Stop | Done


def decide(state: WaveState) -> Action:
    """Only `StartNodes`, `AskWorkloads` and `Wait` are given while a node is in flight."""
    controls = state.controls
    idle = not state.in_flight
    if controls.stop or controls.lost:
        return Stop() if idle else Wait()
    if not controls.paused and (resumed := _resumable(state)):
        return StartNodes(resumed)
    if idle and not state.nodes:
        return NextPage() if state.more else Done()
    if idle and state.needs_review:
        return PauseForReview()
    if idle and state.history_full:
        return NextPage()

    failed = state.failed
    fresh = [name for name, node in state.nodes.items() if _is_fresh(node) and name not in state.in_flight]
    # A failed node is still down, so it takes up room wherever nodes that are down are counted.
    room = state.at.width(controls.policy) - (len(failed) if controls.policy.max_unavailable else 0)
    questions = [
        Question(answer="retry", token=_token(state, node), node=node.node)
        for node in failed
        if not _answer(state, node)
    ]
    over_budget = len(failed) > state.at.failures_allowed(controls.policy)
    if over_budget or (failed and idle and (room <= 0 or not (fresh or state.more))):
        return Wait("retry, skip or cancel" if questions else "resume", questions, halted=True)
    if controls.paused:
        return Wait("resume", questions)
    if idle and not fresh:
        return NextPage()
    if not fresh or state.needs_review or state.history_full:
        return Wait("", questions)
    return _admit(state, fresh, max(0, room - len(state.in_flight)), questions)


def failure_token(owner: Ref, stage: str, node: NodeState) -> str:
    """A failure that 0.1.0 recorded has no time, and keeps the token that it was shown with."""
    seal = f"@{digest([owner.uid, node.failed_at.timestamp()], 8)}" if node.failed_at else ""
    return f"{stage}/{node.node}/{node.attempt}{seal}"


def _resumable(state: WaveState) -> dict[str, Decision | None]:
    """Nodes that have begun go on whatever the room, the gates and the maintenance window say."""
    nodes: dict[str, Decision | None] = {}
    for name, node in state.nodes.items():
        if name in state.in_flight or _is_fresh(node):
            continue
        if node.state != State.FAILED:
            nodes[name] = None
        elif verb := _answer(state, node):
            nodes[name] = Decision(verb=verb, attempt=node.attempt)
    return nodes


def _admit(state: WaveState, fresh: list[str], room: int, questions: list[Question]) -> Action:
    at = state.at.lead
    controls = state.controls
    candidates = fresh[:room]
    gate = at.approval(at.wave.name)
    if controls.problem:
        return Wait("valid options", questions)
    if not state.begun and at.gated(controls.policy) and gate not in controls.approve:
        asked = Question(answer="approve", token=gate)
        return Wait(f"approval of {at.wave.name} in {at.stage.name}", [*questions, asked])
    if not controls.window_open and not at.stage.non_disruptive:
        opens = f", which opens {when:%a %Y-%m-%d %H:%M} UTC" if (when := controls.window_changes_at) else ""
        return Wait(f"the maintenance window{opens}", questions)
    if room and state.at.goes_by_workloads(controls.policy) and len(fresh) + len(state.in_flight) > 1:
        return _as_chosen(state.choice, fresh, room, questions)
    each = "node" in controls.policy.gates and not at.stage.non_disruptive
    if allowed := [node for node in candidates if not each or at.approval(node) in controls.approve]:
        return StartNodes(dict.fromkeys(allowed))
    gates = [Question(answer="approve", token=at.approval(node), node=node) for node in candidates]
    return Wait(f"approval of {candidates[0]} in {at.stage.name}" if candidates else "", [*questions, *gates])


def _as_chosen(choice: Choice | None, fresh: list[str], room: int, questions: list[Question]) -> Action:
    if choice is None:
        return AskWorkloads(fresh, room)
    if chosen := [node for node in choice.nodes if node in fresh][:room]:
        return StartNodes(dict.fromkeys(chosen))
    reason = f"PodDisruptionBudget {some(choice.short, 3)} to allow another node's drain" if choice.short else ""
    return Wait(reason, questions, budgets=choice.short)


def _is_fresh(node: NodeState) -> bool:
    return node.state == State.WAITING and node.attempt == 1


def _token(state: WaveState, node: NodeState) -> str:
    return failure_token(state.at.owner, state.at.stage.name, node)


def _answer(state: WaveState, node: NodeState) -> Verb | None:
    hook = state.at.stage.hook
    if hook and f"hook/{hook.name}" in state.controls.policy.override:
        return "skip"
    verb = state.controls.answer_to(Question(answer="retry", token=_token(state, node)))
    return next((each for each in get_args(Verb) if each == verb), None)
