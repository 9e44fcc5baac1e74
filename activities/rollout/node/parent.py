"""A rollout that another resource made, such as a policy, changes a node only while that resource still wants it."""

from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.core.kinds import Ref
from slipway_operator.core.node_task import REBOOT
from slipway_operator.core.objects import controller_of
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import OnNode

_POLL = 1.0


async def await_parent(run: NodeRun) -> Outcome:
    """A node that has been changed is never held, since it must come back into service. It can do without a reboot."""
    controller = controller_of(run.owner_object or {}) or {}
    kind = next((each for each in run.engine.parents if each.name == controller.get("kind")), None)
    if kind is None or (run.stage.hook and run.stage.hook.side == "after"):
        return Outcome()
    parent = Ref(kind=kind, name=controller["name"], uid=controller["uid"])
    lets_go_on, wants_reboots = run.engine.parents[kind]
    if run.node_state.step > run.stage.decisive_step(run.node_state.skipped):
        step = run.stage.steps[run.node_state.step]
        if isinstance(step, OnNode) and step.action == REBOOT and not await wants_reboots(run.engine.context, parent):
            return Outcome(result="skipped", output=f"{parent} no longer asks for reboots.")
        return Outcome()
    waits = run.waits

    async def observe() -> WaitReason | Outcome:
        node = run.node_object if run.waits == waits else await run.read_node()
        # The step itself says what becomes of a node that is gone.
        if node is None or await lets_go_on(run.engine.context, parent, run.owner_object or {}, node):
            return Outcome()
        if run.controls.paused:
            return Outcome(result="held")
        return WaitReason(f"{parent} to let it go on", advice=f"See: slipway status {parent}", is_for_parent=True)

    outcome = await run.wait(observe, limit=lambda policy: policy.lock_timeout, poll=_POLL, tell_after=_POLL)
    if run.waits > waits:
        await run.record.update(lambda progress: progress.waiting(""))
    return outcome
