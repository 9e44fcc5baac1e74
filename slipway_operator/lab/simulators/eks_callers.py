"""The two controllers of EKS Anywhere that ask for upgrades in place, and go on running beside Slipway.

`lab.call("start_eks_callers")` starts them. While a MachineDeployment or a KubeadmControlPlane has its annotation, they
keep one upgrade for it, without annotations and with all of its Machines, and delete that once it is ready.
"""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from slipway_operator.activities.eks_anywhere.cluster_api import DEPLOYMENT_NAME, MACHINE, MACHINE_DEPLOYMENT
from slipway_operator.activities.eks_anywhere.models import (
    CONTROL_PLANE_UPGRADE,
    EKSA_SYSTEM,
    MACHINE_DEPLOYMENT_UPGRADE,
)
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, dig, name_of
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World

CONTROL_PLANE = Kind(
    api_version="controlplane.cluster.x-k8s.io/v1beta2", name="KubeadmControlPlane", plural="kubeadmcontrolplanes"
)
HEALTH_CHECK = MACHINE.but(name="MachineHealthCheck", plural="machinehealthchecks")
PAUSED = "cluster.x-k8s.io/paused"


@dataclass(frozen=True)
class Caller:
    kind: Kind
    annotation: str
    machine_label: str
    health_check_suffix: str
    upgrade: Kind
    upgrade_suffix: str
    spec: Callable[[Json], Json]


def _reference(kind: Kind, obj: Json) -> Json:
    return {"kind": kind.name, "namespace": obj["metadata"]["namespace"], "name": name_of(obj)}


def _encoded(spec: Json) -> str:
    return base64.b64encode(json.dumps(spec).encode()).decode()


def _for_workers(deployment: Json) -> Json:
    machine = deployment["spec"]["template"]["spec"]
    return {
        "machineDeployment": _reference(MACHINE_DEPLOYMENT, deployment),
        "kubernetesVersion": machine["version"],
        "machineSpecData": _encoded(machine),
    }


def _for_control_planes(control_plane: Json) -> Json:
    spec = control_plane["spec"]
    return {
        "controlPlane": _reference(CONTROL_PLANE, control_plane),
        "kubernetesVersion": spec["version"],
        "etcdVersion": dig(spec, "kubeadmConfigSpec", "clusterConfiguration", "etcd", "local", "imageTag"),
        "controlPlaneSpecData": _encoded(spec),
    }


WORKERS = Caller(
    kind=MACHINE_DEPLOYMENT,
    annotation="machinedeployment.clusters.x-k8s.io/in-place-upgrade-needed",
    machine_label=DEPLOYMENT_NAME,
    health_check_suffix="-worker-unhealthy",
    upgrade=MACHINE_DEPLOYMENT_UPGRADE,
    upgrade_suffix="-md-upgrade",
    spec=_for_workers,
)
CONTROL_PLANES = Caller(
    kind=CONTROL_PLANE,
    annotation="controlplane.clusters.x-k8s.io/in-place-upgrade-needed",
    machine_label="cluster.x-k8s.io/control-plane-name",
    health_check_suffix="-kcp-unhealthy",
    upgrade=CONTROL_PLANE_UPGRADE,
    upgrade_suffix="-cp-upgrade",
    spec=_for_control_planes,
)


def register(registry: Registry) -> None:
    registry.actions["start_eks_callers"] = _start


async def _start(world: World) -> None:
    for caller in (WORKERS, CONTROL_PLANES):
        world.spawn(_requeue(world, caller))


async def _requeue(world: World, caller: Caller) -> None:
    """The real ones look every ten seconds."""
    while True:
        for obj in await world.persist(partial(world.kube.list_if_served, caller.kind)) or []:
            if annotations_of(obj).get(caller.annotation, "").lower() == "true":
                await world.persist(partial(_reconcile, world, caller, obj))
        await world.pause(10)


async def _reconcile(world: World, caller: Caller, obj: Json) -> None:
    kube, ref = world.kube, Ref.to(caller.kind, obj)
    health_check = Ref(kind=HEALTH_CHECK, namespace=EKSA_SYSTEM, name=ref.name + caller.health_check_suffix)
    if await kube.read(health_check) is None:
        return
    machines = await kube.list(MACHINE, ref.namespace, labels=f"{caller.machine_label}={ref.name}")
    machines.sort(key=lambda machine: machine["metadata"]["creationTimestamp"])
    name = ref.name + caller.upgrade_suffix
    if (upgrade := await kube.get(caller.upgrade, name, EKSA_SYSTEM)) is None:
        await kube.edit(health_check, lambda _: annotate({PAUSED: "true"}))
        owner = {key: value for key, value in ref.as_owner().items() if key != "controller"}
        spec = caller.spec(obj) | {"machinesRequireUpgrade": [_reference(MACHINE, each) for each in machines]}
        await kube.create(
            caller.upgrade, caller.upgrade.new(name, EKSA_SYSTEM, ownerReferences=[owner]) | {"spec": spec}
        )
        return
    # For a control plane the real one reads status.version, which is the lowest version among its Machines.
    versions = {machine["spec"]["version"] for machine in machines}
    if dig(upgrade, "status", "ready") and versions <= {upgrade["spec"]["kubernetesVersion"]}:
        await kube.delete(Ref.to(caller.upgrade, upgrade))
        await kube.edit(health_check, lambda _: annotate({PAUSED: None}))
        await kube.edit(ref, lambda _: annotate({caller.annotation: None}))
