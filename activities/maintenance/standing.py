"""How far a policy's rollout has come with each node, by its plan and its records."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Self

from slipway_operator.activities.kubeadm.actions import KubeadmUpgrade
from slipway_operator.activities.rollout.visit.models import INSTALL_FAILED, INSTALLED
from slipway_operator.activities.rollout.visit.plan import has_part
from slipway_operator.core.model import Json
from slipway_operator.core.plan import CANARY, Plan, Stage
from slipway_operator.core.progress import NodeProgress, State
from slipway_operator.core.steps import Disturbing, Drain, KeepPods, OnNode, RunJob

_LONGEST_CAUSE = 900


@dataclass(frozen=True)
class Setback:
    """A failure that has left its node as it was, so that the policy may answer it."""

    cause: str
    blocks_all: bool = False
    """It was in a stage that only reads, such as the preflight."""
    in_drain: bool = False
    began: bool = False
    """The node was locked, so hooks may have run and pods may have moved."""
    skippable: bool = False
    """The rollout can safely go on without the node. After a failed download, the node loses only its packages."""
    in_download: bool = False
    in_visit: bool = False
    """It was on the way to the node's packages or reboot, so it holds those back too."""


@dataclass
class Standing:
    pending: set[str] = field(default_factory=set)
    """The nodes that have work still to come, or in hand."""
    opening_stages: int = 0
    """How many stages only read or download, before the first that changes a node."""
    finished: set[str] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)
    disturbed: bool = False
    """A node has been cordoned, or has had a command that does more than read."""
    changed: set[str] = field(default_factory=set)
    """The nodes that have been rebooted, or have had packages, a component or a certificate replaced."""
    midway: set[str] = field(default_factory=set)
    """The nodes that have been changed, or are being changed, and are not back in service yet."""
    setbacks: dict[str, Setback] = field(default_factory=dict)
    failed_installs: dict[str, str] = field(default_factory=dict)
    """The nodes whose packages could not be installed, each with the cause."""
    reports: dict[str, Json] = field(default_factory=dict)
    """What each node told the rollout."""

    @classmethod
    def of(cls, plan: Plan | None, records: Iterable[tuple[int, NodeProgress]] = ()) -> Self:
        """Each record comes with the number of its stage."""
        stages = plan.stages if plan else []
        standing = cls(opening_stages=len([*takewhile(lambda stage: stage.non_disruptive, stages)]))
        over = set()
        for index, progress in sorted(records, key=lambda each: each[0]):
            node = progress.node
            standing.reports[node] = standing.reports.get(node, {}) | progress.data
            over |= {(index, node)} if progress.over else set()
            if plan:
                standing._add(plan, index, progress)
            elif progress.holding:  # With the plan lost, nobody can tell what the node's steps did.
                standing.disturbed = True
                standing.midway.add(node)
        for index, stage in enumerate(stages):
            standing.pending |= {node for node in stage.nodes if (index, node) not in over}
        standing.finished = {node for _, node in over} - standing.pending - standing.left_out if plan else set()
        return standing

    def _add(self, plan: Plan, index: int, progress: NodeProgress) -> None:
        stage = plan.stage(index)
        node = progress.node
        decisive = stage.decisive_step(progress.skipped)
        if progress.state == State.FAILED and (setback := _setback(stage, plan.stages[index + 1 :], progress)):
            self.setbacks[node] = setback
        if progress.state == State.SKIPPED and not has_part(stage, "download"):
            self.left_out.add(node)
        if stage.non_disruptive or not progress.started_at:
            return
        rests = progress.state in (State.PAUSED, State.PREPARED) and not progress.busy
        is_held = progress.held_by_parent or rests
        if progress.data.get(INSTALL_FAILED) and INSTALLED not in progress.data:
            cause = next((each.message for each in reversed(progress.log) if each.message), "")
            self.failed_installs[node] = cause[:_LONGEST_CAUSE]
        reached = {*range(progress.step + (not is_held))} - {*progress.skipped}
        self.disturbed |= any(
            isinstance(step, Disturbing | RunJob) for at, step in enumerate(stage.steps) if at in reached
        )
        if decisive in reached or node in self.failed_installs:
            self.changed.add(node)
        # A node whose trial has failed is in service, so the policy may end the rollout and take the trial back.
        is_back = bool(stage.trial and progress.finished_at)
        has_failed = progress.state == State.FAILED and node not in self.setbacks and not is_back
        if has_failed or (progress.holding and decisive in reached):
            self.midway.add(node)


def _setback(stage: Stage, later: list[Stage], progress: NodeProgress) -> Setback | None:
    """None for a failure that only a person may answer: of a hook, of kubeadm, or after the node was changed.

    A worker whose drain fails has had `kubeadm upgrade node`, and keeps its old kubelet. That is a state in which an
    upgrade with `drain-once` leaves workers too. A control plane is drained only once all its pods are new and healthy.
    """
    node = progress.node
    # The message ends with the node's state, which the policy is about to change.
    lines = [line.strip() for line in progress.message.splitlines() if not line.startswith(f"{node} is ")]
    cause = " ".join(lines)[:_LONGEST_CAUSE]
    is_canary = any(wave.name == CANARY and node in wave.nodes for each in (stage, *later) for wave in each.waves)
    if has_part(stage, "download"):
        return Setback(cause, in_download=True, skippable=progress.attempt == 1 and not (progress.busy or is_canary))
    if stage.non_disruptive:
        return Setback(cause, blocks_all=True, skippable=progress.attempt == 1 and not progress.busy)
    if progress.step >= stage.decisive_step(progress.skipped) and progress.started_at:
        return None
    step = stage.steps[progress.step]
    is_hook = isinstance(step, OnNode | RunJob) and step.hook
    if progress.holding and (is_hook or (isinstance(step, OnNode) and step.action == KubeadmUpgrade.name)):
        return None
    # Without its canary the others would go untried, and a later stage relies on what this one does to the node.
    is_needed = is_canary or not stage.drains or any(node in each.nodes for each in later)
    in_drain = progress.holding and isinstance(step, Drain | KeepPods)
    in_visit = has_part(stage, "install", "reboot")
    return Setback(cause, in_drain=in_drain, began=progress.holding, skippable=not is_needed, in_visit=in_visit)
