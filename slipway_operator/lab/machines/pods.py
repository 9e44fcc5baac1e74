"""A pod as its kubelet sees it, and what an ordinary one does."""

import asyncio
from collections.abc import Mapping
from datetime import UTC, datetime
from secrets import token_hex

from slipway_operator.core.kinds import POD
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig, is_true, timestamp
from slipway_operator.lab.machines.machine import Machine

UNREADY = "lab.slipway.dev/unready"
PHASE = "lab.slipway.dev/phase"
STARTUP_SECONDS = "lab.slipway.dev/startup-seconds"
TERMINATION_SECONDS = "lab.slipway.dev/termination-seconds"


def now() -> str:
    return timestamp(datetime.now(UTC))


def running() -> Json:
    return {"running": {"startedAt": now()}}


def waiting(reason: str = "PodInitializing") -> Json:
    return {"waiting": {"reason": reason}}


def terminated(exit_code: int = 0) -> Json:
    return {"terminated": {"exitCode": exit_code, "reason": "Error" if exit_code else "Completed", "finishedAt": now()}}


def pod_status(spec: Json, phase: str, ready: bool, states: Mapping[str, Json], ids: dict[str, str]) -> Json:
    """Containers that `states` leaves out get the state that fits the phase. `ids` gains any that it lacks."""
    usual = {"Pending": waiting(), "Running": running(), "Succeeded": terminated(), "Failed": terminated(1)}[phase]

    def status_of(container: Json, otherwise: Json) -> Json:
        name = container["name"]
        state = states.get(name, otherwise)
        return {
            "name": name,
            "image": container["image"],
            "imageID": "",
            "containerID": ids.setdefault(name, f"containerd://{token_hex(32)}"),
            "ready": ready,
            "started": "running" in state,
            "restartCount": 0,
            "state": state,
        }

    truths = {"Initialized": phase != "Pending", "ContainersReady": ready, "Ready": ready}
    initialised = waiting() if phase == "Pending" else terminated()
    return {
        "phase": phase,
        "hostIP": "127.0.0.1",
        "conditions": [{"type": key, "status": str(true), "lastTransitionTime": now()} for key, true in truths.items()],
        "initContainerStatuses": [status_of(each, initialised) for each in spec.get("initContainers", [])],
        "containerStatuses": [status_of(each, usual) for each in spec["containers"]],
    }


class Pod:
    def __init__(self, machine: Machine, obj: Json) -> None:
        self.machine, self.world = machine, machine.world
        self.name: str = obj["metadata"]["name"]
        self.namespace: str = obj["metadata"]["namespace"]
        self.uid: str = obj["metadata"]["uid"]
        # The latest that the watch has delivered. `changed` is set with each delivery.
        self.object = obj
        self.changed = asyncio.Event()
        # What `kubectl logs` shows, by container.
        self.logs: dict[str, str] = {}
        self.restarts = 0
        self._container_ids: dict[str, str] = {}

    def log(self, container: str, text: str) -> None:
        self.logs[container] = self.logs.get(container, "") + text.removesuffix("\n") + "\n"

    async def report(
        self,
        phase: str,
        *,
        ready: bool = False,
        states: Mapping[str, Json] | None = None,
        last_states: Mapping[str, Json] | None = None,
    ) -> None:
        """Writes the status, once the kubelet is up. `states` gives containers' states by name."""
        await self.machine.kubelet_up.wait()
        status = pod_status(self.object["spec"], phase, ready, states or {}, self._container_ids)
        for container in status["containerStatuses"]:
            container["restartCount"] = self.restarts
            if last_states:
                container["lastState"] = dig(last_states, container["name"], default={})
        status["startTime"] = self.object["metadata"]["creationTimestamp"]
        patch = {"metadata": {"uid": self.uid}, "status": status}
        await self.world.patch(POD, self.name, patch, self.namespace, status=True)


async def serve(pod: Pod) -> None:
    """Turns Running and Ready, unless its annotations say otherwise, and stays so."""
    await pod.world.pause(0.25)
    await asyncio.sleep(float(annotations_of(pod.object).get(STARTUP_SECONDS, 0)))
    while (reported := dig(pod.object, "status", "phase")) not in ("Succeeded", "Failed"):
        pod.changed.clear()
        annotations = annotations_of(pod.object)
        phase = annotations.get(PHASE, "Running")
        ready = phase == "Running" and annotations.get(UNREADY, "false") == "false"
        if (phase, ready) != (reported, is_true(pod.object, "Ready")):
            await pod.report(phase, ready=ready)
        await pod.changed.wait()
