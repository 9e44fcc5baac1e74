"""Which versions a cluster runs, and which images a release needs under kubeadm's configuration."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import yaml

from slipway_operator.activities.kubeadm.rules import Trait, has, rules_of
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig, is_true, labels_of
from slipway_operator.core.trial import COMPONENTS, emulated, pod_version
from slipway_operator.core.versions import Version

STATIC_PODS = f"component in (etcd,{','.join(COMPONENTS)})"
Running = tuple[Version, bool]
"""A static pod's version, and whether it is ready."""
_EVERYWHERE = ("kube-proxy", "pause")
_ALL = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", *_EVERYWHERE, "coredns", "etcd")
_SOURCE = ("imageRepository", "imageTag")


def mapping_in(text: str) -> Json:
    """Empty unless the text is a YAML mapping."""
    try:
        config = yaml.safe_load(text)
    except yaml.YAMLError:
        return {}
    return config if isinstance(config, dict) else {}


class _ForGo(yaml.SafeDumper):
    """Go's parser takes more words for booleans and numbers than PyYAML does, so those are quoted too."""

    def ignore_aliases(self, data: object) -> bool:
        return True


_ForGo.add_implicit_resolver("!go", re.compile(r"(?:[yYnN]|[-+]?\.?\d[\d_.]*(?:[eE][-+]?\d+)?|0[oO]\d+)$"), None)


def yaml_of(*documents: Json) -> str:
    """For kubeadm or a kubelet to read."""
    return yaml.dump_all(documents, Dumper=_ForGo)


def cluster_configuration(kubeadm_config: Json | None) -> Json:
    return mapping_in(dig(kubeadm_config, "data", "ClusterConfiguration", default=""))


def upgrade_configuration(text: str) -> Json:
    documents = yaml.safe_load_all(text) if text else ()
    return next((each for each in documents if dig(each, "kind") == "UpgradeConfiguration"), {})


def flags_of(pod: Json) -> dict[str, list[str]]:
    container = pod["spec"]["containers"][0]
    flags = dict[str, list[str]]()
    name = ""
    for word in map(str, (*container.get("command", ()), *container.get("args", ()))):
        if word.startswith("-"):
            name, _, word = word.partition("=")
        if name:
            flags.setdefault(name, []).append(word)
    return flags


def with_tag(image: str, tag: str) -> str:
    """The image at that tag and without its digest, which would overrule the tag."""
    repository, slash, name = image.partition("@")[0].rpartition("/")
    return f"{repository}{slash}{name.partition(':')[0]}:{tag}"


@dataclass(frozen=True)
class ControlPlane:
    pods: dict[str, dict[str, Running]]
    """By node and component. One that is on trial counts as the release that it emulates."""
    configured: Version | None
    """What `kubeadm upgrade apply` last wrote to kubeadm-config. `upgrade node` goes by it."""
    etcd: dict[str, Running] = field(default_factory=dict)
    """By node. Empty for an external etcd."""
    trials: dict[str, Version] = field(default_factory=dict)
    """The release that is on trial, by node."""

    @classmethod
    def read(cls, pods: Iterable[Json], kubeadm_config: Json | None) -> Self:
        found: dict[str, dict[str, Running]] = {}
        etcd = {}
        trials: dict[str, Version] = {}
        for pod in pods:
            if (version := pod_version(pod)) and (node := pod["spec"].get("nodeName")):
                if (component := labels_of(pod)["component"]) == "etcd":
                    etcd[node] = version, is_true(pod, "Ready")
                else:
                    found.setdefault(node, {})[component] = emulated(pod) or version, is_true(pod, "Ready")
                    trials |= {node: version} if emulated(pod) else {}
        configured = Version.find(str(cluster_configuration(kubeadm_config).get("kubernetesVersion")))
        return cls(found, configured, etcd, trials)

    @property
    def oldest_etcd(self) -> Version | None:
        return min((version for version, _ in self.etcd.values()), default=None)

    def etcd_behind(self, patch: Version) -> list[str]:
        return [node for node, (running, _) in self.etcd.items() if running < patch]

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
        """Both the pods and kubeadm-config must show it: `upgrade apply` can fail after it has replaced the pods."""
        upgraded = any((self.version_on(node) or Version(0, 0, 0)) >= version for node in self.pods)
        return upgraded and (self.configured is None or self.configured >= version)

    def obstacle(self, node: str, version: Version) -> str:
        for component in COMPONENTS:
            running, ready = self.pods.get(node, {}).get(component, (None, False))
            if running is None or running < version or not ready:
                state = f"{running}, {'ready' if ready else 'not ready'}" if running else "absent"
                return f"{component} to be ready at {version} (it is {state})"
        return ""


