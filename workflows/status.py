"""Publishes a stage's progress: on the resource, and as rows in the resource's timeline."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import FailureError

from slipway_operator.activities.rollout.payloads import ShowCall
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.kinds import Ref
from slipway_operator.core.overview import Overview, milestone, overview_of
from slipway_operator.core.schedule import Wait, WaveState
from slipway_operator.core.text import count, first_line
from slipway_operator.workflows.calls import run_local_activity, show_in_ui
from slipway_operator.workflows.children import Inbox, StatusDue

_MOST_MILESTONES = 200
"""For each stage. Temporal lets a run have only so many signals."""
_BETWEEN_COUNTS = 30
_BETWEEN_TALLIES = timedelta(seconds=2)


class StatusPublisher:
    def __init__(self, owner: Ref, inbox: Inbox, milestones: int) -> None:
        self._owner = owner
        self._inbox = inbox
        self.overdue = False
        self.shown: Overview | None = None
        self.milestones = milestones
        self.decisions: list[str] = []
        """People's decisions that await a row in the timeline. Each gets it with the update that shows its effect."""
        self._marked: Overview | None = None
        self._marked_at = workflow.time()

    async def show(self, state: WaveState, wait: Wait, *, hurried: bool = False) -> None:
        """When `hurried`, a mere change of counts is put off, since nodes cannot start while the status is written."""
        overview = overview_of(state, wait)
        show_in_ui(
            overview.summary.phase, (f"Waiting for {wait.reason}.\n" if wait.reason else "") + overview.summary.message
        )
        only_counts = self.shown and not self.decisions and overview.differs_only_in_tally(self.shown)
        if self.overdue or not (hurried and only_counts):
            self.overdue = False
            await self._publish(overview)
        elif overview != self.shown and not self._inbox.due_at(StatusDue):
            self._inbox.put_at(StatusDue(), workflow.now() + _BETWEEN_TALLIES, "Next status update")

    async def _publish(self, overview: Overview) -> None:
        summary = overview.summary
        before = self.shown
        if overview == before and not self.decisions:
            return
        self.shown = overview
        news = overview.but(events=[event for event in overview.events if not before or event not in before.events])
        call = ShowCall(owner=self._owner, overview=news)
        await run_local_activity(StatusActivities.show, call, f"{summary.phase}: {first_line(summary.message)}")
        while self.decisions:
            await self.mark(self.decisions.pop(0))
        if label := milestone(before, overview) or self._count(overview):
            await self.mark(label)

    def _count(self, overview: Overview) -> str:
        """Now and then, a row that says how many nodes are done. It also updates the resource's details."""
        moved = overview.done > (self._marked.done if self._marked else 0) and overview.running
        due = workflow.time() - self._marked_at >= _BETWEEN_COUNTS * max(1, self.milestones // 10)
        return f"{count(overview.done, 'node')} done" if moved and due else ""

    async def mark(self, label: str, *, always: bool = False) -> None:
        """Add a row to the resource's timeline. The UI labels a signal's row with its name, and nothing else."""
        if self.shown and (always or self.milestones < _MOST_MILESTONES):
            self.milestones += 1
            self._marked = self.shown
            self._marked_at = workflow.time()
            brief = self.shown.but(
                events=[], summary=self.shown.summary.but(questions=self.shown.summary.questions[:1])
            )
            with suppress(FailureError):
                await workflow.get_external_workflow_handle(self._owner.workflow_id).signal(label[:200], brief)
