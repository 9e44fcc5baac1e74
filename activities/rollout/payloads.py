"""What the rollout's workflows and activities pass to one another."""

from datetime import datetime, timedelta
from typing import Literal

from slipway_operator.activities.requests import Cursor, ResourceInput
from slipway_operator.core.kinds import ClusterRef
from slipway_operator.core.model import Model
from slipway_operator.core.overview import Overview, Tally
from slipway_operator.core.plan import Outline, StepOutline
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Decision, NodeState, Outcome
from slipway_operator.core.workloads import Line

NOTE = "note"
STEP_FAILED = "StepFailed"
"""The type of the error that a failed step's activity raises. Its one detail is the step's outcome."""
Ending = Literal["succeeded", "cancelled", "deleted"]


class PlanCall(ResourceInput):
    only_if_needed: bool = False
    """Do nothing if the request is already settled."""


class PlanResult(Model):
    outline: Outline = Outline()
    ending: Ending | None = None
    """Set when there is nothing to do but end."""
    furthest: tuple[int, int] | None = None
    """The last stage and wave in which a node has begun."""


class ShowCall(ResourceInput):
    overview: Overview
    rows: list[str] = []
    """For the resource's timeline. Each also brings its page up to date."""


class CleanUpCall(ResourceInput):
    ending: Ending
    cluster: ClusterRef | None = None


class FinishCall(CleanUpCall):
    outline: Outline
    last: Overview | None = None


class RolloutResult(Model):
    outcome: str
    message: str


class StageJob(ResourceInput):
    outline: Outline
    stage: int
    cursor: Cursor = Cursor()


class StageResult(Model):
    overview: Overview
    cursor: Cursor
    """For the next stage."""


class WaveCall(ResourceInput):
    stage: int
    wave: int
    finished: int = 0
    """As in `Cursor`. When it is given, no record has to be read."""


class TrialNews(Model):
    ending: Literal["", "passed", "failed"] = ""
    reason: str = ""
    """What the commit waits for."""
    token: str = ""
    """It approves the commit. Empty when nobody is asked."""


class TrialCall(WaveCall):
    fingerprint: str
    approved: list[str]
    """As of that fingerprint, and without the answers that were refused."""
    shown: TrialNews


class Page(Model):
    nodes: list[NodeState] = []
    """Every node that has begun and not finished, then the next ones in order."""
    done: int = 0
    more: bool = False
    end: int = 0
    """With `more`, how many of the wave's nodes come before the next page."""
    begun: bool = False
    stands_in: bool = False
    """No canary was left to soak, so the page holds one node in their place. After its soak, the wave goes on."""


class Placement(ResourceInput):
    nodes: list[str]


class ChoiceCall(ResourceInput):
    stage: int
    pending: list[str]
    in_flight: list[str]
    room: int
    line: Line | None = None
    policy: Policy
    tally: Tally | None = None
    """If it is given, the status that follows the choice is written too."""


class BudgetsCall(ResourceInput):
    cluster: ClusterRef | None
    allowed: dict[str, int]


class ControlsCall(ResourceInput):
    stage: int
    failed: list[str] = []


class NodeCall(ResourceInput):
    stage: int
    node_state: NodeState
    parent: str = ""
    """The id of the stage's workflow."""


class LockCall(NodeCall):
    wave: int
    decision: Decision | None = None
    delay: timedelta = timedelta()
    """The activity waits this out, since Temporal's timers are no finer than a second."""


class NodeJob(LockCall):
    steps: list[StepOutline]
    dry_run: bool = False
    control_plane: bool = False
    lock_is_likely_free: bool = False
    """A local activity then tries for the lock first, which saves a round trip."""


class StepResult(Model):
    outcome: Outcome
    node_state: NodeState | None = None
    """Where the node now stands, if the step's activity has put its end on the record."""


class StepEnd(NodeCall):
    outcome: Outcome


class UnlockCall(NodeCall):
    last_step: Outcome | None = None
    """Its end goes on the record in the same write as the release."""


class Note(Model):
    """What a node's step is waiting for."""

    node: str
    text: str
    deadline: datetime | None = None
    blocking: bool = False

    @property
    def in_full(self) -> str:
        return self.text + (f"\n  The deadline is {self.deadline:%Y-%m-%d %H:%M:%S} UTC." if self.deadline else "")
