"""A ContainerRuntime's workflow."""

from datetime import timedelta

from slipway_operator.activities.gardener.contract import Operation, Verb
from slipway_operator.activities.gardener.models import CONTAINER_RUNTIME
from slipway_operator.activities.gardener.steps import (
    ATTEMPT_FAILED,
    ActuatorResult,
    NextOperation,
    OperationActivities,
)
from slipway_operator.activities.requests import RequestActivities
from slipway_operator.core.status import Phase, Summary

WORKFLOWS = ["ContainerRuntime"]
RECONCILE = Operation(verb=Verb.RECONCILE, type="Create", generation=1, request="r", occasion="", asked=True)
DELETE = RECONCILE.but(verb=Verb.DELETE, type="Delete")


async def actuating(script, operation=RECONCILE):
    await script.answer(OperationActivities.decide, NextOperation(operation=operation))
    assert (await script.answer(OperationActivities.begin)).summary.phase == operation.phase
    call = await script.called(OperationActivities.actuate)
    assert call.argument.operation == operation
    return call


async def errs(script, call, **result):
    call.fails("no image", ActuatorResult(message="no image", failed=True, **result), type=ATTEMPT_FAILED)
    return (await script.answer(OperationActivities.record_error)).summary


async def test_it_waits_for_the_shoot_and_tells_gardener_before_and_after_the_actuator(script):
    await script.start_for(CONTAINER_RUNTIME)
    await script.answer(OperationActivities.decide, NextOperation(summary=Summary(waiting_for="the failed Shoot")))
    await script.answer(RequestActivities.publish)
    assert await script.rests() is None
    await script.change()
    await script.reads_request()
    (await actuating(script)).returns(ActuatorResult(message="Installed."))
    assert (await script.answer(OperationActivities.record_success)).summary.settled
    assert await script.ends() == "COMPLETED"
    assert await script.handle.result() == "Succeeded: Installed."


async def test_a_migration_that_has_succeeded_only_lets_go(script):
    await script.start_for(CONTAINER_RUNTIME)
    await script.answer(
        OperationActivities.decide, NextOperation(operation=RECONCILE.but(verb=Verb.MIGRATE, recorded=True))
    )
    await script.answer(OperationActivities.record_success)
    assert await script.ends() == "COMPLETED"


async def test_an_operation_that_is_superseded_records_nothing_and_the_new_one_begins(script):
    await script.start_for(CONTAINER_RUNTIME)
    outdated = await actuating(script)
    await script.change()
    outdated.returns(ActuatorResult(superseded=True))
    await script.reads_request(fingerprint="2")
    (await actuating(script, DELETE)).returns(ActuatorResult())
    recorded = await script.answer(OperationActivities.record_success)
    assert (recorded.operation, recorded.summary.observed) == (DELETE, "2")
    assert await script.ends() == "COMPLETED"


async def test_an_error_is_reported_and_tried_again_and_a_hopeless_one_waits_for_an_edit(script):
    await script.start_for(CONTAINER_RUNTIME)
    assert (await errs(script, await actuating(script))).waiting_for == "a retry"
    again = await script.called(OperationActivities.actuate)
    assert not again.argument.operation.asked
    assert (await errs(script, again, hopeless=True)).phase == "Failed"
    assert await script.rests() is None
    events = (await script.handle.fetch_history()).events
    timers = [each.timer_started_event_attributes for each in events if each.HasField("timer_started_event_attributes")]
    assert [each.start_to_fire_timeout.ToTimedelta() for each in timers] == [timedelta(seconds=2)]
    await script.change()
    await script.reads_request(gone=True)
    assert await script.ends() == "COMPLETED"


async def test_a_cancellation_stops_the_actuator_before_gardener_is_told(script):
    await script.start_for(CONTAINER_RUNTIME)
    actuator = await actuating(script)
    await script.handle.cancel()
    aborting = await script.called(OperationActivities.abort)
    assert actuator.stopped.is_set()
    aborting.returns(Summary(phase=Phase.CANCELLED, settled=True))
    assert [event.reason for event in (await script.answer(RequestActivities.publish)).events] == ["Cancelled"]
    assert await script.ends() == "CANCELED"
