"""A rollout that another resource made, such as a policy, changes a node only while that resource still wants it."""

from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import controller_of
from slipway_operator.core.progress import Outcome

_POLL = 1.0


async def await_parent(run: NodeRun) -> Outcome:
    """A node that has been changed is never held, since it must come back into service."""
    controller = controller_of(run.owner_object or {}) or {}
    kind = next((each for each in run.engine.parents if each.name == controller.get("kind")), None)
    is_past = run.node_state.step > run.stage.decisive_step or (run.stage.hook and run.stage.hook.side == "after")
    if kind is None or is_past:
        return Outcome()
    parent = Ref(kind=kind, name=controller["name"], uid=controller["uid"])
    lets_go_on = run.engine.parents[kind]
    waits = run.waits

    async def observe() -> WaitReason | Outcome:
        node = run.node_object if run.waits == waits else await run.read_node()
        # The step itself says what becomes of a node that is gone.
        if node is None or await lets_go_on(run.engine.context, parent, run.owner_object or {}, node):
            return Outcome()
        if run.controls.paused:
            return Outcome(result="held")
        # The parent knows the nodes that it holds by its own name, which therefore comes first.
        return WaitReason(f"{parent} to let it go on", advice=f"See: slipway status {parent}")

    outcome = await run.wait(observe, limit=lambda policy: policy.lock_timeout, poll=_POLL, tell_after=_POLL)
    if run.waits > waits:
        await run.record.update(lambda progress: progress.waiting(""))
    return outcome
