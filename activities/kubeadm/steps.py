"""The typed steps of which every Operation's plan is made, and how a list of them becomes a stage.

A step says which of the engine's steps do its work, and which of upstream's commands its RuntimeTask shows for it.
The names and arguments that it gives the engine are stored in plans, and count toward their ids.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import ClassVar, Literal

from slipway_operator.activities.kubeadm import actions, models
from slipway_operator.activities.kubeadm.addons import Addon
from slipway_operator.activities.kubeadm.certificates import DEFAULT_FOLDER, validity_hours
from slipway_operator.activities.kubeadm.cluster import Images
from slipway_operator.activities.kubeadm.etcd import chosen_tag
from slipway_operator.activities.kubeadm.models import GroupSpec, KubeadmOptions, TaskCommand, TaskSpec, Template
from slipway_operator.activities.kubeadm.rules import Trait, has
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import Stage, Wave, arrange
from slipway_operator.core.selectors import LabelSelector, Requirement
from slipway_operator.core.steps import ApiStep, Drain, HealthGate, OnNode, Step, Uncordon
from slipway_operator.core.versions import Version

KUBELET_BEFORE = "kubeletBefore"
"""In a node's progress: the version that `slipway rollback` returns it to."""
CONTROL_PLANE_BEFORE = "controlPlaneBefore"
"""In an upgrade's detail: the version that `slipway rollback --control-plane` returns to."""
LIVE_OPTIONS = "liveOptions"
"""In a plan's detail: its steps read kubeadm's options afresh. The plans of 0.1.0 hold a copy instead."""
CONTROL_PLANES = LabelSelector(match_expressions=[Requirement(key=CONTROL_PLANE_LABEL, operator="Exists")])
WORKERS = LabelSelector(match_expressions=[Requirement(key=CONTROL_PLANE_LABEL, operator="DoesNotExist")])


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
    def unused_phases(self) -> list[str]:
        return [addon.phase for addon in self.addons if addon.is_unused]

    @property
    def uses_packages(self) -> bool:
        """Whoever names a folder or a mirror of binaries, here or to the worker, wants those binaries."""
        chose_binaries = self.release_url != actions.UPSTREAM_RELEASES or self.options.release_url or self._names_folder
        return bool(self.options.package_repository) or not chose_binaries

    @property
    def certificates_dir(self) -> str:
        return str(self.cluster.get("certificatesDir") or DEFAULT_FOLDER)

    def etcd_tag(self, patch: Version) -> str:
        return chosen_tag(self.images.etcd_tag(patch), self.options.etcd_tag)

    def backup(self, before: str, *, etcd: bool) -> actions.BackUp:
        action = actions.BackUp(version=before, etcd=etcd, certificates_dir=self.certificates_dir)
        return action.but(copy_to=self.options.backup_copy_dir, keep=self.options.keep_backups)

    def kubeadm(self, **particulars: object) -> actions.KubeadmUpgrade:
        upgrade = actions.KubeadmUpgrade(
            **self.with_certificates(),
            config=self.config,
            patches=self.patches,
            ignore_preflight_errors=self.options.ignore_preflight_errors,
        )
        return upgrade.but(**particulars)

    # Each of these three gives the fields of the base of actions that it is named after.

    def with_binaries(self) -> Json:
        return {"binary_dir": self.options.binary_dir, "follow_systemd": not self._names_folder}

    def with_certificates(self) -> Json:
        own = {"certificates_dir": self.certificates_dir, "validity_hours": validity_hours(self.cluster)}
        return self.with_binaries() | own

    def from_mirror(self, *, local: bool) -> Json:
        mirror = {"release_url": self.release_url, "release_ca": self.release_ca, "use_packages": self.uses_packages}
        return self.with_binaries() | ({} if local else mirror)

    @property
    def _names_folder(self) -> bool:
        return "binary_dir" in self.options.model_fields_set


class KubeadmStep(Model):
    non_disruptive: ClassVar[bool] = False

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        raise NotImplementedError

    def command(self) -> TaskCommand | None:
        """A step that shows no command counts as part of the command before it, or else of the first."""
        return None


class WorkerStep(KubeadmStep):
    """A step that the worker performs, by the table in `worker_steps`. Its fields are usually its arguments."""

    name: ClassVar[str]
    title: ClassVar[str]
    """Its fields may appear in braces."""

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [ApiStep(title=self.title.format_map(dict(self)), name=self.name, arguments=self.wire())]


class GroupDetail(Model):
    """What a stage needs to show itself as a RuntimeTaskGroup."""

    order: str
    step: str
    spec: GroupSpec
    commands: list[int]
    """For each of the stage's steps, the number of the command that it belongs to."""


def group_of(steps: Sequence[KubeadmStep], selector: LabelSelector, node_filter: str = "") -> GroupSpec:
    """The steps in upstream's terms."""
    commands = [command for step in steps if (command := step.command())]
    template = Template(spec=TaskSpec(commands=commands))
    return GroupSpec(node_selector=selector, node_filter=node_filter, template=template)


