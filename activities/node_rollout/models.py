"""NodeRollout, and the RolloutRecord that it keeps for each node."""

from typing import Literal

from pydantic import Field

from slipway_operator.core.commands import Command
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.policy import Options, Policy
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import LeftOut, ObservedStatus

NODE_ROLLOUT = Kind(api_version="slipway.dev/v1alpha1", name="NodeRollout", plural="noderollouts", namespaced=False)
RECORD = Kind(api_version="slipway.dev/v1alpha1", name="RolloutRecord", plural="rolloutrecords", namespaced=False)


class NodeRolloutSpec(Model):
    """What to do on which nodes. It runs once."""

    node_selector: LabelSelector = LabelSelector()
    drain: bool = Field(default=True, description="Cordon and drain each node first.")
    steps: list[Command] = Field(default=[], description="Setting these takes the right to run node commands.")
    reboot: Literal["Never", "Always", "IfRequired", "Report"] = Field(
        default="Never", description="After the steps. Report only asks each node whether it needs one."
    )
    policy: Policy = Policy()


class NodeRolloutStatus(ObservedStatus):
    phase: str = ""
    progress: str = ""
    nodes: int = 0
    done_nodes: int = 0
    failed_nodes: int = 0
    waiting_for: str = ""
    start_time: str = ""
    completion_time: str = ""
    left_out: LeftOut = []


class RecordSpec(Model):
    rollout: str
    node_name: str


class RecordStatus(Model):
    phase: str = ""
    step: str = ""
    message: str = ""
    boot_id: str = Field(default="", description="Of the boot that this rollout caused.")
    reboot_required: bool | None = Field(default=None, description="The node's answer, when reboot is Report.")
    start_time: str = ""
    completion_time: str = ""


def spec_of(rollout: Json, *, exact: bool = False) -> NodeRolloutSpec:
    spec = parse(NodeRolloutSpec, rollout.get("spec", {}), at="spec", exact=exact)
    if not spec.steps and spec.reboot == "Never":
        raise BadInput("spec: there is nothing to do. Add steps, or set reboot to Always or IfRequired.")
    if spec.steps and spec.reboot == "Report":
        raise BadInput("spec.reboot: Report disturbs no node, so it takes no steps. Remove them, or use IfRequired.")
    return spec


def options_of(rollout: Json) -> Options:
    """An annotation wins over its field, so that the advice in a message holds for every kind."""
    return Options.of(rollout, spec_of(rollout).policy)


def crds() -> list[Json]:
    phase = Column("Phase", ".status.phase")
    age = Column("Age", ".metadata.creationTimestamp", "date")
    rollout = [phase, Column("Done", ".status.progress"), Column("Waiting for", ".status.waitingFor"), age]
    record = [Column("Rollout", ".spec.rollout"), Column("Node", ".spec.nodeName"), phase]
    return [
        definition(NODE_ROLLOUT, NodeRolloutSpec, NodeRolloutStatus, columns=rollout, names={"shortNames": ["nro"]}),
        definition(RECORD, RecordSpec, RecordStatus, columns=[*record, Column("Step", ".status.step"), age]),
    ]
