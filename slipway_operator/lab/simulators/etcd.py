"""Each control plane's etcd member, as its agent reaches it. The data of all of them is the lab's one real etcd."""

from functools import partial

import aiohttp
from aiohttp import web

from slipway_operator.lab.machines.machine import Machine
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.simulators import static_pods

ORDER = 0
_EXTERNAL_VERSION = "3.5.22"


def register(registry: Registry) -> None:
    registry.routes.append(lambda world: web.route("*", "/etcd/{node}/{path:.+}", partial(_answer, world)))
    registry.fault_kinds["etcd-no-gateway"] = "etcd answers 404 under /v3, as it does without enable-grpc-gateway"


def url_of(machine: Machine) -> str:
    return f"http://127.0.0.1:{machine.world.home.settings.ports.machines}/etcd/{machine.name}"


async def _answer(world: World, request: web.Request) -> web.StreamResponse:
    machine, path = world.machines.get(request.match_info["node"]), request.match_info["path"]
    if machine is None or not static_pods.is_running(machine, "etcd"):
        raise web.HTTPBadGateway
    if path == "version":
        tag = static_pods.running_image(machine, "etcd").rpartition(":")[2]
        return web.json_response({"etcdserver": tag.removeprefix("v").partition("-")[0] or _EXTERNAL_VERSION})
    if path == "health":
        if static_pods.has_quorum(world):
            return web.json_response({"health": "true", "reason": ""})
        return web.json_response({"health": "false", "reason": "RAFT NO LEADER"}, status=503)
    if world.faults.take("etcd-no-gateway", machine.name):
        raise web.HTTPNotFound
    if path == "v3/cluster/member/list":
        peer = {"peerURLs": [f"http://127.0.0.1:{world.home.settings.ports.etcd_peer}"]}
        members = [{"name": each.name, "clientURLs": [url_of(each)], **peer} for each in world.control_planes]
        return web.json_response({"members": members})
    real = f"http://127.0.0.1:{world.home.settings.ports.etcd}/{path}"
    async with aiohttp.request("POST", real, data=await request.read()) as answer:
        return web.Response(status=answer.status, body=await answer.read())
