"""What the worker does around a trial and a way back: its refusals, its guards before a command, and its waits."""

from collections.abc import Sequence

from slipway_operator.activities.kubeadm import preflight, steps, trial
from slipway_operator.activities.kubeadm.actions import KubeadmUpgrade, SwitchControlPlane
from slipway_operator.activities.kubeadm.addons import WORKLOADS
from slipway_operator.activities.kubeadm.discovery import ignored_findings, read_control_plane, read_masters
from slipway_operator.activities.kubeadm.findings import is_ignored
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.kubeadm.rolled_back import RollbackMark
from slipway_operator.activities.kubeadm.steps import KubeadmEnvironment
from slipway_operator.activities.kubeadm.trial import COMMITTING
from slipway_operator.activities.kubeadm.upgrade import TRIAL_STAGE, stage_named
from slipway_operator.activities.kubeadm.way_back import LEAVING
from slipway_operator.activities.reconfigure import config_maps
from slipway_operator.activities.reconfigure.models import CLUSTER
from slipway_operator.activities.rollout.health import gates
from slipway_operator.activities.rollout.health.trial import PODS, off_trial, read_pods, unready
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, POD, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, digest, name_of
from slipway_operator.core.plan import Blueprint
from slipway_operator.core.progress import Outcome
from slipway_operator.core.status import summary_of
from slipway_operator.core.text import some
from slipway_operator.core.trial import emulated, pod_version
from slipway_operator.core.versions import Version
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError


async def refuse_unfit(kube: Kube, environment: KubeadmEnvironment, plan: Blueprint) -> None:
    """Only the first trial meets the settings that run now. kubeadm writes them anew before any other."""
    if first := next((stage.trial for stage in plan.stages if stage.trial), None):
        running = list(trial.settings_of(await kube.list(POD, PODS.namespace, labels=PODS.labels)))
        metrics = await preflight.read_metric(kube, "kubernetes_feature_enabled") or []
        configured = await preflight.read_settings(kube, environment)
        trial.refuse_settings(Version.parse(first.release), running, configured, trial.gates_in(metrics))


async def refuse_anothers_trial(kube: Kube, owner: Json) -> None:
    """A second upgrade would commit or undo what the first is still judging."""
    try:
        operations = await kube.list_if_served(OPERATION)
    except KubeError as error:
        if error.code != 403:
            raise
        return  # The worker may list them, and plans again.
    for each in operations:
        summary = summary_of(each)
        is_trying = summary.stage_name.endswith(TRIAL_STAGE) and not (summary.finished or Controls.of(each).stop)
        if is_trying and name_of(each) != name_of(owner):
            ref = Ref.to(OPERATION, each)
            raise BadInput(
                f"{ref} has the control plane on trial. To commit, run: slipway approve {ref.argument}\n"
                f"To go back, run: slipway rollback {ref.argument} --control-plane --cancel\n"
                "Or cancel it, and start this upgrade again."
            )


async def before_switch(run: NodeRun, action: SwitchControlPlane) -> SwitchControlPlane:
    """Unlike a step of its own, this cannot be skipped."""
    version = Version.parse(action.version)
    old = version.minor_before if action.on_trial else version
    plane = await read_control_plane(run.cluster.kube)
    masters = await read_masters(run.cluster.kube)
    if not action.on_trial:
        trial.refuse_if_committed(plane, masters, old)
    elif why := trial.why_committed(plane, masters, old):
        raise BadInput(f"it is too late for a trial, since {why}. Cancel this upgrade, and start it again")
    if leaving := run.plan.detail.get(LEAVING):
        mark = RollbackMark(operation=run.plan.owner.uid, version=action.version, cluster=leaving, control_plane=True)
        await run.edit_node(lambda *_: mark.patch())
    return action.but(
        node=run.node,
        patience=min(action.patience, run.policy.ready_timeout),
        without_images=is_ignored(f"images/{run.node}", ignored_findings(run.owner_object)),
    )


