"""What must hold at the moment before a step disturbs a node."""

from slipway_operator.activities.rollout.node.drain import keep_drained, pods_on, was_drained
from slipway_operator.activities.rollout.node.guards import await_idle, await_quorum
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.activities.rollout.plan.endless_drains import volumes_of
from slipway_operator.core.drain import attached_volumes
from slipway_operator.core.kinds import POD
from slipway_operator.core.progress import Outcome
from slipway_operator.core.text import some
from slipway_operator.kube.waits import changes_to


async def before_disruption(run: NodeRun, *, reboot: bool = False) -> Outcome:
    """Call it just before starting something on the node, and never while that runs. Go on only if it is done.

    Whatever was found before a wait is stale after it, so the checks are repeated until all pass at once.
    """
    checks = [await_idle, await_quorum, keep_drained, *([_await_detach] if reboot else [])]
    while not run.stage.non_disruptive:
        waits = run.waits
        for check in checks:
            if (outcome := await check(run)).result != "done":
                return outcome
        if run.waits == waits:
            break
        if problem := await run.lost_node():
            return problem
    return Outcome()


async def _await_detach(run: NodeRun) -> Outcome:
    """An evicted pod's volume is unmounted and detached only after the pod has gone."""
    kube = run.cluster.kube

    async def observe() -> WaitReason | Outcome:
        if (node := await run.read_node()) is None:
            return run.gone()
        if not attached_volumes(node, []):
            return Outcome()
        staying = await kube.list(POD, fields=pods_on(run.node).fields)
        left = attached_volumes(node, [volume for pod in staying for volume in await volumes_of(kube, pod)])
        if not left or await run.overridden("volumes", run.node, "volumes are still attached"):
            return Outcome()
        advice = f"Check their CSI driver. Or, to reboot regardless, run: {run.how_to_override('volumes', run.node)}"
        return WaitReason(f"its volumes to be detached: {some(left, 3)}", advice=advice)

    if not attached_volumes(run.node_object or {}, []) or not await was_drained(run):
        return Outcome()
    return await run.wait(observe, changes_to(run.node_ref), limit=lambda policy: policy.detach_timeout)
