"""What an upgrader pod has done, and the status of its NodeUpgrade that follows from that."""

from datetime import datetime
from typing import Literal

from slipway_operator.activities.eks_anywhere.plan import CONTAINERS, StageWork
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig, is_deleting, with_conditions
from slipway_operator.core.progress import NodeProgress, State

_LONGEST_MESSAGE = 4000


class ContainerState(Model):
    state: Literal["waiting", "running", "done", "failed"] = "waiting"
    reason: str = ""
    exit_code: int | None = None


class UpgraderReport(Model):
    """What a node's upgrader pods have done. It is kept with the node's progress, and so outlives them."""

    pod_uid: str = ""
    attempt: int = 0
    """The attempt that created the pod, or took it over."""
    containers: dict[str, ContainerState] = {}

    @property
    def done(self) -> set[str]:
        return {name for name, container in self.containers.items() if container.state == "done"}


def container_states(pod: Json) -> dict[str, ContainerState]:
    """The state of each container, in the order that they run."""
    reported = {
        status["name"]: status
        for field in ("initContainerStatuses", "containerStatuses")
        for status in dig(pod, "status", field, default=[])
    }
    names = [each["name"] for field in ("initContainers", "containers") for each in pod["spec"].get(field, [])]
    return {name: _state_of(reported.get(name, {})) for name in names}


def _state_of(status: Json) -> ContainerState:
    if dig(status, "state", "running") is not None:
        return ContainerState(state="running")
    if ended := dig(status, "state", "terminated") or dig(status, "lastState", "terminated"):
        if ended["exitCode"] == 0:
            return ContainerState(state="done")
        return ContainerState(state="failed", reason=ended.get("reason", ""), exit_code=ended["exitCode"])
    reason = dig(status, "state", "waiting", "reason", default="")
    return ContainerState(reason="" if reason == "PodInitializing" else reason)


def phase_of(pod: Json) -> Literal["unstarted", "busy", "succeeded", "failed"]:
    """Only a busy pod is unsafe to delete. One that is being deleted is busy until its kubelet says otherwise."""
    states = {container.state for container in container_states(pod).values()}
    phase = dig(pod, "status", "phase")
    if states == {"done"}:
        return "succeeded"
    if phase in ("Failed", "Succeeded") or "failed" in states:
        return "failed"
    return "unstarted" if states == {"waiting"} and not is_deleting(pod) else "busy"


def node_upgrade_status(record: Json, work: StageWork, progress: NodeProgress, now: datetime) -> Json:
    report = UpgraderReport.model_validate(progress.data)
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
    return {"status": _status(record, [_false("Ready", "Failed", message)], now) | {"completed": False}}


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
