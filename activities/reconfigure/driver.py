"""Runs a Reconfiguration on the rollout engine."""

from slipway_operator.activities.admission import require_admission_policy
from slipway_operator.activities.context import Cluster
from slipway_operator.activities.kubeadm import worker_steps
from slipway_operator.activities.kubeadm.discovery import correctable_options, read_control_plane, read_kubeadm_files
from slipway_operator.activities.node_rollout.records import WithRolloutRecords
from slipway_operator.activities.reconfigure import adoption, checks, config_maps, ending, kube_proxy
from slipway_operator.activities.reconfigure.actions import ApplyConfiguration
from slipway_operator.activities.reconfigure.models import (
    CLUSTER,
    KUBE_PROXY,
    KUBELET,
    ON_NODES,
    PARTS,
    PROXY_WORKLOAD,
    RECONFIGURATION,
    Intent,
    ReconfigurationOptions,
    options_of,
    spec_of,
)
from slipway_operator.activities.reconfigure.plan import CHECK, RECHECK, ROLL_PROXY, SAVE, Planner, Situation
from slipway_operator.activities.reconfigure.rivals import rival_of
from slipway_operator.activities.rollout.node.run import NodeRun
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import essentials
from slipway_operator.core.objects import dig, merged
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Blueprint, Plan
from slipway_operator.core.progress import Outcome
from slipway_operator.core.rbac import COMMANDS_POLICY
from slipway_operator.core.steps import ApiStep, OnNode


class ReconfigurationDriver(WithRolloutRecords):
    kind = RECONFIGURATION
    options_model = ReconfigurationOptions

    @classmethod
    def options(cls, owner: Json) -> ReconfigurationOptions:
        return options_of(owner)

    def planned_fields(self, owner: Json) -> object:
        return spec_of(owner).model_dump(exclude={"policy"}, exclude_defaults=True)

    async def admit(self, owner: Json) -> None:
        await require_admission_policy(self.kube, COMMANDS_POLICY, RECONFIGURATION, "spec", "who may run commands")

    async def plan(self, owner: Json) -> Blueprint:
        spec = spec_of(owner)
        if rival := await rival_of(self.kube, owner):
            raise BadInput(f"{rival}.")
        await read_kubeadm_files(self.context, correctable_options(owner))
        if spec.adopt_edits:
            return await adoption.plan(self.kube, spec, self.options(owner))
        daemon_set = await self.kube.read(PROXY_WORKLOAD)
        parts = {CLUSTER, *(spec.parts or [KUBELET])}
        parts |= {KUBELET for _, component in spec.dropped_from if component == KUBELET.stage}
        is_stale = False
        if daemon_set and (KUBE_PROXY in parts or spec.is_bare):
            is_stale = await kube_proxy.is_stale(self.kube, daemon_set)
        if is_stale or KUBE_PROXY in parts:
            kube_proxy.require_rolling(daemon_set)
            parts.add(KUBE_PROXY)
        situation = Situation(
            stored={part: await config_maps.read(self.kube, part) for part in PARTS if part in parts},
            nodes=[merged(essentials(node), _room_of(node)) async for node in self.kube.each(NODE)],
            control_plane=await read_control_plane(self.kube),
            proxy_is_stale=is_stale,
        )
        return Planner(spec, self.options(owner), situation).plan()

    async def perform(self, run: NodeRun, step: ApiStep) -> Outcome:
        if step.name in adoption.PERFORMERS:
            return await adoption.PERFORMERS[step.name](run)
        if step.name == CHECK.name:
            return await checks.check(run)
        if step.name == RECHECK.name:
            return await checks.recheck(run, ON_NODES[run.stage.name])
        if step.name == SAVE:
            return await ending.save(
                run, next(part for part in PARTS if part.config_map == step.arguments["configMap"])
            )
        if step.name == ROLL_PROXY.name:
            return await kube_proxy.roll(run)
        return await worker_steps.perform(run, step)

    async def adjust(self, run: NodeRun, step: OnNode) -> OnNode:
        if step.action != ApplyConfiguration.name:
            return step
        if 0 in run.node_state.skipped:
            raise BadInput("its check was skipped, and no node is changed unchecked. Skip it with --whole-node")
        action = ApplyConfiguration.model_validate(step.arguments)
        action = await checks.fitted(run, action.but(patience=min(action.patience, run.policy.ready_timeout)))
        part = ON_NODES[run.stage.name]
        await run.edit_node(lambda *_: part.labelled(Intent.of(run.plan).after[part.config_map]))
        return step.but(arguments=action.wire())

    async def let_go(self, run: NodeRun) -> None:
        part = ON_NODES.get(run.stage.name)
        if part and (progress := await run.record.progress()) and ending.has_it(progress):
            await run.cluster.kube.edit(run.node_ref, lambda _: part.labelled(None))

    async def describe_node(self, run: NodeRun, node: Json) -> str:
        part = ON_NODES.get(run.stage.name)
        state = await super().describe_node(run, node)
        if part is None:
            return state
        state += f". Slipway has not written {part}" if Intent.of(run.plan).rewrites(part) else ""
        return f"{state}.\nIf a value is at fault, cancel this and start again with another"

    async def review(self, plan: Plan, overview: Overview) -> list[str]:
        if Intent.of(plan).spec.adopt_edits:
            return []
        return await checks.report(self.kube, plan) if overview.stage == 1 and not overview.done else []

    async def settle(self, owner: Ref, cluster: Cluster) -> None:
        await kube_proxy.settle(cluster.kube, owner)

    async def complete(self, owner: Json, plan: Plan) -> list[str]:
        if Intent.of(plan).spec.adopt_edits:
            return await adoption.report(self.kube, plan)
        found = await checks.report(self.kube, plan)
        if Intent.of(plan).spec.check_only:
            return found
        found = ["The check found:", *(f"  {line}" for line in found)] if found else []
        return [*found, *await ending.conclude(self.kube, plan, succeeded=True)]

    async def break_off(self, owner: Ref, plan: Plan | None) -> list[str]:
        if plan is None:
            return await ending.conclude_without_a_plan(self.kube, owner)
        if Intent.of(plan).spec.adopt_edits:
            return await adoption.report(self.kube, plan, is_complete=False)
        return await ending.conclude(self.kube, plan, succeeded=False)


def _room_of(node: Json) -> Json:
    return {"status": {"capacity": {"pods": dig(node, "status", "capacity", "pods")}}}
