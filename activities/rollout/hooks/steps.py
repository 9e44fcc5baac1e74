"""A hook's commands as steps: noting when each hook opens and closes, and undoing those that a skip has left open."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta

from slipway_operator.activities.rollout.hooks.commands import Attempt, OpenHook, OpenHooks
from slipway_operator.activities.rollout.hooks.sharing import SharedHooks
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.core.commands import HookCommand, OnceHook, nodes_for
from slipway_operator.core.controls import how_to_see_holder
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Decision, NodeProgress, Outcome
from slipway_operator.core.steps import HookMark, OnNode, RunJob

_HOST = "host"
_LEFT_OUT = "leftOut"
_LOOK_AGAIN = 3.0


async def within_hook(run: NodeRun, step: OnNode | RunJob, perform: Callable[[], Awaitable[Outcome]]) -> Outcome:
    if run.stage.hook:
        once = next(each for each in run.plan.once if each.name == run.stage.hook.name)
        return await (_before_all if run.stage.hook.side == "before" else _after_all)(run, once)
    if step.hook is None or not is_for(step, run.node):
        return await perform()
    opens = bool(step.hook.undo) if step.hook.drained else step.hook.undo is not None
    return await _noted(run, _opened_by(run, step.hook), perform, opens=opens, closes=step.hook.closes)


async def _noted(
    run: NodeRun, hook: OpenHook, perform: Callable[[], Awaitable[Outcome]], *, opens: bool, closes: bool = False
) -> Outcome:
    hooks = OpenHooks(run.engine.context, run.plan.owner)
    opened = opens and await hooks.open(hook)
    outcome = await perform()
    never_ran = opened and not (run.started or run.node_state.busy)
    if never_ran or (closes and outcome.result == "done"):
        await hooks.close(hook)
    return outcome


async def _before_all(run: NodeRun, once: OnceHook) -> Outcome:
    """Each rollout runs its own `before`, once no other is taking the hook back."""
    shared = SharedHooks(run.locks, run.plan.cluster)

    async def observe() -> WaitReason | Outcome:
        if run.controls.paused and not run.node_state.busy:
            return Outcome(result="held")
        if (closer := await shared.join(once.name)) is None:
            return Outcome()
        advice = how_to_see_holder(closer)
        return WaitReason(f"{closer} to finish taking back hook {once.name}", advice=advice)

    # A command that was begun is followed to its end, also through a cancellation.
    joined = await run.wait(
        observe, limit=lambda policy: policy.lock_timeout, poll=_LOOK_AGAIN, interruptible=not run.node_state.busy
    )
    if joined.result != "done":
        return joined
    return await _noted(run, OpenHook.once(once), lambda: _run_once(run, once, once.before), opens=True)


async def _after_all(run: NodeRun, once: OnceHook) -> Outcome:
    """Only the last rollout that has the hook runs its `after`, and only if a `before` is in effect."""
    hooks = OpenHooks(run.engine.context, run.plan.owner)
    shared = SharedHooks(run.locks, run.plan.cluster)
    hook = OpenHook.once(once)
    is_due = await hooks.is_open(hook)
    if once.before:
        is_due = await shared.leave(once.name, ran_before=is_due)
    outcome = Outcome(result="needless", output="Not run: it is not in effect, or another rollout still needs it.")
    if is_due:
        await hooks.open(hook)
        outcome = await _run_once(run, once, once.after)
        if outcome.result != "done" or run.node_state.step + 1 < len(once.after):
            return outcome
    await shared.close(once.name)
    await hooks.close(hook)
    return outcome


async def _run_once(run: NodeRun, once: OnceHook, commands: Sequence[HookCommand]) -> Outcome:
    progress = await run.record.progress()
    data = progress.data if progress else {}
    choice = dict.fromkeys([data.get(_HOST, once.node), once.node, *once.stand_ins])
    hosts = [host for host in choice if host not in data.get(_LEFT_OUT, [])] or list(choice)
    return await _attempt(run, commands[run.node_state.step], run.command_key, hosts)


def answered_for_all(progress: NodeProgress, decision: Decision, now: datetime) -> NodeProgress:
    """A hook that runs once guards every node, so leaving out the one that ran it only moves it to another."""
    if decision.verb != "skip-node" or progress.attempt > decision.attempt:
        return progress.decided(decision, now)
    left_out = [*progress.data.get(_LEFT_OUT, []), progress.data.get(_HOST, progress.node)]
    return progress.but(data=progress.data | {_LEFT_OUT: left_out}).decided(decision.but(verb="retry"), now)


async def run_job(run: NodeRun, step: RunJob) -> Outcome:
    if not is_for(step, run.node):
        return Outcome(result="skipped", output="Not for this node.")
    return await _attempt(run, HookCommand.model_validate(step.command), run.command_key)


async def undo_skipped(run: NodeRun, progress: NodeProgress) -> Outcome:
    """Undo the node's open hooks. One that cannot be undone stays open, for the closing message to name."""
    marks = [step.hook for step in run.stage.steps if isinstance(step, OnNode | RunJob) and step.hook]
    hooks = OpenHooks(run.engine.context, run.plan.owner)
    given_up = bool(progress.log) and (progress.log[-1].title, progress.log[-1].result) == (progress.title, "skipped")
    for hook in await hooks.innermost_first() if marks and not run.stage.hook else []:
        if (hook.node, hook.stage) != (run.node, run.stage.name):
            continue
        had_no_after = not progress.leaving and not any(mark.closes for mark in marks if mark.name == hook.name)
        if had_no_after:
            await hooks.close(hook)
        elif given_up or (hook.undo and await run.overridden("hook", hook.name, f"{hook} is not undone")):
            await hooks.close(hook)
            await hooks.open(hook.but(undo=[]))
        elif hook.undo and (outcome := await _undo(run, hooks, hook)).result in ("failed", "stopped"):
            return outcome
    return Outcome()


