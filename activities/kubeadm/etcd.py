"""The worker's part in bringing etcd to the patch from which it may go on to its next minor."""

from itertools import takewhile

from activities.kubeadm import restores
from activities.kubeadm.reading import read_control_plane
from activities.rollout.node_run import NodeRun, WaitReason
from activities.rollout.records import Record
from kube.waits import Subject
from resources.kinds import POD
from resources.kubeadm.cluster import ControlPlane
from resources.kubeadm.commands import CHECK_ETCD, etcd_name
from resources.kubeadm.etcd import finding_for
from resources.kubeadm.findings import is_ignored
from resources.rollout.progress import Outcome
from resources.rollout.steps import ApiStep
from resources.text import some
from resources.versions import Version


async def why_needless(run: NodeRun, patch: Version, ignored: list[str]) -> str:
    if is_ignored(finding_for(patch), ignored):
        return f"{finding_for(patch)} is accepted"
    running, _ = (await read_control_plane(run.cluster.kube)).etcd.get(run.node, (None, False))
    return f"etcd is at {running} already" if running and running >= patch else ""


def passed_over(run: NodeRun, plane: ControlPlane, release: Version, ignored: list[str]) -> str:
    """Skipping a member does not let kubeadm move etcd without its patch. Only the finding's name does."""
    steps = (step for stage in run.plan.stages if stage.name == etcd_name(release) for step in stage.steps)
    check = next((step for step in steps if isinstance(step, ApiStep) and step.name == CHECK_ETCD), None)
    if check is None:
        return ""
    patch = Version.parse(check.arguments["patch"])
    behind = [node for node, (running, _) in plane.etcd.items() if running < patch]
    if not behind or is_ignored(finding_for(patch), ignored):
        return ""
    return (
        f"etcd on {some(behind)} is still older than {patch}, which it needs before {release}. Cancel this upgrade "
        f"and start it again, or accept the risk by adding {finding_for(patch)} to slipway.dev/ignore-findings"
    )


async def snapshot(run: NodeRun, step: ApiStep, ignored: list[str]) -> Outcome:
    """The first member to be changed takes it, which is not the stage's first if that one was passed over."""
    for node in takewhile(lambda node: node != run.node, run.stage.nodes):
        progress = await Record(run.engine.driver(run.plan.owner), run.plan, run.stage, node).progress()
        if progress and (folder := progress.data.get("backup")):
            return Outcome(output=f"The snapshot is on {node}, in {folder}.")
    return await restores.back_up(run, step, ignored)


async def await_pod(run: NodeRun, patch: Version) -> Outcome:
    """kubeadm tells a restart by the mirror pod, so that must not be the old one when it begins."""

    async def look() -> WaitReason | Outcome:
        running, ready = (await read_control_plane(run.cluster.kube)).etcd.get(run.node, (None, False))
        is_back = running and running >= patch and ready
        return Outcome() if is_back else WaitReason(f"the pod of etcd to be ready at {patch} or later")

    return await run.wait(look, Subject(POD, "kube-system", labels="component=etcd"), limit=lambda p: p.ready_timeout)
