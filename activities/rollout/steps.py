"""One activity for each type of step. Each first makes sure that the node is still the one planned, and still ours."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from activities.rollout import commands, draining, gates
from activities.rollout.engine import Engine
from activities.rollout.node_hooks import run_job, within_hook
from activities.rollout.node_run import NodeRun, open_run
from activities.rollout.payloads import STEP_FAILED, NodeCall
from resources.rollout.progress import Outcome
from resources.rollout.steps import ApiStep, AwaitHealthChecks, Drain, HealthGate, KeepPods, OnNode, RunJob, Uncordon
from resources.text import printable

_LONGEST_MESSAGE = 4000


class StepActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @activity.defn(name=Drain.activity)
    async def drain(self, call: NodeCall) -> Outcome:
        return await self._perform(call, lambda run, _: draining.drain(run))

    @activity.defn(name=KeepPods.activity)
    async def keep_pods(self, call: NodeCall) -> Outcome:
        return await self._perform(call, lambda run, _: draining.keep_pods(run))

    @activity.defn(name=OnNode.activity)
    async def run_on_node(self, call: NodeCall) -> Outcome:
        return await self._perform(
            call, lambda run, step: within_hook(run, step, partial(commands.run_on_node, run, step))
        )

    @activity.defn(name=RunJob.activity)
    async def run_job(self, call: NodeCall) -> Outcome:
        return await self._perform(call, lambda run, step: within_hook(run, step, partial(run_job, run, step)))

    @activity.defn(name=HealthGate.activity)
    async def wait_until_healthy(self, call: NodeCall) -> Outcome:
        return await self._perform(call, gates.wait_until_healthy)

    @activity.defn(name=Uncordon.activity)
    async def uncordon(self, call: NodeCall) -> Outcome:
        return await self._perform(call, lambda run, _: gates.uncordon(run))

    @activity.defn(name=AwaitHealthChecks.activity)
    async def await_health_checks(self, call: NodeCall) -> Outcome:
        return await self._perform(call, lambda run, _: gates.await_health_checks(run))

    @activity.defn(name=ApiStep.activity)
    async def api_step(self, call: NodeCall) -> Outcome:
        return await self._perform(call, self._engine.driver(call.owner).perform)

    async def _perform(self, call: NodeCall, perform: Callable[[NodeRun, Any], Awaitable[Outcome]]) -> Outcome:
        """A failure is raised, so that the Temporal UI shows the step in red."""
        run = await open_run(self._engine, call, refresh=False)
        if run is None:
            return Outcome(result="stopped", busy=True)
        step = run.stage.steps[call.node_state.step]
        if step.runs_commands and activity.info().attempt > 1:
            run.set_busy(True)
        _, lost = await asyncio.gather(run.refresh(), run.lost_node())
        if run.controls.stop and not step.runs_commands:
            return Outcome(result="stopped")
        outcome = lost or await perform(run, step)
        outcome = outcome.but(
            message=printable(outcome.message)[:_LONGEST_MESSAGE],
            output=printable(outcome.output)[-_LONGEST_MESSAGE:],
            evicted=sorted(run.evicted),
            busy=run.node_state.busy,
        )
        if outcome.result == "failed":
            raise ApplicationError(outcome.message, outcome, type=STEP_FAILED, non_retryable=True)
        return outcome
