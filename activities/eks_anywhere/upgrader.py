"""The pod that upgrades a node, and how to read what it has done."""

from collections.abc import Collection
from typing import Literal

from slipway_operator.activities.eks_anywhere.models import EKSA_SYSTEM, NodeUpgradeSpec
from slipway_operator.core.kinds import CONFIG_MAP, POD, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig, is_deleting

IMAGES = Ref(kind=CONFIG_MAP, namespace=EKSA_SYSTEM, name="in-place-upgrade")
KUBE_VIP = Ref(kind=CONFIG_MAP, namespace=EKSA_SYSTEM, name="kube-vip-in-place-upgrade")
KUBE_VIP_KEY = "kube-vip.yaml"
UPGRADER_PODS = "eks-d-upgrader=true"

COPIER, KUBEADM, STATUS = "components-copier", "kubeadm-upgrader", "post-upgrade-status"
CONTAINERS = {
    COPIER: "BinariesCopied",
    "containerd-upgrader": "ContainerdUpgraded",
    "cni-plugins-upgrader": "CNIPluginsUpgraded",
    KUBEADM: "KubeadmUpgraded",
    "kubelet-kubectl-upgrader": "KubeletUpgraded",
    STATUS: "PostUpgradeCleanupCompleted",
}
"""In the order that they run, each with its condition."""

CLEANER = "stale-backup-remover"
"""The upgrader does not replace a binary of which it finds a backup, and an abandoned upgrade leaves its backups."""

_HOST_FOLDER = "/foo"
_ON_THE_HOST = ["--target", "1", "--mount", "--uts", "--ipc", "--net"]
_UPGRADER = f"{_HOST_FOLDER}/eksa-upgrades/tools/upgrader"
_BACKUPS = [
    f"{_HOST_FOLDER}/eksa-upgrades/binaries/kubernetes/usr/bin/{name}.bk" for name in ("kubeadm", "kubectl", "kubelet")
]


class ContainerState(Model):
    state: Literal["waiting", "running", "done", "failed"] = "waiting"
    reason: str = ""
    exit_code: int | None = None


class Report(Model):
    """What a node's upgrader pods have done. It is kept with the node's progress, and so outlives them."""

    pod_uid: str = ""
    attempt: int = 0
    """The attempt that created the pod, or took it over."""
    containers: dict[str, ContainerState] = {}

    @property
    def done(self) -> set[str]:
        return {name for name, container in self.containers.items() if container.state == "done"}


def upgrader_name(subject: str) -> str:
    """Of a Machine's NodeUpgrade, and of a node's pod."""
    return f"{subject}-node-upgrader"


def pod_ref(node: str) -> Ref:
    return Ref(kind=POD, namespace=EKSA_SYSTEM, name=upgrader_name(node))


def upgrader_pod(node: str, image: str, spec: NodeUpgradeSpec, *, control_plane: bool, only: Collection[str]) -> Json:
    """The copier always runs, since the others need its files. `only` names those others."""
    volumes = [{"name": "host-components", "hostPath": {"path": _HOST_FOLDER, "type": "DirectoryOrCreate"}}]
    mounts = [{"name": "host-components", "mountPath": "/usr/host"}]
    if control_plane:
        source = {"name": KUBE_VIP.name, "items": [{"key": KUBE_VIP_KEY, "path": KUBE_VIP_KEY}]}
        volumes.append({"name": "kube-vip", "configMap": source})
        mounts.append({"name": "kube-vip", "mountPath": f"/eksa-upgrades/{KUBE_VIP_KEY}", "subPath": KUBE_VIP_KEY})
    containers: list[Json] = [
        {"name": COPIER, "command": ["cp"], "args": ["-r", "/eksa-upgrades", "/usr/host"], "volumeMounts": mounts}
    ]
    for name in (CLEANER, *CONTAINERS):
        if name != COPIER and name in only:
            args = [*_ON_THE_HOST, *_command(name, spec, control_plane)]
            containers.append(
                {"name": name, "command": ["nsenter"], "args": args, "securityContext": {"privileged": True}}
            )
    containers = [container | {"image": image} for container in containers]
    return POD.new(upgrader_name(node), EKSA_SYSTEM, labels={"eks-d-upgrader": "true"}) | {
        "spec": {
            "nodeName": node,
            "hostPID": True,
            "volumes": volumes,
            "initContainers": containers[:-1],
            "containers": containers[-1:],
            # The kubelet must not repeat a failed step, and no taint may end one that is running.
            "restartPolicy": "Never",
            "tolerations": [{"operator": "Exists"}],
        }
    }


def _command(container: str, spec: NodeUpgradeSpec, control_plane: bool) -> list[str]:
    if container == CLEANER:
        return ["rm", "-f", *_BACKUPS]
    return [_UPGRADER, "upgrade", *_arguments(container, spec, control_plane)]


def _arguments(container: str, spec: NodeUpgradeSpec, control_plane: bool) -> list[str]:
    if container != KUBEADM:
        return ["status" if container == STATUS else container.removesuffix("-upgrader")]
    if not control_plane:
        return ["node", "--type", "Worker"]
    version = ["--k8sVersion", spec.kubernetes_version]
    if spec.first_node_to_be_upgraded:
        return ["node", "--type", "FirstCP", *version, "--etcdVersion", spec.etcd_version]
    return ["node", "--type", "RestCP", *version]


def container_states(pod: Json) -> dict[str, ContainerState]:
    """In the order that they run."""
    reported = {
        status["name"]: status
        for field in ("initContainerStatuses", "containerStatuses")
        for status in dig(pod, "status", field, default=[])
    }
    names = [each["name"] for field in ("initContainers", "containers") for each in pod["spec"].get(field, [])]
    return {name: _state_of(reported.get(name, {})) for name in names}


def _state_of(status: Json) -> ContainerState:
    if dig(status, "state", "running") is not None:
        return ContainerState(state="running")
    if ended := dig(status, "state", "terminated") or dig(status, "lastState", "terminated"):
        if ended["exitCode"] == 0:
            return ContainerState(state="done")
        return ContainerState(state="failed", reason=ended.get("reason", ""), exit_code=ended["exitCode"])
    reason = dig(status, "state", "waiting", "reason", default="")
    return ContainerState(reason="" if reason == "PodInitializing" else reason)


def stage_of(pod: Json) -> Literal["unstarted", "busy", "succeeded", "failed"]:
    """Only a busy pod is unsafe to delete. One that is being deleted is busy until its kubelet says otherwise."""
    states, phase = {container.state for container in container_states(pod).values()}, dig(pod, "status", "phase")
    if states == {"done"}:
        return "succeeded"
    if phase in ("Failed", "Succeeded") or "failed" in states:
        return "failed"
    return "unstarted" if states == {"waiting"} and not is_deleting(pod) else "busy"
