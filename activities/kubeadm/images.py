"""Which images a release needs, given the cluster's and the user's kubeadm configuration."""

from collections.abc import Iterable
from typing import Self

import yaml

from slipway_operator.activities.kubeadm.cluster import upgrade_configuration
from slipway_operator.activities.kubeadm.rules import Trait, has, rules_of
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig
from slipway_operator.core.versions import Version

_EVERYWHERE = ("kube-proxy", "pause")
_ALL = ("kube-apiserver", "kube-controller-manager", "kube-scheduler", *_EVERYWHERE, "coredns", "etcd")
_SOURCE = ("imageRepository", "imageTag")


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
        """From what `kubeadm config images list` prints, among its warnings."""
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
