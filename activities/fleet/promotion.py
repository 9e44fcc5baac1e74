"""Where a FleetRollout stands and what may happen next, all from one read of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

from slipway_operator.activities.fleet.models import (
    FLEET_ROLLOUT,
    ClusterStatus,
    FleetSpec,
    FleetStage,
    FleetStatus,
    State,
)
from slipway_operator.activities.fleet.template import spec_of
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import digest
from slipway_operator.core.policy import ControlAnnotations, share
from slipway_operator.core.status import PREFIX, Question, user_annotations


class Task(StrEnum):
    CHECK = "check"
    APPROVAL = "approval"
    ROLL_OUT = "rollout"
    SOAK = "soak"


_TASKS = {
    State.PENDING: Task.CHECK,
    State.CHECKING: Task.CHECK,
    State.CHECKED: Task.ROLL_OUT,
    State.RUNNING: Task.ROLL_OUT,
    State.APPLIED: Task.SOAK,
    State.SOAKING: Task.SOAK,
}
UNDER_WAY = (State.CHECKING, State.RUNNING)
"""The cluster may hold a resource that has not ended."""


class Step(Model):
    task: Task
    stage: str = ""
    """The check belongs to none: it takes in every cluster."""


def validate(fleet: Json, *, exact: bool = False) -> FleetSpec:
    known = {*ControlAnnotations.names(), "skip-cluster"}
    for name in sorted(user_annotations(fleet).keys() - known):
        advice = did_you_mean(name, known) or " A rollout's options go in spec.template.options."
        raise BadInput(f"{PREFIX}{name}: a FleetRollout takes no such annotation.{advice}")
    return spec_of(fleet, exact=exact)


@dataclass(frozen=True)
class Promotion:
    ref: Ref
    status: FleetStatus
    controls: Controls
    spec: FleetSpec | None
    problem: str = ""
    """Why the request cannot be understood. There is no `spec` then, and nothing starts or ends a soak."""

    @classmethod
    def of(cls, fleet: Json) -> Self:
        try:
            spec, problem = validate(fleet), ""
        except BadInput as error:
            spec, problem = None, str(error)
        status = FleetStatus.model_validate(fleet.get("status", {}))
        return cls(Ref.to(FLEET_ROLLOUT, fleet), status, Controls.of(fleet), spec, problem)

    @property
    def stop(self) -> bool:
        return self.controls.stop or self.status.stopped

    @property
    def stages(self) -> list[str]:
        return list(dict.fromkeys(cluster.stage for cluster in self.status.clusters))

    def pacing(self, stage: str) -> FleetStage | None:
        return next((each for each in self.spec.stages if each.name == stage), None) if self.spec else None

    def cluster(self, name: str) -> ClusterStatus:
        return next(cluster for cluster in self.status.clusters if cluster.name == name)

    def in_stage(self, stage: str) -> list[ClusterStatus]:
        return [cluster for cluster in self.status.clusters if stage in ("", cluster.stage)]

    def task_of(self, cluster: ClusterStatus) -> Task | None:
        """After a stop, only what is under way has anything left to do."""
        return None if self.stop and cluster.state not in UNDER_WAY else _TASKS.get(cluster.state)

    def unfinished(self, step: Step) -> list[ClusterStatus]:
        return [cluster for cluster in self.in_stage(step.stage) if self.task_of(cluster) == step.task]

    @property
    def step(self) -> Step | None:
        """The one in hand. It never goes back."""
        if self.unfinished(check := Step(task=Task.CHECK)):
            return check
        for stage in self.stages:
            waiting = self.unfinished(Step(task=Task.ROLL_OUT, stage=stage))
            if waiting and stage not in self.status.begun_stages:
                return Step(task=Task.APPROVAL, stage=stage)
            for step in (Step(task=Task.ROLL_OUT, stage=stage), Step(task=Task.SOAK, stage=stage)):
                if self.unfinished(step):
                    return step
        return None

    def approval(self, stage: str) -> Question:
        return Question(answer="approve", token=f"{stage}/clusters@{digest([self.ref.uid, stage], 8)}")

    def may_begin(self, stage: str) -> bool:
        pacing = self.pacing(stage)
        return pacing is not None and (not pacing.approval or self.approval(stage).token in self.controls.approve)

    def failures_allowed(self, step: Step) -> int:
        pacing = self.pacing(step.stage) if step.task == Task.ROLL_OUT else None
        return share(pacing.failure_budget, len(self.in_stage(step.stage))) if pacing else 0

    def may_start(self, name: str) -> bool:
        """A cluster that cannot start, for an outage or its window, lets later ones go first.

        One that stops answering after it has started keeps its place, since the change may be the cause.
        """
        me = self.cluster(name)
        step, pacing = Step(task=Task.ROLL_OUT, stage=me.stage), self.pacing(me.stage)
        if not pacing or self.stop or self.controls.paused or self.step != step:
            return False
        clusters = self.in_stage(me.stage)
        if sum(cluster.failed for cluster in clusters) > self.failures_allowed(step):
            return False
        running = [each for each in clusters if each.state == State.RUNNING and not each.failed]
        ahead = [each for each in clusters[: clusters.index(me)] if each.state == State.CHECKED and not is_away(each)]
        return len(running) + len(ahead) < max(1, share(pacing.max_concurrent, len(clusters)))

    def question(self, cluster: ClusterStatus, about: object, *, approve: bool = False) -> Question:
        """Its token holds for this cluster of this resource, and for what `about` stands for."""
        seal = digest([self.ref.uid, cluster.name, cluster.state, cluster.attempt, about], 8)
        token = f"{cluster.stage}/{cluster.name}@{seal}"
        return Question(answer="approve" if approve else "retry", token=token, node=cluster.name)

    def outage_question(self, cluster: ClusterStatus) -> Question | None:
        lasting = cluster.outage and cluster.outage.lasting
        return self.question(cluster, cluster.outage.since.timestamp()) if cluster.outage and lasting else None

    def open_questions(self, clusters: Sequence[ClusterStatus]) -> list[Question]:
        asked = [self.outage_question(cluster) for cluster in clusters]
        asked += [] if self.stop else [question for cluster in clusters for question in cluster.questions]
        return [question for question in asked if question and not self.controls.answer_to(question)]


def is_away(cluster: ClusterStatus) -> bool:
    return cluster.outage is not None or cluster.window_closed
