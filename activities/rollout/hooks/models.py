"""NodeHook: commands that every rollout runs on a node before it disturbs it, while it is drained, and afterwards."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import ConfigDict, Field, model_validator

from slipway_operator.activities.rollout.visit.plan import end_of_work
from slipway_operator.core.commands import HookCommand, OnceHook, hook_steps
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import Stage
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.steps import Disturbing, Drain, KeepPods, Step

NODE_HOOK = Kind(api_version="slipway.dev/v1alpha1", name="NodeHook", plural="nodehooks", namespaced=False)
_STAND_INS = 20
_NOT_ONCE = "whileDrained runs on each node, so it cannot go with once. Give it a hook of its own"
_RULE = "!has(self.once) || !self.once || !has(self.whileDrained) || size(self.whileDrained) == 0"


class NodeHookSpec(Model):
    """Commands that every rollout runs on the selected nodes."""

    model_config = ConfigDict(json_schema_extra={"x-kubernetes-validations": [{"rule": _RULE, "message": _NOT_ONCE}]})

    node_selector: LabelSelector = LabelSelector()
    before: list[HookCommand] = Field(
        default=[], description="Once the node is locked, before it is drained or changed."
    )
    while_drained: list[HookCommand] = Field(
        default=[], description="In each drain of the node, after the rollout's own work and before any reboot."
    )
    after: list[HookCommand] = Field(default=[], description="Once the node is healthy and uncordoned.")
    undo: list[HookCommand] = Field(
        default=[], description="In place of after, on a cancellation, a skip or a deletion."
    )
    once: bool = Field(default=False, description="Run before the rollout's first such node, and after its last node.")
    only_when_draining: bool = Field(default=False, description="Leave out the stages that do not drain the node.")

    @model_validator(mode="after")
    def _has_a_drain_to_run_in(self) -> Self:
        if self.once and self.while_drained:
            raise ValueError(_NOT_ONCE)
        return self

    def nodes_in(self, stage: Stage, labels: Mapping[str, dict[str, str]]) -> list[str]:
        # Pods that are kept on the only node may still be interrupted, which is what such a hook prepares for.
        touches_pods = stage.drains or any(isinstance(step, KeepPods) for step in stage.steps)
        if stage.non_disruptive or stage.cluster_wide or (self.only_when_draining and not touches_pods):
            return []
        return [node for node in stage.nodes if self.node_selector.matches(labels.get(node, {}))]


def hooks_of(objects: Sequence[Json]) -> dict[str, NodeHookSpec]:
    """By name, in order. A hook that cannot be understood may guard any node, so it stops the planning."""
    hooks = {}
    for obj in sorted(objects, key=name_of):
        try:
            hooks[name_of(obj)] = parse(NodeHookSpec, obj.get("spec", {}), at="spec")
        except BadInput as error:
            raise BadInput(f"nodehook/{name_of(obj)}: {error}") from None
    return hooks


def with_hooks(stage: Stage, hooks: Mapping[str, NodeHookSpec], labels: Mapping[str, dict[str, str]]) -> Stage:
    """Hooks nest: the first to take a node out is the last to put it back. `labels` are by node."""
    before: list[Step] = []
    during: list[Step] = []
    after: list[Step] = []
    for name, hook in hooks.items():
        if not hook.once and (nodes := hook.nodes_in(stage, labels)):
            only_on = None if len(nodes) == len(stage.nodes) else nodes
            before += hook_steps(name, hook.before, only_on, undo=hook.undo)
            during += hook_steps(name, hook.while_drained, only_on, undo=hook.undo, drained=True)
            after[:0] = hook_steps(name, hook.after, only_on)
    for drain in reversed([index for index, step in enumerate(stage.steps) if isinstance(step, Drain)]):
        stage = stage.inserting(end_of_work(stage.steps, drain), during)
    # The checks that open a stage may find it needless, and then no hook would put the node back.
    start = next((index for index, step in enumerate(stage.steps) if isinstance(step, Disturbing)), 0)
    return stage.inserting(len(stage.steps), [] if stage.leaves_drained else after).inserting(start, before)


def once_hooks(
    stages: Sequence[Stage], hooks: Mapping[str, NodeHookSpec], labels: Mapping[str, dict[str, str]]
) -> list[OnceHook]:
    found = []
    for name, hook in hooks.items():
        places = [(index, node) for index, stage in enumerate(stages) for node in hook.nodes_in(stage, labels)]
        if hook.once and places:
            first, *others = dict.fromkeys(node for _, node in places)
            commands = {"before": hook.before, "after": hook.after, "undo": hook.undo}
            found.append(
                OnceHook(name=name, stage=places[0][0], node=first, stand_ins=others[-_STAND_INS:], **commands)
            )
    return found


def crd() -> Json:
    columns = [
        Column("Before", ".spec.before[*].name"),
        Column("While drained", ".spec.whileDrained[*].name"),
        Column("After", ".spec.after[*].name"),
        Column("Undo", ".spec.undo[*].name"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    return definition(NODE_HOOK, NodeHookSpec, None, columns=columns)
