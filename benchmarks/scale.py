"""python -m benchmarks.scale [NODES ...]: one rollout at each size, against the smallest."""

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

from benchmarks import patch_night
from benchmarks.baselines.floor import connect
from benchmarks.harness import (
    await_success,
    await_true,
    cpu_profile,
    cycle,
    describe_machine,
    peak_memory,
    running_lab,
    start_operation,
    verdict,
)
from slipway_operator.activities.context import Cluster, Context
from slipway_operator.activities.kubeadm.driver import KubeadmDriver
from slipway_operator.activities.kubeadm.models import OPERATION, TASK
from slipway_operator.activities.rollout.node.records import Record
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.activities.rollout.stage import PAGE
from slipway_operator.core.agent_pods import AgentSettings
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.progress import NodeProgress, progress_of
from slipway_operator.core.status import Phase, summary_of
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.machines.world import in_parallel
from slipway_operator.lab.settings import NAMESPACE, Fleet

WIDTH, TARGET = 20, "v1.34.3"
_LARGEST_SAMPLE = PAGE - 1
"""With the control plane, one page. A later page reads no records, so each copy would take a workflow to adopt."""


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


async def record_as_done(lab: Lab, nodes: set[str], like: dict[str, NodeProgress]) -> None:
    """Gives the nodes a copy of a real node's record in every stage, which the stage will adopt."""
    owner = lab.get(OPERATION.name, patch_night.NAME)
    async with connect(lab) as kube:
        driver = KubeadmDriver(Context(Cluster(kube), AgentSettings(namespace=NAMESPACE), lab.home.release_url))
        plan = await read_plan(driver.context, Ref.to(OPERATION, owner))
        assert plan
        copies = [
            (Record(driver, plan, stage, node), f"{index}.{number}", like[stage.name].but(node=node))
            for index, stage in enumerate(plan.stages)
            for number, wave in enumerate(stage.waves)
            for node in nodes.intersection(wave.nodes)
        ]
        await in_parallel(lambda copy: copy[0].create(owner, *copy[1:]), copies)


def measure_maintenance(size: int, sample: int, like: dict[str, NodeProgress]) -> list[bool]:
    """Only `sample` worker nodes are worked on. `like` takes one's record in each stage, for a larger fleet to copy."""
    with running_lab(Fleet(workers=size, version=patch_night.FIRST, pace=0, agents="shared")) as lab:
        workers = lab.fleet.worker_names
        patch_night.publish(lab)
        patch_night.start_upgrade(lab, WIDTH, paused="true", **patch_night.IN_THE_DRAIN)
        await_true("the plan", lambda: summary_of(lab.get(OPERATION.name, patch_night.NAME)).phase == Phase.PAUSED, 600)
        print(f"{size} nodes, {sample} of them worked on: {peak_memory(lab):.0f} MB after planning", flush=True)
        asyncio.run(record_as_done(lab, set(workers[sample:]), like))
        lab.slipway("resume", patch_night.NAME)
        await_success(lab, patch_night.NAME, every=2)
        if sorted(run.node for run in lab.ledger("upgrade node")) != sorted(len(patch_night.MINORS) * workers[:sample]):
            raise SystemExit("the ledger does not show `kubeadm upgrade node` at each minor on just those nodes")
        if not like:
            records = filter(None, map(progress_of, lab.list(TASK.name)))
            like.update({each.stage: each for each in records if each.node == workers[-1]})
        lengths, largest = asyncio.run(histories(lab))
        return judge_limits(peak_memory(lab), max(lengths), largest / 1024)


def judge_limits(memory_mb: float, longest_history: int, largest_payload_kb: float) -> list[bool]:
    return [
        verdict("worker memory", memory_mb, 300, " MB"),
        verdict("longest history", longest_history, 10_000, " events"),
        verdict("largest payload", largest_payload_kb, 256, " KB"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    work = parser.add_mutually_exclusive_group()
    work.add_argument("--upgrade", action="store_true", help="a whole kubeadm upgrade, not one command on each node")
    work.add_argument("--maintenance", action="store_true", help="a whole one, on as many nodes as the smallest has")
    parser.add_argument("sizes", nargs="*", type=int, default=[50, 500, 5000], metavar="NODES")
    arguments = parser.parse_args()
    if arguments.maintenance and min(arguments.sizes) > _LARGEST_SAMPLE:
        parser.error(f"--maintenance needs a fleet of at most {_LARGEST_SAMPLE} nodes as its sample")
    describe_machine()
    results, met = {}, []
    if arguments.maintenance:
        records: dict[str, NodeProgress] = {}
        for size in sorted(arguments.sizes):
            met += measure_maintenance(size, min(arguments.sizes), records)
        sys.exit(not all(met))
    for size in arguments.sizes:
        results[size] = figures = measure(size, upgrade=arguments.upgrade)
        print(f"{size} nodes, {WIDTH} at a time:", ", ".join(f"{k} {v:.4g}" for k, v in figures._asdict().items()))
        first = next(iter(results.values()))
        met += [verdict(Figures._fields[index], figures[index], 1.5 * first[index]) for index in range(3)]
        met += [
            *([] if arguments.upgrade else [verdict("requests for each node", figures.requests_per_node, 35)]),
            *judge_limits(figures.memory_mb, figures.longest_history, figures.largest_payload_kb),
        ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
