"""Preflight: the cluster's checks, for a plan and before each minor, and each node's own."""

from collections.abc import Collection

from activities.rollout.node_run import NodeRun
from activities.rollout.records import Record
from activities.rollout.tasks import run_on_node
from kube.client import Kube
from kube.errors import KubeError
from resources.kinds import BUDGET, NODE, POD
from resources.kubeadm import findings
from resources.kubeadm.actions import Preflight
from resources.kubeadm.commands import BACK_UP, KUBELET_BEFORE, preflight_name
from resources.kubeadm.findings import Capacity, Finding, is_ignored
from resources.objects import is_true
from resources.rollout.progress import Outcome
from resources.rollout.steps import ApiStep, OnNode
from resources.text import some
from resources.versions import Version

_DEPRECATED = b"apiserver_requested_deprecated_apis{"
_MOST_SHOWN = 10
OVERRIDE = "To accept a finding, add its name to the annotation slipway.dev/ignore-findings"


async def check_cluster(kube: Kube, version: Version, target: Version, nodes: Collection[str]) -> list[Finding]:
    """`version` is the next minor's, and `nodes` are those that the plan works on."""
    found, capacity = await _check_apis(kube, target), Capacity()
    async for node in kube.each(NODE):
        found += findings.check_nodes([node], version)
        capacity.add_node(node)
    async for pod in kube.each(POD, fields="status.phase=Running"):
        capacity.add_pod(pod)
    found += findings.check_etcd_pods(await kube.list(POD, "kube-system", labels="component=etcd"))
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
    found = []
    if run.node == run.stage.waves[0].nodes[0]:
        version, target = Version.parse(step.arguments["version"]), Version.parse(run.plan.detail["target"])
        found = await check_cluster(run.cluster.kube, version, target, run.plan.nodes)
    if is_true(await run.read_node() or {}, "Ready"):
        outcome = await run_on_node(run, OnNode.doing(_action(run, step, ignored)))
        if outcome.result != "done":
            return outcome.but(data=_open(found, ignored))
        found += [Finding.model_validate(each) for each in outcome.data["findings"]]
    else:
        text = f"{run.node} is not Ready, so it was not checked. It fetches its binaries when its turn comes."
        found.append(Finding(check="readiness", subject=run.node, text=text, blocking=False))
    if blocking := [str(each) for each in found if each.blocks(ignored)]:
        message = "\n".join([*blocking[:_MOST_SHOWN], f"{OVERRIDE}, then retry."])
        return Outcome(result="failed", message=message, data=_open(found, ignored))
    return Outcome(output="\n".join(map(str, found[:_MOST_SHOWN])), data=_open(found, ignored))


def _open(found: list[Finding], ignored: list[str]) -> dict[str, list[str]]:
    return {"blocking": sorted({each.name for each in found if each.blocks(ignored)})[:100]}


def _action(run: NodeRun, step: ApiStep, ignored: list[str]) -> Preflight:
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
        "itinerary": titles,
    }
    return shared.but(**own)


async def passed_over(run: NodeRun, version: Version, ignored: list[str]) -> str:
    """Skipping the preflight step does not accept what it found. Only a finding's name does."""
    stage = next((stage for stage in run.plan.stages if stage.name == preflight_name(version)), None)
    progress = stage and await Record(run.engine.driver(run.plan.owner), run.plan, stage, run.node).progress()
    names = [name for name in progress.data.get("blocking", []) if not is_ignored(name, ignored)] if progress else []
    return f"preflight found {some(names)}, and was skipped. {OVERRIDE}" if names else ""
