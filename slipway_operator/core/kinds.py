"""Where a kind lives in the Kubernetes API, and references to single objects."""

from typing import Self

from slipway_operator.core.model import Json, Model


class Kind(Model):
    api_version: str
    name: str
    plural: str
    namespaced: bool = True

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def version(self) -> str:
        return self.api_version.rpartition("/")[2]

    @property
    def qualified(self) -> str:
        """The name of its CRD, and what kubectl accepts without ambiguity."""
        return f"{self.plural}.{self.group}".rstrip(".")

    def new(self, name: str, namespace: str = "", **metadata: object) -> Json:
        """The head of a manifest. Keywords become metadata fields."""
        place = {"namespace": namespace} if self.namespaced else {}
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": {"name": name, **place, **metadata}}


class Ref(Model):
    """One object. With a uid, a later object of the same name is not this one."""

    kind: Kind
    name: str
    namespace: str = ""
    uid: str = ""

    @classmethod
    def to(cls, kind: Kind, obj: Json) -> Self:
        meta = obj["metadata"]
        return cls(kind=kind, name=meta["name"], namespace=meta.get("namespace", ""), uid=meta.get("uid", ""))

    @property
    def workflow_id(self) -> str:
        return f"{self.kind.name.lower()}/{self.namespace or '-'}/{self.name}/{self.uid}"

    @property
    def argument(self) -> str:
        """How to name it to the `slipway` command."""
        return f"{self} -n {self.namespace}" if self.namespace else str(self)

    def as_owner(self) -> Json:
        """An entry for a child's ownerReferences."""
        kind = self.kind
        return {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "name": self.name,
            "uid": self.uid,
            "controller": True,
        }

    def __str__(self) -> str:
        return f"{self.kind.name.lower()}/{self.name}"


class ClusterRef(Model):
    """Another cluster, reached with the kubeconfig in the first of these Secrets that exists."""

    namespace: str
    secrets: tuple[str, ...]
    key: str

    @property
    def name(self) -> str:
        """Cluster API names the Secret after the cluster."""
        return self.secrets[0].removesuffix("-kubeconfig")


CONFIG_MAP = Kind(api_version="v1", name="ConfigMap", plural="configmaps")
EVENT = Kind(api_version="v1", name="Event", plural="events")
NAMESPACE = Kind(api_version="v1", name="Namespace", plural="namespaces", namespaced=False)
NODE = Kind(api_version="v1", name="Node", plural="nodes", namespaced=False)
POD = Kind(api_version="v1", name="Pod", plural="pods")
SECRET = Kind(api_version="v1", name="Secret", plural="secrets")
SERVICE_ACCOUNT = Kind(api_version="v1", name="ServiceAccount", plural="serviceaccounts")
DAEMON_SET = Kind(api_version="apps/v1", name="DaemonSet", plural="daemonsets")
DEPLOYMENT = Kind(api_version="apps/v1", name="Deployment", plural="deployments")
REPLICA_SET = Kind(api_version="apps/v1", name="ReplicaSet", plural="replicasets")
STATEFUL_SET = Kind(api_version="apps/v1", name="StatefulSet", plural="statefulsets")
JOB = Kind(api_version="batch/v1", name="Job", plural="jobs")
LEASE = Kind(api_version="coordination.k8s.io/v1", name="Lease", plural="leases")
BUDGET = Kind(api_version="policy/v1", name="PodDisruptionBudget", plural="poddisruptionbudgets")
CRD = Kind(
    api_version="apiextensions.k8s.io/v1",
    name="CustomResourceDefinition",
    plural="customresourcedefinitions",
    namespaced=False,
)
