"""Upstream's names, labels, status fields and Events, derived from the engine's progress."""

from datetime import datetime

from slipway_operator.activities.kubeadm.models import GROUP, TASK, TASK_GROUP
from slipway_operator.activities.kubeadm.steps import GroupDetail
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, fit, labels_of, name_of, timestamp, with_conditions
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Stage
from slipway_operator.core.progress import NodeProgress, State
from slipway_operator.core.status import Event, Phase, Summary, kstatus_conditions

OPERATION_LABEL = f"{GROUP}/operation"
UID_LABEL = f"{GROUP}/uid"
_COMPLETED = ("done", "skipped", "dry run")
_SOURCES = {
    "Operation": "operation-controller",
    "RuntimeTaskGroup": "runtime-taskgroup-controller",
    "RuntimeTask": "runtime-task-controller",
}
_UPSTREAM_PHASES = {Phase.CANCELLING: "Running", Phase.CANCELLED: "Failed", Phase.DELETING: "Deleted"}


def group_name(operation: str, stage: Stage) -> str:
    return fit(f"{operation}-{stage.name}")


def task_name(operation: str, stage: Stage, node: str) -> str:
    return fit(f"{operation}-{stage.name}-{node}")


def new_group(operation: Json, owner: Ref, stage: Stage) -> Json:
    detail = GroupDetail.model_validate(stage.detail)
    own = {f"{GROUP}/taskgroup": detail.step, f"{GROUP}/order": detail.order}
    group = TASK_GROUP.new(group_name(owner.name, stage), labels=labels_of(operation) | own)
    group["metadata"]["ownerReferences"] = [owner.as_owner()]
    selector = {key: value for key, value in labels_of(group).items() if key.startswith(GROUP)}
    return group | {"spec": detail.spec.wire() | {"selector": {"matchLabels": selector}}}


def new_task(operation: str, group: Json, stage: Stage, node: str) -> Json:
    owners = [Ref.to(TASK_GROUP, group).as_owner()]
    task = TASK.new(task_name(operation, stage, node), labels=labels_of(group), ownerReferences=owners)
    return task | {"spec": {"nodeName": node, "commands": stage.detail["spec"]["template"]["spec"]["commands"]}}


def task_status(stage: Stage, progress: NodeProgress) -> Json:
    numbers = stage.detail["commands"]
    current = numbers[min(progress.step, len(numbers) - 1)]
    phase = progress.summary("").phase
    failed = phase in (Phase.FAILED, Phase.CANCELLED)
    return {
        "phase": _UPSTREAM_PHASES.get(phase, phase),
        "paused": phase == Phase.PAUSED or None,
        "currentCommand": current,
        "commandProgress": f"{current}/{numbers[-1]}",
        "startTime": progress.started_at and timestamp(progress.started_at),
        "completionTime": timestamp(progress.finished_at) if progress.over and progress.finished_at else None,
        "errorReason": "ExecutionError" if failed else None,
        "errorMessage": (progress.message or "The operation was cancelled.") if failed else None,
    }


def task_events(stage: Stage, before: NodeProgress, after: NodeProgress) -> list[Event]:
    numbers = [*stage.detail["commands"], None]
    command = f"Command {numbers[before.step] or numbers[-2]}/{numbers[-2]}"
    answered = after.attempt > before.attempt
    skipped = answered and after.log != before.log
    completed = not answered and numbers[after.step] != numbers[before.step] and after.log[-1].result in _COMPLETED
    was = before.state
    now = after.state
    happened = {
        "CommandCompleted": completed and f"{command} completed.",
        "CommandError": now == State.FAILED != was and after.message,
        "TaskErrorRetry": answered and not skipped and f"{command} is being retried.",
        "TaskErrorSkip": skipped and f"{command} was skipped.",
        "RuntimeTaskPaused": now == State.PAUSED != was and "Paused.",
        "RuntimeTaskRestarted": was == State.PAUSED and now == State.RUNNING and "Resumed.",
    }
    source = _SOURCES["RuntimeTask"]
    occasion = f"{after.step}/{after.attempt}"
    return [
        Event(reason=reason, message=text, warning=reason == "CommandError", source=source, occasion=occasion)
        for reason, text in happened.items()
        if text
    ]


def operation_status(operation: Json, overview: Overview, now: datetime) -> Json:
    phase = overview.summary.phase
    stage = overview.stage
    succeeded = phase == Phase.SUCCEEDED
    failed = phase in (Phase.FAILED, Phase.CANCELLED)
    status = _common(operation, overview, now, phase, "InvalidState" if stage is None else "FailedReplics")
    generation = operation["metadata"]["generation"]
    status |= {
        "observedGeneration": generation,
        "conditions": with_conditions(operation, kstatus_conditions(overview.summary, generation), now),
        "leftOut": overview.summary.left_out or None,
    }
    if stage is None and failed:
        return status | {"startTime": dig(operation, "status", "startTime")}
    return status | {
        "groups": overview.stages,
        "runningGroups": int(not overview.summary.finished and not failed),
        "succeededGroups": overview.stages if succeeded else stage or 0,
        "failedGroups": int(failed),
        "invalidGroups": 0,
    }


def group_summary(stage: Stage, overview: Overview) -> Summary:
    """A group's counters are in its status, so its summary changes only with its phase or the reason for a wait."""
    whole = overview.summary
    if overview.done == len(stage.nodes):
        return Summary(phase=Phase.SUCCEEDED, workflow_id=whole.workflow_id)
    waiting_for = "" if overview.running else whole.waiting_for
    return Summary(phase=whole.phase, waiting_for=waiting_for, workflow_id=whole.workflow_id)


def group_status(group: Json, stage: Stage, overview: Overview, now: datetime) -> Json:
    return _common(group, overview, now, group_summary(stage, overview).phase, "FailedNodes") | {
        "nodes": len(stage.nodes),
        "runningNodes": overview.running,
        "succeededNodes": overview.done,
        "failedNodes": overview.failed,
        "invalidNodes": 0,
    }


def pause_events(kind: str, obj: Json, status: Json) -> list[Event]:
    paused = bool(status["paused"])
    if paused == dig(obj, "status", "paused", default=False):
        return []
    reason, verb = (f"{kind}Paused", "paused") if paused else (f"{kind}Restarted", "resumed")
    occasion = obj["metadata"]["resourceVersion"]
    return [Event(reason=reason, message=f"{name_of(obj)} was {verb}.", source=_SOURCES[kind], occasion=occasion)]


def _common(obj: Json, overview: Overview, now: datetime, phase: Phase, reason: str) -> Json:
    """A failure sets no completion time, because a retry may follow. A cancellation does."""
    ended = phase in (Phase.SUCCEEDED, Phase.CANCELLED)
    failed = phase in (Phase.FAILED, Phase.CANCELLED)
    return {
        "phase": _UPSTREAM_PHASES.get(phase, phase),
        "paused": (overview.paused and not ended) or None,
        "startTime": dig(obj, "status", "startTime") or timestamp(now),
        "completionTime": (dig(obj, "status", "completionTime") or timestamp(now)) if ended else None,
        "errorReason": ("Cancelled" if phase == Phase.CANCELLED else reason) if failed else None,
        "errorMessage": overview.summary.message if failed else None,
    }
