"""CoreDNS and kube-proxy: whether kubeadm manages them here, and whether it has upgraded them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from slipway_operator.activities.kubeadm.addon_edits import AddonEdit, adopted_in, edits_in, patch_for
from slipway_operator.activities.kubeadm.adopted import ADOPT, ADOPTED
from slipway_operator.activities.kubeadm.cluster import upgrade_configuration
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.rules import Defect, Trait, has, rules_of, suffers
from slipway_operator.core.kinds import DAEMON_SET, DEPLOYMENT
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version, image_version

COREDNS = "coredns"
KUBE_PROXY = "kube-proxy"
WORKLOADS = {COREDNS: DEPLOYMENT, KUBE_PROXY: DAEMON_SET}
_SECTIONS = {COREDNS: "dns", KUBE_PROXY: "proxy"}
_PATCH_TARGETS = {COREDNS: "corednsdeployment", KUBE_PROXY: "kubeproxydaemonset"}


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
        kept = self.adopted if has(hops[0], Trait.PATCHES_COREDNS) else []
        lost = [each for each in self._edits if each not in kept]
        if lost and not any(name.startswith(_PATCH_TARGETS[self.name]) for name in patches):
            is_curable = has(hops[0], Trait.PATCHES_COREDNS) and all(each in self.adoptable for each in lost)
            yield self._losing(lost, f"To keep that, run: {ADOPT}" if is_curable else self._by_hand)

    def refuse_adoption(self) -> Iterator[Finding]:
        if stuck := [each for each in self._edits if each not in self.adoptable]:
            why = "a value there may be secret" if self.name == COREDNS else "kubeadm cannot patch it before v1.37"
            yield self._losing(stuck, f"That cannot be adopted, since {why}. {self._by_hand}")

    @property
    def adoptable(self) -> list[AddonEdit]:
        return [each for each in self._edits if self.name == COREDNS and not each.may_be_secret]

    @property
    def adopted(self) -> list[AddonEdit]:
        return adopted_in(self.workload, self.name) if self.name == COREDNS and self.is_managed else []

    @property
    def adopted_patches(self) -> dict[str, str]:
        containers = [each["name"] for each in dig(self.workload, "spec", "template", "spec", "containers", default=[])]
        name = f"{_PATCH_TARGETS[self.name]}{ADOPTED}fields+strategic.yaml"
        return {name: patch_for(self.adopted, containers)} if self.adopted else {}

    @property
    def _edits(self) -> list[AddonEdit]:
        return edits_in(self.workload, self.name) if self.is_managed else []

    @property
    def _by_hand(self) -> str:
        return (
            f"Put it in a patch named {_PATCH_TARGETS[self.name]}.yaml in slipway.dev/kubeadm-patches (CoreDNS from "
            f"v1.31, kube-proxy from v1.37), or list {self.phase} in skipPhases of slipway.dev/kubeadm-config."
        )

    def _losing(self, edits: Sequence[AddonEdit], fix: str) -> Finding:
        where = f"the {WORKLOADS[self.name].name} kube-system/{self.name}"
        text = f"kubeadm will reset {some({each.field for each in edits})} in {where}. {fix}"
        return Finding(check="hand-edits", subject=self.name, text=text)
