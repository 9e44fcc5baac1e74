"""Performs the steps of a plan that run in the worker: checks, and proofs that an earlier step worked."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from slipway_operator.activities.context import Context
from slipway_operator.activities.kubeadm import backups, preflight, steps, trial_steps
from slipway_operator.activities.kubeadm.actions import BackUp
from slipway_operator.activities.kubeadm.addons import COREDNS, Addon
from slipway_operator.activities.kubeadm.certificates import container_ids, restart_obstacle
from slipway_operator.activities.kubeadm.cluster import STATIC_PODS, ControlPlane
from slipway_operator.activities.kubeadm.discovery import (
    correctable_options,
    ignored_findings,
    read_addons,
    read_cluster_configuration,
    read_control_plane,
    read_kubeadm_files,
)
from slipway_operator.activities.kubeadm.etcd import finding_for
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.kubeadm.upgrade import ETCD_STAGE, stage_named
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import POD
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import annotations_of
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import ApiStep
from slipway_operator.core.text import some
from slipway_operator.core.trial import CONTROL_PLANE_PODS
from slipway_operator.core.versions import Version
from slipway_operator.kube.waits import Subject


async def perform(run: NodeRun, step: ApiStep) -> Outcome:
    arguments, performer = PERFORMERS[step.name]
    if backups.is_marked(run.owner_object or {}) and arguments is not BackUp:
        return await backups.stop(run)
    return await performer(run, arguments.model_validate(step.arguments))


async def _check_versions(run: NodeRun, step: steps.CheckVersions) -> Outcome:
    version = Version.parse(step.version)
    plane = await read_control_plane(run.cluster.kube)
    running = kubelet_version(await run.read_node() or {})
    kubelet_is_done = bool(running and running >= version)
    components = plane.version_on(run.node)
    is_passed = bool(components and components > version)
    needless = {
        "trial": plane.trials.get(run.node) == version,
        "cluster": plane.is_applied(version),
        "addons": is_passed,
        # Only a new kubelet shows that kubeadm ran to its end here.
        "control-plane": is_passed or (components == version and kubelet_is_done),
        "kubelet": kubelet_is_done,
    }
    if needless[step.part]:
        state = f"on trial at {version}" if step.part == "trial" else f"at {version} or later"
        return Outcome(result="needless", message=f"already {state}")
    if findings := await preflight.skipped_findings(run, version):
        return Outcome.failure(findings)
    if step.part == "kubelet":
        if (oldest := plane.oldest_api_server()) and oldest[0].minor < version.minor:
            return Outcome.failure(f"a kubelet may not be ahead of the API server on {oldest[1]}, at {oldest[0]}")
        return Outcome(data={steps.KUBELET_BEFORE: str(running)} if running else {})
    if step.part != "trial" and (unpatched := _skipped_etcd_patch(run, plane, version)):
        return Outcome.failure(unpatched)
    if step.part == "control-plane" and not plane.is_applied(version):
        return Outcome.failure(f"kubeadm upgrade apply {version} has not succeeded on any control plane")
    return Outcome()


def _skipped_etcd_patch(run: NodeRun, plane: ControlPlane, release: Version) -> str:
    """Skipping a member does not let kubeadm move etcd without its patch. Only accepting the finding does."""
    stage = stage_named(run.plan, release, ETCD_STAGE)
    if stage is None:
        return ""
    check = next(step for step in stage.steps if isinstance(step, ApiStep) and step.name == steps.CheckEtcdVersion.name)
    patch = Version.parse(check.arguments["patch"])
    behind = plane.etcd_behind(patch)
    if not behind or is_ignored(finding_for(patch), ignored_findings(run.owner_object)):
        return ""
    return (
        f"etcd on {some(behind)} is still older than {patch}, which it needs before {release}. Cancel this upgrade "
        f"and start it again, or accept the risk by adding {finding_for(patch)} to slipway.dev/ignore-findings"
    )


async def _check_etcd_version(run: NodeRun, step: steps.CheckEtcdVersion) -> Outcome:
    patch = Version.parse(step.patch)
    if is_ignored(finding_for(patch), ignored_findings(run.owner_object)):
        return Outcome(result="needless", message=f"{finding_for(patch)} is accepted")
    running, _ = (await read_control_plane(run.cluster.kube)).etcd.get(run.node, (None, False))
    if running and running >= patch:
        return Outcome(result="needless", message=f"etcd is at {running} already")
    findings = await preflight.skipped_findings(run, Version.parse(step.version))
    return Outcome.failure(findings) if findings else Outcome()


async def _await_etcd(run: NodeRun, step: steps.AwaitEtcd) -> Outcome:
    """kubeadm detects a restart by a change of the mirror pod, so the old pod must be gone before kubeadm begins."""
    patch = Version.parse(step.patch)

    async def look() -> WaitReason | Outcome:
        running, ready = (await read_control_plane(run.cluster.kube)).etcd.get(run.node, (None, False))
        is_back = running and running >= patch and ready
        return Outcome() if is_back else WaitReason(f"the pod of etcd to be ready at {patch} or later")

    return await run.wait(look, Subject(POD, "kube-system", labels="component=etcd"), limit=lambda p: p.ready_timeout)


async def _await_control_plane(run: NodeRun, step: steps.AwaitControlPlane) -> Outcome:
    async def look() -> WaitReason | Outcome:
        obstacle = (await read_control_plane(run.cluster.kube)).obstacle(run.node, Version.parse(step.version))
        return WaitReason(obstacle) if obstacle else Outcome()

    pods = Subject(POD, "kube-system", labels=CONTROL_PLANE_PODS)
    outcome = await run.wait(look, pods, limit=lambda policy: policy.ready_timeout)
    if outcome.result != "done":
        return outcome
    await trial_steps.after_kubeadm(run)
    return await _await_new_containers(run, steps.AwaitNewContainers())


async def _note_containers(run: NodeRun, _: steps.NoteContainers) -> Outcome:
    return Outcome(data={"containers": container_ids(await _static_pods(run))})


async def _await_new_containers(run: NodeRun, _: steps.AwaitNewContainers) -> Outcome:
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

    # The watch covers kubeadm's pods. Others, such as kube-vip, have no label to watch by, and need the poll.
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


async def _verify(run: NodeRun, step: steps.VerifyCluster) -> Outcome:
    """This checks the whole cluster, so only the stage's last node does it."""
    if run.node != run.stage.nodes[-1]:
        return Outcome()
    version = Version.parse(step.version)
    ignored = ignored_findings(run.owner_object)

    async def look() -> WaitReason | Outcome:
        addons = await addons_of(run.engine.context, run.owner_object or {})
        addons = [addon for addon in addons if not is_ignored(f"addons/{addon.name}", ignored)]
        if left := left_behind(await read_control_plane(run.cluster.kube), addons, version):
            return Outcome.failure(
                f"kubeadm has run for {version}, but {some(left)}. Cancel this operation; a new one finishes what it "
                "left. To keep an addon as it is, add addons/NAME to slipway.dev/ignore-findings"
            )
        is_rolling = any(each.name == COREDNS and each.is_managed and not each.is_rolled_out for each in addons)
        if step.dns_was_up and is_rolling:
            return WaitReason("the Deployment kube-system/coredns to roll out")
        return Outcome()

    return await run.wait(look, limit=lambda policy: policy.ready_timeout, poll=2)


