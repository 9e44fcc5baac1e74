"""The three kinds, field for field as upstream has them. Misspelt names are upstream's too.

Only an Operation's status has more, which upstream's CRD prunes.
"""

from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from slipway_operator.activities.kubeadm.certificates import LEAVES
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import did_you_mean
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import LeftOut, ObservedStatus
from slipway_operator.core.versions import VersionOrMinor, VersionText

GROUP = "operator.kubeadm.x-k8s.io"
OPERATION = Kind(api_version=f"{GROUP}/v1alpha1", name="Operation", plural="operations", namespaced=False)
TASK_GROUP = Kind(
    api_version=f"{GROUP}/v1alpha1", name="RuntimeTaskGroup", plural="runtimetaskgroups", namespaced=False
)
TASK = Kind(api_version=f"{GROUP}/v1alpha1", name="RuntimeTask", plural="runtimetasks", namespaced=False)

CERTIFICATES = ("all", *LEAVES)


def one_of(*choices: str) -> AfterValidator:
    """Upstream's CRDs take any text here, so the check is ours to make. Empty text means the default."""

    def check(value: str) -> str:
        if value and value not in choices:
            raise ValueError(f"{value!r} is not one of {', '.join(choices)}.{did_you_mean(value, choices)}")
        return value

    return AfterValidator(check)


def _exactly_one(model: Model, names: list[str]) -> None:
    if sum(getattr(model, name) is not None for name in names) != 1:
        aliases = ", ".join(str(type(model).model_fields[name].alias) for name in names)
        raise ValueError(f"set exactly one of {aliases}")


class Empty(Model):
    pass


class RenewCertificates(Model):
    commands: list[Annotated[str, Field(min_length=1), one_of(*CERTIFICATES)]] = []


class AtVersion(Model):
    kubernetes_version: VersionText


class UpgradeApply(AtVersion):
    dry_run: bool = False
    skip_kube_porxy: bool = False


class UpgradeNode(Model):
    dry_run: bool = False


class OnNodes(Model):
    nodes: list[str] = []


class UpgradeKubeadm(Model):
    kubernetes_version: VersionText | None = None
    local: bool = False


class UpgradeKubelet(AtVersion):
    local: bool = False


class Wait(Model):
    seconds: int = Field(default=0, ge=0)


class Command(Model):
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
    upgrade_kubelet_and_kubeactl: UpgradeKubelet | None = None
    wait: Wait | None = None

    @model_validator(mode="after")
    def _is_one_command(self) -> Self:
        _exactly_one(self, list(type(self).model_fields))
        return self


class TaskSpec(Model):
    commands: list[Command]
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
    phase, names = Column("Phase", ".status.phase"), {"categories": ["kubeadm-operator"]}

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
