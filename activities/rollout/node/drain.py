"""Cordon and drain, through the Eviction API."""

import asyncio
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import takewhile
from typing import NamedTuple, cast

from slipway_operator.activities.rollout.node.guards import await_agent, await_idle, await_quorum
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason, now
from slipway_operator.activities.rollout.plan.stranded_pods import awaited
from slipway_operator.core import nodes
from slipway_operator.core.commands import nodes_for
from slipway_operator.core.drain import covering, daemon_set_of, describe_remaining, held_by, judge
from slipway_operator.core.health import WORKLOAD_KINDS, Baseline, Workload, ready_daemon_sets, ready_replicas
from slipway_operator.core.kinds import BUDGET, DAEMON_SET, DEPLOYMENT, POD, REPLICA_SET
from slipway_operator.core.model import Json
from slipway_operator.core.objects import OWNER_UID, controller_of, full_name, is_true, labels_of, name_of
from slipway_operator.core.plan import Stage
from slipway_operator.core.progress import LogEntry, NodeState, Outcome, progress_of
from slipway_operator.core.status import Event
from slipway_operator.core.steps import OnNode, Step
from slipway_operator.kube import events
from slipway_operator.kube.client import path_of
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

DAEMON_SETS = Subject(DAEMON_SET, mark=bool)
DRAINED_SINCE = "drainedSince"
DRAINED_AT = "drainedAt"
_EVICTION_RETRY = 5.0
_EVICTION_SECONDS = 10
_NO_ANSWER = "cannot be evicted: the call got no answer in time. Check the webhooks on pods/eviction"
_FRESH = timedelta(seconds=10)
_MOST_CORDONS_AGAIN = 3
_TEMPLATE_HASH = "pod-template-hash"


def pods_on(node: str) -> Subject:
    return Subject(POD, fields=f"spec.nodeName={node}")


def _allowance(budget: Json) -> object:
    return budget["metadata"]["generation"], budget.get("status", {}).get("disruptionsAllowed")


async def drain(run: NodeRun) -> Outcome:
    progress = progress_of(await run.record.as_it_stands(run.node_state) or {})
    asks_agent = needs_proof_of_agent(run.stage, run.node_state, progress.log if progress else [])
    for check in [await_idle, *([await_agent] if asks_agent else []), await_quorum]:
        if (outcome := await check(run)).result != "done":
            return outcome
    if now() - run.since > _FRESH and (problem := await run.lost_node()):
        return problem
    outcome = await _Drain(run, run.since).perform()
    times = {DRAINED_SINCE: run.since.isoformat(), DRAINED_AT: now().isoformat()}
    return outcome.but(data=times) if outcome.result == "done" else outcome


async def keep_pods(run: NodeRun) -> Outcome:
    async def observe() -> WaitReason | Outcome:
        present = await _pods_but_agents(run)
        if reasons := awaited(present, run.policy):
            return WaitReason(describe_remaining(reasons), blocking=True)
        await _note_baseline(run, present, [])
        return Outcome()

    return await run.wait(observe, pods_on(run.node), limit=lambda policy: policy.drain_timeout)


def needs_proof_of_agent(stage: Stage, at: NodeState, log: Sequence[LogEntry]) -> bool:
    """Whether a step before the uncordon needs the agent, and the step just done has not shown that it runs."""

    def uses_agent(step: Step) -> bool:
        return isinstance(step, OnNode) and at.node in nodes_for(step, [at.node])

    just_done = [entry.title for entry in log[-1:] if entry.result == "done" and now() - entry.end < _FRESH]
    just_used = any(uses_agent(step) and step.title in just_done for step in stage.steps[: at.step][-1:])
    in_the_drain = takewhile(lambda step: step.cordons is not False, stage.steps[at.step :])
    return not (just_used and at.attempt == 1) and any(map(uses_agent, in_the_drain))


async def was_drained(run: NodeRun) -> datetime | None:
    """When the drain began that the step in hand relies on. Our mark on the node outlasts a person's uncordon."""
    earlier = [index for index, step in enumerate(run.stage.steps[: run.node_state.step]) if step.cordons is not None]
    if earlier and (earlier[-1] in run.node_state.skipped or not run.stage.steps[earlier[-1]].cordons):
        return None
    if not earlier and not nodes.is_held_by(run.node_object or {}, run.plan.owner.uid):
        return None
    progress = progress_of(await run.record.as_it_stands(run.node_state) or {})
    began = progress and progress.data.get(DRAINED_SINCE)
    return datetime.fromisoformat(began) if began else run.since


