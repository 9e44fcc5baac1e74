"""The kubelet's work on pods: start each one's behaviour, end it gracefully, and serve its logs."""

import asyncio
from functools import partial

from aiohttp import web

from slipway_operator.core.kinds import POD
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig, is_deleting, is_true, labels_of
from slipway_operator.kube.watch import watch_objects
from slipway_operator.lab.machines.machine import Machine
from slipway_operator.lab.machines.pods import TERMINATION_SECONDS, Pod, serve
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.serving import listen
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.simulators import ailments, static_pods

ORDER = 0
_SYSTEM_CRITICAL = 2_000_000_000


def register(registry: Registry) -> None:
    registry.controllers.append(partial(_run_pods, registry))
    registry.services.append(_serve_logs)


class _Pods:
    def __init__(self, registry: Registry, world: World) -> None:
        self.registry = registry
        self.world = world
        self.known: dict[str, tuple[Pod, asyncio.Task[None]]] = {}
        self.ending: set[str] = set()

    def update(self, obj: Json) -> None:
        uid, machine = obj["metadata"]["uid"], self.world.machines.get(obj["spec"]["nodeName"])
        if machine is None:
            return
        if uid not in self.known:
            pod = Pod(machine, obj)
            self.known[uid] = pod, self.world.spawn(self._behave(pod))
        pod, behaviour = self.known[uid]
        pod.object = obj
        pod.changed.set()
        if is_deleting(obj) and uid not in self.ending:
            self.ending.add(uid)
            self.world.spawn(self._terminate(pod, behaviour))

    def forget(self, uid: str) -> None:
        self.ending.discard(uid)
        if uid in self.known:
            pod, behaviour = self.known.pop(uid)
            behaviour.cancel()
            if static_pods.MIRROR in annotations_of(pod.object):
                self.world.spawn(static_pods.restore_mirror(pod.machine, uid))

    async def _behave(self, pod: Pod) -> None:
        await pod.machine.kubelet_up.wait()
        if static_pods.MIRROR in annotations_of(pod.object):
            await _stay_ready(pod)
        if not await self._admit(pod):
            return
        labels = labels_of(pod.object).items()
        matches = [behaviour for wanted, behaviour in self.registry.pods if wanted.items() <= labels]
        await (matches[-1] if matches else serve)(pod)

    def on(self, machine: Machine) -> list[Pod]:
        """Those that take up room there."""
        pods = [pod for pod, _ in self.known.values() if pod.machine is machine]
        return [pod for pod in pods if dig(pod.object, "status", "phase") not in ("Succeeded", "Failed")]

    async def _admit(self, pod: Pod) -> bool:
        """A full kubelet refuses a pod that went around the scheduler, or ends another if the new one is critical."""
        room = ailments.room_on(pod.machine)
        if room is None or dig(pod.object, "status", "startTime") or len(self.on(pod.machine)) <= room:
            return True
        ordinary = [each for each in self.on(pod.machine) if not _is_critical(each)]
        if not (_is_critical(pod) and ordinary):
            await self._fail(pod, "OutOfpods")
            return False
        self.known[ordinary[0].uid][1].cancel()
        await self._fail(
            ordinary[0], "Preempting", {"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}
        )
        return True

    async def _fail(self, pod: Pod, reason: str, *conditions: Json) -> None:
        status = {
            "phase": "Failed",
            "reason": reason,
            "conditions": [{"type": "Ready", "status": "False"}, *conditions],
        }
        await self.world.patch(POD, pod.name, {"status": status}, pod.namespace, status=True)

    async def _terminate(self, pod: Pod, behaviour: asyncio.Task[None]) -> None:
        await pod.machine.kubelet_up.wait()
        behaviour.cancel()
        await asyncio.gather(behaviour, return_exceptions=True)
        takes = float(annotations_of(pod.object).get(TERMINATION_SECONDS, self.world.fleet.pace / 4))
        await asyncio.sleep(min(takes, pod.object["metadata"].get("deletionGracePeriodSeconds", 0)))
        await static_pods.remove(self.world, pod.object)


def _is_critical(pod: Pod) -> bool:
    return int(pod.object["spec"].get("priority", 0)) >= _SYSTEM_CRITICAL


async def _stay_ready(mirror: Pod) -> None:
    """The node controller marks pods unready while their node is, and leaves it to the kubelet to undo that."""
    while True:
        await mirror.machine.kubelet_up.wait()
        mirror.changed.clear()
        running = static_pods.is_running(mirror.machine, labels_of(mirror.object).get("component", ""))
        if dig(mirror.object, "status", "phase") == "Running" and is_true(mirror.object, "Ready") != running:
            await static_pods.report(mirror.machine)
        await mirror.changed.wait()


async def _run_pods(registry: Registry, world: World) -> None:
    pods = world.state["pods"] = _Pods(registry, world)
    unlisted: set[str] = set()
    async for change in watch_objects(world.kube, POD, fields="spec.nodeName!="):
        if change.type == "LISTING":
            unlisted = set(pods.known)
        elif change.type == "LISTED":
            for uid in unlisted:
                pods.forget(uid)
        elif change.type == "DELETED":
            pods.forget(change.object["metadata"]["uid"])
        elif change.type != "BROKEN":
            unlisted.discard(change.object["metadata"]["uid"])
            pods.update(change.object)


async def _serve_logs(world: World) -> None:
    """Where the API server fetches what `kubectl logs` asks for."""

    async def logs(request: web.Request) -> web.Response:
        asked = request.match_info
        for pod, _ in world.state["pods"].known.values():
            if (pod.namespace, pod.name) == (asked["namespace"], asked["pod"]):
                lines = pod.logs.get(asked["container"], "").splitlines(keepends=True)
                return web.Response(text="".join(lines[-int(request.query.get("tailLines", 0)) :]))
        raise web.HTTPNotFound

    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", logs)
    await listen(app, world.home.settings.ports.kubelet, tls_of=world.home)
