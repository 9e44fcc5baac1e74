"""What a policy does about its children, and about a pause or a cancel. These come before any new work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from slipway_operator.activities.kubeadm.certificates import LEAVES, Certificate
from slipway_operator.activities.maintenance.children import Child
from slipway_operator.activities.maintenance.models import (
    CertificateCheck,
    Halt,
    Intent,
    LastUpgrade,
    Memory,
    RebootCheck,
    Work,
    memory_of,
)
from slipway_operator.activities.node_rollout.actions import REQUIRED
from slipway_operator.activities.node_rollout.status import doubts, reboots_in_vain
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import condition_of, dig, digest, replacing, timestamp, with_conditions
from slipway_operator.core.status import READY, Event, Phase, Question, Summary, kstatus_conditions
from slipway_operator.core.text import first_line, format_duration

DOING = {
    Work.UPGRADE: "Upgrading",
    Work.RENEW: "Renewing",
    Work.REBOOT: "Rebooting",
    Work.CHECK_CERTIFICATES: "Checking",
    Work.CHECK_REBOOTS: "Checking",
}


@dataclass(frozen=True)
class Situation:
    """The policy and its children."""

    policy: Ref
    generation: int
    now: datetime
    intent: Intent | None
    problem: str = ""
    """Why there is no intent."""
    memory: Memory = field(default_factory=Memory)
    children: Sequence[Child] = ()
    reports: Mapping[str, Json] = field(default_factory=dict)
    """What each node told the check or the reboot in hand, once that has ended."""
    controls: Controls = field(default_factory=Controls)
    was_ready: bool = False
    """The policy was Ready for the request in hand."""

    @property
    def in_hand(self) -> Child | None:
        open_ones = (child for child in self.children if child.number > self.memory.concluded)
        return min(open_ones, key=lambda child: child.number, default=None)

    def surplus(self) -> list[Ref]:
        """Checks go once they are read, so that they never push a rollout out of the history."""
        over = [each for each in self.children if each.number <= self.memory.concluded and not each.deleting]
        history = [each for each in over if each.summary.finished and not each.work.is_check]
        history.sort(key=lambda each: -each.number)
        kept = history[: self.intent.spec.history_limit] if self.intent else history
        return [each.ref for each in over if each not in kept]


class PolicyVerdict(Model):
    action: Literal["start", "follow", "conclude", "sleep", "stop"]
    reason: str
    summary: Summary | None = None
    """None leaves what is shown as it is."""
    memory: Memory | None = None
    generation: int = 0
    child: Ref | None = None
    manifest: Json = {}
    """The manifest of the child to start."""
    discard: list[Ref] = []
    until: datetime | None = None
    target: str = ""
    events: list[Event] = []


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


def learn(memory: Memory, child: Child, reports: Mapping[str, Json], now: datetime) -> Memory:
    """`reports` holds what each node told the child. Work that changes certificates has them read again."""
    memory = memory.but(concluded=child.number)
    match child.work:
        case Work.UPGRADE:
            done = LastUpgrade(time=now, generation=child.generation, version=child.version, start_time=child.created)
            return memory.but(last_upgrade=done, certificates=_outdated(memory.certificates))
        case Work.RENEW:
            return memory.but(just_renewed=True, certificates=_outdated(memory.certificates))
        case Work.REBOOT:
            if (last := memory.reboots) is None:
                return memory
            known = [*last.doubts, *doubts(reports)]
            return memory.but(reboots=last.but(required=child.summary.left_out, tried=True, doubts=known))
        case Work.CHECK_REBOOTS:
            required = sorted(node for node, report in reports.items() if report.get(REQUIRED))
            check = RebootCheck(time=now, generation=child.generation, required=required, doubts=doubts(reports))
            return memory.but(reboots=check)
        case Work.CHECK_CERTIFICATES:
            return memory.but(just_renewed=False, certificates=_certificates(child, reports, now))


def _outdated(check: CertificateCheck | None) -> CertificateCheck | None:
    """The check, marked as due again. It is kept, so that the metric of the expiry keeps its value."""
    return check and check.but(generation=0, renewable_expiry=None)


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


def decide_from_children(at: Situation) -> PolicyVerdict | None:
    """None means that nothing is in hand and nothing holds the policy back."""
    verdict = _about_children(at) or _held_back(at)
    return verdict and verdict.but(generation=at.generation, memory=verdict.memory or at.memory, discard=at.surplus())


def _about_children(at: Situation) -> PolicyVerdict | None:
    memory = at.memory
    if child := at.in_hand:
        memory = memory.but(started=max(memory.started, child.number))
        if child.summary.finished and child.summary.phase != Phase.DELETING:
            return _conclude(at, child, memory)
        if _is_superseded(at, child):
            return PolicyVerdict(action="conclude", reason="Superseded", memory=memory.but(concluded=child.number))
        return _follow(at, child).but(memory=memory)
    if memory.started > memory.concluded:
        halt = _halt(at, "RolloutDeleted", "Its rollout was deleted before it had ended.")
        return PolicyVerdict(
            action="conclude", reason="Deleted", memory=memory.but(concluded=memory.started, halt=halt)
        )
    if leaving := next((each for each in at.children if not each.summary.finished), None):
        summary = Summary(phase=Phase.RUNNING, message=f"Removing {leaving.ref}, which an edit has superseded.")
        return PolicyVerdict(action="follow", reason="Superseded", summary=summary)
    if memory.halt and (memory.halt.token in at.controls.retry or memory.halt.generation != at.generation):
        return PolicyVerdict(action="conclude", reason="Released", memory=memory.but(halt=None))
    return None


def _is_superseded(at: Situation, child: Child) -> bool:
    """Whether the child failed before it disturbed a node, and the policy's spec has been edited since."""
    in_preflight = child.work == Work.UPGRADE and child.summary.stage == 1
    harmless = child.work.is_check or in_preflight or not child.planned
    edited = child.generation != at.generation and not at.controls.paused
    return child.summary.phase == Phase.FAILED and harmless and edited and at.intent is not None


