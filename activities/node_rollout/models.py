"""NodeRollout, and the RolloutRecord that it keeps for each node."""

from typing import Literal

from pydantic import Field

from slipway_operator.activities.rollout.visit.models import PinOptions
from slipway_operator.core.commands import Command
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.packages import Wanted
from slipway_operator.core.policy import Policy
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import LeftOut, ObservedStatus

NODE_ROLLOUT = Kind(api_version="slipway.dev/v1alpha1", name="NodeRollout", plural="noderollouts", namespaced=False)
RECORD = Kind(api_version="slipway.dev/v1alpha1", name="RolloutRecord", plural="rolloutrecords", namespaced=False)


class NodeRolloutSpec(Model):
    """What to do on which nodes. It runs once."""

    node_selector: LabelSelector = LabelSelector()
    drain: bool = Field(default=True, description="Cordon and drain each node first.")
    steps: list[Command] = Field(default=[], description="Setting these takes the right to run node commands.")
    packages: Wanted = Field(
        default=[],
        description="To update before the steps: all, security, NAME or NAME=VERSION. A name takes the same right.",
    )
    reboot: Literal["Never", "Always", "IfRequired", "Report"] = Field(
        default="Never", description="After the steps. Report only asks each node what it needs."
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
    pending_packages: int | None = Field(default=None, description="Updates found by a report or a download.")
    installed_packages: int | None = None
    start_time: str = ""
    completion_time: str = ""


def spec_of(rollout: Json, *, exact: bool = False) -> NodeRolloutSpec:
    spec = parse(NodeRolloutSpec, rollout.get("spec", {}), at="spec", exact=exact)
    if not (spec.steps or spec.packages) and spec.reboot == "Never":
        raise BadInput("spec: there is nothing to do. Add steps or packages, or set reboot to Always or IfRequired.")
    if spec.steps and spec.reboot == "Report":
        raise BadInput("spec.reboot: Report disturbs no node, so it takes no steps. Remove them, or use IfRequired.")
    return spec


def options_of(rollout: Json) -> PinOptions:
    """An annotation wins over its field, so that the advice in a message holds for every kind."""
    return PinOptions.of(rollout, spec_of(rollout).policy)


def crds() -> list[Json]:
    return crds_with_records(NODE_ROLLOUT, NodeRolloutSpec, "nro")


def crds_with_records(kind: Kind, spec: type[Model], short_name: str) -> list[Json]:
    phase = Column("Phase", ".status.phase")
    age = Column("Age", ".metadata.creationTimestamp", "date")
    rollout = [phase, Column("Done", ".status.progress"), Column("Waiting for", ".status.waitingFor"), age]
    record = [Column("Rollout", ".spec.rollout"), Column("Node", ".spec.nodeName"), phase]
    return [
        definition(kind, spec, NodeRolloutStatus, columns=rollout, names={"shortNames": [short_name]}),
        definition(RECORD, RecordSpec, RecordStatus, columns=[*record, Column("Step", ".status.step"), age]),
    ]
