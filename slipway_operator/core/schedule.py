"""The scheduler: a pure decision, from where a wave's nodes stand and what people have asked, on what happens next."""

from collections.abc import Collection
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
from slipway_operator.core.workloads import Choice, Line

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

    def looks_ahead(self, policy: Policy) -> bool:
        """Whether nodes are prepared before they have a place. Control planes, canaries and gated nodes never are."""
        return self.stage.ahead > 0 and not self.wave.serial and "node" not in policy.gates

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
    blocked: set[str] = field(default_factory=set)
    """The nodes in flight that wait for what may never come by itself."""

    @property
    def failed(self) -> list[NodeState]:
        return [node for node in self.nodes.values() if node.state == State.FAILED and node.node not in self.in_flight]

    @property
    def placed(self) -> list[str]:
        """The nodes in flight that have a place in the window."""
        return [name for name in self.in_flight if not self.nodes[name].ahead]

    @property
    def preparing(self) -> list[str]:
        return [name for name in self.in_flight if self.nodes[name].ahead]

    @property
    def prepared(self) -> list[str]:
        """Those that wait for a place."""
        return [name for name, n in self.nodes.items() if n.state == State.PREPARED and name not in self.in_flight]

    def can_spare_agents(self, wait: "Wait") -> bool:
        """Privileged pods do not wait out a failure or a closed window, unless a command may still be running."""
        long_wait = wait.halted or not self.controls.window_open
        return long_wait and not self.in_flight and not any(node.busy for node in self.failed)

    def started(self, start: "StartNodes") -> None:
        for name in start.nodes:
            self.in_flight[name] = ""
            if _is_fresh(node := self.nodes[name]):
                self.nodes[name] = node.but(ahead=self.at.stage.ahead if name in start.ahead else 0)
        self.begun = True

    def timed(self, seconds: float) -> None:
        if seconds and not self.at.stage.non_disruptive:
            self.pace = self.pace + (seconds - self.pace) / min(self.done + 1, _PACE_SAMPLES) if self.pace else seconds

    def ended(self, node: NodeState) -> None:
        del self.in_flight[node.node]
        self.blocked.discard(node.node)
        self.choice = None
        self.nodes[node.node] = node
        if node.over:
            del self.nodes[node.node]
            self.done += 1


@dataclass(frozen=True)
class StartNodes:
    nodes: dict[str, Decision | None]
    """Each with the answer to its failure, if it has failed."""
    ahead: Collection[str] = ()
    """Those of them that begin with no place in the window, and stop once they are prepared."""


@dataclass(frozen=True)
class AskWorkloads:
    """Find out which of these nodes can be drained now, and which are to be prepared."""

    pending: list[str]
    room: int
    line: Line | None = None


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
    to_come = [name for name, node in state.nodes.items() if _is_to_come(node) and name not in state.in_flight]
    # A failed node is still down, so it takes up room wherever nodes that are down are counted.
    room = state.at.width(controls.policy) - (len(failed) if controls.policy.max_unavailable else 0)
    questions = [
        Question(answer="retry", token=_token(state, node), node=node.node)
        for node in failed
        if not _answer(state, node)
    ]
    over_budget = len(failed) > state.at.failures_allowed(controls.policy)
    if over_budget or (failed and idle and (room <= 0 or not (to_come or state.more))):
        return Wait("retry, skip or cancel" if questions else "resume", questions, halted=True)
    if controls.paused:
        return Wait("resume", questions)
    if idle and not to_come:
        return NextPage()
    if not to_come or state.needs_review or state.history_full:
        return Wait("", questions)
    return _held_back(state, questions) or _admit(state, to_come, max(0, room), questions)


def failure_token(owner: Ref, stage: str, node: NodeState) -> str:
    """A failure that 0.1.0 recorded has no time, and keeps the token that it was shown with."""
    seal = f"@{digest([owner.uid, node.failed_at.timestamp()], 8)}" if node.failed_at else ""
    return f"{stage}/{node.node}/{node.attempt}{seal}"


