"""A bare script: the same calls, with no durability, no locks and no status. It reaches nodes directly, as by ssh."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from slipway_operator.core.kinds import NODE, POD
from slipway_operator.core.model import Json
from slipway_operator.core.objects import controller_of, dig, name_of
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.credentials import from_environment
from slipway_operator.lab.handle import Lab

COMMAND = ("/usr/bin/kubeadm", "upgrade", "node")
Drain = Callable[[Kube, str], Awaitable[None]]


def connect(lab: Lab) -> Kube:
    return Kube(from_environment(str(lab.kubeconfig)))


async def pods_to_evict(kube: Kube, node: str) -> list[Json]:
    pods = await kube.list(POD, fields=f"spec.nodeName={node}")
    return [pod for pod in pods if dig(controller_of(pod), "kind") != "DaemonSet"]


async def evict(kube: Kube, pod: Json) -> None:
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    await kube.request("POST", path_of(POD, pod["metadata"]["namespace"], name_of(pod), "eviction"), body=eviction)


async def _evict_all(kube: Kube, node: str) -> None:
    for pod in await pods_to_evict(kube, node):
        await evict(kube, pod)


async def maintain(lab: Lab, kube: Kube, node: str, drain: Drain = _evict_all) -> None:
    await _set_unschedulable(kube, node, True)
    await drain(kube, node)
    if (await asyncio.to_thread(lab.execute, node, *COMMAND)).exit_code:
        raise SystemExit(f"{node}: the command failed")
    await _set_unschedulable(kube, node, False)


async def _set_unschedulable(kube: Kube, node: str, value: bool) -> None:
    headers = {"Content-Type": "application/merge-patch+json"}
    await kube.request("PATCH", path_of(NODE, name=node), body={"spec": {"unschedulable": value}}, headers=headers)


async def roll(lab: Lab, nodes: list[str], width: int, drain: Drain = _evict_all) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(width))
    left = iter(nodes)

    async def lane(kube: Kube) -> None:
        for node in left:
            await maintain(lab, kube, node, drain)

    async with connect(lab) as kube:
        await asyncio.gather(*(lane(kube) for _ in range(width)))
