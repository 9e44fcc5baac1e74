"""The kubelet's two sources of pods: the folder of manifests, and the API server."""

import asyncio
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import yaml

from labs.real.node.runtime import HASH, RunningPod, Runtime
from slipway_operator.core.kinds import CONFIG_MAP, NODE, POD, SERVICE_ACCOUNT
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig, digest, is_deleting, is_true, name_of
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.watch import watch_objects
from slipway_operator.lab.machines.containers import project_account, project_config_map

_MIRROR = "kubernetes.io/config.mirror"


class StaticPods:
    def __init__(self, node: str, folder: Path, runtime: Runtime) -> None:
        self._node = node
        self._folder = folder
        self._runtime = runtime

    async def follow(self) -> None:
        running = self._runtime.static
        while True:
            wanted = self._read()
            for name, each in list(running.items()):
                if (wanted.get(name) != each.pod or each.stopping) and each.stop():
                    del running[name]
            for name in wanted.keys() - running.keys():
                running[name] = RunningPod(self._runtime, wanted[name])
            await asyncio.sleep(0.25)

    def _read(self) -> dict[str, Json]:
        pods = []
        for file in self._folder.glob("[!.]*"):
            with suppress(OSError, yaml.YAMLError, LookupError, TypeError):  # It is being written or moved.
                pods.append(_static_pod(file.read_text(), self._node))
        return {name_of(pod): pod for pod in pods}


@lru_cache
def _static_pod(manifest: str, node: str) -> Json:
    """kubeadm watches the hash to learn that the kubelet has taken up a new manifest."""
    pod: Json = yaml.safe_load(manifest)
    marks = dict.fromkeys((HASH, _MIRROR), digest([pod, node], 32)) | {"kubernetes.io/config.source": "file"}
    pod["metadata"] |= {"name": f"{name_of(pod)}-{node}", "annotations": annotations_of(pod) | marks}
    pod["spec"] |= {"nodeName": node, "tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}
    return pod


class ApiPods:
    def __init__(self, kube: Kube, node: str, runtime: Runtime) -> None:
        self._kube = kube
        self._node = node
        self._runtime = runtime
        self._seen: dict[str, Json] = {}
        self._listed = False

    async def watch(self) -> None:
        async for event, pod in watch_objects(self._kube, POD, fields=f"spec.nodeName={self._node}"):
            if event in ("LISTING", "LISTED"):
                self._listed = event == "LISTED"
                self._seen = self._seen if self._listed else {}
            elif event == "DELETED":
                self._seen.pop(pod["metadata"]["uid"], None)
            elif event != "BROKEN":
                self._seen[pod["metadata"]["uid"]] = pod

    async def sync(self) -> None:
        if not self._listed:
            return
        seen, scheduled = dict(self._seen), self._runtime.scheduled
        for uid in scheduled.keys() - seen.keys():
            if scheduled[uid].stop():
                del scheduled[uid]
        for pod in seen.values():
            await (self._sync_mirror(pod) if _MIRROR in annotations_of(pod) else self._sync_scheduled(pod))
        for name in self._runtime.static.keys() - set(map(name_of, self._seen.values())):
            await self._create_mirror(name)

    async def _sync_mirror(self, mirror: Json) -> None:
        running = self._runtime.static.get(name_of(mirror))
        if running and annotations_of(running.pod)[HASH] == annotations_of(mirror)[HASH] and not is_deleting(mirror):
            await self._report(mirror, running)
        else:
            await self._remove(mirror)

    async def _create_mirror(self, name: str) -> None:
        uid = dig(await self._kube.get(NODE, self._node), "metadata", "uid")
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._node, "uid": uid, "controller": True}
        if running := self._runtime.static.get(name):
            metadata = running.pod["metadata"] | {"ownerReferences": [owner]}
            await self._sync_mirror(await self._kube.ensure(POD, running.pod | {"metadata": metadata}))

    async def _sync_scheduled(self, pod: Json) -> None:
        uid, scheduled = pod["metadata"]["uid"], self._runtime.scheduled
        if is_deleting(pod):
            if uid not in scheduled or scheduled[uid].stop():
                await self._remove(pod)
            return
        if uid not in scheduled:
            folder = Path("/var/lib/kubelet/pods", uid)
            if not all([await self._project(pod, volume, folder) for volume in pod["spec"].get("volumes", ())]):
                return
            scheduled[uid] = RunningPod(self._runtime, pod, folder)
        await self._report(pod, scheduled[uid])

    async def _project(self, pod: Json, volume: Json, folder: Path) -> bool:
        """False while its ConfigMap is missing."""
        meta, folder = pod["metadata"], folder / volume["name"]
        if "configMap" in volume:
            config_map = await self._kube.get(CONFIG_MAP, volume["configMap"]["name"], meta["namespace"])
            project_config_map(folder, config_map or {})
            return bool(config_map or volume["configMap"].get("optional"))
        if "projected" in volume:
            bound_to = {"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"]}
            path = path_of(SERVICE_ACCOUNT, meta["namespace"], pod["spec"]["serviceAccountName"], "token")
            request = {"spec": {"boundObjectRef": bound_to, "expirationSeconds": 86400}}
            token = (await self._kube.request("POST", path, body=request))["status"]["token"]
            project_account(folder, meta["namespace"], token, Path("/etc/kubernetes/pki/ca.crt"))
        return True

    async def _report(self, pod: Json, running: RunningPod) -> None:
        wanted = {"status": running.status() | {"startTime": pod["metadata"]["creationTimestamp"]}}
        if _gist(wanted) != _gist(pod):
            meta = pod["metadata"]
            path = path_of(POD, meta["namespace"], meta["name"], "status")
            patch = wanted | {"metadata": {"uid": meta["uid"]}}
            headers = {"Content-Type": "application/strategic-merge-patch+json"}
            await self._kube.request("PATCH", path, body=patch, headers=headers)

    async def _remove(self, pod: Json) -> None:
        meta = pod["metadata"]
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta["uid"]}}
        try:
            await self._kube.request("DELETE", path_of(POD, meta["namespace"], meta["name"]), body=options)
        except KubeError as error:
            # An API server that has just started tells a node 404 for pods that exist, so only the watch is believed.
            if error.code not in (404, 409):
                raise


def _gist(pod: Json) -> object:
    containers = dig(pod, "status", "containerStatuses", default=[{}])
    state = containers[0].get("state", {})
    return dig(pod, "status", "phase"), is_true(pod, "Ready"), containers[0].get("containerID"), state.get("waiting")
