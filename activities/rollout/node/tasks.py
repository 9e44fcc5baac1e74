"""Having a node's agent perform an action, and waiting for it however the rollout is steered meanwhile."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from slipway_operator.activities.rollout.engine import keep
from slipway_operator.activities.rollout.node.agents import Task
from slipway_operator.activities.rollout.node.run import GIVEN_UP, MAY_STILL_RUN, NodeRun, WaitReason, now
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NodeTaskSpec, NodeTaskStatus
from slipway_operator.core.objects import digest
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import OnNode
from slipway_operator.kube.errors import KubeError

UNCLAIMED = Outcome(result="stopped", message="no agent took the task in time")
_BETWEEN_REMINDERS = 3.0
_EARLY_CHECK_HOLDS_FOR = timedelta(seconds=3)


async def run_on_node(run: NodeRun, step: OnNode, *, purpose: str = "", mends: bool = False) -> Outcome:
    """A task that an agent has claimed always runs to its end. `purpose` tells apart several tasks of one step.

    One that `mends` what its step has broken is sent even after a stop.
    """
    outcome = UNCLAIMED
    while outcome is UNCLAIMED:
        outcome = await TaskRun(run, await task_for(run, step, purpose), step.title, mends=mends).perform()
    return outcome


async def task_for(run: NodeRun, step: OnNode, purpose: str = "") -> Task:
    uid = run.plan.owner.uid
    step = await run.engine.driver(run.plan.owner).adjust(run, step)
    # The journal would answer a check that is repeated with what it found the first time.
    purpose += "again" if run.node_state.prepared_at and run.node_state.step < run.stage.ahead else ""
    name = f"{uid}-{digest([run.stage.name, run.node, purpose], 10)}-{run.node_state.step}"
    spec = NodeTaskSpec(
        node_name=run.node,
        action=step.action,
        arguments=step.arguments,
        step=name,
        attempt=run.node_state.attempt,
        concurrent=run.stage.non_disruptive or run.abandons_commands,
    )
    return Task(run.agents, spec)


async def check_idle_early(run: NodeRun) -> None:
    """Ask without waiting, so that the answer is there when the step that follows at once calls `check_idle`."""
    task = Task.idle_check(run.agents, run.node, concurrent=run.abandons_commands)
    with suppress(KubeError):
        await task.send()
        keep(run.engine.early_checks, (run.plan.owner.uid, run.node), (task, now()))


async def check_idle(run: NodeRun) -> Outcome:
    """Done means that the agent runs and that no command does. Any ending shows that, even an older agent's refusal.

    UNCLAIMED means that the overrides have changed, and that the check may no longer be wanted.
    """
    task = Task.idle_check(run.agents, run.node, concurrent=run.abandons_commands)
    early, asked = run.engine.early_checks.pop((run.plan.owner.uid, run.node), (task, None))
    if asked and now() - asked < _EARLY_CHECK_HOLDS_FOR and early.spec.concurrent == task.spec.concurrent:
        task = early
    outcome = await TaskRun(run, task, "", starts_nothing=True).perform()
    return Outcome() if task.status.ended else outcome


class TaskRun:
    """A step's wait for a task, with its deadlines. It keeps the run's `busy` true to what has been seen."""

    def __init__(
        self,
        run: NodeRun,
        task: Task,
        title: str,
        *,
        starts_nothing: bool = False,
        mends: bool = False,
        claim_within: timedelta | None = None,
    ) -> None:
        self._run = run
        self._task = task
        self._title = title
        self._starts_nothing = starts_nothing
        self._mends = mends
        self._claim_by = now() + claim_within if claim_within else None
        self._was_busy = run.node_state.busy
        self._overrides = run.policy.override
        self._watched: NodeTaskStatus | None = None
        self._just_heard = task.sent
        self._reminder = asyncio.Event()

    async def perform(self) -> Outcome:
        """UNCLAIMED means that the task was withdrawn, since the checks on which it was created are stale."""
        run = self._run
        task = self._task
        reminding = asyncio.create_task(self._remind_while_unclaimed())
        try:
            outcome = await run.wait(
                self._observe,
                *task.subjects,
                limit=lambda policy: policy.agent_timeout if task.is_unheard else policy.command_timeout,
                interruptible=False,
                prompt=self._reminder,
                only_watches=self._has_news,
            )
        finally:
            reminding.cancel()
        if outcome is GIVEN_UP and task.status.phase == "Pending":
            return await self.perform()  # Its withdrawal met a write of the agent's, and is tried again.
        if outcome.result != "failed" or outcome is GIVEN_UP or task.status.ended or await run.read_node() is None:
            return outcome
        return await self._timed_out(outcome)

    async def _timed_out(self, outcome: Outcome) -> Outcome:
        task = self._task
        stored = await task.read()
        if task.status.ended:
            return self._ended()
        if stored and await self._withdraw(stored):
            if task.status.message or task.absence:
                return outcome
            return outcome.adding(f": {(await self._run.agents.why_absent(self._run.node)).text}")
        return outcome.adding(
            ". It was not stopped, and the node stays locked until it ends; "
            "a retry waits for it and does not repeat a success"
        )

    async def _has_news(self) -> bool:
        """Whether the watch has just told of the task. The next look then has nothing to read or to write."""
        before = self._watched
        self._watched = seen = await self._task.watched()
        waits_its_turn = seen and seen.phase == "Pending" and seen.message
        self._just_heard = self._task.sent and seen not in (before, None) and not waits_its_turn
        return self._just_heard

    async def _observe(self) -> WaitReason | Outcome:
        run = self._run
        task = self._task
        must_read = not self._just_heard or run.controls.stop or self._is_stale()
        self._just_heard = False
        seen = await task.watched()
        if seen and (seen.ended or (seen.phase == "Running" and task.sent)):
            task.status = seen
        elif must_read and (outcome := await self._read_or_create()):
            return outcome
        if task.status.ended:
            return self._ended()
        known = (await run.agents.presences()).get(run.node)
        if (known is None or known.uid != run.node_ref.uid) and await run.read_node() is None:
            return run.gone()
        if await run.agents.start([run.node]) and await run.read_node() is None:  # Its label has changed the Node.
            return run.gone()
        return self._reason()

    async def _read_or_create(self) -> Outcome | None:
        run = self._run
        task = self._task
        stop = run.controls.stop and (run.abandons_commands or not self._mends)
        stored = await task.read() if task.sent or stop else None
        if stored is None and task.sent and not self._starts_nothing:
            self._was_busy = True  # A task that has vanished may have been claimed, and its command outlives it.
        if stored is None and stop:
            run.set_busy(self._was_busy)
            return Outcome(result="stopped")
        run.set_busy(self._was_busy or not self._starts_nothing)
        stored = stored or await task.send()
        task.sent = True
        if (stop or self._is_stale()) and await self._withdraw(stored):
            return Outcome(result="stopped") if stop else UNCLAIMED
        # A task that was made without the override shows that it came later, perhaps while no worker ran.
        began_without = task.status.phase == "Running" and not stored["spec"].get("concurrent")
        if began_without and not stop and await run.overridden("command", run.node, MAY_STILL_RUN):
            return GIVEN_UP
        return None

    def _is_stale(self) -> bool:
        return bool(self._claim_by and now() > self._claim_by) or self._run.policy.override != self._overrides

    def _reason(self) -> WaitReason:
        run = self._run
        status = self._task.status
        absence = self._task.absence
        if status.phase == "Running":
            return WaitReason(status.message or f'the step "{self._title}" to end')
        why = f": {absence.text}" if absence else ""
        if status.message or self._was_busy:
            what = status.message or f"the agent to say that its last command has ended{why}"
            advice = f"If it never will, run: {run.how_to_override('command', run.node)}"
            return WaitReason(what, blocking=bool(status.message), advice=advice)
        if absence and absence.cause == "image" and not absence.outdated:
            advice = run.engine.context.agents.pull_advice
            return WaitReason(f"the agent to take its task{why}", blocking=True, advice=advice)
        advice = f"To give up, run: slipway cancel {run.plan.owner.argument}" if absence else ""
        if absence and absence.cause == "no room":
            advice = "Move a pod off the node."
            if any(step.cordons for step in run.stage.steps[run.node_state.step :][:1]):
                advice += f" Or, to drain it first, run: {run.how_to_override('agent', run.node)}"
        return WaitReason(f"the agent to take its task{why}", advice=advice)

    def _ended(self) -> Outcome:
        self._run.started = self._run.started or not self._starts_nothing
        self._run.set_busy(self._was_busy and self._task.spec.concurrent)
        return self._task.outcome

    async def _withdraw(self, stored: Json) -> bool:
        withdrawn = await self._task.withdraw(stored)
        if withdrawn:
            self._run.set_busy(self._was_busy)
        return withdrawn

    async def _remind_while_unclaimed(self) -> None:
        """A task that nobody takes causes no event, so this prompts the wait to look again."""
        run = self._run
        task = self._task
        began = now()
        while True:
            await asyncio.sleep(_BETWEEN_REMINDERS + (now() - began).total_seconds() / 10)
            if task.status.phase != "Pending":
                continue  # A claimed task that is deleted is made anew, and is then pending again.
            with suppress(KubeError):
                task.absence = await run.agents.why_absent(run.node) if task.is_unheard else None
                if task.absence:
                    await run.agents.mend(run.node, task.absence)
            self._reminder.set()
