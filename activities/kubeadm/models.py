"""The three kinds, field for field as upstream has them, and the annotations that an Operation takes.

Only an Operation's status has more fields, which upstream's CRD prunes.
"""

from datetime import datetime, timedelta
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from slipway_operator.activities.kubeadm.certificates import LEAVES
from slipway_operator.activities.kubeadm.etcd import check_tags
from slipway_operator.activities.kubeadm.findings import CHECKS
from slipway_operator.activities.rollout.visit.models import VisitOptions
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse, stored_as
from slipway_operator.core.policy import Flag, Topic, Url
from slipway_operator.core.selectors import LabelSelector, SelectorText
from slipway_operator.core.status import PREFIX, LeftOut, ObservedStatus
from slipway_operator.core.text import Duration, Names
from slipway_operator.core.versions import VersionOrMinor, VersionText

GROUP = "operator.kubeadm.x-k8s.io"
OPERATION = Kind(api_version=f"{GROUP}/v1alpha1", name="Operation", plural="operations", namespaced=False)
TASK_GROUP = Kind(
    api_version=f"{GROUP}/v1alpha1", name="RuntimeTaskGroup", plural="runtimetaskgroups", namespaced=False
)
TASK = Kind(api_version=f"{GROUP}/v1alpha1", name="RuntimeTask", plural="runtimetasks", namespaced=False)

CERTIFICATES = ("all", *LEAVES)
ROLL_BACK = "roll-back"
ROLL_BACK_CONTROL_PLANE = "roll-back-control-plane"
ROLLBACKS = (ROLL_BACK, ROLL_BACK_CONTROL_PLANE)
REPORT_CERTIFICATES = "report-certificates"


def one_of(*choices: str) -> AfterValidator:
    """Upstream's CRDs take any text here, so the check is ours to make. Empty text means the default."""

    def check(value: str) -> str:
        if value and value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}.{did_you_mean(value, choices)}")
        return value

    return AfterValidator(check)


def _exactly_one(model: Model, names: list[str]) -> None:
    if sum(getattr(model, name) is not None for name in names) != 1:
        aliases = ", ".join(str(type(model).model_fields[name].serialization_alias) for name in names)
        raise ValueError(f"set exactly one of {aliases}")


class Empty(Model):
    pass


class RenewCertificates(Model):
    commands: list[Annotated[str, Field(min_length=1), one_of(*CERTIFICATES)]] = []


class AtVersion(Model):
    kubernetes_version: VersionText


class UpgradeApply(AtVersion):
    dry_run: bool = False
    skip_kube_proxy: Annotated[bool, stored_as("skipKubePorxy")] = False


class UpgradeNode(Model):
    dry_run: bool = False


class OnNodes(Model):
    nodes: list[str] = []


class UpgradeKubeadm(Model):
    kubernetes_version: VersionText | None = None
    local: bool = False


class UpgradeKubeletAndKubectl(AtVersion):
    local: bool = False


class WaitSeconds(Model):
    seconds: int = Field(default=0, ge=0)


class TaskCommand(Model):
    fail: Empty | None = None
    kubeadm_renew_certificates: RenewCertificates | None = None
    kubeadm_upgrade_apply: UpgradeApply | None = None
    kubeadm_upgrade_kube_proxy: AtVersion | None = None
    kubeadm_upgrade_node: UpgradeNode | None = None
    kubectl_drain: OnNodes | None = None
    kubectl_uncordon: OnNodes | None = None
    pass_: Empty | None = Field(default=None, alias="pass")
    preflight: Empty | None = None
    upgrade_kubeadm: UpgradeKubeadm | None = None
    upgrade_kubelet: Annotated[UpgradeKubeletAndKubectl | None, stored_as("upgradeKubeletAndKubeactl")] = None
    wait: WaitSeconds | None = None

    @model_validator(mode="after")
    def _is_one_command(self) -> Self:
        _exactly_one(self, list(type(self).model_fields))
        return self


