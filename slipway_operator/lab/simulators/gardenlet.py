"""How gardenlet asks an extension for an operation, and how long it waits for the answer."""

import asyncio
from datetime import UTC, datetime

from slipway_operator.activities.gardener.contract import OPERATION, asked_of
from slipway_operator.activities.gardener.models import CONTAINER_RUNTIME
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, dig
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World

_TIMESTAMP = "gardener.cloud/timestamp"
_TIMEOUT, _SEVERE_AFTER, _INTERVAL = 180, 30, 5


def register(registry: Registry) -> None:
    registry.actions["gardenlet-reconcile"] = _reconcile


async def _reconcile(world: World, namespace: str, name: str) -> str:
    """What would fail the Shoot's reconciliation, or nothing. Its times are scaled by the fleet's pace."""
    ref, clock = Ref(kind=CONTAINER_RUNTIME, name=name, namespace=namespace), asyncio.get_running_loop().time
    await world.kube.edit(ref, lambda _: annotate({OPERATION: "reconcile", _TIMESTAMP: datetime.now(UTC).isoformat()}))
    began = clock()
    while problem := _problem(obj := await world.kube.read(ref) or {}):
        patience = _SEVERE_AFTER if dig(obj, "status", "lastError") else _TIMEOUT
        if clock() - began > patience * world.fleet.pace:
            return problem
        await world.pause(_INTERVAL)
    return ""


def _problem(obj: Json) -> str:
    status = obj.get("status", {})
    last = status.get("lastOperation", {})
    if "lastError" in status:
        return f"it reports an error: {status['lastError']['description']}"
    if status.get("observedGeneration") != dig(obj, "metadata", "generation") or asked_of(obj):
        return "it has not answered the request"
    if last.get("state") != "Succeeded":
        return f"its state is {last.get('state')}"
    asked_at = datetime.fromisoformat(annotations_of(obj)[_TIMESTAMP]).replace(microsecond=0)
    return "its answer is older than the request" if datetime.fromisoformat(last["lastUpdateTime"]) < asked_at else ""
