"""The kubelet as a service: it registers its Node, renews its lease, and comes back from a restart or does not."""

import asyncio
import hashlib
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from slipway_operator.activities.kubeadm.cluster import mapping_in
from slipway_operator.core.kinds import LEASE, NODE
from slipway_operator.core.model import Json
from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines.binaries import RELEASED, binary
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit, Machine
from slipway_operator.lab.machines.pods import now
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World, in_parallel
from slipway_operator.lab.simulators import _real_programs as real
from slipway_operator.lab.simulators import ailments, static_pods
from slipway_operator.lab.versions import Version

ORDER = 0
CONFIG = "/var/lib/kubelet/config.yaml"
FLAGS = "/var/lib/kubelet/kubeadm-flags.env"
_RUNNING_BINARY = "/run/lab/kubelet"
_CPU_CHECKPOINT = "/var/lib/kubelet/cpu_manager_state"
_EVICTION_SIGNALS = ("memory.", "allocatableMemory.", "nodefs.", "imagefs.", "containerfs.", "pid.")
_MOST_NODES_WITH_LEASES = 100
# The minor in which each flag stopped being accepted.
_REMOVED_FLAGS = {
    "--network-plugin": 24,
    "--cni-conf-dir": 24,
    "--container-runtime": 27,
    "--keep-terminated-pod-volumes": 31,
    "--pod-infra-container-image": 35,
}


@dataclass
class Service:
    version: Version
    state: str = "active"
    journal: list[str] = field(default_factory=lambda: ["Started kubelet.service."])
    change: asyncio.Task[None] | None = None
    # systemd's NRestarts: how often it has started the kubelet again since a person or a boot last did.
    restarts: int = 0
    missing: bool = False


def register(registry: Registry) -> None:
    registry.files.append(_write_files)
    registry.on_join.append(_register_node)
    registry.controllers.append(_renew_leases)
    registry.programs |= {"kubelet": _kubelet, "kubectl": _kubectl}
    registry.routes.append(lambda _: web.get("/healthz", _healthz))
    registry.probes += ["kubelet --version", "kubectl version", "kubelet .*--exit-on-lock-contention"]
    registry.fault_kinds["never-ready"] = "after a restart the kubelet keeps crashing, with --output in its journal"
    registry.fault_kinds["kubelet-down"] = "the node's kubelet stops now, and its Node turns Unknown"
    registry.on_fault["kubelet-down"] = _take_down


async def _healthz(_: web.Request) -> web.Response:
    """All machines share this port, so only systemd's view of a kubelet shows that it is down."""
    return web.Response(text="ok")


def service_of(machine: Machine) -> Service:
    service: Service = machine.state.setdefault("kubelet", Service(machine.first_version))
    return service


def _write_files(machine: Machine) -> None:
    for name in RELEASED:
        machine.install(name, machine.first_version)
    head = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\ncgroupDriver: systemd\n"
    machine.write(CONFIG, f"{head}healthzPort: {machine.world.home.settings.ports.machines}\n")
    machine.write(FLAGS, 'KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=unix:///run/containerd/containerd.sock"\n')
    machine.write("/etc/kubernetes/kubelet.conf", "apiVersion: v1\nkind: Config\n", 0o600)
    machine.write("/proc/sys/kernel/random/boot_id", f"{machine.boot_id}\n")
    machine.path(static_pods.MANIFESTS).mkdir(exist_ok=True)
    _hold_binary(machine)
    _write_checkpoint(machine)


def _config(machine: Machine, file: str = CONFIG) -> Json:
    return mapping_in(machine.path(file).read_text())


def _write_checkpoint(machine: Machine) -> None:
    machine.write(_CPU_CHECKPOINT, json.dumps({"policyName": _config(machine).get("cpuManagerPolicy", "none")}))


def _hold_binary(machine: Machine) -> None:
    """A second link to the running binary shows later whether someone wrote into it instead of replacing it."""
    link = machine.path(_RUNNING_BINARY)
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.hardlink_to(machine.path("/usr/bin/kubelet"))


