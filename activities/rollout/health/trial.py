"""Watching a control plane on trial. This is a soak that lasts until a person or the clock commits.

Other rollouts may renew, reboot and reconfigure the control planes meanwhile, after which the count begins anew.
"""

from collections.abc import Sequence

from slipway_operator.activities.rollout.engine import Engine, controls_of
from slipway_operator.activities.rollout.health import gates, quorum
from slipway_operator.activities.rollout.health.soak import Soak, failing_check
from slipway_operator.activities.rollout.node.records import progress_in_wave
from slipway_operator.activities.rollout.node.run import NodeRun, now
from slipway_operator.activities.rollout.payloads import TrialCall, TrialNews
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import POD
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig, digest, is_true, labels_of
from slipway_operator.core.plan import Outline, Plan, Trial
from slipway_operator.core.policy import NO_LIMIT
from slipway_operator.core.schedule import WaveRef, window_wait
from slipway_operator.core.soak import unbroken_run
from slipway_operator.core.text import format_duration, some
from slipway_operator.core.trial import COMPONENTS, CONTROL_PLANE_PODS, emulated, pod_version
from slipway_operator.kube.waits import Subject

_SETTLING = 5
"""Seconds for which the control planes must be well before the count begins. A restart's effects show late."""
_UNSETTLED = "the control planes to settle"
PODS = Subject(POD, quorum.NAMESPACE, labels=CONTROL_PLANE_PODS)

Pods = dict[str, Json]
"""A node's, by component."""


async def watch(engine: Engine, plan: Plan, call: TrialCall) -> TrialNews:
    """Returns when the trial has ended, when there is something else to show, and when the resource has changed."""
    stage = plan.stage(call.stage)
    assert stage.trial
    known = await progress_in_wave(engine.driver(call.owner), plan, call.stage, call.wave)
    if plan.dry_run or not known or not all(each.over for each in known.values()):
        return TrialNews(ending="passed" if plan.dry_run else "failed")
    soak = await Soak.of(engine, plan, stage, known.values(), stage.trial.length or NO_LIMIT)
    # An approval from before a failure must not commit after the retry.
    attempts = sum(each.attempt - 1 for each in known.values())
    token = WaveRef(call.owner, Outline.of(plan), call.stage, call.wave).approval(f"commit-{attempts + 1}")
    watcher = _Watcher(soak, stage.trial, call, token)

    async def look() -> TrialNews | None:
        controls = engine.controls(plan, await engine.read_owner(call.owner))
        if controls.stop or controls.fingerprint != call.fingerprint:
            return call.shown
        news = await watcher.look(controls)
        return news if news != call.shown else None

    news = await soak.runs[0].cluster.waits.until(
        look,
        PODS,
        *soak.subjects,
        deadline=None,
        poll=min(soak.look_interval, gates.QUERY_INTERVAL),
        elsewhere=[(engine.context.home.waits, controls_of(call.owner))],
    )
    return news or call.shown


async def read_pods(run: NodeRun) -> dict[str, Pods]:
    found: dict[str, Pods] = {}
    for pod in await run.cluster.kube.list(POD, PODS.namespace, labels=PODS.labels):
        found.setdefault(pod["spec"].get("nodeName", ""), {})[labels_of(pod)["component"]] = pod
    return found


def off_trial(pods: Pods, release: str) -> list[str]:
    return [name for name, pod in pods.items() if not emulated(pod) or str(pod_version(pod)) != release]


def unready(pods: Pods) -> list[str]:
    return [name for name in COMPONENTS if not is_true(pods.get(name, {}), "Ready")]


