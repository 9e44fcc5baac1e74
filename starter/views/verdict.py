"""The screen with which a plan begins: what changes, what blocks, what is at risk, the drains and the duration."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import zip_longest
from math import ceil
from typing import Self

from slipway_operator.activities.kubeadm import actions
from slipway_operator.activities.kubeadm.preflight import hops_of
from slipway_operator.activities.kubeadm.steps import KUBELET_BEFORE
from slipway_operator.activities.rollout.visit.plan import part_of
from slipway_operator.core.commands import written_in
from slipway_operator.core.model import Json, Model
from slipway_operator.core.node_task import REBOOT
from slipway_operator.core.packages import FetchPackages, InstallPackages
from slipway_operator.core.plan import CANARY, DIFFERENCES, Outline, Plan, Stage
from slipway_operator.core.schedule import WaveRef
from slipway_operator.core.steps import Drain, HealthGate, OnNode, RunJob, Step, Uncordon
from slipway_operator.core.text import as_typed, count, first_sentence
from slipway_operator.core.versions import Version
from slipway_operator.starter.views.text import roughly

ROWS, COLUMNS = 20, 80
"""With the plan's heading and a prompt, that is a terminal's default size."""
_MARGIN = len("Duration  ")
_PARTS_OF_AN_UPGRADE = (
    actions.InstallKubeadm.name,
    actions.KubeadmUpgrade.name,
    actions.UpgradeKubelet.name,
    actions.BackUp.name,
)
_USUAL_SECONDS = {Drain: 60, HealthGate: 30, Uncordon: 30, RunJob: 30, OnNode: 30}
_SLOW_ACTIONS = {REBOOT: 180, InstallPackages.name: 90, FetchPackages.name: 60}
_RESTARTS_A_CONTROL_PLANE = (actions.KubeadmUpgrade.name, actions.SwitchControlPlane.name, actions.UpgradeEtcd.name)


class Verdict(Model):
    changes: list[str]
    commands: list[str]
    """All that people wrote, in steps and in hooks."""
    blockers: list[str]
    risks: list[str]
    drains: int
    seconds: int

    @classmethod
    def of(cls, plan: Plan) -> Self:
        stages = [*plan.stages, *plan.hook_stages]
        return cls(
            changes=_distinct(_changes(plan)),
            commands=_distinct(line for stage in stages for step in stage.steps for line in commands_of(step)),
            blockers=plan.blockers,
            risks=[each for each in plan.warnings if each not in plan.blockers],
            drains=plan.forecast.drains if plan.forecast else 0,
            seconds=_seconds(plan),
        )


def verdict_lines(plan: Plan) -> list[str]:
    """Each section gets its next entry in turn while there is room. The rest of the plan has every one in full."""
    verdict = Verdict.of(plan)
    sections = {
        "Changes": verdict.changes or ["no node is disturbed"],
        "Runs": verdict.commands,
        "Blocks": [*map(first_sentence, verdict.blockers)] or ["nothing that can be seen from here"],
        "At risk": [*map(first_sentence, verdict.risks)],
        "Drains": [_drains(plan)],
        "Duration": [_duration(plan, verdict.seconds)] if plan.stages and not plan.dry_run else [],
    }
    shown: dict[str, list[str]] = {heading: [] for heading, entries in sections.items() if entries}

    def lines() -> Iterator[str]:
        for heading, entries in shown.items():
            rest = len(sections[heading]) - len(entries)
            more = [f"{'and ' * bool(entries)}{rest}{' more' * bool(entries)}, shown below"] if rest else []
            yield from (
                label.ljust(_MARGIN) + text for label, text in zip_longest([heading], entries + more, fillvalue="")
            )

    for index in range(ROWS):
        for heading in sorted(shown, key=lambda each: each not in ("Drains", "Duration", "Blocks")):
            shown[heading] += (entry := sections[heading][index : index + 1])
            if entry and sum(ceil(len(line) / COLUMNS) for line in lines()) > ROWS:
                shown[heading].pop()
    return [*lines()]


def commands_of(step: Step) -> list[str]:
    """What a step or a hook that a person wrote will run, quoted as a shell would need it."""
    return ["to undo it, " * bool(index) + _with_its_place(each) for index, each in enumerate(written_in(step))]


def _with_its_place(command: Json) -> str:
    place = f"in a Job of {command['job']['image']}" if command.get("job") else "as root"
    return f"{place}: {as_typed(command['command'])}"


def _distinct(lines: Iterable[str]) -> list[str]:
    return [*dict.fromkeys(lines)]


def _changes(plan: Plan) -> Iterator[str]:
    changing = [] if plan.dry_run else [stage for stage in plan.stages if not stage.non_disruptive]
    nodes = {node for stage in changing for node in stage.nodes}
    masters = sum(plan.nodes[node].control_plane for node in nodes)
    roles = {"control plane": masters, "worker": len(nodes) - masters}
    if where := " and ".join(count(number, role) for role, number in roles.items() if number):
        yield where
    if hops := nodes and hops_of(plan):
        oldest = min(Version.parse(plan.nodes[node].detail[KUBELET_BEFORE]) for node in nodes)
        yield f"Kubernetes {oldest} to {', then '.join(map(str, hops))}"
    for entries in plan.detail.get(DIFFERENCES, {}).values():
        yield from (line.strip() for entry in entries for line in entry.splitlines())
    work = [
        step.title
        for stage in changing
        for step in stage.steps
        if isinstance(step, OnNode) and part_of(step) in ("own", "reboot")
        if not (hops and step.action in _PARTS_OF_AN_UPGRADE)
    ]
    fetches = (step for stage in plan.stages for step in stage.steps if isinstance(step, OnNode) and nodes)
    work[:0] = [f"update packages: {', '.join(s.arguments['wanted'])}" for s in fetches if part_of(s) == "download"]
    yield from work


def _drains(plan: Plan) -> str:
    if not (cost := plan.forecast):
        return "none"
    return (
        f"{count(cost.drains, 'drain')} of {count(cost.nodes, 'node')}, "
        f"and about {count(cost.moves, 'move')} of {count(cost.pods, 'pod')}"
    )


def _duration(plan: Plan, seconds: int) -> str:
    minutes = ceil(seconds / 60)
    step = 1 if minutes < 15 else 5 if minutes < 120 else 30
    waits = {
        "approvals": plan.policy.gates or any(stage.trial and not stage.trial.length for stage in plan.stages),
        "the window": plan.policy.window,
    }
    untold = " and ".join(wait for wait, applies in waits.items() if applies)
    return f"roughly {roughly(timedelta(minutes=step * ceil(minutes / step)))}" + f", plus waits for {untold}" * bool(
        untold
    )


def _seconds(plan: Plan) -> int:
    """From a usual time for each kind of step, since nothing has been timed on this cluster yet."""
    outline = Outline.of(plan)
    total = 0.0
    for index in outline.order():
        stage = plan.stage(index)
        for number, wave in enumerate(stage.waves):
            at = WaveRef(plan.owner, outline, index, number)
            times = [_usual_seconds(plan, stage, step) for step in stage.steps]
            ahead = sum(times[: stage.ahead]) if at.looks_ahead(plan.policy) and at.stage.needs_window else 0
            total += ahead + ceil(len(wave.nodes) / at.width(plan.policy)) * (sum(times) - ahead)
            total += plan.policy.soak.total_seconds() * (wave.name == CANARY)
        total += stage.trial.length.total_seconds() if stage.trial else 0
    return 0 if plan.dry_run else round(total)


def _usual_seconds(plan: Plan, stage: Stage, step: Step) -> int:
    action = step.action if isinstance(step, OnNode) else ""
    if action in _RESTARTS_A_CONTROL_PLANE and plan.nodes[stage.nodes[0]].control_plane:
        return 180
    return _SLOW_ACTIONS.get(action) or _USUAL_SECONDS.get(type(step), 10)
