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
_STUCK_SYNC = "stuck-pool-sync"
_TAINT = {"key": "UpdateInProgress", "effect": "PreferNoSchedule"}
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
    registry.fault_kinds[_STUCK_SYNC] = "a pool's sync stops after it has chosen nodes, until the fault is cleared"
    registry.fault_kinds[_NO_DROP_IN] = "a Machine Config Operator that starts now leaves CRI-O's profiling socket off"


async def _run(world: World) -> None:
    for kind in (MACHINE_CONFIG, POOL):
        async for change in watch_objects(world.kube, CRD, fields=f"metadata.name={kind.qualified}"):
            if is_true(change.object, "Established"):
                break
    waits = Waits(world.kube)
    try:
        operator = _Operator(world, waits)
        await operator.repeat(operator.reconcile, operator.daemon_ended)
    finally:
        waits.close()


class _Operator:
    def __init__(self, world: World, waits: Waits) -> None:
        self._world, self._kube, self._waits = world, world.kube, waits
        self._daemons: dict[str, asyncio.Task[None]] = {}
        self._synced: set[str] = set()
        self.daemon_ended = asyncio.Event()
        self._installed = False
        self._units = [] if world.faults.take(_NO_DROP_IN, None) else [_CRIO_UNIT]

    async def repeat(self, work: Callable[[], Awaitable[None]], again: asyncio.Event) -> None:
        subjects = Subject(POOL), Subject(MACHINE_CONFIG), Subject(NODE, mark=_node_mark)
        while True:
            try:
                await self._waits.until(work, *subjects, deadline=None, changed=again)
            except KubeError as error:
                if error.is_final:
                    raise
                await self._world.pause()

    async def reconcile(self) -> None:
        """Renders the pools' configs, and starts each pool's syncs and each node's daemon."""
        if not self._installed:
            await self._install()
        nodes, pools = await self._read()
        configs = {name_of(config): config for config in await self._kube.list(MACHINE_CONFIG)}
        for pool in pools:
            await self._render(pool, configs)
            if pool.name not in self._synced:
                self._synced.add(pool.name)
                again = asyncio.Event()
                self._world.spawn(self.repeat(partial(self._sync, pool.name, again), again))
        for node in map(PoolNode.of, nodes):
            if not node.current:
                await self._enrol(node, pools)
            elif (node.current != node.desired or node.current not in configs) and node.name not in self._daemons:
                self._daemons[node.name] = self._world.spawn(self._daemon(node.name))

    async def _sync(self, name: str, again: asyncio.Event) -> None:
        """Acts to the end on the pool and the nodes as it first read them, whatever has happened to them since."""
        world = self._world
        pool = Pool(await self._kube.get(POOL, name) or {})
        if not pool.target:
            return
        if not pool.paused:
            members = await self._members(name)
            for node in members:
                wanted = PoolNode.of(node).desired != pool.target
                if wanted != (_TAINT in dig(node, "spec", "taints", default=[])):
                    await world.edit(Ref.to(NODE, node), partial(_tainting, wanted))
                    await world.pause()  # The real controller's client limits its rate of requests.
            chosen = _next_nodes(pool, members)
            if chosen and (fault := world.faults.take(_STUCK_SYNC, None, [name])):
                await fault.cleared.wait()
            for each in chosen:
                await world.patch(NODE, each, {"metadata": _annotations(desiredConfig=pool.target)})
        status = _status(pool, await self._members(name))
        if fault := world.faults.take(_LATE_STATUS, None):
            world.spawn(_relay(fault.cleared, again))
        else:
            await self._kube.patch(POOL, pool.obj, {"status": status}, subresource="status")

    async def _read(self) -> tuple[list[Json], list[Pool]]:
        return await self._kube.list(NODE), [*map(Pool, await self._kube.list(POOL))]

    async def _members(self, name: str) -> list[Json]:
        nodes, pools = await self._read()
        return [node for node in nodes if pool_of(PoolNode.of(node), pools) == name]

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

    async def _render(self, pool: Pool, configs: dict[str, Json]) -> None:
        """The pool owns its rendered config, which therefore goes when the pool does."""
        selector = LabelSelector.model_validate(dig(pool.obj, "spec", "machineConfigSelector", default={}))
        sources = [each for _, each in sorted(configs.items()) if labels_of(each) and selector.matches(labels_of(each))]
        failure = _render_failure(sources)
        if failure or pool.render_failure:
            condition = {"type": "RenderDegraded", "status": str(bool(failure)), "message": failure}
            status = {"conditions": with_conditions(pool.obj, [condition], datetime.now(UTC))}
            await self._kube.patch(POOL, pool.obj, {"status": status}, subresource="status")
            return
        units = [unit for each in sources for unit in dig(each, "spec", "config", "systemd", "units", default=[])]
        name = f"rendered-{pool.name}-{digest([each.get('spec') for each in sources], 32)}"
        if name not in configs:
            merged = {"config": {"ignition": {"version": "3.2.0"}, "systemd": {"units": units}}}
            rendered = MACHINE_CONFIG.new(name, ownerReferences=[Ref.to(POOL, pool.obj).as_owner()])
            await self._kube.ensure(MACHINE_CONFIG, rendered | {"spec": merged})
        source = [{"kind": MACHINE_CONFIG.name, "name": name_of(each)} for each in sources]
        await self._kube.patch(POOL, pool.obj, {"spec": {"configuration": {"name": name, "source": source}}})

    async def _daemon(self, name: str) -> None:
        """Tries until the node runs its desired config. An update that has begun ends before the next begins."""
        world = self._world

        async def say(cordoned: bool, **said: str) -> None:
            await world.patch(NODE, name, {"metadata": _annotations(**said), "spec": {"unschedulable": cordoned}})

        while obj := await world.persist(lambda: self._kube.get(NODE, name)):
            node = PoolNode.of(obj)
            current = await world.persist(partial(self._kube.get, MACHINE_CONFIG, node.current))
            if current and node.runs(node.desired):
                break
            if not node.degraded:
                # Until the drain cordons it, the pool may give the node another config.
                await world.patch(NODE, name, {"metadata": _annotations(state="Working")})
                await world.pause()
                await say(True)
            outcome = await world.machine(name).execute([DAEMON, node.current, node.desired])
            if not outcome.exit_code:
                await say(False, currentConfig=node.desired, state="Done", reason="")
                continue
            await say(True, state="Degraded", reason=outcome.output.strip())
            await world.pause(3)
        del self._daemons[name]
        self.daemon_ended.set()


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


