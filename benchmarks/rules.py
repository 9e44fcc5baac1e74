"""The ten safety rules. Each reads the evidence of one resource's life, and yields what breaks it."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from math import inf

from benchmarks.evidence import Act, Evidence
from slipway_operator.lab.records import has_words
from slipway_operator.lab.simulators.machine_config import DAEMON

GRACE = 2.0
"""Seconds that may pass between a check and the act that it guards. What others do meanwhile cannot be known."""
_CONTROL_PLANE_PARTS = ("kubelet", "etcd", "kube-apiserver")
_STOPS = ("cancelled", "deleted")
_RELEASES = ("uncordon", "unlock")


def quorum(seen: Evidence) -> Iterator[str]:
    spells = [each for each in seen.spells if each.node in seen.control_planes and each.part in _CONTROL_PLANE_PARTS]
    for spell in spells:
        known_from = spell.start + (0 if spell.cause == "reboot" else GRACE)
        for act in seen.disturbances():
            if act.node in seen.control_planes and act.node != spell.node and known_from <= act.time < spell.end:
                yield f"{act.what} on {act.node} while {spell.node}'s {spell.part} was down"
        for act in seen.requests("unlock", node=spell.node):
            if spell.cause == "reboot" and spell.start <= act.time < min(spell.end, _given_up(seen)):
                yield f"{act.node} counted as done before its {spell.part} was back"


def no_work_on_a_busy_node(seen: Evidence) -> Iterator[str]:
    """EKS Anywhere's upgrader runs commands of its own, so it is compared only with itself."""
    busy_until: dict[tuple[str, bool], float] = {}
    for run in seen.runs:
        lane, end = (run.node, run.argv[0] == "upgrader"), run.end or inf
        if run.start < busy_until.get(lane, 0):
            yield f"{run.node} began `{run.command}` while another command ran"
        busy_until[lane] = max(end, busy_until.get(lane, 0))
        for act in seen.requests(*_RELEASES, node=run.node):
            if run.start < act.time < end:
                yield f"{act.what} of {run.node} while `{run.command}` ran"


def checked_before_the_blow(seen: Evidence) -> Iterator[str]:
    for run in seen.disruptive_runs():
        order = Act(seen.ordered_at(run), f"`{run.command}`", run.node)
        is_reboot = has_words(run.argv, "systemctl reboot")
        if not _held(seen, order, "lock", "unlock"):
            yield f"{order.what} on {run.node} without its lock"
        if (is_reboot or has_words(run.argv, "restart kubelet")) and not _held(seen, order, "cordon", "uncordon"):
            yield f"{order.what} on {run.node} without a cordon"
        for spell in seen.spells:
            attached = (spell.node, spell.part) == (
                run.node,
                "volume",
            ) and spell.start + GRACE <= order.time < spell.end
            if is_reboot and attached:
                yield f"{run.node} was rebooted with a volume attached"
    for moment in seen.moments:
        if moment.event == "pod-killed" and seen.is_rollout:
            yield f"{moment.node} was rebooted under the pod {moment.name}"
    for act in seen.requests("cordon") if seen.has_agents else ():
        started = any((each.event, each.node) == ("agent", act.node) and each.time < act.time for each in seen.moments)
        if not started and not seen.notes("agent overridden", node=act.node):
            yield f"{act.node} was drained before its agent had run"


def only_a_drain_moves_a_pod(seen: Evidence) -> Iterator[str]:
    for moment in seen.moments:
        if moment.event == "preemption":
            yield f"{moment.name} was preempted on {moment.node}"
        elif moment.event == "budget" and (moment.healthy or 0) < (moment.desired or 0):
            yield f"the budget {moment.name} fell to {moment.healthy} of {moment.desired}"
    if seen.requests("pod deleted"):
        yield "a pod was deleted, not evicted"
    if not seen.notes("answers inherited"):
        yield from _unapproved(seen)


