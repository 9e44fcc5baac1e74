"""The ContainerRuntime workflow of 0.1.0, for the runs that it began. Its commands must never change."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow

from slipway_operator.activities.gardener.contract import Operation
from slipway_operator.activities.gardener.operations import (
    ActuateInput,
    ActuatorResult,
    BeginInput,
    OperationActivities,
    RecordInput,
)
from slipway_operator.core.status import Phase, Summary
from slipway_operator.workflows.base import ObjectWorkflow
from slipway_operator.workflows.calls import run_activity, run_local_activity

_FIRST_PAUSE = timedelta(seconds=2)
_LONGEST_PAUSE = timedelta(minutes=1)


class Released:
    def __init__(self, running: ObjectWorkflow) -> None:
        self._workflow = running
        self._pause = _FIRST_PAUSE

    async def sequence(self) -> None:
        decision = await run_local_activity(OperationActivities.decide, self._workflow.about, "Decide what is asked")
        if decision.operation:
            await self._operate(decision.operation)
            # The request may have changed under any step, so look again before the workflow ends.
            self._workflow.changed = True
        elif decision.summary:
            await self._workflow.publish(decision.summary)
            if not decision.summary.settled:
                await self._until_changed()

    async def _operate(self, operation: Operation) -> None:
        if operation.recorded:
            outcome = ActuatorResult(message=f"{operation.verb.done}.")
        else:
            if not operation.retry:
                await self._begin(operation)
            step = ActuateInput(owner=self._workflow.owner, operation=operation)
            outcome = await run_activity(OperationActivities.actuate, step, operation.verb.doing)

        if outcome.failed:
            await self._end(operation, outcome)
            await self._until_changed(None if outcome.hopeless else self._pause)
            self._pause = min(self._pause * 2, _LONGEST_PAUSE)
        elif not outcome.superseded:
            await self._end(operation, outcome)

    async def _begin(self, operation: Operation) -> None:
        self._pause = _FIRST_PAUSE
        summary = self._workflow.stamp(Summary(phase=operation.phase, message=f"{operation.verb.doing}."))
        beginning = BeginInput(owner=self._workflow.owner, operation=operation, summary=summary)
        await run_activity(OperationActivities.begin, beginning, f"{operation.type}: Processing")

    async def _end(self, operation: Operation, outcome: ActuatorResult) -> None:
        record = OperationActivities.record_error if outcome.failed else OperationActivities.record_success
        if outcome.hopeless:
            summary = Summary(phase=Phase.FAILED, waiting_for="a corrected spec", message=outcome.message)
        elif outcome.failed:
            summary = Summary(phase=operation.phase, waiting_for="a retry", message=outcome.message)
        else:
            summary = Summary(phase=Phase.SUCCEEDED, message=outcome.message, settled=True)
        ending = RecordInput(
            owner=self._workflow.owner, operation=operation, result=outcome, summary=self._workflow.stamp(summary)
        )
        await run_activity(record, ending, f"{operation.type}: {'Error' if outcome.failed else 'Succeeded'}")

    async def _until_changed(self, at_most: timedelta | None = None) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: self._workflow.changed, timeout=at_most, timeout_summary="Pause before a retry"
            )
