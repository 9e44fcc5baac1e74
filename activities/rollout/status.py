"""Writing how a rollout stands onto its resource."""

from temporalio import activity
from temporalio.service import RPCError, RPCStatusCode

from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.rollout.engine import Engine
from slipway_operator.activities.rollout.payloads import ShowCall
from slipway_operator.activities.rollout.plan.store import plan_ref
from slipway_operator.activities.status import publish
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, remove_finalizer
from slipway_operator.core.overview import Overview
from slipway_operator.core.status import PREFIX, Event, Phase, Question, Summary
from slipway_operator.kube import events


class StatusActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context = engine.context
        self._kube = engine.kube

    @activity.defn(name="show-progress")
    async def show(self, call: ShowCall) -> None:
        ref = call.owner
        driver = self._engine.driver(call.owner)
        summary = call.overview.summary
        owner = await self._kube.read(ref)
        if owner is None:
            return
        plan = await self._engine.plan(ref)
        await driver.show(owner, plan, call.overview)
        if plan and any(question.answer == "approve" for question in summary.questions):
            first, *rest = summary.message.split("\n")
            summary = summary.but(message="\n".join([first, *await driver.review(plan, call.overview), *rest]))
        lets_go = summary.finished and (summary.phase == Phase.DELETING or not driver.keeps_finalizer)

        def finalizer(current: Json) -> Json:
            return remove_finalizer(current, driver.finalizer) if lets_go else {}

        await publish(self._kube, ref, summary, events=call.overview.events, along_with=finalizer)
        await add_rows(call.but(overview=call.overview.but(summary=summary)))
        if summary.finished and ref.namespace:
            await self._kube.delete(plan_ref(self._context.namespace, ref))

    @activity.defn(name="pause-for-review")
    async def pause(self, call: ResourceInput) -> None:
        await self._kube.edit(call.owner, lambda _: annotate({f"{PREFIX}paused": "true"}))
        message = f"Its workflow was lost and rebuilt. Review it, then run: slipway resume {call.owner.argument}"
        event = Event(reason="Adopted", message=message, warning=True, occasion=activity.info().workflow_run_id or "")
        await events.record(self._kube, call.owner, event)

    async def show_summary(self, ref: Ref, last: Overview | None, summary: Summary, *news: Event) -> None:
        """Publish a summary while no node is in flight. `last` has the counts that the API's own status needs."""
        overview = (last or Overview(summary=summary)).but(summary=summary, running=0, events=list(news))
        rows = [] if summary.finished else [f"waiting for {summary.waiting_for}"]
        await self.show(ShowCall(owner=ref, overview=overview, rows=rows))

    async def show_wait(
        self, ref: Ref, last: Overview, owner: Json, waiting_for: str, message: str, questions: list[Question]
    ) -> None:
        controls = Controls.of(owner)
        going = Phase.DELETING if controls.deleting else Phase.CANCELLING if controls.cancel else Phase.RUNNING
        summary = going_on_from(last, ref, controls.fingerprint).but(
            phase=Phase.FAILED if questions else going,
            blocked=True,
            waiting_for=waiting_for,
            message=message,
            questions=questions,
        )
        failures = [Event(reason="HookFailed", message=message, warning=True, occasion=q.token) for q in questions]
        await self.show_summary(ref, last, summary, *failures)


async def add_rows(call: ShowCall) -> None:
    """The UI labels a signal's row with its name, and nothing else. One that a stage sent would be a row there too."""
    summary = call.overview.summary
    brief = call.overview.but(events=[], summary=summary.but(questions=summary.questions[:1]))
    for row in call.rows:
        try:
            await activity.client().get_workflow_handle(call.owner.workflow_id).signal(row[:200], brief)
        except RPCError as error:
            if error.status not in (RPCStatusCode.NOT_FOUND, RPCStatusCode.INVALID_ARGUMENT):  # Gone, or full.
                raise


def going_on_from(last: Overview, ref: Ref, observed: str) -> Summary:
    """A summary that keeps only the counts of the last one."""
    counts = last.summary.model_dump(include={"done", "total", "nodes", "stage", "stages"}, by_alias=False)
    return Summary(**counts, workflow_id=ref.workflow_id, observed=observed)
