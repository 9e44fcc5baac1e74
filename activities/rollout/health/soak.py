"""A soak, as of the canaries. It passes only on time during which the nodes that were changed were seen healthy."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, Self

from slipway_operator.activities.rollout.engine import Engine, controls_of
from slipway_operator.activities.rollout.health import gates
from slipway_operator.activities.rollout.node.lifecycle import explain
from slipway_operator.activities.rollout.node.records import progress_in_wave
from slipway_operator.activities.rollout.node.run import BY_THE_WATCH, NodeRun, now
from slipway_operator.activities.rollout.payloads import WaveCall
from slipway_operator.core.health import NodeBaseline
from slipway_operator.core.health_checks import PlannedCheck
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_true
from slipway_operator.core.plan import CANARY, Plan, Stage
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


@dataclass
class Soak:
    """Some of a stage's nodes that are done, and for how long they have been seen healthy since."""

    runs: list[NodeRun]
    """In the order in which they finished. The record of the last one keeps the count."""
    before: dict[str, NodeBaseline | None]
    wanted: timedelta
    seconds: int
    began_with: dict[str, str]
    _clock: SoakClock = field(default_factory=SoakClock)

    @classmethod
    async def of(
        cls, engine: Engine, plan: Plan, stage: Stage, nodes: Iterable[NodeProgress], wanted: timedelta
    ) -> Self:
        done = sorted(nodes, key=lambda each: each.finished_at or now())
        cluster = await engine.context.cluster(plan.cluster)
        runs = [NodeRun(engine, plan, stage, each.node_state(), cluster) for each in done]
        return cls(
            runs, {each.node: each.before for each in done}, wanted, done[-1].soaked_seconds, done[-1].soaked_runs
        )

    @property
    def subjects(self) -> list[Subject]:
        return [Subject(NODE, name=run.node, mark=_health) for run in self.runs]

    @property
    def look_interval(self) -> float:
        return look_interval(self.wanted)

    async def refresh(self) -> None:
        for run in self.runs:
            await run.refresh(no_older_than=BY_THE_WATCH)

    async def count(self, seen: dict[str, str]) -> bool:
        """After a look that found these nodes well. Time that was counted for others is void. True: it has lasted."""
        saved = self.seconds if seen.items() <= self.began_with.items() else 0
        has_lasted = saved >= self.wanted.total_seconds()
        await self._save(saved if has_lasted else self._clock.saw_healthy(saved, self.wanted), seen)
        return self.seconds >= self.wanted.total_seconds()

    def interrupt(self) -> None:
        self._clock.interrupt()

    async def void(self) -> None:
        self._clock = SoakClock()
        await self._save(0, {})

    async def fail(self, run: NodeRun, message: str, step: str) -> None:
        outcome = await explain(run, Outcome.failure(message), step)
        await run.record.update(lambda progress: progress.failed(outcome.message, now()))

    async def _save(self, seconds: int, seen: dict[str, str]) -> None:
        if (seconds, seen) != (self.seconds, self.began_with):
            self.seconds = seconds
            self.began_with = seen
            await self.runs[-1].record.update(lambda progress: progress.but(soaked_seconds=seconds, soaked_runs=seen))


async def watch(engine: Engine, plan: Plan, call: WaveCall) -> bool:
    """False means that a canary failed or the resource changed."""
    known = (await progress_in_wave(engine.driver(call.owner), plan, call.stage, call.wave)).values()
    if plan.dry_run or not any(map(is_canary, known)):
        return all(each.over for each in known)
    controls = engine.controls(plan, await engine.read_owner(call.owner))
    soak = await Soak.of(engine, plan, plan.stage(call.stage), filter(is_canary, known), controls.policy.soak)

    async def look() -> Literal["passed", "interrupted"] | None:
        current = engine.controls(plan, await engine.read_owner(call.owner))
        if current.stop or current.fingerprint != controls.fingerprint:
            return "interrupted"
        await soak.refresh()
        if any([await _fails(soak, run) for run in soak.runs]):
            return "interrupted"
        seen = {run.node: unbroken_run(run.node_object) for run in soak.runs if run.node_object}
        return "passed" if await soak.count(seen) else None

    asks_others = controls.policy.prometheus_query or plan.health_checks
    ending = await soak.runs[0].cluster.waits.until(
        look,
        *soak.subjects,
        deadline=None,
        poll=min(soak.look_interval, gates.QUERY_INTERVAL) if asks_others else soak.look_interval,
        elsewhere=[(engine.context.home.waits, controls_of(call.owner))],
    )
    return ending == "passed"


def _health(node: Json) -> object:
    return unbroken_run(node), NodeBaseline.of(node)


async def _fails(soak: Soak, run: NodeRun) -> bool:
    if fault := await _fault(run, soak.before[run.node], soak.began_with.get(run.node)):
        others = some(f"{holder} has {node}" for node, holder in (await run.locks.held_by_others()).items())
        beside = f"\nAnother rollout may be the cause: {others}. If so, retry when that has ended." if others else ""
        await soak.fail(run, f"the canary {fault}{beside}", "soak")
    return bool(fault)


async def _fault(run: NodeRun, before: NodeBaseline | None, began_with: str | None) -> str:
    if (node := await run.read_node()) is None:
        return "has left the cluster, or was replaced"
    if is_true(node, "Ready") and began_with not in (None, unbroken_run(node)):
        return "was not Ready for a while, or booted again. A retry begins the soak anew"
    if unwell := await gates.unhealthy(run, node, before):
        return f"needs {unwell}"
    obstacle = await failing_check(run, gates.health_checks_of(run, returned=True))
    return obstacle and f"needs {obstacle}"


async def failing_check(run: NodeRun, checks: list[PlannedCheck]) -> str:
    """What the Prometheus query or one of these HealthChecks waits for."""
    return await gates.ask_prometheus(run.policy, run.node) or str(await gates.failing_health_check(run, checks) or "")
