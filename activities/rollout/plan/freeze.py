"""The beginning of a rollout: freezing its plan, or adopting the one that it has."""

from functools import partial

from temporalio import activity
from temporalio.exceptions import ApplicationError

from slipway_operator.activities.context import NotYet
from slipway_operator.activities.interceptor import classify
from slipway_operator.activities.rollout.contract import AnyDriver
from slipway_operator.activities.rollout.engine import Engine, is_edited, make_plan, signature_of
from slipway_operator.activities.rollout.hooks.commands import OpenHook, OpenHooks
from slipway_operator.activities.rollout.node.agents import Agents
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.rollout.payloads import PlanCall, PlanResult
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.agent_pods import PRIORITY_CLASSES, priority_class
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NAMESPACE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import add_finalizer, annotate, is_deleting
from slipway_operator.core.overview import EDITED, EDITED_LATE, Overview
from slipway_operator.core.plan import Outline, Plan
from slipway_operator.core.status import CONFIRMED_PLAN, PREFIX, Event, changed_since_the_end, fingerprint, summary_of
from slipway_operator.kube import events


def default_options(driver: AnyDriver, owner: Json) -> Json:
    """The worker's defaults go onto the resource, where everyone sees them and a new default edits no plan."""
    unset = driver.options_model.names() - driver.options_given(owner)
    wanted: dict[str, str | None] = {PREFIX + k: v for k, v in driver.context.default_options.items() if k in unset}
    return annotate(wanted) if wanted else {}


class PlanActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context = engine.context
        self._kube = engine.kube
        self._status = StatusActivities(engine)

    @activity.defn(name="plan-or-adopt")
    async def plan_or_adopt(self, call: PlanCall) -> PlanResult | None:
        """Freeze a plan, or adopt the one that is frozen with what its records say. None: there is nothing to do.

        A refusal's one detail is the fingerprint of the request that was refused.
        """
        ref = call.owner
        driver = self._engine.driver(call.owner)
        owner = await self._kube.read(ref)
        plan = await self._engine.plan(ref)
        if owner and not is_deleting(owner) and summary_of(owner).finished:
            await self._report_late_edit(ref, owner, plan)
            return None
        if owner and call.only_if_needed and not driver.needs_work(owner):
            return None
        controls = Controls.of(owner)
        if owner is None or controls.stop:
            outline = Outline.of(plan) if plan else Outline()
            return PlanResult(outline=outline, ending="deleted" if controls.deleting else "cancelled")
        try:
            furthest = await self._furthest(ref)
            if furthest and not (plan := await self._engine.plan_in_use(ref)):
                raise NotYet("it has just been stopped")
            if plan is None:
                owner = await self._kube.edit(ref, partial(default_options, driver), known=owner) or owner
                plan = await self._freeze(ref, owner)
            else:
                await self._kube.edit(ref, lambda current: add_finalizer(current, driver.finalizer), known=owner)
            for hook in [] if plan.dry_run else plan.once:
                if not hook.before and (furthest is None or furthest[0] < hook.stage):
                    await OpenHooks(self._context, ref).open(OpenHook.once(hook))
            if not furthest:
                await self._prepare_cluster(plan, self._engine.controls(plan, owner))
        except Exception as error:
            if not (failure := classify(error)).non_retryable:
                raise
            raise ApplicationError(failure.message, fingerprint(owner), type=failure.type, non_retryable=True) from None
        return PlanResult(outline=Outline.of(plan), furthest=furthest)

    async def _report_late_edit(self, ref: Ref, owner: Json, plan: Plan | None) -> None:
        if not changed_since_the_end(owner):
            return
        summary = summary_of(owner)
        try:
            driver = self._engine.driver(ref)
            edited = (
                is_edited(driver, owner, plan) if plan else summary.signature not in ("", signature_of(driver, owner))
            )
        except BadInput:
            edited = True
        lines = [line for line in summary.message.splitlines() if line not in (EDITED, EDITED_LATE)]
        summary = summary.but(
            edited=edited,
            message="\n".join([*lines, *([EDITED_LATE] if edited else [])]),
            observed=fingerprint(owner),
            generation=owner["metadata"]["generation"],
        )
        event = Event(reason="EditIgnored", message=EDITED_LATE, warning=True, occasion=str(summary.generation))
        last = Overview(summary=summary, stages=len(plan.stages) if plan else summary.stages)
        await self._status.show_summary(ref, last, summary, *([event] if edited else []))

    async def _furthest(self, ref: Ref) -> tuple[int, int] | None:
        records = progress_of_all(self._kube, self._engine.driver(ref).record_kind, ref)
        positions = {position.partition(".") async for position, _ in records}
        return max(((int(stage), int(wave)) for stage, _, wave in positions), default=None)

    async def _freeze(self, ref: Ref, owner: Json) -> Plan:
        driver = self._engine.driver(ref)
        draft = await make_plan(driver, ref.kind, owner)
        if (confirmed := driver.options(owner).confirmed_plan) not in ("", draft.id):
            raise BadInput(
                f"Plan {confirmed} was confirmed, but planning now gives {draft.id}, so no node was touched.\n"
                "The nodes, the hooks, the health checks or the request have changed since.\n"
                f"To review the new plan, run the same command again. If you set {CONFIRMED_PLAN}, set it anew."
            )
        plan = await self._engine.freeze(draft, owner)
        for warning in plan.warnings[:10]:
            await events.record(self._kube, ref, Event(reason="PlanWarning", message=warning, warning=True))
        return plan

    async def _prepare_cluster(self, plan: Plan, controls: Controls) -> None:
        cluster = await self._context.cluster(plan.cluster)
        if plan.cluster:
            await cluster.kube.ensure(NAMESPACE, NAMESPACE.new(self._context.namespace))
        if plan.cluster and plan.agent_nodes:
            await cluster.kube.ensure(PRIORITY_CLASSES, priority_class())
        if plan.agent_nodes:
            # The first drain waits for its agent, so that starts now, unless something may hold the rollout back.
            held = controls.paused or controls.problem or controls.policy.gates or not controls.window_open
            first = [] if held else [node for node in plan.stages[0].waves[0].nodes[:1] if node in plan.agent_nodes]
            await Agents(self._context, cluster, plan.owner).start(first)
