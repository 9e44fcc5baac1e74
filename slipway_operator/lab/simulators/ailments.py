"""What may be wrong with a Ready node: a bad condition, a taint, lost devices, no room, or a disk still attached."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from slipway_operator.core.kinds import NODE, POD, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines.machine import Machine
from slipway_operator.lab.machines.pods import now
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World

ORDER = 0
MOST_PODS = 110
PRESSURES = ("MemoryPressure", "DiskPressure", "PIDPressure")
_ATTACHMENT = Kind(
    api_version="storage.k8s.io/v1", name="VolumeAttachment", plural="volumeattachments", namespaced=False
)
_DRIVER = "disk.lab.invalid"

Switch = Callable[[Machine, bool], Awaitable[None]]
"""Brings an ailment on, or ends it."""


def register(registry: Registry) -> None:
    registry.fault_kinds |= {
        "bad-condition": "after a kubelet restart or a reboot the node is Ready, but --output (DiskPressure) is True",
        "bad-taint": "after a kubelet restart or a reboot the node is Ready, but has the NoSchedule taint --output",
        "lost-devices": "after a kubelet restart or a reboot no device plugin registers, so the node offers no devices",
        "full-node": "the node has room for just the pods that it has now",
        "volume-attached": "a volume is attached to the node and in use, whatever becomes of its pods",
    }
    registry.on_fault["full-node"] = partial(_strike_now, "room", _fill)
    registry.on_fault["volume-attached"] = partial(_strike_now, "volume", _attach)


def condition(name: str, present: bool) -> Json:
    reason = f"KubeletHas{'' if present else 'No'}{name}"
    return {
        "type": name,
        "status": str(present),
        "reason": reason,
        "lastHeartbeatTime": now(),
        "lastTransitionTime": now(),
    }


def room_on(machine: Machine) -> int | None:
    """How many pods a full node holds. None for any other."""
    return machine.state.get("room")


async def afflict(machine: Machine) -> None:
    """Called just before a kubelet that has started again reports Ready."""
    if fault := machine.world.faults.take("bad-condition", machine.name):
        name = fault.output or "DiskPressure"
        await _bring_on(machine, fault, name, partial(_set_condition, name), "return")
    if fault := machine.world.faults.take("bad-taint", machine.name):
        key = fault.output or "lab.invalid/not-ready"
        await _bring_on(machine, fault, key, partial(_set_taint, key), "return")
    if fault := machine.world.faults.take("lost-devices", machine.name):
        node = await machine.world.persist(lambda: machine.world.kube.get(NODE, machine.name))
        devices = {name: had for name, had in dig(node, "status", "capacity", default={}).items() if "/" in name}
        await _bring_on(machine, fault, "devices", partial(_lose_devices, devices), "return")


def _strike_now(name: str, switch: Switch, world: World, fault: Fault) -> None:
    async def strike(machine: Machine) -> None:
        await _bring_on(machine, fault, name, switch, "fault")
        fault.struck += 1

    for machine in world.struck_by(fault):
        world.spawn(strike(machine))


async def _bring_on(machine: Machine, fault: Fault, name: str, switch: Switch, cause: str) -> None:
    """The timeline has it only for as long as the cluster surely shows it."""

    async def last() -> None:
        await switch(machine, True)
        machine.world.note("down", node=machine.name, name=name, cause=cause)
        shown.set()
        await fault.cleared.wait()
        machine.world.note("up", node=machine.name, name=name, cause=cause)
        await switch(machine, False)

    shown = asyncio.Event()
    machine.world.spawn(last())
    await shown.wait()


async def _set_condition(name: str, machine: Machine, present: bool) -> None:
    await machine.world.patch(NODE, machine.name, {"status": {"conditions": [condition(name, present)]}}, status=True)


async def _set_taint(key: str, machine: Machine, present: bool) -> None:
    def change(node: Json) -> Json:
        others = [taint for taint in dig(node, "spec", "taints", default=[]) if taint["key"] != key]
        return {"spec": {"taints": [*others, *[{"key": key, "effect": "NoSchedule"}] * present]}}

    await machine.world.edit(Ref(kind=NODE, name=machine.name), change)


async def _lose_devices(devices: Json, machine: Machine, lost: bool) -> None:
    """A kubelet keeps the resource of a plugin that has not registered again, and reports none of it."""
    amounts = dict.fromkeys(devices, "0") if lost else devices
    await machine.world.patch(
        NODE, machine.name, {"status": {"capacity": amounts, "allocatable": amounts}}, status=True
    )


async def _fill(machine: Machine, full: bool) -> None:
    world, fields = machine.world, f"spec.nodeName={machine.name},status.phase!=Succeeded,status.phase!=Failed"
    room = len(await world.persist(lambda: world.kube.list(POD, fields=fields)) or ()) if full else MOST_PODS
    machine.state["room"] = room if full else None
    status = {key: {"pods": str(room)} for key in ("capacity", "allocatable")}
    await world.patch(NODE, machine.name, {"status": status}, status=True)


async def _attach(machine: Machine, attached: bool) -> None:
    """Plays the CSI driver and the controller that attaches and detaches."""
    world, name = machine.world, f"disk-{machine.name}"
    volume = f"kubernetes.io/csi/{_DRIVER}^{name}"
    if attached:
        spec = {"attacher": _DRIVER, "nodeName": machine.name, "source": {"persistentVolumeName": name}}
        await world.create(_ATTACHMENT, _ATTACHMENT.new(name) | {"spec": spec})
        await world.patch(_ATTACHMENT, name, {"status": {"attached": True}}, status=True)
    else:
        await world.persist(lambda: world.kube.delete(Ref(kind=_ATTACHMENT, name=name)))
    status = {"volumesInUse": [volume] * attached, "volumesAttached": [{"name": volume, "devicePath": ""}] * attached}
    await world.patch(NODE, machine.name, {"status": status}, status=True)