def stage_of(
    name: str, nodes: Sequence[Json], steps: Sequence[KubeadmStep], group: GroupSpec, environment: KubeadmEnvironment
) -> Stage:
    """`name` is the group's order and then its label, as in 01-renew or v1.34.3-04-upgrade-worker."""
    numbers = accumulate(int(step.command() is not None) for step in steps)
    numbered = [
        (max(number, 1), each) for number, step in zip(numbers, steps, strict=True) for each in step.expand(environment)
    ]
    order, label = re.split("-(?=[a-z])", name, maxsplit=1)
    non_disruptive = all(step.non_disruptive for step in steps)
    at_once = [Wave(name="nodes", nodes=list(map(name_of, nodes)))]
    return Stage(
        name=name,
        steps=[step for _, step in numbered],
        waves=at_once if non_disruptive else arrange(nodes, environment.options),
        non_disruptive=non_disruptive,
        detail=GroupDetail(order=order, step=label, spec=group, commands=[number for number, _ in numbered]).wire(),
    )


def prepared_ahead(stage: Stage) -> Stage:
    """For a stage whose steps leave a node in full service until its drain, or throughout if it has none."""
    return stage.but(preparing=len(list(takewhile(lambda step: not step.cordons, stage.steps))))


# Upstream's commands.


class DrainNode(KubeadmStep):
    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [Drain()]

    def command(self) -> TaskCommand:
        return TaskCommand(kubectl_drain=models.OnNodes())


class AwaitHealth(KubeadmStep):
    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [HealthGate()]


class UncordonNode(KubeadmStep):
    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [Uncordon()]

    def command(self) -> TaskCommand:
        return TaskCommand(kubectl_uncordon=models.OnNodes())


class ReplaceKubeadm(KubeadmStep):
    version: str | None
    local: bool

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        source = environment.from_mirror(local=self.local)
        return [OnNode.doing(actions.InstallKubeadm(**source, version=self.version or ""))]

    def command(self) -> TaskCommand:
        return TaskCommand(upgrade_kubeadm=models.UpgradeKubeadm(kubernetes_version=self.version, local=self.local))


class ReplaceKubelet(KubeadmStep):
    version: str
    local: bool

    def action(self, environment: KubeadmEnvironment) -> actions.WithBinaries:
        source = environment.from_mirror(local=self.local)
        return actions.UpgradeKubelet(**source, version=self.version, patience=environment.options.ready_timeout)

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        ready = HealthGate(title=f"wait until Ready at {self.version}", version=self.version)
        return [OnNode.doing(self.action(environment)), ready]

    def command(self) -> TaskCommand:
        kubelet = models.UpgradeKubeletAndKubectl(kubernetes_version=self.version, local=self.local)
        return TaskCommand(upgrade_kubelet=kubelet)


class RunUpgradeApply(KubeadmStep):
    version: str
    defer_kube_proxy: bool
    dry_run: bool = False

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        action = environment.kubeadm(apply=self.version, dry_run=self.dry_run)
        if has(Version.parse(self.version), Trait.PHASES):
            action = action.but(skip_kube_proxy=self.defer_kube_proxy, skip_phases=environment.unused_phases)
        return [OnNode.doing(action)]

    def command(self) -> TaskCommand:
        apply = models.UpgradeApply(
            kubernetes_version=self.version, dry_run=self.dry_run, skip_kube_proxy=self.defer_kube_proxy
        )
        return TaskCommand(kubeadm_upgrade_apply=apply)


class RunUpgradeNode(KubeadmStep):
    can_skip_addons: bool = False
    """The node is a control plane, and its kubeadm can skip an addon's phase."""
    defer_kube_proxy: bool = False
    dry_run: bool = False

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        action = environment.kubeadm(dry_run=self.dry_run)
        if self.can_skip_addons:
            action = action.but(skip_kube_proxy=self.defer_kube_proxy, skip_phases=environment.unused_phases)
        return [OnNode.doing(action)]

    def command(self) -> TaskCommand:
        return TaskCommand(kubeadm_upgrade_node=models.UpgradeNode(dry_run=self.dry_run))


class UpgradeKubeProxy(KubeadmStep):
    version: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        """A kubeadm without phases could not put kube-proxy off, and so has left nothing to do."""
        was_put_off = has(Version.parse(self.version), Trait.PHASES)
        return [OnNode.doing(environment.kubeadm(only_kube_proxy=True) if was_put_off else actions.Rehearse())]

    def command(self) -> TaskCommand:
        return TaskCommand(kubeadm_upgrade_kube_proxy=models.AtVersion(kubernetes_version=self.version))


