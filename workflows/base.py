"""What the workflows of all kinds have in common: one per object, woken by a signal, and never silent on failure."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    ChildWorkflowError,
    FailureError,
    is_cancelled_exception,
)

from slipway_operator.activities.requests import Publication, RequestActivities, ResourceInput
from slipway_operator.activities.requests import Start as Start
from slipway_operator.core.status import Event, Phase, Summary
from slipway_operator.core.text import first_line
from slipway_operator.workflows.calls import (
    Input,
    Method,
    Output,
    cause_of,
    run_activity,
    run_local_activity,
    show_in_ui,
)

T = TypeVar("T")
CHANGED = "changed"
_HISTORY_LIMIT = 3000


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


async def request_own_cancellation(about: ResourceInput) -> None:
    """After this, raising CancelledError ends the run as Canceled rather than as Failed."""
    if workflow.cancellation_reason() is None:
        with suppress(asyncio.CancelledError, FailureError):
            await run_local_activity(RequestActivities.cancel_run, about, "End as cancelled")
            await workflow.wait_condition(lambda: False)


class ObjectWorkflow:
    """Subclasses add `@workflow.init` and `@workflow.run`, and pass one readable sequence to `serve`."""

    cleans_up = False
    """Run the sequence for an object that has vanished too, as when someone removed its finalizer."""
    runs_once = False
    """Nothing starts the resource again once it has ended."""
    honours_cancel = False
    """The sequence stops by itself on `slipway.dev/cancel`. Any other is interrupted by a cancellation in Temporal."""

    def __init__(self, start: Start) -> None:
        self.owner = start.owner
        self.about = ResourceInput(owner=start.owner)
        self.changed = False
        """The request or something related has changed since this was last cleared."""
        self.observed = ""
        self.was_cancelled = False
        self._insisted = start.continued

    @workflow.signal(name=CHANGED)
    def on_changed(self, related: str = "") -> None:
        """`related` names another object whose change gives work even when the owner itself looks settled."""
        self.changed = True
        self._insisted = self._insisted or bool(related)

    async def serve(self, converge: Callable[[], Awaitable[None]]) -> None:
        """Run `converge` for the request, and again for any that arrives meanwhile. Then the workflow ends."""
        while True:
            await outlast_cancellation(self._serve_request(converge), self._on_cancel)
            ends_cancelled = self.was_cancelled and workflow.patched("end-as-cancelled")
            if ends_cancelled:
                await request_own_cancellation(self.about)
            if not self.changed:
                break
            # A run can be cancelled only once, so a new request after a cancellation gets a new run.
            if history_is_long() or (ends_cancelled and not self.runs_once):
                workflow.continue_as_new(Start(owner=self.owner, continued=self._insisted))
        if ends_cancelled:
            raise asyncio.CancelledError

    async def _serve_request(self, converge: Callable[[], Awaitable[None]]) -> None:
        insisted = self._insisted
        self._insisted = False
        self.changed = False
        wanted = await self.is_wanted(insisted)
        try:
            if wanted:
                await converge()
        except (ActivityError, ChildWorkflowError) as error:
            if is_cancelled_exception(error):
                raise
            await self.give_up(cause_of(error))
            if not self.changed:
                raise ApplicationError(cause_of(error), type="Refused") from None

    async def is_wanted(self, insisted: bool) -> bool:
        request = await run_local_activity(RequestActivities.read_request, self.about, "Read the request")
        self.observed = request.fingerprint
        return request.needs_work or (insisted and not request.gone) or (request.gone and self.cleans_up)

    async def _on_cancel(self, work: asyncio.Task[None]) -> None:
        honoured = workflow.patched("cancel-resource")
        if honoured and self.honours_cancel:
            await run_activity(RequestActivities.cancel_resource, self.about, "Cancel the resource")
            self.changed = True
            return
        work.cancel()
        with suppress(asyncio.CancelledError, FailureError):
            await work
        if honoured:
            await self.cancelled()
        raise asyncio.CancelledError

    async def cancelled(self) -> None:
        """Called once a cancellation has interrupted the sequence. Override it to say so in the kind's status too."""
        message = "Cancelled in Temporal. Nothing more is done until the resource is edited."
        event = Event(reason="Cancelled", message=message, warning=True, occasion=self.observed)
        await self.publish(Summary(phase=Phase.CANCELLED, message=message, settled=True), [event])

    async def give_up(self, cause: str) -> None:
        """Called when an activity fails for good. Override it to say so in the kind's own status as well."""
        event = Event(reason="Refused", message=cause, warning=True, occasion=self.observed)
        await self.publish(Summary(phase=Phase.FAILED, message=cause, settled=True), [event])

    async def publish(self, summary: Summary, events: Sequence[Event] = ()) -> None:
        """Write the status annotation. `settled=True` tells the watcher that this request needs no more work."""
        publication = Publication(owner=self.owner, summary=self.stamp(summary), events=list(events))
        await run_local_activity(
            RequestActivities.publish, publication, f"{summary.phase}: {first_line(summary.message)}"
        )

    def stamp(self, summary: Summary) -> Summary:
        """Show a summary in the Temporal UI, and return it marked as this workflow's."""
        self.was_cancelled = summary.phase == Phase.CANCELLED
        waiting = f"Waiting for {summary.waiting_for}\n" if summary.waiting_for else ""
        show_in_ui(summary.phase, waiting + summary.message)
        return summary.but(workflow_id=self.owner.workflow_id, observed=self.observed)


def history_is_long() -> bool:
    info = workflow.info()
    return info.get_current_history_length() > _HISTORY_LIMIT or info.is_continue_as_new_suggested()


class Runbook(ObjectWorkflow):
    _result = "Nothing was asked."

    async def follow(self, runbook: Callable[[], Awaitable[None]], released: Callable[[], Awaitable[None]]) -> str:
        """Says how the last request ended. A run that 0.1.0 began goes on in `released`."""
        await self.serve(runbook if workflow.patched("runbook") else released)
        return self._result

    async def step(self, method: Method[Input, Output], argument: Input, summary: str) -> Output:
        try:
            return await run_activity(method, argument, summary)
        finally:
            # An activity that ends before it hears of a cancellation swallows it.
            if workflow.cancellation_reason() is not None:
                raise asyncio.CancelledError

    def stamp(self, summary: Summary) -> Summary:
        self._result = f"{summary.phase if summary.settled else 'Superseded'}: {first_line(summary.message)}"
        return super().stamp(summary)
