"""The workflow that posts one notification."""

from datetime import timedelta

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.notifications import Delivery, NotificationActivities, notifications
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import Phase, Summary

WORKFLOWS = ["Notify"]
(DONE,) = notifications(Ref(kind=NODE_ROLLOUT, name="job"), Summary(phase=Phase.SUCCEEDED), blocked=False)
DELIVERY = Delivery(format="json", notification=DONE)


async def posting(script):
    await script.start("Notify", DELIVERY)
    return await script.called(NotificationActivities.post)


async def test_the_same_news_is_posted_until_it_gets_through_but_not_for_hours(script):
    first = await posting(script)
    assert first.info.schedule_to_close_timeout == timedelta(hours=1)
    first.fails("the json webhook answered HTTP 503", final=False)
    assert await script.answer(NotificationActivities.post) == first.argument == DELIVERY
    assert await script.ends() == "COMPLETED"


async def test_a_refusal_is_not_tried_again(script):
    (await posting(script)).fails("the json webhook answered HTTP 404")
    assert await script.ends() == "FAILED"


async def test_a_cancellation_does_not_wait_for_the_webhook(script):
    await posting(script)
    await script.handle.cancel()
    assert await script.ends() == "CANCELED"