class _Watcher:
    def __init__(self, soak: Soak, trial: Trial, call: TrialCall, token: str) -> None:
        self._soak = soak
        self._trial = trial
        self._call = call
        self._token = token
        self._has_looked = False
        self._unsettled_since = now()
        self._well_since = now()

    async def look(self, controls: Controls) -> TrialNews:
        soak = self._soak
        first = soak.runs[0]
        await soak.refresh()
        runs = [run for run in soak.runs if not controls.policy.gives_up_on(run.node)]
        pods = await read_pods(first)
        faults = {run.node: await self._fault(run, pods.get(run.node, {})) for run in runs}
        marks = {run.node: _mark(run.node_object or {}, pods.get(run.node, {})) for run in runs}
        checks = [] if any(faults.values()) else [(run, await self._failing_check(run, runs)) for run in runs]
        # These are read last, so that whoever caused what was seen still holds a lock.
        holders = await first.locks.held_by_others()
        if at_work := [holders[node] for node in first.stage.nodes if node in holders]:
            await self._begin_anew()
            return self._waiting(f"{at_work[0]} to finish with the control planes")
        # A boot or a new manifest that nobody saw may have been another rollout's work. A crash was not.
        is_same = marks.keys() == soak.began_with.keys() and (self._has_looked or _same_pods(marks, soak.began_with))
        if soak.began_with and not is_same:
            await self._begin_anew()
        self._has_looked = True
        for run in runs:
            if left := off_trial(pods.get(run.node, {}), self._trial.release):
                return await self._fail(run, f"{some(left)} there is not on trial at {self._trial.release}")
            if soak.began_with.get(run.node, marks[run.node]) != marks[run.node]:
                faults[run.node] = faults[run.node] or "it was not Ready for a while, booted, or restarted a component"
        found = [(run, fault) for run, fault in (*((run, faults[run.node]) for run in runs), *checks) if fault]
        if holders and not any(faults.values()) and found:
            soak.interrupt()
            return self._waiting(f"{next(iter(holders.values()))} to finish, since a health check does not hold")
        if found and (soak.began_with or now() - self._unsettled_since > controls.policy.ready_timeout):
            return await self._fail(*found[0])
        if not soak.began_with and not self._has_settled(is_well=not found):
            return self._waiting(_UNSETTLED)
        has_lasted = await soak.count(marks)
        return await self._verdict(controls) if has_lasted or self._is_approved else self._waiting(self._goal)

    async def _fault(self, run: NodeRun, pods: Pods) -> str:
        if (node := await run.read_node()) is None:
            return "it has left the cluster, or was replaced"
        if unwell := await gates.unhealthy(run, node, self._soak.before[run.node]):
            return f"it needs {unwell}"
        return f"{some(down)} there is not ready" if (down := unready(pods)) else ""

    async def _failing_check(self, run: NodeRun, runs: Sequence[NodeRun]) -> str:
        """The control plane serves every node, so a HealthCheck of other nodes counts too, unless it names them."""
        own = gates.health_checks_of(run, returned=True)
        others = [each for each in run.plan.health_checks if each not in own and not each.spec.names_the_node]
        obstacle = await failing_check(run, own + (others if run is runs[0] else []))
        return obstacle and f"it needs {obstacle}"

    def _has_settled(self, *, is_well: bool) -> bool:
        self._well_since = self._well_since if is_well else now()
        return (now() - self._well_since).total_seconds() >= _SETTLING

    async def _begin_anew(self) -> None:
        self._unsettled_since = self._well_since = now()
        await self._soak.void()

    async def _verdict(self, controls: Controls) -> TrialNews:
        """The trial goes on being watched for as long as anything would hold the commit back."""
        run = self._soak.runs[0]
        reason = (
            ("resume" if controls.paused else "")
            or ("valid options" if controls.problem else "")
            or ("" if controls.window_open else window_wait(controls))
            or await run.engine.driver(run.plan.owner).holds_commit()
        )
        return TrialNews(reason=reason) if reason else TrialNews(ending="passed")

    async def _fail(self, run: NodeRun, fault: str) -> TrialNews:
        await self._soak.void()
        await self._soak.fail(run, fault, "the trial")
        return TrialNews(ending="failed")

    def _waiting(self, reason: str) -> TrialNews:
        return TrialNews(reason=reason, token="" if self._is_approved else self._token)

    @property
    def _is_approved(self) -> bool:
        return self._token in self._call.approved

    @property
    def _goal(self) -> str:
        if self._is_approved:
            return _UNSETTLED
        commit = f"approval of the commit to {self._trial.release}"
        return (
            f"{format_duration(self._trial.length)} of health on trial, or {commit}" if self._trial.length else commit
        )


def _mark(node: Json, pods: Pods) -> str:
    """Which boot and which manifests these are, and then how they have fared."""
    if not node:
        return "/"
    manifests = [annotations_of(pods[name]).get("kubernetes.io/config.hash") for name in sorted(pods)]
    states = (each for name in sorted(pods) for each in dig(pods[name], "status", "containerStatuses", default=[]))
    same = digest([dig(node, "status", "nodeInfo", "bootID"), manifests], 8)
    return f"{same}/{digest([unbroken_run(node), [each['restartCount'] for each in states]], 8)}"


def _same_pods(marks: dict[str, str], before: dict[str, str]) -> bool:
    return all(mark.partition("/")[0] == before[node].partition("/")[0] for node, mark in marks.items())
