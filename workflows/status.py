"""Publishes a stage's progress: on the resource, and on the resource's own page and timeline."""

from datetime import datetime, timedelta

from temporalio import workflow

from slipway_operator.activities.rollout.payloads import ShowCall
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.overview import Overview, Tally, milestone, overview_of
from slipway_operator.core.schedule import Wait, WaveState
from slipway_operator.core.status import explanation
from slipway_operator.core.text import gist
from slipway_operator.core.workloads import Choice
from slipway_operator.workflows.calls import run_local_activity
from slipway_operator.workflows.children import Inbox, StatusDue
from slipway_operator.workflows.page import UiPage

_FREE_MILESTONES = 200
"""For each stage. Temporal lets a run have only so many signals, so later ones come ever more seldom."""
_BETWEEN_TALLIES = timedelta(seconds=2)
_LEISURELY = timedelta(seconds=10)
"""When updates are this far apart, holding the next node back for one write costs next to nothing."""


class StatusPublisher:
    def __init__(self, page: UiPage, inbox: Inbox, milestones: int) -> None:
        self._page = page
        self._inbox = inbox
        self.overdue = False
        self.shown: Overview | None = None
        self.milestones = milestones
        self.decisions: list[str] = []
        """People's decisions that await a row in the timeline. Each gets it with the update that shows its effect."""
        self._shown_at = workflow.now()
        self._marked: Overview | None = None
        self._marked_at = workflow.now()

    async def show(self, state: WaveState, wait: Wait, *, hurried: bool = False) -> None:
        """When `hurried`, a change of counts soon after another is put off, since no node starts during a write."""
        overview = overview_of(state, wait)
        self._page.show(overview.summary.phase, "\n".join(explanation(overview.summary)))
        only_counts = self.shown and not self.decisions and overview.differs_only_in_tally(self.shown)
        is_due, self.overdue = self.overdue or self._is_leisurely, False
        if overview == self.shown == self._marked and not self.decisions:
            return
        if hurried and only_counts and not is_due:
            self._look_again_at(workflow.now() + _BETWEEN_TALLIES)
            return
        before = self.shown
        rows = [*self.decisions, *self._milestones(overview)]
        if overview != before or rows:
            self.decisions = []
            self._note(overview, rows)
            news = overview.but(events=[event for event in overview.events if not before or event not in before.events])
            call = ShowCall(owner=state.at.owner, overview=news, rows=rows)
            await run_local_activity(StatusActivities.show, call, gist(overview.summary.message))
        if overview != self._marked:
            self._look_again_at(self._next_milestone_at)

    def tally(self, state: WaveState) -> Tally | None:
        """For the activity that chooses nodes to write, which spares the timeline a row."""
        if self.shown and self._marked == self.shown and self._is_leisurely and not self.decisions:
            return Tally(state=state, shown=self.shown) if workflow.now() >= self._next_milestone_at else None
        return None

    def tallied(self, tally: Tally, choice: Choice) -> None:
        if overview := tally.after(choice):
            self._note(overview, self._milestones(overview))

    @property
    def _is_leisurely(self) -> bool:
        return workflow.now() - self._shown_at >= _LEISURELY

    @property
    def _next_milestone_at(self) -> datetime:
        return self._marked_at + _BETWEEN_TALLIES * max(0, self.milestones - _FREE_MILESTONES)

    def _milestones(self, overview: Overview) -> list[str]:
        """Whatever needs a person is told at once."""
        is_urgent = not (self._marked and overview.differs_only_in_tally(self._marked))
        is_told = overview != self._marked and (is_urgent or workflow.now() >= self._next_milestone_at)
        return [milestone(self._marked, overview)] if is_told else []

    def _note(self, overview: Overview, rows: list[str]) -> None:
        self.shown = overview
        self._shown_at = workflow.now()
        if rows:
            self.milestones += len(rows)
            self._marked = overview
            self._marked_at = workflow.now()

    def _look_again_at(self, moment: datetime) -> None:
        if (due := self._inbox.due_at(StatusDue)) is None or moment < due:
            self._inbox.put_at(StatusDue(), moment, "Next status update")
