"""Preflight: the cluster's checks, for a plan and before each minor, and each node's own."""

from collections.abc import Collection, Sequence

from activities.kubeadm.reading import correctable_options, read_environment, read_kubelet_configuration
from activities.kubeadm.removals import check_releases
from activities.rollout.node_run import NodeRun
from activities.rollout.records import Record
from activities.rollout.tasks import run_on_node
from kube import events
from kube.client import Kube
from kube.errors import KubeError
from resources.errors import BadInput
from resources.events import Event
from resources.kinds import BUDGET, NODE, POD
from resources.kubeadm import findings
from resources.kubeadm.actions import Preflight
from resources.kubeadm.cluster import pod_version
from resources.kubeadm.commands import (
    BACK_UP,
    KUBELET_BEFORE,
    PREFLIGHT,
    KubeadmEnvironment,
    apply_name,
    preflight_name,
)
from resources.kubeadm.findings import Capacity, Finding, is_ignored
from resources.kubeadm.options import KubeadmOptions
from resources.kubeadm.planner import LIVE_OPTIONS
from resources.objects import is_true
from resources.rollout.plan import Blueprint
from resources.rollout.progress import Outcome
from resources.rollout.steps import ApiStep, OnNode
from resources.text import some
from resources.versions import Version

_DEPRECATED = b"apiserver_requested_deprecated_apis{"
_MOST_SHOWN = 10
OVERRIDE = "To accept a finding, add its name to the annotation slipway.dev/ignore-findings"


def hops_of(plan: Blueprint) -> list[Version]:
    """The releases that the plan installs, in order. Each begins with a preflight."""
    steps = (step for stage in plan.stages for step in stage.steps if isinstance(step, ApiStep))
    return [Version.parse(step.arguments["version"]) for step in steps if step.name == PREFLIGHT]


async def check_cluster(
    kube: Kube, environment: KubeadmEnvironment, hops: Sequence[Version], nodes: Collection[str]
) -> list[Finding]:
    """`hops` are the releases still to come, and `nodes` are those that the plan works on."""
    found, capacity = await _check_apis(kube, hops[-1]), Capacity()
    found += await check_releases(kube, environment, hops, nodes)
    found += [each for addon in environment.addons for each in addon.check(hops, environment.patches)]
    async for node in kube.each(NODE):
        found += findings.check_nodes([node], hops[0])
        capacity.add_node(node)
    async for pod in kube.each(POD, fields="status.phase=Running"):
        capacity.add_pod(pod)
    members = await kube.list(POD, "kube-system", labels="component=etcd")
    found += findings.check_etcd_pods(members)
    if oldest := min(filter(None, map(pod_version, members)), default=None):
        found += findings.check_etcd_path(oldest, [(hop, environment.images.etcd_of(hop)) for hop in hops])
    return found + findings.check_budgets(await kube.list(BUDGET)) + capacity.check(nodes)


async def _check_apis(kube: Kube, target: Version) -> list[Finding]:
    try:
        async with kube.open("GET", "/metrics") as response:
            lines = [line.decode() async for line in response.content if line.startswith(_DEPRECATED)]
    except KubeError as error:
        if error.code != 403:
            raise
        text = "Cannot read the API server's /metrics to look for removed APIs. Grant get on that URL."
        return [Finding(check="removed-apis", subject="unknown", text=text)]
    return findings.check_removed_apis(lines, target)


async def preflight(run: NodeRun, step: ApiStep, ignored: list[str]) -> Outcome:
    """The stage's first node also answers for the cluster."""
    found, version = [], Version.parse(step.arguments["version"])
    environment = await _environment(run)
    if run.node == run.stage.waves[0].nodes[0]:
        hops = [hop for hop in hops_of(run.plan) if hop >= version]
        found = await check_cluster(run.cluster.kube, environment, hops, run.plan.nodes)
    if is_true(await run.read_node() or {}, "Ready"):
        outcome = await run_on_node(run, OnNode.doing(await _action(run, step, environment, ignored)))
        if outcome.result != "done":
            return outcome.but(data=_open(found, ignored))
        told = {each.name for each in found}
        found += [each for each in map(Finding.model_validate, outcome.data["findings"]) if each.name not in told]
    else:
        text = f"{run.node} is not Ready, so it was not checked. It fetches its binaries when its turn comes."
        found.append(Finding(check="readiness", subject=run.node, text=text, blocking=False))
    if blocking := [str(each) for each in found if each.blocks(ignored)]:
        message = "\n".join([*blocking[:_MOST_SHOWN], f"{OVERRIDE}, then retry."])
        return Outcome(result="failed", message=message, data=_open(found, ignored))
    await _warn(run, [each for each in found if not each.blocking and each.subject.partition("/")[0] == run.node])
    return Outcome(output="\n".join(map(str, found[:_MOST_SHOWN])), data=_open(found, ignored))


async def _warn(run: NodeRun, warnings: list[Finding]) -> None:
    """The plan showed the cluster's warnings. A node's own would otherwise be only in its task."""
    if warnings and run.node in run.stage.waves[0].nodes[:_MOST_SHOWN]:
        event = Event(reason="PreflightWarning", message="\n".join(map(str, warnings[:_MOST_SHOWN])), warning=True)
        await events.record(run.engine.kube, run.plan.owner, event)


async def _environment(run: NodeRun) -> KubeadmEnvironment:
    try:
        return await read_environment(run.engine.context, correctable_options(run.owner_object or {}))
    except BadInput:
        if run.plan.detail.get(LIVE_OPTIONS):
            raise
        return await read_environment(run.engine.context, KubeadmOptions())


def _open(found: list[Finding], ignored: list[str]) -> dict[str, list[str]]:
    return {"blocking": sorted({each.name for each in found if each.blocks(ignored)})[:100]}


async def _action(run: NodeRun, step: ApiStep, environment: KubeadmEnvironment, ignored: list[str]) -> Preflight:
    shared = Preflight.model_validate(step.arguments["action"])
    node = run.plan.nodes[run.node]
    running = Version.parse(node.detail[KUBELET_BEFORE])
    titles = [
        each.title
        for stage in run.plan.stages
        if run.stage is run.plan.stages[0] and any(run.node in wave.nodes for wave in stage.waves)
        for each in stage.steps
        if isinstance(each, OnNode) or (isinstance(each, ApiStep) and each.name == BACK_UP)
    ]
    own = {
        "node": run.node,
        "control_plane": node.control_plane,
        "versions": [each for each in shared.versions if node.control_plane or Version.parse(each) > running],
        "ignored": ignored,
        "planned_steps": titles,
    }
    if not run.plan.detail.get(LIVE_OPTIONS):  # Its agents may be of that release too.
        return shared.but(**own)
    applying = apply_name(Version.parse(shared.next_version))
    return shared.but(
        **own,
        applies=any(stage.name == applying and run.node in stage.nodes for stage in run.plan.stages),
        images=environment.images,
        cluster_config=environment.cluster if node.control_plane else {},
        kubelet_config=await read_kubelet_configuration(run.cluster.kube),
    )


async def passed_over(run: NodeRun, version: Version, ignored: list[str]) -> str:
    """Skipping the preflight step does not accept what it found. Only a finding's name does."""
    stage = next((stage for stage in run.plan.stages if stage.name == preflight_name(version)), None)
    progress = stage and await Record(run.engine.driver(run.plan.owner), run.plan, stage, run.node).progress()
    names = [name for name in progress.data.get("blocking", []) if not is_ignored(name, ignored)] if progress else []
    return f"preflight found {some(names)}, and was skipped. {OVERRIDE}" if names else ""
