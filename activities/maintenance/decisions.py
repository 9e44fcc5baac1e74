"""What a policy does about its children, and about a pause or a cancel. These come before any new work."""

from datetime import datetime

from slipway_operator.activities.maintenance import troubles
from slipway_operator.activities.maintenance.children import Child
from slipway_operator.activities.maintenance.following import follow
from slipway_operator.activities.maintenance.models import Halt, Memory, Work, memory_of
from slipway_operator.activities.maintenance.results import after_change, after_check
from slipway_operator.activities.maintenance.rollbacks import noting_rollbacks
from slipway_operator.activities.maintenance.situation import PolicyVerdict, Situation
from slipway_operator.core.model import Json
from slipway_operator.core.objects import condition_of, dig, digest, replacing, timestamp, with_conditions
from slipway_operator.core.status import READY, Event, Phase, Summary, kstatus_conditions
from slipway_operator.core.text import first_line
from slipway_operator.core.versions import Version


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
    if verdict.last_check:
        status["lastCheckTime"] = timestamp(verdict.last_check)
    if summary := verdict.summary:
        generation = verdict.generation or policy["metadata"]["generation"]
        status |= {
            "phase": summary.phase,
            "observedGeneration": generation,
            "nextCheckTime": (due := verdict.next_check or verdict.until) and timestamp(due),
            "conditions": with_conditions(policy, kstatus_conditions(summary, generation, verdict.reason), now),
        }
    return {"status": status}


def is_ready(policy: Json) -> bool:
    ready = condition_of(policy, READY)
    return (ready.get("status"), ready.get("observedGeneration")) == ("True", policy["metadata"]["generation"])


def heading_for(policy: Json) -> Version | None:
    """The version that a policy is at work on, or checks before it begins. None if its upgrades are in any trouble."""
    memory = memory_of(policy)
    has_trouble = any(each.work == Work.UPGRADE for each in (*memory.troubles, *memory.obstacles))
    is_running = dig(policy, "status", "phase") == Phase.RUNNING
    is_at_it = condition_of(policy, READY).get("reason") in ("Upgrading", "Checking")
    target = dig(policy, "status", "targetVersion")
    return Version.parse(target) if target and is_running and is_at_it and not has_trouble else None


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
        started = max(memory.started, child.number)
        memory = memory.but(started=started, started_work=child.work, started_extras=list(child.extras))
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
    token = f"{reason}@{digest([at.policy.uid, memory.started, at.now], 8)}"
    if not memory.started_work:
        return memory.but(halt=Halt(reason=reason, message=message, generation=at.generation, token=token))
    for work in (memory.started_work, *memory.started_extras):
        stop = troubles.trouble(at, work, reason, message).but(token=token, is_extra=work != memory.started_work)
        memory = troubles.adding(memory, stop)
    return memory


def _conclude(at: Situation, child: Child, memory: Memory) -> PolicyVerdict:
    has_succeeded = child.summary.phase == Phase.SUCCEEDED
    if not child.work.is_check:
        memory = after_change(at, child, memory, has_succeeded=has_succeeded)
    elif has_succeeded or any(each.number == child.number for each in memory.troubles):
        memory = after_check(at, child, memory)
    if not has_succeeded:
        if not child.ended:
            memory = _stopped(at, memory, troubles.CANCELLED, f"{child.ref} was cancelled.")
        return PolicyVerdict(action="conclude", reason="Cancelled", memory=memory)
    event = Event(reason="Finished", message=f"{child.ref}: {first_line(child.summary.message)}")
    memory = troubles.got_through(memory, child, *child.works)
    return PolicyVerdict(
        action="conclude", reason="Finished", memory=memory, events=[] if child.work.is_check else [event]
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
