"""What a rollout's workflow asks about a wave: who is left, what people have said, and whether the canaries last."""

import asyncio

from temporalio import activity

from slipway_operator.activities.rollout.engine import Engine
from slipway_operator.activities.rollout.health import soak, trial
from slipway_operator.activities.rollout.node.agents import Agents
from slipway_operator.activities.rollout.node.records import Record, progress_in_wave
from slipway_operator.activities.rollout.node.run import now
from slipway_operator.activities.rollout.payloads import ControlsCall, Page, Placement, TrialCall, TrialNews, WaveCall
from slipway_operator.activities.rollout.plan.store import sealed
from slipway_operator.core import nodes
from slipway_operator.core.controls import Controls
from slipway_operator.core.decisions import LoggedDecision, log_of, new_log, review, subject_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import NodeState, State, progress_of
from slipway_operator.core.schedule import failure_token
from slipway_operator.core.status import Event
from slipway_operator.kube import events

PAGE = 200
_MOST_TOLD = 20
_TAINTS_AT_ONCE = 10
_AGENTS_AT_ONCE = 10
_BETWEEN_AGENTS = 2.5


class WaveActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @activity.defn(name="adopt-wave")
    async def read_page(self, call: WaveCall) -> Page:
        plan = await self._engine.plan_in_use(call.owner)
        if plan is None:
            return Page()
        known = (
            {}
            if call.finished
            else await progress_in_wave(self._engine.driver(call.owner), plan, call.stage, call.wave)
        )
        order = plan.stage(call.stage).waves[call.wave].nodes
        begun = [known[node].node_state() for node in order if node in known and not known[node].over]
        # Only the first failure is shown whole, and a page must stay small however many there are.
        begun[1:] = [node.but(message=node.message[:500]) for node in begun[1:]]
        fresh = [node for node in order[call.finished :] if node not in known]
        done = len(order) - len(begun) - len(fresh)
        if await soak.is_owed(self._engine, plan, call, known.values()):
            if begun or any(map(soak.is_canary, known.values())):
                return Page(nodes=begun, done=done, begun=True, stands_in=True)
            if fresh:
                return Page(nodes=[NodeState(node=fresh[0])], done=done, begun=bool(known), stands_in=True)
        more = len(fresh) > PAGE
        return Page(
            nodes=[*begun, *(NodeState(node=node) for node in fresh[:PAGE])],
            done=done,
            more=more,
            end=order.index(fresh[PAGE]) if more else 0,
            begun=bool(known or call.finished),
        )

    @activity.defn(name="read-steering")
    async def read_controls(self, call: ControlsCall) -> Controls:
        """It logs what people have decided since the last read, and refuses answers to no open question."""
        engine = self._engine
        owner = await engine.kube.read(call.owner)
        try:
            plan = await engine.plan_in_use(call.owner)
        except BadInput as error:
            return Controls.of(owner).but(lost=str(error))
        if plan is None or owner is None:
            return engine.controls(plan, await engine.kube.read(call.owner))
        on_records = await self._answers_on_records(plan, call)
        news: list[LoggedDecision] = []

        def log_decisions(current: Json) -> Json:
            nonlocal news
            asked = engine.controls(plan, current)
            log = log_of(current) or new_log(current, plan.id, asked.policy, asked if plan.format == 1 else None)
            log = log if log.plan_sha256 else sealed(log, plan)
            if asked.deleting or asked.problem:
                return {}
            reviewed = review(log, current, asked, asked.policy, now(), [entry for entry, _ in on_records])
            news = reviewed.news
            return reviewed.patch

        controls = engine.controls(plan, await engine.kube.edit(call.owner, log_decisions, known=owner))
        for refusal in [entry for entry in news if entry.verb == "refused"][:_MOST_TOLD]:
            message = f"{refusal.subject} answers no open question, and was removed."
            await events.record(engine.kube, call.owner, Event(reason="AnswerRefused", message=message, warning=True))
        for entry, token in on_records:
            controls = controls.but(**{entry.verb.replace("-", "_"): [*controls.tokens(entry.verb), token]})
        return controls.but(decisions=news[:_MOST_TOLD])

    async def _answers_on_records(self, plan: Plan, call: ControlsCall) -> list[tuple[LoggedDecision, str]]:
        """An answer that was left on a failed node's record counts as if it were on the resource."""
        driver = self._engine.driver(call.owner)
        stage = plan.stage(call.stage)
        answers = []
        for node in call.failed:
            record = await Record(driver, plan, stage, node).read() or {}
            progress = progress_of(record)
            answer = driver.answer_on(record)
            if progress and progress.state == State.FAILED and answer:
                token = failure_token(call.owner, stage.name, progress)
                answers.append((LoggedDecision(at=now(), verb=answer[0], subject=subject_of(token)), token))
        return answers

    @activity.defn(name="taint-pending-nodes")
    async def taint_pending(self, call: WaveCall) -> None:
        """Ask the scheduler to avoid the stage's nodes that are still to come, so that evicted pods move once."""
        plan = await self._engine.plan_to_work_by(call.owner)
        if plan is None:
            return
        kube = (await self._engine.context.cluster(plan.cluster)).kube
        uids = {node: plan.nodes[node].uid for node in plan.stage(call.stage).nodes}
        room = asyncio.Semaphore(_TAINTS_AT_ONCE)

        async def taint(node: Json) -> None:
            async with room:
                await kube.edit(
                    Ref.to(NODE, node), lambda now: nodes.set_pending(now, call.owner.uid, True), known=node
                )

        async for page in kube.pages(NODE):
            await asyncio.gather(*(taint(n) for n in page["items"] if uids.get(name_of(n)) == n["metadata"]["uid"]))

    @activity.defn(name="place-agents")
    async def place_agents(self, call: Placement) -> None:
        """Start a page's agents ahead of their turn, at a pace that does not hold up the first nodes.

        A large plan has no others, since each agent's watch costs the API server something for every task on any node.
        """
        plan = await self._engine.plan_to_work_by(call.owner)
        if plan is None:
            return
        agents = Agents(self._engine.context, await self._engine.context.cluster(plan.cluster), call.owner)
        wanted = [node for node in call.nodes if node in plan.agent_nodes]
        for start in range(0, len(wanted), _AGENTS_AT_ONCE):
            if await agents.start(wanted[start : start + _AGENTS_AT_ONCE]) and wanted[start + _AGENTS_AT_ONCE :]:
                await asyncio.sleep(_BETWEEN_AGENTS)
        if len(plan.agent_nodes) > PAGE:
            await agents.keep_only(set(wanted))

    @activity.defn(name="soak-canaries")
    async def soak(self, call: WaveCall) -> bool:
        """Watch the canaries for the soak's length. False means that one failed or the resource changed."""
        plan = await self._engine.plan_to_work_by(call.owner)
        return await soak.watch(self._engine, plan, call) if plan else False

    @activity.defn(name="watch-trial")
    async def watch_trial(self, call: TrialCall) -> TrialNews:
        plan = await self._engine.plan_to_work_by(call.owner)
        return await trial.watch(self._engine, plan, call) if plan else call.shown