class TaskSpec(Model):
    commands: list[TaskCommand]
    node_name: str = ""
    recovery_mode: str = ""


class Template(Model):
    metadata: Json = {}
    spec: TaskSpec | None = None


class GroupSpec(Model):
    create_strategy: Annotated[str, one_of("Sequential")] = ""
    node_filter: Annotated[str, one_of("All", "Head", "Tail")] = ""
    node_selector: LabelSelector = LabelSelector()
    selector: LabelSelector = LabelSelector()
    template: Template = Template()


class Status(Model):
    phase: str = ""
    paused: bool = False
    start_time: datetime | None = None
    completion_time: datetime | None = None
    error_reason: str = ""
    error_message: str = ""


class TaskStatus(Status):
    current_command: int = 0
    command_progress: str = ""


class GroupStatus(Status):
    nodes: int = 0
    running_nodes: int = 0
    succeeded_nodes: int = 0
    failed_nodes: int = 0
    invalid_nodes: int = 0


class OperationStatus(ObservedStatus, Status):
    left_out: LeftOut = []
    groups: int = 0
    running_groups: int = 0
    succeeded_groups: int = 0
    failed_groups: int = 0
    invalid_groups: int = 0


class Group(Model):
    api_version: str = ""
    kind: str = ""
    metadata: Json = {}
    spec: GroupSpec = GroupSpec()
    status: GroupStatus | None = None


class Custom(Model):
    workflow: list[Group]


class Upgrade(Model):
    kubernetes_version: VersionOrMinor
    local: bool = False
    upgrade_kube_proxy_at_last: bool = False


class OperationSpec(Model):
    execution_mode: Annotated[str, one_of("Auto", "Controlled", "DryRun")] = ""
    paused: bool = False
    upgrade: Upgrade | None = None
    renew_certificates: RenewCertificates | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _is_one_operation(self) -> Self:
        _exactly_one(self, ["upgrade", "renew_certificates", "custom"])
        return self


def spec_of(operation: Json, *, exact: bool = False) -> OperationSpec:
    return parse(OperationSpec, operation.get("spec") or {}, at="spec", exact=exact)


def crds() -> list[Json]:
    phase = Column("Phase", ".status.phase")
    names = {"categories": ["kubeadm-operator"]}

    def counters(what: str) -> list[Column]:
        fields = {what: what.lower(), "Succeeded": f"succeeded{what}", "Failed": f"failed{what}"}
        return [phase, *(Column(name, f".status.{field}", "integer") for name, field in fields.items())]

    task_columns = [
        phase,
        Column("StartTime", ".status.startTime", "date"),
        Column("Command", ".status.commandProgress"),
        Column("CompletionTime", ".status.completionTime", "date"),
    ]
    return [
        definition(OPERATION, OperationSpec, OperationStatus, columns=counters("Groups"), names=names),
        definition(TASK_GROUP, GroupSpec, GroupStatus, columns=counters("Nodes"), names=names),
        definition(TASK, TaskSpec, TaskStatus, columns=task_columns, names=names),
    ]


def _findings(names: list[str]) -> list[str]:
    for check in (name.partition("/")[0] for name in names):
        if check not in CHECKS:
            raise ValueError(f"{check!r} is not one of {', '.join(CHECKS)}.{did_you_mean(check, CHECKS)}")
    return names


