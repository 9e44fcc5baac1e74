"""Control-plane pods follow the manifests on the machine, and appear in the cluster as mirror pods.

Only a manifest that changes, or goes away and comes back, gives new containers. Deleting the mirror pod does not.
"""

import asyncio
import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import yaml

from slipway_operator.core.kinds import NODE, POD
from slipway_operator.core.model import Json
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.kube.client import path_of
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines.machine import Machine
from slipway_operator.lab.machines.pods import now, pod_status
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.versions import Version, parse_version

ORDER = 1  # After the kubelet: a mirror pod needs its Node.
MANIFESTS = "/etc/kubernetes/manifests"
MIRROR = "kubernetes.io/config.mirror"
COMPONENTS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")


@dataclass
class _StaticPod:
    text: str
    container_ids: dict[str, str] = field(default_factory=dict)
    mirror: Json | None = None
    crashing: bool = False

    @cached_property
    def container(self) -> Json:
        return dict(yaml.safe_load(self.text)["spec"]["containers"][0])


@dataclass
class _Folder:
    version: Version
    pods: dict[str, _StaticPod] = field(default_factory=dict)
    # How many causes keep each component from running.
    stopped: Counter[str] = field(default_factory=Counter)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


def register(registry: Registry) -> None:
    registry.on_join.append(sync)
    registry.controllers.append(_follow_manifests)
    registry.fault_kinds |= {
        "static-pod-down": "a control plane's --step (etcd by default) stops now, while its Node stays Ready",
        "static-pod-stuck": "a control plane's --step (etcd by default) stays down after a reboot, until cleared",
        "image-crashes": "a static pod crashes for as long as its manifest names the image; --step has NAME TAG",
    }
    registry.on_fault["static-pod-down"] = _take_down


def _folder(machine: Machine) -> _Folder:
    folder: _Folder = machine.state.setdefault("static-pods", _Folder(machine.first_version))
    return folder


def version_of(machine: Machine) -> Version:
    """The tag of a control plane's API server, which is what kubeadm goes by."""
    return _folder(machine).version


def is_running(machine: Machine, component: str) -> bool:
    return not _folder(machine).stopped[component]


def running_image(machine: Machine, component: str) -> str:
    """Of the manifest that the kubelet has taken up."""
    pod = _folder(machine).pods.get(f"{component}.yaml")
    return str(pod.container["image"]) if pod else ""


def uids(machine: Machine) -> dict[str, str]:
    """Of the pods that the kubelet has taken up, by their containers' names."""
    return {pod.container["name"]: _uid(machine, pod) for pod in _folder(machine).pods.values()}


def _uid(machine: Machine, pod: _StaticPod) -> str:
    return hashlib.sha256((machine.name + pod.text).encode()).hexdigest()[:32]


def refusal(command: Iterable[str]) -> str:
    """What a component says before it would act on --version. It knows every name that does not say "no such"."""
    for word in command:
        if word.startswith("--no-such"):
            return f"Error: unknown flag: {word.partition('=')[0]}"
        if gate := re.match(r"--feature-gates=.*\b(NoSuch\w*)", word):
            return f'"command failed" err="unrecognized feature gate: {gate[1]}"'
    return ""


def _cause_of_crash(command: list[str]) -> str:
    """A real API server looks at its admission plugins only when it starts in earnest."""
    for word in command:
        if plugin := re.match(r"--(enable-admission-plugins)=.*\b(NoSuch\w*)", word):
            return f'"command failed" err="{plugin[1]} plugin \\"{plugin[2]}\\" is unknown"'
    return refusal(command)


def _log_start(machine: Machine, pod: _StaticPod, line: str = "Serving") -> None:
    """Each container has a numbered log in its pod's folder, in the runtime's format."""
    name = pod.container["name"]
    folder = f"/var/log/pods/kube-system_{name}-{machine.name}_{_uid(machine, pod)}/{name}"
    number = len(list(machine.path(folder).glob("*.log")))
    machine.write(f"{folder}/{number}.log", f"{now()} stderr F {line}\n")
    os.utime(machine.path(f"{folder}/{number}.log"), ns=(time.time_ns(),) * 2)  # A file system's clock is coarse.


async def _crash(machine: Machine, pod: _StaticPod, cause: str) -> None:
    while pod.crashing:
        _log_start(machine, pod, cause)
        await asyncio.sleep(0.5)


def has_quorum(world: World) -> bool:
    return 2 * sum(is_running(machine, "etcd") for machine in world.control_planes) > len(world.control_planes)


def is_serving(world: World) -> bool:
    """Whether the simulated control plane could answer: it has an API server, and most of its etcd members."""
    has_server = any(is_running(machine, "kube-apiserver") for machine in world.control_planes)
    return not world.control_planes or (has_server and has_quorum(world))


def stop(machine: Machine, components: Iterable[str], cause: str) -> None:
    """The cluster learns of this, and of `start`, only from `report`."""
    for component in components if machine.control_plane else ():
        _folder(machine).stopped[component] += 1
        machine.world.note("down", node=machine.name, name=component, cause=cause)


def start(machine: Machine, components: Iterable[str], cause: str) -> None:
    for component in components if machine.control_plane else ():
        _folder(machine).stopped[component] -= 1
        if pod := _folder(machine).pods.get(f"{component}.yaml"):
            pod.container_ids.clear()
            _log_start(machine, pod)
        machine.world.note("up", node=machine.name, name=component, cause=cause)


async def report(machine: Machine) -> None:
    """Makes each mirror pod's readiness true."""
    folder = _folder(machine)
    async with folder.lock:
        await asyncio.gather(*(_report(machine, pod) for pod in folder.pods.values()))