def _resumable(state: WaveState) -> dict[str, Decision | None]:
    """Nodes that have begun go on whatever the room, the gates and the maintenance window say."""
    nodes: dict[str, Decision | None] = {}
    for name, node in state.nodes.items():
        if name in state.in_flight or _is_to_come(node):
            continue
        if node.state != State.FAILED:
            nodes[name] = None
        elif verb := _answer(state, node):
            nodes[name] = Decision(verb=verb, attempt=node.attempt)
    return nodes


def _held_back(state: WaveState, questions: list[Question]) -> Wait | None:
    """What keeps any node from being prepared, and any that is prepared from going on."""
    at = state.at.lead
    controls = state.controls
    gate = at.approval(at.wave.name)
    if controls.problem:
        return Wait("valid options", questions)
    if not state.begun and at.gated(controls.policy) and gate not in controls.approve:
        asked = Question(answer="approve", token=gate)
        return Wait(f"approval of {at.wave.name} in {at.stage.name}", [*questions, asked])
    if not controls.window_open and not at.stage.non_disruptive:
        return Wait(window_wait(controls), questions)
    return None


def window_wait(controls: Controls) -> str:
    opens = f", which opens {when:%a %Y-%m-%d %H:%M} UTC" if (when := controls.window_changes_at) else ""
    return f"the maintenance window{opens}"


def _admit(state: WaveState, to_come: list[str], width: int, questions: list[Question]) -> Action:
    at = state.at.lead
    controls = state.controls
    room = max(0, width - len(state.placed))
    line = _line(state, width)
    is_wanted = room or (line and len(line.nodes) < line.most)
    if is_wanted and state.at.goes_by_workloads(controls.policy) and len(to_come) + len(state.in_flight) > 1:
        if state.choice is None:
            return AskWorkloads(list(dict.fromkeys([*(line.nodes if line else ()), *to_come])), room, line)
        return _as_chosen(state.choice, to_come, room, questions)
    if line:
        going = line.prepared[:room]
        following = [name for name in to_come if name not in line.prepared]
        choice = Choice(nodes=going, prepare=following[: max(0, line.most - len(line.nodes) + len(going))])
        return _as_chosen(choice, to_come, room, questions)
    candidates = to_come[:room]
    each = "node" in controls.policy.gates and not at.stage.non_disruptive
    if allowed := [node for node in candidates if not each or at.approval(node) in controls.approve]:
        return StartNodes(dict.fromkeys(allowed))
    gates = [Question(answer="approve", token=at.approval(node), node=node) for node in candidates]
    return Wait(f"approval of {candidates[0]} in {at.stage.name}" if candidates else "", [*questions, *gates])


def _line(state: WaveState, width: int) -> Line | None:
    """One window's worth of nodes is kept prepared, so that a stop leaves no more than that half done.

    A stage that needs no window widens as its nodes succeed, so that a fault which all would meet reaches few.
    """
    at = state.at
    if not at.looks_ahead(state.controls.policy):
        return None
    most = max(width, min(state.done + 1, _NON_DISRUPTIVE_WIDTH)) if width and not at.stage.needs_window else width
    return Line(prepared=state.prepared, preparing=state.preparing, most=most)


def _as_chosen(choice: Choice, to_come: list[str], room: int, questions: list[Question]) -> Action:
    going = [node for node in choice.nodes if node in to_come][:room]
    ahead = [node for node in choice.prepare if node in to_come]
    if going or ahead:
        return StartNodes(dict.fromkeys([*going, *ahead]), ahead)
    reason = f"PodDisruptionBudget {some(choice.short, 3)} to allow another node's drain" if choice.short else ""
    return Wait(reason, questions, budgets=choice.short)


def _is_fresh(node: NodeState) -> bool:
    return node.state == State.WAITING and node.attempt == 1


def _is_to_come(node: NodeState) -> bool:
    """It has no place in the window and no lock, so whatever holds new nodes back holds it too."""
    return _is_fresh(node) or node.state == State.PREPARED


def _token(state: WaveState, node: NodeState) -> str:
    return failure_token(state.at.owner, state.at.stage.name, node)


def _answer(state: WaveState, node: NodeState) -> Verb | None:
    hook = state.at.stage.hook
    if hook and f"hook/{hook.name}" in state.controls.policy.override:
        return "skip"
    verb = state.controls.answer_to(Question(answer="retry", token=_token(state, node)))
    return next((each for each in get_args(Verb) if each == verb), None)
