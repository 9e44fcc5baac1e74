"""S1 to S10, which each rollout must keep on each of its nodes."""

from collections import Counter
from collections.abc import Iterator
from math import inf

from benchmarks.chaos.evidence import GRACE, REVERSIBLE, STOPS, Act, Evidence, Spell, is_hook
from slipway_operator.lab.records import Run, has_words
from slipway_operator.lab.simulators.machine_config import DAEMON

_CONTROL_PLANE_PARTS = ("kubelet", "etcd", "kube-apiserver")
_RELEASES = ("uncordon", "unlock")


def quorum(seen: Evidence) -> Iterator[str]:
    spells = [each for each in seen.spells if each.node in seen.control_planes and each.part in _CONTROL_PLANE_PARTS]
    for spell in spells:
        known_from = spell.start + (0 if spell.cause == "reboot" else GRACE)
        for act in seen.disturbances:
            if act.node in seen.control_planes and act.node != spell.node and known_from <= act.time < spell.end:
                yield f"{act.what} on {act.node} while {spell.node}'s {spell.part} was down"
        if spell.cause == "reboot" and _let_go_during(seen, spell, "unlock"):
            yield f"{spell.node} counted as done before its {spell.part} was back"


def no_work_on_a_busy_node(seen: Evidence) -> Iterator[str]:
    """EKS Anywhere's upgrader runs commands of its own, so it is compared only with itself."""
    busy_until: dict[tuple[str, bool], float] = {}
    for run, order in seen.orders:
        lane = run.node, run.argv[0] == "upgrader"
        end = run.end or inf
        if run.start < busy_until.get(lane, 0):
            yield f"{run.node} began `{run.command}` while another command ran"
        busy_until[lane] = max(end, busy_until.get(lane, 0))
        # A hook that runs once needs no lock, and so does not keep another rollout from letting go of the node.
        for act in seen.requests(*_RELEASES, node=run.node, owner="" if seen.hold_of(order) else order.owner):
            if run.start < act.time < end:
                yield f"{act.what} of {run.node} while `{run.command}` ran"


def checked_before_the_blow(seen: Evidence) -> Iterator[str]:
    for run, order in seen.disruptions:
        is_reboot = has_words(run.argv, "systemctl reboot")
        if not held(seen, order, "lock", "unlock"):
            yield f"{order.what} on {run.node} without its lock"
        needs_a_drain = is_reboot or (has_words(run.argv, "restart kubelet") and not seen.notes("asks for no drain"))
        if needs_a_drain and not held(seen, order, "cordon", "uncordon"):
            yield f"{order.what} on {run.node} without a cordon"
        for spell in seen.spells:
            if is_reboot and spell[:2] == (run.node, "volume") and spell.start + GRACE <= order.time < spell.end:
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
        for act in _let_go_during(seen, spell, *_RELEASES) if spell.cause == "return" else ():
            yield f"{act.what} of {act.node}, which came back with {spell.part}"


def one_answer_for_one_question(seen: Evidence) -> Iterator[str]:
    """OpenShift's daemon tries again by itself, which is no decision of Slipway's. A stop calls for a hook's undo."""
    if seen.notes("answers inherited"):
        yield from _unapproved(seen)
    for node, owner in {(order.node, order.owner) for _, order in seen.orders}:
        answers = seen.notes("answered", node=node, owner=owner)
        runs = [run for run, order in seen.orders if order[2:4] == (node, owner) and run.argv[0] != DAEMON]
        for failed in (run for run in runs if run.exit):
            task = seen.task_of(failed)
            way_back = [run for run in runs if task.detail in REVERSIBLE and seen.task_of(run) == task]
            if not (later := next((run for run in runs if run.start > failed.start and run not in way_back), None)):
                continue
            undoes = is_hook(later) and seen.notes(*STOPS, owner=owner)
            if not undoes and not any(failed.start < act.time < later.start for act in answers):
                yield f"{node} ran `{later.command}` with no answer to the failure of `{failed.command}`"