async def keep_down(machine: Machine, fault: Fault, cause: str) -> None:
    components = fault.step.split() or ["etcd"]
    stop(machine, components, cause)
    await report(machine)
    await fault.cleared.wait()
    start(machine, components, cause)
    await report(machine)


def _take_down(world: World, fault: Fault) -> None:
    machines = [machine for machine in world.struck_by(fault) if machine.control_plane]
    if not machines or not set(fault.step.split()) <= set(COMPONENTS):
        world.faults.all.remove(fault)
        raise LabError(f"{fault.kind} needs a control plane, and a --step from: {', '.join(COMPONENTS)}.")
    for machine in machines:
        fault.struck += 1
        world.spawn(keep_down(machine, fault, "fault"))


async def move_to(machine: Machine, manifests: Mapping[str, str]) -> None:
    for component, text in manifests.items():
        machine.write(f"{MANIFESTS}/{component}.yaml", text, 0o600)
    await sync(machine)


async def _follow_manifests(world: World) -> None:
    seen: dict[Machine, object] = {}
    while True:
        for machine in world.control_planes:
            if machine.kubelet_up.is_set() and (stamps := _stamps(machine)) != seen.get(machine):
                seen[machine] = stamps
                world.spawn(sync(machine))
        await asyncio.sleep(0.1)


def _stamps(machine: Machine) -> dict[str, int]:
    try:
        with os.scandir(f"{machine.root}{MANIFESTS}") as entries:
            # Like the kubelet, this skips dot files and nothing else.
            return {each.path: each.stat().st_ctime_ns for each in entries if each.name[0] != "." and each.is_file()}
    except FileNotFoundError:
        return {}


async def sync(machine: Machine) -> None:
    if not machine.control_plane:
        return
    folder, texts = _folder(machine), {}
    for path in _stamps(machine):
        try:
            texts[os.path.basename(path)] = machine.path(f"{MANIFESTS}/{os.path.basename(path)}").read_text()
        except FileNotFoundError:
            continue
    async with folder.lock:
        ended = {file: pod for file, pod in folder.pods.items() if texts.get(file) != pod.text}
        started = {file: _StaticPod(text) for file, text in texts.items() if file in ended or file not in folder.pods}
        folder.pods = {file: pod for file, pod in folder.pods.items() if file not in ended} | started
        for file, pod in ended.items():
            _replace(machine, pod, started.get(file))
        for pod in started.values():
            _run(machine, pod)
        for pod in ended.values():
            if pod.mirror:
                await remove(machine.world, pod.mirror)
        await asyncio.gather(*(_mirror(machine, pod) for pod in started.values()))


def _replace(machine: Machine, old: _StaticPod, new: _StaticPod | None) -> None:
    if old.crashing:
        old.crashing = False
        start(machine, [old.container["name"]], "fault")
    if new:
        name, _, tag = new.container["image"].rpartition("/")[2].partition(":")
        machine.world.note("static-pod", node=machine.name, name=f"{name}:{tag}")
        if machine.world.faults.take("image-crashes", machine.name, [name, tag]):
            new.crashing = True
            stop(machine, [new.container["name"]], "fault")


def _run(machine: Machine, pod: _StaticPod) -> None:
    if tag := re.search(r"/kube-apiserver:(v[\d.]+)", pod.container["image"]):
        _folder(machine).version = parse_version(tag[1])
    cause = _cause_of_crash(list(map(str, pod.container.get("command", ()))))
    if cause and not pod.crashing:
        pod.crashing = True
        stop(machine, [pod.container["name"]], "fault")
        machine.world.spawn(_crash(machine, pod, cause))
    else:
        _log_start(machine, pod, "Error: injected fault" if pod.crashing else "Serving")


async def restore_mirror(machine: Machine, uid: str) -> None:
    """Recreates a mirror pod that someone deleted, around the containers that never stopped."""
    folder = _folder(machine)
    async with folder.lock:
        for pod in folder.pods.values():
            if pod.mirror and pod.mirror["metadata"]["uid"] == uid:
                await _mirror(machine, pod)


async def remove(world: World, pod: Json) -> None:
    """The kubelet's last word on a pod."""
    meta = pod["metadata"]
    options = {"gracePeriodSeconds": 0, "preconditions": {"uid": meta["uid"]}}
    await world.persist(
        lambda: world.kube.request("DELETE", path_of(POD, meta["namespace"], meta["name"]), body=options)
    )


async def _mirror(machine: Machine, pod: _StaticPod) -> None:
    world, manifest = machine.world, yaml.safe_load(pod.text)
    node = await world.persist(lambda: world.kube.get(NODE, machine.name))
    if node is None:
        return
    digest = _uid(machine, pod)
    meta, spec = manifest["metadata"], manifest["spec"]
    meta["name"] += f"-{machine.name}"
    meta.setdefault("annotations", {}).update(
        {MIRROR: digest, "kubernetes.io/config.hash": digest, "kubernetes.io/config.source": "file"}
    )
    owner = {"apiVersion": "v1", "kind": "Node", "name": machine.name, "uid": node["metadata"]["uid"]}
    meta["ownerReferences"] = [owner | {"controller": True}]
    spec |= {"nodeName": machine.name, "tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}
    # A reply that an outage swallowed leaves the pod there all the same.
    pod.mirror = await world.persist(lambda: world.kube.ensure(POD, manifest))
    await _report(machine, pod, startTime=now())


async def _report(machine: Machine, pod: _StaticPod, **more: object) -> None:
    if mirror := pod.mirror:
        ready = is_running(machine, labels_of(mirror).get("component", ""))
        status = pod_status(mirror["spec"], "Running", ready, {}, pod.container_ids) | more
        await machine.world.patch(
            POD, name_of(mirror), {"status": status}, mirror["metadata"]["namespace"], status=True
        )
