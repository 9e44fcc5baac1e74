"""python -m benchmarks.disruption: how long a rollout takes and how much it disturbs, on nodes with workloads."""

import argparse
import asyncio
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.baselines import playbook, window
from benchmarks.harness import describe_machine, running_lab, verdict
from benchmarks.layouts import COMMAND, Layout
from benchmarks.timing import observe, slipway
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

WORKERS, WIDTH = 60, 6
_OURS = "slipway"


class Figures(NamedTuple):
    seconds: float
    moves_per_pod: float
    cordoned_seconds: float


def count_moves(lab: Lab, began: float) -> int:
    """Exits if any of them broke a budget."""
    since = [moment for moment in lab.timeline("eviction", "budget") if moment.time >= began]
    if broken := [each.name for each in since if each.event == "budget" and (each.healthy or 0) < (each.desired or 0)]:
        raise SystemExit(f"the budget {broken[0]} was broken")
    return sum(each.event == "eviction" for each in since)


def measure(lab: Lab, layout: Layout, roll: Callable[[list[str]], object]) -> Figures:
    layout.set_up(lab)
    began, moments = observe(lab, dict.fromkeys(layout.nodes, COMMAND), roll)
    cordoned = sum(moment.time - began if moment.event == "uncordon" else began - moment.time for moment in moments)
    return Figures(moments[-1].time - began, count_moves(lab, began) / layout.pods, cordoned)


def with_worker(lab: Lab, layout: Layout, checkout: Path | None = None) -> Figures:
    lab.start_worker(lab.env_of(checkout) if checkout else None)
    slipway(lab, layout.nodes[:1])  # To warm up.
    figures = measure(lab, layout, lambda nodes: slipway(lab, nodes, WIDTH))
    lab.stop_worker()
    return figures


def run_layout(lab: Lab, seed: int, against: Path | None, *, baselines: bool) -> list[bool]:
    layout = Layout.seeded(seed, lab.fleet.worker_names)
    bound, sets = layout.bound(WIDTH), ", ".join(f"{len(on)} from {on[0]}" for on in layout.stateful.values())
    print(f"layout {seed}: {layout.pods} pods; stateful sets of {sets}; the bound is {bound:.0f} s", flush=True)
    contenders: dict[str, Callable[[], Figures]] = {_OURS: partial(with_worker, lab, layout)}
    if against:
        contenders[against.name] = partial(with_worker, lab, layout, against)
    if baselines:
        contenders["window"] = partial(measure, lab, layout, lambda nodes: asyncio.run(window.roll(lab, nodes, WIDTH)))
        contenders["playbook"] = partial(measure, lab, layout, lambda nodes: playbook.roll(lab, nodes, WIDTH))
    results = {}
    for name, contend in contenders.items():
        results[name] = seconds, moves, cordoned = contend()
        print(
            f"  {name}: {seconds:.1f} s, {seconds / bound:.2f}x the bound; {moves:.2f} moves for each pod; "
            f"cordoned for {cordoned / layout.work:.2f}x the work",
            flush=True,
        )
    ours = results.pop(_OURS)
    return [
        verdict("time against the bound", ours.seconds / bound, 1.05, "x"),
        *(verdict(f"time against {name}", ours.seconds, theirs.seconds, " s") for name, theirs in results.items()),
        verdict("moves for each pod", ours.moves_per_pod, 1.2),
        verdict("cordoned node-seconds against the work", ours.cordoned_seconds / layout.work, 1.2, "x"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3], metavar="SEED", help="one for each layout")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="its worker is a baseline too")
    parser.add_argument("--no-baselines", action="store_true", help="leave out the window and the playbook")
    parser.add_argument("--workers", type=int, default=WORKERS, choices=range(12, 101), metavar="N", help="12 to 100")
    parser.add_argument("--default-temporal", action="store_true", help="without the lab's tuning of Temporal")
    arguments = parser.parse_args()
    describe_machine()
    met = []
    fleet = Fleet(workers=arguments.workers, pace=0, agents="shared")
    with running_lab(fleet, worker=False, tuned=not arguments.default_temporal) as lab:
        for seed in arguments.seeds:
            met += run_layout(lab, seed, arguments.against, baselines=not arguments.no_baselines)
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
