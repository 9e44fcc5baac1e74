"""From upstream's commands to the engine's steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slipway_operator.activities.kubeadm import actions
from slipway_operator.activities.kubeadm.actions import UPSTREAM_RELEASES, KubeadmUpgrade
from slipway_operator.activities.kubeadm.addons import Addon
from slipway_operator.activities.kubeadm.certificates import DEFAULT_FOLDER, validity_hours
from slipway_operator.activities.kubeadm.etcd import chosen_tag
from slipway_operator.activities.kubeadm.images import Images
from slipway_operator.activities.kubeadm.models import AtVersion, Command, GroupSpec
from slipway_operator.activities.kubeadm.options import REPORT_CERTIFICATES, ROLL_BACK, KubeadmOptions
from slipway_operator.activities.kubeadm.rules import Trait, has
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json, Model
from slipway_operator.core.node_task import Action
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import Stage, Wave, arrange
from slipway_operator.core.steps import ApiStep, Drain, HealthGate, OnNode, Step, Uncordon
from slipway_operator.core.versions import Version

CHECK_VERSIONS, CONTROL_PLANE_READY = "check-versions", "control-plane-ready"
NOTE_CONTAINERS, NEW_CONTAINERS = "note-containers", "new-containers"
PREFLIGHT, BACK_UP, VERIFY = "preflight", "back-up", "verify"
_UPGRADE_ETCD = "upgrade-etcd"
CHECK_ETCD, SNAPSHOT, ETCD_READY = "check-etcd", "snapshot", "etcd-ready"
KUBELET_BEFORE = "kubeletBefore"
"""In a node's progress: the version that `slipway rollback` returns it to."""


class GroupDetail(Model):
    """What a stage needs to show itself as a RuntimeTaskGroup."""

    order: str
    step: str
    spec: GroupSpec
    commands: list[int]
    """For each of the stage's steps, the number of the command that it belongs to."""


