"""OpenShift's Machine Config Operator. It starts once the cluster has the MachineConfig and MachineConfigPool CRDs."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial

from slipway_operator.activities.node_observability.models import (
    GROUP,
    MACHINE_CONFIG,
    MASTER,
    POOL,
    ROLE,
    WORKER,
    Pool,
    PoolNode,
    pool_of,
)
from slipway_operator.core.kinds import CRD, NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, digest, is_true, labels_of, name_of, with_conditions
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject, Waits
from slipway_operator.kube.watch import watch_objects
from slipway_operator.lab.machines.machine import Call, Exit
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World

DAEMON = "machine-config-daemon"
_ON_DISK = "/etc/machine-config-daemon/currentconfig"
_LATE_STATUS = "late-pool-status"
_NO_DROP_IN = "no-crio-drop-in"
# The operator has shipped this to every node since OpenShift 4.7.
_CRIO_UNIT = {
    "name": "crio.service",
    "dropins": [
        {
            "name": "10-mco-profile-unix-socket.conf",
            "contents": '[Service]\nEnvironment="ENABLE_PROFILE_UNIX_SOCKET=true"\n',
        }
    ],
}


def register(registry: Registry) -> None:
    registry.controllers.append(_run)
    registry.programs[DAEMON] = _apply_config
    registry.fault_kinds[_LATE_STATUS] = "MachineConfigPools keep their old status until the fault is cleared"
    registry.fault_kinds[_NO_DROP_IN] = "a Machine Config Operator that starts now leaves CRI-O's profiling socket off"


async def _run(world: World) -> None:
    for kind in (MACHINE_CONFIG, POOL):
        async for change in watch_objects(world.kube, CRD, fields=f"metadata.name={kind.qualified}"):
            if is_true(change.object, "Established"):
                break
    operator, waits = _Operator(world), Waits(world.kube)

    async def repeat(work: Callable[[], Awaitable[None]]) -> None:
        subjects = Subject(POOL), Subject(MACHINE_CONFIG), Subject(NODE, mark=PoolNode.of)
        while True:
            try:
                await waits.until(work, *subjects, deadline=None)
            except KubeError as error:
                if error.is_final:
                    raise
                await world.pause()

    try:
        await asyncio.gather(*(world.spawn(repeat(work)) for work in (operator.reconcile, operator.report)))
    finally:
        waits.close()


class _Operator:
    def __init__(self, world: World) -> None:
        self._world, self._kube = world, world.kube
        self._daemons: dict[str, asyncio.Task[None]] = {}
        self._installed = False
        self._units = [] if world.faults.take(_NO_DROP_IN, None) else [_CRIO_UNIT]

    async def reconcile(self) -> None:
        if not self._installed:
            await self._install()
        nodes, pools = await self._read()
        configs = {name_of(config): config for config in await self._kube.list(MACHINE_CONFIG)}
        for pool in pools:
            if await self._render(pool, configs) and not pool.paused:
                await self._start_next(pool, _members(pool, nodes, pools))
        for node in nodes:
            if not node.current:
                await self._enrol(node, pools)
            elif (node.current != node.desired or node.current not in configs) and node.name not in self._daemons:
                self._daemons[node.name] = self._world.spawn(self._daemon(node.name))

    async def report(self) -> None:
        """Writes what was true a moment ago, as the real operator does."""
        nodes, pools = await self._read()
        await self._world.pause()
        if fault := self._world.faults.take(_LATE_STATUS, None):
            await fault.cleared.wait()
        for pool in pools:
            if pool.target:
                status = _status(pool, _members(pool, nodes, pools))
                await self._kube.patch(POOL, pool.obj, {"status": status}, subresource="status")

    async def _read(self) -> tuple[list[PoolNode], list[Pool]]:
        return [PoolNode.of(node) for node in await self._kube.list(NODE)], [*map(Pool, await self._kube.list(POOL))]

    async def _install(self) -> None:
        for role in (MASTER, WORKER):
            base = {"config": {"ignition": {"version": "3.2.0"}, "systemd": {"units": self._units}}}
            selectors = {
                "machineConfigSelector": {"matchLabels": {ROLE: role}},
                "nodeSelector": {"matchLabels": {f"node-role.kubernetes.io/{role}": ""}},
            }
            config = MACHINE_CONFIG.new(f"00-{role}", labels={ROLE: role}) | {"spec": base}
            await self._kube.ensure(MACHINE_CONFIG, config)
            await self._kube.ensure(POOL, POOL.new(role) | {"spec": selectors})
        self._installed = True

    async def _enrol(self, node: PoolNode, pools: list[Pool]) -> None:
        """A new machine boots with its role's config."""
        machine = self._world.machines.get(node.name)
        role = MASTER if machine and machine.control_plane else WORKER
        if machine and (target := next((pool.target for pool in pools if pool.name == role), "")):
            for path, contents in _drop_ins(await self._kube.get(MACHINE_CONFIG, target) or {}).items():
                machine.write(path, contents)
            label = {"labels": {f"node-role.kubernetes.io/{role}": ""}}
            said = _annotations(currentConfig=target, desiredConfig=target, state="Done")
            await self._world.patch(NODE, node.name, {"metadata": label | said})

    async def _render(self, pool: Pool, configs: dict[str, Json]) -> bool:
        """Whether the pool already names the right config. The pool owns it, so it goes when the pool does."""
        selector = LabelSelector.model_validate(dig(pool.obj, "spec", "machineConfigSelector", default={}))
        sources = [each for _, each in sorted(configs.items()) if labels_of(each) and selector.matches(labels_of(each))]
        units = [unit for each in sources for unit in dig(each, "spec", "config", "systemd", "units", default=[])]
        name = f"rendered-{pool.name}-{digest([each.get('spec') for each in sources], 32)}"
        if name not in configs:
            merged = {"config": {"ignition": {"version": "3.2.0"}, "systemd": {"units": units}}}
            rendered = MACHINE_CONFIG.new(name, ownerReferences=[Ref.to(POOL, pool.obj).as_owner()])
            await self._kube.ensure(MACHINE_CONFIG, rendered | {"spec": merged})
        source = [{"kind": MACHINE_CONFIG.name, "name": name_of(each)} for each in sources]
        await self._kube.patch(POOL, pool.obj, {"spec": {"configuration": {"name": name, "source": source}}})
        return pool.target == name

    async def _start_next(self, pool: Pool, members: list[PoolNode]) -> None:
        """One at a time, and none while any node of the pool is unavailable."""
        behind = [node.name for node in members if node.desired != pool.target]
        if behind and all(node.runs(node.current) and node.ready for node in members):
            await self._world.patch(NODE, min(behind), {"metadata": _annotations(desiredConfig=pool.target)})

    async def _daemon(self, name: str) -> None:
        """Tries until the node runs its desired config."""
        world = self._world

        async def say(cordoned: bool, **said: str) -> None:
            await world.patch(NODE, name, {"metadata": _annotations(**said), "spec": {"unschedulable": cordoned}})

        while obj := await world.persist(lambda: self._kube.get(NODE, name)):
            node = PoolNode.of(obj)
            current = await world.persist(partial(self._kube.get, MACHINE_CONFIG, node.current))
            if current and node.runs(node.desired):
                break
            if not node.degraded:
                await say(True, state="Working")
            outcome = await world.machine(name).execute([DAEMON, node.current, node.desired])
            if not outcome.exit_code:
                await say(False, currentConfig=node.desired, state="Done", reason="")
                break
            await say(True, state="Degraded", reason=outcome.output.strip())
            await world.pause(3)
        del self._daemons[name]


