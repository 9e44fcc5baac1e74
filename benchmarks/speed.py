"""python -m benchmarks.speed: Slipway beside three baselines on one lab, timed by the lab's own watch of the Nodes."""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random

from benchmarks.baselines import floor, playbook, reconcile
from benchmarks.comparison import FULL, SHORT, compare
from benchmarks.harness import (
    cpu_profile,
    cycle,
    describe_machine,
    running_lab,
    start_operation,
    verdict,
)
from benchmarks.timing import median_first_action, median_hand_off, observe, slipway
from slipway_operator.core.objects import dig
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet
from slipway_operator.worker.registry import all_apis, served_by
from slipway_operator.worker.signing.key import KEY_SECRET

_HAND_OFFS, _STARTS, _IDLE_SECONDS = 7, 7, 20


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
        medians[name] = median_hand_off(moments)
        print(f"hand-off, {name}: {medians[name]:.0f} ms", flush=True)
    return [
        verdict("hand-off against the reconcile loop", medians["slipway"], medians["reconcile loop"] / 20, " ms"),
        verdict("hand-off against Ansible", medians["slipway"], medians["ansible"] / 4, " ms"),
    ]


def first_action(lab: Lab, nodes: list[str]) -> list[bool]:
    delay = median_first_action(lab, nodes[:_STARTS])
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
    of_resync = {("get", "secrets", KEY_SECRET), *(("list", each, None) for each in served)}
    requests = [
        (entry["verb"], dig(entry, "objectRef", "resource"), dig(entry, "objectRef", "name"))
        for entry in lab.audit()[before:]
    ]
    others = [each for each in requests if each[0] != "watch" and each not in of_resync]
    print(f"idle for {_IDLE_SECONDS} s: {len(requests)} requests, of which other than watch or resync: {others}")
    return [verdict("requests while idle, beyond watches and the resync", len(others), 0)]


_PARTS: dict[str, Callable[[Lab, list[str]], list[bool]]] = {
    "hand-off": hand_off,
    "first-action": first_action,
    "sequential": lambda lab, nodes: whole_rollout(lab, nodes[:20], 1, 1.10),
    "wide": lambda lab, nodes: whole_rollout(lab, nodes, 10, 1.10),
    "idle": idle,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(_PARTS))
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="take turns with its worker instead")
    parser.add_argument("--short", action="store_true", help="with --against: smaller rollouts, about six minutes")
    parser.add_argument("--default-temporal", action="store_true", help="without the lab's tuning of Temporal")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"there is no part {min(unknown)}. Choose from: {', '.join(_PARTS)}")
    if arguments.parts if arguments.against else arguments.short:
        parser.error("give either parts, or --against with or without --short")
    describe_machine()
    if arguments.against:
        sys.exit(not compare(arguments.against, SHORT if arguments.short else FULL))
    fleet = Fleet(workers=100, pace=0, agents="shared")
    with running_lab(fleet, audit=True, tuned=not arguments.default_temporal) as lab:
        slipway(lab, fleet.worker_names[:2])
        met = [each for name in arguments.parts or _PARTS for each in _PARTS[name](lab, fleet.worker_names)]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
