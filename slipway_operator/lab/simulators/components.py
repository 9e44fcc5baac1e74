"""What a node can ask of its control plane's containers: their probes, and `crictl exec`."""

import hashlib
from functools import partial

from aiohttp import web

from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.simulators import static_pods


def register(registry: Registry) -> None:
    otherwise = registry.programs["crictl"]

    async def crictl(call: Call) -> None:
        match call.args:
            case ["ps", *rest]:
                _list(call, parse_flags(rest, switches=["--quiet"], options=["--label"]).items("--label"))
            case ["exec", container, *argv]:
                _execute(call, container, argv)
            case _:
                await otherwise(call)

    registry.programs["crictl"] = crictl
    registry.routes.append(lambda world: web.get("/static-pod/{node}/{component}", partial(_probe, world)))


async def _probe(world: World, request: web.Request) -> web.Response:
    machine = world.machines.get(request.match_info["node"])
    if machine is None or not static_pods.is_running(machine, request.match_info["component"]):
        raise web.HTTPBadGateway
    return web.Response(text="ok")


def _running(call: Call) -> dict[str, tuple[str, str]]:
    """Each container's name and its pod's uid, by its id."""
    uids = static_pods.uids(call.machine)
    running = [(name, uid) for name, uid in uids.items() if static_pods.is_running(call.machine, name)]
    return {hashlib.sha256(uid.encode()).hexdigest(): (name, uid) for name, uid in running}


def _list(call: Call, labels: list[str]) -> None:
    for container, (name, uid) in _running(call).items():
        if {*labels} <= {f"io.kubernetes.pod.uid={uid}", f"io.kubernetes.container.name={name}"}:
            call.print(container)


def _execute(call: Call, container: str, argv: list[str]) -> None:
    name, _ = _running(call).get(container, ("", ""))
    if argv[:1] != [name] or "--version" not in argv:
        raise Exit("the simulated crictl runs only a container's own program, with --version")
    if refusal := static_pods.refusal(argv):
        raise Exit(f"{refusal}\nexecing command in container: command terminated with exit code 1")
    call.print(f"Kubernetes {static_pods.version_of(call.machine)}")
