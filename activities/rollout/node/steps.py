"""One activity for each type of step, and what must hold at the moment before a step disturbs a node."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from slipway_operator.activities.rollout.engine import Engine
from slipway_operator.activities.rollout.health import gates
from slipway_operator.activities.rollout.hooks.steps import is_for, run_job, within_hook
from slipway_operator.activities.rollout.node import drain
from slipway_operator.activities.rollout.node.drain import keep_drained, pods_on, was_drained
from slipway_operator.activities.rollout.node.guards import await_idle, await_quorum
from slipway_operator.activities.rollout.node.lifecycle import record_end
from slipway_operator.activities.rollout.node.parent import await_parent
from slipway_operator.activities.rollout.node.run import BY_THE_WATCH, NodeRun, WaitReason, now, open_run
from slipway_operator.activities.rollout.node.tasks import UNCLAIMED, TaskRun, check_idle, task_for
from slipway_operator.activities.rollout.payloads import STEP_FAILED, NodeCall, StepResult
from slipway_operator.activities.rollout.plan.endless_drains import volumes_of
from slipway_operator.activities.rollout.visit.steps import in_worker, within_visit
from slipway_operator.core import nodes
from slipway_operator.core.commands import on_node
from slipway_operator.core.drain import attached_volumes
from slipway_operator.core.kinds import POD
from slipway_operator.core.node_task import REBOOT
from slipway_operator.core.progress import NodeState, Outcome
from slipway_operator.core.steps import (
    ApiStep,
    AwaitHealthChecks,
    Drain,
    HealthGate,
    KeepPods,
    OnNode,
    RunJob,
    Step,
    Uncordon,
)
from slipway_operator.core.text import printable, some
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import changes_to

_CHECKS_HOLD_FOR = timedelta(seconds=5)
_MOST_OFFERS = 20
_LONGEST_MESSAGE = 4000
_LOCKING_SERVES = timedelta(seconds=2)


async def before_disruption(run: NodeRun, *, reboot: bool = False) -> Outcome:
    """Call it just before starting something on the node, and never while that runs. Go on only if it is done.

    Whatever was found before a wait is stale after it, so the checks are repeated until all pass at once.
    """
    checks = [await_idle, await_quorum, keep_drained, *([_await_detach] if reboot else []), await_parent]
    while not run.stage.non_disruptive:
        waits = run.waits
        for check in checks:
            if (outcome := await check(run)).result != "done":
                return outcome
        if run.waits == waits:
            break
        if problem := await run.lost_node():
            return problem
    return Outcome()


async def _await_detach(run: NodeRun) -> Outcome:
    """An evicted pod's volume is unmounted and detached only after the pod has gone."""
    kube = run.cluster.kube

    async def observe() -> WaitReason | Outcome:
        if (node := await run.read_node()) is None:
            return run.gone()
        if not attached_volumes(node, []):
            return Outcome()
        staying = await kube.list(POD, fields=pods_on(run.node).fields)
        left = attached_volumes(node, [volume for pod in staying for volume in await volumes_of(kube, pod)])
        if not left or await run.overridden("volumes", run.node, "volumes are still attached"):
            return Outcome()
        advice = f"Check their CSI driver. Or, to reboot regardless, run: {run.how_to_override('volumes', run.node)}"
        return WaitReason(f"its volumes to be detached: {some(left, 3)}", advice=advice)

    if not attached_volumes(run.node_object or {}, []) or not await was_drained(run):
        return Outcome()
    return await run.wait(observe, changes_to(run.node_ref), limit=lambda policy: policy.detach_timeout)


async def run_on_node(run: NodeRun, step: OnNode) -> Outcome:
    fitted = on_node(step, run.node)
    if fitted is None:
        return Outcome(result="skipped", output="Not for this node.")
    begun = run.node_state.busy and await (await task_for(run, fitted)).read()
    for _ in range(_MOST_OFFERS):
        if not begun and (checked := await before_disruption(run, reboot=step.action == REBOOT)).result != "done":
            return checked
        begun = False
        outcome = await TaskRun(run, await task_for(run, fitted), step.title, claim_within=_CHECKS_HOLD_FOR).perform()
        if outcome is not UNCLAIMED:
            return outcome
        # An agent that came back an hour from now would act on checks that are an hour old.
        if (awaited := await check_idle(run)) is not UNCLAIMED and awaited.result != "done":
            return awaited
        if problem := await run.lost_node():
            return problem
    return Outcome.failure(
        "the agent runs, but is too slow to take its task. Check the load on the node and its pod's log"
    )


async def _run_job(run: NodeRun, step: RunJob) -> Outcome:
    """A Job that relies on the drain gets the checks that a command on the node gets."""
    needs_checks = step.hook and step.hook.drained and is_for(step, run.node) and not run.node_state.busy
    if needs_checks and (checked := await before_disruption(run)).result != "done":
        return checked
    return await run_job(run, step)


class StepActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @activity.defn(name=Drain.activity)
    async def drain(self, call: NodeCall) -> StepResult:
        return await self._perform(call, lambda run, _: drain.drain(run))

    @activity.defn(name=KeepPods.activity)
    async def keep_pods(self, call: NodeCall) -> StepResult:
        return await self._perform(call, lambda run, _: drain.keep_pods(run))

    @activity.defn(name=OnNode.activity)
    async def run_on_node(self, call: NodeCall) -> StepResult:
        async def perform(run: NodeRun, step: OnNode) -> Outcome:
            within = within_hook if step.hook else within_visit
            return await within(run, step, partial(run_on_node, run, step))

        return await self._perform(call, perform)

    @activity.defn(name=RunJob.activity)
    async def run_job(self, call: NodeCall) -> StepResult:
        return await self._perform(call, lambda run, step: within_hook(run, step, partial(_run_job, run, step)))

    @activity.defn(name=HealthGate.activity)
    async def wait_until_healthy(self, call: NodeCall) -> StepResult:
        return await self._perform(call, gates.wait_until_healthy)

    @activity.defn(name=Uncordon.activity)
    async def uncordon(self, call: NodeCall) -> StepResult:
        return await self._perform(call, lambda run, _: gates.uncordon(run))

    @activity.defn(name=AwaitHealthChecks.activity)
    async def await_health_checks(self, call: NodeCall) -> StepResult:
        return await self._perform(call, lambda run, _: gates.await_health_checks(run))

    @activity.defn(name=ApiStep.activity)
    async def api_step(self, call: NodeCall) -> StepResult:
        return await self._perform(call, in_worker)

    async def _perform(self, call: NodeCall, perform: Callable[[NodeRun, Any], Awaitable[Outcome]]) -> StepResult:
        """A failure is raised, so that the Temporal UI shows the step in red."""
        run = await open_run(self._engine, call)
        if run is None:
            return StepResult(outcome=Outcome(result="stopped", busy=True))
        step = run.stage.steps[call.node_state.step]
        is_repeat = activity.info().attempt > 1
        if step.runs_commands and is_repeat:
            run.set_busy(True)
        lost = await _look_before(run, step)
        follows_command = step.runs_commands and run.node_state.busy
        allowed = Outcome() if follows_command else await await_parent(run)
        if run.waits:
            lost = await _look_before(run, step)
        # A pause lets a step that has begun finish.
        if not follows_command and (run.controls.stop if is_repeat else run.controls.holds_back(step)):
            return StepResult(outcome=Outcome(result="held"))
        # A hook that runs once finds another node, if it needs one.
        obstacle = allowed if allowed.result != "done" else None if run.stage.hook else lost
        outcome = obstacle or await perform(run, step)
        outcome = outcome.but(
            message=printable(outcome.message)[:_LONGEST_MESSAGE],
            output=printable(outcome.output)[-_LONGEST_MESSAGE:],
            evicted=sorted(run.evicted),
            busy=run.node_state.busy,
            lost_turn=run.was_stopped,
        )
        if outcome.result == "failed":
            raise ApplicationError(outcome.message, outcome, type=STEP_FAILED, non_retryable=True)
        return await _recorded(run, call.node_state, outcome)


async def _recorded(run: NodeRun, during: NodeState, outcome: Outcome) -> StepResult:
    """Puts a success on the record, unless it can go there with the release. The workflow sees to any other end."""
    is_last = during.step + 1 == (during.ahead or len(run.stage.steps))
    if outcome.result in ("done", "skipped") and not is_last:
        # The API server may be away after a command. That calls for writing again, and not for the step again.
        with suppress(KubeError):
            return StepResult(outcome=outcome, node_state=await record_end(run, during, outcome))
    return StepResult(outcome=outcome)


async def _look_before(run: NodeRun, step: Step) -> Outcome | None:
    """Read the resource, and make sure of the node and its lock.

    A command gets fresh reads of all three. A drain that follows the lock shares the reads that locking has made,
    and a step that only restores the node goes by the watches. Both write the Node on condition that it is unchanged.
    """
    first = run.stage.ahead if run.node_state.prepared_at else 0
    just_locked = isinstance(step, Drain) and run.node_state.step == first and now() - run.since < _LOCKING_SERVES
    age = BY_THE_WATCH if step.restores else _LOCKING_SERVES.total_seconds() if just_locked else 0
    node = run.engine.last_seen.get(run.node_ref, {})
    cordons = just_locked and not nodes.is_cordoned(node)
    uncordons = isinstance(step, Uncordon) and nodes.uncordon(node, run.plan.owner.uid)
    checking = run.lost_node(known=node if cordons or uncordons else None, trust_watch=bool(age))
    _, lost = await asyncio.gather(run.refresh(no_older_than=age), checking)
    return lost
