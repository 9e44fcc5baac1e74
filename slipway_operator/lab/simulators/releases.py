"""A release mirror that has every version of kubeadm, kubelet and kubectl."""

import hashlib
from functools import partial

from aiohttp import web

from slipway_operator.lab.machines.binaries import RELEASED, binary
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.simulators._kubeadm_output import images_of
from slipway_operator.lab.versions import parse_version

ORDER = 0
_ROUTE = r"/release/{version:v\d+\.\d+\.\d+}/bin/linux/{arch:amd64|arm64|ppc64le|s390x}/{file}"
_LATEST_PATCH = {31: 14, 32: 11, 33: 7, 34: 3}


def register(registry: Registry) -> None:
    registry.routes.append(lambda world: web.get(_ROUTE, partial(_download, world)))
    registry.routes.append(lambda world: web.get(r"/release/stable-1.{minor:\d+}.txt", partial(_latest, world)))
    registry.actions["release"] = _release
    registry.fault_kinds |= {
        "missing-file": "the release mirror answers 404; --step has a version, a binary's name, both, or `stable`",
        "bad-checksum": "the release mirror serves a damaged binary; --step as for missing-file",
    }


async def _release(world: World, version: str) -> None:
    """Makes a version the newest of its minor."""
    world.state.setdefault("releases", {})[parse_version(version).minor] = version


async def _latest(world: World, request: web.Request) -> web.Response:
    if world.faults.take("missing-file", None, ["stable"]):
        raise web.HTTPNotFound
    minor = int(request.match_info["minor"])
    usual = f"v1.{minor}.{_LATEST_PATCH.get(minor, 1)}"
    return web.Response(text=world.state.get("releases", {}).get(minor, usual))


async def _download(world: World, request: web.Request) -> web.Response:
    version, file = request.match_info["version"], request.match_info["file"]
    name = file.removesuffix(".sha256")
    if name not in RELEASED or world.faults.take("missing-file", None, [version, name]):
        raise web.HTTPNotFound
    content = binary(name, version)
    if name == "kubeadm":  # `slipway mirror` runs it outside any machine.
        images = " ".join(images_of(parse_version(version)).values())
        content = f'#!/bin/sh\n[ "$1 $2 $3" = "config images list" ] && printf "%s\\n" {images}\n# '.encode() + content
    if file != name:
        return web.Response(text=hashlib.sha256(content).hexdigest())
    return web.Response(body=content[:-4] if world.faults.take("bad-checksum", None, [version, name]) else content)
