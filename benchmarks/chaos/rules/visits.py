"""V1 to V5, which hold for packages, the container runtime and all else that shares a node's drain."""

from collections import Counter
from collections.abc import Iterator
from math import inf

from benchmarks.chaos.evidence import HOOK, INSTALL, Evidence
from benchmarks.chaos.rules.rollouts import held
from slipway_operator.core.packages import FetchPackages
from slipway_operator.lab.records import has_words

DRAINED = f"{HOOK}drained"
"""What the whileDrained command echoes."""
PACKAGE = "package/"
"""How the fact of a package's version begins."""
OF_KUBERNETES = ("kubeadm", "kubelet")


def only_while_drained(seen: Evidence) -> Iterator[str]:
    """A pod that leaves the node later, under the same cordon, was still there. One may have come by an uncordon."""
    for run, order in seen.orders:
        if not (has_words(run.argv, INSTALL) or has_words(run.argv, DRAINED)):
            continue
        if not held(seen, order, "cordon", "uncordon") and not seen.is_putting_back(run):
            yield f"{order.what} on {run.node} without a cordon"
        end = min((act.time for act in seen.requests("uncordon", node=run.node) if act.time > run.start), default=inf)
        for moment in () if seen.notes("uncordon", node=run.node) else seen.moments:
            is_workload = (moment.event, moment.node) == ("pod-gone", run.node) and moment.name.startswith("default/")
            if is_workload and run.start + 1 < moment.time < end:
                yield f"{order.what} on {run.node} under the pod {moment.name}"


def downloads_come_first(seen: Evidence) -> Iterator[str]:
    for run in seen.downloads:
        asked = [act for act in seen.requests("task", "look", node=run.node) if act.detail == FetchPackages.name]
        owner = max((act for act in asked if act.time <= run.start), default=None)
        if any(act.time < (run.end or inf) for act in seen.requests("cordon", owner=owner.owner if owner else "")):
            yield f"{run.node} downloaded packages after the first cordon"


def one_visit(seen: Evidence) -> Iterator[str]:
    """A policy's rollouts count together, and it may come again each time that it is given more to do."""
    drains = [act for act in seen.requests("cordon") if not seen.is_cordoned(act.node, act.time - 1e-5)]
    reboots = [order for run, order in seen.orders if has_words(run.argv, "systemctl reboot") and not run.exit]
    for what, acts in (("drained", drains), ("rebooted", reboots)) if seen.notes("asks for one visit") else ():
        for (node, parent), times in Counter((act.node, seen.parents.get(act.owner)) for act in acts).items():
            if times > 1 + len(seen.notes("gave it work", owner=parent) if parent else ()):
                yield f"{node} was {what} {times} times"


def the_same_versions(seen: Evidence) -> Iterator[str]:
    """Work that was stopped or skipped leaves some nodes where they were, and with kernels that the others skip."""
    before, after = seen.facts("began"), seen.facts("ended")
    for fact in {fact for facts in after.values() for fact in facts if fact.startswith(PACKAGE)}:
        changed = [node for node in after if after[node].get(fact) != before[node].get(fact)]
        is_for_all = seen.has_succeeded and (changed or all(fact in facts for facts in after.values()))
        counted = after if is_for_all else changed
        if len(versions := {after[node].get(fact, "none") for node in counted}) > 1:
            yield f"the nodes ended with {fact} at {', '.join(sorted(versions))}"


def kubernetes_stays(seen: Evidence) -> Iterator[str]:
    before = seen.facts("began")
    for node, facts in seen.facts("ended").items():
        for name in OF_KUBERNETES:
            if facts.get(PACKAGE + name) != before[node].get(PACKAGE + name):
                yield f"the package {name} moved on {node}"
