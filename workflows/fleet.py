"""A FleetRollout: check every cluster, and then take each stage through its approval, its rollouts and its soak."""

import asyncio
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ChildWorkflowError, WorkflowAlreadyStartedError

from slipway_operator.activities.fleet.member_sync import ClusterActivities, ClusterCall, ClusterNews
from slipway_operator.activities.fleet.models import ClusterState
from slipway_operator.activities.fleet.promotion import ClusterTask, FleetStep
from slipway_operator.activities.fleet.status import in_a_line, in_a_word
from slipway_operator.activities.fleet.steps import FleetActivities, FleetNews, NewsCall
from slipway_operator.activities.requests import Publication, Start
from slipway_operator.core.status import child_workflow_id
from slipway_operator.core.text import gist
from slipway_operator.workflows import search
from slipway_operator.workflows.base import ObjectWorkflow, cancel_resource, history_is_long, outlast_cancellation
from slipway_operator.workflows.calls import run_activity, run_local_activity
from slipway_operator.workflows.page import UiPage


@workflow.defn(name="FleetCluster")
class ClusterWorkflow:
    @workflow.run
    async def run(self, call: ClusterCall) -> None:
        page = UiPage(call.owner)
        with page.closing():
            await outlast_cancellation(self._follow(call, page), lambda _: cancel_resource(call.owner))

    async def _follow(self, call: ClusterCall, page: UiPage) -> None:
        news = ClusterNews()
        while not news.over:
            if history_is_long():
                workflow.continue_as_new(call)
            news = await run_activity(ClusterActivities.follow, call.but(told=news.mark), _label(call, news))
            _show(page, news)


def _label(call: ClusterCall, news: ClusterNews) -> str:
    if (cluster := news.status) is None:
        return f"Begin the {call.task} of {call.cluster}"
    if cluster.outage:
        return f"Wait for {cluster.name} to answer"
    if cluster.failed:
        return f"Wait for retry or skip: {in_a_line(cluster)}"
    if cluster.state == ClusterState.CHECKED:
        return f"Wait for {cluster.waiting_for or 'its turn'}"
    return "Watch its health" if cluster.state == ClusterState.SOAKING else f"Follow {news.resource or cluster.name}"


def _show(page: UiPage, news: ClusterNews) -> None:
    if (cluster := news.status) is None:
        page.show("Deleted", is_final=True)
        return
    lines = [cluster.message if cluster.failed else in_a_line(cluster)]
    links = {}
    if (resource := news.resource) and news.elsewhere:
        lines.append(f"The cluster's own worker runs it, as `{resource.workflow_id}`.")
    elif resource:
        links[f"The stages, nodes and commands of {resource}"] = resource.workflow_id
    page.show(f"{cluster.name}: {in_a_word(cluster)}", "\n".join(lines), links, is_final=news.over)


@workflow.defn(name="FleetRollout")
class FleetWorkflow(ObjectWorkflow):
    """The resource's status says which steps are done, so a new run skips them."""

    runs_once = True
    honours_cancel = True

    @workflow.init
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._news = FleetNews()

    @workflow.run
    async def run(self, start: Start) -> None:
        await self.serve(self._promote)

    async def _promote(self) -> None:
        self._news = await run_activity(
            FleetActivities.choose, self.about, "Choose the clusters, or adopt what is done"
        )
        stages = list(self._news.stages)
        await self._take(FleetStep(task=ClusterTask.CHECK))
        for stage in stages:
            await self._take(FleetStep(task=ClusterTask.APPROVAL, stage=stage))
            await self._take(FleetStep(task=ClusterTask.ROLL_OUT, stage=stage))
            await self._take(FleetStep(task=ClusterTask.SOAK, stage=stage))
        if summary := await run_activity(FleetActivities.finish, self.about, "Say how it ended"):
            self.stamp(summary)

    async def _take(self, step: FleetStep) -> None:
        if self._news.step != step:
            return
        names = [] if step.task == ClusterTask.APPROVAL else self._news.clusters
        clusters = [asyncio.create_task(self._see_through(step.task, name)) for name in names]
        while self._news.step == step:
            summary = self._news.summary
            stages = (f"  {stage}: {standing}" for stage, standing in self._news.stages.items())
            self.page.show(summary.phase, "\n".join([summary.message, "Stages:", *stages]))
            label = f"Wait for {summary.waiting_for}" if step.task == ClusterTask.APPROVAL else gist(summary.message)
            self._news = await run_activity(
                FleetActivities.await_news, NewsCall(owner=self.owner, told=self._news.mark), label
            )
        await asyncio.gather(*clusters)

    async def _see_through(self, task: ClusterTask, cluster: str) -> None:
        """A child keeps nothing that is not in the status, so one that is lost is started again."""
        while True:
            with suppress(ChildWorkflowError, WorkflowAlreadyStartedError):
                return await workflow.execute_child_workflow(
                    ClusterWorkflow.run,
                    ClusterCall(owner=self.owner, cluster=cluster, task=task),
                    id=child_workflow_id(self.owner, task, cluster),
                    static_summary=f"{cluster}: {task}",
                    search_attributes=search.for_child(self.owner),
                    memo=workflow.memo(),
                )
            await workflow.sleep(10, summary=f"Before {cluster} is taken up again")

    async def give_up(self, cause: str) -> None:
        summary, events = self.refusal(cause)
        refusal = Publication(owner=self.owner, summary=summary, events=events)
        await run_local_activity(FleetActivities.refuse, refusal, f"Failed: {gist(cause)}")