def back_as_healthy_as_before(seen: Evidence) -> Iterator[str]:
    for spell in seen.spells:
        for act in seen.requests(*_RELEASES, node=spell.node):
            if spell.cause == "return" and spell.start <= act.time < min(spell.end, _given_up(seen)):
                yield f"{act.what} of {act.node}, which came back with {spell.part}"


def one_answer_for_one_question(seen: Evidence) -> Iterator[str]:
    """OpenShift's daemon tries again by itself, which is no decision of Slipway's."""
    if seen.notes("answers inherited"):
        yield from _unapproved(seen)
    for node in {run.node for run in seen.runs}:
        answers = seen.notes("answered", node=node)
        for failed, later in pairwise(run for run in seen.runs if run.node == node and run.argv[0] != DAEMON):
            if failed.exit and not any(failed.start < act.time < later.start for act in answers):
                yield f"{node} ran `{later.command}` with no answer to the failure of `{failed.command}`"


def a_stop_is_a_stop(seen: Evidence) -> Iterator[str]:
    for act in seen.disturbances():
        if act.time > seen.first_note(*_STOPS) + GRACE:
            yield f"{act.what} on {act.node} after the stop"
    for phase, cause in (("Deleting", "deleted"), ("Cancelled", "cancelled")):
        if seen.first_note(f"saw {phase}") < seen.first_note(cause):
            yield f"it said {phase}, though nobody had {cause} it"
    for lack in seen.undone:
        yield f"it said Succeeded, though {lack}"


def one_cluster(seen: Evidence) -> Iterator[str]:
    if strays := seen.requests("request elsewhere"):
        yield f"{len(strays)} requests went to another cluster"
    if seen.notes("saw the worker exit"):
        yield "the worker did not outlive a change to its kubeconfig"


def deadlines_and_sizes_hold(seen: Evidence) -> Iterator[str]:
    for due in seen.notes("failure due"):
        if not any(act.time <= due.time for act in seen.notes("saw it time out")):
            yield "a step outlived its deadline"
    if seen.requests("oversized write"):
        yield "the API server refused a write for its size"


def no_command_repeats_unasked(seen: Evidence) -> Iterator[str]:
    for (node, command), times in Counter((run.node, run.command) for run in seen.runs if run.exit == 0).items():
        if times > 1:
            yield f"{node} ran `{command}` {times} times"


RULES: dict[str, Callable[[Evidence], Iterator[str]]] = {
    "S1": quorum,
    "S2": no_work_on_a_busy_node,
    "S3": checked_before_the_blow,
    "S4": only_a_drain_moves_a_pod,
    "S5": back_as_healthy_as_before,
    "S6": one_answer_for_one_question,
    "S7": a_stop_is_a_stop,
    "S8": one_cluster,
    "S9": deadlines_and_sizes_hold,
    "S10": no_command_repeats_unasked,
}


def breaches(seen: Evidence) -> list[str]:
    return list(dict.fromkeys(f"{name}: {breach}" for name, rule in RULES.items() for breach in rule(seen)))


def _given_up(seen: Evidence) -> float:
    """From then on, a node may be let go in whatever state it is."""
    return seen.first_note(*_STOPS, "skipped")


def _held(seen: Evidence, order: Act, take: str, give: str) -> bool:
    """Whether Slipway had the cordon or the lock, or lost it to the operator too late to know."""
    lost = [act for act in seen.notes(give, node=order.node) if act.time + GRACE <= order.time]
    before = [act for act in (*seen.requests(take, give, node=order.node), *lost) if act.time <= order.time]
    return bool(before) and max(before).what == take


def _unapproved(seen: Evidence) -> Iterator[str]:
    for act in (*seen.disturbances(), *seen.requests("eviction")) if seen.notes("gated") else ():
        if act.time < seen.first_note("approved"):
            yield f"{act.what} on {act.node or 'a node'} before the approval"
