"""Plans a NodeRollout: one stage, whose steps are the same for every node."""

from collections.abc import Sequence

from slipway_operator.activities.node_rollout.actions import CheckReboot, Reboot
from slipway_operator.activities.node_rollout.models import NodeRolloutSpec
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.plan import Blueprint, PlannedNode, Stage, Wave, arrange, without_excluded
from slipway_operator.core.policy import Policy
from slipway_operator.core.steps import ApiStep, Drain, HealthGate, OnNode, Step, Uncordon
from slipway_operator.core.text import count, some

CHECK_REBOOT = ApiStep(name=CheckReboot.name, title=CheckReboot().describe())
CONFIRM_BOOT = ApiStep(name="confirm-boot", title="wait for the kubelet to report the new boot")


def plan_rollout(spec: NodeRolloutSpec, policy: Policy, nodes: Sequence[Json]) -> Blueprint:
    matching = sorted((node for node in nodes if spec.node_selector.matches(labels_of(node))), key=name_of)
    if not matching:
        raise BadInput(f"spec.nodeSelector: no node matches {spec.node_selector}. Check the nodes' labels.")
    chosen = without_excluded(matching, policy)
    if foreign := [name_of(node) for node in chosen if labels_of(node).get("kubernetes.io/os", "linux") != "linux"]:
        raise BadInput(f"spec.nodeSelector: agents run only on Linux, so leave out {some(foreign)}.")
    if spec.reboot == "Report":
        waves = [Wave(name="nodes", nodes=list(map(name_of, chosen)))]
        stage = Stage(name="report", steps=[OnNode.doing(CheckReboot())], waves=waves, non_disruptive=True)
    else:
        name = "steps" if spec.steps else "reboot"
        stage = Stage(name=name, steps=_steps(spec, policy), waves=arrange(chosen, policy))
    return Blueprint(
        goal=_goal(spec),
        nodes={name_of(node): PlannedNode.of(node) for node in chosen},
        stages=[stage] if chosen else [],
    )


def _steps(spec: NodeRolloutSpec, policy: Policy) -> list[Step]:
    """Steps may make a reboot necessary, so only a rollout without them asks first and leaves a node undrained."""
    if_required = spec.reboot == "IfRequired"
    steps: list[Step] = [CHECK_REBOOT] if if_required and not spec.steps else []
    steps += [Drain()] if spec.drain else []
    steps += [command.step() for command in spec.steps]
    if spec.reboot != "Never":
        steps += [OnNode.doing(Reboot(if_required=if_required, patience=policy.ready_timeout)), CONFIRM_BOOT]
    return [*steps, HealthGate(), *([Uncordon()] if spec.drain else [])]


def _goal(spec: NodeRolloutSpec) -> str:
    if spec.reboot == "Report":
        return "Ask whether a reboot is required"
    run = f"run {count(len(spec.steps), 'step')}" if spec.steps else ""
    reboot = {"Never": "", "Always": "reboot", "IfRequired": "reboot where required"}[spec.reboot]
    return " and ".join(filter(None, (run, reboot))).capitalize()
