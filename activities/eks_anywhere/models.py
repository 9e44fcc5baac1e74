"""The three kinds of anywhere.eks.amazonaws.com/v1alpha1 that upgrade machines in place."""

from collections import Counter
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from slipway_operator.core.crd import Column, definition
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

EKSA_SYSTEM = "eksa-system"


def _kind(name: str) -> Kind:
    return Kind(api_version="anywhere.eks.amazonaws.com/v1alpha1", name=name, plural=f"{name.lower()}s")


MACHINE_DEPLOYMENT_UPGRADE = _kind("MachineDeploymentUpgrade")
CONTROL_PLANE_UPGRADE = _kind("ControlPlaneUpgrade")
NODE_UPGRADE = _kind("NodeUpgrade")


def finalizer_of(kind: Kind) -> str:
    return f"{kind.qualified}/finalizer"


class Reference(Model):
    """Another object. Without a namespace, it is in this one's."""

    model_config = ConfigDict(json_schema_extra={"x-kubernetes-map-type": "atomic"})

    api_version: str = ""
    field_path: str = ""
    kind: str = ""
    name: str = ""
    namespace: str = ""
    resource_version: str = ""
    uid: str = ""


def _named(reference: Reference) -> Reference:
    if not reference.name:
        raise ValueError("needs a name")
    return reference


def _distinct(machines: list[Reference]) -> list[Reference]:
    if repeated := [name for name, times in Counter(machine.name for machine in machines).items() if times > 1]:
        raise ValueError(f"lists {some(repeated)} more than once. Keep one entry for each Machine")
    return machines


def _version(text: str) -> str:
    """The text is a key of the images' ConfigMap, so it stays as it was written."""
    Version.parse(text)
    return text


Named = Annotated[Reference, AfterValidator(_named)]
Count = Annotated[int, Field(json_schema_extra={"format": "int64"})]


class UpgradeSpec(Model):
    kubernetes_version: Annotated[str, AfterValidator(_version)] = Field(description="Such as v1.28.3-eks-1-28-9.")


class NodeUpgradeSpec(UpgradeSpec):
    machine: Named
    etcd_version: str = Field(default="", description="Needed on the first control plane.")
    first_node_to_be_upgraded: bool = Field(default=False, description="Whether this is the first control plane.")


class GroupUpgradeSpec(UpgradeSpec):
    machines_require_upgrade: Annotated[list[Named], AfterValidator(_distinct)] = Field(description="In order.")


class MachineDeploymentUpgradeSpec(GroupUpgradeSpec):
    machine_deployment: Named
    machine_spec_data: str = Field(description="The MachineSet's new machine spec, as base64 of JSON.")


class ControlPlaneUpgradeSpec(GroupUpgradeSpec):
    control_plane: Named
    control_plane_spec_data: str = Field(description="The KubeadmControlPlane's new spec, as base64 of JSON.")
    etcd_version: str


class GroupUpgradeStatus(Model):
    upgraded: Count = 0
    require_upgrade: Count = 0
    ready: bool = False


class UpgradeCondition(Model):
    type: str = Field(min_length=1, max_length=256)
    status: str
    last_transition_time: datetime
    severity: str = Field(default="", max_length=32)
    reason: str | None = Field(default=None, min_length=1, max_length=256)
    message: str | None = Field(default=None, min_length=1, max_length=10240)


class NodeUpgradeStatus(Model):
    completed: bool = False
    conditions: list[UpgradeCondition] = []
    observed_generation: Count = 0


def crds() -> list[Json]:
    counts = [
        Column("Upgraded", ".status.upgraded"),
        Column("PendingUpgrade", ".status.requireUpgrade"),
        Column("Ready", ".status.ready"),
    ]
    workers = [Column("Machine Deployment", ".spec.machineDeployment.name"), *counts]
    control_planes = [Column("KubeadmControlPlane", ".spec.controlPlane.name"), *counts]
    node = [Column("Machine", ".spec.machine.name"), Column("Ready", ".status.completed")]
    return [
        _crd(MACHINE_DEPLOYMENT_UPGRADE, "mdu", MachineDeploymentUpgradeSpec, GroupUpgradeStatus, workers),
        _crd(CONTROL_PLANE_UPGRADE, "cpu", ControlPlaneUpgradeSpec, GroupUpgradeStatus, control_planes),
        _crd(NODE_UPGRADE, "nu", NodeUpgradeSpec, NodeUpgradeStatus, node),
    ]


def _crd(kind: Kind, short_name: str, spec: type[Model], status: type[Model], columns: list[Column]) -> Json:
    last = [
        Column("Age", ".metadata.creationTimestamp", "date"),
        Column("KubernetesVersion", ".spec.kubernetesVersion"),
    ]
    names = {"shortNames": [short_name], "listKind": f"{kind.name}List"}
    return definition(kind, spec, status, columns=[*columns, *last], names=names)