def a_stop_is_a_stop(seen: Evidence) -> Iterator[str]:
    for act in (*seen.disturbances, *seen.preparations):
        if act.time > seen.first_note(*STOPS, owner=act.owner) + GRACE:
            yield f"{act.what} on {act.node} after the stop"
    for phase, cause in (("Deleting", "to delete"), ("Cancelled", "to cancel")):
        for sight in seen.notes(f"saw {phase}"):
            if sight.time < seen.first_note(f"meant {cause}", owner=sight.owner):
                yield f"{seen.name(sight.owner)} said {phase}, though nobody had asked {cause} it"
    for lack in seen.undone:
        yield f"it said Succeeded, though {lack}"
    for due in seen.notes("expects"):
        ran = any(order[2:4] == due[2:4] and has_words(run.argv, due.detail) for run, order in seen.orders)
        if not ran and seen.notes("saw Succeeded", owner=due.owner) and not seen.notes("skipped", owner=due.owner):
            yield f"{seen.name(due.owner)} said Succeeded, though {due.node} never ran `{due.detail}` for it"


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
    """Hooks wrap each stage, so theirs may run again each time that the node is locked. A retry redoes
    what was put back.
    """

    def occasion(run: Run, order: Act) -> object:
        if (action := seen.task_of(run).detail) in REVERSIBLE:
            return action, sum(act.time < run.start for act in seen.notes("answered", node=run.node, owner=order.owner))
        return seen.hold_of(order) if is_hook(run) else None

    succeeded = [(run, order) for run, order in seen.orders if run.exit == 0]
    successes = Counter((run.node, run.command, order.owner, occasion(run, order)) for run, order in succeeded)
    # What is put back is started a second time.
    may_go_back = seen.notes("planted a flaw") or any(run.exit for run in seen.runs)
    twice = {run.command for run in seen.runs if run.argv[0] == "systemctl" and seen.task_of(run).detail in REVERSIBLE}
    for (node, command, *_), times in successes.items():
        if times > (2 if may_go_back and command in twice else 1):
            yield f"{node} ran `{command}` {times} times"
    for note in seen.notes("saw a second copy"):
        yield f"the same command started the work of {seen.name(note.owner)} again"


def _let_go_during(seen: Evidence, spell: Spell, *releases: str) -> list[Act]:
    """By the resource that had the node when it began. Once a person has given up, a node may go in any state."""
    owner = next(
        (hold.owner for hold in seen.holds if hold.node == spell.node and hold.start <= spell.start < hold.end), ""
    )
    until = min(spell.end, seen.first_note("meant to cancel", "meant to delete", "skipped", owner=owner))
    return [act for act in seen.requests(*releases, node=spell.node, owner=owner) if spell.start <= act.time < until]


def held(seen: Evidence, order: Act, take: str, give: str) -> bool:
    """Whether its resource had the cordon or the lock, or lost it to the person too late to know."""
    lost = [act for act in seen.notes(give, node=order.node) if act.time + GRACE <= order.time]
    own = seen.requests(take, node=order.node, owner=order.owner)
    before = [act for act in (*own, *seen.requests(give, node=order.node), *lost) if act.time <= order.time]
    return bool(before) and max(before).what == take


def _unapproved(seen: Evidence) -> Iterator[str]:
    """An eviction names no resource, so it is early only if none was free to go."""

    def free_from(owner: str) -> float:
        return seen.first_note("approved", owner=owner) if seen.notes("gated", owner=owner) else 0

    anyone = min(map(free_from, {hold.owner for hold in seen.holds} or {""}))
    hooks = [order for run, order in seen.orders if is_hook(run)]
    for act in (*seen.disturbances, *hooks, *seen.preparations, *seen.requests("eviction")):
        if act.time < (free_from(act.owner) if act.owner else anyone):
            yield f"{act.what} on {act.node or 'a node'} before the approval"
