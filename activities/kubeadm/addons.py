"""CoreDNS and kube-proxy: whether kubeadm manages them here, and whether it has upgraded them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from slipway_operator.activities.kubeadm.cluster import image_version, upgrade_configuration
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.rules import Defect, Trait, has, rules_of, suffers
from slipway_operator.core.kinds import DAEMON_SET, DEPLOYMENT
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

COREDNS = "coredns"
KUBE_PROXY = "kube-proxy"
WORKLOADS = {COREDNS: DEPLOYMENT, KUBE_PROXY: DAEMON_SET}
_SECTIONS = {COREDNS: "dns", KUBE_PROXY: "proxy"}
_PATCH_TARGETS = {COREDNS: "corednsdeployment", KUBE_PROXY: "kubeproxydaemonset"}
_NOT_EDITS = ("image", "kubectl.kubernetes.io/restartedAt")


@dataclass(frozen=True)
class Addon:
    name: str
    workload: Json | None
    has_config_map: bool
    settings: Json
    """Its section of the ClusterConfiguration."""
    skipped: bool
    """The user's UpgradeConfiguration skips its phase."""

    @classmethod
    def read(cls, name: str, workload: Json | None, config_map: Json | None, cluster: Json, config: str) -> "Addon":
        upgrade = upgrade_configuration(config)
        skips = {phase for command in ("apply", "node") for phase in dig(upgrade, command, "skipPhases", default=[])}
        settings = dig(cluster, _SECTIONS[name], default={})
        return cls(name, workload, bool(config_map), settings, bool(skips & {"addon", f"addon/{name}"}))

    @property
    def phase(self) -> str:
        return f"addon/{self.name}"

    @property
    def is_unused(self) -> bool:
        """A missing ConfigMap counts too: that told kubeadm to leave an addon out before it could skip phases."""
        return bool(self.settings.get("disabled")) or not self.has_config_map or not self.workload

    @property
    def is_managed(self) -> bool:
        return not self.is_unused and not self.skipped

    @property
    def version(self) -> Version | None:
        containers = dig(self.workload, "spec", "template", "spec", "containers", default=[])
        return next((image_version(each["image"]) for each in containers if each["name"] == self.name), None)

    @property
    def is_rolled_out(self) -> bool:
        """For a Deployment: every replica is of the newest template, and available."""
        status = dig(self.workload, "status", default={})
        wanted = dig(self.workload, "spec", "replicas", default=0)
        counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")}
        return counts == {wanted} and status.get("observedGeneration") == dig(self.workload, "metadata", "generation")

    def is_behind(self, release: Version) -> bool:
        pinned = Version.find(str(self.settings.get("imageTag", "")))
        least = release if self.name == KUBE_PROXY else pinned or rules_of(release.minor).coredns
        return bool(self.is_managed and self.version and least and self.version < least)

    def check(self, hops: Sequence[Version], patches: Mapping[str, str]) -> Iterator[Finding]:
        if self.has_config_map and not self.workload and not has(hops[0], Trait.PHASES):
            text = (
                f"kubeadm {hops[0]} would install {self.name} again, because its ConfigMap is still there. "
                f"Delete the ConfigMap kube-system/{self.name}."
            )
            yield Finding(check="addons", subject=self.name, text=text)
        for hop in hops:
            if self.is_unused and suffers(hop, Defect.INSTALLS_DISABLED_ADDONS):
                text = (
                    f"kubeadm {hop} installs {self.name} where it is disabled. Slipway has it skip that phase; "
                    "if you run it by hand, do the same. Later patches are mended."
                )
                yield Finding(check="release", subject=str(hop), text=text, blocking=False)
        target = _PATCH_TARGETS[self.name]
        if self.is_managed and (edited := self._edited()) and not any(name.startswith(target) for name in patches):
            text = (
                f"kubeadm will reset {some(edited)} in the {WORKLOADS[self.name].name} kube-system/{self.name}. "
                f"Put that in a patch named {target}.yaml in slipway.dev/kubeadm-patches (CoreDNS from v1.31, "
                f"kube-proxy from v1.37), or list {self.phase} in skipPhases of slipway.dev/kubeadm-config."
            )
            yield Finding(check="hand-edits", subject=self.name, text=text)

    def _edited(self) -> set[str]:
        """kubeadm replaces the whole pod template, and the API server knows who else has written into it."""
        entries = dig(self.workload, "metadata", "managedFields", default=[])
        templates = [dig(each, "fieldsV1", "f:spec", "f:template") for each in entries if each["manager"] != "kubeadm"]
        found = set()
        for template in filter(None, templates):
            spec = dict(template.get("f:spec", {}))
            containers = spec.pop("f:containers", {}).values()
            for fields in (spec, *containers, *template.get("f:metadata", {}).values()):
                found |= {key.removeprefix("f:") for key in fields if key.startswith("f:")}
        return found - set(_NOT_EDITS)
