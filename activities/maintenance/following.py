"""What a policy does about its rollout while that runs: answer failures that changed nothing, or bring it to an end.

To end one, the policy first says so on it, after which no node is changed. It cancels once those in hand are back.
"""

from collections.abc import Sequence
from dataclasses import replace

from slipway_operator.activities.kubeadm.rolled_back import RollbackMark
from slipway_operator.activities.maintenance import troubles
from slipway_operator.activities.maintenance.children import Child, Orders, planned_digest
from slipway_operator.activities.maintenance.models import Intent, Memory, Work
from slipway_operator.activities.maintenance.situation import DOING, PolicyVerdict, Situation
from slipway_operator.activities.maintenance.standing import Setback
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.core.status import Event, Phase, Summary
from slipway_operator.core.text import gist, some

_EDITED = "an edit has changed how it would be planned"
_FAILED = "it has failed without changing the node"
_TOO_LATE = "It has disturbed nodes, so it keeps its plan. The edit to what is frozen with that applies to the next."


def may_change(child: Child, intent: Intent, request: str, node: Json) -> bool:
    """Asked before each step that leads to a change of the node. `request` is the policy's fingerprint now."""
    return child.seen == request and not child.ending and not _objection(child, intent, node)


def _objection(child: Child, intent: Intent, node: Json) -> str:
    if not intent.claims(node):
        return f"the policy no longer claims {name_of(node)}"
    if child.work == Work.UPGRADE and (mark := RollbackMark.on(node)) and mark.operation not in child.rollbacks:
        return f"{name_of(node)} was rolled back"
    return ""


def needs_records(at: Situation, child: Child) -> bool:
    """Asked with a standing that has only the plan, since a large rollout's records are costly to read."""
    summary = child.summary
    return summary.finished or summary.phase == Phase.FAILED or bool(summary.questions or _why_to_end(at, child))


def _why_to_end(at: Situation, child: Child) -> str:
    if child.ending or at.intent is None:
        return child.ending or "the policy is invalid"
    if taken_back := _taken_back(at, at.intent, child):
        return taken_back
    for node in at.nodes:
        if name_of(node) in at.standing.pending:
            if child.work == Work.UPGRADE and name_of(node) in at.rolling_back:
                return f"{name_of(node)} is being rolled back"
            if objection := _objection(child, at.intent, node):
                return objection
    return _EDITED if _is_outdated(at, child) and not at.standing.disturbed else ""


def _taken_back(at: Situation, intent: Intent, child: Child) -> str:
    if child.packages not in ("", intent.goal(Work.PACKAGES)):
        return "spec.packages has changed"
    if Work.REBOOT in child.extras and not intent.goal(Work.REBOOT):
        return "the policy no longer asks for reboots"
    goal = intent.goal(child.work)
    if not goal or (child.work == Work.UPGRADE and not f"{child.version}.".startswith(f"{goal}.")):
        return f"the policy no longer asks for {child.version or 'it'}"
    margin = intent.spec.renew_certificates_within
    expiry = at.memory.certificates and at.memory.certificates.renewable_expiry
    if child.work == Work.RENEW and margin and expiry and expiry - margin > at.now:
        return "no certificate is within the new margin"
    return ""


def _is_outdated(at: Situation, child: Child) -> bool:
    return at.intent is not None and child.planned_for not in ("", planned_digest(child.work, at.intent))


def follow(at: Situation, child: Child, memory: Memory) -> PolicyVerdict:
    orders = Orders()
    if child.summary.stage > max(1, at.standing.opening_stages):
        memory = troubles.got_through(memory, child, *child.works)
    if not (child.controls.stop or at.controls.cancel):
        orders = Orders(ending=_why_to_end(at, child))
        if not (child.is_held_by_a_person or at.controls.paused):
            orders, memory = _answer_setbacks(at, child, orders, memory)
        # A new rollout would not be paused, so one that a person has paused is not replaced until they resume it.
        if orders.ending and not at.standing.midway and not child.is_held_by_a_person:
            orders = Orders(ending=orders.ending, cancel="used" if at.standing.changed else "unused")
    verdict = _shown(at, replace(child, ending=orders.ending or child.ending), orders)
    if orders.ending not in ("", child.ending, _FAILED) and not child.work.is_check:
        verdict = verdict.but(events=[Event(reason="Superseded", message=f"{child.ref} is ending: {orders.ending}.")])
    return verdict.but(memory=memory, orders=orders, child=child.ref)


