"""Where a FleetRollout stands, what may happen next, and how a cluster's entry in its status changes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from slipway_operator.activities.fleet.models import (
    FLEET_ROLLOUT,
    ClusterState,
    ClusterStatus,
    FleetSpec,
    FleetStage,
    FleetStatus,
    Outage,
)
from slipway_operator.activities.fleet.plan import handing_on, resource_name, spec_of
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, digest, name_of
from slipway_operator.core.policy import WIDEST, ControlAnnotations, share
from slipway_operator.core.status import PREFIX, Phase, Question, summary_of, user_annotations
from slipway_operator.core.text import first_line, printable

BRIEF_OUTAGE = timedelta(minutes=2)
"""An upgrade restarts the API server, which is nothing to ask a person about."""
CANCEL = annotate({f"{PREFIX}cancel": "true"})
_LONGEST_MESSAGE = 1500


class ClusterTask(StrEnum):
    CHECK = "check"
    APPROVAL = "approval"
    ROLL_OUT = "rollout"
    SOAK = "soak"


_TASKS = {
    ClusterState.PENDING: ClusterTask.CHECK,
    ClusterState.CHECKING: ClusterTask.CHECK,
    ClusterState.CHECKED: ClusterTask.ROLL_OUT,
    ClusterState.RUNNING: ClusterTask.ROLL_OUT,
    ClusterState.APPLIED: ClusterTask.SOAK,
    ClusterState.SOAKING: ClusterTask.SOAK,
}
UNDER_WAY = (ClusterState.CHECKING, ClusterState.RUNNING)
"""The cluster may hold a resource that has not ended."""
TO_SOAK = (ClusterState.APPLIED, ClusterState.SOAKING)


class FleetStep(Model):
    task: ClusterTask
    stage: str = ""
    """Empty for the check, which takes in the clusters of every stage."""


def validate(fleet: Json, *, exact: bool = False) -> FleetSpec:
    known = {*ControlAnnotations.names(), "skip-cluster"} - {"confirmed-plan"}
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
            spec = validate(fleet)
            problem = ""
        except BadInput as error:
            spec = None
            problem = str(error)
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

    def task_of(self, cluster: ClusterStatus) -> ClusterTask | None:
        """After a stop, only what is under way has anything left to do."""
        return None if self.stop and cluster.state not in UNDER_WAY else _TASKS.get(cluster.state)

    def unfinished(self, step: FleetStep) -> list[ClusterStatus]:
        return [cluster for cluster in self.in_stage(step.stage) if self.task_of(cluster) == step.task]

    @property
    def step(self) -> FleetStep | None:
        """The step in hand, or None when all are done."""
        if self.unfinished(check := FleetStep(task=ClusterTask.CHECK)):
            return check
        for stage in self.stages:
            waiting = self.unfinished(FleetStep(task=ClusterTask.ROLL_OUT, stage=stage))
            if waiting and stage not in self.status.begun_stages:
                return FleetStep(task=ClusterTask.APPROVAL, stage=stage)
            for step in (
                FleetStep(task=ClusterTask.ROLL_OUT, stage=stage),
                FleetStep(task=ClusterTask.SOAK, stage=stage),
            ):
                if self.unfinished(step):
                    return step
        return None

    def approval(self, stage: str) -> Question:
        return Question(answer="approve", token=f"{stage}/clusters@{digest([self.ref.uid, stage], 8)}")

    def may_begin(self, stage: str) -> bool:
        pacing = self.pacing(stage)
        return pacing is not None and (not pacing.approval or self.approval(stage).token in self.controls.approve)

    def failures_allowed(self, step: FleetStep) -> int:
        pacing = self.pacing(step.stage) if step.task == ClusterTask.ROLL_OUT else None
        return share(pacing.failure_budget, len(self.in_stage(step.stage))) if pacing else 0

    def may_start(self, name: str) -> bool:
        """A cluster that cannot start, for an outage, a failure or its window, lets later ones go first.

        One that stops answering after it has started keeps its place, since the change may be the cause.
        """
        me = self.cluster(name)
        step = FleetStep(task=ClusterTask.ROLL_OUT, stage=me.stage)
        pacing = self.pacing(me.stage)
        if not pacing or self.stop or self.controls.paused or self.step != step:
            return False
        clusters = self.in_stage(me.stage)
        if sum(cluster.failed for cluster in clusters) > self.failures_allowed(step):
            return False
        running = [each for each in clusters if each.state == ClusterState.RUNNING and not each.failed]
        ahead = [
            each for each in clusters[: clusters.index(me)] if each.state == ClusterState.CHECKED and not is_away(each)
        ]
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
    return cluster.outage is not None or cluster.window_closed or cluster.failed


def moved(cluster: ClusterStatus, state: ClusterState, message: str = "") -> ClusterStatus:
    """The entry in a new state, without the message, the questions and the outage of the state before."""
    quiet = ("waiting_for", "failed", "questions", "relayed", "outage", "window_closed", "leaving")
    return cluster.but(
        state=state, message=message, **{name: ClusterStatus.model_fields[name].default for name in quiet}
    )


def failed(promotion: Promotion, cluster: ClusterStatus, message: str) -> ClusterStatus:
    """The entry after a failure that the hub itself asks about, since no resource in the member does."""
    stopped = moved(cluster, cluster.state, printable(message)[:_LONGEST_MESSAGE])
    return stopped.but(failed=True, questions=[promotion.question(cluster, "failure")])


def retried(cluster: ClusterStatus) -> ClusterStatus:
    """The same task from its beginning. A rollout keeps its place, and gets a new resource."""
    again = moved(cluster, cluster.state).but(attempt=cluster.attempt + 1, soak_from="", soaked_seconds=0)
    return again if cluster.state in TO_SOAK else again.but(resource="", uid="", done=0, total=0)


def answered(promotion: Promotion, cluster: ClusterStatus) -> ClusterStatus | None:
    """The entry after an answer to a question that the hub itself asked, if there is one."""
    if verb := promotion.controls.answer_to(promotion.outage_question(cluster)):
        return cluster.but(outage=None) if verb == "retry" else given_up(cluster.but(leaving=True))
    if cluster.relayed or not cluster.questions or not (verb := promotion.controls.answer_to(cluster.questions[0])):
        return None
    if verb == "retry":
        return retried(cluster)
    if cluster.state in UNDER_WAY:
        return moved(cluster, cluster.state).but(leaving=True)
    return moved(cluster, ClusterState.SKIPPED, f"It was skipped after this: {cluster.message}")


def unreachable(cluster: ClusterStatus, cause: str, now: datetime, *, for_good: bool = False) -> ClusterStatus:
    """`for_good` says that only a person can end the outage."""
    since = cluster.outage.since if cluster.outage else now.replace(microsecond=0)
    lasting = for_good or now - since > BRIEF_OUTAGE
    return cluster.but(outage=Outage(cause=printable(first_line(cause))[:300], since=since, lasting=lasting))


def given_up(cluster: ClusterStatus) -> ClusterStatus:
    """The entry when the hub stops waiting for a cluster. `recall_of` stops its resource when it is back."""
    stopped = ClusterState.PENDING if cluster.state == ClusterState.CHECKING else ClusterState.CANCELLED
    ended = moved(cluster, ClusterState.SKIPPED if cluster.leaving else stopped, "It was out of reach.")
    return ended.but(abandoned=cluster.state in UNDER_WAY)


def replaced(promotion: Promotion, cluster: ClusterStatus, found: str) -> ClusterStatus:
    """The entry when its name leads to another cluster. Nothing that was checked, approved or soaked holds for that."""
    if promotion.stop or cluster.leaving:
        return given_up(cluster)
    on_retry = {
        ClusterState.CHECKING: "checks it",
        **dict.fromkeys(TO_SOAK, "soaks it as it is, so give it the change first"),
    }.get(cluster.state, "gives it the change")
    message = f"it is now another cluster ({found}) than the one that was checked ({cluster.cluster}). "
    other = cluster.but(cluster=found, plan="", problems_before=[], old_software=[], as_found=cluster.state in TO_SOAK)
    return failed(promotion, other, f"{message}A retry {on_retry}.")


def recall_of(promotion: Promotion | None, member: str, resource: Json) -> Json:
    """The patch that passes a stop or a pause on to a rollout that the FleetRollout made. None has been deleted."""
    if promotion is None or promotion.stop or not _is_wanted(promotion, member, resource):
        return CANCEL
    return annotate(handing_on(resource, None, paused=True)) if promotion.controls.paused else {}


def _is_wanted(promotion: Promotion, member: str, resource: Json) -> bool:
    return any(
        name_of(resource) == resource_name(promotion.ref, each.attempt, check=each.state == ClusterState.CHECKING)
        for each in promotion.status.clusters
        if each.name == member or each.uid == resource["metadata"]["uid"]
        if each.state in UNDER_WAY and not each.leaving
    )


def mirrored(promotion: Promotion, cluster: ClusterStatus, ref: Ref, resource: Json) -> ClusterStatus:
    """The entry as the member's resource stands. Its retries become one question, and so do its approvals."""
    summary = summary_of(resource)
    # The resource's advice to retry, cancel or approve is for someone at the member. The hub gives its own.
    own_advice = re.compile(rf"slipway (retry|cancel|approve) {re.escape(str(ref))}$")
    lines = [line for line in summary.message.splitlines() if not own_advice.search(line)]
    questions = [_relayed(promotion, cluster, resource, answer) for answer in ("retry", "approve")]
    unheard = "" if summary.workflow_id else f"a worker to take up {ref}"
    if summary.waiting_for == "resume" and not promotion.controls.paused:
        summary = summary.but(waiting_for=f"someone to run, in that cluster: slipway resume {ref}")
    return cluster.but(
        resource=ref.name,
        uid=ref.uid,
        done=summary.done,
        total=summary.total,
        waiting_for=printable(summary.retrying or summary.waiting_for or unheard)[:300],
        message=printable("\n".join(lines))[:_LONGEST_MESSAGE],
        failed=summary.phase == Phase.FAILED,
        questions=[question for question in questions if question],
        relayed=True,
    )


