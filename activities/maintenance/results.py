"""What a policy learns from a rollout or a check that has ended."""

from collections import Counter
from collections.abc import Collection, Mapping
from datetime import datetime

from slipway_operator.activities.kubeadm.certificates import LEAVES, Certificate
from slipway_operator.activities.maintenance import troubles
from slipway_operator.activities.maintenance.children import Child
from slipway_operator.activities.maintenance.models import (
    MOST_LISTED,
    CertificateCheck,
    LastUpgrade,
    Memory,
    NodeCheck,
    PackageCheck,
    Work,
)
from slipway_operator.activities.maintenance.situation import Situation, joined_at
from slipway_operator.activities.rollout.visit.actions import BOOT_ID, DOUBT, IN_VAIN, REQUIRED
from slipway_operator.activities.rollout.visit.models import INSTALLED, PENDING, PackageNote
from slipway_operator.activities.rollout.visit.report import doubts, notes_under, reboots_in_vain
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.core.packages import belongs_to_kubernetes
from slipway_operator.core.text import format_duration, some

_MOST_DOUBTS = 8


def after_change(at: Situation, child: Child, memory: Memory, *, has_succeeded: bool) -> Memory:
    """A rollout that was cancelled may have done some nodes."""
    # The wait for another try begins now, or a long rollout would be followed at once by the same failure.
    waiting = [t.but(time=at.now) if t.time and t.number == child.number else t for t in memory.troubles]
    memory = memory.but(troubles=waiting)
    if child.work != Work.RENEW:
        memory = memory.but(apart=[work for work in memory.apart if work in child.works])
    if Work.PACKAGES in child.works:
        memory = _after_packages(at, child, memory, has_succeeded=has_succeeded)
    if Work.REBOOT in child.works:
        memory = _after_reboots(at, memory, has_succeeded=has_succeeded)
    if child.work in (Work.UPGRADE, Work.RENEW):
        memory = _after_kubeadm(at, child, memory, has_succeeded=has_succeeded)
    return memory


def _after_kubeadm(at: Situation, child: Child, memory: Memory, *, has_succeeded: bool) -> Memory:
    """An upgrade changes certificates too, so after either they are read again."""
    standing = at.standing
    done = dict.fromkeys(standing.changed & standing.finished, child.version)
    memory = troubles.visited(memory, child.work, at.now, done)
    if (has_succeeded or standing.changed) and (check := memory.certificates):
        # The check is kept, so that the metric of the expiry keeps its value.
        memory = memory.but(certificates=check.but(generation=0, renewable_expiry=None))
    if not has_succeeded:
        return memory
    if child.work == Work.RENEW:
        return memory.but(just_renewed=True)
    last = LastUpgrade(time=at.now, generation=child.generation, version=child.version, start_time=child.created)
    memory = memory.but(last_upgrade=last)
    return troubles.due_again(memory, Work.UPGRADE) if child.is_partial else memory


def _after_packages(at: Situation, child: Child, memory: Memory, *, has_succeeded: bool) -> Memory:
    standing = at.standing
    notes = notes_under(standing.reports, PENDING)
    installed = {node: note.digest for node, note in notes.items() if INSTALLED in standing.reports[node]}
    memory = troubles.visited(memory, Work.PACKAGES, at.now, installed)
    if failed := standing.failed_installs:
        message = f"They could not be installed on {some(failed)}. {failed[min(failed)]}"
        new = troubles.trouble(at, Work.PACKAGES, troubles.NOT_INSTALLED, message, _these_or_all(failed))
        is_current = at.intent and at.intent.goal(Work.PACKAGES) == child.packages
        memory = troubles.adding(memory, new) if is_current else memory
    if installed and Work.REBOOT not in child.works:  # The packages may have called for a reboot.
        reboots = at.intent and at.intent.goal(Work.REBOOT)
        memory = troubles.due_again(memory, Work.CHECK_REBOOTS if reboots else Work.CHECK_PACKAGES)
    done = {node for node, note in notes.items() if node in installed or not note.count} - failed.keys()
    return _crossing_off(at, memory, Work.PACKAGES, done, has_succeeded=has_succeeded)


def _after_reboots(at: Situation, memory: Memory, *, has_succeeded: bool) -> Memory:
    """A reboot that new packages have called for is no sign of a loop, however often they come."""
    reports = at.standing.reports
    in_vain = {node for node, report in reports.items() if report.get(IN_VAIN)}
    unexplained = [node for node, report in reports.items() if BOOT_ID in report and INSTALLED not in report]
    memory = troubles.visited(memory, Work.REBOOT, at.now, dict.fromkeys(unexplained, ""))
    memory = _crossing_off(at, memory, Work.REBOOT, at.standing.finished - in_vain, has_succeeded=has_succeeded)
    if in_vain:
        message = " ".join(reboots_in_vain(reports))
        nodes = _these_or_all(in_vain)
        memory = troubles.adding(memory, troubles.trouble(at, Work.REBOOT, troubles.STILL_REQUIRED, message, nodes))
    if last := memory.reboots:
        distinct = dict.fromkeys([*last.doubts, *doubts(reports)])
        memory = memory.revising(Work.REBOOT, doubts=[*distinct][:_MOST_DOUBTS])
    return memory


def _these_or_all(nodes: Collection[str]) -> Collection[str]:
    """For a trouble, in which no names stand for all nodes."""
    return nodes if len(nodes) <= MOST_LISTED else ()


