"""How workflows call activities. Timeouts and retries are decided here, once."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, FailureError, is_cancelled_exception

Input = TypeVar("Input")
Output = TypeVar("Output")
Method = Callable[[Any, Input], Awaitable[Output]]

UNCACHED = "uncached"
"""Memo of a workflow started by a worker that keeps no workflows in memory, where local activities stall."""

_PATIENTLY: dict[str, Any] = {
    "start_to_close_timeout": timedelta(days=30),
    "heartbeat_timeout": timedelta(seconds=10),
    "retry_policy": RetryPolicy(initial_interval=timedelta(milliseconds=250), maximum_interval=timedelta(seconds=10)),
    "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
}


async def run_activity(
    method: Method[Input, Output], argument: Input, summary: str, *, task_queue: str | None = None
) -> Output:
    """Run an activity until it succeeds or fails for good. If cancelled, wait until it has stopped.

    A wait carries its own deadline in its input, so a retry does not extend it. A dead worker shows by its heartbeat.
    """
    result = await workflow.execute_activity_method(
        cast(Any, method), argument, task_queue=task_queue, summary=summary[:200], **_PATIENTLY
    )
    return cast(Output, result)


async def run_activity_named(name: str, argument: object, summary: str, result_type: type[Output]) -> Output:
    result = await workflow.execute_activity(
        name, argument, result_type=result_type, summary=summary[:200], **_PATIENTLY
    )
    return cast(Output, result)


async def run_local_activity(method: Method[Input, Output], argument: Input, summary: str) -> Output:
    """For brief bookkeeping that is safe to repeat even after later `run_local_activity` calls have run.

    It tries once as a local activity, which saves a round trip, and leaves retries to a regular one, whose retries
    show in the UI and add no history.
    """
    if workflow.memo_value(UNCACHED, False):
        return await run_activity(method, argument, summary)
    try:
        result = await workflow.execute_local_activity_method(
            cast(Any, method),
            argument,
            summary=summary[:200],
            start_to_close_timeout=timedelta(seconds=5),
            retry_policy=RetryPolicy(maximum_attempts=1),
        )
    except FailureError as error:  # A local activity's failure comes bare, not as an ActivityError.
        if is_cancelled_exception(error) and workflow.cancellation_reason() is not None:
            raise
        return await run_activity(method, argument, summary)
    return cast(Output, result)


def cause_of(error: BaseException) -> str:
    """The innermost message, without Temporal's wrappers."""
    while error.__cause__:
        error = error.__cause__
    return error.message if isinstance(error, ApplicationError) else str(error)


def detail_of(error: BaseException, error_type: str | None = None) -> Any:
    """What an activity or a child attached to its failure, if that is of the given type."""
    cause = error.__cause__
    fits = isinstance(cause, ApplicationError) and error_type in (None, cause.type) and cause.details
    return cast(ApplicationError, cause).details[0] if fits else None
