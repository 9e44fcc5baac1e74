"""Reconfiguration, the three configurations that it changes, and what its plan remembers of them."""

from typing import Annotated, ClassVar, NamedTuple, Self

from pydantic import Field

from slipway_operator.activities.kubeadm.models import KubeadmOptions
from slipway_operator.activities.kubeadm.removals import SECTIONS
from slipway_operator.activities.node_rollout import models as node_rollout
from slipway_operator.activities.reconfigure import fields
from slipway_operator.activities.reconfigure.actions import CERTIFICATES
from slipway_operator.activities.reconfigure.fields import Shape
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, DAEMON_SET, Kind, Ref
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.plan import Blueprint
from slipway_operator.core.policy import Options, Policy
from slipway_operator.core.text import Names

RECONFIGURATION = Kind(
    api_version="slipway.dev/v1alpha1", name="Reconfiguration", plural="reconfigurations", namespaced=False
)


class Part(NamedTuple):
    """One of the configurations, and where kubeadm keeps it."""

    kind: str
    api_versions: tuple[str, ...]
    config_map: str
    key: str
    stage: str
    """The stage that rolls it out."""

    def __str__(self) -> str:
        return f"the ConfigMap kube-system/{self.config_map}"

    @property
    def field(self) -> str:
        return self.kind[0].lower() + self.kind[1:]

    @property
    def ref(self) -> Ref:
        return Ref(kind=CONFIG_MAP, namespace="kube-system", name=self.config_map)

    @property
    def shape(self) -> dict[str, Shape]:
        return {CLUSTER: fields.CLUSTER, KUBELET: fields.KUBELET, KUBE_PROXY: fields.KUBE_PROXY}[self]

    @property
    def failure_label(self) -> str:
        """On a Node or on kube-proxy's DaemonSet: the digest of a configuration that it did not come back with."""
        return f"slipway.dev/failed-{self.config_map}"

    def labelled(self, value: str | None) -> Json:
        return {"metadata": {"labels": {self.failure_label: value}}}


_KUBEADM = ("kubeadm.k8s.io/v1beta4", "kubeadm.k8s.io/v1beta3")
CLUSTER = Part("ClusterConfiguration", _KUBEADM, "kubeadm-config", "ClusterConfiguration", "control-plane")
KUBELET = Part("KubeletConfiguration", ("kubelet.config.k8s.io/v1beta1",), "kubelet-config", "kubelet", "kubelet")
KUBE_PROXY = Part(
    "KubeProxyConfiguration", ("kubeproxy.config.k8s.io/v1alpha1",), "kube-proxy", "config.conf", "kube-proxy"
)
PARTS = (CLUSTER, KUBELET, KUBE_PROXY)
ON_NODES = {part.stage: part for part in (CLUSTER, KUBELET)}
PROXY_WORKLOAD = Ref(kind=DAEMON_SET, namespace="kube-system", name="kube-proxy")
_ADOPTING = (*SECTIONS, KUBELET.stage, CERTIFICATES)


class ReconfigurationSpec(Model):
    """What to merge into the cluster's configurations. With none of the three, it applies what they say already."""

    cluster_configuration: Json | None = Field(default=None, description="Part of kubeadm's ClusterConfiguration.")
    kubelet_configuration: Json | None = Field(default=None, description="Part of a KubeletConfiguration.")
    kube_proxy_configuration: Json | None = Field(default=None, description="Part of a KubeProxyConfiguration.")
    adopt_edits: bool = Field(default=False, description="Turn the nodes' hand edits into configuration or patches.")
    drop_edits: list[str] = Field(
        default=[], description="Adopted edits to give up, each as [NODE/]COMPONENT[/SETTING]."
    )
    check_only: bool = Field(default=False, description="Report what would change on each node, and change nothing.")
    drain: bool | None = Field(
        default=None, description="Drain a node before its kubelet restarts. Default: if a setting needs it."
    )
    policy: Policy = Policy()

    @property
    def parts(self) -> dict[Part, Json]:
        given = (self.cluster_configuration, self.kubelet_configuration, self.kube_proxy_configuration)
        return {part: content for part, content in zip(PARTS, given, strict=True) if content is not None}

    @property
    def is_bare(self) -> bool:
        """It names no change, and so asks for what the ConfigMaps say."""
        return not (self.parts or self.drop_edits)

    @property
    def dropped_from(self) -> list[tuple[str, str]]:
        """The node and the component that each of `drop_edits` names. No node stands for all."""
        paths = (each.split("/") for each in self.drop_edits)
        return [("", path[0]) if path[0] in _ADOPTING else (path[0], "".join(path[1:2])) for path in paths]


