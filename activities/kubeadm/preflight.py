"""Preflight: the cluster's checks, for a plan and before each minor, and each node's own."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

from slipway_operator.activities.kubeadm import etcd, findings, removals
from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.addons import KUBE_PROXY
from slipway_operator.activities.kubeadm.discovery import (
    correctable_options,
    ignored_findings,
    read_control_plane,
    read_environment,
    read_kubelet_configuration,
)
from slipway_operator.activities.kubeadm.findings import Finding, is_ignored
from slipway_operator.activities.kubeadm.models import TASK, KubeadmOptions
from slipway_operator.activities.kubeadm.steps import (
    KUBELET_BEFORE,
    LIVE_OPTIONS,
    BackUpWithEtcd,
    KubeadmEnvironment,
    RunPreflight,
)
from slipway_operator.activities.kubeadm.upgrade import (
    APPLY_STAGE,
    ETCD_STAGE,
    FOLLOW_STAGE,
    PREFLIGHT_STAGE,
    RECHECK_STAGE,
    stage_named,
)
from slipway_operator.activities.reconfigure.rivals import findings_for_an_upgrade
from slipway_operator.activities.rollout.node.guards import CONTROL_PLANES
from slipway_operator.activities.rollout.node.records import Record, progress_of_all
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.activities.rollout.node.tasks import run_on_node
from slipway_operator.activities.rollout.plan.placement import needs_of, offered
from slipway_operator.activities.rollout.plan.warnings import keeps_pods
from slipway_operator.activities.rollout.visit.models import PENDING, PackageNote
from slipway_operator.activities.rollout.visit.plan import download_stage, has_part
from slipway_operator.core.controls import how_to_see_holder
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import BUDGET, CONFIG_MAP, NODE, POD
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_down
from slipway_operator.core.objects import controller_of, dig, is_true, name_of
from slipway_operator.core.plan import Blueprint, Plan
from slipway_operator.core.progress import Outcome
from slipway_operator.core.status import Event
from slipway_operator.core.steps import ApiStep, OnNode
from slipway_operator.core.text import count, some
from slipway_operator.core.versions import Version
from slipway_operator.kube import events
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

_MOST_SHOWN = 10
_MOST_REMARKS = 5
_RESOURCES = ("cpu", "memory")
_WARNINGS = "warnings"
_HOW_TO_ACCEPT = "To accept a finding, add its name to slipway.dev/ignore-findings (slipway set --ignore-findings)"


def hops_of(plan: Blueprint) -> list[Version]:
    """The releases that the plan installs, in order. Each begins with a preflight."""
    steps = (step for stage in plan.stages for step in stage.steps if isinstance(step, ApiStep))
    return sorted({Version.parse(step.arguments["version"]) for step in steps if step.name == RunPreflight.name})


async def check_cluster(
    kube: Kube, environment: KubeadmEnvironment, plan: Blueprint, hops: Sequence[Version]
) -> list[Finding]:
    """`hops` are the releases still to come."""
    # Until a plan has run its downloads, only the request says whether the container runtime will change.
    asked_for = [] if isinstance(plan, Plan) else environment.options.packages
    runtimes = await _downloaded_runtimes(kube, plan) if isinstance(plan, Plan) else {}
    capacity = Capacity()
    of_nodes = []
    node_infos = {}
    async for node in kube.each(NODE):
        of_nodes += findings.check_nodes([node], hops[0])
        capacity.add_node(node)
        if name_of(node) in plan.nodes:
            node_infos[name_of(node)] = dig(node, "status", "nodeInfo", default={}) | runtimes.get(name_of(node), {})
    found = [
        *await _check_apis(kube, hops[-1]),
        *removals.check_releases(hops, environment.cluster),
        *removals.check_settings(await read_settings(kube, environment), hops, environment.images),
        *findings.check_runtimes(node_infos, hops, asked_for),
        *await _check_selinux_mount(kube, node_infos, hops),
        *(each for addon in environment.addons for each in addon.check(hops, environment.patches)),
        *of_nodes,
        *await findings_for_an_upgrade(kube),
        *await _check_etcd(kube, environment, plan, hops),
    ]
    if not any(stage.drains for stage in plan.stages) or await keeps_pods(kube, plan, environment.options):
        return found
    async for pod in kube.each(POD, fields="status.phase=Running"):
        capacity.add_pod(pod)
    return found + findings.check_budgets(await kube.list(BUDGET)) + capacity.check(plan.nodes)


async def _downloaded_runtimes(kube: Kube, plan: Plan) -> dict[str, Json]:
    """What the nodeInfo of each node will say, once it has installed its packages. No kubelet is replaced before."""
    if download_stage(plan) is None:
        return {}
    return {
        progress.node: {"containerRuntimeVersion": note.runtime}
        async for _, progress in progress_of_all(kube, TASK, plan.owner)
        if (note := PackageNote.under(PENDING, progress.data)) and note.runtime
    }


class Capacity:
    """Sums requests as pods stream by. It compares totals, and knows nothing of affinity."""

    def __init__(self) -> None:
        self._free: dict[str, Counter[str]] = {}
        self._movable: dict[str, Counter[str]] = {}

    def add_node(self, node: Json) -> None:
        repels = any(taint["effect"] != "PreferNoSchedule" for taint in dig(node, "spec", "taints", default=[]))
        if not repels and not is_down(node):
            self._free[name_of(node)] = Counter({key: offered(node, key) for key in _RESOURCES})

    def add_pod(self, pod: Json) -> None:
        if (node := pod["spec"].get("nodeName")) in self._free:
            needs = needs_of(pod)
            self._free[node] -= needs
            if dig(controller_of(pod), "kind") not in ("DaemonSet", "Node"):
                self._movable.setdefault(node, Counter()).update(needs)

    def check(self, drained: Collection[str]) -> list[Finding]:
        found = []
        for key in _RESOURCES:
            total = sum(free[key] for free in self._free.values())
            elsewhere = {node: total - free[key] for node, free in self._free.items()}
            if short := [n for n, needs in self._movable.items() if n in drained and needs[key] > elsewhere[n]]:
                text = (
                    f"The other nodes lack the {key} for the pods of {some(short)}, so some will be Pending until "
                    "their node is back. Add a node or scale down."
                )
                found.append(Finding(check="capacity", subject=key, text=text, blocking=False))
        return found


async def _check_etcd(
    kube: Kube, environment: KubeadmEnvironment, plan: Blueprint, hops: Sequence[Version]
) -> list[Finding]:
    plane = await read_control_plane(kube)
    if not plane.oldest_etcd:
        return []
    moving = [hop for hop in hops if stage_named(plan, hop, APPLY_STAGE) or stage_named(plan, hop, FOLLOW_STAGE)]
    path = [(hop, environment.images.etcd_of(hop)) for hop in moving]
    prepared = [hop for hop in hops if stage_named(plan, hop, ETCD_STAGE)]
    return etcd.check_members(plane.etcd) + etcd.check_path(plane.oldest_etcd, path, prepared)


async def read_settings(kube: Kube, environment: KubeadmEnvironment) -> list[removals.Setting]:
    found = [*removals.in_cluster_configuration(environment.cluster), *removals.in_patches(environment.patches)]
    kubelet = await read_kubelet_configuration(kube)
    found += removals.in_configuration(removals.KUBELET, "the ConfigMap kube-system/kubelet-config", kubelet)
    if KUBE_PROXY not in environment.images.unused:
        text = dig(await kube.get(CONFIG_MAP, KUBE_PROXY, "kube-system"), "data", "config.conf", default="")
        found += removals.in_file(KUBE_PROXY, "the ConfigMap kube-system/kube-proxy", text)
    return found


async def _check_selinux_mount(kube: Kube, nodes: Mapping[str, Json], hops: Sequence[Version]) -> list[Finding]:
    if not (exposed := findings.may_meet_selinux_mount(nodes, hops)):
        return []
    try:
        drivers = [name_of(each) for each in await kube.list(findings.CSI_DRIVER) if dig(each, "spec", "seLinuxMount")]
    except KubeError as error:
        if error.code != 403:
            raise
        drivers = ["any CSIDriver that sets seLinuxMount"]  # Not every role may list them.
    return [findings.warn_of_selinux_mount(exposed, drivers)] if drivers else []


async def read_metric(kube: Kube, name: str) -> list[str] | None:
    """The API server's lines for it. None for someone who may not read them."""
    start = f"{name}{{".encode()
    try:
        async with kube.open("GET", "/metrics") as response:
            return [line.decode() async for line in response.content if line.startswith(start)]
    except KubeError as error:
        if error.code != 403:
            raise
        return None


