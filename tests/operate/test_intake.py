"""Many resources at once take turns to start, and none is forgotten."""

import asyncio
from functools import partial
from itertools import accumulate

from temporalio.client import Client

from slipway_operator.lab.blocking import run_blocking
from slipway_operator.worker.watcher import WINDOW, Intake
from tests.support.rollouts import operation


def offered(intake, *uids):
    starts = []
    for uid in uids:
        intake.offer(uid, partial(starts.append, uid))
    return starts


def test_resources_start_in_order_as_earlier_ones_are_taken_up_or_deleted():
    intake = Intake(window=2)
    starts = offered(intake, *"abcde")
    assert starts == ["a", "b"]
    intake.forget("c")
    intake.taken_up("b")
    assert starts == ["a", "b", "d"]
    intake.forget("a")
    assert starts == ["a", "b", "d", "e"]
    assert [uid for uid in "abcde" if uid in intake] == ["d", "e"]


def test_a_change_is_not_held_back_once_a_workflow_may_have_read_the_request():
    intake = Intake(window=1)
    assert offered(intake, "a", "a") == ["a", "a"]
    starts = offered(intake, "b", "c")
    intake.taken_up("c")
    assert starts == ["c"]


def test_a_silent_workflow_holds_its_place_for_a_while_and_one_that_could_not_be_started_for_good():
    async def run():
        intake = Intake(window=1, patience=0)
        starts = offered(intake, "a", "b")
        await asyncio.sleep(0.01)
        assert starts == ["a"]
        intake.started("a")
        await asyncio.sleep(0.01)
        assert starts == ["a", "b"]

    asyncio.run(run())


def test_a_backlog_is_planned_a_few_at_a_time_and_all_of_it_finishes(make_lab):
    async def spans():
        client = await Client.connect(lab.temporal_address)
        for job in jobs:
            events = (await client.get_workflow_handle(job.workflow_id).fetch_history()).events
            planned = next(event for event in events if event.HasField("activity_task_completed_event_attributes"))
            moments.extend([(events[0].event_time.ToNanoseconds(), 1), (planned.event_time.ToNanoseconds(), -1)])

    lab, moments = make_lab(workers=0, worker=False), []
    spec = {"executionMode": "DryRun", "renewCertificates": {}}
    jobs = [operation(lab, f"job-{number}", spec) for number in range(3 * WINDOW)]
    lab.start_worker()
    for job in jobs:
        job.until("Succeeded")
    run_blocking(spans())
    assert 1 < max(accumulate(change for _, change in sorted(moments))) <= WINDOW