@dataclass(frozen=True)
class KubeadmEnvironment:
    """How this cluster gets its binaries and calls kubeadm."""

    options: KubeadmOptions
    release_url: str
    config: str = ""
    patches: dict[str, str] = field(default_factory=dict)
    cluster: Json = field(default_factory=dict)
    """kubeadm's ClusterConfiguration."""
    release_ca: str = ""
    addons: Sequence[Addon] = ()
    latest: Mapping[int, Version] = field(default_factory=dict)
    """The newest patch release of each minor for which the mirror names one."""

    @property
    def images(self) -> Images:
        return Images.of(self.cluster, self.config, [addon.name for addon in self.addons if not addon.is_managed])

    @property
    def uses_packages(self) -> bool:
        """Whoever names a folder or a mirror of binaries, here or to the worker, wants those binaries."""
        chose_binaries = self.release_url != UPSTREAM_RELEASES or self.options.release_url or self._names_folder
        return bool(self.options.package_repository) or not chose_binaries

    @property
    def _names_folder(self) -> bool:
        return "binary_dir" in self.options.model_fields_set

    @property
    def _folder(self) -> Json:
        return {"binary_dir": self.options.binary_dir, "follow_systemd": not self._names_folder}

    @property
    def certificates_dir(self) -> str:
        return str(self.cluster.get("certificatesDir") or DEFAULT_FOLDER)

    @property
    def _certificates(self) -> Json:
        return {"certificates_dir": self.certificates_dir, "validity_hours": validity_hours(self.cluster)}

    def stage(
        self, order: str, step: str, spec: GroupSpec, nodes: Sequence[Json], *, extra: "PrePostSteps | None" = None
    ) -> Stage:
        """Slipway's own checks count as part of the command that they stand next to."""
        commands = spec.template.spec.commands if spec.template.spec else []
        extra = extra or PrePostSteps(self._checks_of_a_rollback(commands))
        numbered = [
            (number, each) for number, command in enumerate(commands, 1) for each in self._steps(command, extra)
        ]
        numbered = [
            *((1, each) for each in extra.before),
            *numbered,
            *((len(commands), each) for each in extra.after),
        ]
        detail = GroupDetail(order=order, step=step, spec=spec, commands=[number for number, _ in numbered])
        steps = [each for _, each in numbered]
        non_disruptive = self.options.purpose == REPORT_CERTIFICATES and all(command.preflight for command in commands)
        waves = (
            [Wave(name="nodes", nodes=list(map(name_of, nodes)))] if non_disruptive else arrange(nodes, self.options)
        )
        return Stage(
            name=f"{order}-{step}", steps=steps, waves=waves, non_disruptive=non_disruptive, detail=detail.wire()
        )

    def _checks_of_a_rollback(self, commands: Sequence[Command]) -> list[Step]:
        """No node is drained for a kubelet that it has not kept."""
        kubelets = [each.upgrade_kubelet_and_kubeactl for each in commands if self.options.purpose == ROLL_BACK]
        return [OnNode.doing(actions.FindKeptKubelet(version=each.kubernetes_version)) for each in kubelets if each]

    def preflight(
        self,
        version: Version,
        staged: Sequence[Version],
        nodes: list[str],
        etcd: Mapping[Version, Version],
        *,
        local: bool,
    ) -> Stage:
        """`etcd` has the patch that etcd needs before a release."""
        action = actions.Preflight(
            **self._source(local),
            versions=list(map(str, staged)),
            next_version=str(version),
            images=self.images,
            etcd_patches={str(each): self.etcd_tag(etcd[each]) for each in staged if each in etcd},
            certificates_dir=self.certificates_dir,
        )
        step = ApiStep(title="preflight", name=PREFLIGHT, arguments={"version": str(version), "action": action.wire()})
        spec = GroupSpec.model_validate({"template": {"spec": {"commands": [{"preflight": {}}]}}})
        detail = GroupDetail(order=f"{version}-00", step=PREFLIGHT, spec=spec, commands=[1])
        waves = [Wave(name="nodes", nodes=nodes)]
        return Stage(name=preflight_name(version), steps=[step], waves=waves, non_disruptive=True, detail=detail.wire())

    def etcd_tag(self, patch: Version) -> str:
        return chosen_tag(self.images.etcd_tag(patch), self.options.etcd_tag)

    def upgrade_etcd(self, version: Version, patch: Version, spec: GroupSpec, nodes: Sequence[Json]) -> Stage:
        action = actions.UpgradeEtcd(
            tag=self.etcd_tag(patch), certificates_dir=self.certificates_dir, pull=self.images.pull
        )
        at = {"version": str(version), "patch": str(patch)}
        steps: list[Step] = [
            ApiStep(title="check etcd's version", name=CHECK_ETCD, arguments=at),
            ApiStep(
                title="snapshot etcd, once", name=SNAPSHOT, arguments=self._back_up(f"etcd-{action.tag}", True).wire()
            ),
            OnNode.doing(action),
            ApiStep(title="wait for the pod of etcd", name=ETCD_READY, arguments=at),
        ]
        detail = GroupDetail(order=f"{version}-00", step=_UPGRADE_ETCD, spec=spec, commands=[1] * len(steps))
        return Stage(name=etcd_name(version), steps=steps, waves=arrange(nodes, self.options), detail=detail.wire())

    def back_up(self, version: Version, *, etcd: bool) -> Step:
        action = self._back_up(str(version), etcd)
        return ApiStep(title=action.describe(), name=BACK_UP, arguments=action.wire()) if etcd else OnNode.doing(action)

    def _back_up(self, before: str, etcd: bool) -> actions.BackUp:
        copy_to = self.options.backup_copy_dir
        return actions.BackUp(version=before, etcd=etcd, certificates_dir=self.certificates_dir, copy_to=copy_to)

    def _source(self, local: bool) -> Json:
        mirror = {"release_url": self.release_url, "release_ca": self.release_ca, "use_packages": self.uses_packages}
        return self._folder | ({} if local else mirror)

    def _steps(self, command: Command, extra: "PrePostSteps") -> list[Step]:
        if command.kubectl_drain:
            return [Drain()]
        if command.kubectl_uncordon:
            return [Uncordon()]
        step = OnNode.doing(self._action(command, extra))
        if kubelet := command.upgrade_kubelet_and_kubeactl:
            version = kubelet.kubernetes_version
            return [step, HealthGate(title=f"wait until Ready at {version}", version=version)]
        if command.kubeadm_renew_certificates:
            before = ApiStep(title="note the running containers", name=NOTE_CONTAINERS)
            return [before, step, ApiStep(title="wait for the static pods to restart", name=NEW_CONTAINERS)]
        return [step]

    def _action(self, command: Command, extra: "PrePostSteps") -> Action:
        unused = [addon.phase for addon in self.addons if addon.is_unused]
        if kubeadm := command.upgrade_kubeadm:
            if not kubeadm.kubernetes_version and not kubeadm.local:
                raise BadInput("upgradeKubeadm.kubernetesVersion: this field is required unless local is true.")
            return actions.InstallKubeadm(**self._source(kubeadm.local), version=kubeadm.kubernetes_version or "")
        if kubelet := command.upgrade_kubelet_and_kubeactl:
            version, patience = kubelet.kubernetes_version, self.options.ready_timeout
            if self.options.purpose == ROLL_BACK:
                return actions.RestoreKubelet(**self._folder, version=version, patience=patience)
            return actions.UpgradeKubelet(**self._source(kubelet.local), version=version, patience=patience)
        if apply := command.kubeadm_upgrade_apply:
            skips = {"skip_kube_proxy": apply.skip_kube_porxy, "skip_phases": unused} if _has_phases(apply) else {}
            return self._kubeadm(apply=apply.kubernetes_version, dry_run=apply.dry_run, **skips)
        if node := command.kubeadm_upgrade_node:
            skips = {"skip_kube_proxy": extra.defer_kube_proxy, "skip_phases": unused} if extra.skips_addons else {}
            return self._kubeadm(dry_run=node.dry_run, **skips)
        if (proxy := command.kubeadm_upgrade_kube_proxy) and _has_phases(proxy):
            return self._kubeadm(only_kube_proxy=True)
        if renew := command.kubeadm_renew_certificates:
            names = list(dict.fromkeys(renew.commands)) or ["all"]
            return actions.RenewCertificate(**self._folder, **self._certificates, certificates=names)
        if command.preflight and self.options.purpose == REPORT_CERTIFICATES:
            return actions.ReadCertificates(certificates_dir=self.certificates_dir)
        if command.preflight:
            return actions.CheckKubeadm(**self._folder)
        return actions.Rehearse(seconds=command.wait.seconds if command.wait else 0, fail=bool(command.fail))

    def _kubeadm(self, **particulars: object) -> KubeadmUpgrade:
        shared = {
            **self._folder,
            **self._certificates,
            "config": self.config,
            "patches": self.patches,
            "ignore_preflight_errors": self.options.ignore_preflight_errors,
        }
        return KubeadmUpgrade.model_validate(shared | particulars)


