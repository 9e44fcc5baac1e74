"""What holds each kind of a policy's work back, when that is tried again, and how it is shown.

Trouble with one kind of work never holds back another, and trouble with some nodes never holds back the rest.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta

from slipway_operator.activities.kubeadm.rolled_back import MARK
from slipway_operator.activities.maintenance.children import Child
from slipway_operator.activities.maintenance.models import Memory, Trouble, Visit, Work
from slipway_operator.activities.maintenance.situation import DOING, PolicyVerdict, Situation
from slipway_operator.activities.maintenance.standing import Setback
from slipway_operator.core.objects import digest
from slipway_operator.core.status import Event, Phase, Question
from slipway_operator.core.text import some

TRIES = 3
CANCELLED, DELETED, FAILED = "RolloutCancelled", "RolloutDeleted", "RolloutFailed"
ROLLED_BACK, STILL_REQUIRED, STILL_EXPIRING, WAITING = "RolledBack", "StillRequired", "StillExpiring", "Waiting"
STILL_PENDING, NOT_INSTALLED = "StillPending", "InstallFailed"
MOST_NODES = 20
_MOST_SHOWN = 8
_SAMPLE = 2 * MOST_NODES
"""So many of a rollout's nodes are remembered. That is enough to stall work which keeps coming back on more."""
_MOST_REMEMBERED = 200
_LATELY = timedelta(days=4)
_HEADING = {
    Work.UPGRADE: "Upgrade",
    Work.RENEW: "Renewal",
    Work.PACKAGES: "Packages",
    Work.REBOOT: "Reboot",
    Work.CHECK_CERTIFICATES: "Certificate check",
    Work.CHECK_PACKAGES: "Package check",
    Work.CHECK_REBOOTS: "Reboot check",
}


def trouble(at: Situation, work: Work, reason: str, message: str, nodes: Collection[str] = ()) -> Trouble:
    """One that lasts until a person retries, or edits what the work goes by."""
    return Trouble(
        work=work,
        reason=reason,
        message=message,
        nodes=sorted(nodes),
        request=at.intent.request(work) if at.intent else "",
        token=f"{reason}@{digest([at.policy.uid, work, sorted(nodes), at.memory.concluded, at.now], 8)}",
    )


def adding(memory: Memory, new: Trouble) -> Memory:
    others = [each for each in memory.troubles if (each.work, each.nodes) != (new.work, new.nodes)]
    return memory.but(troubles=[*others, new])


def after_setback(at: Situation, memory: Memory, child: Child, node: str, setback: Setback, failure: str) -> Memory:
    """`failure` tells this failure of the child from any other, so that each counts once."""
    nodes = [] if setback.blocks_all else [node]
    reason = "DrainFailed" if setback.in_drain else FAILED
    token = f"{reason}@{digest([child.ref.uid, failure], 8)}"
    if token in at.controls.retry:
        return memory
    for work in works_set_back(child, setback):
        ours = [each for each in memory.troubles if each.work == work]
        before = next((each for each in ours if each.nodes == nodes), None)
        if (before and before.token == token) or (setback.in_download and is_stalled(memory, child, work)):
            continue
        tries = (before.tries if before else 0) + setback.began
        new = trouble(at, work, reason, setback.cause, nodes)
        new = new.but(token=token, tries=tries, time=at.now if tries < TRIES else None, number=child.number)
        # A failure from before an edit says nothing of how the work would go now.
        new = new if child.seen == at.controls.fingerprint else new.but(request="")
        memory = adding(memory, new)
        if len(ours) + (before is None) < MOST_NODES:
            continue
        message = f"It has failed on {MOST_NODES} nodes, or more."
        if setback.in_download:  # The mirror is at fault, and mending that should be enough.
            memory = memory.but(troubles=[t for t in memory.troubles if not (t.work == work and is_harmless(t))])
            memory = adding(memory, new.but(nodes=[], tries=0, time=at.now, message=f"{message} {setback.cause}"))
        else:
            memory = adding(memory, trouble(at, work, FAILED, message))
    return memory


def works_set_back(child: Child, setback: Setback) -> list[Work]:
    return [Work.PACKAGES] if setback.in_download else child.works if setback.in_visit else [child.work]


def is_harmless(each: Trouble) -> bool:
    """The node was never taken in hand, so another try costs it nothing."""
    return bool(each.nodes and each.time and not each.tries)


