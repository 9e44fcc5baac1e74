"""Backing up the control planes, and noticing that the cluster has been restored from such a backup.

An Operation carries a mark for just as long as its snapshot takes. The snapshot therefore holds the mark, and an
Operation that shows it at any other time has come back from that snapshot.
"""

from itertools import takewhile

from slipway_operator.activities.kubeadm.actions import BackUp
from slipway_operator.activities.kubeadm.discovery import ignored_findings
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.rollout.node.agents import Task
from slipway_operator.activities.rollout.node.records import Record
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason, now
from slipway_operator.activities.rollout.node.tasks import run_on_node
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NodeTaskSpec
from slipway_operator.core.objects import annotate, annotations_of, digest
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import OnNode
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

_TAKING = "slipway.dev/taking-snapshot"
_RESTORED = "slipway.dev/restored"
STOPPED = (
    "etcd was restored from this operation's snapshot, so Slipway's records are ahead of the cluster. "
    "It will not go on. Cancel it, and start a new operation"
)


def is_marked(operation: Json) -> bool:
    return bool(annotations_of(operation).keys() & {_TAKING, _RESTORED})


async def back_up(run: NodeRun, action: BackUp) -> Outcome:
    kube = run.engine.kube
    owner = run.plan.owner
    if is_ignored("backup/etcd", ignored_findings(run.owner_object)):
        action = action.but(etcd=False)
    if action.keep:
        progress = await run.record.progress()
        began = progress.started_at if progress and progress.started_at else now()
        action = action.but(folder=f"{began:%Y%m%dT%H%M%SZ}-before-{action.version}", snapshot_on=run.node)
        if (others := await _back_up_the_others(run, action.but(etcd=False))).result != "done":
            return others
    await _mark(kube, owner, _TAKING, run.stage.name)
    try:
        outcome = await run_on_node(run, OnNode.doing(action))
    except KubeError as error:
        if error.is_final:
            await _mark(kube, owner, _TAKING, None)
        raise
    if outcome.data.get("restored"):
        return await stop(run)
    await _mark(kube, owner, _TAKING, None)
    return outcome


async def _back_up_the_others(run: NodeRun, action: BackUp) -> Outcome:
    """A restore takes every control plane, also one that the upgrade never reaches. A backup needs no lock."""
    tasks = [
        Task(
            run.agents,
            NodeTaskSpec(
                node_name=node,
                action=action.name,
                arguments=action.wire(),
                step=f"{run.plan.owner.uid}-{digest([action.folder, node], 12)}",
                attempt=run.node_state.attempt,
                concurrent=True,
            ),
        )
        for node, planned in run.plan.nodes.items()
        if planned.control_plane and node != run.node
    ]

    async def observe() -> WaitReason | Outcome:
        wanted = [task for task in tasks if not run.policy.gives_up_on(task.spec.node_name)]
        ends = {task.spec.node_name: await task.advance() for task in wanted}
        for node, end in ends.items():
            if end and end.result == "failed":
                return end.but(message=f"on {node}: {end.message}")
        if not (late := [node for node, end in ends.items() if end is None]):
            return Outcome()
        advice = f"If one is dead, run: {run.how_to_override('control-plane', *late)}"
        return WaitReason(f"the backup on {some(late)}", advice=advice)

    subjects = [subject for task in tasks for subject in task.subjects]
    return await run.wait(observe, *subjects, limit=lambda policy: policy.agent_timeout, poll=10)


async def snapshot_once(run: NodeRun, action: BackUp) -> Outcome:
    """The first member to be changed takes the snapshot. Earlier nodes of the stage may have been passed over."""
    for node in takewhile(lambda node: node != run.node, run.stage.nodes):
        progress = await Record(run.engine.driver(run.plan.owner), run.plan, run.stage, node).progress()
        if progress and (folder := progress.data.get("backup")):
            return Outcome(output=f"The snapshot is on {node}, in {folder}.")
    return await back_up(run, action)


async def stop(run: NodeRun) -> Outcome:
    await _mark(run.engine.kube, run.plan.owner, _RESTORED, "true")
    return Outcome.failure(STOPPED)


async def notice_a_restore(kube: Kube, owner: Json, plan: Plan, overview: Overview) -> None:
    """Between steps, a mark that names a stage which the workflow has left or failed can only come from a restore."""
    stage = annotations_of(owner).get(_TAKING)
    if stage and overview.stage is not None and (overview.failed or plan.stages[overview.stage].name != stage):
        await _mark(kube, plan.owner, _RESTORED, "true")


async def _mark(kube: Kube, owner: Ref, key: str, value: str | None) -> None:
    await kube.edit(owner, lambda _: annotate({key: value}))
