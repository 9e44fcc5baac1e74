"""Which steps each machine goes through, which versions are refused, and the status that follows from the steps."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import ClassVar, Self

from slipway_operator.activities.eks_anywhere.models import NodeUpgradeSpec
from slipway_operator.activities.eks_anywhere.upgrader import CONTAINERS, COPIER, KUBEADM, ContainerState, Report
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import is_control_plane, kubelet_version
from slipway_operator.core.objects import name_of, with_conditions
from slipway_operator.core.plan import CONTROL_PLANES, Plan, Stage, Wave
from slipway_operator.core.policy import Options
from slipway_operator.core.progress import NodeProgress, State
from slipway_operator.core.steps import ApiStep, Drain, HealthGate, Step, Uncordon
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

PREPARE = ApiStep(name="prepare", title="hold off remediation")
UPGRADE = ApiStep(name="upgrade", title="run the upgrader pod")
CONTROL_PLANE_GATE = ApiStep(name="control-plane", title="wait for its control plane")
RECORD = ApiStep(name="record", title="update the Machine")
KUBEADM_FIRST, NODES = "kubeadm", "upgrade"
DONE_EARLIER = "doneEarlier"
"""In a plan's detail: the listed nodes that it leaves out, because they have had the upgrade."""
_LONGEST_MESSAGE = 4000


class UpgradeOptions(Options):
    PLANNED: ClassVar[frozenset[str]] = Options.PLANNED | {"drain"}

    drain: bool = True
    """EKS Anywhere's own controllers do not drain."""


class Target(Model):
    """What a plan keeps about one node."""

    machine: Ref
    spec: NodeUpgradeSpec

    @classmethod
    def of(cls, plan: Plan, node: str) -> Self:
        return cls.model_validate(plan.nodes[node].detail)


class StageWork(Model):
    """What a plan keeps about one stage."""

    containers: list[str]
    done_earlier: list[str] = []

    @classmethod
    def of(cls, stage: Stage) -> Self:
        return cls.model_validate(stage.detail)


def stages_for(waves: list[Wave], version: str, *, drain: bool, record: bool, kubeadm_first: bool) -> list[Stage]:
    """With `kubeadm_first`, every API server is upgraded before any kubelet, which must never be newer than one."""
    steps: list[Step] = [PREPARE, *([Drain()] if drain else []), UPGRADE, HealthGate(version=version)]
    steps += [CONTROL_PLANE_GATE] if any(wave.name == CONTROL_PLANES for wave in waves) else []
    steps += [RECORD] if record else []
    steps += [Uncordon()] if drain else []
    work = StageWork(containers=list(CONTAINERS), done_earlier=[KUBEADM] if kubeadm_first else [])
    stages = [Stage(name=NODES, steps=steps, waves=waves, detail=work.wire())]
    if kubeadm_first:
        steps, work = [PREPARE, UPGRADE, CONTROL_PLANE_GATE], StageWork(containers=[COPIER, KUBEADM])
        stages.insert(0, Stage(name=KUBEADM_FIRST, steps=steps, waves=waves, detail=work.wire()))
    return stages if waves else []


def behind(api_servers: Mapping[str, Version], target: Version) -> set[str]:
    """The nodes whose API server is too old for a kubelet at `target`."""
    return {node for node, version in api_servers.items() if version[:2] < target[:2]}


def check_versions(nodes: Sequence[Json], api_servers: Mapping[str, Version], target: Version) -> list[str]:
    """Refuses what kubeadm or the kubelet would refuse only after the drain. Returns warnings."""
    field = "spec.kubernetesVersion"
    for node in nodes:
        running = kubelet_version(node)
        if running and running[:2] > target[:2]:
            raise BadInput(f"{field}: {name_of(node)} runs {running}, and cannot go back a minor version in place.")
        server = api_servers.get(name_of(node))
        if server and (server.major, server.minor + 1) < target[:2]:
            step = f"v{server.major}.{server.minor + 1}"
            raise BadInput(f"{field}: the API server on {name_of(node)} runs {server}. Upgrade it to {step} first.")
    left = behind(api_servers, target) - {name_of(node) for node in nodes}
    if left and not all(map(is_control_plane, nodes)):
        raise BadInput(f"{field}: {target} is newer than the API server on {some(left)}. Upgrade that first.")
    warning = f"The API server on {some(left)} stays older than the upgraded kubelets, which may fail to start pods."
    return [warning] if left and nodes else []


def node_upgrade_status(record: Json, work: StageWork, progress: NodeProgress, now: datetime) -> Json:
    report = Report.model_validate(progress.data)
    states = dict.fromkeys(work.done_earlier, ContainerState(state="done")) | report.containers
    conditions = [_true("UpgraderPodCreated") if report.pod_uid else _false("UpgraderPodCreated", "Waiting")]
    conditions += [_of_container(name, states.get(name, ContainerState())) for name in work.containers]
    if progress.state == State.DONE:
        conditions.append(_true("Ready"))
    else:
        doing = f"waiting for {progress.waiting_for}" if progress.waiting_for else progress.title
        conditions.append(_false("Ready", progress.state.capitalize(), progress.message or doing))
    return _status(record, conditions, now) | {"completed": progress.state == State.DONE}


def refusal_status(record: Json, message: str, now: datetime) -> Json:
    return _status(record, [_false("Ready", "Failed", message)], now) | {"completed": False}


def _status(record: Json, conditions: list[Json], now: datetime) -> Json:
    # Cluster API's convention puts Ready first.
    ordered = sorted(with_conditions(record, conditions, now), key=lambda condition: condition["type"] != "Ready")
    return {"conditions": ordered, "observedGeneration": record["metadata"]["generation"]}


def _of_container(name: str, container: ContainerState) -> Json:
    if container.state == "done":
        return _true(CONTAINERS[name])
    exited = f"{name} exited with code {container.exit_code}" if container.state == "failed" else ""
    return _false(CONTAINERS[name], container.state.capitalize(), exited or container.reason)


def _true(type_: str) -> Json:
    return {"type": type_, "status": "True"}


def _false(type_: str, reason: str, message: str = "") -> Json:
    condition = {"type": type_, "status": "False", "reason": reason}
    condition["severity"] = "Error" if reason == "Failed" else "Info"
    return condition | ({"message": message[:_LONGEST_MESSAGE]} if message else {})
