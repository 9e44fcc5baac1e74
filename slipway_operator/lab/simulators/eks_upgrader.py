"""EKS Anywhere's upgrader pod and the program in its image. The image's tag says which version it carries."""

import asyncio
import json
import re
import shutil

from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_deleting
from slipway_operator.lab.machines.binaries import binary
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit, Outcome
from slipway_operator.lab.machines.pods import Pod, running, terminated, waiting
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.versions import Version, parse_version

_FOLDER = "/foo/eksa-upgrades"
_BINARIES = f"{_FOLDER}/binaries/kubernetes/usr/bin"
_COREDNS = Ref(kind=CONFIG_MAP, namespace="kube-system", name="coredns")
_INTO_THE_HOST = ["nsenter", "--target", "1", "--mount", "--uts", "--ipc", "--net"]


def register(registry: Registry) -> None:
    registry.pods.append(({"eks-d-upgrader": "true"}, _run_pod))
    registry.programs["upgrader"] = _upgrader


def _version_in(text: str) -> Version | None:
    match = re.fullmatch(r"(v\d+\.\d+\.\d+)-eks-[\d-]+", text)
    return parse_version(match[1]) if match else None


async def _run_pod(pod: Pod) -> None:
    containers = [*pod.object["spec"].get("initContainers", []), *pod.object["spec"]["containers"]]
    states = {container["name"]: waiting() for container in containers}
    try:
        await _run_containers(pod, containers, states)
    except asyncio.CancelledError:
        if is_deleting(pod.object):
            # A kubelet reports the end of a deleted pod, which a finalizer may keep for others to see.
            killed = {name: terminated(143) for name, state in states.items() if "running" in state}
            await pod.report("Failed", states=states | killed)
        raise


async def _run_containers(pod: Pod, containers: list[Json], states: dict[str, Json]) -> None:
    files = await _mounted_files(pod)
    for container in containers:
        name, version = container["name"], _version_in(container["image"].rpartition(":")[2])
        if version is None:
            await pod.report("Pending", states=states | {name: waiting("ImagePullBackOff")})
            return
        while True:
            states[name] = running()
            await pod.report("Running" if container is containers[-1] else "Pending", states=states)
            outcome = await _run_container(pod, container, version, files)
            pod.log(name, outcome.output)
            states[name] = terminated(outcome.exit_code)
            if not outcome.exit_code:
                break
            if pod.object["spec"]["restartPolicy"] == "Never":
                await pod.report("Failed", states=states)
                return
            await pod.world.pause()
    await pod.report("Succeeded", states=states)


async def _mounted_files(pod: Pod) -> dict[str, str]:
    """As with a real kubelet, no container starts until each mounted ConfigMap exists."""
    files: dict[str, str] = {}
    for volume in pod.object["spec"].get("volumes", []):
        if source := volume.get("configMap"):
            while (found := await _config_map(pod, source["name"])) is None:
                await pod.report("Pending")
                await asyncio.sleep(0.5)
            files |= {item["path"]: found["data"][item["key"]] for item in source["items"]}
    return files


async def _config_map(pod: Pod, name: str) -> Json | None:
    return await pod.world.persist(lambda: pod.world.kube.get(CONFIG_MAP, name, pod.namespace))


async def _run_container(pod: Pod, container: Json, version: Version, files: dict[str, str]) -> Outcome:
    argv = [*container["command"], *container["args"]]
    if argv == ["cp", "-r", "/eksa-upgrades", "/usr/host"]:
        pod.machine.write(f"{_FOLDER}/tools/upgrader", binary("upgrader", version), 0o755)
        for name, content in files.items():
            pod.machine.write(f"{_FOLDER}/{name}", content)
        return Outcome(0, "")
    allowed = pod.object["spec"].get("hostPID") and container.get("securityContext", {}).get("privileged")
    if argv[: len(_INTO_THE_HOST)] != _INTO_THE_HOST or not allowed:
        return Outcome(1, "nsenter: cannot open /proc/1/ns/ipc: Permission denied")
    return await pod.machine.execute(argv[len(_INTO_THE_HOST) :])


async def _upgrader(call: Call) -> None:
    assert call.version
    match call.args:
        case ["upgrade", "containerd" | "cni-plugins" as component]:
            call.print(f"upgraded {component}")
        case ["upgrade", "node", *rest]:
            await _node(call, call.version, rest)
        case ["upgrade", "kubelet-kubectl"]:
            _back_up_and_replace(call, "kubectl")
            _back_up_and_replace(call, "kubelet")
            await _run(call, "systemctl", "restart", "kubelet")
        case ["upgrade", "status"]:
            shutil.rmtree(call.machine.path(_FOLDER))
        case _:
            raise Exit(f'Error: unknown command "{" ".join(call.args)}" for "upgrader"')


async def _node(call: Call, version: Version, args: list[str]) -> None:
    flags, machine = parse_flags(args, options=["--type", "--k8sVersion", "--etcdVersion"]), call.machine
    role = flags.value("--type")
    if role not in (("FirstCP", "RestCP") if machine.control_plane else ("Worker",)):
        raise Exit(f'Error: node type "{role}" does not fit this node')
    if machine.control_plane and _version_in(flags.value("--k8sVersion")) != version:
        raise Exit(f"Error: --k8sVersion should be the image's version, {version}")
    _back_up_and_replace(call, "kubeadm")
    kubeadm = ["kubeadm", "upgrade", *(["apply", str(version), "--yes"] if role == "FirstCP" else ["node"])]
    if not machine.control_plane:
        await _run(call, *kubeadm)
        return
    await _back_up_and_delete_coredns(call)
    await _run(call, *kubeadm)
    machine.write("/etc/kubernetes/manifests/kube-vip.yaml", machine.path(f"{_FOLDER}/kube-vip.yaml").read_text())
    await _restore_coredns(call)


def _back_up_and_replace(call: Call, name: str) -> None:
    """A backup that is there already is taken for proof that the binary has been replaced, by whichever upgrade."""
    assert call.version
    if call.machine.path(backup := f"{_BINARIES}/{name}.bk").exists():
        call.print(f"found a backup of {name}, and left it as it is")
    else:
        call.machine.write(backup, call.machine.path(f"/usr/bin/{name}").read_bytes())
        call.machine.install(name, call.version)


async def _back_up_and_delete_coredns(call: Call) -> None:
    world = call.world
    if found := await world.persist(lambda: world.kube.read(_COREDNS)):
        call.machine.write(f"{_BINARIES}/coredns.yaml", json.dumps(found["data"]))
        await world.persist(lambda: world.kube.delete(_COREDNS))


async def _restore_coredns(call: Call) -> None:
    """The real one also fails on a cluster that never had the ConfigMap, which a lab need not have."""
    if (backup := call.machine.path(f"{_BINARIES}/coredns.yaml")).exists():
        config_map = CONFIG_MAP.new(_COREDNS.name, _COREDNS.namespace) | {"data": json.loads(backup.read_text())}
        if not await call.world.create(CONFIG_MAP, config_map):
            raise Exit('Error: restoring coreDNS config: configmaps "coredns" already exists')


async def _run(call: Call, *argv: str) -> None:
    outcome = await call.machine.execute(argv)
    if outcome.exit_code:
        raise Exit(outcome.output)
    call.print(outcome.output)
