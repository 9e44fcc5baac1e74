"""What the nodes' own cluster adds to any API's plan: its hooks, its hazards, and care for a Temporal in it."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime

from slipway_operator.activities.rollout.health import quorum
from slipway_operator.activities.rollout.health.quorum import ControlPlanes
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK, NodeHookSpec, hooks_of, once_hooks, with_hooks
from slipway_operator.activities.rollout.plan import stranded_pods
from slipway_operator.activities.rollout.plan.endless_drains import (
    CLAIM,
    LIVE_PODS,
    VOLUME,
    find_endless_drains,
    live_pods_on,
    volumes_of,
)
from slipway_operator.activities.rollout.plan.forecast import Forecaster
from slipway_operator.activities.rollout.plan.placement import offered
from slipway_operator.activities.rollout.plan.upgraders import upgrader_in, upgrader_warnings
from slipway_operator.core.drain import stuck_budgets
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import BUDGET, NAMESPACE, NODE, POD
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import CONTROL_PLANE_LABELS, essentials
from slipway_operator.core.objects import full_name, labels_of, name_of
from slipway_operator.core.plan import Blueprint, Plan
from slipway_operator.core.policy import Policy
from slipway_operator.core.rbac import Grant
from slipway_operator.core.steps import RunJob
from slipway_operator.core.text import some
from slipway_operator.core.trial import trial_notice
from slipway_operator.core.workloads import Budget
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

_POD_SECURITY = "pod-security.kubernetes.io/enforce"
SURROUNDINGS_GRANTS = (Grant(NODE_HOOK, ("list",)), Grant(CLAIM, ("get",)), Grant(VOLUME, ("get",)))


async def _hooks(kube: Kube) -> dict[str, NodeHookSpec]:
    return hooks_of(await kube.list(NODE_HOOK)) if await kube.serves(NODE_HOOK) else {}


async def add_hooks(kube: Kube, plan: Plan) -> Plan:
    hooks = await _hooks(kube)
    if not hooks:
        return plan
    labels = {name_of(node): labels_of(node) async for node in kube.each(NODE, metadata_only=True)}
    stages = [with_hooks(stage, hooks, labels) for stage in plan.stages]
    for step in (step for stage in stages for step in stage.steps) if len(labels) == 1 else ():
        if isinstance(step, RunJob) and step.hook and step.hook.drained:
            raise BadInput(
                f"nodehook/{step.hook.name}: spec.whileDrained: a Job has nowhere to run while the cluster's only node "
                "is drained. Run that command on the node instead."
            )
    return plan.but(stages=stages, once=once_hooks(plan.stages, hooks, labels))


async def foresee(kube: Kube, plan: Plan, namespace: str) -> Plan:
    """Add what is known to block the plan or to be harmed by it."""
    drains = any(stage.drains for stage in plan.stages)
    budgets = await kube.list(BUDGET) if drains else []
    forecaster = Forecaster(plan, {full_name(each): Budget.of(each) for each in budgets}, datetime.now(UTC))
    pods: Counter[str] = Counter()
    upgraders = set()
    disturbs = not all(stage.non_disruptive for stage in plan.stages)
    if disturbs or plan.agent_nodes:
        async for pod in kube.each(POD, fields=LIVE_PODS):
            pods[pod["spec"]["nodeName"]] += 1
            forecaster.add(pod)
            upgraders.add(upgrader_in(pod) if disturbs else "")
    await find_endless_drains(kube, forecaster)
    blockers = [*await _hazards(kube, plan, namespace, pods), *forecaster.blockers()]
    risks = [*upgrader_warnings(upgraders - {""}), *forecaster.risks(), *stuck_budgets(budgets)]
    return plan.warned(risks, blockers=blockers).but(forecast=forecaster.forecast() if drains else None)


async def _hazards(kube: Kube, plan: Plan, namespace: str, pods: Counter[str]) -> list[str]:
    """Warnings of what the safety checks will hold the rollout up for."""
    found = []
    disturbed = {node for stage in plan.stages if not stage.non_disruptive for node in stage.nodes}
    if masters := {node for node in disturbed if plan.nodes[node].control_plane}:
        found += [
            f"Control plane {node} {why}, so no other will be touched. "
            f"Repair it, or accept the risk to etcd's quorum with --override control-plane/{node}."
            for node, why in (await read_control_planes(kube)).ailing().items()
            if masters - {node} and not plan.policy.gives_up_on(node)
        ]
    if not plan.agent_nodes:
        return found
    if full := await _full_nodes(kube, plan.agent_nodes, pods):
        found.append(
            f"There is no room for another pod on {some(full)}, and agents never preempt. "
            f"Move a pod, or have such a node drained first with --override agent/{min(full)}."
        )
    with suppress(KubeError):  # Whoever only reviews a plan may not be allowed to look.
        level = labels_of(await kube.get(NAMESPACE, namespace) or {}).get(_POD_SECURITY, "privileged")
        if level != "privileged":
            found.append(
                f"Pod Security enforces {level} in {namespace}, which refuses the agents' privileged pods. "
                f"To allow them, run: kubectl label --overwrite namespace {namespace} {_POD_SECURITY}=privileged"
            )
    return found


async def _full_nodes(kube: Kube, among: frozenset[str], pods: Counter[str]) -> list[str]:
    return [
        name_of(node)
        async for node in kube.each(NODE)
        if name_of(node) in among and 0 < offered(node, "pods") <= pods[name_of(node)]
    ]


async def read_trial_notice(kube: Kube) -> str:
    """Empty unless the control plane is on trial, and for someone who may not look."""
    try:
        return trial_notice(await kube.list(POD, quorum.NAMESPACE, labels="component=kube-apiserver"))
    except KubeError as error:
        if error.code != 403:
            raise
        return ""


async def read_control_planes(kube: Kube) -> ControlPlanes:
    listings = [kube.list(NODE, labels=label) for label in CONTROL_PLANE_LABELS]
    pods, *nodes = await asyncio.gather(kube.list(POD, quorum.NAMESPACE, labels=quorum.PODS), *listings)
    return ControlPlanes.of([node for listed in nodes for node in listed], pods)


async def keeps_pods(kube: Kube, plan: Blueprint, policy: Policy) -> bool:
    """Whether the plan's drains are left out, because they are for a cluster's only node."""
    if not stranded_pods.may_keep_pods(plan, policy):
        return False
    labels = [labels_of(node) async for node in kube.each(NODE, metadata_only=True)]
    if len(labels) != 1:
        return False
    # Such commands were promised an empty node.
    return not any(
        hook.while_drained and hook.node_selector.matches(labels[0]) for hook in (await _hooks(kube)).values()
    )


async def spare_pods(kube: Kube, plan: Plan) -> Plan:
    """Keep the drains from stranding pods: all those of a cluster's only node, and otherwise Temporal's."""
    if await keeps_pods(kube, plan, plan.policy):
        return stranded_pods.without_drains(plan, await kube.list(POD, fields=live_pods_on(min(plan.nodes))))
    return await _spare_temporal(kube, plan)


async def _spare_temporal(kube: Kube, plan: Plan) -> Plan:
    pods = await _temporal_pods(kube)
    disturbed = {node for stage in plan.stages if not stage.non_disruptive for node in stage.nodes}
    carriers = disturbed & {pod["spec"]["nodeName"] for pod in pods}
    if not carriers:
        return plan
    nodes = [essentials(node) async for node in kube.each(NODE)]
    stranded_pods.refuse_stranding(plan, pods, nodes, {full_name(pod): await volumes_of(kube, pod) for pod in pods})
    stages = [stranded_pods.with_carriers_last(stage, carriers, plan.policy.canary_nodes) for stage in plan.stages]
    warning = f"Temporal runs on {some(carriers)}: one at a time, as late as can be. Progress may halt while it moves."
    return plan.but(stages=stages, warnings=[*plan.warnings, warning])


async def _temporal_pods(kube: Kube) -> list[Json]:
    selectors = (*stranded_pods.SERVERS, f"{stranded_pods.LABEL}=true")
    *servers, labelled = await asyncio.gather(*(kube.list(POD, labels=each, fields=LIVE_PODS) for each in selectors))
    pods = [pod for listed in servers for pod in listed]
    for namespace in {pod["metadata"]["namespace"] for pod in pods}:
        for labels in stranded_pods.DATABASES:
            pods += await kube.list(POD, namespace, labels=labels, fields=LIVE_PODS)
    pods += labelled
    return sorted({full_name(pod): pod for pod in pods}.values(), key=full_name)
