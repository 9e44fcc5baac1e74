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

from slipway_operator.activities.rollout.finish import EndActivities
from slipway_operator.activities.rollout.payloads import (
    NOTE,
    Cursor,
    Ending,
    FinishCall,
    Note,
    PlanCall,
    PlanResult,
    RolloutResult,
    ShowCall,
    StageJob,
    StageResult,
)
from slipway_operator.activities.rollout.plan.freeze import PlanActivities
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.decisions import PLAN_TOKEN
from slipway_operator.core.overview import Overview, describe_stages
from slipway_operator.core.plan import Outline
from slipway_operator.core.status import Event, Phase, Question, Summary, child_workflow_id
from slipway_operator.core.text import count, first_line
from slipway_operator.workflows import search
from slipway_operator.workflows.base import CHANGED, ObjectWorkflow, Start, history_is_long
from slipway_operator.workflows.calls import detail_of, run_activity, run_local_activity, show_in_ui
from slipway_operator.workflows.released.rollout import ReleasedRollout


@workflow.defn(name="Rollout")
class RolloutWorkflow(ObjectWorkflow):
    """`workflow_named` registers it under each kind's name. The kind's driver holds all that differs."""

    runs_once = True
    honours_cancel = True

    @workflow.init
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._continued = start.continued
        self._bookmark = start.bookmark
        self._only_if_needed = True
        self._outline = Outline()
        self._last: Overview | None = None
        self._result: RolloutResult | None = None

    @workflow.run
    async def run(self, start: Start) -> RolloutResult | None:
        if workflow.patched("stage-workflows"):
            await self.serve(self._roll_out)
        else:
            released = ReleasedRollout(start, insisted=self._insisted)
            await released.serve(released.roll_out)
        return self._result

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
        position = self._bookmark[:2] if self._bookmark else None
        call = PlanCall(owner=self.owner, position=position, only_if_needed=self._only_if_needed)
        plan = await run_activity(PlanActivities.plan_or_adopt, call, "Plan, or adopt what is done")
        self._outline = plan.outline if plan else self._outline
        return plan

    async def _run_stages(self, plan: PlanResult) -> Ending:
        first, wave = plan.furthest or (0, 0)
        # Work that this workflow did not do means that an earlier one was terminated, or lost with Temporal's data.
        recovering = plan.furthest is not None and not self._continued
        cursor = Cursor(wave=wave, finished=self._bookmark[2] if self._bookmark else 0, recovering=recovering)
        self._continued = True
        self._bookmark = None
        for index in range(first, len(plan.outline.stages)):
            if index > first and history_is_long() and not cursor.recovering:
                workflow.continue_as_new(Start(owner=self.owner, continued=True, bookmark=(index, 0, 0)))
            if (result := await self._run_stage(index, cursor)) is None:
                return "cancelled"
            self._last = result.overview
            cursor = Cursor(recovering=result.recovering, pace=result.pace)
        return "succeeded"

    async def _run_stage(self, index: int, cursor: Cursor) -> StageResult | None:
        """None means that it was stopped. One that is terminated is run again, and then waits for a person."""
        while True:
            self._show(index)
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
                cursor = Cursor(recovering=True)

    async def _follow_stage(self, job: StageJob) -> StageResult:
        """The watcher wakes a stage directly. Only what finds none running comes here, to be passed on."""
        outline = job.outline.stages[job.stage]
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
            show_in_ui(
                "Stopping",
                f"Each node is released once no command runs on it.\nSee: slipway status {self.owner.argument}",
            )
        self._result = await run_activity(EndActivities.finish, call, "Remove agents, cordons and locks")
        self.was_cancelled = self._result.outcome in ("cancelled", "deleted")
        stages = describe_stages(self._outline, self._last, ended=True)
        show_in_ui(self._result.outcome.capitalize(), f"{self._result.message}\n{stages}")

    async def is_wanted(self, insisted: bool) -> bool:
        """Planning finds that out, which saves a row."""
        self._only_if_needed = not insisted
        return True

    async def give_up(self, cause: str) -> None:
        question = Question(answer="retry", token=f"{PLAN_TOKEN}{self.observed}")
        summary = self.stamp(Summary(phase=Phase.FAILED, message=cause, questions=[question], settled=True))
        event = Event(reason="Refused", message=cause, warning=True, occasion=self.observed)
        call = ShowCall(owner=self.owner, overview=Overview(summary=summary, events=[event]))
        await run_local_activity(StatusActivities.show, call, f"Failed: {first_line(cause)}")

    @workflow.signal(dynamic=True)
    def on_milestone(self, label: str, payloads: Sequence[RawValue]) -> None:
        """A stage names this signal after what happened, so that the timeline has a row that says so."""
        with suppress(IndexError, RuntimeError, ValueError):  # Anyone may send a signal by any name.
            overview = workflow.payload_converter().from_payload(payloads[0].payload, Overview)
            self._last = overview
            self._show(overview.stage or 0)

    @workflow.signal(name=NOTE)
    def on_note(self, note: Note) -> None:
        """Only a node that a run of format 1 started sends one here."""

    def _show(self, index: int) -> None:
        stages = self._outline.stages
        now = self._last if self._last and self._last.stage == index else Overview(summary=Summary(), stage=index)
        needs_person = now.summary.phase in (Phase.FAILED, Phase.PAUSED) or now.failed or now.summary.questions
        news = f"{now.summary.message}\n" if needs_person else ""
        show_in_ui(
            f"{self._outline.goal}: stage {index + 1} of {len(stages)}", news + describe_stages(self._outline, now)
        )


def workflow_named(kind: str) -> type:
    """The sandbox looks a workflow's class up by its name, so the subclass keeps that."""
    subclass: type = type(RolloutWorkflow.__name__, (RolloutWorkflow,), {"__module__": __name__})
    return workflow.defn(name=kind)(subclass)
