"""Plans an Operation: an upgrade, a renewal or a custom workflow."""

from collections.abc import Sequence

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.commands import KUBELET_BEFORE, KubeadmEnvironment
from slipway_operator.activities.kubeadm.models import Custom, OperationSpec, RenewCertificates
from slipway_operator.activities.kubeadm.options import ROLL_BACK, KubeadmOptions
from slipway_operator.activities.kubeadm.upgrade import UpgradePlanner, control_planes, group_by_role
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.plan import Blueprint, PlannedNode, Stage, without_excluded
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.steps import OnNode
from slipway_operator.core.text import some

LIVE_OPTIONS = "liveOptions"
"""In a plan's detail: its steps read kubeadm's options afresh. The first release's plans hold a copy instead."""


def plan_operation(
    spec: OperationSpec, environment: KubeadmEnvironment, nodes: Sequence[Json], control_plane: ControlPlane
) -> Blueprint:
    everyone = sorted(nodes, key=name_of)
    chosen = _selected(without_excluded(everyone, environment.options), environment.options)
    warnings: list[str] = []
    detail: Json = {LIVE_OPTIONS: True}
    if spec.upgrade:
        upgrade = UpgradePlanner(spec.upgrade, environment, everyone, chosen, control_plane, warnings)
        goal = f"Upgrade to {upgrade.target}"
        stages = upgrade.stages()
        detail |= {"target": str(upgrade.target), "notes": upgrade.notes}
    elif spec.renew_certificates:
        goal, stages = "Renew certificates", [_renewal(spec.renew_certificates, environment, chosen)]
    else:
        goal, stages = "Custom workflow", _custom(spec.custom or Custom(workflow=[]), environment, chosen)
    _refuse_nodes_without_agents(stages, chosen)
    involved = {node for stage in stages for node in stage.nodes}
    planned = {
        name_of(node): PlannedNode.of(node, **{KUBELET_BEFORE: str(kubelet_version(node))})
        for node in chosen
        if name_of(node) in involved
    }
    return Blueprint(
        goal=goal,
        nodes=planned,
        stages=stages,
        dry_run=spec.execution_mode == "DryRun",
        literal=bool(spec.custom) and environment.options.purpose != ROLL_BACK,
        warnings=warnings,
        detail=detail,
    )


def _selected(nodes: list[Json], options: KubeadmOptions) -> list[Json]:
    if options.control_plane_only and options.selector:
        raise BadInput("control-plane-only: it cannot be combined with a selector. Use one, and later the other.")
    if options.control_plane_only:
        return control_planes(nodes)
    selector = LabelSelector.parse(options.selector)
    matching = [node for node in nodes if selector.matches(labels_of(node))]
    if options.selector and not matching:
        raise BadInput(f"selector: no node matches {selector}. Check the nodes' labels.")
    return matching


def _refuse_nodes_without_agents(stages: Sequence[Stage], nodes: Sequence[Json]) -> None:
    def runs_agents(node: Json) -> bool:
        labels = labels_of(node)
        return labels.get("kubernetes.io/os", "linux") == "linux" and labels.get("type") != "virtual-kubelet"

    busy = {node for stage in stages if any(isinstance(s, OnNode) for s in stage.steps) for node in stage.nodes}
    if foreign := [name_of(node) for node in nodes if name_of(node) in busy and not runs_agents(node)]:
        raise BadInput(
            f"exclude: agents run only on Linux machines, so leave out {some(foreign)}. "
            "exclude-selector takes a label, such as kubernetes.io/os=windows or type=virtual-kubelet."
        )


def _renewal(renew: RenewCertificates, environment: KubeadmEnvironment, nodes: Sequence[Json]) -> Stage:
    group = group_by_role([{"kubeadmRenewCertificates": renew.wire()}], control_plane=True)
    return environment.stage("01", "renew", group, control_planes(nodes))


def _custom(custom: Custom, environment: KubeadmEnvironment, nodes: Sequence[Json]) -> list[Stage]:
    if not custom.workflow:
        raise BadInput("spec.custom.workflow: it is empty. Add a group.")
    stages = []
    for index, group in enumerate(custom.workflow):
        at, spec = f"spec.custom.workflow[{index}].spec", group.spec
        if not spec.template.spec or not spec.template.spec.commands:
            raise BadInput(f"{at}.template.spec.commands: there are none. Add one.")
        matching = [node for node in nodes if spec.node_selector.matches(labels_of(node))]
        if not matching:
            raise BadInput(f"{at}.nodeSelector: no node matches {spec.node_selector}. Check the nodes' labels.")
        matching = {"Head": matching[:1], "Tail": matching[1:]}.get(spec.node_filter, matching)
        for command in spec.template.spec.commands:
            listed = command.kubectl_drain or command.kubectl_uncordon
            if listed and listed.nodes and set(listed.nodes) != {name_of(node) for node in matching}:
                raise BadInput(
                    f"{at}.template.spec.commands: a task drains and uncordons only its own node, whose lock it holds. "
                    f"Remove `nodes`, and select {some(listed.nodes)} with nodeSelector."
                )
        if matching:
            stages.append(environment.stage(f"{index + 1:02}", "custom", spec, matching))
    return stages