async def keep_drained(run: NodeRun) -> Outcome:
    began = await was_drained(run)
    return await _Drain(run, began, again=True).perform() if began else Outcome()


class _Ending(NamedTuple):
    """A look that left nothing to do but wait for pods to terminate. Pods go by their uids."""

    at: float
    reason: WaitReason
    terminating: set[str]
    present: set[str]


class _Watched(NamedTuple):
    uid: str
    version: str
    agent_of: str
    """For a pod with the label of Slipway's agents: its namespace."""

    @classmethod
    def of(cls, pod: Json) -> "_Watched":
        meta = pod["metadata"]
        return cls(meta["uid"], meta["resourceVersion"], meta["namespace"] if OWNER_UID in labels_of(pod) else "")


class _Drain:
    def __init__(self, run: NodeRun, began: datetime, *, again: bool = False) -> None:
        self._run = run
        self._began = began
        self._again = again
        self._first = True
        self._baseline: Baseline | None = None
        self._evicted: set[str] = set()
        self._pods = pods_on(run.node)._replace(mark=_Watched.of)
        self._ending: _Ending | None = None
        self._ever_watched: set[str] = set()
        self._by_the_watch: WaitReason | Outcome | None = None

    async def perform(self) -> Outcome:
        run = self._run
        outcome = await run.wait(
            self._observe,
            self._pods,
            Subject(BUDGET, mark=_allowance),
            limit=lambda policy: policy.drain_timeout,
            poll=_EVICTION_RETRY,
            only_watches=self._watch_tells,
        )
        # An earlier try at this activity may have evicted some of those that were there at first.
        at_first = self._baseline.pods if self._baseline and outcome.result == "done" else []
        run.evicted |= {*self._evicted, *at_first}
        return outcome

    async def _watch_tells(self) -> bool:
        """For a while after the last eviction, a watch that has seen the pods is believed when they go."""
        ending = self._ending
        self._by_the_watch = None
        if ending and time.monotonic() - ending.at < _EVICTION_RETRY:
            marks = cast(dict[str, _Watched], await self._run.cluster.waits.marks(self._pods))
            present = {pod.uid for pod in marks.values() if pod.agent_of != self._run.engine.context.namespace}
            self._ever_watched |= present
            if ending.terminating <= self._ever_watched and present <= ending.present:
                self._by_the_watch = ending.reason if present & ending.terminating else Outcome()
        return self._by_the_watch is not None

    async def _observe(self) -> WaitReason | Outcome:
        run = self._run
        if self._by_the_watch:
            return self._by_the_watch
        self._ending = None
        if ending := await self._cordon():
            return ending
        present = await _pods_but_agents(run)
        known = await run.cluster.waits.marks(DAEMON_SETS) if any(map(daemon_set_of, present)) else {}
        judged = [(pod, run.returns.review(pod, judge(pod, run.policy, known, self._began))) for pod in present]
        leaving = [pod for pod, verdict in judged if verdict.action == "evict"]
        if (leaving or (present and not self._again)) and self._baseline is None:
            self._baseline = await _note_baseline(run, present, leaving)
        reasons = {full_name(pod): verdict.reason for pod, verdict in judged if verdict.reason}
        # As in kubectl, one pod that cannot go keeps the others from being disturbed for nothing.
        if any(verdict.action == "refuse" for _, verdict in judged):
            return WaitReason(describe_remaining(reasons), blocking=True)
        run.unanswered = (
            describe_remaining(reasons | dict.fromkeys(map(full_name, leaving), _NO_ANSWER)) if leaving else ""
        )
        refusals = await asyncio.gather(*(_evict(run, pod) for pod in leaving))
        run.unanswered = ""
        for pod, refusal in zip(leaving, refusals, strict=True):
            reasons[full_name(pod)] = refusal or "is terminating"
            if not refusal:
                self._evicted.add(full_name(pod))
                run.returns.note_eviction(pod)
        if not reasons:
            return Outcome()
        reason = WaitReason(describe_remaining(reasons), blocking=any(refusals))
        if not any(refusals):
            uids = {full_name(pod): pod["metadata"]["uid"] for pod in present}
            self._ending = _Ending(time.monotonic(), reason, {uids[name] for name in reasons}, {*uids.values()})
        return reason

    async def _cordon(self) -> Outcome | None:
        """An outcome ends the drain."""
        run = self._run
        first = self._first
        self._first = False
        if (node := run.node_object if first else await run.read_node()) is None:
            return run.gone()
        if not nodes.is_cordoned(node) and (self._again or not first):
            return await _cordon_again(run, node)
        return None if await run.edit_node(nodes.cordon) else run.gone()


