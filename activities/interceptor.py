"""What every activity gets for free: heartbeats, errors sorted into retry or stop, and its cause in the status."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import structlog
from pydantic import ValidationError
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

from slipway_operator.activities.context import NotYet
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.status import Summary, summary_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

log = structlog.get_logger()

_SLOWEST_FAILURE = 60.0


class ActivityCare(Interceptor):
    def __init__(self, kube: Kube) -> None:
        self._kube = kube

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next, self._kube)


class _Inbound(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, kube: Kube) -> None:
        super().__init__(next)
        self._kube = kube

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        owner = input.args[0].owner if input.args and isinstance(input.args[0], ResourceInput) else None
        beating = asyncio.create_task(self._beat(owner)) if not info.is_local else None
        began = time.monotonic()
        with structlog.contextvars.bound_contextvars(
            resource=str(owner or ""), workflow_id=info.workflow_id, activity=info.activity_type
        ):
            try:
                result = await super().execute_activity(input)
            except Exception as error:
                failure = classify(error)
                log.warning("activity failed", attempt=info.attempt, cause=failure.message, exc_info=not failure.type)
                if owner and not info.is_local:
                    cause = "" if failure.non_retryable else f"{info.activity_type}: {failure.message}"
                    await self._publish_cause(owner, cause)
                    activity.heartbeat(min(time.monotonic() - began, _SLOWEST_FAILURE))
                raise failure from None
            finally:
                if beating:
                    beating.cancel()
        if owner and info.attempt > 1:
            await self._publish_cause(owner, "")
        return result

    async def _beat(self, owner: Ref | None) -> None:
        """A retry that outlives the attempt before it has got past that failure, and may now wait for a long time."""
        info = activity.info()
        # A call to a cluster that does not answer takes long to fail, and its cause must stay on show meanwhile.
        past_the_failure = time.monotonic() + 3 + sum(info.heartbeat_details)
        shows_cause = info.attempt > 1
        await asyncio.sleep(1)
        while True:
            activity.heartbeat()
            if owner and shows_cause and time.monotonic() > past_the_failure:
                shows_cause = False
                await self._publish_cause(owner, "")
            await asyncio.sleep(2)

    async def _publish_cause(self, owner: Ref, cause: str) -> None:
        def with_cause(obj: Json) -> Summary:
            return summary_of(obj).but(retrying=cause[:500])

        def is_news(obj: Json) -> bool:
            return summary_of(obj).retrying != cause[:500]

        with suppress(KubeError, TimeoutError):
            async with asyncio.timeout(3):
                await publish(self._kube, owner, with_cause, only_if=is_news)


def classify(error: Exception) -> ApplicationError:
    """Only an unexpected error has no type."""
    if isinstance(error, ApplicationError):
        return error
    if isinstance(error, BadInput):
        return ApplicationError(str(error), type="BadInput", non_retryable=True)
    if isinstance(error, ValidationError):
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
        return ApplicationError(f"invalid {error.title}: {problems}", type="BadInput", non_retryable=True)
    if isinstance(error, KubeError):
        return ApplicationError(str(error), type="KubernetesError", non_retryable=error.is_final)
    if isinstance(error, NotYet):
        return ApplicationError(str(error), type="NotYet", category=ApplicationErrorCategory.BENIGN)
    return ApplicationError(f"{type(error).__name__}: {error}")
