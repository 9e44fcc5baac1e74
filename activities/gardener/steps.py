"""The steps of an operation on a ContainerRuntime. Each does nothing if the object now asks for another one."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError

from slipway_operator.activities.context import Activities, NotYet
from slipway_operator.activities.gardener import contract
from slipway_operator.activities.gardener.actuator import (
    LONGEST_MESSAGE,
    ActuatorError,
    Job,
    actuator_for,
    actuator_types,
)
from slipway_operator.activities.gardener.contract import Operation, Verb
from slipway_operator.activities.gardener.models import CLUSTER, FORCE_DELETION, Shoot
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.status import Change, publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import add_finalizer
from slipway_operator.core.status import Event, Phase, Summary
from slipway_operator.core.text import format_duration
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import changes_to

log = structlog.get_logger()

ATTEMPT_FAILED = "ActuatorFailed"
"""The type of a failure whose one detail is an `ActuatorResult`."""
_STOP_TIMEOUT = 30
_LONGEST_ATTEMPT = timedelta(hours=1)
_WITHOUT_THE_SHOOT = (
    f"If the Shoot is gone for good, have Gardener delete it by force: annotate it with {FORCE_DELETION}=true."
)


class NextOperation(Model):
    operation: Operation | None = None
    summary: Summary | None = None
    """Why nothing is done. Unless it is settled, the operation is held back until something changes."""


class OperationInput(ResourceInput):
    operation: Operation

    def is_current(self, obj: Json) -> bool:
        """Whether the object still asks for this operation."""
        return contract.request_of(obj) == self.operation.request


class ActuatorResult(Model):
    message: str = ""
    failed: bool = False
    codes: list[str] = []
    hopeless: bool = False
    """Only a change to the resource can help."""
    superseded: bool = False

    def summary(self, operation: Operation) -> Summary:
        if self.hopeless:
            return Summary(phase=Phase.FAILED, waiting_for="a corrected spec", message=self.message)
        if self.failed:
            return Summary(phase=operation.phase, waiting_for="a retry", message=self.message)
        return Summary(phase=Phase.SUCCEEDED, message=self.message, settled=True)


class OperationProgress(OperationInput):
    summary: Summary
    result: ActuatorResult = ActuatorResult()


class OperationActivities(Activities):
    @activity.defn(name="gardener-decide")
    async def decide(self, about: ResourceInput) -> NextOperation:
        obj = await self.kube.read(about.owner)
        if obj is None or not contract.is_ours(obj, actuator_types()):
            return NextOperation()
        operation = contract.next_operation(obj)
        if operation is None:
            return NextOperation(summary=contract.idle_summary(about.owner, obj))
        shoot = await self._shoot(about.owner)
        name = about.owner.namespace
        if shoot.failed:
            message = f"The Shoot has failed, so the {operation.verb} is skipped until Gardener retries the Shoot."
            return NextOperation(summary=Summary(waiting_for="the failed Shoot", message=message))
        if not shoot.known and operation.verb is not Verb.DELETE:
            message = f"There is no Cluster {name} to describe the Shoot. Gardener creates it with the namespace."
            return NextOperation(summary=Summary(waiting_for=f"Cluster {name}", message=message))
        return NextOperation(operation=operation)

    @activity.defn(name="gardener-begin")
    async def begin(self, step: OperationProgress) -> None:
        """The status says Processing before the annotation goes, so the object never forgets the request."""
        operation = step.operation
        doing = operation.verb.doing
        if operation.verb in (Verb.RECONCILE, Verb.RESTORE):
            await self.kube.edit(
                step.owner, lambda obj: add_finalizer(obj, contract.FINALIZER) if step.is_current(obj) else {}
            )
        status = partial(contract.processing, operation=operation, description=doing, progress=1, now=datetime.now(UTC))
        await self._publish(step, status, [operation.event(doing)], contract.take_request)

    @activity.defn(name="gardener-actuate")
    async def actuate(self, step: OperationInput) -> ActuatorResult:
        """Run the actuator until it ends or the request changes."""

        async def superseded() -> bool:
            obj = await self.kube.read(step.owner)
            return obj is None or contract.is_superseded(obj, step.operation)

        obj = await self.kube.read(step.owner)
        if obj is None or contract.is_superseded(obj, step.operation):
            return ActuatorResult(superseded=True)
        job = Job(self.context, step.owner, obj, await self._shoot(step.owner), step.operation)
        working = asyncio.create_task(_run_actuator(job, step.operation.verb))
        watching = asyncio.create_task(self.context.home.waits.until(superseded, changes_to(step.owner), deadline=None))
        try:
            await asyncio.wait((working, watching), return_when=asyncio.FIRST_COMPLETED)
            result = working.result() if working.done() else ActuatorResult(superseded=bool(watching.result()))
        finally:
            working.cancel()
            watching.cancel()
            await asyncio.gather(working, watching, return_exceptions=True)
        if result.failed:
            raise ApplicationError(result.message, result, type=ATTEMPT_FAILED, non_retryable=True)
        return result

    @activity.defn(name="gardener-record-error")
    async def record_error(self, step: OperationProgress) -> None:
        """The same error again writes nothing."""
        operation = step.operation
        result = step.result

        def error_status(obj: Json) -> Json:
            return contract.failed(obj, operation, result.message, result.codes, datetime.now(UTC))

        obj = await self.kube.read(step.owner)
        news = [operation.event(result.message, warning=True)] if obj and error_status(obj) else []
        await self._publish(step, error_status, news)

    @activity.defn(name="gardener-record-success")
    async def record_success(self, step: OperationProgress) -> None:
        operation = step.operation
        message = step.result.message

        def success_status(obj: Json) -> Json:
            return {} if operation.recorded else contract.succeeded(obj, operation, message, datetime.now(UTC))

        await self._publish(
            step, success_status, [operation.event(message)], lambda obj: contract.let_go(obj, operation)
        )

    @activity.defn(name="gardener-abort")
    async def abort(self, about: ResourceInput) -> Summary | None:
        """Ends whatever the object asks for as Aborted, so that only a new request starts work again."""
        obj = await self.kube.read(about.owner)
        operation = contract.next_operation(obj) if obj and contract.is_ours(obj, actuator_types()) else None
        if obj and operation and not operation.recorded:
            note = await _stop_actuator(Job(self.context, about.owner, obj, await self._shoot(about.owner), operation))
            message = contract.abort_message(about.owner, operation, note)
            status = partial(contract.aborted, operation=operation, description=message, now=datetime.now(UTC))
            await publish(self.kube, about.owner, None, status=status)
            obj = await self.kube.edit(about.owner, contract.drop_request)
        return contract.idle_summary(about.owner, obj) if obj else None

    async def _publish(
        self, step: OperationProgress, status: Change, events: list[Event], then: Change = lambda _: {}
    ) -> None:
        await publish(
            self.kube, step.owner, step.summary, status=status, events=events, along_with=then, only_if=step.is_current
        )

    async def _shoot(self, owner: Ref) -> Shoot:
        return Shoot.of(await self.kube.get(CLUSTER, owner.namespace))


async def _run_actuator(job: Job, verb: Verb) -> ActuatorResult:
    def failure(cause: object, codes: list[str], *, hopeless: bool = False) -> ActuatorResult:
        message = f"{verb.doing} failed: {cause}"[:LONGEST_MESSAGE]
        return ActuatorResult(message=message, failed=True, codes=codes, hopeless=hopeless)

    deadline = asyncio.timeout(_LONGEST_ATTEMPT.total_seconds())
    try:
        actuator = actuator_for(job.manifest["spec"]["type"])
        if verb in (Verb.RECONCILE, Verb.RESTORE):
            actuator.validate(job.spec)
        async with deadline:
            note = await getattr(actuator, verb)(job)
    except BadInput as error:
        return failure(error, [contract.CONFIGURATION_PROBLEM], hopeless=True)
    except ActuatorError as error:
        return failure(error, error.codes)
    except (KubeError, NotYet) as error:
        return failure(f"{error}\n{_WITHOUT_THE_SHOOT}" if verb is Verb.DELETE else error, [])
    except Exception as error:
        if deadline.expired():
            return failure(f"the actuator did not return within {format_duration(_LONGEST_ATTEMPT)}", [])
        log.exception("actuator crashed", verb=verb)
        return failure(f"{type(error).__name__}: {error}", [])
    return ActuatorResult(message=f"{verb.done}. {note or ''}".strip()[:LONGEST_MESSAGE])


async def _stop_actuator(job: Job) -> str:
    """A Shoot that is out of reach does not hold up the cancellation."""
    try:
        async with asyncio.timeout(_STOP_TIMEOUT):
            note = await actuator_for(job.manifest["spec"]["type"]).stop(job)
    except Exception as error:
        note = f"Work in the Shoot may go on, because stopping it failed: {str(error) or type(error).__name__}"
    return (note or "")[:LONGEST_MESSAGE]
