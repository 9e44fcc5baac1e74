"""python -m benchmarks.hand_off: where the time of one place in the window goes, in the disruption benchmark."""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean, median

from benchmarks.chaos.audit import acts_in
from benchmarks.disruption import WIDTH, WORKERS, measure
from benchmarks.harness import cpu_profile, describe_machine, running_lab
from benchmarks.layouts import COMMAND, STOP, Layout
from benchmarks.timing import slipway
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

SEGMENTS = {
    "eviction": "cordon to the last eviction",
    "pod-gone": f"pods stop, beyond their {STOP:g} s",
    "task": "last pod gone to the task",
    "claim": "task to the agent's claim",
    "start": "claim to the command",
    "end": f"the command, beyond its {COMMAND:g} s",
    "report": "command's end to the agent's report",
    "uncordon": "report to the uncordon",
    "unlock": "uncordon to the unlock",
}
"""Each by the event that ends it, in their order from a node's cordon."""
_IN_THE_BOUND = {"pod-gone": STOP, "end": COMMAND}
Times = dict[str, float]


def times_by_node(lab: Lab, since: float) -> list[Times]:
    """When each event last happened to each node, by the timeline, the ledger and the audit log."""
    events = [(act.time, act.node, act.what) for act in acts_in(lab.audit()) if act.what != "eviction"]
    moments = lab.timeline("eviction", "pod-gone")
    events += [(each.time, each.node, each.event) for each in moments if each.name.startswith("default/")]
    for run in lab.ledger("upgrade node"):
        events += [(run.start, run.node, "start"), (run.end or run.start, run.node, "end")]
    nodes: defaultdict[str, Times] = defaultdict(dict)
    for at, node, event in sorted(events):
        if at >= since:
            nodes[node][event] = at
    return [times for times in nodes.values() if times.keys() >= {"cordon", *SEGMENTS}]


def losses(nodes: list[Times], segments: dict[str, str], in_the_bound: Times) -> Iterator[tuple[str, list[float]]]:
    """The seconds that each segment took and that the bound leaves no time for."""
    for before, event in pairwise(["cordon", *segments]):
        yield segments[event], [times[event] - times[before] - in_the_bound.get(event, 0) for times in nodes]
    last = list(segments)[-1]
    ends, cordons = (sorted(times[event] for times in nodes) for event in (last, "cordon"))
    yield (
        f"{last} to the next node's cordon",
        [then - first for first, then in zip(ends, cordons[WIDTH:], strict=False)],
    )


def show_losses(nodes: list[Times], segments: dict[str, str], in_the_bound: Times) -> None:
    print(f"{'milliseconds for each node':<40}{'median':>8}{'mean':>8}{'longest':>8}")
    rows = dict(losses(nodes, segments, in_the_bound))
    for name, each in rows.items():
        print(f"{name:<40}{1000 * median(each):>8.0f}{1000 * mean(each):>8.0f}{1000 * max(each):>8.0f}")
    middle, average = (1000 * sum(map(statistic, rows.values())) for statistic in (median, mean))
    print(f"{'in all':<40}{middle:>8.0f}{average:>8.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", nargs="?", type=int, default=1, metavar="SEED", help="of the layout")
    parser.add_argument("--workers", type=int, default=WORKERS, choices=range(12, 101), metavar="N", help="12 to 100")
    arguments = parser.parse_args()
    describe_machine()
    with running_lab(Fleet(workers=arguments.workers, pace=0, agents="shared"), audit=True) as lab:
        layout = Layout.seeded(arguments.seed, lab.fleet.worker_names)
        slipway(lab, layout.nodes[:1])  # To warm up.
        began = 0.0

        def roll(nodes: list[str]) -> None:
            nonlocal began
            began = time.time()
            with cpu_profile(lab, len(nodes)):
                slipway(lab, nodes, WIDTH)

        seconds = measure(lab, layout, roll).seconds
        nodes = times_by_node(lab, began)
    print(f"{seconds:.1f} s, {seconds / layout.bound(WIDTH):.2f}x the bound, with the audit log on")
    first = sorted(times["cordon"] - began for times in nodes)[:WIDTH]
    print(f"the first {WIDTH} cordons came after {first[0]:.2f} to {first[-1]:.2f} s")
    show_losses(nodes, SEGMENTS, _IN_THE_BOUND)


if __name__ == "__main__":
    main()
