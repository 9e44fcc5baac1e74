"""Plans an Operation. Upgrades and rollbacks have files of their own, and the short operations are planned here."""

from collections.abc import Callable, Sequence

from slipway_operator.activities.kubeadm import actions, rollback, steps
from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.models import (
    REPORT_CERTIFICATES,
    ROLL_BACK,
    ROLL_BACK_CONTROL_PLANE,
    Custom,
    KubeadmOptions,
    OperationSpec,
    RenewCertificates,
    TaskCommand,
    refuse_misplaced_options,
)
from slipway_operator.activities.kubeadm.steps import (
    CONTROL_PLANES,
    KUBELET_BEFORE,
    LIVE_OPTIONS,
    KubeadmEnvironment,
    KubeadmStep,
    group_of,
    prepared_ahead,
    stage_of,
)
from slipway_operator.activities.kubeadm.upgrade import UpgradePlanner, control_planes
from slipway_operator.activities.kubeadm.visits import drain_for_visit, visiting
from slipway_operator.activities.kubeadm.way_back import plan_way_back
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.plan import Blueprint, PlannedNode, Stage, without_excluded
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.steps import OnNode, Step
from slipway_operator.core.text import some


def plan_operation(
    spec: OperationSpec, environment: KubeadmEnvironment, nodes: Sequence[Json], control_plane: ControlPlane
) -> Blueprint:
    everyone = sorted(nodes, key=name_of)
    chosen = _selected(without_excluded(everyone, environment.options), environment.options)
    refuse_misplaced_options(spec, environment.options)
    if spec.upgrade:
        plan = UpgradePlanner(spec.upgrade, environment, everyone, chosen, control_plane).plan()
        plan = visiting(plan, environment, chosen)
    elif spec.renew_certificates:
        masters = control_planes(chosen)
        plan = visiting(_plan_renewal(spec.renew_certificates, environment, masters), environment, masters)
    elif spec.custom and environment.options.purpose == ROLL_BACK_CONTROL_PLANE:
        plan = plan_way_back(spec.custom, environment, control_planes(chosen), control_plane)
    else:
        plan = _plan_workflow(spec.custom or Custom(workflow=[]), environment, chosen)
    refuse_nodes_without_agents(plan.stages, chosen)
    involved = {node for stage in plan.stages for node in stage.nodes}
    planned = {
        name_of(node): PlannedNode.of(node, **{KUBELET_BEFORE: str(kubelet_version(node))})
        for node in chosen
        if name_of(node) in involved
    }
    return plan.but(nodes=planned, dry_run=spec.execution_mode == "DryRun", detail={LIVE_OPTIONS: True} | plan.detail)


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


def refuse_nodes_without_agents(stages: Sequence[Stage], nodes: Sequence[Json]) -> None:
    def runs_agents(node: Json) -> bool:
        labels = labels_of(node)
        return labels.get("kubernetes.io/os", "linux") == "linux" and labels.get("type") != "virtual-kubelet"

    busy = {node for stage in stages if any(isinstance(s, OnNode) for s in stage.steps) for node in stage.nodes}
    if foreign := [name_of(node) for node in nodes if name_of(node) in busy and not runs_agents(node)]:
        raise BadInput(
            f"exclude: agents run only on Linux machines, so leave out {some(foreign)}. "
            "exclude-selector takes a label, such as kubernetes.io/os=windows or type=virtual-kubelet."
        )


def _plan_renewal(renewal: RenewCertificates, environment: KubeadmEnvironment, nodes: Sequence[Json]) -> Blueprint:
    procedure = [steps.Renew(certificates=renewal.commands), *drain_for_visit(environment.options)]
    group = group_of(procedure, CONTROL_PLANES, "All")
    stage = stage_of("01-renew", nodes, procedure, group, environment)
    return Blueprint(goal="Renew certificates", nodes={}, stages=[stage])


