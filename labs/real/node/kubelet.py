"""Stands in for the kubelet: it runs static pods without the API server, and keeps its Node and its pods' status."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path

import yaml
from aiohttp import web

from labs.real.layout import KUBELET_CONFIG_IN_USE
from labs.real.node.bootstrap import bootstrap
from labs.real.node.pods import ApiPods, StaticPods
from labs.real.node.runtime import Runtime
from slipway_operator.core.kinds import LEASE, NODE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, is_true
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError
from slipway_operator.lab.machines.pods import now

_CONDITIONS = {"MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False", "Ready": "True"}


class Kubelet:
    def __init__(self, name: str, address: str, version: str, flags: Mapping[str, str], runtime: Runtime) -> None:
        self._name = name
        self._address = address
        self._version = version
        self._runtime = runtime
        self._config = yaml.safe_load(Path(flags["--config"]).read_text())
        Path(KUBELET_CONFIG_IN_USE).write_text(yaml.safe_dump(self._config))
        self._kubeconfig = Path(flags["--kubeconfig"])
        self._bootstrap_kubeconfig = Path(flags["--bootstrap-kubeconfig"])

    async def run(self) -> None:
        app = web.Application()
        app.router.add_get("/healthz", _healthz)
        health = web.AppRunner(app, access_log=None, shutdown_timeout=0)
        await health.setup()
        try:
            await web.TCPSite(health, self._config["healthzBindAddress"], self._config["healthzPort"]).start()
            async with asyncio.TaskGroup() as group:
                group.create_task(StaticPods(self._name, Path(self._config["staticPodPath"]), self._runtime).follow())
                group.create_task(self._report())
        finally:
            await health.cleanup()

    async def _report(self) -> None:
        if not self._kubeconfig.exists():
            await _persist(lambda: bootstrap(self._name, self._bootstrap_kubeconfig, self._kubeconfig))
        async with Kube(from_environment(str(self._kubeconfig))) as kube, asyncio.TaskGroup() as group:
            await _persist(lambda: self._heartbeat(kube))
            pods = ApiPods(kube, self._name, self._runtime)
            group.create_task(pods.watch())
            group.create_task(_repeat(pods.sync, every=0.25))
            group.create_task(_repeat(lambda: self._heartbeat(kube), every=10))

    async def _heartbeat(self, kube: Kube) -> None:
        node = await kube.get(NODE, self._name) or await kube.create(NODE, self._new_node())
        if not is_true(node, "Ready") or dig(node, "status", "nodeInfo", "kubeletVersion") != self._version:
            await kube.patch(NODE, node, {"status": self._status()}, subresource="status")
        renewed = datetime.now(UTC).isoformat(timespec="microseconds")
        spec = {"holderIdentity": self._name, "leaseDurationSeconds": 40, "renewTime": renewed}
        await kube.apply(LEASE, LEASE.new(self._name, "kube-node-lease") | {"spec": spec}, manager="kubelet")

    def _new_node(self) -> Json:
        labels = {"kubernetes.io/hostname": self._name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
        return NODE.new(self._name, labels=labels) | {"status": self._status()}

    def _status(self) -> Json:
        capacity = {"cpu": "4", "memory": "16Gi", "pods": "110"}
        times = {"lastHeartbeatTime": now(), "lastTransitionTime": now()}
        return {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": kind, "status": status, **times} for kind, status in _CONDITIONS.items()],
            "addresses": [{"type": "InternalIP", "address": self._address}],
            "nodeInfo": {
                "architecture": "amd64",
                "operatingSystem": "linux",
                "kubeletVersion": self._version,
                "bootID": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            },
        }


async def _healthz(_: web.Request) -> web.Response:
    return web.Response(text="ok")


async def _persist(call: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            return await call()
        except KubeError as error:
            logging.info("kubelet: %s", error)
            await asyncio.sleep(0.5)


async def _repeat(call: Callable[[], Awaitable[None]], *, every: float) -> None:
    while True:
        await _persist(call)
        await asyncio.sleep(every)
