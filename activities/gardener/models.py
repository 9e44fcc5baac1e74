"""ContainerRuntime, and the Cluster through which Gardener describes the Shoot to its extensions."""

from typing import Annotated

from pydantic import Field

from slipway_operator.core.crd import Column, definition
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import annotations_of, dig
from slipway_operator.core.selectors import LabelSelector

_API_VERSION = "extensions.gardener.cloud/v1alpha1"
CONTAINER_RUNTIME = Kind(api_version=_API_VERSION, name="ContainerRuntime", plural="containerruntimes")
CLUSTER = Kind(api_version=_API_VERSION, name="Cluster", plural="clusters", namespaced=False)
FORCE_DELETION = "confirmation.gardener.cloud/force-deletion"
KUBECONFIG_SECRETS = ("gardener-internal", "gardener")

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
_IMMUTABLE: Json = {"x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "class cannot be changed"}]}


class WorkerPool(Model):
    name: str
    selector: LabelSelector


class ContainerRuntimeSpec(Model):
    type: str
    binary_path: str
    worker_pool: WorkerPool
    provider_config: Json | None = None
    extension_class: str | None = Field(default=None, alias="class", json_schema_extra=_IMMUTABLE)


class LastOperation(Model):
    type: str
    state: str
    progress: int = Field(json_schema_extra={"format": "int32"})
    description: str
    last_update_time: Time


class LastError(Model):
    description: str
    codes: list[str] = []
    last_update_time: Time | None = None
    task_id: str | None = Field(default=None, alias="taskID")


class ExtensionCondition(Model):
    type: str
    status: str
    reason: str
    message: str
    last_transition_time: Time
    last_update_time: Time
    codes: list[str] = []


class ResourceRef(Model):
    api_version: str = ""
    kind: str
    name: str


class NamedResource(Model):
    name: str
    resource_ref: ResourceRef


class ContainerRuntimeStatus(Model):
    last_operation: LastOperation | None = None
    last_error: LastError | None = None
    observed_generation: int = Field(default=0, json_schema_extra={"format": "int64"})
    conditions: list[ExtensionCondition] = []
    provider_status: Json | None = None
    resources: list[NamedResource] = []
    state: Json | None = None


class ClusterSpec(Model):
    cloud_profile: Json
    shoot: Json
    seed: Json | None = None


def spec_of(obj: Json) -> ContainerRuntimeSpec:
    return parse(ContainerRuntimeSpec, obj.get("spec"), at="spec")


class Shoot(Model):
    """The Shoot's manifest as its Cluster holds it. It is empty when there is no Cluster."""

    manifest: Json = {}
    known: bool = True

    @classmethod
    def of(cls, cluster: Json | None) -> "Shoot":
        return cls(manifest=dig(cluster, "spec", "shoot", default={}), known=cluster is not None)

    @property
    def failed(self) -> bool:
        """Gardener has given up on it. The state Error means that it is still trying."""
        return bool(dig(self.manifest, "status", "lastOperation", "state") == "Failed")

    @property
    def hibernating(self) -> bool:
        """It has no nodes and no API server, or is about to lose them."""
        return bool(dig(self.manifest, "spec", "hibernation", "enabled"))

    @property
    def abandoned(self) -> bool:
        """It is gone or being deleted by force, so nothing in it is worth cleaning up."""
        forced = annotations_of(self.manifest).get(FORCE_DELETION, "")
        return not self.known or forced.lower() in ("1", "t", "true")


def crds() -> list[Json]:
    age = Column("Age", ".metadata.creationTimestamp", "date")
    columns = [Column("Type", ".spec.type"), Column("Status", ".status.lastOperation.state"), age]
    names = {"shortNames": ["cr"]}
    cluster = definition(CLUSTER, ClusterSpec, None, columns=[age])
    cluster["spec"]["versions"][0]["subresources"] = {"status": {}}  # As upstream, though it has no status.
    return [
        definition(CONTAINER_RUNTIME, ContainerRuntimeSpec, ContainerRuntimeStatus, columns=columns, names=names),
        cluster,
    ]
