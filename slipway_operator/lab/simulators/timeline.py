"""Writes down what happens to nodes, pods and budgets, from the lab's own watches."""

from collections.abc import AsyncIterator

from slipway_operator.core.kinds import BUDGET, NODE, POD, Kind
from slipway_operator.core.model import Json
from slipway_operator.core.objects import condition_of, dig, full_name, is_true, labels_of, name_of
from slipway_operator.kube.watch import watch_objects
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World

ORDER = 0
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "eviction",
    "PreemptionByScheduler": "preemption",
    "TerminationByKubelet": "preemption",
}


def register(registry: Registry) -> None:
    registry.controllers += [_nodes, _pods, _budgets]


async def _changes(world: World, kind: Kind) -> AsyncIterator[tuple[Json, bool]]:
    """Each new state of an object, and whether it is the last."""
    async for change in watch_objects(world.kube, kind):
        if "metadata" in change.object:
            yield change.object, change.type == "DELETED"


def _note(world: World, obj: Json, event: str, **details: object) -> None:
    world.note(event, revision=int(obj["metadata"]["resourceVersion"]), **details)


async def _nodes(world: World) -> None:
    seen: dict[str, tuple[bool, bool, str]] = {}
    async for node, _ in _changes(world, NODE):
        name, version = name_of(node), dig(node, "status", "nodeInfo", "kubeletVersion")
        cordoned, ready = dig(node, "spec", "unschedulable", default=False), is_true(node, "Ready")
        was_cordoned, was_ready, old_version = seen.get(name, (False, True, world.fleet.version))
        seen[name] = cordoned, ready, version
        if cordoned != was_cordoned:
            _note(world, node, "cordon" if cordoned else "uncordon", node=name)
        if version != old_version:
            _note(world, node, "kubelet", node=name, version=version)
        if ready != was_ready:
            _note(world, node, "ready" if ready else "not-ready", node=name)


async def _pods(world: World) -> None:
    disrupted: set[str] = set()
    api_servers: dict[str, str] = {}
    async for pod, gone in _changes(world, POD):
        uid, node = pod["metadata"]["uid"], dig(pod, "spec", "nodeName", default="")
        disruption = _DISRUPTIONS.get(condition_of(pod, "DisruptionTarget").get("reason", ""))
        if disruption and uid not in disrupted:
            disrupted.add(uid)
            _note(world, pod, disruption, node=node, name=full_name(pod))
        if gone:
            _note(world, pod, "pod-gone", node=node, name=full_name(pod))
        elif labels_of(pod).get("component") == "kube-apiserver":
            version = pod["spec"]["containers"][0]["image"].rpartition(":")[2]
            if version != api_servers.get(node, world.fleet.version):
                api_servers[node] = version
                _note(world, pod, "api-server", node=node, version=version)


async def _budgets(world: World) -> None:
    seen: dict[str, tuple[int, int]] = {}
    async for budget, _ in _changes(world, BUDGET):
        name, status = full_name(budget), budget["status"]
        counts = status["currentHealthy"], status["desiredHealthy"]
        if status.get("observedGeneration") and counts != seen.get(name):
            seen[name] = counts
            _note(world, budget, "budget", name=name, healthy=counts[0], desired=counts[1])
