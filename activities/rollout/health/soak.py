"""The canaries' soak. It passes only on time during which nodes that the stage has changed were seen healthy."""

from collections.abc import Collection
from typing import Literal

from slipway_operator.activities.rollout.engine import Engine, controls_of
from slipway_operator.activities.rollout.health import gates
from slipway_operator.activities.rollout.node.lifecycle import explain
from slipway_operator.activities.rollout.node.records import progress_in_wave
from slipway_operator.activities.rollout.node.run import BY_THE_WATCH, NodeRun, now
from slipway_operator.activities.rollout.payloads import WaveCall
from slipway_operator.core.health import NodeBaseline
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_true
from slipway_operator.core.plan import CANARY, Plan
from slipway_operator.core.progress import NodeProgress, Outcome, State
from slipway_operator.core.soak import SoakClock, look_interval, unbroken_run
from slipway_operator.core.text import some
from slipway_operator.kube.waits import Subject


def is_canary(progress: NodeProgress) -> bool:
    """A node that was left out, or that needed no work, says nothing about the change."""
    return progress.state == State.DONE and not progress.waived and not progress.was_needless


async def is_owed(engine: Engine, plan: Plan, call: WaveCall, in_wave: Collection[NodeProgress]) -> bool:
    """Whether the stage has come to this wave with no soak, because none of its canaries was there to be watched."""
    earlier = [wave.name for wave in plan.stage(call.stage).waves[: call.wave]]
    if CANARY not in earlier or plan.dry_run or call.finished:
        return False
    wanted = engine.controls(plan, await engine.read_owner(call.owner)).policy.soak.total_seconds()
    if not wanted or any(each.waived or each.soaked_seconds >= wanted for each in in_wave):
        return False
    for wave in range(earlier.index(CANARY), call.wave):
        behind = await progress_in_wave(engine.driver(call.owner), plan, call.stage, wave)
        if any(each.waived or is_canary(each) for each in behind.values()):
            return False
    return True


async def watch(engine: Engine, plan: Plan, call: WaveCall) -> bool:
    """False means that a canary failed or the resource changed."""
    known = (await progress_in_wave(engine.driver(call.owner), plan, call.stage, call.wave)).values()
    canaries = sorted(filter(is_canary, known), key=lambda each: each.finished_at or now())
    if plan.dry_run or not canaries:
        return all(each.over for each in known)
    cluster = await engine.context.cluster(plan.cluster)
    runs = [NodeRun(engine, plan, plan.stage(call.stage), each.node_state(), cluster) for each in canaries]
    controls = engine.controls(plan, await engine.read_owner(call.owner))
    wanted = controls.policy.soak
    clock = SoakClock()
    began_with = canaries[-1].soaked_runs
    soaked = canaries[-1].soaked_seconds

    async def look() -> Literal["passed", "interrupted"] | None:
        nonlocal soaked, began_with
        current = engine.controls(plan, await engine.read_owner(call.owner))
        if current.stop or current.fingerprint != controls.fingerprint:
            return "interrupted"
        if any([await _fails(run, each.before, began_with) for run, each in zip(runs, canaries, strict=True)]):
            return "interrupted"
        seen = {run.node: unbroken_run(run.node_object) for run in runs if run.node_object}
        # Time that was counted for other nodes than these is void.
        seconds = clock.saw_healthy(soaked if seen.items() <= began_with.items() else 0, wanted)
        if (seconds, seen) != (soaked, began_with):
            soaked = seconds
            began_with = seen
            await runs[-1].record.update(lambda progress: progress.but(soaked_seconds=seconds, soaked_runs=seen))
        return "passed" if soaked >= wanted.total_seconds() else None

    asks_others = controls.policy.prometheus_query or plan.health_checks
    ending = await cluster.waits.until(
        look,
        *(Subject(NODE, name=canary.node, mark=_health) for canary in canaries),
        deadline=None,
        poll=min(look_interval(wanted), gates.QUERY_INTERVAL) if asks_others else look_interval(wanted),
        elsewhere=[(engine.context.home.waits, controls_of(call.owner))],
    )
    return ending == "passed"


def _health(node: Json) -> object:
    return unbroken_run(node), NodeBaseline.of(node)


async def _fails(run: NodeRun, before: NodeBaseline | None, began_with: dict[str, str]) -> bool:
    await run.refresh(no_older_than=BY_THE_WATCH)
    if fault := await _fault(run, before, began_with.get(run.node)):
        others = some(f"{holder} has {node}" for node, holder in (await run.locks.held_by_others()).items())
        beside = f"\nAnother rollout may be the cause: {others}. If so, retry when that has ended." if others else ""
        outcome = await explain(run, Outcome.failure(f"the canary {fault}{beside}"), "soak")
        await run.record.update(lambda progress: progress.failed(outcome.message, now()))
    return bool(fault)


async def _fault(run: NodeRun, before: NodeBaseline | None, began_with: str | None) -> str:
    if (node := await run.read_node()) is None:
        return "has left the cluster, or was replaced"
    if is_true(node, "Ready") and began_with not in (None, unbroken_run(node)):
        return "was not Ready for a while, or booted again. A retry begins the soak anew"
    if unwell := await gates.unhealthy(run, node, before):
        return f"needs {unwell}"
    obstacle = await gates.ask_prometheus(run.policy, run.node) or await gates.failing_health_check(
        run, gates.health_checks_of(run, returned=True)
    )
    return f"needs {obstacle}" if obstacle else ""
