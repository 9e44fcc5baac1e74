"""Runs a rollout, and times it by the lab's own watch of the Nodes."""

import time
from collections.abc import Callable
from itertools import count, pairwise
from statistics import median

from benchmarks.harness import await_success, cycle, start_operation
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.records import Moment

_names = (f"run-{number}" for number in count())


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


def median_hand_off(moments: list[Moment]) -> float:
    """Milliseconds from one node's uncordon to the next one's cordon."""
    return 1000 * median(b.time - a.time for a, b in pairwise(moments) if a.event == "uncordon")


def median_first_action(lab: Lab, nodes: list[str]) -> float:
    """Milliseconds from a resource's creation to its first cordon, with one resource for each node."""
    runs = [observe(lab, {node: 0}, lambda chosen: slipway(lab, chosen)) for node in nodes]
    return 1000 * median(moments[0].time - began for began, moments in runs)