def got_through(memory: Memory, child: Child, *works: Work) -> Memory:
    """Forgets what blocked the same work before, now that the child has got past it."""
    past = [t for t in memory.troubles if t.work in works and t.time and not t.nodes and t.number != child.number]
    return memory.but(troubles=[each for each in memory.troubles if each not in past])


def is_stalled(memory: Memory, child: Child, work: Work) -> bool:
    """Whether the child must give up the work on all its nodes."""
    return any(
        each.work == work and not each.nodes and (not each.time or (each.number == child.number and not work.is_check))
        for each in memory.troubles
    )


def released(at: Situation, memory: Memory) -> Memory:
    """Without the troubles that a person has answered, with a retry or an edit. Their work is due at once."""
    if (intent := at.intent) is None:
        return memory
    if halt := memory.halt:
        works = [work for work in Work if intent.goal(work) and halt.generation == at.generation]
        each_work = [trouble(at, work, halt.reason, halt.message).but(token=halt.token) for work in works]
        memory = memory.but(halt=None, troubles=[*memory.troubles, *each_work])
    if not intent.goal(Work.PACKAGES):
        memory = memory.but(packages=None)
    over = [t for t in memory.troubles if t.token in at.controls.retry or t.request != intent.request(t.work)]
    for each in over:
        memory = due_again(memory, each.work)
        # For these two, the next check says whether the cause is gone.
        if each.reason == STILL_REQUIRED and (check := memory.reboots):
            memory = memory.but(reboots=check.but(required=sorted({*check.required} - {*each.nodes})))
        if each.reason == STILL_PENDING:
            visits = [visit for visit in memory.visits if visit.work != Work.PACKAGES]
            memory = due_again(memory.but(visits=visits), Work.CHECK_PACKAGES)
    return memory.but(
        troubles=[each for each in memory.troubles if each not in over],
        obstacles=[t for t in memory.obstacles if t.request == intent.request(t.work)],
    )


def due_again(memory: Memory, work: Work) -> Memory:
    """The work waits no longer for the next check."""
    match work:
        case Work.UPGRADE:
            return memory.but(last_upgrade=memory.last_upgrade and memory.last_upgrade.but(generation=0))
        case Work.PACKAGES | Work.REBOOT:
            return memory.revising(work, tried=False)
        case Work.CHECK_PACKAGES:
            return memory.revising(Work.PACKAGES, generation=0)
        case Work.CHECK_REBOOTS:
            return memory.revising(Work.REBOOT, generation=0)
        case Work.CHECK_CERTIFICATES:
            return memory.but(certificates=memory.certificates and memory.certificates.but(generation=0))
    return memory


def still_due(memory: Memory, work: Work, due: Collection[str]) -> Memory:
    """Forgets the troubles of nodes that no longer need the work. What a person has stopped stays stopped."""
    kept = []
    for each in memory.troubles:
        nodes = [node for node in each.nodes if node in due]
        if each.work != work or each.reason in (CANCELLED, DELETED):
            kept.append(each)
        elif nodes or (due and not each.nodes):
            kept.append(each.but(nodes=nodes))
    return memory.but(troubles=kept)


def visited(memory: Memory, work: Work, now: datetime, versions: Mapping[str, str]) -> Memory:
    """Remembers which version the work has just given each node. Nodes that it has come back to go first."""

    def counts(old: Visit) -> bool:
        is_same = old.version in versions.values() and bool(old.version or old.time > now - _LATELY)
        return work == Work.PACKAGES or is_same

    if not versions:
        return memory
    visits = [each for each in memory.visits if each.work == work and each.nodes and counts(each)]
    known = {node for each in visits for node in each.nodes}
    sample = sorted(versions, key=lambda node: (node not in known, node))[:_SAMPLE]
    for version in sorted({versions[node] for node in sample}):
        nodes = sorted(node for node in sample if versions[node] == version)
        visits.append(Visit(work=work, time=now, version=version, nodes=nodes))
    while sum(len(each.nodes) for each in visits) > _MOST_REMEMBERED:
        del visits[0]
    return memory.but(visits=[*(each for each in memory.visits if each.work != work), *visits])


