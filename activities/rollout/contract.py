"""What an API supplies so that the shared engine can run its rollouts."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from slipway_operator.activities.context import Cluster, Context
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_cordoned, kubelet_version
from slipway_operator.core.objects import finalizers_of, is_deleting, name_of
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Blueprint, Plan, Stage
from slipway_operator.core.policy import Options
from slipway_operator.core.progress import NodeProgress, Outcome, Verb
from slipway_operator.core.status import Event, changed_since_the_end, is_settled, user_annotations
from slipway_operator.core.steps import ApiStep, OnNode

Run = TypeVar("Run")
"""`NodeRun`, which is built on this module. Drivers subclass `RolloutDriver`, which binds it."""


class Contract(ABC, Generic[Run]):
    """Any method may be called twice. Raise BadInput for what a person must fix; anything else is retried.

    A record is the API's own object for one node in one stage. The engine keeps the node's progress on it.
    """

    record_kind: ClassVar[Kind]
    options_model: ClassVar[type[Options]] = Options
    finalizer: ClassVar[str] = "slipway.dev/rollout"
    keeps_finalizer: ClassVar[bool] = False
    """The finalizer stays after the end, because `delete` has work to do."""
    uses_agents: ClassVar[bool] = True
    """Whether to ask a node's agent if it is idle, when the plan that would have told is gone."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.kube = context.kube
        self.last_written: dict[Ref, asyncio.Task[Json | None]] = {}
        """The records of nodes in hand, for `Record`'s own use."""

    @classmethod
    def needs_work(cls, owner: Json) -> bool:
        if is_deleting(owner):
            return cls.finalizer in finalizers_of(owner)
        return not is_settled(owner) or changed_since_the_end(owner)

    @classmethod
    def options(cls, owner: Json) -> Options:
        return cls.options_model.of(owner)

    @classmethod
    def options_given(cls, owner: Json) -> set[str]:
        """As their annotations spell them. The worker's defaults fill in the others."""
        return set(user_annotations(owner))

    @classmethod
    def pause(cls, paused: bool) -> Json:
        """The patch behind `slipway pause` and `resume`. A resume writes false, so that its author is on record."""
        return {"metadata": {"annotations": {"slipway.dev/paused": str(paused).lower()}}}

    def planned_fields(self, owner: Json) -> object:
        """The part of the spec that the plan freezes."""
        return owner.get("spec")

    def objection(self, owner: Json, plan: Plan) -> str:
        """Why no further node may start, now that the resource reads as it does."""
        return ""

    async def admit(self, owner: Json) -> None:
        """Raises BadInput if a stored resource must not run, whoever has planned it."""

    @abstractmethod
    async def plan(self, owner: Json) -> Blueprint:
        """It must change nothing: `slipway plan` calls it too, for a resource that does not exist and has no uid."""

    def claim(self, owner: Json) -> Json:
        """Labels to put on the resource when work begins."""
        return {}

    @abstractmethod
    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        """It may be the resource itself, when that stands for a single node."""

    @abstractmethod
    async def new_record(self, owner: Json, plan: Plan, stage: Stage, node: str) -> Json: ...

    @abstractmethod
    def record_status(self, record: Json, stage: Stage, progress: NodeProgress) -> Json:
        """A merge patch for the record's status."""

    def record_events(self, stage: Stage, before: NodeProgress, after: NodeProgress) -> list[Event]:
        return []

    def answer_on(self, record: Json) -> tuple[Verb, Json] | None:
        """For APIs whose users answer a failure on the record: the answer, and the patch that clears it."""
        return None

    @abstractmethod
    async def show(self, owner: Json, plan: Plan | None, overview: Overview) -> None:
        """Write the resource's own status. There is no plan before planning, after a refusal, or during deletion."""

    async def review(self, plan: Plan, overview: Overview) -> list[str]:
        """What a person who is asked for an approval should know, beyond the plan."""
        return []

    async def holds_commit(self) -> str:
        """What a trial that has passed must still wait for."""
        return ""

    async def adjust(self, run: Run, step: OnNode) -> OnNode:
        """The step as this attempt's task gets it. A person may have corrected an option since the plan was frozen."""
        return step

    async def perform(self, run: Run, step: ApiStep) -> Outcome:
        raise NotImplementedError(step.name)

    async def running_on(self, owner: Ref, cluster: Cluster, node: str) -> str:
        """What `perform` began that still runs on the node, in words that follow "waiting for"."""
        return ""

    async def let_go(self, run: Run) -> None:
        """Undo what `perform` did to hold the node. Called before it is unlocked, also when it is skipped or gone."""

    async def describe_node(self, run: Run, node: Json) -> str:
        """The state in which a failure leaves the node."""
        cordoned = "still" if is_cordoned(node) else "not"
        return f"{name_of(node)} is {cordoned} cordoned; its kubelet is {kubelet_version(node)}"

    async def complete(self, owner: Json, plan: Plan) -> list[str]:
        """Called when every node is done, before success is shown. Returns remarks for the closing message."""
        return []

    async def break_off(self, owner: Ref, plan: Plan | None) -> list[str]:
        """In the place of `complete`, when it is cancelled or deleted before its end. Its plan may have been lost."""
        return []

    async def settle(self, owner: Ref, cluster: Cluster) -> None:
        """Undo what `perform` did to hold any node. Called at the end, once nothing runs on them."""

    async def delete(self, owner: Json) -> None:
        """Remove what garbage collection will not, before the finalizer goes."""


AnyDriver = Contract[Any]