@dataclass(frozen=True)
class PrePostSteps:
    """What a generated group adds to its commands."""

    before: Sequence[Step] = ()
    after: Sequence[Step] = ()
    skips_addons: bool = False
    """Its `upgrade node` runs on control planes, with a kubeadm that can skip an addon."""
    defer_kube_proxy: bool = False


def _has_phases(command: AtVersion) -> bool:
    return has(Version.parse(command.kubernetes_version), Trait.PHASES)


def apply_name(version: Version) -> str:
    return f"{version}-01-upgrade-apply"


def etcd_name(version: Version) -> str:
    return f"{version}-00-{_UPGRADE_ETCD}"


def moves_control_plane(stages: Sequence[Stage], version: Version) -> bool:
    return any(stage.name in (apply_name(version), f"{version}-02-upgrade-cp") for stage in stages)


def preflight_name(version: Version) -> str:
    return f"{version}-00-{PREFLIGHT}"


def check_versions(part: str, version: Version) -> ApiStep:
    """Another operation may have run since the plan was made. `part` is cluster, addons, control-plane or kubelet."""
    return ApiStep(title="check versions", name=CHECK_VERSIONS, arguments={"part": part, "version": str(version)})


def control_plane_ready(version: Version) -> ApiStep:
    title = f"wait for the control plane at {version}"
    return ApiStep(title=title, name=CONTROL_PLANE_READY, arguments={"version": str(version)})


def verify(version: Version, *, dns_is_up: bool) -> ApiStep:
    """It follows the last run of kubeadm on the control planes. CoreDNS need only be as well as it was."""
    arguments = {"version": str(version), "dnsWasUp": dns_is_up}
    return ApiStep(title="check the addons and every control plane", name=VERIFY, arguments=arguments)
