"""python -m benchmarks.maintenance: the disruption benchmark with three minors, a runtime and a kernel."""

import argparse
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from benchmarks import patch_night
from benchmarks.disruption import WIDTH, WORKERS, count_moves
from benchmarks.hand_off import Times, show_losses
from benchmarks.harness import await_true, cpu_profile, describe_machine, running_lab, verdict
from benchmarks.layouts import STOP, Layout
from benchmarks.patch_night import APPLY, FOLLOW, INSTALL, KUBELET, MINORS, REBOOT, REPORTED, STATIC_PODS, VISIT
from slipway_operator.activities.kubeadm.models import TASK
from slipway_operator.core.objects import is_true, name_of
from slipway_operator.core.progress import progress_of
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

_INSTALLS = VISIT - REBOOT
_SEGMENTS = {
    "eviction": "cordon to the last eviction",
    "pod-gone": f"pods stop, beyond their {STOP:g} s",
    "install": "last pod gone to the install",
    "installed": f"the install, beyond its {_INSTALLS:g} s",
    "systemctl restart containerd": "install to the runtime's restart",
    "systemctl restart kubelet": "runtime's restart to the kubelet's",
    "systemctl reboot": "kubelet's restart to the reboot",
    "uncordon": f"reboot to the uncordon, beyond {REBOOT:g} s",
}
_IN_THE_BOUND = {"pod-gone": STOP, "installed": _INSTALLS, "uncordon": REBOOT}


class Figures(NamedTuple):
    seconds: float
    drained_seconds: float
    """From the first worker node's cordon to the last one's uncordon."""
    most_drains: int
    moves_per_pod: float


def bounds(fleet: Fleet, layout: Layout) -> dict[str, float]:
    """The parts that must follow one another, by the names of Slipway's stages. All other work could overlap them."""
    parts = {}
    for version in MINORS:
        restart = VISIT + STATIC_PODS if version == MINORS[0] else KUBELET
        parts[f"{version}-01-upgrade-apply"] = APPLY
        parts[f"{version}-02-upgrade-cp"] = (fleet.control_planes - 1) * FOLLOW
        parts[f"{version}-02-upgrade-cp-kubelet"] = fleet.control_planes * restart
    return parts | {f"{MINORS[-1]}-04-upgrade-worker": layout.bound(WIDTH, VISIT)}


def check_nodes(lab: Lab) -> None:
    """Exits unless every node has what was asked for, and has spent the time on it."""
    kubeadms, reboots = (Counter(run.node for run in lab.ledger(step)) for step in ("kubeadm upgrade", "reboot"))
    installs = [run for run in lab.ledger() if re.match(INSTALL, f"{run.node} {run.command}")]
    for node in lab.list("Node"):
        name, reported = name_of(node), node["status"]["nodeInfo"]
        installing = sum((run.end or run.start) - run.start for run in installs if run.node == name)
        faults = {
            f"reports {reported}": not REPORTED.items() <= reported.items(),
            "is out of service": node["spec"].get("unschedulable") or not is_true(node, "Ready"),
            f"ran kubeadm {kubeadms[name]} times": kubeadms[name] != len(MINORS),
            f"rebooted {reboots[name]} times": reboots[name] != 1,
            f"installed its packages in {installing:.1f} s": installing < _INSTALLS - 0.01,
        }
        if found := [fault for fault, holds in faults.items() if holds]:
            raise SystemExit(f"{name} {found[0]}")
    if sum(each.version == MINORS[-1] for each in lab.timeline("api-server")) != lab.fleet.control_planes:
        raise SystemExit(f"not every API server reached {MINORS[-1]}")
    if killed := lab.timeline("pod-killed"):
        raise SystemExit(f"{killed[0].node} rebooted under {killed[0].name}")
    if max(accumulate(1 if each.event == "cordon" else -1 for each in lab.timeline("cordon", "uncordon"))) > WIDTH:
        raise SystemExit(f"more than {WIDTH} nodes were cordoned at once")


def show_stages(lab: Lab, began: float, bound: dict[str, float]) -> None:
    """Each stage is timed from the end of the one before it, so nothing is left out."""
    ends: dict[str, float] = {}
    for progress in map(progress_of, lab.list(TASK.name)):
        if progress and progress.finished_at:
            ends[progress.stage] = max(ends.get(progress.stage, 0), progress.finished_at.timestamp())
    print(f"{'seconds for each stage':<40}{'took':>8}{'bound':>8}{'lost':>8}")
    for stage, end in sorted(ends.items(), key=lambda each: each[1]):
        took, least = end - began, bound.get(stage, 0)
        print(f"{stage:<40}{took:>8.1f}{least:>8.1f}{took - least:>8.1f}")
        began = end