class KubeadmOptions(VisitOptions):
    PLANNED: ClassVar[frozenset[str]] = VisitOptions.PLANNED | {
        "via",
        "release_url",
        "binary_dir",
        "purpose",
        "release_ca",
        "backup_copy_dir",
        "drain_once",
        "control_plane_only",
        "selector",
        "reversible",
        "trial",
        "keep_backups",
    }
    ONCE_PLANNED: ClassVar[frozenset[str]] = frozenset({"kubeadm_config", "kubeadm_patches", "ignore_preflight_errors"})

    reversible: Annotated[
        bool, Flag(Topic.WAY_BACK, "Put each minor on trial, from which it can go back, until you approve.")
    ] = False
    trial: Annotated[
        Duration,
        Flag(
            Topic.WAY_BACK,
            "As --reversible, and commit by itself after this much healthy time, such as 24h.",
            "DURATION",
        ),
    ] = timedelta()
    drain_once: Annotated[
        bool, Flag(Topic.DRAIN, "Across several minors, drain each worker as seldom as the skew policy allows.")
    ] = False
    control_plane_only: Annotated[bool, Flag(Topic.NODES, "Leave the workers for later.")] = False
    selector: Annotated[SelectorText, Flag(Topic.NODES, "Only the nodes with these labels.", "SELECTOR", "-l")] = ""
    via: Annotated[
        Names, Flag(Topic.RELEASES, "The releases for the minors in between. Default: the latest.", "VERSION,...")
    ] = []
    release_url: Annotated[
        Url, Flag(Topic.RELEASES, "Where binaries come from. Default: the worker's setting.", "URL")
    ] = ""
    package_repository: Annotated[
        Url, Flag(Topic.RELEASES, "A mirror of pkgs.k8s.io, with {minor} and {format} in it.", "URL")
    ] = ""
    binary_dir: Annotated[
        str, Flag(Topic.KUBEADM, "Where nodes keep the binaries. Default: where systemd runs the kubelet.", "PATH")
    ] = Field(default="/usr/bin", pattern=r"^(/[\w.-]+)+$")
    kubeadm_config: Annotated[
        str, Flag(Topic.KUBEADM, "Holds an UpgradeConfiguration; in Slipway's namespace.", "CONFIGMAP")
    ] = ""
    kubeadm_patches: Annotated[
        str, Flag(Topic.KUBEADM, "Holds kubeadm's patch files; in Slipway's namespace.", "CONFIGMAP")
    ] = ""
    etcd_tag: Annotated[
        Names,
        AfterValidator(check_tags),
        Flag(Topic.RELEASES, "The patch of etcd to use before its next minor, such as 3.5.32-0.", "TAG,..."),
    ] = []
    ignore_preflight_errors: Annotated[Names, Flag(Topic.CHECKS, "Passed to kubeadm.", "CHECK,...")] = []
    ignore_findings: Annotated[
        Names, AfterValidator(_findings), Flag(Topic.CHECKS, "Findings of Slipway's preflight to accept.", "NAME,...")
    ] = []
    release_ca: Annotated[str, Flag(Topic.RELEASES, "Holds the mirror's CA; in Slipway's namespace.", "CONFIGMAP")] = ""
    backup_copy_dir: Annotated[
        str, Flag(Topic.WAY_BACK, "A folder on the control planes that gets a copy of each backup.", "PATH")
    ] = Field(default="", pattern=r"^(/[\w.-]+)*$")
    keep_backups: Annotated[
        int, Flag(Topic.WAY_BACK, "How many backups each control plane keeps. Default: 5.", "N")
    ] = Field(default=5, ge=1)

    taking_snapshot: str = ""
    restored: bool = False
    """These two are Slipway's own marks, by which it tells that etcd was restored."""
    purpose: Annotated[str, one_of(*ROLLBACKS, REPORT_CERTIFICATES)] = ""
    """Marks a custom workflow as one of Slipway's operations for which upstream's schema has no field."""


def refuse_misplaced_options(spec: OperationSpec, options: KubeadmOptions) -> None:
    if spec.custom and options.visit:
        option = "packages" if options.packages else "reboot"
        raise BadInput(f"{PREFIX}{option}: only an upgrade or a renewal takes this. Remove it, and use a NodeRollout.")
    if not spec.upgrade and (options.reversible or options.trial):
        raise BadInput(f"{PREFIX}{'trial' if options.trial else 'reversible'}: only an upgrade takes this. Remove it.")
