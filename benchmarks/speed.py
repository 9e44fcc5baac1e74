"""python -m benchmarks.speed: Slipway beside three baselines on one lab, timed by the lab's own watch of the Nodes."""

import asyncio
import sys
import time
from collections.abc import Callable
from itertools import count, pairwise
from random import Random
from statistics import median

from benchmarks.baselines import floor, playbook, reconcile
from benchmarks.harness import (
    await_success,
    cpu_profile,
    cycle,
    describe_machine,
    running_lab,
    start_operation,
    verdict,
)
from lab.handle import Lab
from lab.records import Moment
from lab.settings import Fleet
from worker.registry import all_apis, served_by

_names = (f"run-{number}" for number in count())
_HAND_OFFS, _STARTS, _IDLE_SECONDS = 7, 7, 20


def slipway(lab: Lab, nodes: list[str], width: int = 1) -> None:
    name = next(_names)
    start_operation(lab, name, cycle(lab, nodes), **({"max_unavailable": width} if width > 1 else {}))
    await_success(lab, name)


def observe(lab: Lab, seconds: dict[str, float], roll: Callable[[list[str]], object]) -> tuple[float, list[Moment]]:
    """When a rollout was asked for, and its cordons and uncordons. Each node's command takes the given time."""
    while lab.list("Pod", "slipway-system"):
        time.sleep(0.2)
    for node, duration in seconds.items():
        lab.fault("slow", node, "upgrade node", seconds=duration)
    began = time.time()
    roll(list(seconds))
    while len(moments := [m for m in lab.timeline("cordon", "uncordon") if m.time >= began]) < 2 * len(seconds):
        time.sleep(0.1)
    if sorted(run.node for run in lab.ledger("upgrade node") if run.start >= began) != sorted(seconds):
        raise SystemExit("the ledger does not show one command on each node")
    lab.clear_faults()
    return began, moments


def hand_off(lab: Lab, nodes: list[str]) -> list[bool]:
    # Evenly spread over one requeue period, so that they line up with it neither well nor badly.
    times = [(index + 0.5) * reconcile.REQUEUE / _HAND_OFFS for index in range(_HAND_OFFS)]
    Random(1).shuffle(times)
    seconds = dict(zip(nodes, [*times, 0.1], strict=False))
    ways: dict[str, Callable[[list[str]], object]] = {
        "slipway": lambda chosen: slipway(lab, chosen),
        "reconcile loop": lambda chosen: asyncio.run(reconcile.roll(lab, chosen)),
        "ansible": lambda chosen: playbook.roll(lab, chosen),
        "floor": lambda chosen: asyncio.run(floor.roll(lab, chosen, 1)),
    }
    medians = {}
    for name, roll in ways.items():
        _, moments = observe(lab, seconds, roll)
        medians[name] = 1000 * median(b.time - a.time for a, b in pairwise(moments) if a.event == "uncordon")
        print(f"hand-off, {name}: {medians[name]:.0f} ms", flush=True)
    return [
        verdict("hand-off against the reconcile loop", medians["slipway"], medians["reconcile loop"] / 20, " ms"),
        verdict("hand-off against Ansible", medians["slipway"], medians["ansible"], " ms"),
    ]


def first_action(lab: Lab, nodes: list[str]) -> list[bool]:
    runs = [observe(lab, {node: 0}, lambda chosen: slipway(lab, chosen)) for node in nodes[:_STARTS]]
    delay = 1000 * median(moments[0].time - began for began, moments in runs)
    return [verdict("resource created to first cordon", delay, 1000 * reconcile.REQUEUE / 20, " ms")]


def whole_rollout(lab: Lab, nodes: list[str], width: int, limit: float) -> list[bool]:
    def duration(roll: Callable[[list[str]], object]) -> float:
        began, moments = observe(lab, dict.fromkeys(nodes, 5), roll)
        return moments[-1].time - began

    with cpu_profile(lab, len(nodes)):
        ours = duration(lambda chosen: slipway(lab, chosen, width))
    bare = duration(lambda chosen: asyncio.run(floor.roll(lab, chosen, width)))
    print(f"{len(nodes)} nodes, {width} at a time: slipway {ours:.1f} s, floor {bare:.1f} s")
    return [verdict(f"{len(nodes)} nodes against the floor", ours / bare, limit, "x")]


def idle(lab: Lab, nodes: list[str]) -> list[bool]:
    """Earlier runs have left finished operations. This adds one that waits for a person and one for a command."""
    lab.fault("hang", nodes[1], "upgrade node")
    start_operation(lab, "gated", cycle(lab, nodes[:1]), gates="start")
    start_operation(lab, "busy", cycle(lab, nodes[1:2]))
    time.sleep(15)
    before = len(lab.audit())
    time.sleep(_IDLE_SECONDS)
    served = {each.kind.plural for each in served_by(all_apis())}
    requests = [(entry["verb"], entry.get("objectRef", {}).get("resource")) for entry in lab.audit()[before:]]
    others = [(verb, what) for verb, what in requests if verb != "watch" and not (verb == "list" and what in served)]
    print(f"idle for {_IDLE_SECONDS} s: {len(requests)} requests, of which other than watch or resync: {others}")
    return [verdict("requests while idle, beyond watches and the resync", len(others), 0)]


def main() -> None:
    describe_machine()
    fleet = Fleet(workers=100, pace=0, agents="shared")
    nodes = fleet.worker_names
    with running_lab(fleet, audit=True) as lab:
        slipway(lab, nodes[:2])
        parts: dict[str, Callable[[], list[bool]]] = {
            "hand-off": lambda: hand_off(lab, nodes),
            "first-action": lambda: first_action(lab, nodes),
            "sequential": lambda: whole_rollout(lab, nodes[:20], 1, 1.10),
            "wide": lambda: whole_rollout(lab, nodes, 10, 1.15),
            "idle": lambda: idle(lab, nodes),
        }
        met = [each for name in sys.argv[1:] or parts for each in parts[name]()]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