async def _check_apis(kube: Kube, target: Version) -> list[Finding]:
    if (lines := await read_metric(kube, "apiserver_requested_deprecated_apis")) is None:
        text = "Cannot read the API server's /metrics to look for removed APIs. Grant get on that URL."
        return [Finding(check="removed-apis", subject="unknown", text=text)]
    return findings.check_removed_apis(lines, target)


async def preflight(run: NodeRun, step: RunPreflight) -> Outcome:
    """The stage's first node also runs the cluster's checks."""
    found: list[Finding] = []
    ignored = ignored_findings(run.owner_object)
    environment = await _environment(run)
    if run.node == run.stage.waves[0].nodes[0]:
        hops = [hop for hop in hops_of(run.plan) if hop >= Version.parse(step.version)]
        if isinstance(checked := await _check_between_others(run, environment, hops, ignored), Outcome):
            return checked
        found = checked
    if is_true(await run.read_node() or {}, "Ready"):
        outcome = await run_on_node(run, OnNode.doing(await _action(run, step.action, environment, ignored)))
        if outcome.result != "done":
            return outcome.but(data=_unaccepted(found, ignored))
        told = {each.name for each in found}
        found += [each for each in map(Finding.model_validate, outcome.data["findings"]) if each.name not in told]
    else:
        text = f"{run.node} is not Ready, so it was not checked. It fetches its binaries when its turn comes."
        found.append(Finding(check="readiness", subject=run.node, text=text, blocking=False))
    if blocking := [str(each) for each in found if each.blocks(ignored)]:
        message = "\n".join([*blocking[:_MOST_SHOWN], f"{_HOW_TO_ACCEPT}, then retry."])
        return Outcome(result="failed", message=message, data=_unaccepted(found, ignored))
    own = [each for each in found if not each.blocking and each.subject.partition("/")[0] == run.node]
    await _warn(run, own)
    shown = [*own, *(each for each in found if each not in own)][:_MOST_SHOWN]
    warnings = [each.text for each in own if not is_ignored(each.name, ignored)][:_MOST_SHOWN]
    return Outcome(output="\n".join(map(str, shown)), data=_unaccepted(found, ignored) | {_WARNINGS: warnings})


