"""What the workflows of all kinds have in common: one per object, woken by a signal, and never silent on failure."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    ChildWorkflowError,
    FailureError,
    is_cancelled_exception,
)

from slipway_operator.activities.requests import Cursor, Publication, RequestActivities, ResourceInput, Start
from slipway_operator.core.decisions import PLAN_TOKEN
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import Event, Phase, Question, Summary, explanation
from slipway_operator.core.text import gist
from slipway_operator.workflows.calls import (
    Input,
    Method,
    Output,
    cause_of,
    run_activity,
    run_local_activity,
)
from slipway_operator.workflows.page import UiPage

GENERATION = 7
"""Raise it with any change to what a workflow calls. Workers then replace the running workflows; see worker.migrate."""
GENERATION_MEMO = "generation"
"""Versions 0.1.0 and 0.2.0 wrote none."""
CHANGED = "changed"
_HISTORY_LIMIT = 3000
T = TypeVar("T")


class Superseded(Exception):
    """The object has changed or is gone, so the rest of the runbook no longer applies."""


class ObjectWorkflow:
    """The base of every resource's workflow. A subclass's `@workflow.run` passes one readable runbook to `serve`."""

    cleans_up = False
    """Run the runbook for an object that has vanished too, as when someone removed its finalizer."""
    runs_once = False
    """Nothing starts the resource again once it has ended."""
    honours_cancel = False
    """The runbook stops by itself on `slipway.dev/cancel`. Any other is interrupted by a cancellation in Temporal."""

    @workflow.init
    def __init__(self, start: Start) -> None:
        self.owner = start.owner
        self.about = ResourceInput(owner=start.owner)
        self.page = UiPage(start.owner)
        self.changed = False
        """The request or something related has changed since this was last cleared."""
        self.observed = ""
        """The fingerprint of the request in hand."""
        self.was_cancelled = False
        self._result = "Nothing was asked."
        self._has_work = start.cursor is not None
        """There is work even if the resource looks settled."""
        self._inherits_cancellation = start.cancelled

    @workflow.signal(name=CHANGED)
    def on_changed(self, related: str = "") -> None:
        """`related` names another object, whose change gives work even when the resource itself looks settled."""
        self.changed = True
        self._has_work = self._has_work or bool(related)

    async def serve(self, runbook: Callable[[], Awaitable[None]]) -> str:
        """Follow the runbook for the request, and again for any that arrives meanwhile. Says how the last one ended."""
        with self.page.closing():
            return await self._serve(runbook)

    async def _serve(self, runbook: Callable[[], Awaitable[None]]) -> str:
        if self._inherits_cancellation:
            await self._take_over_cancellation()
        while True:
            await outlast_cancellation(self._serve_request(runbook), self._on_cancel)
            if self.was_cancelled:
                await request_own_cancellation(self.about)
            if not self.changed:
                break
            # A run can be cancelled only once, so a new request after a cancellation gets a new run.
            if history_is_long() or (self.was_cancelled and not self.runs_once):
                workflow.continue_as_new(Start(owner=self.owner, cursor=Cursor() if self._has_work else None))
        if self.was_cancelled:
            raise asyncio.CancelledError
        return self._result

    async def _serve_request(self, runbook: Callable[[], Awaitable[None]]) -> None:
        has_work = self._has_work
        self._has_work = False
        self.changed = False
        wanted = await self.is_wanted(has_work)
        try:
            if wanted:
                await runbook()
        except Superseded:
            pass
        except (ActivityError, ChildWorkflowError) as error:
            if is_cancelled_exception(error):
                raise
            await self.give_up(cause_of(error))
            if not self.changed:
                raise ApplicationError(cause_of(error), type="Refused") from None

    async def is_wanted(self, has_work: bool) -> bool:
        request = await run_local_activity(RequestActivities.read_request, self.about, "Read the request")
        self.observed = request.fingerprint
        return self.cleans_up if request.gone else request.needs_work or has_work

    async def step(self, method: Method[Input, Output], argument: Input, summary: str) -> Output:
        """An activity of a runbook that a cancellation in Temporal interrupts."""
        try:
            result = await run_activity(method, argument, summary)
        except ActivityError:
            _heed_cancellation()
            raise
        _heed_cancellation()
        return result

    async def until_changed(self, at_most: timedelta | None = None, summary: str = "") -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self.changed, timeout=at_most, timeout_summary=summary[:200])

    def start_over(self) -> NoReturn:
        self.changed = True
        raise Superseded

    def continue_as_new(self, cursor: Cursor | None = None) -> NoReturn:
        workflow.continue_as_new(Start(owner=self.owner, cursor=cursor or Cursor()))

    async def _on_cancel(self, work: asyncio.Task[None]) -> None:
        if self.honours_cancel:
            await cancel_resource(self.owner)
            self.changed = True
            return
        work.cancel()
        with suppress(asyncio.CancelledError, FailureError):
            await work
        await self.cancelled()
        raise asyncio.CancelledError

    async def _take_over_cancellation(self) -> None:
        if self.honours_cancel:
            await cancel_resource(self.owner)
        elif await self.is_wanted(has_work=True):
            self._has_work = False
            await self.cancelled()

    async def cancelled(self) -> None:
        """Say on the resource that a cancellation has interrupted the runbook. For those that do not honour cancel."""
        raise NotImplementedError

    async def give_up(self, cause: str) -> None:
        """Called when an activity fails for good. Override it to say so in the kind's own status as well."""
        await self.publish(*self.refusal(cause))

    def refusal(self, cause: str) -> tuple[Summary, list[Event]]:
        """A resource that runs once is asked for a retry. Any other goes on when it is edited."""
        questions = [Question(answer="retry", token=f"{PLAN_TOKEN}{self.observed}")] if self.runs_once else []
        summary = self.stamp(Summary(phase=Phase.FAILED, message=cause, questions=questions, settled=True))
        return summary, [Event(reason="Refused", message=cause, warning=True, occasion=self.observed)]

    async def publish(self, summary: Summary, events: Sequence[Event] = ()) -> None:
        """Write the status annotation. `settled=True` tells the watcher that this request needs no more work."""
        publication = Publication(owner=self.owner, summary=self.stamp(summary), events=list(events))
        await run_local_activity(RequestActivities.publish, publication, f"{summary.phase}: {gist(summary.message)}")

    def stamp(self, summary: Summary) -> Summary:
        """Show a summary in the Temporal UI, and return it marked as this workflow's."""
        self.was_cancelled = summary.phase == Phase.CANCELLED
        ended = summary.settled or summary.finished
        self._result = f"{summary.phase if ended else 'Superseded'}: {gist(summary.message)}"
        self.page.show(summary.phase, "\n".join(explanation(summary)), is_final=ended)
        return summary.but(workflow_id=self.owner.workflow_id, observed=self.observed)


def _heed_cancellation() -> None:
    """An activity that ends before it hears of a cancellation swallows it."""
    if workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError


def history_is_long() -> bool:
    info = workflow.info()
    return info.get_current_history_length() > _HISTORY_LIMIT or info.is_continue_as_new_suggested()


async def outlast_cancellation(
    work: Coroutine[Any, Any, T], on_cancel: Callable[[asyncio.Task[T]], Awaitable[None]]
) -> T:
    """A cancellation does not interrupt `work`, which may be waiting for a command. `on_cancel` asks it to stop."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if workflow.cancellation_reason() is None or task.cancelled():
            raise
    await on_cancel(task)
    return await task


async def cancel_resource(owner: Ref) -> None:
    await run_activity(RequestActivities.cancel_resource, ResourceInput(owner=owner), "Cancel the resource")


async def request_own_cancellation(about: ResourceInput) -> None:
    """After this, raising CancelledError ends the run as Canceled rather than as Failed."""
    if workflow.cancellation_reason() is None:
        with suppress(asyncio.CancelledError, FailureError):
            await run_local_activity(RequestActivities.cancel_run, about, "End as cancelled")
            await workflow.wait_condition(lambda: False)