async def _register_node(machine: Machine) -> None:
    world = machine.world
    labels = {
        "kubernetes.io/hostname": machine.name,
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/os": "linux",
        "beta.kubernetes.io/arch": "amd64",
        "topology.kubernetes.io/zone": machine.zone,
    }
    taints = []
    if machine.control_plane:
        labels["node-role.kubernetes.io/control-plane"] = ""
        labels["node.kubernetes.io/exclude-from-external-load-balancers"] = ""
        if machine.first_version.minor < 24:
            labels["node-role.kubernetes.io/master"] = ""
        taints = [{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]
    capacity = {"cpu": "16", "memory": "64Gi", "ephemeral-storage": "100Gi", "pods": str(ailments.MOST_PODS)}
    status = {
        "capacity": capacity,
        "allocatable": capacity,
        "conditions": [*(ailments.condition(name, False) for name in ailments.PRESSURES), _readiness(True)],
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}, {"type": "Hostname", "address": machine.name}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": world.home.settings.ports.kubelet}},
        "nodeInfo": {
            "architecture": "amd64",
            "operatingSystem": "linux",
            "osImage": "Slipway lab",
            "kernelVersion": "6.12.0",
            "containerRuntimeVersion": "containerd://2.1.4",
            "kubeletVersion": str(machine.first_version),
            "bootID": machine.boot_id,
            "machineID": hashlib.sha256(machine.name.encode()).hexdigest()[:32],
        },
    }
    await world.create(NODE, NODE.new(machine.name, labels=labels) | {"spec": {"taints": taints}, "status": status})


def _readiness(ready: bool) -> Json:
    status, reason, message = (
        ("True", "KubeletReady", "kubelet is posting ready status")
        if ready
        else ("Unknown", "NodeStatusUnknown", "Kubelet stopped posting node status.")
    )
    times = {"lastHeartbeatTime": now(), "lastTransitionTime": now()}
    return {"type": "Ready", "status": status, "reason": reason, "message": message, **times}


async def _renew_leases(world: World) -> None:
    async def renew(machine: Machine) -> None:
        if machine.kubelet_up.is_set():
            renewed = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
            spec = {"holderIdentity": machine.name, "leaseDurationSeconds": 40, "renewTime": renewed}
            lease = LEASE.new(machine.name, "kube-node-lease") | {"spec": spec}
            await world.persist(lambda: world.kube.apply(LEASE, lease, manager="kubelet"))

    while len(world.machines) <= _MOST_NODES_WITH_LEASES:
        await in_parallel(renew, list(world.machines.values()))
        await asyncio.sleep(10)


def restart(machine: Machine) -> None:
    """Returns at once, as systemctl does. The Node reads as it did before until the new process reports."""
    service, held = service_of(machine), machine.path(_RUNNING_BINARY)
    if service.state == "active" and held.read_bytes() != binary("kubelet", service.version):
        raise Exit("/usr/bin/kubelet: Text file busy. It was written to while running; write beside it and rename.")
    _halt(machine, "activating")
    service.restarts = 0
    fault = machine.world.faults.take("never-ready", machine.name, ["systemctl", "restart", "kubelet"])
    service.change = machine.world.spawn(_start(machine, fault))


def stop(machine: Machine) -> None:
    _halt(machine, "inactive")
    service_of(machine).change = machine.world.spawn(_go_missing(machine))


def _halt(machine: Machine, state: str) -> None:
    service = service_of(machine)
    if service.change:
        service.change.cancel()
    service.state = state
    service.journal.append("Stopped kubelet.service.")
    machine.kubelet_up.clear()


async def _start(machine: Machine, fault: Fault | None) -> None:
    service, crashed = service_of(machine), False
    while isinstance(outcome := _try_to_start(machine, fault), str):
        if not crashed:
            crashed = True
            service.journal += [*outcome.splitlines(), "kubelet.service: Main process exited, status=1/FAILURE"]
            await _go_missing(machine)
        await asyncio.sleep(0.25)  # systemd keeps restarting it, so it recovers when the cause is gone.
        service.restarts += 1
    await come_up(machine, outcome, after=1)


def _try_to_start(machine: Machine, fault: Fault | None) -> Version | str:
    """The version that runs, or why none does."""
    if fault and not fault.cleared.is_set():
        return fault.output or '"command failed" err="failed to run Kubelet: injected fault"'
    try:
        name, version = machine.load("/usr/bin/kubelet")
    except Exit as end:
        return f"kubelet.service: {end}"
    if name != "kubelet" or version is None:
        return f"kubelet.service: /usr/bin/kubelet is really {name}"
    if not machine.path(CONFIG).exists():
        return f'"command failed" err="failed to load kubelet config file, path: {CONFIG}"'
    flags = machine.path(FLAGS).read_text() if machine.path(FLAGS).exists() else ""
    if refusal := _refusal(flags, version) or _invalid(_config(machine)) or _fails_later(machine):
        return refusal
    oldest = min(map(static_pods.version_of, machine.world.control_planes), default=version)
    if version.minor > oldest.minor:
        return f'"command failed" err="kubelet {version} is newer than an API server at {oldest}"'
    return version


