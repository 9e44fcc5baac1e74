"""Taking the etcd snapshot so that a restore from it can be told.

The Operation carries a mark for just as long as the snapshot takes. The snapshot therefore holds the mark, and an
Operation that shows it at any other time has come back from that snapshot.
"""

from activities.rollout.node_run import NodeRun
from activities.rollout.tasks import run_on_node
from kube.client import Kube
from kube.errors import KubeError
from resources.kinds import Ref
from resources.kubeadm.actions import BackUp
from resources.kubeadm.findings import is_ignored
from resources.model import Json
from resources.objects import annotate, annotations_of
from resources.rollout.overview import Overview
from resources.rollout.plan import Plan
from resources.rollout.progress import Outcome
from resources.rollout.steps import ApiStep, OnNode

_TAKING, _RESTORED = "slipway.dev/taking-snapshot", "slipway.dev/restored"
STOPPED = (
    "etcd was restored from this operation's snapshot, so Slipway's records are ahead of the cluster. "
    "It will not go on. Cancel it, and start a new operation"
)


async def back_up(run: NodeRun, step: ApiStep, ignored: list[str]) -> Outcome:
    kube, owner, action = run.engine.kube, run.plan.owner, BackUp.model_validate(step.arguments)
    if is_ignored("backup/etcd", ignored):
        action = action.but(etcd=False)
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


def is_marked(owner: Json | None) -> bool:
    return bool(owner and annotations_of(owner).keys() & {_TAKING, _RESTORED})


async def stop(run: NodeRun) -> Outcome:
    await _mark(run.engine.kube, run.plan.owner, _RESTORED, "true")
    return Outcome.failure(STOPPED)


async def notice(kube: Kube, owner: Json, plan: Plan, overview: Overview) -> None:
    """For a workflow that has no step under way: it remembers more than can have happened during the snapshot."""
    stage = annotations_of(owner).get(_TAKING)
    if stage and overview.stage is not None and (overview.failed or plan.stages[overview.stage].name != stage):
        await _mark(kube, plan.owner, _RESTORED, "true")


async def _mark(kube: Kube, owner: Ref, key: str, value: str | None) -> None:
    await kube.edit(owner, lambda _: annotate({key: value}))
