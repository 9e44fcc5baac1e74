"""The hooks of one node: noting when each opens and closes, and undoing those that a skip has left open."""

from collections.abc import Awaitable, Callable

from slipway_operator.activities.rollout.hooks.commands import Attempt, OpenHook, OpenHooks
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason
from slipway_operator.core.commands import HookCommand, nodes_for
from slipway_operator.core.progress import NodeProgress, Outcome
from slipway_operator.core.steps import HookMark, OnNode, RunJob


async def within_hook(run: NodeRun, step: OnNode | RunJob, perform: Callable[[], Awaitable[Outcome]]) -> Outcome:
    if step.hook is None or not _is_for(step, run.node):
        return await perform()
    hooks = OpenHooks(run.engine.context, run.plan.owner)
    hook = _opened_by(run, step.hook)
    if await _has_nothing_to_close(run, hooks, hook):
        return Outcome(result="skipped", output="Its `before` is not in effect.")
    opened = step.hook.undo is not None and await hooks.open(hook)
    outcome = await perform()
    never_ran = opened and not (run.started or run.node_state.busy)
    if never_ran or (step.hook.closes and outcome.result == "done"):
        await hooks.close(hook)
    return outcome


async def _has_nothing_to_close(run: NodeRun, hooks: OpenHooks, hook: OpenHook) -> bool:
    """Whether this is the `after` of a hook that runs once, whose `before` never ran or has had its `after` already."""
    is_after = run.stage.hook and run.stage.hook.side == "after"
    has_before = any(each.before for each in run.plan.once if each.name == hook.name)
    return bool(is_after) and has_before and not await hooks.is_open(hook)


async def run_job(run: NodeRun, step: RunJob) -> Outcome:
    if not _is_for(step, run.node):
        return Outcome(result="skipped", output="Not for this node.")
    return await _attempt(run, HookCommand.model_validate(step.command), run.command_key)


async def undo_skipped(run: NodeRun, progress: NodeProgress) -> Outcome:
    """Undo the node's open hooks. One that cannot be undone stays open, for the closing message to name."""
    marks = [step.hook for step in run.stage.steps if isinstance(step, OnNode | RunJob) and step.hook]
    hooks = OpenHooks(run.engine.context, run.plan.owner)
    given_up = bool(progress.log) and (progress.log[-1].title, progress.log[-1].result) == (progress.title, "skipped")
    for hook in await hooks.innermost_first() if marks else []:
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


async def _attempt(run: NodeRun, command: HookCommand, key: object) -> Outcome:
    attempt = Attempt(run.agents, command, run.node, key, run.node_state.attempt, run.policy)

    async def observe() -> WaitReason | Outcome:
        seen = await attempt.observe(stop=run.controls.stop)
        run.started = run.started or attempt.started
        return WaitReason(seen) if isinstance(seen, str) else seen

    return await run.wait(observe, *attempt.subjects, limit=lambda policy: policy.command_timeout, interruptible=False)


def _is_for(step: OnNode | RunJob, node: str) -> bool:
    nodes = nodes_for(step, [node]) if isinstance(step, OnNode) else step.only_on
    return nodes is None or node in nodes


def _opened_by(run: NodeRun, mark: HookMark) -> OpenHook:
    undo = [HookCommand.model_validate(each) for each in mark.undo or []]
    return OpenHook(name=mark.name, node=run.node, stage="" if run.stage.hook else run.stage.name, undo=undo)
