"""One node's way through one stage. It is kept on the node's record, so any run of any workflow can adopt it."""

from datetime import datetime
from enum import StrEnum
from typing import Literal, Self

from slipway_operator.core.health import Baseline, NodeBaseline
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotations_of
from slipway_operator.core.status import PROGRESS, Phase, Summary
from slipway_operator.core.text import first_line, gist

POSITION = "slipway.dev/position"
"""Label on a record: its stage and wave, counted from 0, as `2.1`."""
FAILED = "slipway.dev/failed"
_LOG_LIMIT = 40
_MOST_EVICTED = 250
_LOG_BYTES = 32_000
"""An object's annotations hold 256 KiB in all."""

Verb = Literal["retry", "skip", "skip-node"]


class State(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    PREPARED = "prepared"
    """It has taken the steps that need no place in the window, and waits for one in service and with no lock."""
    PAUSED = "paused"
    FAILED = "failed"
    CANCELLED = "cancelled"
    DONE = "done"
    SKIPPED = "skipped"


_PHASES = {
    State.WAITING: Phase.PENDING,
    State.RUNNING: Phase.RUNNING,
    State.PREPARED: Phase.RUNNING,
    State.PAUSED: Phase.PAUSED,
    State.FAILED: Phase.FAILED,
    State.CANCELLED: Phase.CANCELLED,
    State.DONE: Phase.SUCCEEDED,
    State.SKIPPED: Phase.SUCCEEDED,
}


class Outcome(Model):
    """How a step ended. `needless` and `gone` end the node's whole stage.

    `stopped` leaves the step to do again, and so does `held`, which means that it was not even begun.
    """

    result: Literal["done", "skipped", "dry run", "failed", "stopped", "held", "needless", "gone"] = "done"
    message: str = ""
    exit_code: int | None = None
    output: str = ""
    data: Json = {}
    """Small facts for later steps, merged into the node's progress."""
    spares: list[int] | None = None
    """The later steps that this node does not need. None leaves them as they are."""
    evicted: list[str] = []
    busy: bool | None = None
    """The node's `busy` from now on. None leaves it as it is."""
    lost_turn: bool = False
    """Its rollout was cancelled meanwhile, so another may have gone ahead, even if that was taken back."""
    gave_up: bool = False
    """It failed because a wait was ended, so nobody knows how the thing that it waited for went."""

    @classmethod
    def failure(cls, message: str) -> Self:
        return cls(result="failed", message=message)

    def adding(self, words: str) -> Self:
        """They go on the message's first line, since the others may end in a command to copy."""
        head, newline, rest = self.message.partition("\n")
        return self.but(message=f"{head.removesuffix('.')}{words}{newline}{rest}")


class Decision(Model):
    verb: Verb
    attempt: int


class LogEntry(Model):
    title: str
    attempt: int = 1
    start: datetime
    end: datetime
    result: str
    exit_code: int | None = None
    output: str = ""
    message: str = ""
    """A failure's cause."""
    gave_up: bool = False


class NodeState(Model):
    """The part of a node's progress that workflows carry."""

    node: str
    state: State = State.WAITING
    step: int = 0
    """The index of the step in hand. After the last step, the node is being released."""
    attempt: int = 1
    """Rises with each retry or skip, so that an answer counts once."""
    message: str = ""
    since: datetime | None = None
    """When the step in hand began. Deadlines count from here."""
    failed_at: datetime | None = None
    """Tells this failure from any other, so that no answer can be written ahead of it."""
    busy: bool = False
    """A command was begun whose end nobody has seen. Only the node's journal can say that it is over."""
    skipped: list[int] = []
    """The steps that were passed over."""
    spared: list[int] = []
    """The steps that a check has found needless here. They are passed over when their turn comes."""
    ahead: int = 0
    """While it is being prepared: the step before which it stops, since it has no place in the window."""
    prepared_at: datetime | None = None

    @property
    def over(self) -> bool:
        return self.state in (State.DONE, State.SKIPPED)

    @property
    def is_released(self) -> bool:
        return self.over or self.state == State.PREPARED

    def failed(self, message: str, now: datetime) -> Self:
        return self.but(state=State.FAILED, message=message, failed_at=now)


class NodeProgress(NodeState):
    stage: str
    titles: list[str]
    waiting_for: str = ""
    deadline: datetime | None = None
    held_by_parent: bool = False
    """It waits for the resource that made its rollout, and has not begun the step in hand."""
    holding: bool = False
    """It was admitted, and has the node's lock until it is released."""
    leaving: bool = False
    """It is being released without its remaining steps."""
    prepared_on: str = ""
    """A digest of the Node's boot and versions when its preparation began."""
    done_ahead: list[int] = []
    """The preparing steps that it leaves out when it goes through its checks again."""
    waived: bool = False
    """A person accepted this canary although it did not last its soak."""
    soaked_seconds: int = 0
    """On the canary that finished last: for how long the canaries have been seen healthy since."""
    soaked_runs: dict[str, str] = {}
    """Beside that: each canary's `unbroken_run` when the count began."""
    started_at: datetime | None = None
    finished_at: datetime | None = None
    baseline: Baseline | None = None
    before: NodeBaseline | None = None
    evicted: list[str] = []
    data: Json = {}
    log: list[LogEntry] = []

    @property
    def end(self) -> int:
        """The step at which its lock is given back."""
        return self.ahead or len(self.titles)

    @property
    def title(self) -> str:
        return self.titles[self.step] if self.step < self.end else "release"

    @property
    def is_only_prepared(self) -> bool:
        """Whether steps are left when its lock is given back."""
        return bool(self.ahead) and self.step < len(self.titles)

    @property
    def was_needless(self) -> bool:
        return bool(self.log) and self.log[-1].result == "needless"

    def node_state(self) -> NodeState:
        return NodeState(**{name: getattr(self, name) for name in NodeState.model_fields})

    def admitted(self, now: datetime, before: NodeBaseline | None = None) -> Self:
        adopted = self.state == State.RUNNING
        return self.waiting("").but(
            state=State.RUNNING,
            holding=True,
            since=self.since if adopted else now,
            started_at=self.started_at or now,
            busy=self.busy or adopted,
            before=self.before or before,
        )

    def rewound(self, checks: int) -> Self:
        """A prepared node, back at the checks that open its stage. Nothing else that it did is repeated."""
        behind = [at for at in range(self.step) if at not in self.spared and (at >= checks or at in self.skipped)]
        return self.but(step=0, done_ahead=behind, skipped=[at for at in self.skipped if at in behind])._skipping(0)

    def waiting(self, reason: str, deadline: datetime | None = None, *, held: bool = False) -> Self:
        return self.but(waiting_for=reason, deadline=deadline, held_by_parent=held)

    def after(self, outcome: Outcome, now: datetime) -> Self:
        logged = (
            self._logged(outcome.result, now, outcome)
            .waiting("")
            .but(
                data=self.data | outcome.data,
                evicted=sorted({*self.evicted, *outcome.evicted})[:_MOST_EVICTED],
                busy=self.busy if outcome.busy is None else outcome.busy,
                spared=self.spared if outcome.spares is None else outcome.spares,
            )
        )
        match outcome.result:
            case "failed":
                return logged.failed(outcome.message, now)
            case "held":
                return self.but(state=State.PAUSED)
            case "stopped":
                return logged.but(state=State.PAUSED)
            case "done" | "dry run":
                return logged.but(step=self.step + 1, since=now)._skipping(self.step + 1)
            case "skipped":
                return logged._skipping(self.step + 1).but(since=now)
            case "needless" | "gone":
                ended = logged.but(step=self.step + (outcome.result == "needless"))._skipping(len(self.titles))
                return ended.but(since=now, message=outcome.message, leaving=outcome.result == "gone")

    def decided(self, decision: Decision, now: datetime) -> Self:
        """The failure need not be on the record: the write that should have put it there may be what failed."""
        if self.over or self.attempt > decision.attempt:
            return self
        busy = self.busy or self.state == State.RUNNING
        again = self.but(
            state=State.WAITING, attempt=decision.attempt + 1, message="", since=now, failed_at=None, busy=busy
        )
        if decision.verb == "retry":
            return again
        skipped = again._logged("skipped", now, Outcome())
        if self.finished_at:
            return skipped.but(waived=True)
        # A node that failed before its first step or after its last has no step to skip, so it is left out.
        if decision.verb == "skip-node" or not self.holding or self.step >= self.end:
            return skipped._skipping(len(self.titles)).but(leaving=True, message="skipped on request")
        return skipped._skipping(self.step + 1)

    def released(self, now: datetime) -> Self:
        unlocked = self.waiting("").but(holding=False, busy=False, ahead=0)
        if self.is_only_prepared:
            return unlocked.waiting("its turn").but(state=State.PREPARED, prepared_at=now)
        state = State.SKIPPED if self.leaving else State.DONE
        return unlocked.but(state=state, finished_at=now, baseline=None, soaked_seconds=0, soaked_runs={})

    def _skipping(self, until: int) -> Self:
        while until in self.spared or until in self.done_ahead:
            until += 1
        passed = [at for at in range(self.step, until) if at not in self.done_ahead]
        return self.but(step=until, skipped=[*self.skipped, *passed])

    def _logged(self, result: str, now: datetime, outcome: Outcome) -> Self:
        entry = LogEntry(
            title=self.title,
            attempt=self.attempt,
            start=self.since or now,
            end=now,
            result=result,
            exit_code=outcome.exit_code,
            output=outcome.output,
            message=(first_line if outcome.output else gist)(outcome.message)[:1000] if result == "failed" else "",
            gave_up=outcome.gave_up,
        )
        return self.but(log=_within_limits([*self.log, entry]))

    def summary(self, workflow_id: str) -> Summary:
        doing = self.title if self.state in (State.RUNNING, State.PAUSED) else ""
        return Summary(
            phase=_PHASES[self.state],
            waiting_for=self.waiting_for,
            message=self.message or doing,
            workflow_id=workflow_id,
            done=self.step,
            total=len(self.titles),
        )


def _within_limits(log: list[LogEntry]) -> list[LogEntry]:
    """Old successes are the first to lose their output, and the first to go."""
    for index in sorted(range(len(log) - 1), key=lambda index: log[index].result == "failed"):
        if sum(len(entry.output.encode()) for entry in log) <= _LOG_BYTES:
            break
        log[index] = log[index].but(output="")
    while len(log) > _LOG_LIMIT:
        log.remove(next((entry for entry in log[:-1] if entry.result != "failed"), log[0]))
    return log


def progress_of(record: Json) -> NodeProgress | None:
    text = annotations_of(record).get(PROGRESS)
    return NodeProgress.model_validate_json(text) if text else None
