"""One node through one stage: lock, the stage's steps, unlock."""

from temporalio import workflow
from temporalio.exceptions import ActivityError, ApplicationError, is_cancelled_exception

from slipway_operator.activities.rollout.node.lifecycle import NodeActivities
from slipway_operator.activities.rollout.payloads import (
    NOTE,
    STEP_FAILED,
    LockCall,
    NodeCall,
    NodeJob,
    Note,
    StepEnd,
    StepResult,
    UnlockCall,
)
from slipway_operator.core.progress import NodeState, Outcome, State
from slipway_operator.core.steps import step_type
from slipway_operator.workflows.calls import (
    cause_of,
    detail_of,
    run_activity,
    run_activity_named,
    run_local_activity,
)
from slipway_operator.workflows.page import UiPage

NODE_FAILED = "NodeFailed"
"""The type of the error that a failed node ends with. Its one detail is the node's state."""


@workflow.defn(name="MaintainNode")
class MaintainNode:
    """It ends as soon as the node fails or is paused. Its record lets a later run go on from that step.

    There is no `finally`: a failed node keeps its cordon and its lock until a person decides.
    A node that is prepared ahead of its place in the window has two runs, and no lock between them.
    """

    @workflow.init
    def __init__(self, job: NodeJob) -> None:
        self._job = job
        self._node = job.node_state
        self._page = UiPage(job.owner)

    @workflow.run
    async def run(self, job: NodeJob) -> NodeState:
        with self._page.closing():
            return await self._run(job)

    async def _run(self, job: NodeJob) -> NodeState:
        self._show()
        await self._lock()
        end = self._node.ahead or len(job.steps)
        while self._node.state == State.RUNNING and self._node.step < end:
            self._show()
            result = await self._perform()
            outcome = result.outcome
            is_last = self._node.step + 1 == end and outcome.result == "done" and not outcome.busy
            if result.node_state:
                self._node = result.node_state
            elif is_last and not self._may_wait_to_unlock():
                await self._unlock(outcome)
            else:
                await self._record(outcome)
        if self._node.state == State.RUNNING:
            await self._unlock()
        self._show(is_final=True)
        if self._node.state == State.FAILED:
            raise ApplicationError(self._node.message, self._node, type=NODE_FAILED)
        return self._node

    @workflow.signal(name=NOTE)
    def on_note(self, note: Note) -> None:
        self._show(f"Waiting for {note.in_full}" if note.text else "")

    async def _lock(self) -> None:
        call = LockCall(**{name: getattr(self._job, name) for name in LockCall.model_fields})
        summary = f"Lock {self._node.node}"
        locked = (
            await run_local_activity(NodeActivities.lock_node, call, summary) if self._job.lock_is_likely_free else None
        )
        self._node = locked or await run_activity(NodeActivities.lock_node, call, summary) or self._node

    async def _perform(self) -> StepResult:
        step = self._job.steps[self._node.step]
        traits = step_type(step.type)
        if self._job.dry_run:
            return StepResult(outcome=Outcome(result="dry run", output="Dry run: nothing was done."))
        try:
            return await run_activity_named(traits.activity, self._call(), self._labelled(step.title), StepResult)
        except ActivityError as error:
            if is_cancelled_exception(error):
                raise
            if outcome := detail_of(error, STEP_FAILED):
                return StepResult(outcome=outcome)
            return StepResult(outcome=Outcome.failure(cause_of(error)).but(busy=traits.runs_commands or None))

    async def _record(self, outcome: Outcome) -> None:
        summary = f"{self._labelled(self._job.steps[self._node.step].title)}: {outcome.result}"
        end = StepEnd(**dict(self._call()), outcome=outcome)
        self._node = await run_local_activity(NodeActivities.record_step, end, summary)

    async def _unlock(self, last_step: Outcome | None = None) -> None:
        run = run_activity if self._may_wait_to_unlock() else run_local_activity
        call = UnlockCall(**dict(self._call()), last_step=last_step)
        self._node = await run(NodeActivities.unlock_node, call, f"Unlock {self._node.node}")

    def _may_wait_to_unlock(self) -> bool:
        """For a control plane's health, or for a command that failed to end."""
        return self._job.control_plane or self._node.attempt > 1 or self._node.busy

    def _call(self) -> NodeCall:
        return NodeCall(owner=self._job.owner, stage=self._job.stage, node_state=self._node, parent=self._job.parent)

    def _labelled(self, title: str) -> str:
        return title if self._node.attempt == 1 else f"{title} (attempt {self._node.attempt})"

    def _show(self, waiting: str = "", *, is_final: bool = False) -> None:
        node = self._node
        dry_run = self._job.dry_run
        marks = ["skipped" if index in node.skipped else "dry run" if dry_run else "done" for index in range(node.step)]
        marks += [node.state, *["to do"] * len(self._job.steps)]
        steps = [f"  {mark:<9}{step.title}" for mark, step in zip(marks, self._job.steps, strict=False)]
        state = "dry run" if dry_run and node.over else node.state
        text = "\n".join([node.message, waiting, "Steps:", *steps])
        self._page.show(self._labelled(f"{node.node}: {state}"), text, is_final=is_final)
