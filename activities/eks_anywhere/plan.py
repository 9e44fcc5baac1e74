"""Which steps each Machine goes through, which versions are refused, and the pod that upgrades a node."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, Self

from slipway_operator.activities.eks_anywhere.models import EKSA_SYSTEM, NodeUpgradeSpec
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, POD, Ref
from slipway_operator.core.model import Field, Json, Model
from slipway_operator.core.nodes import is_control_plane, kubelet_version
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import CONTROL_PLANES, Plan, Stage, Wave
from slipway_operator.core.policy import Options
from slipway_operator.core.steps import ApiStep, Drain, HealthGate, Step, Uncordon
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

PREPARE = ApiStep(name="prepare", title="hold off remediation")
UPGRADE = ApiStep(name="upgrade", title="run the upgrader pod")
CONTROL_PLANE_GATE = ApiStep(name="control-plane", title="wait for its control plane")
RECORD = ApiStep(name="record", title="update the Machine")
KUBEADM_FIRST = "kubeadm"
NODES = "upgrade"
DONE_EARLIER = "doneEarlier"
"""In a plan's detail: the listed nodes that it leaves out, because they have had the upgrade."""

IMAGES = Ref(kind=CONFIG_MAP, namespace=EKSA_SYSTEM, name="in-place-upgrade")
KUBE_VIP = Ref(kind=CONFIG_MAP, namespace=EKSA_SYSTEM, name="kube-vip-in-place-upgrade")
KUBE_VIP_KEY = "kube-vip.yaml"
UPGRADER_PODS = "eks-d-upgrader=true"

COPIER = "components-copier"
KUBEADM = "kubeadm-upgrader"
STATUS = "post-upgrade-status"
CONTAINERS = {
    COPIER: "BinariesCopied",
    "containerd-upgrader": "ContainerdUpgraded",
    "cni-plugins-upgrader": "CNIPluginsUpgraded",
    KUBEADM: "KubeadmUpgraded",
    "kubelet-kubectl-upgrader": "KubeletUpgraded",
    STATUS: "PostUpgradeCleanupCompleted",
}
"""The pod's containers in the order that they run, each with the type of its condition."""

CLEANER = "stale-backup-remover"
"""This container removes an abandoned upgrade's backups. The upgrader replaces no binary that has one."""

_HOST_FOLDER = "/foo"
_ON_THE_HOST = ["--target", "1", "--mount", "--uts", "--ipc", "--net"]
_UPGRADER = f"{_HOST_FOLDER}/eksa-upgrades/tools/upgrader"
_BACKUPS = [
    f"{_HOST_FOLDER}/eksa-upgrades/binaries/kubernetes/usr/bin/{name}.bk" for name in ("kubeadm", "kubectl", "kubelet")
]


class UpgradeOptions(Options):
    PLANNED: ClassVar[frozenset[str]] = Options.PLANNED | {"drain"}

    drain: bool = Field(default=True, description="Drain each node first. EKS Anywhere's own controllers do not.")


class PlannedMachine(Model):
    """What a plan keeps about one node."""

    machine: Ref
    spec: NodeUpgradeSpec

    @classmethod
    def of(cls, plan: Plan, node: str) -> Self:
        return cls.model_validate(plan.nodes[node].detail)


class StageWork(Model):
    """What a plan keeps about one stage."""

    containers: list[str]
    done_earlier: list[str] = []

    @classmethod
    def of(cls, stage: Stage) -> Self:
        return cls.model_validate(stage.detail)


def stages_for(waves: list[Wave], version: str, *, drain: bool, record: bool, kubeadm_first: bool) -> list[Stage]:
    """With `kubeadm_first`, every API server is upgraded before any kubelet, which must never be newer than one."""
    steps: list[Step] = [PREPARE, *([Drain()] if drain else []), UPGRADE, HealthGate(version=version)]
    steps += [CONTROL_PLANE_GATE] if any(wave.name == CONTROL_PLANES for wave in waves) else []
    steps += [RECORD] if record else []
    steps += [Uncordon()] if drain else []
    work = StageWork(containers=list(CONTAINERS), done_earlier=[KUBEADM] if kubeadm_first else [])
    stages = [Stage(name=NODES, steps=steps, waves=waves, detail=work.wire())]
    if kubeadm_first:
        steps = [PREPARE, UPGRADE, CONTROL_PLANE_GATE]
        work = StageWork(containers=[COPIER, KUBEADM])
        stages.insert(0, Stage(name=KUBEADM_FIRST, steps=steps, waves=waves, detail=work.wire()))
    return stages if waves else []


def behind(api_servers: Mapping[str, Version], target: Version) -> set[str]:
    """The nodes whose API server is too old for a kubelet at `target`."""
    return {node for node, version in api_servers.items() if version[:2] < target[:2]}


def check_versions(nodes: Sequence[Json], api_servers: Mapping[str, Version], target: Version) -> list[str]:
    """Refuses what kubeadm or the kubelet would refuse only after the drain. Returns warnings."""
    field = "spec.kubernetesVersion"
    for node in nodes:
        running = kubelet_version(node)
        if running and running[:2] > target[:2]:
            raise BadInput(f"{field}: {name_of(node)} runs {running}, and cannot go back a minor version in place.")
        server = api_servers.get(name_of(node))
        if server and (server.major, server.minor + 1) < target[:2]:
            step = f"v{server.major}.{server.minor + 1}"
            raise BadInput(f"{field}: the API server on {name_of(node)} runs {server}. Upgrade it to {step} first.")
    left = behind(api_servers, target) - {name_of(node) for node in nodes}
    if left and not all(map(is_control_plane, nodes)):
        raise BadInput(f"{field}: {target} is newer than the API server on {some(left)}. Upgrade that first.")
    warning = f"The API server on {some(left)} stays older than the upgraded kubelets, which may fail to start pods."
    return [warning] if left and nodes else []


def upgrader_name(subject: str) -> str:
    """The name of a Machine's NodeUpgrade, or of a node's pod."""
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
    upgrade = [_UPGRADER, "upgrade"]
    if container != KUBEADM:
        return [*upgrade, "status" if container == STATUS else container.removesuffix("-upgrader")]
    if not control_plane:
        return [*upgrade, "node", "--type", "Worker"]
    version = ["--k8sVersion", spec.kubernetes_version]
    if spec.first_node_to_be_upgraded:
        return [*upgrade, "node", "--type", "FirstCP", *version, "--etcdVersion", spec.etcd_version]
    return [*upgrade, "node", "--type", "RestCP", *version]
