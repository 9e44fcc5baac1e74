"""Locking a node, noting each step's end on its record, and unlocking it."""

import asyncio
from datetime import timedelta
from itertools import takewhile

from temporalio import activity

from slipway_operator.activities.rollout.engine import Engine
from slipway_operator.activities.rollout.health import gates
from slipway_operator.activities.rollout.hooks.steps import answered_for_all, undo_skipped
from slipway_operator.activities.rollout.node import guards
from slipway_operator.activities.rollout.node.drain import needs_proof_of_agent
from slipway_operator.activities.rollout.node.records import Record
from slipway_operator.activities.rollout.node.run import BY_THE_WATCH, NodeRun, WaitReason, now, open_run
from slipway_operator.activities.rollout.node.tasks import check_idle_early
from slipway_operator.activities.rollout.node.turns import DOWN_NODES, Turn
from slipway_operator.activities.rollout.payloads import LockCall, StepEnd, UnlockCall
from slipway_operator.activities.rollout.plan.warnings import read_control_planes
from slipway_operator.core import nodes
from slipway_operator.core.errors import BadInput
from slipway_operator.core.health import NodeBaseline
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, digest
from slipway_operator.core.plan import Stage
from slipway_operator.core.progress import NodeProgress, NodeState, Outcome, State, progress_of
from slipway_operator.core.status import Event, Phase, summary_of
from slipway_operator.core.steps import ApiStep, Disturbing, Drain, OnNode, RunJob, Step
from slipway_operator.kube import events

_SHARED_READ = 1.0
"""Seconds for which nodes that start together share one read of the resource, while its watch agrees."""
_CHECKS_HOLD_FOR = timedelta(minutes=10)
"""For how long a prepared node goes by the checks that opened its stage."""


class NodeActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @activity.defn(name="lock-node")
    async def lock_node(self, call: LockCall) -> NodeState | None:
        """Adopt or create the node's record, apply a person's answer, and wait for its lock.

        As a local activity it does not wait, and gives None where it would have to.
        """
        await asyncio.sleep(call.delay.total_seconds())
        if (run := await open_run(self._engine, call)) is None:
            return call.node_state
        decision = call.decision
        # Creating a record finds one that exists, so only a node that is likely to have one looks for it first.
        is_fresh = call.node_state == NodeState(node=run.node, ahead=call.node_state.ahead)
        looking = asyncio.sleep(0) if is_fresh else run.record.read()
        record, *_ = await asyncio.gather(looking, run.read_node(), run.refresh(no_older_than=_SHARED_READ))
        if run.owner_object is None or run.controls.stop or run.controls.paused:
            return call.node_state
        record = await run.record.read() if is_fresh and _held_back(run) else record
        if record is None and call.node_state.state == State.WAITING and _held_back(run):
            return call.node_state
        try:
            record = record or await _create_record(run, run.owner_object, f"{call.stage}.{call.wave}")
        except BadInput as error:
            if decision and decision.verb != "retry" and not await run.locks.holds(run.node):
                return call.node_state.but(state=State.SKIPPED)
            attempt = call.node_state.attempt + bool(decision)
            return call.node_state.but(attempt=attempt).failed(f"{run.node}: {error}.", now())
        progress = progress_of(record)
        if decision:
            answered = answered_for_all if run.stage.hook else NodeProgress.decided
            progress = await run.record.update(lambda current: answered(current, decision, now()), known=record)
            record = None
        if progress is None or progress.over or progress.state == State.FAILED:
            return progress.node_state() if progress else call.node_state
        if progress.state == State.PREPARED and call.node_state.ahead:  # By a workflow that was lost at its end.
            return progress.node_state()
        has_begun = progress.started_at or progress.attempt > 1
        progress = progress if has_begun else progress.but(ahead=call.node_state.ahead)
        outcome = await explain(run, await _lock(run, progress), "admission")
        if outcome.result == "stopped":
            return None if activity.info().is_local else progress.node_state()
        if run.waits:
            await run.read_node()
        before = progress.before or await _baseline(run)

        def admitted(current: NodeProgress) -> NodeProgress:
            current = current.but(ahead=progress.ahead)
            if outcome.result != "done":
                return current.after(outcome, now())
            return _with_fresh_checks(run, current).admitted(now(), before)

        drains_next = outcome.result == "done" and not progress.holding and _drains_next(run, admitted(progress))
        early = [check_idle_early(run)] if drains_next else []
        updated, *_ = await asyncio.gather(run.record.update(admitted, known=record), *early)
        return (updated or progress).node_state()

    @activity.defn(name="record-step")
    async def record_step(self, end: StepEnd) -> NodeState:
        """For an end that the step's own activity has not put on the record, such as a failure."""
        run = await open_run(self._engine, end)
        return await record_end(run, end.node_state, end.outcome) if run else end.node_state.but(state=State.PAUSED)

    @activity.defn(name="unlock-node")
    async def unlock_node(self, call: UnlockCall) -> NodeState:
        run = await open_run(self._engine, call)
        record = await run.record.as_it_stands(call.node_state) if run else None
        if run is None or record is None or (progress := progress_of(record)) is None:
            return call.node_state.but(state=State.PAUSED)

        def with_last_step(current: NodeProgress) -> NodeProgress:
            return _after_step(current, call.node_state, call.last_step) if call.last_step else current

        def released(current: NodeProgress) -> NodeProgress:
            return current if current.is_released else with_last_step(current).released(now())

        progress = with_last_step(progress)
        run.node_state = progress.node_state() if call.last_step else call.node_state
        is_held = not (run.plan.dry_run or progress.is_released)
        if is_held and (outcome := await explain(run, await _hand_back(run, progress), "release")).result != "done":
            ended = await run.record.update(lambda current: with_last_step(current).after(outcome, now()))
            return (ended or progress.but(state=State.PAUSED)).node_state()

        async def release() -> NodeProgress | None:
            if is_held and not run.stage.non_disruptive:
                await run.locks.release(run.node, control_plane=run.plan.nodes[run.node].control_plane)
            return await run.record.update(released, known=record)

        has_tasks = is_held and run.node in run.plan.agent_nodes and not progress.is_only_prepared
        written, *_ = await asyncio.gather(release(), *([run.agents.remove_tasks(run.node)] if has_tasks else []))
        return (written or released(progress)).node_state()


async def record_end(run: NodeRun, during: NodeState, outcome: Outcome) -> NodeState:
    """Returns where the node now stands. A pause that the watch has missed is found by the next step."""
    await run.refresh(no_older_than=BY_THE_WATCH)
    outcome = await explain(run, outcome, run.stage.steps[during.step].title)

    def advance(progress: NodeProgress) -> NodeProgress:
        after = _after_step(progress, during, outcome)
        left = run.stage.steps[after.step : after.end]
        goes_on = after is not progress and after.state == State.RUNNING
        held = goes_on and left and (outcome.lost_turn or run.controls.holds_back(left[0]))
        return after.but(state=State.PAUSED) if held else after

    progress = await run.record.update(advance, known=await run.record.as_last_written(during))
    return progress.node_state() if progress else during.but(state=State.PAUSED)


def _after_step(progress: NodeProgress, during: NodeState, outcome: Outcome) -> NodeProgress:
    """An activity that runs twice finds the step's end on the record already."""
    same_step = (progress.step, progress.attempt) == (during.step, during.attempt)
    return progress.after(outcome, now()) if progress.state == State.RUNNING and same_step else progress


async def _create_record(run: NodeRun, owner: Json, position: str) -> Json:
    """If a record was deleted, the workflow still knows the step and the attempt, though not what may be running."""
    titles = [step.title for step in run.stage.steps]
    progress = NodeProgress(**dict(run.node_state), stage=run.stage.name, titles=titles)
    if progress.state != State.WAITING and (progress.step or await run.locks.holds(run.node)):
        progress = progress if progress.state == State.PREPARED else progress.but(holding=True, busy=True)
        message = f"The record of {run.node} was deleted, and its log with it. It goes on from {progress.title}."
        await events.record(run.engine.kube, run.plan.owner, Event(reason="RecordLost", message=message, warning=True))
    return await run.record.create(owner, position, progress)


