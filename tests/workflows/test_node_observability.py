"""A NodeObservabilityMachineConfig's workflow."""

from datetime import timedelta

from slipway_operator.activities.node_observability.models import PROFILING
from slipway_operator.activities.node_observability.plan import Goal
from slipway_operator.activities.node_observability.status import ProfilingReport, Reason
from slipway_operator.activities.node_observability.steps import PoolClaim, ProfilingActivities, WaitResult
from slipway_operator.activities.requests import RequestActivities
from tests.workflows.stand_ins import now

WORKFLOWS = ["NodeObservabilityMachineConfig"]
ENABLE = PoolClaim(goal=Goal.ENABLE, stall_timeout=timedelta(hours=1))
UPDATING = ProfilingReport(goal=Goal.ENABLE, reason=Reason.PROGRESSING, text="Updating.", waiting_for="worker-1")
READY = ProfilingReport(goal=Goal.ENABLE, reason=Reason.READY, text="Profiling is on.")


async def labels_nodes(script):
    await script.answer(ProfilingActivities.pause_pool)
    await script.answer(ProfilingActivities.label_nodes)


async def moves_nodes(script):
    await script.answer(ProfilingActivities.create_pool)
    await labels_nodes(script)


async def enabling(script):
    await script.start_for(PROFILING)
    await script.answer(ProfilingActivities.claim, ENABLE)
    await moves_nodes(script)


async def hears(script, **result):
    return await script.answer(ProfilingActivities.await_news, WaitResult(**result))


async def test_the_pool_comes_before_the_labels_and_the_last_report_is_confirmed(script):
    await enabling(script)
    await hears(script, report=UPDATING)
    assert (await hears(script, report=READY)).seen == UPDATING
    assert (await hears(script, report=READY)).seen == READY
    assert await script.ends() == "COMPLETED"
    assert await script.handle.result() == "Succeeded: Profiling is on."


async def test_a_deletion_removes_the_pool_only_once_its_nodes_are_back_even_with_the_resource_gone(script):
    await script.start_for(PROFILING, gone=True, needs_work=False)
    back = ProfilingReport(goal=Goal.DELETE, reason=Reason.DISABLED, text="Profiling is off.")
    for is_unused in (False, True):
        await script.answer(ProfilingActivities.claim, ENABLE.but(goal=Goal.DELETE, moves=False))
        await labels_nodes(script)
        await hears(script, report=back)
        await hears(script, report=back)
        await script.answer(ProfilingActivities.remove_pool, is_unused)
        if not is_unused:
            await script.reads_request(gone=True, needs_work=False)
    await script.answer(ProfilingActivities.remove_finalizer)
    await script.answer(RequestActivities.publish)
    assert await script.ends() == "COMPLETED"


async def test_a_node_that_comes_to_match_is_moved_and_a_new_goal_starts_again(script):
    await enabling(script)
    await hears(script, cause="nodes")
    await moves_nodes(script)
    await hears(script, cause="goal")
    await script.reads_request(needs_work=False)
    await script.answer(ProfilingActivities.claim, ENABLE.but(goal=Goal.DISABLE, moves=False))
    await labels_nodes(script)
    assert (await hears(script, cause="request")).goal == Goal.DISABLE
    assert await script.ends() == "COMPLETED"


async def test_a_stall_is_reported_and_the_wait_goes_on(script):
    await enabling(script)
    await hears(script, report=UPDATING)
    assert timedelta(minutes=59) < (await hears(script)).deadline - now() < timedelta(minutes=61)
    assert (await script.answer(ProfilingActivities.show)).report == UPDATING.stalled(ENABLE.stall_timeout)
    assert (await hears(script, report=READY)).deadline is None
    await hears(script, report=READY)
    assert await script.ends() == "COMPLETED"


async def test_a_step_that_fails_for_good_is_shown_on_the_resource(script):
    await script.start_for(PROFILING)
    await script.answer(ProfilingActivities.claim, ENABLE)
    (await script.called(ProfilingActivities.create_pool)).fails("forbidden")
    report = (await script.answer(ProfilingActivities.show)).report
    assert (report.reason, report.text) == (Reason.INVALID, "forbidden")
    assert await script.ends() == "FAILED"


async def test_a_cancellation_is_reported_and_changes_nothing_more(script):
    await enabling(script)
    await script.called(ProfilingActivities.await_news)
    await script.handle.cancel()
    assert (await script.answer(ProfilingActivities.show)).report.reason == Reason.CANCELLED
    assert await script.ends() == "CANCELED"
