"""How far a policy's rollout has come with each node, by its plan and its records."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from slipway_operator.activities.kubeadm.actions import KubeadmUpgrade
from slipway_operator.core.kinds import Ref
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
    """The rollout can safely go on without the node."""


@dataclass
class Standing:
    pending: set[str] = field(default_factory=set)
    """The nodes that have work still to come, or in hand."""
    has_records: bool = False
    disturbed: bool = False
    """A node has been cordoned, or has had a command that does more than read."""
    changed: set[str] = field(default_factory=set)
    """The nodes that have been rebooted, or have had a component or a certificate replaced."""
    midway: set[str] = field(default_factory=set)
    """The nodes that have been changed, or are being changed, and are not back in service yet."""
    setbacks: dict[str, Setback] = field(default_factory=dict)
    reports: dict[str, Json] = field(default_factory=dict)
    """What each node told the rollout."""

    @classmethod
    def of(cls, policy: Ref, plan: Plan | None, records: Iterable[tuple[int, NodeProgress]] = ()) -> Self:
        """Each record comes with the number of its stage."""
        standing = cls()
        over = set()
        for index, progress in records:
            standing.has_records = True
            standing.reports[progress.node] = progress.data
            over |= {(index, progress.node)} if progress.over else set()
            if plan:
                standing._add(policy, plan, index, progress)
            elif progress.holding:  # With the plan lost, nobody can tell what the node's steps did.
                standing.disturbed = True
                standing.midway.add(progress.node)
        for index, stage in enumerate(plan.stages if plan else ()):
            standing.pending |= {node for node in stage.nodes if (index, node) not in over}
        return standing

    def _add(self, policy: Ref, plan: Plan, index: int, progress: NodeProgress) -> None:
        stage = plan.stages[index]
        node = progress.node
        decisive = stage.decisive_step
        if progress.state == State.FAILED and (setback := _setback(stage, plan.stages[index + 1 :], progress)):
            self.setbacks[node] = setback
        if stage.non_disruptive or not progress.started_at:
            return
        is_held = progress.waiting_for.startswith(str(policy)) or (progress.state == State.PAUSED and not progress.busy)
        reached = {*range(progress.step + (not is_held))} - {*progress.skipped}
        self.disturbed |= any(
            isinstance(step, Disturbing | RunJob) for at, step in enumerate(stage.steps) if at in reached
        )
        if decisive in reached:
            self.changed.add(node)
        has_failed = progress.state == State.FAILED and node not in self.setbacks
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
    if stage.non_disruptive:
        return Setback(cause, blocks_all=True, skippable=progress.attempt == 1 and not progress.busy)
    if progress.step >= stage.decisive_step and progress.started_at:
        return None
    step = stage.steps[progress.step]
    is_hook = isinstance(step, OnNode | RunJob) and step.hook
    if progress.holding and (is_hook or (isinstance(step, OnNode) and step.action == KubeadmUpgrade.name)):
        return None
    # Without its canary the others would go untried, and a later stage relies on what this one does to the node.
    is_canary = any(wave.name == CANARY and node in wave.nodes for wave in stage.waves)
    is_needed = is_canary or not stage.drains or any(node in each.nodes for each in later)
    in_drain = progress.holding and isinstance(step, Drain | KeepPods)
    return Setback(cause, in_drain=in_drain, began=progress.holding, skippable=not is_needed)
