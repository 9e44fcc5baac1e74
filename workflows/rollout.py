"""A rollout, whatever its API: plan or adopt, each stage in order, and clean up."""

from collections.abc import Sequence
from contextlib import suppress

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import (
    ActivityError,
    CancelledError,
    ChildWorkflowError,
    FailureError,
    TerminatedError,
    WorkflowAlreadyStartedError,
)

from slipway_operator.activities.requests import Cursor, Start
from slipway_operator.activities.rollout.finish import EndActivities
from slipway_operator.activities.rollout.payloads import (
    Ending,
    FinishCall,
    PlanCall,
    PlanResult,
    RolloutResult,
    ShowCall,
    StageJob,
    StageResult,
)
from slipway_operator.activities.rollout.plan.freeze import PlanActivities
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.overview import Overview, describe_stages
from slipway_operator.core.plan import Outline
from slipway_operator.core.status import Phase, Summary, child_workflow_id, explanation
from slipway_operator.core.text import count, gist
from slipway_operator.workflows import search
from slipway_operator.workflows.base import CHANGED, ObjectWorkflow, history_is_long
from slipway_operator.workflows.calls import detail_of, run_activity, run_local_activity


@workflow.defn(name="Rollout")
class RolloutWorkflow(ObjectWorkflow):
    """`workflow_named` registers it under each kind's name. The kind's driver holds all that differs."""

    runs_once = True
    honours_cancel = True

    @workflow.init
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._cursor = start.cursor
        self._only_if_needed = True
        self._outline = Outline()
        self._last: Overview | None = None
        self._ending: RolloutResult | None = None

    @workflow.run
    async def run(self, start: Start) -> RolloutResult | None:
        await self.serve(self._roll_out)
        return self._ending

    async def _roll_out(self) -> None:
        try:
            if (plan := await self._plan()) is None:
                return
            ending = plan.ending or await self._run_stages(plan)
            await self._finish(ending)
        except (ActivityError, ChildWorkflowError) as error:
            self.observed = detail_of(error) or self.observed
            raise

    async def _plan(self) -> PlanResult | None:
        call = PlanCall(owner=self.owner, only_if_needed=self._only_if_needed)
        plan = await run_activity(PlanActivities.plan_or_adopt, call, "Plan, or adopt what is done")
        self._outline = plan.outline if plan else self._outline
        return plan

    async def _run_stages(self, plan: PlanResult) -> Ending:
        begun, wave = plan.furthest or (None, 0)
        # Work that this run was not handed means that an earlier one was terminated, or lost with Temporal's data.
        cursor = (self._cursor or Cursor(needs_review=begun is not None)).but(wave=wave)
        self._cursor = Cursor()
        for number, index in enumerate(plan.outline.order(begun)):
            # A new run looks at the last stage that began once more, so it must get beyond that one.
            if number > (begun is not None) and history_is_long():
                self.continue_as_new(cursor)
            if (result := await self._run_stage(index, cursor)) is None:
                return "cancelled"
            self._last = result.overview
            cursor = result.cursor
        return "succeeded"

    async def _run_stage(self, index: int, cursor: Cursor) -> StageResult | None:
        """None means that the stage was stopped. One that is terminated is run again, and then waits for a person."""
        while True:
            hook = self._outline.stage(index).hook
            self._show(Overview(summary=Summary(phase=Phase.RUNNING), stage=hook.beside if hook else index))
            try:
                return await self._follow_stage(
                    StageJob(owner=self.owner, outline=self._outline, stage=index, cursor=cursor)
                )
            except WorkflowAlreadyStartedError:
                await workflow.sleep(1, summary="Wait for a lost run's stage to end")
            except ChildWorkflowError as error:
                if isinstance(error.__cause__, CancelledError):
                    return None
                if not isinstance(error.__cause__, TerminatedError):
                    raise
                cursor = Cursor(needs_review=True)

    async def _follow_stage(self, job: StageJob) -> StageResult:
        """The watcher signals a running stage directly. A signal that came here instead is passed on to it."""
        outline = job.outline.stage(job.stage)
        self.changed = False
        stage = await workflow.start_child_workflow(
            "Stage",
            job,
            result_type=StageResult,
            id=child_workflow_id(self.owner, outline.name),
            static_summary=f"{outline.name}: {count(outline.size, 'node')}"[:200],
            search_attributes=search.for_child(self.owner),
            memo=workflow.memo(),
        )
        while True:
            await workflow.wait_condition(lambda: self.changed or stage.done())
            if stage.done():
                break
            self.changed = False
            try:
                await stage.signal(CHANGED)
            except FailureError:
                self.changed = True
                break
        result: StageResult = await stage
        return result

    async def _finish(self, ending: Ending) -> None:
        call = FinishCall(
            owner=self.owner, ending=ending, cluster=self._outline.cluster, outline=self._outline, last=self._last
        )
        if ending != "succeeded":
            self.page.show("Stopping", "Each node is released once no command runs on it.")
        self._ending = await run_activity(EndActivities.finish, call, "Remove agents, cordons and locks")
        self.was_cancelled = self._ending.outcome in ("cancelled", "deleted")
        stages = describe_stages(self._outline, self._last, ended=True)
        self.page.show(self._ending.outcome.capitalize(), f"{self._ending.message}\n{stages}", is_final=True)

    async def is_wanted(self, has_work: bool) -> bool:
        """The planning activity reads the request too, so asking here would only add a row to the timeline."""
        self._only_if_needed = not has_work
        return True

    async def give_up(self, cause: str) -> None:
        summary, events = self.refusal(cause)
        call = ShowCall(owner=self.owner, overview=Overview(summary=summary, events=events))
        await run_local_activity(StatusActivities.show, call, f"Failed: {gist(cause)}")

    @workflow.signal(dynamic=True)
    def on_milestone(self, label: str, payloads: Sequence[RawValue]) -> None:
        """The signal is named after what happened, so that the timeline has a row that says so."""
        with suppress(IndexError, RuntimeError, ValueError):  # Anyone may send a signal by any name.
            overview = workflow.payload_converter().from_payload(payloads[0].payload, Overview)
            self._last = overview
            self._show(overview)

    def _show(self, now: Overview) -> None:
        summary = now.summary
        headline = f"{self._outline.goal}: {summary.phase}, stage {(now.stage or 0) + 1} of {len(self._outline.stages)}"
        stage = summary.stage_name
        links = {f"The nodes of {stage}": child_workflow_id(self.owner, stage)} if stage else {}
        self.page.show(headline, "\n".join([*explanation(summary), describe_stages(self._outline, now)]), links)


def workflow_named(kind: str) -> type:
    """The sandbox looks a workflow's class up by its name, so the subclass keeps that."""
    subclass: type = type(RolloutWorkflow.__name__, (RolloutWorkflow,), {"__module__": __name__})
    return workflow.defn(name=kind)(subclass)
