"""Whether an external etcd can spare a control plane. It has no pods to show that, so the node's agent asks it."""

from secrets import randbelow

from activities.rollout.node_run import NodeRun, WaitReason
from activities.rollout.tasks import UNCLAIMED, TaskRun
from resources.node_task import UNKNOWN_ACTION, NodeTaskSpec, new_task
from resources.objects import digest
from resources.rollout.etcd import CheckEtcd, Member, ailing
from resources.rollout.progress import Outcome
from resources.rollout.quorum import ControlPlanes

_POLL = 5.0


async def await_members(run: NodeRun, planes: ControlPlanes, *, returning: bool = False) -> Outcome:
    """Before a control plane is disturbed, all members but its own must be healthy. Afterwards, its own must be.

    A member that is not known to be on a control plane may be this one's or another's, so it counts both times.
    """
    excused = planes.nodes.keys() - {run.node} if returning else {run.node}

    async def observe() -> WaitReason | Outcome:
        members = await _ask(run)
        if isinstance(members, Outcome):
            return members
        unwell = {
            name: why
            for name, why in ailing(members, planes.nodes).items()
            if name not in excused and not await run.overridden("control-plane", name, f"its etcd is unwell ({why})")
        }
        if not unwell:
            return Outcome()
        return WaitReason(
            f"the external etcd to be healthy: {'; '.join(f'{name}: {why}' for name, why in unwell.items())}",
            blocking=not returning,
            advice=f"Repair that. Or, to risk etcd's quorum, run: {run.how_to_override('control-plane', *unwell)}",
        )

    return await run.wait(observe, limit=lambda policy: policy.ready_timeout, poll=_POLL)


async def _ask(run: NodeRun) -> list[Member] | Outcome:
    uid, waits, outcome = run.plan.owner.uid, run.waits, UNCLAIMED
    run.unanswered = "the agent to check the external etcd"
    while outcome is UNCLAIMED:
        # Each question is a new task of one step, so that the node's log has one entry for all of them.
        step, attempt = f"{uid}-{CheckEtcd.name}-{digest(run.node, 10)}", 1 + randbelow(10**9)
        spec = NodeTaskSpec(node_name=run.node, action=CheckEtcd.name, step=step, attempt=attempt, concurrent=True)
        task = new_task(spec, uid, run.engine.context.namespace)
        asking = TaskRun(run, task, CheckEtcd().describe(), starts_nothing=True)
        outcome = await asking.perform()
    run.unanswered = ""
    run.waits = waits  # An answer is not something in the way, which would have every check made again.
    if not asking.status.ended:
        return outcome
    await run.cluster.kube.delete(asking.ref)
    if outcome.result == "done":
        return [Member.model_validate(each) for each in outcome.data.get("members", [])]
    # A rollout keeps the agents that it began with, and those of an earlier release cannot ask.
    return [] if outcome.message.startswith(UNKNOWN_ACTION) else [Member(ailment=outcome.message)]
