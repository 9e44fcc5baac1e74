"""The three rollout workflows on a real Temporal, with stand-in activities and no cluster."""

import asyncio
import json
from datetime import timedelta

import pytest
from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

from slipway_operator.core.policy import Policy
from slipway_operator.worker.registry import all_apis, served_by
from tests.workflows.stand_ins import StandIns, now, once_hook, stage

KINDS = [served.kind for served in served_by(all_apis()) if served.rollout]
WORKFLOWS = [*(kind.name for kind in KINDS), "Stage", "MaintainNode"]


def names(count):
    return [f"n{index:02}" for index in range(count)]


async def rows(handle):
    """What the UI's timeline shows: a label for each activity, child, timer, marker and signal."""
    labels = []
    for event in (await handle.fetch_history()).events:
        if event.user_metadata.summary.data and event.event_id > 1:
            labels.append(json.loads(event.user_metadata.summary.data))
        elif (name := event.workflow_execution_signaled_event_attributes.signal_name) or (
            name := event.marker_recorded_event_attributes.marker_name
        ):
            labels.append(name)
    return labels


async def details(handle):
    answer = await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    return answer.current_details


async def began_as_a_continuation(handle):
    first = (await handle.fetch_history()).events[0]
    return bool(first.workflow_execution_started_event_attributes.continued_execution_run_id)


async def test_the_timeline_reads_as_the_runbook(client):
    stages = stage("first", workers=["a"]), stage("second", canary=["a"], workers=["b", "c"])
    job = StandIns(client, *stages, gates="canary", soak="1s")
    job.failing = {"c"}
    async with job.serving() as handle:
        await job.until(lambda: job.summary.questions)
        assert job.ran == ["a", "a", "soak"]
        await job.answer("approve")
        await job.until(lambda: job.summary.phase == "Failed" and job.calls["agents stopped"])
        assert job.summary.seconds_left > 0

        page = await details(handle)
        assert "Failed, stage 2 of 2" in page and "\n    slipway retry noderollout/job\n" in page
        assert "done     first: 1 of 1 node\n    failed   second: 2 of 3 nodes" in page
        page = await details(job.child("second", "c"))
        assert "\n    patch --all -v\n" in page and "retry" not in page
        assert "\n    no *space* left\n" in page and "\x1b" not in page
        events = (await job.child("second", "c").fetch_history()).events
        assert any(event.HasField("activity_task_failed_event_attributes") for event in events)

        await job.answer("skip")
        assert await handle.result() == {"outcome": "succeeded", "message": "succeeded"}
        assert "skipped  patch" in await details(job.child("second", "c"))
        assert "c (skip, attempt 2)" in await rows(job.child("second"))
    assert "1 of 3 nodes done in second; working on b" in await rows(handle)
    assert [row for row in await rows(handle) if " done in " not in row] == [
        "Plan, or adopt what is done",
        "first: 1 node",
        "second: 3 nodes",
        "waiting for the canaries to soak for 1s",
        "waiting for approval of workers in second",
        "approved workers in second",
        "c failed",
        "skipped a step of c in second after attempt 1",
        "Remove agents, cordons and locks",
    ]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
async def test_every_kind_of_rollout_runs_the_same_runbook(client, kind):
    job = StandIns(client, stage("s", workers=["a"]), kind=kind)
    async with job.serving() as handle:
        assert (await handle.result())["outcome"] == "succeeded"
    assert job.ran == ["a"]


async def test_hooks_that_run_once_nest_around_the_stages_and_need_no_approval_of_their_own(client):
    once = [once_hook("outer", "before", "after"), once_hook("inner", "before", "after")]
    job = StandIns(client, stage("s", workers=["a", "b"]), once=once, gates="stage")
    job.failing = {"hook-inner-after"}
    async with job.serving() as handle:
        await job.until(lambda: job.summary.questions)
        assert not job.ran
        await job.answer("approve")
        await job.until(lambda: job.summary.phase == "Failed")
        assert (job.summary.done, job.summary.total) == (2, 2)
        await job.steer(policy=Policy(gates="stage", override="hook/inner"), window_open=False)
        await handle.result()
    assert job.ran == ["hook-outer-before", "hook-inner-before", "a", "b", "hook-inner-after", "hook-outer-after"]


async def test_a_dry_run_performs_nothing_and_never_reads_done(client):
    job = StandIns(client, stage("s", workers=["a"]), dry_run=True)
    async with job.serving() as handle:
        await handle.result()
        assert "done" not in await details(job.child("s", "a"))
    assert not job.ran
    assert "patch: dry run" in await rows(job.child("s", "a"))


async def test_nodes_with_the_longest_names_get_workflow_ids_that_sql_can_hold(client):
    nodes = ["n" * 252 + ending for ending in "ab"]
    job = StandIns(client, stage("s", workers=nodes))
    async with job.serving() as handle:
        await handle.result()
    ids = {(await job.child("s", node).describe()).id for node in nodes}
    assert (sorted(job.ran), [len(each) for each in ids]) == (nodes, [255, 255])


async def test_a_wave_goes_page_by_page_and_a_failed_node_comes_along(client):
    job = StandIns(client, stage("s", workers=names(9)), page=3, max_unavailable=3, failure_budget=1)
    job.failing = {"n04"}
    async with job.serving() as handle:
        await job.until(lambda: job.summary.phase == "Failed")
        assert (sorted(job.ran), job.summary.done) == (names(9), 8)
        job.failing = set()
        await job.answer("retry")
        await handle.result()
    assert sorted(job.ran) == sorted([*names(9), "n04"])
    assert (job.calls["trusted cursor"], job.calls["paused for review"]) == (1, 0)
    assert await began_as_a_continuation(job.child("s"))


