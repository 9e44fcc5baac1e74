"""A FleetRollout's workflow, and its child for each cluster."""

from datetime import timedelta

from slipway_operator.activities.fleet.member_sync import ClusterActivities, ClusterCall, ClusterNews
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterStatus
from slipway_operator.activities.fleet.promotion import ClusterTask, FleetStep
from slipway_operator.activities.fleet.steps import FleetActivities, FleetNews
from slipway_operator.activities.requests import RequestActivities
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import Phase, Summary

WORKFLOWS = ["FleetRollout", "FleetCluster"]
OVER = ClusterNews(over=True)
NOTHING_LEFT = FleetNews()


def news(task, stage, *clusters):
    return FleetNews(step=FleetStep(task=task, stage=stage), clusters=clusters, stages={"dev": "", "prod": ""})


async def begins(script, at):
    await script.start_for(FLEET_ROLLOUT)
    await script.answer(FleetActivities.choose, at)


async def working_on(script, task, *clusters):
    """Returns the fleet's wait for news, and then each cluster's call."""
    calls = [await script.next_call() for _ in range(len(clusters) + 1)]
    waiting, *following = sorted(calls, key=lambda call: call.info.workflow_id)
    asked = [call.must_be(ClusterActivities.follow).argument for call in following]
    assert [(each.task, each.cluster) for each in asked] == [(task, cluster) for cluster in clusters]
    return waiting.must_be(FleetActivities.await_news), *following


async def gets_through(script, task, *clusters, then):
    waiting, *following = await working_on(script, task, *clusters)
    for call in following:
        call.returns(OVER)
    waiting.returns(then)


async def finishes(script, phase):
    await script.answer(FleetActivities.finish, Summary(phase=phase, finished=True))
    return await script.ends()


async def test_every_cluster_is_checked_and_then_each_stage_is_approved_rolled_out_and_soaked(script):
    await begins(script, news(ClusterTask.CHECK, "", "a", "b"))
    await gets_through(script, ClusterTask.CHECK, "a", "b", then=news(ClusterTask.ROLL_OUT, "dev", "a"))
    await gets_through(script, ClusterTask.ROLL_OUT, "a", then=news(ClusterTask.SOAK, "dev", "a"))
    await gets_through(script, ClusterTask.SOAK, "a", then=news(ClusterTask.APPROVAL, "prod", "b"))
    await gets_through(script, ClusterTask.APPROVAL, then=news(ClusterTask.ROLL_OUT, "prod", "b"))
    await gets_through(script, ClusterTask.ROLL_OUT, "b", then=NOTHING_LEFT)
    assert await finishes(script, Phase.SUCCEEDED) == "COMPLETED"


async def test_a_new_run_passes_over_what_is_done_and_news_midway_starts_no_cluster_twice(script):
    first = news(ClusterTask.ROLL_OUT, "prod", "b", "c")
    await begins(script, first)
    waiting, b, c = await working_on(script, ClusterTask.ROLL_OUT, "b", "c")
    assert waiting.argument.told == first.mark
    paused = first.but(summary=Summary(phase=Phase.PAUSED))
    waiting.returns(paused)
    assert (await script.answer(FleetActivities.await_news, NOTHING_LEFT)).told == paused.mark
    b.returns(OVER)
    await script.rests()
    c.returns(OVER)
    assert await finishes(script, Phase.SUCCEEDED) == "COMPLETED"


async def test_a_refusal_asks_for_a_retry(script):
    await script.start_for(FLEET_ROLLOUT)
    (await script.called(FleetActivities.choose)).fails("eu is not a member of this fleet")
    summary = (await script.answer(FleetActivities.refuse)).summary
    assert (summary.phase, summary.message) == ("Failed", "eu is not a member of this fleet")
    assert [question.token for question in summary.questions] == ["plan/1"]
    assert await script.ends() == "FAILED"


async def test_a_lost_child_neither_fails_the_fleet_nor_counts_as_done(script, client):
    await begins(script, news(ClusterTask.ROLL_OUT, "dev", "a"))
    waiting, a = await working_on(script, ClusterTask.ROLL_OUT, "a")
    await client.get_workflow_handle(a.info.workflow_id).terminate()
    waiting.returns(NOTHING_LEFT)
    while (pause := await script.rests()) is None:
        pass
    assert pause == timedelta(seconds=10)


async def test_a_cancellation_goes_to_the_resource_and_the_cluster_in_hand_is_seen_to_its_end(script):
    await begins(script, news(ClusterTask.ROLL_OUT, "dev", "a"))
    waiting, a = await working_on(script, ClusterTask.ROLL_OUT, "a")
    await script.handle.cancel()
    await script.answer(RequestActivities.cancel_resource)
    waiting.returns(NOTHING_LEFT)
    await script.rests()
    assert not a.stopped.is_set()
    a.returns(OVER)
    await script.answer(FleetActivities.finish, Summary(phase=Phase.CANCELLED, finished=True))
    await script.reads_request(needs_work=False)
    assert await script.ends() == "CANCELED"


async def test_a_cluster_is_followed_from_its_last_news_and_its_cancellation_cancels_the_fleet(script):
    fleet = Ref(kind=FLEET_ROLLOUT, name="it")
    await script.start("FleetCluster", ClusterCall(owner=fleet, cluster="a", task=ClusterTask.ROLL_OUT))
    await script.answer(ClusterActivities.follow, ClusterNews(mark="1", status=ClusterStatus(name="a", stage="dev")))
    following = await script.called(ClusterActivities.follow)
    assert following.argument.told == "1"
    await script.handle.cancel()
    assert (await script.answer(RequestActivities.cancel_resource)).owner == fleet
    following.returns(OVER)
    assert await script.ends() == "COMPLETED"
