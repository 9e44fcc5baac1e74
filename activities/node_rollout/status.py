"""The status of a NodeRollout and of its records, derived from the engine's progress."""

from collections.abc import Mapping
from datetime import datetime

from slipway_operator.activities.node_rollout.actions import BOOT_ID, DOUBT, IN_VAIN, REQUIRED
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, timestamp, with_conditions
from slipway_operator.core.overview import Overview
from slipway_operator.core.progress import NodeProgress
from slipway_operator.core.status import Phase, kstatus_conditions, new_condition
from slipway_operator.core.text import first_line, some

_MOST_CAUSES = 3


def rollout_status(rollout: Json, overview: Overview, now: datetime) -> Json:
    summary = overview.summary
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
        "progress": f"{summary.done}/{summary.total}",
        "nodes": summary.total,
        "doneNodes": summary.done,
        "failedNodes": overview.failed,
        "leftOut": summary.left_out or None,
        "waitingFor": first_line(summary.waiting_for) or None,
        "startTime": dig(rollout, "status", "startTime") or (None if refused else timestamp(now)),
        "completionTime": (dig(rollout, "status", "completionTime") or timestamp(now)) if summary.finished else None,
        "conditions": with_conditions(rollout, conditions, now),
    }
    return {"status": status}


def reboot_warnings(reports: Mapping[str, Json]) -> list[str]:
    """`reports` holds what each node told its rollout."""
    return doubts(reports) + reboots_in_vain(reports)


def doubts(reports: Mapping[str, Json]) -> list[str]:
    return [f"Cannot tell whether a reboot is required on {nodes}: {why}." for nodes, why in _by_cause(reports, DOUBT)]


def reboots_in_vain(reports: Mapping[str, Json]) -> list[str]:
    return [
        f"After a reboot, another is still required on {nodes}: {why}." for nodes, why in _by_cause(reports, IN_VAIN)
    ]


def _by_cause(reports: Mapping[str, Json], key: str) -> list[tuple[str, str]]:
    """The rarer causes share the last line, so that the text stays short and leaves no node uncounted."""
    nodes: dict[str, list[str]] = {}
    for node, report in sorted(reports.items()):
        if why := report.get(key):
            nodes.setdefault(why, []).append(node)
    causes = sorted(nodes, key=lambda why: -len(nodes[why]))
    lines = [(some(nodes[why]), why) for why in causes[:_MOST_CAUSES]]
    rest = [node for why in causes[_MOST_CAUSES:] for node in nodes[why]]
    return lines + ([(some(rest), "the causes differ from node to node")] if rest else [])


def record_status(progress: NodeProgress) -> Json:
    return {
        "phase": progress.summary("").phase,
        "step": None if progress.over else progress.title,
        "message": progress.message or " ".join(reboot_warnings({progress.node: progress.data})) or None,
        "bootId": progress.data.get(BOOT_ID),
        "rebootRequired": progress.data.get(REQUIRED),
        "startTime": progress.started_at and timestamp(progress.started_at),
        "completionTime": timestamp(progress.finished_at) if progress.over and progress.finished_at else None,
    }