@pytest.mark.parametrize("whose", ["stage", "resource"])
async def test_a_long_history_is_left_behind_with_no_node_in_flight_and_nobody_is_asked(client, whose):
    job = StandIns(client, stage("s", workers=["a", "b"]), stage("t", workers=["c"]))
    held = job.hold("a")
    async with job.serving() as handle:
        await job.until(lambda: job.ran)
        flooded = job.child("s") if whose == "stage" else client.get_workflow_handle(handle.id)
        await asyncio.gather(*(flooded.signal("note", {"node": "none", "text": ""}) for _ in range(260)))
        held.set()
        await handle.result()
    assert (job.ran, job.calls["paused for review"]) == (["a", "b", "c"], 0)
    assert await began_as_a_continuation(flooded)


async def test_it_stops_once_the_failure_budget_is_spent_and_a_failed_node_keeps_its_room(client):
    job = StandIns(client, stage("s", workers=names(6)), max_unavailable=3, failure_budget=1)
    job.failing = {"n00", "n01"}
    held = job.hold("n02")
    async with job.serving() as handle:
        await job.until(lambda: len(job.summary.questions) == 2)
        held.set()
        await job.until(lambda: job.calls["agents stopped"])
        assert (sorted(job.ran), job.summary.phase) == (names(3), "Failed")
        job.failing = set()
        await job.answer("retry")
        await handle.result()
    assert job.most_running <= 3 and not job.states()


async def test_one_window_of_nodes_is_prepared_after_the_canary_and_waits_out_a_closed_window(client):
    job = StandIns(client, stage("s", prepares=True, canary=["a"], workers=["b", "c", "d"]), page=2, gates="canary")
    held = job.hold("b")
    async with job.serving() as handle:
        await job.until(lambda: job.summary.questions)
        assert job.ran == ["fetch a", "a"]
        await job.answer("approve")
        await job.until(lambda: "working on b; next: c." in job.summary.message and job.states().get("c") == "prepared")
        await job.steer(window_open=False)
        held.set()
        await job.until(lambda: job.calls["agents stopped"])
        assert (sorted(job.ran[2:]), job.states()) == (["b", "fetch b", "fetch c"], {"c": "prepared"})
        first_page = client.get_workflow_handle(job.child("s").id, run_id=(await job.child("s").describe()).run_id)
        await job.steer(window_open=True)
        await handle.result()
    assert job.ran[5:] == ["c", "fetch d", "d"]
    assert [row for row in await rows(first_page) if row[-2:].strip() in ("a", "b", "c")] == [
        *("a", "prepare b", "b", "prepare c", "c")
    ]


async def test_nodes_start_only_inside_the_maintenance_window_and_one_in_flight_goes_on(client):
    job = StandIns(client, stage("s", workers=["a", "b"]))
    job.controls = job.controls.but(window_open=False)
    held = job.hold("a")
    async with job.serving() as handle:
        await job.until(lambda: job.calls["agents stopped"])
        opens = now() + timedelta(seconds=1)
        await job.steer(window_changes_at=opens)
        await job.until(lambda: job.ran)
        assert now() >= opens
        await job.steer(window_open=False)
        held.set()
        await job.until(lambda: job.summary.done == 1 and "maintenance window" in job.summary.waiting_for)
        await job.until(lambda: job.calls["agents stopped"] == 2)
        assert job.ran == ["a"]
        await job.steer(window_open=True, policy=Policy())
        await handle.result()


@pytest.mark.parametrize("lost", [(), ("s",), ("s", "a")], ids=["resource", "stage", "node"])
async def test_after_a_lost_workflow_the_node_in_flight_is_finished_and_a_person_looks(client, lost):
    job = StandIns(client, stage("s", workers=["a", "b"]))
    held = job.hold("a")
    async with job.serving() as handle:
        await job.until(lambda: job.ran)
        await job.child(*lost).terminate()
        handle = handle if lost else await job.start()
        await job.until(lambda: job.ran == ["a", "a"])
        assert job.records[0, "a"].busy
        held.set()
        await job.until(lambda: job.summary.phase == "Paused")
        assert (job.summary.done, "b" in job.ran, job.calls["paused for review"]) == (1, False, 1)
        await job.steer(paused=False)
        await handle.result()
    assert job.ran == ["a", "a", "b"]


@pytest.mark.parametrize("where", [None, (), ("s",), ("s", "a")], ids=["annotation", "resource", "stage", "node"])
async def test_a_cancellation_anywhere_cancels_the_resource_and_shows_as_canceled(client, where):
    job = StandIns(client, stage("s", workers=["a", "b"]), stage("t", workers=["c"]))
    held = job.hold("a")
    async with job.serving() as handle:
        await job.until(lambda: job.ran)
        await (job.steer(cancel=True) if where is None else job.child(*where).cancel())
        await job.until(lambda: job.summary.phase == "Cancelling" or job.summary.finished)
        held.set()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
    assert (job.ran, job.controls.cancel, job.calls["finished with 0 running"]) == (["a"], True, 1)
    assert {(await each.describe()).status for each in (handle, job.child("s"))} == {WorkflowExecutionStatus.CANCELED}
