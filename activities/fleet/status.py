"""How a FleetRollout is going, in words for people and in its status fields."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from slipway_operator.activities.fleet import releases
from slipway_operator.activities.fleet.models import ClusterState, ClusterStatus
from slipway_operator.activities.fleet.promotion import ClusterTask, FleetStep, Promotion
from slipway_operator.core.model import Json
from slipway_operator.core.objects import with_conditions
from slipway_operator.core.plan import Plan
from slipway_operator.core.status import Event, Phase, Question, Summary, kstatus_conditions, new_condition
from slipway_operator.core.text import count, format_duration, gist, some

_MOST_LINES = 8
_OVER = (ClusterState.APPLIED, ClusterState.SOAKING, ClusterState.SUCCEEDED, ClusterState.SKIPPED)


def summary_in(promotion: Promotion, step: FleetStep) -> Summary:
    clusters = promotion.unfinished(step)
    name = promotion.ref.argument
    questions = promotion.open_questions(clusters)
    if step.task == ClusterTask.APPROVAL and not promotion.problem and not promotion.may_begin(step.stage):
        questions.append(promotion.approval(step.stage))
    failures = _open_failures(promotion, clusters)
    halted = bool(failures) and (len(failures) > promotion.failures_allowed(step) or failures == clusters)
    phase = Phase.FAILED if halted else Phase.PAUSED if promotion.controls.paused else Phase.RUNNING
    if promotion.stop:
        phase = Phase.DELETING if promotion.controls.deleting else Phase.CANCELLING

    lines = [f"{failures[0].name}: {failures[0].message}"] if failures else []
    lines.append(_tally(promotion, step) + ("; no other will start." if halted else "."))
    lines += releases.in_words(promotion.status.releases)
    notes = [f"{each.name}: {note}" for each in clusters if each not in failures[:1] and (note := _note(each))]
    lines += [*notes[:_MOST_LINES], *([f"And {len(notes) - _MOST_LINES} more."] if notes[_MOST_LINES:] else [])]
    lines += [f"Nothing starts until this is corrected: {promotion.problem}"] if promotion.problem else []
    if stopping := [each for each in clusters if (promotion.stop or each.leaving) and each.resource]:
        lines.append(f"If {stopping[0].name} does not stop, run there: slipway status {stopping[0].resource}")
        lines.append(f"To stop waiting for it, run: slipway fleet remove {stopping[0].name} --force")
    if any(question.answer == "retry" for question in questions):
        lines += [f"Fix the cause, then run: slipway retry {name}"] if failures else []
        lines.append(f"To go on without a cluster, run: slipway skip {name} --whole-cluster --cluster NAME")
    if any(question.answer == "approve" for question in questions):
        lines.append(f"To go on, run: slipway approve {name}")
    if phase == Phase.PAUSED:
        lines.append(f"To go on, run: slipway resume {name}")
    return _counts(promotion, step).but(
        phase=phase,
        waiting_for=_waiting_for(promotion, step, phase, questions),
        message="\n".join(lines),
        questions=questions,
    )


def closing_summary(promotion: Promotion) -> Summary:
    def those(*states: ClusterState) -> list[str]:
        return [cluster.name for cluster in promotion.status.clusters if cluster.state in states]

    stopped = promotion.stop and those(*ClusterState) != those(ClusterState.SUCCEEDED, ClusterState.SKIPPED)
    phase = Phase.CANCELLED if stopped or not those(*ClusterState) else Phase.SUCCEEDED
    changed = those(ClusterState.APPLIED, ClusterState.SOAKING, ClusterState.SUCCEEDED)
    lines = [f"{'Done' if phase == Phase.SUCCEEDED else 'Cancelled'}. {count(len(changed), 'cluster')} got the change."]
    for what, names in (
        ("Skipped", those(ClusterState.SKIPPED)),
        ("Stopped part of the way", those(ClusterState.CANCELLED)),
        ("Not started", those(ClusterState.PENDING, ClusterState.CHECKED)),
    ):
        lines += [f"{what}: {some(names, 20)}."] if names else []
    if abandoned := [cluster.name for cluster in promotion.status.clusters if cluster.abandoned]:
        lines.append(
            f"Out of reach, and perhaps with a node cordoned: {some(abandoned, 20)}. "
            "The hub cancels its rollout there when it reaches the cluster again."
        )
    lines += releases.in_words(promotion.status.releases)
    return _counts(promotion, None).but(
        phase=Phase.DELETING if promotion.controls.deleting else phase, message="\n".join(lines), finished=True
    )


def status_for(fleet: Json, summary: Summary, now: datetime) -> Json:
    """A merge patch for the fields that only repeat the summary."""
    generation = fleet["metadata"]["generation"]
    clusters = fleet.get("status", {}).get("clusters", [])
    left_out = summary.phase == Phase.SUCCEEDED and any(each.get("state") == ClusterState.SKIPPED for each in clusters)
    conditions = kstatus_conditions(summary, generation, "ClustersLeftOut" if left_out else "")
    asking = any(question.answer == "approve" for question in summary.questions)
    reason = "AwaitingApproval" if asking else summary.phase
    conditions.append(new_condition("AwaitingApproval", asking, reason, summary.waiting_for * asking, generation))
    status = {
        "phase": summary.phase,
        "progress": f"{summary.done}/{summary.total}" if summary.total else None,
        "waitingFor": summary.waiting_for or None,
        "observedGeneration": generation,
        "conditions": with_conditions(fleet, conditions, now),
    }
    return {"status": status}


def events_between(before: ClusterStatus, after: ClusterStatus) -> Iterator[Event]:
    occasion = f"{after.attempt}/{[question.token for question in after.questions]}"
    if after.failed and not before.failed:
        yield Event(reason="ClusterFailed", message=f"{after.name}: {after.message}", warning=True, occasion=occasion)
    if after.outage and not before.outage:
        message = f"{after.name}: {after.outage.cause}"
        yield Event(reason="ClusterUnreachable", message=message, warning=True, occasion=str(after.outage.since))
    if after.state != before.state:
        yield Event(reason=f"Cluster{after.state}", message=f"{after.name}, in the stage {after.stage}")


def in_brief(plan: Plan) -> str:
    nodes = {node for stage in plan.stages for node in stage.nodes}
    return f"{plan.goal}: {count(len(nodes), 'node') if nodes else 'nothing to do'}"


def in_a_word(cluster: ClusterStatus) -> str:
    return "Unreachable" if cluster.outage else "Failed" if cluster.failed else cluster.state


def in_a_line(cluster: ClusterStatus) -> str:
    planned = cluster.plan if cluster.state == ClusterState.CHECKED else ""
    return _note(cluster) or planned or gist(cluster.message)


def _note(cluster: ClusterStatus) -> str:
    if cluster.outage:
        return f"unreachable since {cluster.outage.since:%a %H:%M} UTC, and waited for: {cluster.outage.cause}"
    if cluster.failed:
        return gist(cluster.message)
    if cluster.state == ClusterState.SOAKING:
        return f"healthy for {format_duration(timedelta(seconds=cluster.soaked_seconds))}"
    return f"waiting for {cluster.waiting_for}" if cluster.waiting_for else ""


def _open_failures(promotion: Promotion, clusters: list[ClusterStatus]) -> list[ClusterStatus]:
    """The failed clusters that still wait for an answer."""
    return [
        cluster
        for cluster in clusters
        if cluster.failed and not promotion.stop
        if any(each.answer == "retry" and not promotion.controls.answer_to(each) for each in cluster.questions)
    ]


def _counts(promotion: Promotion, step: FleetStep | None) -> Summary:
    clusters = promotion.status.clusters
    stages = promotion.stages
    return Summary(
        done=sum(cluster.state in _OVER for cluster in clusters),
        total=len(clusters),
        stage=stages.index(step.stage) + 1 if step and step.stage else 0,
        stages=len(stages),
    )


def _tally(promotion: Promotion, step: FleetStep) -> str:
    clusters = promotion.in_stage(step.stage)
    pacing = promotion.pacing(step.stage)
    so_far = f"{len(clusters) - len(promotion.unfinished(step))} of {count(len(clusters), 'cluster')}"
    if promotion.stop:
        return "Stopping once the commands in hand have ended"
    return {
        ClusterTask.CHECK: f"{so_far} planned and checked",
        ClusterTask.APPROVAL: f"The stage {step.stage} is next, with {some(each.name for each in clusters)}",
        ClusterTask.ROLL_OUT: f"{so_far} done in {step.stage}",
        ClusterTask.SOAK: f"Soaking {step.stage}" + (f" for {format_duration(pacing.soak)}" if pacing else ""),
    }[step.task]


def _waiting_for(promotion: Promotion, step: FleetStep, phase: Phase, questions: list[Question]) -> str:
    clusters = promotion.unfinished(step)
    approvals = [question.node or f"the stage {step.stage}" for question in questions if question.answer == "approve"]
    if phase in (Phase.FAILED, Phase.PAUSED):
        return "retry, skip or cancel" if phase == Phase.FAILED else "resume"
    if promotion.problem and not promotion.stop:
        return "a valid spec"
    if approvals:
        return f"approval of {some(approvals)}"
    if step.task == ClusterTask.SOAK:
        return f"the soak of {step.stage}"
    return some(
        [each.name for each in clusters if each.state != ClusterState.CHECKED] or [each.name for each in clusters]
    )