def _as_in_upgrades(name: str) -> object:
    return KubeadmOptions.model_fields[name]


class ReconfigurationOptions(Options):
    PLANNED: ClassVar[frozenset[str]] = Options.PLANNED | {"binary_dir"}

    binary_dir: Annotated[str, _as_in_upgrades("binary_dir")] = "/usr/bin"
    kubeadm_patches: Annotated[str, _as_in_upgrades("kubeadm_patches")] = ""
    ignore_findings: Annotated[Names, _as_in_upgrades("ignore_findings")] = []

    @property
    def binaries(self) -> Json:
        return {"binary_dir": self.binary_dir, "follow_systemd": "binary_dir" not in self.model_fields_set}


class Intent(Model):
    """In a plan's detail. It holds only digests of the ConfigMaps, so each step reads them and finds any edit."""

    spec: ReconfigurationSpec
    binaries: Json
    """The fields by which an action finds a node's binaries."""
    before: dict[str, str]
    after: dict[str, str]
    """Both by the names of the ConfigMaps that the plan reads."""
    components: list[str]
    stated: list[str] = []
    """Each COMPONENT/SETTING that somebody has asked for. A node's other value for it is no hand edit to keep."""
    edited: list[str] = []
    """With no file: the ConfigMaps that somebody has edited, and that so hold the change already."""
    drains: bool = False
    restarts_proxy: bool = False

    @classmethod
    def of(cls, plan: Blueprint) -> Self:
        return cls.model_validate(plan.detail["intent"])

    @property
    def parts(self) -> list[Part]:
        return [part for part in PARTS if part.config_map in self.before]

    def components_of(self, part: Part) -> list[str]:
        return [each for each in self.components if (each == KUBELET.stage) == (part == KUBELET)]

    def rewrites(self, part: Part) -> bool:
        return self.before[part.config_map] != self.after[part.config_map]


def spec_of(reconfiguration: Json, *, exact: bool = False) -> ReconfigurationSpec:
    spec = parse(ReconfigurationSpec, reconfiguration.get("spec", {}), at="spec", exact=exact)
    if spec.adopt_edits and (spec.parts or spec.drop_edits):
        raise BadInput(
            "spec.adoptEdits: adopting changes nothing that runs. Adopt first, and make the change after it."
        )
    for name, (_, component) in zip(spec.drop_edits, spec.dropped_from, strict=True):
        if component not in _ADOPTING:
            raise BadInput(
                f"spec.dropEdits: {name!r} should be [NODE/]COMPONENT[/SETTING], as in cp-1/etcd/--snapshot-count. "
                f"The components are {', '.join(_ADOPTING)}."
            )
    for part, content in spec.parts.items():
        if content.get("kind", part.kind) != part.kind:
            raise BadInput(f"spec.{part.field}.kind: should be {part.kind}, or be left out.")
        if content.get("apiVersion", part.api_versions[0]) not in part.api_versions:
            raise BadInput(f"spec.{part.field}.apiVersion: should be {' or '.join(part.api_versions)}, or be left out.")
    return spec


def options_of(reconfiguration: Json) -> ReconfigurationOptions:
    return ReconfigurationOptions.of(reconfiguration, spec_of(reconfiguration).policy)


def crds() -> list[Json]:
    return node_rollout.crds_with_records(RECONFIGURATION, ReconfigurationSpec, "reconf")