def visits(lab: Lab) -> list[Times]:
    """When each event last happened to each worker node. Of the pods, only the layout's count."""
    moments = [each for each in lab.timeline() if not each.name or each.name.startswith("default/")]
    events = [(each.time, each.node, each.event) for each in moments]
    for run in lab.ledger():
        events.append((run.start, run.node, run.command))
        if re.match(INSTALL, f"{run.node} {run.command}"):
            events += [(run.start, run.node, "install"), (run.end or run.start, run.node, "installed")]
    nodes: defaultdict[str, Times] = defaultdict(dict)
    for at, node, event in sorted(events):
        nodes[node][event] = at
    return [nodes[name] for name in lab.fleet.worker_names]


def measure(
    name: str, fleet: Fleet, layout: Layout, maintain: Callable[[Lab, int], None], checkout: Path | None = None
) -> Figures:
    bound = bounds(fleet, layout)
    with running_lab(fleet, worker=False) as lab:
        patch_night.publish(lab)
        patch_night.slow_down(lab)
        layout.set_up(lab)
        if maintain is not patch_night.in_five_plays:
            lab.start_worker(lab.env_of(checkout) if checkout else None)
        print(f"\n{name}", flush=True)
        began = time.time()
        with cpu_profile(lab, fleet.size):
            maintain(lab, WIDTH)
        await_true("the last uncordon", lambda: len(lab.timeline("cordon")) == len(lab.timeline("uncordon")))
        check_nodes(lab)
        if maintain is patch_night.in_one_visit:
            show_stages(lab, began, bound)
            show_losses(visits(lab), _SEGMENTS, _IN_THE_BOUND)
        cordons = [each for each in lab.timeline("cordon") if each.node in layout.nodes]
        ended = lab.timeline("uncordon")[-1].time
        most_drains = max(Counter(each.node for each in cordons).values())
        figures = Figures(ended - began, ended - cordons[0].time, most_drains, count_moves(lab, began) / layout.pods)
    print(
        f"{name}: {figures.seconds:.1f} s, {figures.seconds / sum(bound.values()):.2f}x the bound; "
        f"{len(cordons)} drains of {fleet.workers} worker nodes; {figures.moves_per_pod:.2f} moves for each pod",
        flush=True,
    )
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", nargs="?", type=int, default=1, metavar="SEED", help="of the layout")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="of 0.2.0, whose worker is a baseline too")
    parser.add_argument("--no-baselines", action="store_true", help="leave out the playbooks")
    parser.add_argument("--workers", type=int, default=WORKERS, choices=range(12, 98), metavar="N", help="12 to 97")
    parser.add_argument("--control-planes", type=int, default=3, choices=(1, 3))
    arguments = parser.parse_args()
    describe_machine()
    sizes = {"control_planes": arguments.control_planes, "workers": arguments.workers}
    fleet = Fleet(**sizes, version=patch_night.FIRST, pace=patch_night.PACE, agents="shared")
    layout = Layout.seeded(arguments.seed, fleet.worker_names)
    bound, drained_bound = sum(bounds(fleet, layout).values()), layout.bound(WIDTH, VISIT)
    print(f"{layout.pods} pods; the bound is {bound:.1f} s, of which the worker nodes' drains take {drained_bound:.1f}")
    ours = measure("slipway", fleet, layout, patch_night.in_one_visit)
    print(f"the worker nodes' drains alone: {ours.drained_seconds:.1f} s, {ours.drained_seconds / drained_bound:.2f}x")
    targets = [
        ("most drains of a worker node", ours.most_drains, 1, ""),
        ("moves for each pod", ours.moves_per_pod, 1.2, ""),
        ("time against the bound", ours.seconds / bound, 1.1, "x"),
    ]
    if checkout := arguments.against:
        theirs = measure(checkout.name, fleet, layout, patch_night.in_two_rollouts, checkout)
        targets.append((f"time against {checkout.name}", ours.seconds, theirs.seconds, " s"))
    if not arguments.no_baselines:
        theirs = measure("playbooks", fleet, layout, patch_night.in_five_plays)
        print(f"slipway is {theirs.seconds / ours.seconds:.2f} times as fast")
        targets.append(("time against a fifth of the playbooks'", ours.seconds, theirs.seconds / 5, " s"))
    print()
    met = [verdict(*target) for target in targets]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