def _with_fresh_checks(run: NodeRun, progress: NodeProgress) -> NodeProgress:
    """A prepared node has had no lock. If it has waited long, or was rebooted or upgraded, it is checked again."""
    if progress.holding or progress.step >= progress.end:
        return progress
    system = digest(dig(run.node_object, "status", "nodeInfo"))
    if progress.prepared_at is None:
        return progress.but(prepared_on=system) if progress.ahead else progress
    if system == progress.prepared_on and now() - progress.prepared_at < _CHECKS_HOLD_FOR:
        return progress
    opening = run.stage.steps[: run.stage.ahead]
    return progress.rewound(checks=len([*takewhile(lambda step: isinstance(step, ApiStep), opening)]))


def _drains_next(run: NodeRun, progress: NodeProgress) -> bool:
    """Whether the node's next step is a drain that will wait for its agent to answer."""
    if run.plan.dry_run or progress.attempt > 1 or f"agent/{run.node}" in run.policy.override:
        return False
    drains = any(isinstance(step, Drain) for step in run.stage.steps[progress.step : progress.end][:1])
    return drains and needs_proof_of_agent(run.stage, progress, progress.log)


async def _lock(run: NodeRun, progress: NodeProgress) -> Outcome:
    if run.plan.dry_run or run.stage.non_disruptive or progress.step >= progress.end:
        return Outcome()
    control_plane = run.plan.nodes[run.node].control_plane
    run.node_state = run.node_state.but(since=None, ahead=progress.ahead)
    is_to_be_disturbed = not progress.ahead and _is_undisturbed(run.stage, progress)
    health_checks = gates.health_checks_of(run, returned=False) if is_to_be_disturbed else []
    is_new = not progress.holding and (progress.attempt == 1 or progress.state == State.PREPARED)
    had_its_turn = progress.holding and progress.state == State.RUNNING
    needs_turn = not (had_its_turn or all(map(_only_returns, run.stage.steps[progress.step :])))
    turn = Turn(run, holding=progress.holding, needed=needs_turn)

    async def is_unsafe() -> WaitReason | None:
        """The node keeps no lock meanwhile, since whoever repairs the cluster may need it."""
        unsafe = None if progress.holding else await guards.other_control_planes(run)
        return unsafe or await gates.failing_health_check(run, health_checks)

    async def observe() -> WaitReason | Outcome:
        if run.controls.paused or (is_new and _held_back(run)):
            return Outcome(result="stopped")
        reason = await turn.take(is_unsafe)
        return Outcome(result="stopped") if reason and activity.info().is_local else reason or Outcome()

    subjects = [run.locks.subject, DOWN_NODES, *(guards.CONTROL_PLANES if control_plane else ())]
    poll = gates.QUERY_INTERVAL if health_checks else 300
    outcome = await run.wait(
        observe, *subjects, limit=lambda policy: policy.lock_timeout, poll=poll, prompt=turn.prompt, tell_after=1
    )
    if outcome.result != "done":
        await turn.give_up()
    return outcome


def _only_returns(step: Step) -> bool:
    """Whether the step only brings the node back into service, as a hook's `after` does."""
    hook = step.hook if isinstance(step, OnNode | RunJob) else None
    return step.restores or (hook is not None and hook.undo is None)


def _is_undisturbed(stage: Stage, progress: NodeProgress) -> bool:
    """Whether the node has not begun, or was paused after only the checks and the preparation that open its stage."""
    behind = stage.steps[stage.preparing : progress.step]
    ahead = stage.steps[progress.step]
    paused_in_time = progress.state == State.PAUSED and progress.attempt == 1 and isinstance(ahead, Disturbing)
    return not progress.holding or (paused_in_time and all(isinstance(step, ApiStep) for step in behind))


