"""Health gates: the node before it is uncordoned, and its workloads, the Prometheus query and HealthChecks after."""

import asyncio
from datetime import datetime, timedelta
from itertools import takewhile

import aiohttp

from slipway_operator.activities.rollout.health.health_checks import judge
from slipway_operator.activities.rollout.node.drain import DAEMON_SETS, DRAINED_AT, keep_cordoned, pods_on
from slipway_operator.activities.rollout.node.guards import CONTROL_PLANES, await_idle, own_control_plane
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.activities.rollout.visit.models import DONE_ALREADY
from slipway_operator.core import health, nodes
from slipway_operator.core.health import WORKLOAD_KINDS, Baseline, NodeBaseline, Workload
from slipway_operator.core.health_checks import PlannedCheck
from slipway_operator.core.kinds import NODE, POD
from slipway_operator.core.model import Json
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Outcome, progress_of
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.soak import SoakClock, look_interval
from slipway_operator.core.steps import HealthGate, OnNode, StepType, Uncordon
from slipway_operator.core.text import format_duration, some
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject, changes_to

QUERY_INTERVAL = 5.0
_TO_REPLACE_A_POD = timedelta(milliseconds=500)


async def wait_until_healthy(run: NodeRun, gate: HealthGate) -> Outcome:
    """A node that is only visited may be past the stage's version."""
    progress = progress_of(await run.record.as_it_stands(run.node_state) or {}) if run.node_state.spared else None
    version = "" if progress and progress.data.get(DONE_ALREADY) else gate.version
    return await _await_health(run, version, *await _baselines(run))


async def await_health_unless_judged(run: NodeRun, before: NodeBaseline | None) -> Outcome:
    """A node in service is judged at its release if no gate followed its last command, as in a stage with no drain."""
    last = _last(run, OnNode, HealthGate, Uncordon)
    if before is None or last is None or not isinstance(run.stage.steps[last], OnNode) or run.stage.leaves_drained:
        return Outcome()
    given_up = run.abandons_commands or run.policy.gives_up_on(run.node)
    if given_up or (node := await run.read_node()) is None or nodes.is_held_by(node, run.plan.owner.uid):
        return Outcome()
    return await _await_health(run, "", Baseline(), before)


async def _await_health(run: NodeRun, version: str, baseline: Baseline, before: NodeBaseline | None) -> Outcome:
    fresh = True

    async def observe() -> WaitReason | Outcome:
        nonlocal fresh
        node = run.node_object if fresh else await run.read_node()
        fresh = False
        if node is None:
            return run.gone()
        if unwell := await unhealthy(run, node, before, version):
            return await keep_cordoned(run, node) or unwell
        if obstacle := await _daemon_sets(run, baseline):
            return WaitReason(obstacle, advice=_to_accept(run))
        obstacle = await own_control_plane(run, before)
        return WaitReason(obstacle) if obstacle else Outcome()

    subjects = [changes_to(run.node_ref), *([pods_on(run.node), DAEMON_SETS] if baseline.daemon_sets else [])]
    subjects += CONTROL_PLANES if run.plan.nodes[run.node].control_plane else ()
    return await run.wait(observe, *subjects, limit=lambda policy: policy.ready_timeout)


async def unhealthy(run: NodeRun, node: Json, before: NodeBaseline | None, version: str = "") -> WaitReason | None:
    """What the Node itself lacks to be as healthy as before."""
    if obstacle := health.node_obstacle(node, version):
        return WaitReason(obstacle)
    lost = health.shortfalls(node, before.offers) if before else {}
    accepted = {name for name in lost if await run.overridden("resource", name, f"{run.node} offers less of it")}
    worse = some(health.decline(node, before, accepted))
    if not worse or await run.overridden("node", run.node, f"{run.node} has {worse}"):
        return None
    advice = [_to_accept(run)]
    if missing := sorted(lost.keys() - accepted):
        advice.append(f"If every node is meant to offer less, run: {run.how_to_override('resource', *missing)}")
    return WaitReason(f"the node to be as healthy as before (it now has {worse})", advice="\n".join(advice))


def _to_accept(run: NodeRun) -> str:
    return f"Repair that. Or, to accept this node as it is, run: {run.how_to_override('node', run.node)}"


async def uncordon(run: NodeRun) -> Outcome:
    if (outcome := await await_idle(run)).result != "done":
        return outcome
    baseline, before_lock = await _baselines(run)
    if (outcome := await _return_to_service(run, baseline, before_lock)).result != "done":
        return outcome
    workloads = baseline.workloads

    async def observe() -> WaitReason | Outcome:
        reads = (run.cluster.kube.get(WORKLOAD_KINDS[each.kind], each.name, each.namespace) for each in workloads)
        for before, current in zip(workloads, await asyncio.gather(*reads), strict=True):
            if current and health.workload_obstacle(before, current):
                excused = await _down_for_other_nodes(run, before, current, baseline)
                if obstacle := health.workload_obstacle(before, current, excused):
                    return WaitReason(obstacle)
        obstacle = await ask_prometheus(run.policy, run.node)
        return WaitReason(obstacle, blocking=True) if obstacle else Outcome()

    subjects = [Subject(WORKLOAD_KINDS[each.kind], name=each.name) for each in workloads]
    poll = QUERY_INTERVAL if run.policy.prometheus_query else None
    return await run.wait(observe, *subjects, limit=lambda policy: policy.ready_timeout, poll=poll)