async def keep_cordoned(run: NodeRun, node: Json) -> Outcome | None:
    """Take back an uncordon that someone else has made too early. An outcome ends the step."""
    was_lifted = nodes.is_held_by(node, run.plan.owner.uid) and not nodes.is_cordoned(node)
    return await _cordon_again(run, node) if was_lifted else None


async def _cordon_again(run: NodeRun, node: Json) -> Outcome | None:
    if run.cordoned_again == _MOST_CORDONS_AGAIN:
        return Outcome.failure("something keeps uncordoning the node. Find it in the audit log, and stop it")
    run.cordoned_again += 1
    message = f"{run.node} was uncordoned while Slipway held it, and is cordoned again."
    event = Event(reason="Uncordoned", message=message, warning=True, occasion=node["metadata"]["resourceVersion"])
    await events.record(run.engine.kube, run.plan.owner, event)
    return None if await run.edit_node(nodes.cordon) else run.gone()


async def _pods_but_agents(run: NodeRun) -> list[Json]:
    """Agents tolerate everything, and the pod of one whose DaemonSet has just gone is about to follow it."""
    listed = await run.cluster.kube.list(POD, fields=pods_on(run.node).fields)
    home = run.engine.context.namespace
    return [pod for pod in listed if pod["metadata"]["namespace"] != home or OWNER_UID not in labels_of(pod)]


async def _evict(run: NodeRun, pod: Json) -> str:
    """Returns why it was refused. A pod that is gone or replaced counts as evicted."""
    kube = run.cluster.kube
    namespace = pod["metadata"]["namespace"]
    options: Json = {"preconditions": {"uid": pod["metadata"]["uid"]}}
    if run.policy.drain_grace_period is not None:
        options["gracePeriodSeconds"] = int(run.policy.drain_grace_period.total_seconds())
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    try:
        async with asyncio.timeout(_EVICTION_SECONDS + 1):
            path = path_of(POD, namespace, name_of(pod), "eviction")
            limit = {"timeout": f"{_EVICTION_SECONDS}s"}
            await kube.request("POST", path, params=limit, body=eviction | {"deleteOptions": options})
    except TimeoutError:
        return _NO_ANSWER
    except KubeError as error:
        if error.code in (404, 409):
            return ""
        if error.code in (0, 504):  # If the API server itself is away, the next listing says so.
            return _NO_ANSWER
        if error.code not in (400, 403, 422, 429, 500):
            raise
        budgets = covering(pod, await kube.list(BUDGET, namespace))
        if budgets and (len(budgets) > 1 or "disruption budget" in str(error)):
            return held_by(pod, budgets)
        return f"cannot be evicted: {str(error)[:300]}"
    return ""


async def _note_baseline(run: NodeRun, pods: list[Json], leaving: list[Json]) -> Baseline:
    """Notes what is healthy, before the first eviction only, so that a retry does not note a half-drained node."""
    record = await run.record.as_it_stands(run.node_state)
    if (progress := progress_of(record or {})) and progress.baseline:
        return progress.baseline
    controllers = {
        (controller["kind"], pod["metadata"]["namespace"], controller["name"], labels_of(pod).get(_TEMPLATE_HASH, ""))
        for pod in pods
        if (controller := controller_of(pod)) and controller["kind"] in WORKLOAD_KINDS and is_true(pod, "Ready")
    }
    found = await asyncio.gather(*(_workload(run, *controller) for controller in sorted(controllers)))
    baseline = Baseline(
        daemon_sets=sorted(ready_daemon_sets(pods)),
        workloads=list(dict.fromkeys(filter(None, found))),
        pods=sorted(map(full_name, leaving)),
    )
    await run.record.update(lambda noted: noted if noted.baseline else noted.but(baseline=baseline), known=record)
    return baseline


async def _workload(run: NodeRun, kind: str, namespace: str, name: str, template_hash: str = "") -> Workload | None:
    """A Deployment names its ReplicaSets after itself and the hash of their pods' template, which saves a read."""
    is_named_so = kind == REPLICA_SET.name and template_hash and name.endswith(f"-{template_hash}")
    if is_named_so and (found := await _workload(run, DEPLOYMENT.name, namespace, name.rpartition("-")[0])):
        return found
    workload = await run.cluster.kube.get(WORKLOAD_KINDS[kind], name, namespace)
    if workload is None:
        return None
    if (parent := controller_of(workload)) and parent["kind"] == DEPLOYMENT.name:
        return await _workload(run, DEPLOYMENT.name, namespace, parent["name"])
    return Workload(kind=kind, namespace=namespace, name=name, ready=ready_replicas(workload))
