"""Adds a visit to any API's stages, and says which of a stage's steps a node can do without."""

from collections.abc import Sequence
from typing import Literal

from slipway_operator.activities.rollout.visit.actions import CheckReboot, Reboot
from slipway_operator.activities.rollout.visit.models import Visit
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, name_of
from slipway_operator.core.packages import CheckPackages, FetchPackages, InstallPackages
from slipway_operator.core.plan import CANARY, Blueprint, Stage, Wave
from slipway_operator.core.policy import Policy
from slipway_operator.core.steps import ApiStep, Disturbing, Drain, HealthGate, KeepPods, OnNode, Step, Uncordon

CHECK_VISIT = ApiStep(name="check-visit", title="check what is due")
CHECK_REBOOT = ApiStep(name=CheckReboot.name, title=CheckReboot().describe())
"""CHECK_VISIT, where only a reboot can be due."""
CONFIRM_BOOT = ApiStep(name="confirm-boot", title="wait for the kubelet to report the new boot")

Part = Literal["report", "download", "check", "install", "reboot", "own", "frame"]
"""What a step is for. `own` is the API's work, and `frame` all that surrounds work: drains, gates and hooks."""
_PARTS: dict[str, Part] = {
    CheckPackages.name: "report",
    CheckReboot.name: "report",
    FetchPackages.name: "download",
    InstallPackages.name: "install",
    Reboot.name: "reboot",
}
_WORKER_PARTS: dict[str, Part] = {CHECK_VISIT.name: "check", CHECK_REBOOT.name: "check", CONFIRM_BOOT.name: "reboot"}


def part_of(step: Step) -> Part:
    if isinstance(step, ApiStep):
        return _WORKER_PARTS.get(step.name, "own")
    return _PARTS.get(step.action, "own") if isinstance(step, OnNode) and not step.hook else "frame"


def has_part(stage: Stage, *parts: Part) -> bool:
    return any(part_of(step) in parts for step in stage.steps)


def with_visit(stages: Sequence[Stage], visit: Visit, nodes: Sequence[Json], policy: Policy) -> list[Stage]:
    """Each node's visit goes into the first stage that drains it, or into its first stage if the plan drains none.

    Such a stage must end its work with a health gate. Downloads get a stage of their own, ahead of all others.
    """
    drains = any(stage.drains for stage in stages)
    visited: set[str] = set()
    result = []
    for stage in stages:
        is_fit = stage.drains if drains else not stage.non_disruptive
        fresh = set(stage.nodes) - visited if visit and is_fit else set()
        visited |= fresh
        result.append(_visiting(stage, visit, policy, everyone=len(fresh) == len(stage.nodes)) if fresh else stage)
    hosts = [stage for stage in result if has_part(stage, "install")]
    return [_download(hosts, visit, nodes), *result] if hosts else result


def _visiting(stage: Stage, visit: Visit, policy: Policy, *, everyone: bool) -> Stage:
    opening = next((index for index, step in enumerate(stage.steps) if isinstance(step, Disturbing)), 0)
    drain = _drained(stage)
    may_be_needless = visit.packages or opening or (visit.reboot == "if-required" and not has_work_in_drain(stage))
    is_only_a_reboot = not (visit.packages or has_part(stage, "own"))
    if visit.reboot:
        reboot = Reboot(if_required=visit.reboot == "if-required", patience=policy.ready_timeout)
        stage = stage.inserting(end_of_work(stage.steps, drain.start), [OnNode.doing(reboot), CONFIRM_BOOT])
    if visit.packages:
        install = InstallPackages(patience=policy.ready_timeout)
        stage = stage.inserting(drain.start + stage.drains, [OnNode.doing(install)])
    if everyone and not may_be_needless:
        return stage
    checked = stage.inserting(opening, [CHECK_REBOOT if is_only_a_reboot else CHECK_VISIT])
    return checked.but(preparing=stage.preparing + (opening <= stage.preparing))


def _download(hosts: Sequence[Stage], visit: Visit, nodes: Sequence[Json]) -> Stage:
    """Each system's first node goes ahead, and then the canaries, since the versions that they find hold for all."""
    systems = {
        name_of(node): (dig(node, "status", "nodeInfo", "osImage"), dig(node, "status", "nodeInfo", "architecture"))
        for node in nodes
    }
    order = list(dict.fromkeys(node for stage in hosts for node in stage.nodes))
    leaders = {*{systems[node]: node for node in reversed(order)}.values()}
    canaries = {node for stage in hosts for wave in stage.waves if wave.name == CANARY for node in wave.nodes}
    waves = [
        Wave(name="first", nodes=[node for node in order if node in leaders]),
        Wave(name="canaries", nodes=[node for node in order if node in canaries and node not in leaders]),
        Wave(name="others", nodes=[node for node in order if node not in canaries and node not in leaders]),
    ]
    step = OnNode.doing(FetchPackages(wanted=visit.packages, pins=visit.pins))
    return Stage(name="download", steps=[step], waves=[wave for wave in waves if wave.nodes], non_disruptive=True)


def end_of_work(steps: Sequence[Step], start: int) -> int:
    """Where the node begins to come back from the drain at `start`: at its reboot, its last gate or its uncordon."""
    end = next((index for index in range(start, len(steps)) if isinstance(steps[index], Uncordon)), len(steps))
    for index in range(start, end):
        is_last_gate = isinstance(steps[index], HealthGate) and not any(isinstance(s, OnNode) for s in steps[index:end])
        if is_last_gate or part_of(steps[index]) == "reboot":
            return index
    return end


def _drained(stage: Stage) -> range:
    """From the stage's drain to its uncordon, or all its steps if it has no drain."""
    marks = [index for index, step in enumerate(stage.steps) if isinstance(step, Drain | KeepPods | Uncordon)]
    return range(marks[0], marks[-1] + 1) if marks else range(len(stage.steps))


def has_work_in_drain(stage: Stage) -> bool:
    """Whether the stage's own work takes the drain, and so may also make a reboot necessary."""
    return any(part_of(stage.steps[index]) == "own" for index in _drained(stage))


def visiting_stage(plan: Blueprint, node: str) -> Stage | None:
    """A later stage may hold a visit's steps too, for nodes whose first drain it is."""
    return next((each for each in plan.stages if has_part(each, "install", "reboot") and node in each.nodes), None)


def download_stage(plan: Blueprint) -> Stage | None:
    return next((stage for stage in plan.stages if has_part(stage, "download")), None)


def spared_steps(stage: Stage, check: int, due: set[Part]) -> list[int] | None:
    """The steps after the check that a node can do without, given the parts that are due. None: all of them."""
    parts = {index: part_of(step) for index, step in enumerate(stage.steps) if index > check}
    needed = {index for index, part in parts.items() if part in due}
    if not needed:
        return None
    drain = _drained(stage)
    idle = drain if needed.isdisjoint(drain) else range(0)
    return [
        index
        for index, part in parts.items()
        if index not in needed and (part != "frame" or index in idle) and not isinstance(stage.steps[index], HealthGate)
    ]
