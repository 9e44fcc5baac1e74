"""`python -m lab.machines DIR`: serves the simulators' actions and routes, and runs their services."""

import asyncio
import contextlib
import resource
import sys
from pathlib import Path

from aiohttp import web

from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.machines.registry import Registry, discover
from slipway_operator.lab.machines.serving import listen
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.processes import Processes, identity
from slipway_operator.lab.settings import Home


def application(world: World, registry: Registry) -> web.Application:
    async def act(request: web.Request) -> web.Response:
        action = registry.actions.get(request.match_info["name"])
        try:
            if action is None:
                raise LabError(f"No simulator has an action named {request.match_info['name']}.")
            return web.json_response(await action(world, **await request.json()))
        except (LabError, ValueError) as error:
            return web.Response(status=400, text=str(error))

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    app = web.Application()
    app.add_routes([web.post("/actions/{name}", act), web.get("/readyz", ready)])
    app.add_routes(route(world) for route in registry.routes)
    return app


async def outlive(owner_pid: int | None) -> None:
    if owner_pid is None:
        await asyncio.Future()
    elif owner := identity(owner_pid):
        while identity(owner_pid) == owner:  # noqa: ASYNC110  There is no portable event for another's exit.
            await asyncio.sleep(2)


async def main(home: Home) -> None:
    async with Kube(from_environment(str(home.kubeconfig())), silence=300) as kube, asyncio.TaskGroup() as group:
        registry = discover()
        world = World(home, kube)
        services = [group.create_task(service(world)) for service in registry.services]
        await listen(application(world, registry), home.settings.ports.machines)
        await outlive(home.settings.owner_pid)
        await world.clear()
        Processes(home).stop_all(spare="machines")
        for task in services:
            task.cancel()


if __name__ == "__main__":
    # A large fleet has a connection or two for each agent. The agents' process inherits this limit.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(main(Home(Path(sys.argv[1]))))