async def _return_to_service(run: NodeRun, baseline: Baseline, before: NodeBaseline | None) -> Outcome:
    """The write names the version of the Node that was judged. If that is outdated, it is judged again."""
    uid = run.plan.owner.uid
    last = _last(run, OnNode, HealthGate)
    had_gate = last is not None and isinstance(run.stage.steps[last], HealthGate)
    waived = had_gate and last in run.node_state.skipped
    while run.node_object:
        # The gate may lie far back, so the Node is looked at again. That costs no request.
        is_due = not had_gate or (not waived and await unhealthy(run, run.node_object, before))
        if is_due and (outcome := await _await_health(run, "", baseline, before)).result != "done":
            return outcome
        patch = nodes.back_in_service(run.node_object, uid)
        try:
            return Outcome() if run.saw(await run.cluster.kube.patch(NODE, run.node_object, patch)) else run.gone()
        except KubeError as error:
            if error.code != 409:
                raise
        await run.read_node()
    return run.gone()


async def _down_for_other_nodes(run: NodeRun, workload: Workload, current: Json, baseline: Baseline) -> int:
    """How many of the workload's pods later drains took down. Those nodes wait for them, so this one need not."""
    if (run.policy.limit(len(run.stage.nodes)) or 1) == 1:
        return 0
    progress = progress_of(await run.record.as_it_stands(run.node_state) or {})
    if not (drained := progress and progress.data.get(DRAINED_AT)):
        return 0
    selector = LabelSelector.model_validate(current["spec"]["selector"])
    pods = await run.cluster.kube.list(POD, workload.namespace, labels=str(selector))
    after = datetime.fromisoformat(drained) + _TO_REPLACE_A_POD
    return health.disrupted_later(pods, workload.kind, after, baseline.pods)


def health_checks_of(run: NodeRun, *, returned: bool) -> list[PlannedCheck]:
    """No check applies while the plan keeps the node drained, since the drain may be why it fails."""
    checks = [check for check in run.plan.health_checks if check.guards(run.node)]
    if not checks or run.stage.non_disruptive:
        return []
    behind = [*takewhile(lambda stage: stage is not run.stage, run.plan.stages), *([run.stage] if returned else [])]
    return [] if run.node in run.plan.but(stages=behind).left_cordoned() else checks


async def failing_health_check(run: NodeRun, checks: list[PlannedCheck]) -> WaitReason | None:
    for check in checks:
        finding = await judge(run.cluster.kube, check.spec, run.node)
        here = f"{check.name}/{run.node}"
        if finding is None:
            continue
        despite = f"HealthCheck {check.name} does not hold"
        if not (await run.overridden("health", check.name, despite) or await run.overridden("health", here, despite)):
            advice = f"{finding.fix} Or, to go on with this node regardless, run: {run.how_to_override('health', here)}"
            return WaitReason(f"HealthCheck {check.name} to hold: {finding.what}", blocking=True, advice=advice)
    return None


async def await_health_checks(run: NodeRun) -> Outcome:
    """A status may lag behind what it describes, so a check can ask to be seen holding for a while."""
    checks = health_checks_of(run, returned=True)
    if not checks:
        return Outcome(result="skipped", output="Not for this node.")
    longest = max(check.spec.stable_for for check in checks)
    held: dict[str, tuple[SoakClock, int]] = {}

    async def observe() -> WaitReason | Outcome:
        reasons = []
        for check in checks:
            clock, seconds = held.pop(check.name, (SoakClock(), 0))
            if reason := await failing_health_check(run, [check]):
                reasons.append(reason)
                continue
            wanted = check.spec.stable_for
            seconds = clock.saw_healthy(seconds, wanted)
            held[check.name] = clock, seconds
            if seconds < wanted.total_seconds() and not check.is_overridden(run.node, run.policy.override):
                reasons.append(WaitReason(f"HealthCheck {check.name} to keep holding for {format_duration(wanted)}"))
        return max(reasons, key=lambda reason: reason.blocking) if reasons else Outcome()

    poll = min([QUERY_INTERVAL, *(look_interval(check.spec.stable_for) for check in checks if check.spec.stable_for)])
    return await run.wait(observe, limit=lambda policy: policy.ready_timeout + longest, poll=poll)


async def ask_prometheus(policy: Policy, node: str) -> str:
    """What the query holds against the node. `$node` in it stands for the node's name."""
    if not policy.prometheus_query:
        return ""
    params = {"query": policy.prometheus_query.replace("$node", node)}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10)) as session,
            session.get(f"{policy.prometheus_url}/api/v1/query", params=params, allow_redirects=False) as response,
        ):
            return health.query_obstacle(await response.json(content_type=None))
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        return f"Prometheus at {policy.prometheus_url} to answer the query ({type(error).__name__})"


def _last(run: NodeRun, *types: type[StepType]) -> int | None:
    """The index of the latest step of these types that is behind the node."""
    behind = enumerate(run.stage.steps[: run.node_state.step])
    return max((index for index, step in behind if isinstance(step, types)), default=None)


async def _baselines(run: NodeRun) -> tuple[Baseline, NodeBaseline | None]:
    """The workloads before the drain, and the node before its lock. Only earlier steps write these."""
    progress = progress_of(await run.record.as_it_stands(run.node_state) or {})
    return (progress.baseline or Baseline(), progress.before) if progress else (Baseline(), None)


async def _daemon_sets(run: NodeRun, baseline: Baseline) -> str:
    if not baseline.daemon_sets:
        return ""
    ready = health.ready_daemon_sets(await run.cluster.kube.list(POD, fields=pods_on(run.node).fields))
    existing = await run.cluster.waits.marks(DAEMON_SETS)
    obstacle = health.daemon_set_obstacle(
        each for each in baseline.daemon_sets if each in existing and each not in ready
    )
    return "" if obstacle and await run.overridden("node", run.node, f"{run.node} waits for {obstacle}") else obstacle
