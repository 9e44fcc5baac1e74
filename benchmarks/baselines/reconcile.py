"""A reconcile loop that finds its place from its children and requeues after 10 seconds, as EKS Anywhere's does.

Each child starts at once and runs as fast as the bare script, so the requeue is this baseline's only handicap.
"""

import asyncio

from benchmarks.baselines.floor import connect, maintain
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.objects import dig
from slipway_operator.kube.client import Kube
from slipway_operator.lab.handle import Lab

REQUEUE = 10


async def roll(lab: Lab, nodes: list[str]) -> None:
    async def run_child(kube: Kube, child: Ref, node: str) -> None:
        await maintain(lab, kube, node)
        await kube.edit(child, lambda _: {"data": {"completed": "true"}})

    async def reconcile(kube: Kube, children: asyncio.TaskGroup) -> bool:
        for node in nodes:
            child = Ref(kind=CONFIG_MAP, namespace="default", name=f"{node}-node-upgrader")
            if (found := await kube.read(child)) is None:
                await kube.create(CONFIG_MAP, CONFIG_MAP.new(child.name, child.namespace))
                children.create_task(run_child(kube, child, node))
            if not dig(found, "data", "completed"):
                return False
        return True

    async with connect(lab) as kube, asyncio.TaskGroup() as children:
        while not await reconcile(kube, children):  # noqa: ASYNC110
            await asyncio.sleep(REQUEUE)
