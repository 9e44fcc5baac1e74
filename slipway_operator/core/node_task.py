"""NodeTask: one attempt at one action on one node. The worker writes the spec, that node's agent the status."""

from typing import ClassVar, Literal

from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import OWNER_UID, dig, fit

NODE_TASK = Kind(api_version="slipway.dev/v1alpha1", name="NodeTask", plural="nodetasks")
NODE_LABEL = "slipway.dev/node"
CHECK_IDLE = "check-idle"
"""The action that does nothing. Its end proves that the agent runs, and that no earlier command does."""
UNKNOWN_ACTION = "this agent does not know the action"
REBOOT = "reboot"


class Action(Model):
    """Something an agent knows how to do. Fields are its arguments; they are readable in the cluster."""

    name: ClassVar[str]

    def describe(self) -> str:
        """A few words for plans, status and the Temporal UI."""
        raise NotImplementedError


class NodeTaskSpec(Model):
    node_name: str
    action: str
    arguments: Json = {}
    step: str
    """Names the step in the agent's journal. Every attempt at a step has the same one."""
    attempt: int = 1
    concurrent: bool = False
    """It need not wait until the node's other commands have ended."""


class NodeTaskStatus(Model):
    phase: Literal["Pending", "Running", "Succeeded", "Failed"] = "Pending"
    start_time: str = ""
    completion_time: str = ""
    message: str = ""
    """Until it ends, what it is waiting for. Once it has failed, why."""
    exit_code: int | None = None
    output: str = ""
    """The last lines that the action's commands printed."""
    result: Json = {}

    @property
    def ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def task_status(task: Json) -> NodeTaskStatus:
    return NodeTaskStatus.model_validate(dig(task, "status", default={}))


def node_label(node: str) -> str:
    return fit(node, 63)


def tasks_of(owner_uid: str, node: str) -> str:
    """The label selector for one resource's tasks on one node."""
    return f"{OWNER_UID}={owner_uid},{NODE_LABEL}={node_label(node)}"


def new_task(spec: NodeTaskSpec, owner_uid: str, namespace: str) -> Json:
    labels = {OWNER_UID: owner_uid, NODE_LABEL: node_label(spec.node_name)}
    return NODE_TASK.new(f"{spec.step}-{spec.attempt}", namespace, labels=labels) | {"spec": spec.model_dump()}


class RunCommand(Action):
    name: ClassVar[str] = "run-command"
    title: str
    argv: list[str]

    def describe(self) -> str:
        return self.title
