"""Plans a NodeRollout: one stage, whose steps are the same for every node, after any downloads."""

from collections.abc import Sequence

from slipway_operator.activities.node_rollout.models import NodeRolloutSpec
from slipway_operator.activities.rollout.visit.actions import CheckReboot
from slipway_operator.activities.rollout.visit.models import Reboots, Visit
from slipway_operator.activities.rollout.visit.plan import with_visit
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.packages import CheckPackages, Pins
from slipway_operator.core.plan import Blueprint, PlannedNode, Stage, Wave, arrange, without_excluded
from slipway_operator.core.policy import Policy
from slipway_operator.core.steps import Drain, HealthGate, OnNode, Step, Uncordon
from slipway_operator.core.text import count, some

_REBOOTS: dict[str, Reboots] = {"Always": "always", "IfRequired": "if-required"}


def plan_rollout(spec: NodeRolloutSpec, policy: Policy, nodes: Sequence[Json], pins: Pins | None = None) -> Blueprint:
    matching = sorted((node for node in nodes if spec.node_selector.matches(labels_of(node))), key=name_of)
    if not matching:
        raise BadInput(f"spec.nodeSelector: no node matches {spec.node_selector}. Check the nodes' labels.")
    chosen = without_excluded(matching, policy)
    if foreign := [name_of(node) for node in chosen if labels_of(node).get("kubernetes.io/os", "linux") != "linux"]:
        raise BadInput(f"spec.nodeSelector: agents run only on Linux, so leave out {some(foreign)}.")
    if spec.reboot == "Report":
        goal = f"Ask whether {'updates are pending or ' if spec.packages else ''}a reboot is required"
        asked = [CheckReboot(), *([CheckPackages(wanted=spec.packages)] if spec.packages else [])]
        waves = [Wave(name="nodes", nodes=list(map(name_of, chosen)))]
        stages = [Stage(name="report", steps=list(map(OnNode.doing, asked)), waves=waves, non_disruptive=True)]
    else:
        visit = Visit(packages=spec.packages, reboot=_REBOOTS.get(spec.reboot, ""), pins=pins or {})
        goal = visit.goal(f"run {count(len(spec.steps), 'step')}" if spec.steps else "")
        name = "steps" if spec.steps else "packages" if spec.packages else "reboot"
        stage = Stage(name=name, steps=_steps(spec), waves=arrange(chosen, policy))
        stages = with_visit([stage], visit, chosen, policy)
    return Blueprint(
        goal=goal, nodes={name_of(node): PlannedNode.of(node) for node in chosen}, stages=stages if chosen else []
    )


def _steps(spec: NodeRolloutSpec) -> list[Step]:
    steps: list[Step] = [*(command.step() for command in spec.steps), HealthGate()]
    return [Drain(), *steps, Uncordon()] if spec.drain else steps
