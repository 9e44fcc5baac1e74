"""One notification to one webhook. It is a workflow of its own, so that no rollout ever waits for it."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from slipway_operator.activities.notifications import Delivery, NotificationActivities


@workflow.defn(name="Notify")
class Notify:
    @workflow.run
    async def run(self, delivery: Delivery) -> None:
        """Unlike other calls, it gives up: news that is hours old would mislead."""
        await workflow.execute_activity_method(
            NotificationActivities.post,
            delivery,
            summary=f"Post to the {delivery.format} webhook",
            start_to_close_timeout=timedelta(seconds=30),
            schedule_to_close_timeout=timedelta(hours=1),
            retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=2)),
        )
