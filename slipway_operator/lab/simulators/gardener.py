"""What a Shoot's nodes need for gVisor: runsc, a release mirror and installer pods."""

import asyncio
import hashlib
import json
from collections.abc import Sequence
from functools import partial

from aiohttp import web

from slipway_operator.activities.gardener.installer import INSTALLER_LABELS
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.main import perform_once
from slipway_operator.lab.machines.binaries import binary
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit
from slipway_operator.lab.machines.pods import Pod, running, serve, terminated
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World

_ROUTE = "/gvisor/{arch:x86_64|aarch64}/{name:runsc|containerd-shim-runsc-v1}{suffix:(\\.sha512)?}"
_RUNSC_FLAGS = ["--net-raw", "--debug", "--debug-log", "--nvproxy", "--panic-signal"]


def register(registry: Registry) -> None:
    registry.programs["runsc"] = _runsc
    registry.probes.append("runsc")
    registry.routes.append(lambda world: web.get(_ROUTE, partial(_download, world)))
    registry.pods.append((INSTALLER_LABELS, _installer))


async def _runsc(call: Call) -> None:
    if not parse_flags(call.args, options=_RUNSC_FLAGS, switches=["--version"]).on("--version"):
        raise Exit("The simulated runsc knows only --version.")
    call.print(f"runsc version {call.version}")


async def _download(world: World, request: web.Request) -> web.Response:
    name = request.match_info["name"]
    content = binary(name, "v0.1.0")
    if world.faults.take("missing-file", None, [name]):
        raise web.HTTPNotFound
    if request.match_info["suffix"]:
        return web.Response(text=f"{hashlib.sha512(content).hexdigest()}  {name}\n")
    return web.Response(body=content[:-4] if world.faults.take("bad-checksum", None, [name]) else content)


async def _installer(pod: Pod) -> None:
    """Runs the init container's real code against the machine, again after each failure, as the kubelet would."""
    world, (container,) = pod.world, pod.object["spec"]["initContainers"]
    name, flags = container["name"], parse_flags(container["args"], options=["--action", "--arguments", "--step"])
    # The machines have no network but the lab's own mirror.
    arguments = json.loads(flags.value("--arguments")) | {"releaseUrl": f"{world.home.machines_url}/gvisor"}
    step = flags.value("--step").replace("$(POD_UID)", pod.uid)

    async def execute(argv: Sequence[str]) -> Finished:
        return Finished(*await asyncio.shield(world.spawn(pod.machine.execute(argv))))

    await pod.report("Pending", states={name: running()})
    while True:
        code, report = await perform_once(Host(pod.machine.root, execute), flags.value("--action"), arguments, step)
        pod.log(name, report)
        if code == 0:
            break
        await pod.report("Pending", states={name: {"terminated": terminated(code)["terminated"] | {"message": report}}})
        await asyncio.sleep(max(1, 10 * world.fleet.pace))
    await serve(pod)
