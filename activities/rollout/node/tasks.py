"""Having a node's agent perform an action, and waiting for it however the rollout is steered meanwhile."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from slipway_operator.activities.rollout.engine import keep
from slipway_operator.activities.rollout.node.agents import NODE_PRESENCE, Absence
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason, now
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NODE_TASK, NodeTaskSpec, NodeTaskStatus, new_task, task_status
from slipway_operator.core.objects import digest, full_name
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Outcome
from slipway_operator.core.steps import OnNode
from slipway_operator.kube.errors import KubeError

UNCLAIMED = Outcome(result="stopped", message="no agent took the task in time")
_UNSEEN = object()
_BETWEEN_REMINDERS = 3.0
_EARLY_CHECK_HOLDS_FOR = timedelta(seconds=3)


async def run_on_node(run: NodeRun, step: OnNode, *, purpose: str = "") -> Outcome:
    """A task that an agent has claimed always runs to its end. `purpose` tells apart several tasks of one step."""
    return await TaskRun(run, await task_for(run, step, purpose), step.title).perform()


async def task_for(run: NodeRun, step: OnNode, purpose: str = "") -> Json:
    owner = run.plan.owner
    step = await run.engine.driver(owner).adjust(run, step)
    spec = NodeTaskSpec(
        node_name=run.node,
        action=step.action,
        arguments=step.arguments,
        step=f"{owner.uid}-{digest([run.stage.name, run.node, purpose], 10)}-{run.node_state.step}",
        attempt=run.node_state.attempt,
        concurrent=run.stage.non_disruptive or _abandons_commands(run),
    )
    return new_task(spec, owner.uid, run.engine.context.namespace)


async def check_idle_early(run: NodeRun) -> None:
    """Ask without waiting, so that the answer is there when the step that follows at once calls `check_idle`."""
    task = run.agents.idle_check(run.node, concurrent=_abandons_commands(run))
    with suppress(KubeError):
        await run.cluster.kube.create(NODE_TASK, task)
        keep(run.engine.early_checks, (run.plan.owner.uid, run.node), (task, now()))


async def check_idle(run: NodeRun) -> Outcome:
    """Done means that the agent runs and that no command does. Any ending shows that, even an older agent's refusal.

    UNCLAIMED means that the overrides have changed, and that the check may no longer be wanted.
    """
    task = run.agents.idle_check(run.node, concurrent=_abandons_commands(run))
    early, asked = run.engine.early_checks.pop((run.plan.owner.uid, run.node), (task, None))
    sent = bool(
        asked and now() - asked < _EARLY_CHECK_HOLDS_FOR and early["spec"]["concurrent"] == task["spec"]["concurrent"]
    )
    asking = TaskRun(run, early if sent else task, "", starts_nothing=True, sent=sent)
    outcome = await asking.perform()
    return Outcome() if asking.status.ended else outcome


def _abandons_commands(run: NodeRun) -> bool:
    return f"command/{run.node}" in run.policy.override


class TaskRun:
    """One task, from its creation to its end. It keeps the run's `busy` true to what has been seen."""

    def __init__(
        self,
        run: NodeRun,
        task: Json,
        title: str,
        *,
        starts_nothing: bool = False,
        claim_within: timedelta | None = None,
        sent: bool = False,
    ) -> None:
        self._run, self._kube, self._task, self._title = run, run.cluster.kube, task, title
        self._starts_nothing = starts_nothing
        self._claim_by = now() + claim_within if claim_within else None
        self.ref = Ref.to(NODE_TASK, task)
        self.status = NodeTaskStatus()
        self._was_busy = run.node_state.busy
        self._overrides = run.policy.override
        self._created = sent
        self._watched: object = _UNSEEN
        self._just_heard = sent
        self._news = asyncio.Event()
        self._absence: Absence | None = None

    async def perform(self) -> Outcome:
        """UNCLAIMED means that the task was withdrawn since what it was created on is stale."""
        run, agents = self._run, self._run.agents
        subjects = (agents.tasks._replace(name=self.ref.name), agents.subject, NODE_PRESENCE._replace(name=run.node))
        reminding = asyncio.create_task(self._remind_while_unclaimed())
        try:
            outcome = await run.wait(
                self._observe,
                *subjects,
                limit=self._limit,
                interruptible=False,
                prompt=self._news,
                only_watches=self._has_news,
            )
        finally:
            reminding.cancel()
        if outcome.result != "failed" or self.status.ended or await run.read_node() is None:
            return outcome
        task = await self._kube.read(self.ref)
        if task and task_status(task).ended:
            return self._ended(task_status(task))
        if task and await self._withdraw(task):
            if self.status.message or self._absence:
                return outcome
            return Outcome.failure(f"{outcome.message}: {(await agents.why_absent(run.node)).text}")
        return Outcome.failure(
            f"{outcome.message}. It was not stopped, and the node stays locked until it ends; "
            "a retry waits for it and does not repeat a success"
        )

    def _limit(self, policy: Policy) -> timedelta:
        heard = self.status.phase != "Pending" or self.status.message
        return policy.command_timeout if heard else policy.agent_timeout

    async def _has_news(self) -> bool:
        """Whether the watch has just told of the task. The next look then has nothing to read or to write."""
        marks = await self._run.cluster.waits.marks(self._run.agents.tasks)
        before, self._watched = self._watched, marks.get(full_name(self._task), _UNSEEN)
        waits_its_turn = isinstance(self._watched, NodeTaskStatus) and self._watched.phase == "Pending"
        self._just_heard = self._created and self._watched not in (before, _UNSEEN) and not waits_its_turn
        return self._just_heard

    async def _observe(self) -> WaitReason | Outcome:
        run, just_heard = self._run, self._just_heard
        self._just_heard = False
        if (seen := await run.agents.seen(self.ref)) and seen.ended:
            return self._ended(seen)
        if seen and seen.phase == "Running" and self._created:
            self.status = seen
        elif (not just_heard or run.controls.stop or self._is_stale()) and (outcome := await self._read_or_create()):
            return outcome
        known = (await run.agents.presences()).get(run.node)
        if (known is None or known.uid != run.node_ref.uid) and await run.read_node() is None:
            return run.gone()
        await run.agents.start([run.node])
        return self._reason()

    async def _read_or_create(self) -> Outcome | None:
        run, stop = self._run, self._run.controls.stop
        task = await self._kube.read(self.ref) if self._created or stop else None
        # A task that has vanished may have been claimed, and its command outlives it.
        self._was_busy = self._was_busy or (task is None and self._created and not self._starts_nothing)
        if task is None and stop:
            run.set_busy(self._was_busy)
            return Outcome(result="stopped")
        run.set_busy(self._was_busy or not self._starts_nothing)
        task = task or await self._kube.ensure(NODE_TASK, self._task)
        self._created = True
        self.status = task_status(task)
        if self.status.ended:
            return self._ended(self.status)
        if (stop or self._is_stale()) and await self._withdraw(task):
            return Outcome(result="stopped") if stop else UNCLAIMED
        return None

    def _is_stale(self) -> bool:
        if self._claim_by:
            return now() > self._claim_by
        return self._starts_nothing and self._run.policy.override != self._overrides

    def _reason(self) -> WaitReason:
        run = self._run
        if self.status.phase == "Running":
            return WaitReason(self.status.message or f'the step "{self._title}" to end')
        absence = f": {self._absence.text}" if self._absence else ""
        if self.status.message or self._was_busy:
            what = self.status.message or f"the agent to say that its last command has ended{absence}"
            advice = f"If it never will, run: {run.how_to_override('command', run.node)}"
            return WaitReason(what, blocking=bool(self.status.message), advice=advice)
        if self._absence and self._absence.cause == "image" and not self._absence.outdated:
            advice = run.engine.context.agents.pull_advice
            return WaitReason(f"the agent to take its task{absence}", blocking=True, advice=advice)
        advice = ""
        if self._absence and self._absence.cause == "no room":
            advice = "Move a pod off the node."
            if any(step.cordons for step in run.stage.steps[run.node_state.step :][:1]):
                advice += f" Or, to drain it first, run: {run.how_to_override('agent', run.node)}"
        return WaitReason(f"the agent to take its task{absence}", advice=advice)

    def _ended(self, status: NodeTaskStatus) -> Outcome:
        self.status = status
        self._run.started = self._run.started or not self._starts_nothing
        self._run.set_busy(self._was_busy and self._task["spec"]["concurrent"])
        told = status.model_dump(include={"message", "exit_code", "output"}, by_alias=False)
        result = "done" if status.phase == "Succeeded" else "failed"
        return Outcome.model_validate({**told, "result": result, "data": status.result})

    async def _withdraw(self, task: Json) -> bool:
        withdrawn = task_status(task).phase == "Pending" and await self._kube.withdraw(NODE_TASK, task)
        if withdrawn:
            self._run.set_busy(self._was_busy)
        return withdrawn

    async def _remind_while_unclaimed(self) -> None:
        """A task that nobody takes causes no event, so this prompts the wait to look again."""
        run, began = self._run, now()
        while True:
            await asyncio.sleep(_BETWEEN_REMINDERS + (now() - began).total_seconds() / 10)
            if self.status.phase != "Pending":
                continue  # It may be deleted, and made anew.
            with suppress(KubeError):
                self._absence = None if self.status.message else await run.agents.why_absent(run.node)
                if self._absence:
                    await run.agents.mend(run.node, self._absence)
            self._news.set()
