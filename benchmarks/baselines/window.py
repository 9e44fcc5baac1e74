"""A sliding window in name order that reacts to events at once. It has no durability, locks or status."""

import asyncio
from functools import partial

from benchmarks.baselines import floor
from slipway_operator.core.kinds import BUDGET, POD
from slipway_operator.core.objects import is_deleting
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject, Waits
from slipway_operator.lab.handle import Lab


async def roll(lab: Lab, nodes: list[str], width: int) -> None:
    async with floor.connect(lab) as kube:
        waits = Waits(kube)
        await floor.roll(lab, nodes, width, partial(_drain, waits))
        waits.close()


async def _drain(waits: Waits, kube: Kube, node: str) -> None:
    async def is_empty() -> bool:
        pods = await floor.pods_to_evict(kube, node)
        evictions = (floor.evict(kube, pod) for pod in pods if not is_deleting(pod))
        for refusal in await asyncio.gather(*evictions, return_exceptions=True):
            if refusal and not (isinstance(refusal, KubeError) and refusal.code in (404, 429)):
                raise refusal
        return not pods

    await waits.until(is_empty, Subject(POD, fields=f"spec.nodeName={node}"), Subject(BUDGET), deadline=None)
