"""Runs a NodeRollout on the rollout engine."""

from slipway_operator.activities.admission import admit_packages, require_admission_policy
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT, options_of, spec_of
from slipway_operator.activities.node_rollout.plan import plan_rollout
from slipway_operator.activities.node_rollout.records import WithRolloutRecords, record_named
from slipway_operator.activities.rollout.visit.models import PinOptions
from slipway_operator.activities.rollout.visit.plan import download_stage, has_part
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import essentials
from slipway_operator.core.plan import Blueprint, Plan, Stage
from slipway_operator.core.rbac import COMMANDS_POLICY


class NodeRolloutDriver(WithRolloutRecords):
    kind = NODE_ROLLOUT
    options_model = PinOptions

    @classmethod
    def options(cls, owner: Json) -> PinOptions:
        return options_of(owner)

    def planned_fields(self, owner: Json) -> object:
        return spec_of(owner).model_dump(exclude={"policy"}, exclude_defaults=True)

    async def plan(self, owner: Json) -> Blueprint:
        nodes = [essentials(node) async for node in self.kube.each(NODE)]
        options = self.options(owner)
        return plan_rollout(spec_of(owner), options, nodes, options.pins)

    async def admit(self, owner: Json) -> None:
        if spec_of(owner).steps:
            await require_admission_policy(
                self.kube, COMMANDS_POLICY, NODE_ROLLOUT, "spec.steps", "who may run commands"
            )
        await admit_packages(
            self.kube, NODE_ROLLOUT, "spec.packages", spec_of(owner).packages, self.options(owner).pins
        )

    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        return super().record_ref(plan, stage, node) if has_part(stage, "download") else record_named(plan, node)

    def uncounted(self, plan: Plan) -> int:
        return len(stage.nodes) if (stage := download_stage(plan)) else 0