async def _baseline(run: NodeRun) -> NodeBaseline | None:
    node = run.node_object
    if node is None or run.stage.non_disruptive:
        return None
    before = await _before_an_earlier_drain(run, node) or NodeBaseline.of(node)
    if not run.plan.nodes[run.node].control_plane:
        return before
    containers = (await read_control_planes(run.cluster.kube)).containers(run.node)
    return before.but(boot_id=dig(node, "status", "nodeInfo", "bootID", default=""), containers=containers)


async def _before_an_earlier_drain(run: NodeRun, node: Json) -> NodeBaseline | None:
    """A node that an earlier stage left drained is judged against how it was when it last served."""
    if not nodes.is_held_by(node, run.plan.owner.uid):
        return None
    earlier = takewhile(lambda stage: stage is not run.stage, run.plan.stages)
    for stage in reversed([stage for stage in earlier if run.node in stage.nodes]):
        progress = await Record(run.engine.driver(run.plan.owner), run.plan, stage, run.node).progress()
        if progress and progress.before:
            return progress.before
    return None


async def _hand_back(run: NodeRun, progress: NodeProgress) -> Outcome:
    """All that comes between a node's last step and the end of its lock."""
    await run.refresh(no_older_than=BY_THE_WATCH)
    if progress.is_only_prepared:
        return await guards.await_idle(run)
    if (outcome := await _await_return(run, progress)).result != "done":
        return outcome
    await _uncordon_if_skipped(run, progress)
    if (outcome := await undo_skipped(run, progress)).result == "done":
        await _let_go(run, progress)
    return outcome


async def _await_return(run: NodeRun, progress: NodeProgress) -> Outcome:
    """No node is let go under a command, and one is done only when it is healthy again."""
    outcome = await guards.await_idle(run)
    if outcome.result != "done" or progress.leaving or progress.was_needless:
        return outcome
    if (outcome := await guards.await_own_control_plane(run, progress.before)).result != "done":
        return outcome
    # A canary that failed in its soak was judged at its first release.
    return outcome if progress.finished_at else await gates.await_health_unless_judged(run, progress.before)


async def _uncordon_if_skipped(run: NodeRun, progress: NodeProgress) -> None:
    """Skipping the uncordon step must not leave a node cordoned that the plan means to return."""
    if (progress.leaving and not run.stage.hook) or (progress.attempt > 1 and run.stage.ends_cordoned is False):
        await run.cluster.kube.edit(run.node_ref, lambda node: nodes.uncordon(node, run.plan.owner.uid))


async def _let_go(run: NodeRun, progress: NodeProgress) -> None:
    uid = run.plan.owner.uid
    run.engine.last_seen.pop(run.node_ref, None)
    await run.engine.driver(run.plan.owner).let_go(run)
    uncordoned = run.stage.ends_cordoned is False and not (progress.skipped or progress.leaving)
    if run.plan.taints(run.stage) and not uncordoned:
        await run.cluster.kube.edit(run.node_ref, lambda node: nodes.set_pending(node, uid, False))


def _held_back(run: NodeRun) -> bool:
    """Whether the resource, as it was just read, forbids a node to begin."""
    halted = run.owner_object is None or summary_of(run.owner_object).phase == Phase.FAILED
    opens_hook = run.stage.hook is not None and run.stage.hook.side == "before"
    closed = not run.controls.window_open and (not run.stage.non_disruptive or opens_hook)
    return run.node_state.state != State.FAILED and (halted or closed or bool(run.controls.problem))


async def explain(run: NodeRun, outcome: Outcome, step: str) -> Outcome:
    """Make a failure say where it happened, what was printed, and what state the node is in."""
    if outcome.result != "failed":
        return outcome
    head, _, rest = outcome.message.partition("\n")
    lines = [f"{run.node}: {step} failed: {head}" + ("" if head.endswith((".", ":")) else ".")]
    lines += [*rest.splitlines(), *(f"  {line}" for line in outcome.output.splitlines())]
    if node := await run.read_node():
        lines.append(await run.engine.driver(run.plan.owner).describe_node(run, node) + ".")
    return outcome.but(message="\n".join(lines))