async def _check_between_others(
    run: NodeRun, environment: KubeadmEnvironment, hops: Sequence[Version], ignored: list[str]
) -> list[Finding] | Outcome:
    """A control plane that another rollout has down just then needs patience, not repair."""
    found: list[Finding] = []

    async def observe() -> WaitReason | Outcome:
        nonlocal found
        holders = await run.locks.held_by_others()
        found = await check_cluster(run.cluster.kube, environment, run.plan, hops)
        holders |= await run.locks.held_by_others()
        blocking = {each.name for each in found if each.blocks(ignored)}
        for node, holder in holders.items():
            if blocking & {f"readiness/{node}", f"etcd/etcd-{node}"}:
                advice = how_to_see_holder(holder)
                return WaitReason(f"{holder} to bring the control plane {node} back", blocking=True, advice=advice)
        return Outcome()

    outcome = await run.wait(observe, run.locks.subject, *CONTROL_PLANES, limit=lambda policy: policy.lock_timeout)
    return found if outcome.result == "done" else outcome


async def warnings_of_nodes(kube: Kube, plan: Plan) -> list[str]:
    """For the closing message, since whoever follows an upgrade in a terminal sees no Events."""
    alike: dict[str, dict[str, str]] = {}
    async for _, progress in progress_of_all(kube, TASK, plan.owner):
        for text in progress.data.get(_WARNINGS, []):
            alike.setdefault(text.replace(progress.node, ""), {})[progress.node] = text
    lines = sorted(f"Preflight on {some(texts, 3)}: {texts[min(texts)]}" for texts in alike.values())
    rest = len(lines) - _MOST_REMARKS
    return lines[:_MOST_REMARKS] + ([f"The preflight tasks hold {count(rest, 'more warning')}."] if rest > 0 else [])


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


def _unaccepted(found: list[Finding], ignored: list[str]) -> dict[str, list[str]]:
    return {"blocking": sorted({each.name for each in found if each.blocks(ignored)})[:100]}


async def _action(run: NodeRun, shared: Preflight, environment: KubeadmEnvironment, ignored: list[str]) -> Preflight:
    """The plan's action, with this node's own part and with what the cluster holds now."""
    node = run.plan.nodes[run.node]
    running = Version.parse(node.detail[KUBELET_BEFORE])
    is_first = run.stage is next(stage for stage in run.plan.stages if stage.name.endswith(PREFLIGHT_STAGE))
    titles = [
        each.title
        for stage in run.plan.stages
        if is_first and not has_part(stage, "download") and any(run.node in wave.nodes for wave in stage.waves)
        for each in stage.steps
        if isinstance(each, OnNode) or (isinstance(each, ApiStep) and each.name == BackUpWithEtcd.name)
    ]
    own = {
        "node": run.node,
        "control_plane": node.control_plane,
        "versions": [each for each in shared.versions if node.control_plane or Version.parse(each) > running],
        "ignored": ignored,
        "planned_steps": titles,
    }
    if not run.plan.detail.get(LIVE_OPTIONS):  # The plans and the agents of 0.1.0 know none of the rest.
        return shared.but(**own)
    applying = stage_named(run.plan, Version.parse(shared.next_version), APPLY_STAGE)
    return shared.but(
        **own,
        applies=bool(applying and run.node in applying.nodes),
        images=environment.images,
        cluster_config=environment.cluster if node.control_plane else {},
        kubelet_config=await read_kubelet_configuration(run.cluster.kube),
    )


async def skipped_findings(run: NodeRun, version: Version) -> str:
    """Skipping the preflight step does not accept what it found. Only naming each finding does."""
    ignored = ignored_findings(run.owner_object)
    earlier = run.plan.but(stages=[*takewhile(lambda stage: stage is not run.stage, run.plan.stages)])
    stages = [stage_named(earlier, version, name) for name in (RECHECK_STAGE, PREFLIGHT_STAGE)]
    stage = next((each for each in stages if each and run.node in each.nodes), None)
    progress = stage and await Record(run.engine.driver(run.plan.owner), run.plan, stage, run.node).progress()
    names = [name for name in progress.data.get("blocking", []) if not is_ignored(name, ignored)] if progress else []
    return f"preflight found {some(names)}, and was skipped. {_HOW_TO_ACCEPT}" if names else ""
