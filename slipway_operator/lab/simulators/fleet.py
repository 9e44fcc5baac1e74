"""The actions behind the `Lab` handle: arranging machines, running their programs and injecting faults."""

import asyncio
import re
import shutil
from functools import partial

from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines.binaries import RELEASED
from slipway_operator.lab.machines.machine import Machine
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World, in_parallel
from slipway_operator.lab.settings import Fleet
from slipway_operator.lab.simulators import kubeadm, kubelet
from slipway_operator.lab.versions import parse_version

ORDER = 0


def register(registry: Registry) -> None:
    for action in (set_version, preinstall, root, execute, faults, clear_faults):
        registry.actions[action.__name__] = action
    for hooked in (populate, add_node, inject, fault_kinds):
        registry.actions[hooked.__name__] = partial(hooked, registry)
    registry.actions["clear"] = World.clear


async def populate(registry: Registry, world: World, fleet: Json) -> None:
    world.fleet = Fleet(**fleet)
    version = parse_version(world.fleet.version)
    for control_plane, names in ((True, world.fleet.control_plane_names), (False, world.fleet.worker_names)):
        for index, name in enumerate(names):
            world.machines[name] = Machine(world, registry, name, control_plane, version, zone=index % 3)
    await asyncio.gather(*(prepare(world) for prepare in registry.on_populate))
    await in_parallel(partial(_join, registry), list(world.machines.values()))
    for controller in registry.controllers:
        world.spawn(controller(world))


async def add_node(registry: Registry, world: World, name: str, control_plane: bool, version: str | None) -> None:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?", name):
        raise LabError(f"{name!r} is not a valid node name.")
    await world.kube.delete(Ref(kind=NODE, name=name))
    first = parse_version(version or world.fleet.version)
    shutil.rmtree(world.home.roots / name, ignore_errors=True)
    world.machines[name] = Machine(world, registry, name, control_plane, first, zone=len(world.machines) % 3)
    await _join(registry, world.machines[name])


async def _join(registry: Registry, machine: Machine) -> None:
    for join in registry.on_join:
        await join(machine)


async def set_version(world: World, node: str, **versions: str | None) -> None:
    machine = world.machine(node)
    if versions["control_plane"]:
        if not machine.control_plane:
            raise LabError(f"{node} is not a control plane.")
        version = parse_version(versions["control_plane"])
        machine.install("kubeadm", version)
        await kubeadm.set_version(machine, version)
    if versions["kubelet"]:
        version = parse_version(versions["kubelet"])
        for name in RELEASED:
            machine.install(name, version)
        await kubelet.come_up(machine, version)


async def preinstall(world: World, version: str, names: list[str], node: str | None) -> None:
    for machine in [world.machine(node)] if node else world.machines.values():
        for name in names or RELEASED:
            machine.install(name, parse_version(version))


async def root(world: World, node: str) -> str:
    return str(world.machine(node).root)


async def execute(world: World, node: str, argv: list[str]) -> Json:
    return (await asyncio.shield(world.spawn(world.machine(node).execute(argv))))._asdict()


async def inject(registry: Registry, world: World, fault: Json) -> None:
    new, kinds = Fault(**fault), registry.fault_kinds
    if new.kind not in kinds:
        listed = "\n".join(f"  {kind}: {meaning}" for kind, meaning in sorted(kinds.items()))
        raise LabError(f"There is no fault named {new.kind}. Choose one of:\n{listed}")
    if new.kind.startswith("api-") and not world.fleet.proxy:
        raise LabError(f"{new.kind} needs the proxy. Start the lab with --proxy.")
    if new.node:
        world.machine(new.node)
    world.faults.all.append(new)
    if start := registry.on_fault.get(new.kind):
        start(world, new)


async def faults(world: World) -> list[Json]:
    return [fault.model_dump() for fault in world.faults.all]


async def clear_faults(world: World, kind: str | None, node: str | None) -> None:
    world.faults.clear(kind, node)


async def fault_kinds(registry: Registry, world: World) -> dict[str, str]:
    return registry.fault_kinds