async def before_kubeadm(run: NodeRun, action: KubeadmUpgrade) -> KubeadmUpgrade:
    """On a control plane. kubeadm goes by the images, and would upgrade kube-proxy past API servers that emulate."""
    plane = await read_control_plane(run.cluster.kube)
    if action.apply and (stage := stage_named(run.plan, version := Version.parse(action.apply), TRIAL_STAGE)):
        has_begun = trial.why_committed(plane, await read_masters(run.cluster.kube), version.minor_before)
        if not has_begun and (
            back := [node for node in _judged(run, stage.nodes) if plane.trials.get(node) != version]
        ):
            raise BadInput(
                f"the trial has been taken back on {some(back)}, so it is not committed. Cancel this upgrade"
            )
    if tried := plane.trials.get(run.node):
        await run.edit_node(lambda *_: annotate({COMMITTING: str(tried)}))
    if not plane.trials.keys() - {run.node}:
        return action
    return action.but(skip_phases=[f"addon/{name}" for name in WORKLOADS])


async def after_kubeadm(run: NodeRun) -> None:
    """The node's pods now show the commit."""
    if COMMITTING in annotations_of(await run.read_node() or {}):
        await run.edit_node(lambda *_: annotate({COMMITTING: None}))


async def left_behind(kube: Kube) -> list[str]:
    """After a stop, which may have come between kubeadm and the step that removes the mark."""
    plane = await read_control_plane(kube)
    for node in await read_masters(kube):
        marked = Version.find(annotations_of(node).get(COMMITTING, ""))
        if marked and plane.version_on(name_of(node)) == marked:
            await kube.edit(Ref.to(NODE, node), lambda _: annotate({COMMITTING: None}))
    left = f"It left {some(plane.trials)} on trial. For the ways on from there, run: slipway doctor"
    return [left] if plane.trials else []


async def await_switch(run: NodeRun, step: steps.AwaitSwitch) -> Outcome:
    version = Version.parse(step.version)

    async def look() -> WaitReason | Outcome:
        pods = (await read_pods(run)).get(run.node, {})
        newer = [name for name, pod in pods.items() if emulated(pod) or (pod_version(pod) or version) > version]
        late = {*unready(pods), *(off_trial(pods, step.version) if step.on_trial else newer)}
        return WaitReason(f"{some(late)} to be ready at {version}") if late else Outcome()

    return await run.wait(look, PODS, limit=lambda policy: policy.ready_timeout)


async def confirm_trial(run: NodeRun, step: steps.ConfirmTrial) -> Outcome:
    """Stages lie between the trial and its commit. Locking this node has judged the HealthChecks."""
    stage = stage_named(run.plan, Version.parse(step.version), TRIAL_STAGE)
    assert stage

    async def look() -> WaitReason | Outcome:
        pods = await read_pods(run)
        down = [f"{name} on {node}" for node in _judged(run, stage.nodes) for name in unready(pods.get(node, {}))]
        obstacle = f"{some(down)} to be ready" if down else await gates.ask_prometheus(run.policy, run.node)
        way_back = f"To go back, run: slipway rollback {run.plan.owner.argument} --control-plane --cancel"
        return WaitReason(obstacle, advice=way_back) if obstacle else Outcome()

    return await run.wait(look, PODS, limit=lambda policy: policy.ready_timeout, poll=gates.QUERY_INTERVAL)


async def write_version(run: NodeRun, step: steps.WriteVersion) -> Outcome:
    """kubeadm gives a control plane that joins the release which its ConfigMap names."""
    kube = run.cluster.kube
    version = Version.parse(step.version)
    plane = await read_control_plane(kube)
    if ahead := [node for node, pods in plane.pods.items() if any(each > version for each, _ in pods.values())]:
        return Outcome.failure(f"{some(ahead)} has not gone back, so {CLUSTER} is left as it is. Skip this step")
    if plane.configured and plane.configured > version:
        stored = (await config_maps.read(kube, CLUSTER)).content
        await config_maps.write(kube, CLUSTER, stored | {"kubernetesVersion": step.version}, expected=digest(stored))
    return Outcome()


def _judged(run: NodeRun, nodes: Sequence[str]) -> list[str]:
    return [node for node in nodes if not run.policy.gives_up_on(node)]
