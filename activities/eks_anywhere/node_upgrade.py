"""A NodeUpgrade that stands alone is a rollout of one node, and its own record."""

from slipway_operator.activities.eks_anywhere.driver import UpgradeDriver
from slipway_operator.activities.eks_anywhere.models import NODE_UPGRADE, NodeUpgradeSpec, Reference, finalizer_of
from slipway_operator.activities.eks_anywhere.plan import refusal_status
from slipway_operator.activities.eks_anywhere.upgrader import KUBE_VIP, KUBE_VIP_KEY
from slipway_operator.activities.rollout.node.records import owner_of_record
from slipway_operator.activities.rollout.node.run import now
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, parse
from slipway_operator.core.nodes import is_control_plane
from slipway_operator.core.objects import dig
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Blueprint, Plan, Stage
from slipway_operator.core.status import Phase


class NodeUpgradeDriver(UpgradeDriver):
    kind = NODE_UPGRADE
    finalizer = finalizer_of(NODE_UPGRADE)
    machines_field = "spec.machine"
    updates_machines = False

    @classmethod
    def validate(cls, owner: Json) -> NodeUpgradeSpec:
        return parse(NodeUpgradeSpec, owner.get("spec"), at="spec")

    @classmethod
    def needs_work(cls, owner: Json) -> bool:
        """One that a parent made belongs to the parent's workflow."""
        return owner_of_record(owner) is None and super().needs_work(owner)

    @classmethod
    def references(cls, owner: Json) -> list[Reference]:
        return [Reference.model_validate(dig(owner, "spec", "machine", default={}))]

    def node_spec(self, owner: Json, machine: Json, node: Json, *, first: bool) -> NodeUpgradeSpec:
        spec = self.validate(owner)
        if is_control_plane(node) and spec.first_node_to_be_upgraded and not spec.etcd_version:
            raise BadInput("spec.etcdVersion: the first control plane needs it. Add it.")
        return spec

    async def plan(self, owner: Json) -> Blueprint:
        self.validate(owner)
        blueprint = await self.blueprint(owner, await self.listed_machines(owner), {})
        if any(node.control_plane for node in blueprint.nodes.values()):
            cluster = await self.context.cluster(blueprint.cluster)
            if not dig(await cluster.kube.read(KUBE_VIP), "data", KUBE_VIP_KEY):
                raise BadInput(
                    f"spec.machine: a control plane needs {KUBE_VIP_KEY} in the workload cluster's ConfigMap "
                    f"{KUBE_VIP.namespace}/{KUBE_VIP.name}. Create it, or use a ControlPlaneUpgrade."
                )
        return blueprint

    def record_ref(self, plan: Plan, stage: Stage, node: str) -> Ref:
        return plan.owner

    async def new_record(self, owner: Json, plan: Plan, stage: Stage, node: str) -> Json:
        return owner

    async def show(self, owner: Json, plan: Plan | None, overview: Overview) -> None:
        """Once there is a plan, the status follows the node's progress."""
        if plan is None and overview.summary.phase == Phase.FAILED:
            await self.kube.edit(
                Ref.to(NODE_UPGRADE, owner),
                lambda current: {"status": refusal_status(current, overview.summary.message, now())},
                subresource="status",
                known=owner,
            )