def _crossing_off(at: Situation, memory: Memory, work: Work, done: set[str], *, has_succeeded: bool) -> Memory:
    """A node that the rollout was to do and did not, as when a person has skipped it, waits for the next check."""
    memory = _forgiving(memory, work, done)
    if (last := memory.check_for(work)) is None:
        return memory
    left = {name for node in at.nodes if last.may_require(name := name_of(node))} - done
    if at.intent:
        left &= {name_of(node) for node in at.nodes if at.intent.claims(node)}
    in_trouble = {node for each in memory.troubles if each.work == work for node in each.nodes}
    tried = has_succeeded and bool((left & at.standing.reports.keys()) - in_trouble)
    rest = last.listing(left)
    more = min(rest.more, last.more)
    return memory.revising(work, required=rest.required, more=more, tried=last.tried or tried)


def _forgiving(memory: Memory, work: Work, well: Collection[str]) -> Memory:
    """Forgets the troubles of the nodes that are known not to need the work any more."""
    left = [t.but(nodes=[node for node in t.nodes if t.work != work or node not in well]) for t in memory.troubles]
    return memory.but(
        troubles=[new for old, new in zip(memory.troubles, left, strict=True) if new.nodes or not old.nodes]
    )


def after_check(at: Situation, child: Child, memory: Memory) -> Memory:
    """A check that failed on some nodes still counts for those that answered."""
    if child.work == Work.CHECK_CERTIFICATES:
        return _after_certificate_check(at, child, memory)
    reports = at.standing.reports
    answered = {node for node, report in reports.items() if REQUIRED in report or DOUBT in report}
    if child.work == Work.CHECK_PACKAGES:
        memory = _after_package_check(at, child, memory)
        # It asks about reboots too. If every node has answered that, it saves a check of their own.
        if at.standing.pending or not answered or answered != reports.keys():
            return memory
        memory = troubles.got_through(memory, child, Work.CHECK_REBOOTS)
    required = {node for node, report in reports.items() if report.get(REQUIRED)}
    check = NodeCheck(time=at.now, generation=child.generation, doubts=doubts(reports)).listing(required)
    return _found(at, memory.but(reboots=check), Work.REBOOT, answered, required)


def _after_package_check(at: Situation, child: Child, memory: Memory) -> Memory:
    notes = notes_under(at.standing.reports, PENDING)
    pending = {node: note for node, note in notes.items() if note.count}
    in_vain = _installed_in_vain(at, memory, pending)
    kept_back = {name for note in notes.values() for name in note.kept_back if not belongs_to_kubernetes(name)}
    due = pending.keys() - in_vain
    check = PackageCheck(
        time=at.now, generation=child.generation, updates=_names(pending, due), kept_back=some(kept_back)
    )
    memory = _found(at, memory.but(packages=check.listing(due)), Work.PACKAGES, notes.keys(), pending.keys())
    # Each check judges this afresh, so that a node gets its turn again as soon as it has another update.
    message = (
        f"The updates that were installed on {some(in_vain)} are pending again: {_names(pending, in_vain)}. "
        "Find what undoes them, or hold those packages. A newer update is still installed."
    )
    new = troubles.trouble(at, Work.PACKAGES, troubles.STILL_PENDING, message, sorted(in_vain)[:MOST_LISTED])
    same = [each for each in memory.troubles if (each.message, each.nodes) == (message, new.nodes)]
    others = [each for each in memory.troubles if each.reason != troubles.STILL_PENDING]
    return memory.but(troubles=[*others, *(same or [new])] if in_vain else others)


def _installed_in_vain(at: Situation, memory: Memory, pending: Mapping[str, PackageNote]) -> set[str]:
    """The nodes that ask for the very updates which they have had.

    Only a sample of a rollout's nodes is remembered, so updates that have come back on many of those count everywhere.
    """
    joined = {name_of(node): joined_at(node) for node in at.nodes}
    digests = {node: note.digest for node, note in pending.items()}
    known = {
        node
        for visit in memory.visits
        for node in visit.nodes
        if visit.work == Work.PACKAGES and digests.get(node) == visit.version and joined.get(node, at.now) <= visit.time
    }
    common = {each for each, nodes in Counter(digests[node] for node in known).items() if nodes >= troubles.MOST_NODES}
    return known | {node for node, each in digests.items() if each in common}


def _found(at: Situation, memory: Memory, work: Work, answered: Collection[str], due: Collection[str]) -> Memory:
    """Work that a stopped rollout only took along is not held against the policy if none of it was due."""
    memory = _forgiving(memory, work, {*answered} - {*due})
    if due or not answered or at.standing.pending:
        return memory
    return memory.but(troubles=[each for each in memory.troubles if not (each.work == work and each.is_extra)])


def _names(notes: Mapping[str, PackageNote], nodes: Collection[str]) -> str:
    """A note lists only its first few changes, so the number of the rest is a lower bound."""
    names = sorted({change.partition("=")[0] for node in nodes for change in notes[node].changes})
    rest = max([len(names), *(notes[node].count for node in nodes)]) - len(names[:5])
    return ", ".join(names[:5]) + (f" and {rest} more" if rest else "")


def _after_certificate_check(at: Situation, child: Child, memory: Memory) -> Memory:
    reports = {node: report for node, report in at.standing.reports.items() if report}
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
