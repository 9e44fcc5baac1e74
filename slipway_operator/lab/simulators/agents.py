"""Runs the real agent for each agent pod, under a token bound to that pod, and restarts it when it dies."""

import asyncio
import contextlib
import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from slipway_operator.core.agent_pods import FOLDER, WRONG_HASH, bundle_in
from slipway_operator.core.kinds import CONFIG_MAP, SERVICE_ACCOUNT
from slipway_operator.core.objects import OWNER_UID, digest, labels_of
from slipway_operator.kube.client import path_of
from slipway_operator.lab import pki
from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines import nsenter
from slipway_operator.lab.machines.containers import command_of, environment_of, project_account, project_config_map
from slipway_operator.lab.machines.pods import Pod, serve, terminated, waiting
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.processes import Processes, environment, python_module

ORDER = 0
_MOST_NODES_WITH_PROCESSES = 10
_SHARED = "agents"


class Agents:
    def __init__(self) -> None:
        self._shared: dict[str, asyncio.subprocess.Process] = {}
        self._starting = asyncio.Lock()
        self._running: dict[Pod, asyncio.subprocess.Process] = {}

    async def behave(self, pod: Pod) -> None:
        world, image = pod.world, pod.object["spec"]["containers"][0]["image"]
        while fault := world.faults.take("agent-image", pod.machine.name, [image]):
            await pod.report("Pending", states={"agent": waiting("ImagePullBackOff")})
            await fault.cleared.wait()
        if bundle_in(pod.object) and _has_own_process(world):
            await _mount_bundle(pod)
        async with asyncio.TaskGroup() as group:
            serving = group.create_task(serve(pod))
            if world.fleet.agents != "none":
                await self._keep_running(pod, serving)

    async def _keep_running(self, pod: Pod, serving: asyncio.Task[None]) -> None:
        world = pod.world
        path = path_of(SERVICE_ACCOUNT, pod.namespace, pod.object["spec"]["serviceAccountName"], "token")
        bound_to = {"apiVersion": "v1", "kind": "Pod", "name": pod.name, "uid": pod.uid}
        request = {"spec": {"boundObjectRef": bound_to, "expirationSeconds": 365 * 86400}}
        granted = await world.persist(lambda: world.kube.request("POST", path, body=request))
        run = self._run_alone if _has_own_process(world) else self._run_shared
        while granted:
            while fault := world.faults.take("agent-down", pod.machine.name):
                await fault.cleared.wait()
            world.note("agent", node=pod.machine.name)
            try:
                exit_code = await run(pod, granted["status"]["token"])
            finally:
                self._running.pop(pod, None)
            if exit_code == WRONG_HASH:  # The volume never changes, so neither does the outcome.
                serving.cancel()
                states = {"agent": waiting("CrashLoopBackOff")}
                await pod.report("Running", states=states, last_states={"agent": terminated(exit_code)})
                await asyncio.Future()
            await asyncio.sleep(0.2)

    async def _run_alone(self, pod: Pod, token: str) -> int:
        """The pod's own command. With no mount namespace, it is told where its volumes are."""
        world, name, (container,) = pod.world, f"agent-{pod.uid}", pod.object["spec"]["containers"]
        server, account = urlsplit(world.home.api_url(proxy=world.fleet.proxy)), _volumes(pod) / "account"
        env = {"KUBERNETES_SERVICE_HOST": str(server.hostname), "KUBERNETES_SERVICE_PORT": str(server.port)}
        env |= environment_of(pod.object, container) | _source_of(pod)
        env["PATH"] = str(_write_shim(pod))  # Nothing else, so that the real nsenter is out of reach.
        program, *words = command_of(container, env)
        programs = {"slipway": python_module("starter", env), "python3": (sys.executable,)}
        argv = [*programs[program], *(f"{_volumes(pod)}{word}" if word.startswith(FOLDER) else word for word in words)]
        argv.append(f"--host-root={pod.machine.root}")
        if _source_of(pod):  # The release has no flag for it.
            env["KUBECONFIG"] = str(pki.write_kubeconfig(world.home, name, token, proxy=world.fleet.proxy))
        else:
            project_account(account, pod.namespace, token, world.home.pki / "ca.crt")
            argv.append(f"--service-account={account}")
        process = self._running[pod] = await _launch(world, name, argv, env)
        try:
            return await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()

    async def _run_shared(self, pod: Pod, token: str) -> int:
        world, source = pod.world, _source_of(pod)
        name = f"{_SHARED}-{digest(source)}" if source else _SHARED
        async with self._starting:
            if name not in self._shared or self._shared[name].returncode is not None:
                argv = [*python_module("lab.machines.agent_host", source), str(world.home.path)]
                self._shared[name] = await _launch(world, name, argv, source)
        process = self._running[pod] = self._shared[name]
        orders = process.stdin
        assert orders
        agent = {
            "node": pod.machine.name,
            "owner_uid": labels_of(pod.object)[OWNER_UID],
            "namespace": pod.namespace,
            "root": str(pod.machine.root),
            "server": world.home.api_url(proxy=world.fleet.proxy),
            "token": token,
            "silence": world.fleet.watch_silence,
        }
        orders.write(json.dumps([pod.uid, agent]).encode() + b"\n")
        try:
            return await process.wait()
        finally:
            if not orders.is_closing():
                orders.write(json.dumps([pod.uid, None]).encode() + b"\n")

    async def kill(self, world: World, node: str | None) -> int:
        victims = {process for pod, process in self._running.items() if node in (None, pod.machine.name)}
        for process in victims:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        await asyncio.gather(*(process.wait() for process in victims))
        return len(victims)


