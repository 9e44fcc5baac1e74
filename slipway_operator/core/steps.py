"""The steps that a node goes through between being locked and unlocked. Each type declares its activity and traits."""

from typing import Annotated, ClassVar, Literal, Self, get_args

from pydantic import Field

from slipway_operator.core.model import Json, Model
from slipway_operator.core.node_task import Action


class StepType(Model):
    activity: ClassVar[str]
    runs_commands: ClassVar[bool] = False
    """It may start something on the node, so a cancellation lets it end."""
    restores: ClassVar[bool] = False
    """It only brings the node back into service, so a pause never stops before it."""
    cordons: ClassVar[bool | None] = None
    """Whether it leaves the node cordoned. None: as it found it."""


class HookMark(Model):
    """Says which hook a step belongs to."""

    name: str
    undo: list[Json] | None = None
    """On each of its `before` and `whileDrained` steps: the commands that take them back."""
    drained: bool = False
    """On each of its `whileDrained` steps."""
    closes: bool = False
    """On the last of its `after` steps."""


class Drain(StepType):
    """Cordon the node and evict its pods."""

    activity: ClassVar[str] = "drain-node"
    cordons: ClassVar[bool | None] = True

    type: Literal["drain"] = "drain"
    title: str = "drain"


class KeepPods(StepType):
    """In a drain's place on a cluster's only node. It notes what runs there, for the health gates to wait for."""

    activity: ClassVar[str] = "keep-pods"

    type: Literal["keep-pods"] = "keep-pods"
    title: str = "keep the pods in place"


class OnNode(StepType):
    """Have the node's agent perform an action."""

    activity: ClassVar[str] = "run-on-node"
    runs_commands: ClassVar[bool] = True

    type: Literal["on-node"] = "on-node"
    title: str
    action: str
    arguments: Json = {}
    hook: HookMark | None = None

    @classmethod
    def doing(cls, action: Action) -> Self:
        return cls(title=action.describe(), action=action.name, arguments=action.wire())


class RunJob(StepType):
    """Run a hook's command as a Job."""

    activity: ClassVar[str] = "run-job"
    runs_commands: ClassVar[bool] = True

    type: Literal["job"] = "job"
    title: str
    command: Json
    only_on: list[str] | None = None
    hook: HookMark | None = None


class HealthGate(StepType):
    """Wait for the node to be as healthy as before, and at `version` if given."""

    activity: ClassVar[str] = "wait-until-healthy"
    restores: ClassVar[bool] = True

    type: Literal["health-gate"] = "health-gate"
    title: str = "wait until healthy"
    version: str = ""


class Uncordon(StepType):
    """Uncordon, then wait for the evicted workloads, some of which may have nowhere else to run."""

    activity: ClassVar[str] = "uncordon-node"
    restores: ClassVar[bool] = True
    cordons: ClassVar[bool | None] = False

    type: Literal["uncordon"] = "uncordon"
    title: str = "uncordon"


class AwaitHealthChecks(StepType):
    """Wait for the plan's HealthChecks, once the node is back in service and while it is still locked."""

    activity: ClassVar[str] = "await-health-checks"
    restores: ClassVar[bool] = True

    type: Literal["health-checks"] = "health-checks"
    title: str = "wait for health checks"


class ApiStep(StepType):
    """Something that the worker performs: a check of a visit's, or else what only one API's driver does."""

    activity: ClassVar[str] = "api-step"
    runs_commands: ClassVar[bool] = True

    type: Literal["api"] = "api"
    title: str
    name: str
    arguments: Json = {}
    asks_agent: bool = False


_AnyStep = Drain | KeepPods | OnNode | RunJob | HealthGate | Uncordon | AwaitHealthChecks | ApiStep
Step = Annotated[_AnyStep, Field(discriminator="type")]
Disturbing = Drain | KeepPods | OnNode
"""The first of these ends the checks that open a stage."""
_TYPES: dict[str, type[StepType]] = {each.model_fields["type"].default: each for each in get_args(_AnyStep)}


def step_type(name: str) -> type[StepType]:
    if name not in _TYPES:
        raise LookupError(f"unknown step type {name!r}. The plan is from a newer Slipway than this worker")
    return _TYPES[name]