def _answer_setbacks(at: Situation, child: Child, orders: Orders, memory: Memory) -> tuple[Orders, Memory]:
    summary = child.summary
    if summary.phase == Phase.FAILED and summary.settled and not at.standing.reports and not orders.ending:
        if child.extras:  # Only a try without them can tell whether they are why it was refused.
            return Orders(ending=_FAILED), _parting(memory, child.extras)
        refusal = Setback(" ".join(summary.message.split()), blocks_all=True)
        return Orders(ending=_FAILED), troubles.after_setback(at, memory, child, "", refusal, "")
    is_superseded = orders.ending not in ("", _FAILED)
    for question in child.open_failures:
        if setback := at.standing.setbacks.get(question.node):
            if not (is_superseded and (setback.blocks_all or setback.in_download)):
                memory = troubles.after_setback(at, memory, child, question.node, setback, question.token)
            if not (orders.ending or _can_go_on(at, child, setback, memory)):
                orders = orders.but(ending=_FAILED)
                if setback.in_download and Work.PACKAGES in child.extras:
                    memory = _parting(memory, [Work.PACKAGES])
            # Once it is ending no node is changed, so then even a canary may be skipped while others finish.
            orders = orders.but(skip=[*orders.skip, question.token])
    return orders, memory


def _can_go_on(at: Situation, child: Child, setback: Setback, memory: Memory) -> bool:
    if not setback.skippable or any(troubles.is_stalled(memory, child, work) for work in child.works):
        return False
    standing = at.standing
    if child.work == Work.CHECK_PACKAGES:
        # With a mirror that is down, asking each of thousands of nodes would hold up all other work.
        return len(standing.left_out) + len(standing.setbacks) < max(troubles.MOST_NODES, len(standing.finished))
    if child.work == Work.PACKAGES and setback.in_download:
        failed = {node for each in memory.troubles if each.number == child.number for node in each.nodes}
        return bool(standing.pending - failed)
    return child.work.is_check or not setback.blocks_all


def _parting(memory: Memory, works: Sequence[Work]) -> Memory:
    return memory.but(apart=sorted({*memory.apart, *works}))


def _shown(at: Situation, child: Child, orders: Orders) -> PolicyVerdict:
    theirs = child.summary
    reason = DOING[child.work]
    lines = [f"{reason} with {child.ref}."]
    is_answered = all(each.token in orders.skip for each in child.open_failures) and bool(theirs.questions)
    has_failed = theirs.phase == Phase.FAILED and not (is_answered or orders.cancel or child.controls.stop)
    phase = Phase.PAUSED if theirs.phase == Phase.PAUSED else Phase.RUNNING
    if child.ending:
        reason = "Superseded" if child.ending != _FAILED else reason
        lines = [f"Ending {child.ref}, since {child.ending}. It starts no other node."]
        lines += [f"It first finishes {some(at.standing.midway)}."] if at.standing.midway else []
    elif _is_outdated(at, child):
        lines.append(_TOO_LATE)
    if at.controls.cancel:
        phase = Phase.CANCELLING
    elif has_failed:
        phase = Phase.FAILED
        reason = "RolloutFailed"
        lines = [f"{child.ref} failed: {gist(theirs.message)}", *lines[not child.ending :]]
        lines.append("Nothing else starts until it is retried, skipped or cancelled.")
    elif at.problem:
        phase = Phase.FAILED
        reason = "Invalid"
    elif child.is_held_by_a_person:
        lines.append(f"It is paused. To go on, run: slipway resume {child.ref}")
    elif not child.ending and any(question.answer == "approve" for question in theirs.questions):
        reason = "AwaitingApproval"
        lines.append(f"To go on, run: slipway approve {child.ref}")
    elif child.work.is_check and at.was_ready and phase == Phase.RUNNING and not (child.ending or orders.skip):
        return PolicyVerdict(action="follow", reason=reason)
    if Work.PACKAGES in child.works and at.memory.packages and at.memory.packages.required:
        lines.append(at.memory.packages.in_words)
    message = "\n".join([*filter(None, [at.problem]), *lines, f"See: slipway status {child.ref}"])
    summary = Summary(phase=phase, message=message, done=theirs.done, total=theirs.total)
    is_moving = theirs.phase == Phase.RUNNING and not child.controls.stop
    return PolicyVerdict(action="follow", reason=reason, summary=summary, hurried=bool(child.ending) and is_moving)
