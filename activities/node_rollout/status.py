"""The status of a NodeRollout and of its records, derived from the engine's progress."""

from datetime import datetime

from slipway_operator.activities.rollout.visit.actions import BOOT_ID, REQUIRED
from slipway_operator.activities.rollout.visit.models import INSTALLED, PENDING, PackageNote
from slipway_operator.activities.rollout.visit.report import packages_in_brief, reboot_warnings
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, timestamp, with_conditions
from slipway_operator.core.overview import Overview
from slipway_operator.core.progress import NodeProgress
from slipway_operator.core.status import Phase, kstatus_conditions, new_condition
from slipway_operator.core.text import gist


def rollout_status(rollout: Json, overview: Overview, now: datetime, downloads: int = 0) -> Json:
    """The summary counts each node once for each stage. Here a node's download does not count."""
    summary = overview.summary
    done, total = (max(0, each - downloads) for each in (summary.done, summary.total))
    generation = rollout["metadata"]["generation"]
    phase = summary.phase
    asking = any(question.answer == "approve" for question in summary.questions)
    truths = {
        "Complete": phase == Phase.SUCCEEDED,
        "Failed": phase in (Phase.FAILED, Phase.CANCELLED),
        "Progressing": phase in (Phase.RUNNING, Phase.CANCELLING) and (bool(overview.running) or not asking),
        "AwaitingApproval": asking,
    }
    refused = phase == Phase.FAILED and overview.stage is None
    reason = "Refused" if refused else "AwaitingApproval" if asking and phase == Phase.RUNNING else phase
    conditions = [
        new_condition(name, true, reason, summary.message if true else "", generation) for name, true in truths.items()
    ]
    conditions += kstatus_conditions(summary, generation, reason)
    status = {
        "phase": phase,
        "observedGeneration": generation,
        "progress": f"{done}/{total}",
        "nodes": total,
        "doneNodes": done,
        "failedNodes": overview.failed,
        "leftOut": summary.left_out or None,
        "waitingFor": gist(summary.waiting_for) or None,
        "startTime": dig(rollout, "status", "startTime") or (None if refused else timestamp(now)),
        "completionTime": (dig(rollout, "status", "completionTime") or timestamp(now)) if summary.finished else None,
        "conditions": with_conditions(rollout, conditions, now),
    }
    return {"status": status}


def record_status(progress: NodeProgress) -> Json:
    told = [packages_in_brief(progress.data), *reboot_warnings({progress.node: progress.data})]
    pending, installed = (PackageNote.under(key, progress.data) for key in (PENDING, INSTALLED))
    return {
        "phase": progress.summary("").phase,
        "step": None if progress.over else progress.title,
        "message": progress.message or "\n".join(filter(None, told)) or None,
        "bootId": progress.data.get(BOOT_ID),
        "rebootRequired": progress.data.get(REQUIRED),
        "pendingPackages": pending and pending.count,
        "installedPackages": installed and installed.count,
        "startTime": progress.started_at and timestamp(progress.started_at),
        "completionTime": timestamp(progress.finished_at) if progress.over and progress.finished_at else None,
    }
