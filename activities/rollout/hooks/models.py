"""NodeHook: commands that every rollout runs on a node before it disturbs it, and after it has returned it."""

from collections.abc import Mapping, Sequence

from pydantic import Field

from slipway_operator.core.commands import HookCommand, OnceHook, hook_steps
from slipway_operator.core.crd import Column, definition
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import Stage
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.steps import Disturbing, KeepPods, Step

NODE_HOOK = Kind(api_version="slipway.dev/v1alpha1", name="NodeHook", plural="nodehooks", namespaced=False)
_STAND_INS = 20


class NodeHookSpec(Model):
    """Commands that every rollout runs on the selected nodes."""

    node_selector: LabelSelector = LabelSelector()
    before: list[HookCommand] = Field(
        default=[], description="Once the node is locked, before it is drained or changed."
    )
    after: list[HookCommand] = Field(default=[], description="Once the node is healthy and uncordoned.")
    undo: list[HookCommand] = Field(
        default=[], description="In place of after, on a cancellation, a skip or a deletion."
    )
    once: bool = Field(default=False, description="Run before the rollout's first such node, and after its last node.")
    only_when_draining: bool = Field(default=False, description="Leave out the stages that do not drain the node.")

    def nodes_in(self, stage: Stage, labels: Mapping[str, dict[str, str]]) -> list[str]:
        # Pods that are kept on the only node may still be interrupted, which is what such a hook prepares for.
        touches_pods = stage.drains or any(isinstance(step, KeepPods) for step in stage.steps)
        if stage.non_disruptive or (self.only_when_draining and not touches_pods):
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
    after: list[Step] = []
    for name, hook in hooks.items():
        if not hook.once and (nodes := hook.nodes_in(stage, labels)):
            only_on = None if len(nodes) == len(stage.nodes) else nodes
            before += hook_steps(name, hook.before, only_on, undo=hook.undo)
            after[:0] = hook_steps(name, hook.after, only_on)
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
        Column("After", ".spec.after[*].name"),
        Column("Undo", ".spec.undo[*].name"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    return definition(NODE_HOOK, NodeHookSpec, None, columns=columns)