class Images(Model):
    configuration: Json = {}
    """The part of the ClusterConfiguration that names images. The rest may hold secrets."""
    unused: list[str] = []
    pull: bool = True

    @classmethod
    def of(cls, cluster: Json, upgrade_config: str, unused_addons: Iterable[str] = ()) -> Self:
        upgrade = upgrade_configuration(upgrade_config)

        def source(*path: str) -> Json:
            return {key: value for key in _SOURCE if (value := dig(cluster, *path, key))}

        leaves_etcd = dig(cluster, "etcd", "external") or dig(upgrade, "apply", "etcdUpgrade") is False
        configuration = {"apiVersion": cluster.get("apiVersion", "kubeadm.k8s.io/v1beta4"), **source()}
        return cls(
            configuration=configuration | {"dns": source("dns"), "etcd": {"local": source("etcd", "local")}},
            unused=[*unused_addons, *(["etcd"] if leaves_etcd else [])],
            pull=all(dig(upgrade, command, "imagePullPolicy") != "Never" for command in ("apply", "node")),
        )

    def config_file(self, version: str) -> str:
        # Without an address kubeadm looks for a default route, which an offline node may lack. It is never used.
        init = {"kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": "192.0.2.1"}}
        cluster = self.configuration | {"kind": "ClusterConfiguration", "kubernetesVersion": version}
        if has(Version.parse(version), Trait.V1BETA4):  # These fields are the same in v1beta3, which v1.37 refuses.
            cluster["apiVersion"] = "kubeadm.k8s.io/v1beta4"
        return yaml.safe_dump_all([{"apiVersion": cluster["apiVersion"], **init}, cluster])

    def etcd_of(self, release: Version) -> Version | None:
        """The oldest etcd that kubeadm may install for a release of that minor."""
        return None if "etcd" in self.unused else Version.find(self._pinned_etcd) or rules_of(release.minor).etcd

    def etcd_tag(self, version: Version) -> str:
        """Kubernetes' registry spells it 3.5.32-0, and etcd's own spell it v3.5.32."""
        return str(version) if self._pinned_etcd.startswith("v") else f"{str(version)[1:]}-0"

    def with_etcd(self, image: str) -> Self:
        repository, _, name = image.rpartition("/")
        local = {"imageRepository": repository, "imageTag": name.partition(":")[2]}
        return self.but(configuration=self.configuration | {"etcd": {"local": local}})

    @property
    def _pinned_etcd(self) -> str:
        return str(dig(self.configuration, "etcd", "local", "imageTag", default=""))

    @staticmethod
    def argv(kubeadm: str, verb: str, config_file: str) -> list[str]:
        return [kubeadm, "config", "images", verb, f"--config={config_file}"]

    def needed(self, listing: str, *, control_plane: bool) -> list[str]:
        """Picks this node's images out of what `kubeadm config images list` prints, among its warnings."""
        wanted = set(_ALL if control_plane else _EVERYWHERE) - set(self.unused)
        lines = (line for line in listing.splitlines() if " " not in line)
        return [line for line in lines if line.rpartition("/")[2].partition(":")[0] in wanted]

    def describe(self, version: str, etcd_patch: str = "") -> list[str]:
        """Only a release's own kubeadm knows the tags of the images that are versioned apart."""
        places = {"coredns": self.configuration["dns"], "etcd": self.configuration["etcd"]["local"]}
        lines = []
        for name in (name for name in _ALL if name not in self.unused):
            own = places.get(name, {})
            repository = own.get("imageRepository") or self.configuration.get("imageRepository", "registry.k8s.io")
            repository += "/coredns" if (name, repository) == ("coredns", "registry.k8s.io") else ""
            tag = version if name.startswith("kube-") else own.get("imageTag")
            image = f"{repository}/{name}" + (f":{tag}" if tag else f", at the tag that kubeadm {version} names")
            lines.append(image if name in _EVERYWHERE else f"{image} (control planes)")
            if name == "etcd" and etcd_patch:
                lines.append(f"{repository}/etcd:{etcd_patch}, which etcd needs first (control planes)")
        return lines