async def _undo(run: NodeRun, hooks: OpenHooks, hook: OpenHook) -> Outcome:
    for index, command in enumerate(hook.undo):
        outcome = await _attempt(run, command, [run.stage.name, run.node, ["undo", hook.name, index]])
        if outcome.result != "done":
            return outcome.but(message=f"hook {hook.name}: {command.name}: {outcome.message}")
    await hooks.close(hook)
    return Outcome()


async def _attempt(run: NodeRun, command: HookCommand, key: object, hosts: Sequence[str] | None = None) -> Outcome:
    attempt = Attempt(run.agents, command, run.node, key, run.node_state.attempt, run.policy, hosts)

    async def observe() -> WaitReason | Outcome:
        seen = await attempt.observe(stop=run.controls.stop)
        return WaitReason(seen) if isinstance(seen, str) else seen

    def limit(policy: Policy) -> timedelta:
        return policy.agent_timeout if attempt.task and attempt.task.is_unheard else policy.command_timeout

    # A task that nobody takes causes no event, and why its agent is absent shows only at a later look.
    outcome = await run.wait(observe, *attempt.subjects, limit=limit, interruptible=False, poll=10)
    if outcome.result != "done":
        await attempt.observe(stop=True)  # What no agent has claimed by now must not run later.
    run.started = run.started or attempt.started
    if hosts is None or attempt.task is None:
        return outcome
    run.set_busy(attempt.task.status.phase == "Running")
    if attempt.host != run.node:
        outcome = outcome.but(message=outcome.message and f"on {attempt.host}, in its place: {outcome.message}")
    return outcome.but(data={_HOST: attempt.host})


def is_for(step: OnNode | RunJob, node: str) -> bool:
    nodes = nodes_for(step, [node]) if isinstance(step, OnNode) else step.only_on
    return nodes is None or node in nodes


def _opened_by(run: NodeRun, mark: HookMark) -> OpenHook:
    undo = [HookCommand.model_validate(each) for each in mark.undo or []]
    return OpenHook(name=mark.name, node=run.node, stage=run.stage.name, undo=undo)
