"""The demo's stage, the crash in its middle, and the verdict, which comes from the lab's records and not Slipway's."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from slipway_operator.core.kinds import BUDGET, DEPLOYMENT
from slipway_operator.core.objects import dig
from slipway_operator.core.text import count
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

FLEET = Fleet(control_planes=3, workers=5, pace=0.5, agents="shared")
TARGET = "v1.34.3"
REPLICAS, NEEDED = 5, 4
_VICTIM = "worker-2"
_PATIENCE = 120


class Check(NamedTuple):
    holds: bool
    text: str


def set_stage(path: Path, *, keep: bool) -> Lab:
    lab = Lab.up(path, FLEET, detached=keep)
    try:
        deploy_shop(lab)
    except BaseException:
        lab.down()
        raise
    return lab


def deploy_shop(lab: Lab) -> None:
    labels = {"app": "shop"}
    pods = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "shop", "image": "shop:1"}]}}
    chosen = {"selector": {"matchLabels": labels}}
    lab.apply(DEPLOYMENT.new("shop", "default") | {"spec": chosen | {"replicas": REPLICAS, "template": pods}})
    lab.apply(BUDGET.new("shop", "default") | {"spec": chosen | {"minAvailable": NEEDED}})
    deadline = time.monotonic() + _PATIENCE
    while dig(lab.get(BUDGET.name, "shop"), "status", "currentHealthy") != REPLICAS:
        if time.monotonic() > deadline:
            raise LabError(f"The workload did not start; see {lab.home.log('machines')}")
        time.sleep(0.1)


async def crash_the_worker(lab: Lab, tell: Callable[[str], None]) -> None:
    """Kill it as a node's kubeadm begins, and start another."""
    while not lab.ledger("kubeadm upgrade node", node=_VICTIM):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    await asyncio.to_thread(lab.kill_worker)
    tell(f"kill -9 of Slipway's worker process, in the middle of the work on {_VICTIM}.")
    await asyncio.to_thread(lab.start_worker)
    tell("A new worker process is up. Temporal hands it the workflow where the old one left off.")


def commands_by_node(lab: Lab) -> list[list[str]]:
    """A table of how often each command ran on each node, with its headings."""
    runs = Counter((run.node, " ".join([Path(run.argv[0]).name, *run.argv[1:3]])) for run in lab.ledger())
    nodes = [*lab.fleet.control_plane_names, *lab.fleet.worker_names]
    commands = dict.fromkeys(command for _, command in runs)
    return [["COMMAND", *nodes], *([each, *(str(runs[node, each] or "-") for node in nodes)] for each in commands)]


def verdict(lab: Lab) -> list[Check]:
    runs = Counter((run.node, run.command) for run in lab.ledger())
    repeated = sum(times > 1 for times in runs.values())
    versions = [dig(node, "status", "nodeInfo", "kubeletVersion") for node in lab.list("Node")]
    healthy = [moment.healthy or 0 for moment in lab.timeline("budget")]
    fewest = min(healthy[healthy.index(REPLICAS) :]) if REPLICAS in healthy else 0
    evictions = count(len(lab.timeline("eviction")), "eviction")
    once = f"{repeated} ran more than once" if repeated else "each ran exactly once"
    return [
        Check(set(versions) == {TARGET}, f"{versions.count(TARGET)} of {len(versions)} nodes are at {TARGET}."),
        Check(bool(runs) and not repeated, f"{count(len(runs), 'command')} ran on the nodes, and {once}."),
        Check(fewest >= NEEDED, f"Through {evictions}, the shop kept {fewest} pods ready; its budget needs {NEEDED}."),
    ]