def without_repeats(at: Situation, memory: Memory, work: Work, version: str, due: Mapping[str, datetime]) -> Memory:
    """Stalls the nodes that need the same work again and again. `due` has the time at which each joined."""
    visits = [
        each
        for each in memory.visits
        if (each.work, each.version) == (work, version) and (version or each.time > at.now - _LATELY)
    ]
    counts = Counter(node for each in visits for node in each.nodes if node in due and due[node] <= each.time)
    if not (nodes := {node for node, times in counts.items() if times >= TRIES}):
        return memory
    cause = {
        Work.UPGRADE: "Find what puts the old version back.",
        Work.RENEW: "Make spec.renewCertificatesWithin much shorter than the certificates' life.",
        Work.REBOOT: "Find what keeps asking for it.",
    }[work]
    message = f"It is due again on {some(nodes)}, where it has just been done {TRIES} times. {cause}"
    left = [
        each.but(nodes=[n for n in each.nodes if n not in nodes]) if each in visits else each for each in memory.visits
    ]
    stalled = nodes if len(nodes) < MOST_NODES else ()
    return adding(memory.but(visits=left), trouble(at, work, "Repeating", message, stalled))


def with_troubles(at: Situation, verdict: PolicyVerdict, *, is_idle: bool) -> PolicyVerdict:
    """The verdict, showing every trouble. They decide the phase when the policy sleeps, or only checks."""
    memory = verdict.memory or at.memory
    # One cause that holds back several kinds of work is a trouble of each, and all have the same token.
    causes: dict[object, list[Trouble]] = {}
    for each in (*memory.troubles, *memory.obstacles):
        causes.setdefault(each.token or (each.work, each.message), []).append(each)
    groups = sorted(causes.values(), key=lambda group: not is_serious(group[0]))
    troubles = [group[0] for group in groups]
    questions = _questions(troubles)
    lines = [f"{_heading(group)}: {_line(at, group[0], questions)}" for group in groups]
    known = {(each.token, each.message) for each in (*at.memory.troubles, *at.memory.obstacles)}
    news = [
        Event(reason=each.reason, message=line, warning=True)
        for each, line in zip(troubles, lines, strict=True)
        if (each.token, each.message) not in known and each.reason != WAITING
    ]
    verdict = verdict.but(events=[*verdict.events, *news])
    if (summary := verdict.summary) is None or not troubles:
        return verdict
    lines[_MOST_SHOWN:] = ["The rest are in status.troubles."] if lines[_MOST_SHOWN:] else []
    # A table or a condition shows only the first line, where work that goes well must not hide the trouble.
    goes_well = summary.phase == Phase.RUNNING and verdict.reason in DOING.values()
    lines = [*lines, summary.message] if is_idle or goes_well else [summary.message, *lines]
    summary = summary.but(message="\n".join(filter(None, lines)), questions=[*summary.questions, *questions])
    if is_idle and is_serious(troubles[0]) and summary.phase in (Phase.PENDING, Phase.RUNNING):
        return verdict.but(reason=troubles[0].reason, summary=summary.but(phase=Phase.FAILED, waiting_for=""))
    return verdict.but(summary=summary)


def is_serious(each: Trouble) -> bool:
    """A node that was never taken in hand and is to be tried again is not, and nor is a wait for another policy."""
    return each.reason != WAITING and not is_harmless(each)


def _questions(troubles: Sequence[Trouble]) -> list[Question]:
    """A retry that was meant for something else must not undo a rollback, so that is asked about last and alone."""
    asking = [each for each in troubles if each.token]
    asking = [each for each in asking if each.reason != ROLLED_BACK] or asking
    return [Question(answer="retry", token=t.token, node=t.nodes[0] if len(t.nodes) == 1 else "") for t in asking]


def _heading(group: Sequence[Trouble]) -> str:
    return ", ".join(_HEADING[each.work] for each in group).capitalize()


def _line(at: Situation, each: Trouble, questions: Sequence[Question]) -> str:
    retry = f"slipway retry {at.policy}"
    if each.reason == ROLLED_BACK:
        is_asked = any(question.token == each.token for question in questions)
        command = retry if is_asked else f"kubectl annotate node {each.nodes[0]} {MARK}-"
        way_out = f"To upgrade it again, name a later version, or run: {command}" if each.token else ""
    elif not each.token:
        way_out = ""
    else:
        tried = f"That was try {each.tries} of {TRIES}. The node goes back into service. " if each.tries else ""
        if each.time:
            way_out = f"{tried}It is tried again at a later check, or when you run: {retry}"
        else:
            way_out = f"{tried}It is not tried again until you edit the policy, or run: {retry}"
    return f"{each.message} {way_out}".strip()
