"""Undoing the hooks that are still open when a rollout ends. It needs neither plan nor records, which may be gone.

A failure has no record to go on, so it is shown on the resource, and the activity waits for the answer.
"""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.rollout.engine import Engine, controls_of
from slipway_operator.activities.rollout.hooks.commands import Attempt, OpenHook, OpenHooks
from slipway_operator.activities.rollout.hooks.jobs import HOOK, is_running
from slipway_operator.activities.rollout.hooks.sharing import SharedHooks
from slipway_operator.activities.rollout.node.agents import Agents
from slipway_operator.activities.rollout.node.locks import Locks
from slipway_operator.activities.rollout.node.run import record_override
from slipway_operator.core.commands import HookCommand
from slipway_operator.core.controls import Controls, how_to_override, overrides_of
from slipway_operator.core.decisions import PLAN_TOKEN
from slipway_operator.core.kinds import JOB, ClusterRef, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import OWNER_UID, digest, full_name
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import Outcome
from slipway_operator.core.status import Question, fingerprint
from slipway_operator.core.text import format_duration, printable, some
from slipway_operator.kube.waits import Subject

Tell = Callable[[Json, str, str, list[Question]], Awaitable[None]]
"""Given the resource, what is waited for, the message, and the question if a command has failed."""


class HookUndoing:
    def __init__(self, engine: Engine, owner: Ref, plan: Plan | None, cluster: Cluster, tell: Tell) -> None:
        self._engine = engine
        self._owner = owner
        self._plan = plan
        self._cluster = cluster
        self._tell = tell
        self._agents = Agents(engine.context, cluster, owner)
        self._open = OpenHooks(engine.context, owner)

    async def undo(self, place: ClusterRef | None, *, succeeded: bool) -> list[OpenHook]:
        """Call it once the nodes are idle. Returns the hooks that are not undone."""
        shared = SharedHooks(Locks(self._engine.context, self._cluster, self._owner), place)
        planned = {hook.name: hook for hook in self._plan.once} if self._plan else {}
        hooks = await self._open.innermost_first()
        opened = {hook.name for hook in hooks if not hook.stage}
        # One whose `before` never ran here may still be the last one out.
        for name in sorted(await shared.in_use() - opened if planned or not self._plan else (), reverse=True):
            hooks.append(OpenHook.once(planned[name]) if name in planned else OpenHook(name=name, node=""))
        if hooks:
            await self._await_jobs()
        left = []
        for hook in hooks:
            is_due = hook.had_before
            if is_due and not hook.stage:
                ran_its_course = succeeded and hook.name in planned and not planned[hook.name].after
                is_due = await shared.leave(hook.name, ran_before=hook.name in opened) and not ran_its_course
            is_left = is_due and not (hook.undo and await self._run(hook))
            if is_left:
                await self._open.open(hook)
                left.append(hook)
            if not hook.stage:
                await shared.close(hook.name)
            if not is_left:
                await self._open.close(hook)
        return left

    async def remove_jobs(self) -> None:
        for job in await self._jobs():
            await self._cluster.kube.delete(Ref.to(JOB, job))

    async def _await_jobs(self) -> None:
        """An undo must not overtake its `before`. Kubernetes ends each Job at its deadline."""

        told = ""

        async def ended() -> bool:
            nonlocal told
            running = some(full_name(job) for job in await self._jobs() if is_running(job))
            owner = await self._engine.kube.read(self._owner) if running else None
            if owner and told != (news := running + fingerprint(owner)):
                told = news
                advice = f"If it never will, delete it: kubectl --namespace {namespace} delete job NAME"
                await self._tell(owner, f"Job {running} to end", f"Waiting for Job {running} to end.\n{advice}", [])
            return not running

        namespace = self._engine.context.namespace
        home = (self._engine.context.home.waits, controls_of(self._owner))
        await self._cluster.waits.until(ended, Subject(JOB, namespace, labels=HOOK), deadline=None, elsewhere=[home])

    async def _jobs(self) -> list[Json]:
        labels = f"{HOOK},{OWNER_UID}={self._owner.uid}"
        return await self._cluster.kube.list(JOB, self._engine.context.namespace, labels=labels)

    async def _run(self, hook: OpenHook) -> bool:
        for index, command in enumerate(hook.undo):
            if await self._until_answered(hook, command, [hook.stage, hook.node, ["undo", hook.name, index]]) != "done":
                return False
        return True

    async def _until_answered(self, hook: OpenHook, command: HookCommand, key: object) -> str:
        """`done`, or `skipped` when it cannot succeed and nobody is to be asked."""
        seal = f"{PLAN_TOKEN}hook-{digest([self._owner.uid, key], 8)}/"
        title = f"hook {hook}: {command.name}"
        hosts = None if hook.stage else [hook.node, *hook.stand_ins]
        policy = self._engine.controls(self._plan, None).policy
        attempt = Attempt(self._agents, command, hook.node, key, 0, policy, hosts)
        began = datetime.now(UTC)
        told = ""

        async def check() -> str | None:
            nonlocal attempt, began, told
            owner = await self._engine.kube.read(self._owner)
            controls = self._engine.controls(self._plan, owner)
            if f"hook/{hook.name}" in overrides_of(owner):
                await attempt.observe(stop=True)
                await record_override(self._engine, self._owner, "hook", hook.name, f"{title} has not succeeded")
                return "skipped"
            if (number := _attempt_asked_for(owner, seal)) != attempt.attempt:
                attempt = Attempt(self._agents, command, hook.node, key, number, controls.policy, hosts)
                began = datetime.now(UTC)
            seen = await attempt.observe()
            if isinstance(seen, str) and (outage := await self._agents.outage_of(attempt.host)):
                seen = f"{seen}. {outage.removesuffix('.')}"
            if isinstance(seen, str) and datetime.now(UTC) - began > (limit := controls.policy.command_timeout):
                seen = Outcome.failure(f"timed out after {format_duration(limit)}, waiting for {seen}")
            if isinstance(seen, Outcome) and (seen.result != "failed" or owner is None):
                return "done" if seen.result == "done" else "skipped"
            if owner and told != (now_told := digest([str(seen), number, controls.fingerprint])):
                told = now_told
                await self._show(owner, hook, title, seen, f"{seal}{number + 1}")
            return None

        home = (self._engine.context.home.waits, controls_of(self._owner))
        subjects = [each._replace(name="") for each in attempt.subjects]  # Each attempt's task has another name.
        return await self._cluster.waits.until(check, *subjects, deadline=None, poll=30, elsewhere=[home]) or ""

    async def _show(self, owner: Json, hook: OpenHook, title: str, seen: Outcome | str, token: str) -> None:
        override = how_to_override(self._owner, overrides_of(owner), "hook", hook.name)
        without = f"to go on without this hook, run: {override}"
        if isinstance(seen, str):
            await self._tell(owner, title, f"{title}: waiting for {seen}.\nIf it never comes, {without}", [])
            return
        lines = [f"{title} failed: {seen.message}", *(f"  {line}" for line in seen.output.splitlines())]
        lines += [f"Fix the cause, then run: slipway retry {self._owner.argument}", f"Or, {without}"]
        await self._tell(owner, "a retry", printable("\n".join(lines)), [Question(answer="retry", token=token)])


def _attempt_asked_for(owner: Json | None, seal: str) -> int:
    """A retry's token ends in the number of the attempt that it asks for."""
    numbers = [token.removeprefix(seal) for token in Controls.of(owner).retry if token.startswith(seal)]
    return max((int(number) for number in numbers if number.isdecimal() and len(number) < 6), default=1)