class ReportCertificates(steps.AskKubeadmVersion):
    """Read a control plane's certificates. Upstream has no such command, so a task shows its preflight."""

    non_disruptive = True

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [OnNode.doing(actions.ReadCertificates(certificates_dir=environment.certificates_dir))]


def certificate_report_spec() -> Json:
    """For an Operation whose purpose is REPORT_CERTIFICATES."""
    return {"custom": {"workflow": [{"spec": group_of([ReportCertificates()], CONTROL_PLANES).wire()}]}}


def _certificate_report(written: list[KubeadmStep]) -> list[KubeadmStep]:
    return [ReportCertificates() if isinstance(step, steps.AskKubeadmVersion) else step for step in written]


_PURPOSES: dict[str, Callable[[list[KubeadmStep]], list[KubeadmStep]]] = {
    ROLL_BACK: rollback.procedure,
    REPORT_CERTIFICATES: _certificate_report,
}
"""Upstream's CRD has no field for these operations, so each is stored as a custom workflow with a purpose."""


def _plan_workflow(custom: Custom, environment: KubeadmEnvironment, nodes: Sequence[Json]) -> Blueprint:
    if not custom.workflow:
        raise BadInput("spec.custom.workflow: it is empty. Add a group.")
    purpose = environment.options.purpose
    stages = []
    for index, group in enumerate(each.spec for each in custom.workflow):
        at = f"spec.custom.workflow[{index}].spec"
        commands = group.template.spec.commands if group.template.spec else []
        if not commands:
            raise BadInput(f"{at}.template.spec.commands: there are none. Add one.")
        matching = [node for node in nodes if group.node_selector.matches(labels_of(node))]
        if not matching:
            raise BadInput(f"{at}.nodeSelector: no node matches {group.node_selector}. Check the nodes' labels.")
        matching = {"Head": matching[:1], "Tail": matching[1:]}.get(group.node_filter, matching)
        for command in commands:
            listed = command.kubectl_drain or command.kubectl_uncordon
            if listed and listed.nodes and set(listed.nodes) != {name_of(node) for node in matching}:
                raise BadInput(
                    f"{at}.template.spec.commands: a task drains and uncordons only its own node, whose lock it holds. "
                    f"Remove `nodes`, and select {some(listed.nodes)} with nodeSelector."
                )
        if matching:
            written = list(map(_parse, commands))
            procedure = _PURPOSES[purpose](written) if purpose else written
            stage = stage_of(f"{index + 1:02}-custom", matching, procedure, group, environment)
            stages.append(prepared_ahead(stage) if purpose == ROLL_BACK else stage)
    return Blueprint(goal="Custom workflow", nodes={}, stages=stages, literal=purpose != ROLL_BACK)


def _parse(command: TaskCommand) -> KubeadmStep:
    if command.kubectl_drain:
        return steps.DrainNode()
    if command.kubectl_uncordon:
        return steps.UncordonNode()
    if kubeadm := command.upgrade_kubeadm:
        if not kubeadm.kubernetes_version and not kubeadm.local:
            raise BadInput("upgradeKubeadm.kubernetesVersion: this field is required unless local is true.")
        return steps.ReplaceKubeadm(version=kubeadm.kubernetes_version, local=kubeadm.local)
    if kubelet := command.upgrade_kubelet:
        return steps.ReplaceKubelet(version=kubelet.kubernetes_version, local=kubelet.local)
    if apply := command.kubeadm_upgrade_apply:
        return steps.RunUpgradeApply(
            version=apply.kubernetes_version, defer_kube_proxy=apply.skip_kube_proxy, dry_run=apply.dry_run
        )
    if node := command.kubeadm_upgrade_node:
        return steps.RunUpgradeNode(dry_run=node.dry_run)
    if proxy := command.kubeadm_upgrade_kube_proxy:
        return steps.UpgradeKubeProxy(version=proxy.kubernetes_version)
    if renewal := command.kubeadm_renew_certificates:
        return steps.Renew(certificates=renewal.commands)
    return steps.AskKubeadmVersion() if command.preflight else steps.Pretend(shown=command)
