"""A ContainerRuntime's workflow: take the request, run the actuator until it succeeds, and tell Gardener."""

from datetime import timedelta

from temporalio import workflow
from temporalio.exceptions import ActivityError

from slipway_operator.activities.gardener.contract import Operation
from slipway_operator.activities.gardener.steps import (
    ATTEMPT_FAILED,
    ActuatorResult,
    OperationActivities,
    OperationInput,
    OperationProgress,
)
from slipway_operator.activities.requests import Start
from slipway_operator.core.status import Event, Phase, Summary
from slipway_operator.workflows.base import ObjectWorkflow, history_is_long
from slipway_operator.workflows.calls import detail_of, run_activity, run_local_activity


@workflow.defn(name="ContainerRuntime")
class ContainerRuntimeWorkflow(ObjectWorkflow):
    @workflow.init
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._attempts = 0

    @workflow.run
    async def run(self, start: Start) -> str:
        return await self.serve(self._runbook)

    async def _runbook(self) -> None:
        decision = await run_local_activity(OperationActivities.decide, self.about, "Check the request and the Shoot")
        if operation := decision.operation:
            await self._begin(operation)
            result = await self._actuate(operation)
            if not result.superseded:
                await self._record(operation, result)
        elif decision.summary:
            await self.publish(decision.summary)
            if not decision.summary.settled:
                await self.until_changed()

    async def _begin(self, operation: Operation) -> None:
        if operation.retry or operation.recorded:
            return
        self._attempts = 0
        summary = self.stamp(Summary(phase=operation.phase, message=f"{operation.verb.doing}."))
        begin = OperationProgress(owner=self.owner, operation=operation, summary=summary)
        await self.step(OperationActivities.begin, begin, f"Tell Gardener: {operation.type} Processing")

    async def _actuate(self, operation: Operation) -> ActuatorResult:
        """Try until it succeeds or something changes. Each error is reported, and followed by a longer pause."""
        if operation.recorded:
            return ActuatorResult(message=f"{operation.verb.done}.")
        while (result := await self._attempt(operation)).failed:
            await self._record(operation, result)
            pause = None if result.hopeless else timedelta(seconds=min(2**self._attempts, 60))
            await self.until_changed(pause, "Pause before a retry")
            if self.changed:
                return ActuatorResult(superseded=True)
            if history_is_long():
                self.continue_as_new()
            operation = operation.but(asked=False)
        return result

    async def _attempt(self, operation: Operation) -> ActuatorResult:
        self._attempts += 1
        attempt = OperationInput(owner=self.owner, operation=operation)
        label = operation.verb.doing + (f" (attempt {self._attempts})" if self._attempts > 1 else "")
        try:
            return await self.step(OperationActivities.actuate, attempt, label)
        except ActivityError as error:
            if result := detail_of(error, ATTEMPT_FAILED):
                return ActuatorResult.model_validate(result)
            raise

    async def _record(self, operation: Operation, result: ActuatorResult) -> None:
        record = OperationActivities.record_error if result.failed else OperationActivities.record_success
        summary = self.stamp(result.summary(operation))
        label = f"Tell Gardener: {operation.type} {'Error' if result.failed else 'Succeeded'}"
        ended = OperationProgress(owner=self.owner, operation=operation, result=result, summary=summary)
        await self.step(record, ended, label)

    async def cancelled(self) -> None:
        if summary := await run_activity(OperationActivities.abort, self.about, "Tell Gardener: Aborted"):
            event = Event(reason="Cancelled", message=summary.message, warning=True, occasion=self.observed)
            await self.publish(summary, [event] if summary.phase == Phase.CANCELLED else [])
