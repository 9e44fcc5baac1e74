"""python -m benchmarks.scale [--upgrade] [NODES ...]: one rollout at each size, against the smallest."""

import argparse
import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.client import Client

from benchmarks.harness import (
    await_success,
    cpu_profile,
    cycle,
    describe_machine,
    peak_memory,
    running_lab,
    start_operation,
    verdict,
)
from slipway_operator.core.model import Json
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

WIDTH, TARGET = 20, "v1.34.3"


class Figures(NamedTuple):
    seconds_per_node: float
    requests_per_node: float
    events_per_node: float
    memory_mb: float
    longest_history: int
    largest_payload_kb: float


def payload_sizes(message: Message) -> Iterator[int]:
    if isinstance(message, Payload):
        yield message.ByteSize()
        return
    for field, value in message.ListFields():
        if field.message_type:
            parts = [value] if isinstance(value, Message) else value.values() if hasattr(value, "values") else value
            for part in parts:
                yield from payload_sizes(part) if isinstance(part, Message) else ()


async def histories(lab: Lab) -> tuple[list[int], int]:
    """Every history's length, and the largest payload in those of the rollout and of the first nodes."""
    client, lengths, largest = await Client.connect(lab.temporal_address), [], 0
    async for each in client.list_workflows():
        lengths.append(each.history_length or 0)
        if each.workflow_type != "MaintainNode" or len(lengths) < 50:
            async for event in client.get_workflow_handle(each.id, run_id=each.run_id).fetch_history_events():
                largest = max(largest, *payload_sizes(event), 0)
    return lengths, largest


def _kind_of(entry: Json) -> str:
    target = entry.get("objectRef", {})
    return f"{entry['verb']} {target.get('resource', 'other')}/{target.get('subresource', '')}".rstrip("/")


def measure(size: int, *, upgrade: bool) -> Figures:
    with running_lab(Fleet(workers=size, pace=0, agents="shared"), audit=True) as lab:
        workers = lab.fleet.worker_names
        spec = {"upgrade": {"kubernetesVersion": TARGET}} if upgrade else cycle(lab, workers)
        began = time.time()
        with cpu_profile(lab, size):
            start_operation(lab, "up", spec, max_unavailable=WIDTH)
            await_success(lab, "up", every=2)
        if sorted(run.node for run in lab.ledger("upgrade node")) != sorted(workers):
            raise SystemExit("the ledger does not show one `kubeadm upgrade node` on each worker")
        seconds = lab.timeline("uncordon")[-1].time - began
        requests: Counter[str] = Counter()
        for file in lab.home.audit.parent.glob(f"{lab.home.audit.stem}*{lab.home.audit.suffix}"):  # It is rotated.
            with file.open() as audit:
                requests.update(_kind_of(entry) for entry in map(json.loads, audit) if entry["verb"] != "watch")
        print("requests per node:", ", ".join(f"{what} {n / size:.1f}" for what, n in requests.most_common(24)))
        asked = time.monotonic()
        status = lab.slipway("status", "up").stdout.splitlines()
        print(f"status took {time.monotonic() - asked:.1f} s for {len(status)} lines, ending: {status[-1]}", flush=True)
        lengths, largest = asyncio.run(histories(lab))
        return Figures(
            seconds / size, requests.total() / size, sum(lengths) / size, peak_memory(lab), max(lengths), largest / 1024
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="a whole kubeadm upgrade, not one command on each node")
    parser.add_argument("sizes", nargs="*", type=int, default=[50, 500, 5000], metavar="NODES")
    arguments = parser.parse_args()
    describe_machine()
    results, met = {}, []
    for size in arguments.sizes:
        results[size] = figures = measure(size, upgrade=arguments.upgrade)
        print(f"{size} nodes, {WIDTH} at a time:", ", ".join(f"{k} {v:.4g}" for k, v in figures._asdict().items()))
        first = next(iter(results.values()))
        met += [verdict(Figures._fields[index], figures[index], 1.5 * first[index]) for index in range(3)]
        met += [
            *([] if arguments.upgrade else [verdict("requests for each node", figures.requests_per_node, 35)]),
            verdict("worker memory", figures.memory_mb, 300, " MB"),
            verdict("longest history", figures.longest_history, 10_000, " events"),
            verdict("largest payload", figures.largest_payload_kb, 256, " KB"),
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