class Renew(KubeadmStep):
    """Renew certificates, and see the static pods that read them restart."""

    certificates: list[str]

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        names = list(dict.fromkeys(self.certificates)) or ["all"]
        return [
            *NoteContainers().expand(environment),
            OnNode.doing(actions.RenewCertificate(**environment.with_certificates(), certificates=names)),
            *AwaitNewContainers().expand(environment),
        ]

    def command(self) -> TaskCommand:
        return TaskCommand(kubeadm_renew_certificates=models.RenewCertificates(commands=self.certificates))


class AskKubeadmVersion(KubeadmStep):
    """All that upstream's preflight command does."""

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [OnNode.doing(actions.CheckKubeadm(**environment.with_binaries()))]

    def command(self) -> TaskCommand:
        return TaskCommand(preflight=models.Empty())


class Pretend(KubeadmStep):
    """Upstream's pass, fail and wait."""

    shown: TaskCommand

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        seconds = self.shown.wait.seconds if self.shown.wait else 0
        return [OnNode.doing(actions.Rehearse(seconds=seconds, fail=bool(self.shown.fail)))]

    def command(self) -> TaskCommand:
        return self.shown


# Slipway's own steps.


class RunPreflight(WorkerStep):
    name = "preflight"
    title = "preflight"
    non_disruptive = True

    version: str
    action: actions.Preflight
    """What all nodes share. The worker fills in each node's own part."""

    def command(self) -> TaskCommand:
        return TaskCommand(preflight=models.Empty())


class CheckVersions(WorkerStep):
    """Pass over a node that something else has upgraded since the plan was made, and refuse an unsafe one."""

    name = "check-versions"
    title = "check versions"

    part: Literal["trial", "cluster", "addons", "control-plane", "kubelet"]
    version: str


class BackUpFiles(KubeadmStep):
    version: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [OnNode.doing(environment.backup(self.version, etcd=False))]


class BackUpWithEtcd(WorkerStep):
    name = "back-up"

    version: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        action = environment.backup(self.version, etcd=True)
        return [ApiStep(title=action.describe(), name=self.name, arguments=action.wire())]


class AwaitControlPlane(WorkerStep):
    name = "control-plane-ready"
    title = "wait for the control plane at {version}"

    version: str


class VerifyCluster(WorkerStep):
    """It follows the last run of kubeadm on the control planes. CoreDNS need only be as well as it was."""

    name = "verify"
    title = "check the addons and every control plane"

    version: str
    dns_was_up: bool


class NoteContainers(WorkerStep):
    name = "note-containers"
    title = "note the running containers"


class AwaitNewContainers(WorkerStep):
    name = "new-containers"
    title = "wait for the static pods to restart"


class CheckEtcdVersion(WorkerStep):
    name = "check-etcd"
    title = "check etcd's version"

    version: str
    """The release of Kubernetes before which etcd needs the patch."""
    patch: str


class SnapshotEtcdOnce(WorkerStep):
    name = "snapshot"
    title = "snapshot etcd, once"

    before: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        action = environment.backup(self.before, etcd=True)
        return [ApiStep(title=self.title, name=self.name, arguments=action.wire())]


class PatchEtcd(KubeadmStep):
    tag: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        folder = environment.certificates_dir
        return [OnNode.doing(actions.UpgradeEtcd(tag=self.tag, certificates_dir=folder, pull=environment.images.pull))]

    def command(self) -> TaskCommand:
        return _no_command()


class AwaitEtcd(WorkerStep):
    name = "etcd-ready"
    title = "wait for the pod of etcd"

    version: str
    patch: str


class AwaitSwitch(WorkerStep):
    name = "switched"
    title = "wait for the control plane at {version}"

    version: str
    on_trial: bool = False


class BeginTrial(KubeadmStep):
    version: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        switch = actions.SwitchControlPlane(version=self.version, on_trial=True, pull=environment.images.pull)
        return [OnNode.doing(switch), *AwaitSwitch(version=self.version, on_trial=True).expand(environment)]

    def command(self) -> TaskCommand:
        return _no_command()


class ConfirmTrial(WorkerStep):
    name = "confirm-trial"
    title = "check that the trial is still healthy"

    version: str


class SwitchBack(KubeadmStep):
    version: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [
            OnNode.doing(actions.SwitchControlPlane(version=self.version, pull=environment.images.pull)),
            *AwaitSwitch(version=self.version).expand(environment),
            OnNode.doing(actions.RestoreKubeadm(**environment.with_binaries(), version=self.version)),
        ]

    def command(self) -> TaskCommand:
        return TaskCommand(kubeadm_upgrade_apply=models.UpgradeApply(kubernetes_version=self.version))


class WriteVersion(WorkerStep):
    name = "write-version"
    title = "write {version} to kubeadm's ConfigMap"
    non_disruptive = True

    version: str

    def command(self) -> TaskCommand:
        return _no_command()


def _no_command() -> TaskCommand:
    """For work that upstream has no command for. A RuntimeTask must show one."""
    return TaskCommand.model_validate({"pass": {}})
