"""The steps that the worker performs around kubeadm's own: etcd's snapshot and patch, and proofs that a step worked.

An Operation carries a mark for just as long as its snapshot takes. The snapshot therefore holds the mark, and an
Operation that shows it at any other time has come back from that snapshot.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from slipway_operator.activities.context import Context
from slipway_operator.activities.kubeadm.actions import BackUp
from slipway_operator.activities.kubeadm.addons import COREDNS, Addon
from slipway_operator.activities.kubeadm.certificates import container_ids, restart_obstacle
from slipway_operator.activities.kubeadm.cluster import STATIC_PODS, ControlPlane
from slipway_operator.activities.kubeadm.commands import CHECK_ETCD, etcd_name
from slipway_operator.activities.kubeadm.discovery import (
    correctable_options,
    read_addons,
    read_cluster_configuration,
    read_control_plane,
    read_kubeadm_files,
)
from slipway_operator.activities.kubeadm.etcd import finding_for
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.rollout.node.records import Record
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.activities.rollout.node.tasks import run_on_node
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import POD, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of
from slipway_operator.core.overview import Overview
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import ApiStep, OnNode
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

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
    return await back_up(run, step, ignored)


async def await_pod(run: NodeRun, patch: Version) -> Outcome:
    """kubeadm tells a restart by the mirror pod, so that must not be the old one when it begins."""

    async def look() -> WaitReason | Outcome:
        running, ready = (await read_control_plane(run.cluster.kube)).etcd.get(run.node, (None, False))
        is_back = running and running >= patch and ready
        return Outcome() if is_back else WaitReason(f"the pod of etcd to be ready at {patch} or later")

    return await run.wait(look, Subject(POD, "kube-system", labels="component=etcd"), limit=lambda p: p.ready_timeout)


async def note_containers(run: NodeRun) -> Outcome:
    return Outcome(data={"containers": container_ids(await _static_pods(run))})


async def wait_for_new_containers(run: NodeRun) -> Outcome:
    progress = await run.record.progress()
    data = progress.data if progress else {}

    async def look() -> WaitReason | Outcome:
        marks = data.get("restarted", {})
        if marks and (obstacle := restart_obstacle(await _static_pods(run), marks, data.get("containers", []))):
            return WaitReason(obstacle)
        renewed = data.get("certificates", [])
        lines = [f"{each['name']} is valid until {each['expires']}" for each in renewed]
        lines += [f"{name} was not renewed: have the external etcd's CA sign it" for name in data.get("leftOut", [])]
        lines += [
            f"{each['name']} was left alone: it is valid until {each['expires']}, and a renewal would shorten it"
            for each in data.get("longLived", [])
        ]
        return Outcome(output="\n".join(lines))

    # The watch wakes it for kubeadm's pods. Others, such as kube-vip, have no label to watch by.
    pods = Subject(POD, "kube-system", labels=STATIC_PODS)
    return await run.wait(look, pods, limit=lambda policy: policy.ready_timeout, poll=2)


async def _static_pods(run: NodeRun) -> list[Json]:
    pods = await run.cluster.kube.list(POD, fields=f"spec.nodeName={run.node}")
    return [pod for pod in pods if "kubernetes.io/config.mirror" in annotations_of(pod)]


async def addons_of(context: Context, operation: Json) -> list[Addon]:
    config = ""
    with suppress(BadInput):  # kubeadm has run, so its files may have been tidied away.
        config, _ = await read_kubeadm_files(context, correctable_options(operation))
    return await read_addons(context.kube, await read_cluster_configuration(context.kube), config)


def left_behind(plane: ControlPlane, addons: Sequence[Addon], version: Version) -> list[str]:
    return plane.behind(version) + [f"{addon.name} is {addon.version}" for addon in addons if addon.is_behind(version)]


async def verify(run: NodeRun, version: Version, ignored: list[str], *, dns_was_up: bool) -> Outcome:
    """The stage's last node answers for the cluster."""
    if run.node != run.stage.nodes[-1]:
        return Outcome()

    async def look() -> WaitReason | Outcome:
        addons = await addons_of(run.engine.context, run.owner_object or {})
        addons = [addon for addon in addons if not is_ignored(f"addons/{addon.name}", ignored)]
        if left := left_behind(await read_control_plane(run.cluster.kube), addons, version):
            return Outcome.failure(
                f"kubeadm has run for {version}, but {some(left)}. Cancel this operation; a new one finishes what it "
                "left. To keep an addon as it is, add addons/NAME to slipway.dev/ignore-findings"
            )
        if dns_was_up and any(each.name == COREDNS and each.is_managed and not each.is_rolled_out for each in addons):
            return WaitReason("the Deployment kube-system/coredns to roll out")
        return Outcome()

    return await run.wait(look, limit=lambda policy: policy.ready_timeout, poll=2)
