"""What a policy does about its children, and about a pause or a cancel. These come before any new work."""

from collections.abc import Mapping
from datetime import datetime

from slipway_operator.activities.kubeadm.certificates import LEAVES, Certificate
from slipway_operator.activities.maintenance import troubles
from slipway_operator.activities.maintenance.children import Child
from slipway_operator.activities.maintenance.following import follow
from slipway_operator.activities.maintenance.models import (
    CertificateCheck,
    Halt,
    LastUpgrade,
    Memory,
    RebootCheck,
    Visit,
    Work,
    memory_of,
)
from slipway_operator.activities.maintenance.rollbacks import noting_rollbacks
from slipway_operator.activities.maintenance.situation import PolicyVerdict, Situation
from slipway_operator.activities.node_rollout.actions import IN_VAIN, REQUIRED
from slipway_operator.activities.node_rollout.status import doubts, reboots_in_vain
from slipway_operator.core.model import Json
from slipway_operator.core.objects import condition_of, dig, digest, replacing, timestamp, with_conditions
from slipway_operator.core.status import READY, Event, Phase, Summary, kstatus_conditions
from slipway_operator.core.text import first_line, format_duration


def policy_status(policy: Json, verdict: PolicyVerdict, now: datetime) -> Json:
    """A merge patch. It is empty for a verdict that a later one has overtaken, as when an activity ran twice."""
    status: Json = {"active": str(verdict.child) if verdict.child else None}
    if memory := verdict.memory:
        if memory.concluded < memory_of(policy).concluded:
            return {}
        stored = {key: dig(policy, "status", key) for key in Memory().model_dump()}
        status |= replacing(stored, memory.wire())
    if verdict.action in ("start", "sleep"):
        status["targetVersion"] = verdict.target or None
    if summary := verdict.summary:
        generation = verdict.generation or policy["metadata"]["generation"]
        status |= {
            "phase": summary.phase,
            "observedGeneration": generation,
            "nextCheckTime": verdict.until and timestamp(verdict.until),
            "conditions": with_conditions(policy, kstatus_conditions(summary, generation, verdict.reason), now),
        }
    return {"status": status}


def is_ready(policy: Json) -> bool:
    ready = condition_of(policy, READY)
    return (ready.get("status"), ready.get("observedGeneration")) == ("True", policy["metadata"]["generation"])


def decide_from_children(at: Situation) -> PolicyVerdict | None:
    """None means that nothing is in hand and nothing holds the policy back."""
    if (verdict := _about_answers(at) or _about_children(at) or _held_back(at)) is None:
        return None
    verdict = verdict.but(generation=at.generation, memory=verdict.memory or at.memory, discard=at.surplus())
    return troubles.with_troubles(at, verdict, is_idle=verdict.reason == "Checking")


def _about_answers(at: Situation) -> PolicyVerdict | None:
    memory = noting_rollbacks(at, troubles.released(at, at.memory))
    return None if memory == at.memory else PolicyVerdict(action="conclude", reason="Noted", memory=memory)


def _about_children(at: Situation) -> PolicyVerdict | None:
    memory = at.memory
    if child := at.in_hand:
        memory = memory.but(started=max(memory.started, child.number), started_work=child.work)
        if child.summary.finished and child.summary.phase != Phase.DELETING:
            return _conclude(at, child, memory.but(concluded=child.number))
        return follow(at, child, memory)
    if memory.started > memory.concluded:
        memory = _stopped(at, memory, troubles.DELETED, "Its rollout was deleted before it had ended.")
        return PolicyVerdict(action="conclude", reason="Deleted", memory=memory.but(concluded=memory.started))
    if leaving := next((each for each in at.children if not each.summary.finished), None):
        summary = Summary(phase=Phase.RUNNING, message=f"Removing {leaving.ref}, which an edit has superseded.")
        return PolicyVerdict(action="follow", reason="Superseded", summary=summary)
    return None


def _stopped(at: Situation, memory: Memory, reason: str, message: str) -> Memory:
    """A person has stopped the rollout. That needs no note on a cancelled policy, which starts nothing anyway."""
    if at.controls.cancel:
        return memory
    if memory.started_work:
        return troubles.adding(memory, troubles.trouble(at, memory.started_work, reason, message))
    token = f"{reason}@{digest([at.policy.uid, at.now], 8)}"
    return memory.but(halt=Halt(reason=reason, message=message, generation=at.generation, token=token))


def _conclude(at: Situation, child: Child, memory: Memory) -> PolicyVerdict:
    has_succeeded = child.summary.phase == Phase.SUCCEEDED
    if not child.work.is_check:
        memory = _after_change(at, child, memory, has_succeeded=has_succeeded)
    elif has_succeeded or any(each.number == child.number for each in memory.troubles):
        memory = _after_check(at, child, memory)
    if not has_succeeded:
        if not child.ended:
            memory = _stopped(at, memory, troubles.CANCELLED, f"{child.ref} was cancelled.")
        return PolicyVerdict(action="conclude", reason="Cancelled", memory=memory)
    event = Event(reason="Finished", message=f"{child.ref}: {first_line(child.summary.message)}")
    memory = troubles.got_through(memory, child)
    return PolicyVerdict(
        action="conclude", reason="Finished", memory=memory, events=[] if child.work.is_check else [event]
    )