def _refusal(flags: str, version: Version) -> str:
    removed = (flag for flag in re.findall(r"--[\w-]+", flags) if version.minor >= _REMOVED_FLAGS.get(flag, 1000))
    return next((f'"command failed" err="failed to parse kubelet flag: unknown flag: {flag}"' for flag in removed), "")


def _invalid(config: Json) -> str:
    if str(config.get("maxPods")).startswith("-"):
        why = f"invalid configuration: maxPods (--max-pods) {config['maxPods']} must not be a negative number"
        return f'"command failed" err="failed to validate kubelet configuration, error: {why}, path: &TypeMeta{{}}"'
    return ""


def _fails_later(machine: Machine) -> str:
    """What a real kubelet finds only after it has validated its configuration."""
    config = _config(machine)
    for signal in config.get("evictionHard") or ():
        if not signal.startswith(_EVICTION_SIGNALS):
            return f'"command failed" err="failed to run Kubelet: unsupported eviction signal {signal}"'
    policy = config.get("cpuManagerPolicy", "none")
    if machine.path(_CPU_CHECKPOINT).exists() and _config(machine, _CPU_CHECKPOINT)["policyName"] != policy:
        return f'"Failed to start ContainerManager" err="configured policy {policy} differs from state checkpoint"'
    return ""


async def come_up(machine: Machine, version: Version, *, after: float = 0) -> None:
    """Runs the binary on disk, and reports it to the cluster so many paces later."""
    service = service_of(machine)
    _hold_binary(machine)
    _write_checkpoint(machine)
    service.state, service.version = "active", version
    service.journal += ["Started kubelet.service.", f'"Kubelet version" kubeletVersion="{version}"']
    await machine.world.pause(after)
    await ailments.afflict(machine)
    if service.missing:
        service.missing = False
        machine.world.note("up", node=machine.name, name="kubelet", cause="fault")
    status = {"conditions": [_readiness(True)], "nodeInfo": {"kubeletVersion": str(version)}}
    await machine.world.patch(NODE, machine.name, {"status": status}, status=True)
    machine.kubelet_up.set()


async def _go_missing(machine: Machine) -> None:
    await machine.world.pause()
    await machine.world.patch(NODE, machine.name, {"status": {"conditions": [_readiness(False)]}}, status=True)
    if not service_of(machine).missing:
        service_of(machine).missing = True
        machine.world.note("down", node=machine.name, name="kubelet", cause="fault")


def _take_down(world: World, fault: Fault) -> None:
    async def restart_when_cleared(machine: Machine) -> None:
        await fault.cleared.wait()
        restart(machine)

    for machine in world.struck_by(fault):
        fault.struck += 1
        stop(machine)
        world.spawn(restart_when_cleared(machine))


async def _validate(call: Call) -> None:
    """Asked to exit on a lock that it has not been given, a kubelet ends just after its validation."""
    config = _config(call.machine, [word for word in call.args if word.startswith("--config=")][-1].partition("=")[2])
    if unknown := re.search(r'unknown field "(.+?)"', await real.validate(call.machine, [config])):
        call.print(f'"Using lenient decoding" err="strict decoding error: unknown field \\"{unknown[1]}\\""')
    stop = '"command failed" err="failed to run Kubelet: cannot exit on lock file contention: no lock file specified"'
    raise Exit(_invalid(config) or stop)


async def _kubelet(call: Call) -> None:
    if {"--exit-on-lock-contention", "--lock-file="} <= {*call.args}:
        await _validate(call)
    if "--version" not in call.args or call.version is None:
        raise Exit("the simulated kubelet runs only as a service")
    if refusal := _refusal(" ".join(call.args), call.version):
        raise Exit(refusal)
    call.print(f"Kubernetes {call.version}")


async def _kubectl(call: Call) -> None:
    flags = parse_flags(call.args, switches=["--client"])
    if flags.words != ["version"] or not flags.on("--client"):
        raise Exit("the simulated kubectl knows only: version --client")
    call.print(f"Client Version: {call.version}")
