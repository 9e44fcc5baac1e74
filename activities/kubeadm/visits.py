"""Packages and a reboot in an Operation: the drains that its nodes lack for them, shown in upstream's terms."""

from collections.abc import Sequence

from slipway_operator.activities.kubeadm import steps
from slipway_operator.activities.kubeadm.models import KubeadmOptions
from slipway_operator.activities.kubeadm.steps import GroupDetail, KubeadmEnvironment, KubeadmStep, group_of, stage_of
from slipway_operator.activities.rollout.visit.plan import has_part, with_visit
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_control_plane
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import Blueprint, Stage
from slipway_operator.core.selectors import LabelSelector


def drain_for_visit(options: KubeadmOptions) -> list[KubeadmStep]:
    """A node with nothing due is spared it."""
    return [steps.DrainNode(), steps.AwaitHealth(), steps.UncordonNode()] if options.visit else []


def visiting(plan: Blueprint, environment: KubeadmEnvironment, nodes: Sequence[Json]) -> Blueprint:
    """Nodes that no stage drains are visited last, but for control planes and named canaries, which still lead."""
    options = environment.options
    if not options.visit:
        return plan

    def stage_for(name: str, members: Sequence[Json]) -> list[Stage]:
        procedure = drain_for_visit(options)
        return (
            [stage_of(name, members, procedure, group_of(procedure, LabelSelector()), environment)] if members else []
        )

    def leads(node: Json) -> bool:
        return bool(drained) and (is_control_plane(node) or name_of(node) in options.canary_nodes)

    drained = {node for stage in plan.stages if stage.drains for node in stage.nodes}
    undrained = [node for node in nodes if name_of(node) not in drained]
    first = next((index for index, stage in enumerate(plan.stages) if stage.drains), len(plan.stages))
    stages = [
        *plan.stages[:first],
        *stage_for("01-visit-first", [node for node in undrained if leads(node)]),
        *plan.stages[first:],
        *stage_for("05-visit", [node for node in undrained if not leads(node)]),
    ]
    stages = with_visit(stages, options.visit, nodes, options)
    return plan.but(goal=options.visit.goal(plan.goal), stages=list(map(_as_group, stages)))


def _as_group(stage: Stage) -> Stage:
    """Upstream has no command for a download, and its preflight is the nearest."""
    if not has_part(stage, "download"):
        return stage
    spec = group_of([steps.AskKubeadmVersion()], LabelSelector())
    detail = GroupDetail(order="00", step=stage.name, spec=spec, commands=[1])
    return stage.but(name=f"{detail.order}-{detail.step}", detail=detail.wire())