PERFORMERS: dict[str, tuple[type[Model], Callable[[NodeRun, Any], Awaitable[Outcome]]]] = {
    steps.RunPreflight.name: (steps.RunPreflight, preflight.preflight),
    steps.CheckVersions.name: (steps.CheckVersions, _check_versions),
    steps.BackUpWithEtcd.name: (BackUp, backups.back_up),
    steps.AwaitControlPlane.name: (steps.AwaitControlPlane, _await_control_plane),
    steps.VerifyCluster.name: (steps.VerifyCluster, _verify),
    steps.NoteContainers.name: (steps.NoteContainers, _note_containers),
    steps.AwaitNewContainers.name: (steps.AwaitNewContainers, _await_new_containers),
    steps.CheckEtcdVersion.name: (steps.CheckEtcdVersion, _check_etcd_version),
    steps.SnapshotEtcdOnce.name: (BackUp, backups.snapshot_once),
    steps.AwaitEtcd.name: (steps.AwaitEtcd, _await_etcd),
    steps.AwaitSwitch.name: (steps.AwaitSwitch, trial_steps.await_switch),
    steps.ConfirmTrial.name: (steps.ConfirmTrial, trial_steps.confirm_trial),
    steps.WriteVersion.name: (steps.WriteVersion, trial_steps.write_version),
}
"""By a step's stored name: the model of its stored arguments, and the function that performs it."""