def register(registry: Registry) -> None:
    agents = Agents()

    def take_down(world: World, fault: Fault) -> None:
        fault.count = 0
        world.spawn(agents.kill(world, fault.node))

    registry.pods.append(({"app.kubernetes.io/name": "slipway-agent"}, agents.behave))
    registry.actions |= {"kill_agents": agents.kill, "build_image": _build_image}
    registry.fault_kinds["agent-down"] = "the node's agent is killed, and does not start until the fault is cleared"
    registry.fault_kinds["agent-image"] = "new agent pods cannot pull their image; --step has its full name"
    registry.on_fault["agent-down"] = take_down


async def _build_image(world: World, source: dict[str, str]) -> str:
    """Returns the name of an image whose agents run another checkout's code."""
    image = f"slipway-agent:{digest(source)}"
    world.state.setdefault("agent-images", {})[image] = source
    return image


def _has_own_process(world: World) -> bool:
    fleet = world.fleet
    return fleet.agents == "processes" or (fleet.agents == "auto" and fleet.size <= _MOST_NODES_WITH_PROCESSES)


def _volumes(pod: Pod) -> Path:
    return pod.world.home.state / "volumes" / pod.uid


async def _mount_bundle(pod: Pod) -> None:
    world, name = pod.world, bundle_in(pod.object)
    while not (config_map := await world.persist(lambda: world.kube.get(CONFIG_MAP, name, pod.namespace))):
        await pod.report("Pending", states={"agent": waiting("ContainerCreating")})
        await asyncio.sleep(1)
    project_config_map(_volumes(pod) / FOLDER.lstrip("/"), config_map)


def _source_of(pod: Pod) -> dict[str, str]:
    return dict(pod.world.state.get("agent-images", {}).get(pod.object["spec"]["containers"][0]["image"], {}))


def _write_shim(pod: Pod) -> Path:
    shim = pod.world.home.state / "shims" / pod.machine.name / "nsenter"
    if not shim.exists():
        port = str(pod.world.home.settings.ports.machines)
        command = shlex.join([sys.executable, "-I", "-S", nsenter.__file__, port, pod.machine.name])
        shim.parent.mkdir(parents=True, exist_ok=True)
        shim.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        shim.chmod(0o755)
    return shim.parent


async def _launch(world: World, name: str, argv: Sequence[str], env: Mapping[str, str]) -> asyncio.subprocess.Process:
    with world.home.log(_SHARED).open("ab") as log:
        process = await asyncio.create_subprocess_exec(
            *argv, env=environment(env), stdin=asyncio.subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
        )
    Processes(world.home).record(name, process.pid)
    return process