def _after_change(at: Situation, child: Child, memory: Memory, *, has_succeeded: bool) -> Memory:
    """A rollout that was cancelled may have done some nodes. Work that changes certificates has them read again."""
    standing = at.standing
    done = standing.changed - standing.pending - {*child.summary.left_out}
    memory = troubles.visited(memory, Visit(work=child.work, time=at.now, version=child.version, nodes=sorted(done)))
    if child.work == Work.REBOOT:
        return _after_reboots(at, child, memory, has_succeeded=has_succeeded)
    if (has_succeeded or standing.changed) and (check := memory.certificates):
        # The check is kept, so that the metric of the expiry keeps its value.
        memory = memory.but(certificates=check.but(generation=0, renewable_expiry=None))
    if not has_succeeded:
        return memory
    if child.work == Work.RENEW:
        return memory.but(just_renewed=True)
    last = LastUpgrade(time=at.now, generation=child.generation, version=child.version, start_time=child.created)
    return memory.but(last_upgrade=last)


def _after_reboots(at: Situation, child: Child, memory: Memory, *, has_succeeded: bool) -> Memory:
    reports = at.standing.reports
    if (last := memory.reboots) is None:
        return memory
    if in_vain := {node for node, report in reports.items() if report.get(IN_VAIN)}:
        message = " ".join(reboots_in_vain(reports))
        memory = troubles.adding(memory, troubles.trouble(at, Work.REBOOT, troubles.STILL_REQUIRED, message, in_vain))
    needless = {node for node, report in reports.items() if not report.get(REQUIRED)}
    done = (at.standing.changed | needless) - at.standing.pending - {*child.summary.left_out} - in_vain
    required = [node for node in last.required if node not in done]
    return memory.but(reboots=last.but(required=required, tried=has_succeeded, doubts=[*last.doubts, *doubts(reports)]))


def _after_check(at: Situation, child: Child, memory: Memory) -> Memory:
    """A check that failed on some nodes still counts for those that answered."""
    reports = {node: report for node, report in at.standing.reports.items() if report}
    if child.work == Work.CHECK_REBOOTS:
        # A node in trouble that could not be asked keeps its count of tries.
        silent = {node for each in memory.troubles if each.work == Work.REBOOT for node in each.nodes} - reports.keys()
        required = sorted(silent | {node for node, report in reports.items() if report.get(REQUIRED)})
        return memory.but(
            reboots=RebootCheck(time=at.now, generation=child.generation, required=required, doubts=doubts(reports))
        )
    if not reports and any(each.number == child.number for each in memory.troubles):
        return memory
    check = _certificates(child, reports, at.now)
    margin = at.intent and at.intent.spec.renew_certificates_within
    expiry = check.renewable_expiry
    if memory.just_renewed and margin and expiry and expiry - margin <= at.now:
        message = (
            f"After a renewal, a certificate still expires on {expiry:%Y-%m-%d}, within {format_duration(margin)}. "
            "Either a control plane was skipped, or spec.renewCertificatesWithin is longer than the certificates' life."
        )
        memory = troubles.adding(memory, troubles.trouble(at, Work.RENEW, troubles.STILL_EXPIRING, message))
    return memory.but(just_renewed=False, certificates=check)


def _certificates(child: Child, reports: Mapping[str, Json], now: datetime) -> CertificateCheck:
    found = [Certificate.model_validate(each) for report in reports.values() for each in report.get("certificates", [])]
    external = {each.name for each in found if each.name in LEAVES and each.external}
    renewable = [each for each in found if each.name in LEAVES and each.name not in external]
    return CertificateCheck(
        time=now,
        generation=child.generation,
        expiry=min((each.expires for each in found), default=None),
        renewable_expiry=min((each.expires for each in renewable), default=None),
        renewable=sorted({each.name for each in renewable}) if external else [],
    )


def _held_back(at: Situation) -> PolicyVerdict | None:
    if at.controls.cancel:
        again = f"kubectl annotate {at.policy} slipway.dev/cancel-"
        return _stop("Cancelled", Phase.CANCELLED, f"Cancelled, so nothing is started.\nTo go on, run: {again}")
    if at.problem:
        return _stop("Invalid", Phase.FAILED, at.problem)
    if at.controls.paused:
        way = "remove spec.suspend" if at.intent and at.intent.spec.suspend else f"run: slipway resume {at.policy}"
        return _stop("Suspended", Phase.PAUSED, f"Suspended, so nothing is checked or started.\nTo go on, {way}")
    return None


def _stop(reason: str, phase: Phase, message: str) -> PolicyVerdict:
    summary = Summary(phase=phase, message=message, settled=True)
    event = Event(reason=reason, message=message, warning=phase != Phase.PAUSED)
    return PolicyVerdict(action="stop", reason=reason, summary=summary, events=[event])