def answers_for(promotion: Promotion, cluster: ClusterStatus, resource: Json) -> dict[str, str]:
    """The annotations that pass the answers given at the hub on to the member's resource."""
    annotations = {}
    for answer in ("retry", "approve"):
        verb = promotion.controls.answer_to(_relayed(promotion, cluster, resource, answer))
        if verb and not is_left_out(promotion, cluster, resource):
            tokens = dict.fromkeys([*Controls.of(resource).tokens(verb), *_tokens(resource, answer)])
            annotations[PREFIX + verb] = ",".join(list(tokens)[-2 * WIDEST :])
    return annotations


def is_left_out(promotion: Promotion, cluster: ClusterStatus, resource: Json) -> bool:
    """Whether a skip is of the whole cluster. Only the skip of a node's step, outside a check, is passed on."""
    verb = promotion.controls.answer_to(_relayed(promotion, cluster, resource, "retry"))
    on_nodes = all(question.node for question in summary_of(resource).questions if question.answer == "retry")
    return verb == "skip-cluster" or (
        verb.startswith("skip") and not (on_nodes and cluster.state == ClusterState.RUNNING)
    )


def _relayed(promotion: Promotion, cluster: ClusterStatus, resource: Json, answer: str) -> Question | None:
    tokens = _tokens(resource, answer)
    return promotion.question(cluster, tokens, approve=answer == "approve") if tokens else None


def _tokens(resource: Json, answer: str) -> list[str]:
    return [question.token for question in summary_of(resource).questions if question.answer == answer]
