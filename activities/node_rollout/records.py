"""What Slipway's own rollout kinds share: a RolloutRecord for each node in each stage, and one shape of status."""

from functools import partial
from typing import ClassVar

from slipway_operator.activities.api import RolloutDriver
from slipway_operator.activities.node_rollout import status
from slipway_operator.activities.node_rollout.models import RECORD, RecordSpec
from slipway_operator.activities.rollout.node.run import now
from slipway_operator.activities.status import publish
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, parse
from slipway_operator.core.objects import dig, digest, fit
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Plan, Stage
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import NodeProgress


class WithRolloutRecords(RolloutDriver):
    kind: ClassVar[Kind]
    record_kind = RECORD

    @classmethod
    def options_given(cls, owner: Json) -> set[str]:
        typed = parse(Policy, dig(owner, "spec", "policy", default={}), at="spec.policy")
        return super().options_given(owner) | {name.replace("_", "-") for name in typed.model_fields_set}

    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        return record_named(plan, node, stage.name)

    async def new_record(self, owner: Json, plan: Plan, stage: Stage, node: str) -> Json:
        record = RECORD.new(self.record_ref(plan, stage, node).name, ownerReferences=[plan.owner.as_owner()])
        return record | {"spec": RecordSpec(rollout=plan.owner.name, node_name=node).wire()}

    def record_status(self, record: Json, stage: Stage, progress: NodeProgress) -> Json:
        return status.record_status(progress)

    def uncounted(self, plan: Plan) -> int:
        """How many of the first records the status leaves out of its counts of nodes."""
        return 0

    async def show(self, owner: Json, plan: Plan | None, overview: Overview) -> None:
        uncounted = self.uncounted(plan) if plan else 0
        patch = partial(status.rollout_status, overview=overview, now=now(), downloads=uncounted)
        await publish(self.kube, Ref.to(self.kind, owner), None, status=patch, known=owner)


def record_named(plan: Plan, *words: str) -> Ref:
    return Ref(kind=RECORD, name=fit("-".join([plan.owner.name, *words, digest([plan.owner.uid, *words], 5)])))