def _follow(at: Situation, child: Child) -> PolicyVerdict:
    theirs = child.summary
    reason = DOING[child.work]
    lines = [f"{reason} with {child.ref}.", *filter(None, [at.problem])]
    phase: Phase = theirs.phase if theirs.phase in (Phase.FAILED, Phase.PAUSED) else Phase.RUNNING
    if at.controls.cancel:
        phase = Phase.CANCELLING
    elif phase == Phase.FAILED:
        reason = "RolloutFailed"
        lines[0] = f"{child.ref} failed: {first_line(theirs.message)}"
        lines.append("Nothing else starts until it is retried, skipped or cancelled.")
    elif at.problem:
        phase = Phase.FAILED
        reason = "Invalid"
        lines.reverse()
    elif any(question.answer == "approve" for question in theirs.questions):
        reason = "AwaitingApproval"
        lines.append(f"To go on, run: slipway approve {child.ref}")
    elif child.work.is_check and at.was_ready and phase == Phase.RUNNING:
        return PolicyVerdict(action="follow", reason=reason, child=child.ref)
    message = "\n".join([*lines, f"See: slipway status {child.ref}"])
    summary = Summary(phase=phase, message=message, done=theirs.done, total=theirs.total)
    return PolicyVerdict(action="follow", reason=reason, summary=summary, child=child.ref)


def _conclude(at: Situation, child: Child, memory: Memory) -> PolicyVerdict:
    if child.summary.phase != Phase.SUCCEEDED:
        halt = _halt(at, "RolloutCancelled", f"{child.ref} was cancelled.")
        return PolicyVerdict(
            action="conclude", reason="Cancelled", memory=memory.but(concluded=child.number, halt=halt)
        )
    learnt = learn(memory, child, at.reports, at.now)
    margin = at.intent and at.intent.spec.renew_certificates_within
    expiry = learnt.certificates and learnt.certificates.renewable_expiry
    if memory.just_renewed and not learnt.just_renewed and margin and expiry and expiry - margin <= at.now:
        message = (
            f"After a renewal, a certificate still expires on {expiry:%Y-%m-%d}, within {format_duration(margin)}. "
            "Either a control plane was skipped, or spec.renewCertificatesWithin is longer than the certificates' life."
        )
        learnt = learnt.but(halt=_halt(at, "StillExpiring", message))
    if in_vain := reboots_in_vain(at.reports):
        learnt = learnt.but(halt=_halt(at, "StillRequired", " ".join(in_vain)))
    event = Event(reason="Finished", message=f"{child.ref}: {first_line(child.summary.message)}")
    return PolicyVerdict(
        action="conclude", reason="Finished", memory=learnt, events=[] if child.work.is_check else [event]
    )


def _halt(at: Situation, reason: str, message: str) -> Halt | None:
    """None for a cancelled policy, which starts nothing anyway."""
    token = f"{reason}@{digest([at.policy.uid, at.memory.concluded, at.now], 8)}"
    return None if at.controls.cancel else Halt(reason=reason, message=message, generation=at.generation, token=token)


def _held_back(at: Situation) -> PolicyVerdict | None:
    if at.controls.cancel:
        again = f"kubectl annotate {at.policy} slipway.dev/cancel-"
        return _stop("Cancelled", Phase.CANCELLED, f"Cancelled, so nothing is started.\nTo go on, run: {again}")
    if at.problem:
        return _stop("Invalid", Phase.FAILED, at.problem)
    if halt := at.memory.halt:
        message = f"{halt.message}\nNothing else starts until you edit the policy, or run: slipway retry {at.policy}"
        return _stop(halt.reason, Phase.FAILED, message, Question(answer="retry", token=halt.token))
    if at.controls.paused:
        return _stop("Suspended", Phase.PAUSED, "Suspended, so nothing is checked or started.")
    return None


def _stop(reason: str, phase: Phase, message: str, *questions: Question) -> PolicyVerdict:
    summary = Summary(phase=phase, message=message, questions=list(questions), settled=True)
    event = Event(reason=reason, message=message, warning=phase != Phase.PAUSED)
    return PolicyVerdict(action="stop", reason=reason, summary=summary, events=[event])