def _render_failure(sources: list[Json]) -> str:
    for config in sources:
        version = dig(config, "spec", "config", "ignition", "version", default="3.2.0")
        if not version.startswith(("2.", "3.")):
            return f"{name_of(config)} has the unknown Ignition version {version}"
    return "" if sources else "the pool's selector matches no MachineConfig"


async def _relay(source: asyncio.Event, target: asyncio.Event) -> None:
    await source.wait()
    target.set()


def _tainting(wanted: bool, node: Json) -> Json:
    others = [taint for taint in dig(node, "spec", "taints", default=[]) if taint != _TAINT]
    return {"spec": {"taints": others + [_TAINT] * wanted or None}}


def _node_mark(node: Json) -> object:
    return PoolNode.of(node), _is_ready(node), dig(node, "spec", "taints")


def _is_ready(node: Json) -> bool:
    """In the operator's sense, which a cordon is enough to spoil."""
    good = {"Ready": "True", "DiskPressure": "False", "NetworkUnavailable": "False"}
    conditions = dig(node, "status", "conditions", default=[])
    sound = all(each["status"] == good.get(each["type"], each["status"]) for each in conditions)
    return sound and not dig(node, "spec", "unschedulable")


def _is_failing(node: PoolNode) -> bool:
    return node.degraded and node.current != node.desired


def _is_unavailable(obj: Json) -> bool:
    """A node whose daemon has given up is available, so that it can be given another config."""
    node = PoolNode.of(obj)
    return not (_is_ready(obj) and (node.runs(node.current) or _is_failing(node)))


def _next_nodes(pool: Pool, members: list[Json]) -> list[str]:
    """Any ready node that is headed elsewhere may be chosen, even one whose update has begun."""
    limit = str(dig(pool.obj, "spec", "maxUnavailable", default=1))
    most = int(limit[:-1]) * len(members) // 100 if limit.endswith("%") else int(limit)
    failing = [node for node in map(PoolNode.of, members) if node.desired == pool.target and _is_failing(node)]
    room = max(most, 1) - sum(map(_is_unavailable, members)) - len(failing)
    behind = [name_of(node) for node in members if _is_ready(node) and PoolNode.of(node).desired != pool.target]
    return sorted(behind)[: max(room, 0)]


def _annotations(**said: str) -> Json:
    return {"annotations": {f"{GROUP}/{key}": value for key, value in said.items()}}


def _status(pool: Pool, members: list[Json]) -> Json:
    updated = [node for node in members if PoolNode.of(node).runs(pool.target)]
    degraded = [node for node in members if PoolNode.of(node).degraded]
    ready = sum(map(_is_ready, updated))
    finished = ready == len(members)
    truths = {
        "Updated": finished,
        "Updating": not finished and not pool.paused,
        "NodeDegraded": bool(degraded),
        "Degraded": bool(degraded or pool.render_failure),
    }
    conditions = [{"type": type_, "status": str(truth)} for type_, truth in truths.items()]
    return {
        "observedGeneration": pool.obj["metadata"]["generation"],
        "machineCount": len(members),
        "updatedMachineCount": len(updated),
        "readyMachineCount": ready,
        "unavailableMachineCount": sum(map(_is_unavailable, members)),
        "degradedMachineCount": len(degraded),
        "conditions": with_conditions(pool.obj, conditions, datetime.now(UTC)),
        **({"configuration": pool.obj["spec"]["configuration"]} if finished else {}),
    }
