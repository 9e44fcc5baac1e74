"""Which versions a cluster really runs, read from its control-plane pods and its kubelets."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import yaml

from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, is_true, labels_of
from slipway_operator.core.versions import Version

COMPONENTS = ("kube-apiserver", "kube-controller-manager", "kube-scheduler")
CONTROL_PLANE_PODS = f"component in ({','.join(COMPONENTS)})"
STATIC_PODS = f"component in (etcd,{','.join(COMPONENTS)})"
Running = tuple[Version, bool]
"""A static pod's version, and whether it is ready."""


def mapping_in(text: str) -> Json:
    """Empty unless the text is a YAML mapping."""
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError:
        return {}
    return config if isinstance(config, dict) else {}


def cluster_configuration(kubeadm_config: Json | None) -> Json:
    return mapping_in(dig(kubeadm_config, "data", "ClusterConfiguration", default=""))


def upgrade_configuration(text: str) -> Json:
    documents = yaml.safe_load_all(text) if text else ()
    return next((each for each in documents if dig(each, "kind") == "UpgradeConfiguration"), {})


def image_version(image: str) -> Version | None:
    return Version.find(image.partition("@")[0].rpartition("/")[2].partition(":")[2])


def flags_of(pod: Json) -> dict[str, list[str]]:
    container, flags = pod["spec"]["containers"][0], dict[str, list[str]]()
    name = ""
    for word in map(str, (*container.get("command", ()), *container.get("args", ()))):
        if word.startswith("-"):
            name, _, word = word.partition("=")
        if name:
            flags.setdefault(name, []).append(word)
    return flags


def with_tag(image: str, tag: str) -> str:
    """Without its digest, which would overrule the tag."""
    repository, slash, name = image.partition("@")[0].rpartition("/")
    return f"{repository}{slash}{name.partition(':')[0]}:{tag}"


def pod_version(pod: Json) -> Version | None:
    return image_version(pod["spec"]["containers"][0]["image"])


@dataclass(frozen=True)
class ControlPlane:
    pods: dict[str, dict[str, Running]]
    """By node and component."""
    configured: Version | None
    """What `kubeadm upgrade apply` last wrote to kubeadm-config. `upgrade node` goes by it."""
    etcd: dict[str, Running] = field(default_factory=dict)
    """By node. Empty for an external etcd."""

    @classmethod
    def read(cls, pods: Iterable[Json], kubeadm_config: Json | None) -> Self:
        found: dict[str, dict[str, Running]] = {}
        etcd = {}
        for pod in pods:
            if (version := pod_version(pod)) and (node := pod["spec"].get("nodeName")):
                if (component := labels_of(pod)["component"]) == "etcd":
                    etcd[node] = version, is_true(pod, "Ready")
                else:
                    found.setdefault(node, {})[component] = version, is_true(pod, "Ready")
        return cls(found, Version.find(str(cluster_configuration(kubeadm_config).get("kubernetesVersion"))), etcd)

    @property
    def oldest_etcd(self) -> Version | None:
        return min((version for version, _ in self.etcd.values()), default=None)

    def version_on(self, node: str) -> Version | None:
        """A node counts as upgraded only when all its components are."""
        return min((version for version, _ in self.pods.get(node, {}).values()), default=None)

    def versions(self) -> list[Version]:
        return [version for components in self.pods.values() for version, _ in components.values()]

    def oldest_api_server(self) -> tuple[Version, str] | None:
        servers = [(pods["kube-apiserver"][0], node) for node, pods in self.pods.items() if "kube-apiserver" in pods]
        return min(servers, default=None)

    def behind(self, version: Version) -> list[str]:
        return [
            f"{component} on {node} is {running}"
            for node, components in self.pods.items()
            for component, (running, _) in components.items()
            if running < version
        ]

    def is_applied(self, version: Version) -> bool:
        """Both must hold: an `upgrade apply` can fail after it has replaced the pods."""
        upgraded = any((self.version_on(node) or Version(0, 0, 0)) >= version for node in self.pods)
        return upgraded and (self.configured is None or self.configured >= version)

    def obstacle(self, node: str, version: Version) -> str:
        for component in COMPONENTS:
            running, ready = self.pods.get(node, {}).get(component, (None, False))
            if running is None or running < version or not ready:
                state = f"{running}, {'ready' if ready else 'not ready'}" if running else "absent"
                return f"{component} to be ready at {version} (it is {state})"
        return ""