async def _apply_config(call: Call) -> None:
    """`machine-config-daemon CURRENT DESIRED`. Like the real one, it needs both configs to work out the change."""
    configs = []
    for name in call.args:
        configs.append(await call.world.kube.get(MACHINE_CONFIG, name) or {})
        if not configs[-1]:
            raise Exit(f'machineconfig.{GROUP} "{name}" not found')
    old, new = configs
    await call.world.pause()
    for path in _drop_ins(old):
        call.machine.path(path).unlink(missing_ok=True)
    for path, contents in (_drop_ins(new) | {_ON_DISK: json.dumps(new)}).items():
        call.machine.write(path, contents)


def _drop_ins(config: Json) -> dict[str, str]:
    return {
        f"/etc/systemd/system/{unit['name']}.d/{drop_in['name']}": drop_in.get("contents", "")
        for unit in dig(config, "spec", "config", "systemd", "units", default=[])
        for drop_in in unit.get("dropins", [])
    }


def _members(pool: Pool, nodes: list[PoolNode], pools: list[Pool]) -> list[PoolNode]:
    return [node for node in nodes if pool_of(node, pools) == pool.name]


def _annotations(**said: str) -> Json:
    return {"annotations": {f"{GROUP}/{key}": value for key, value in said.items()}}


def _status(pool: Pool, members: list[PoolNode]) -> Json:
    updated = [node for node in members if node.runs(pool.target)]
    degraded = [node for node in members if node.degraded]
    finished = len(updated) == len(members)
    truths = {
        "Updated": finished,
        "Updating": not finished and not pool.paused,
        "NodeDegraded": bool(degraded),
        "Degraded": bool(degraded),
    }
    conditions = [{"type": type_, "status": str(truth)} for type_, truth in truths.items()]
    return {
        "observedGeneration": pool.obj["metadata"]["generation"],
        "machineCount": len(members),
        "updatedMachineCount": len(updated),
        "readyMachineCount": sum(node.ready for node in updated),
        "unavailableMachineCount": sum(not (node.runs(node.current) and node.ready) for node in members),
        "degradedMachineCount": len(degraded),
        "conditions": with_conditions(pool.obj, conditions, datetime.now(UTC)),
        **({"configuration": pool.obj["spec"]["configuration"]} if finished else {}),
    }
