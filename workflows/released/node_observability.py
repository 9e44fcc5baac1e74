"""The profiling workflow of 0.1.0, for the runs that it began. Its commands must never change."""

from temporalio import workflow

from slipway_operator.activities.node_observability.report import Report
from slipway_operator.activities.node_observability.snapshot import Goal
from slipway_operator.activities.node_observability.steps import Claim, ConditionsInput, ProfilingActivities, WaitInput
from slipway_operator.core.status import Phase, Summary
from slipway_operator.workflows.base import ObjectWorkflow, history_is_long
from slipway_operator.workflows.calls import run_activity, run_local_activity


class Released:
    def __init__(self, running: ObjectWorkflow) -> None:
        self._workflow = running

    async def sequence(self) -> None:
        claim = await run_activity(ProfilingActivities.claim, self._workflow.about, "Claim the pool's name")
        if claim.goal == Goal.ENABLE:
            await run_activity(
                ProfilingActivities.create_pool, self._workflow.about, "Create the MachineConfig and the pool"
            )
        if claim.goal.acts:
            await run_activity(
                ProfilingActivities.label_nodes,
                self._workflow.about,
                "Label the nodes that should profile, and no other",
            )
        if claim.goal != Goal.LEAVE and not await self._follow_pools(claim):
            self._workflow.on_changed("the cluster")
            return
        if claim.goal == Goal.DELETE:
            await run_activity(
                ProfilingActivities.remove_pool, self._workflow.about, "Remove the MachineConfig and the pool"
            )
        if claim.goal in (Goal.DELETE, Goal.LEAVE):
            await run_activity(ProfilingActivities.remove_finalizer, self._workflow.about, "Remove the finalizer")
            await self._workflow.publish(
                Summary(phase=Phase.DELETING, message="Nothing is left to clean up.", settled=True)
            )

    async def _follow_pools(self, claim: Claim) -> bool:
        """Report each change until the pools are done. False means that the sequence must start over.

        The last report is checked once more after it is published: only from then on does the watcher wake a settled
        resource, so no change falls between the two.
        """
        wait = WaitInput(owner=self._workflow.owner, goal=claim.goal, request=self._workflow.observed)
        while not history_is_long():
            awaited = wait.seen.waiting_for if wait.seen else ""
            news = await run_activity(
                ProfilingActivities.await_news, wait, f"Wait for {awaited}" if awaited else "Check pools"
            )
            if news.start_over:
                break
            if news.report and news.report == wait.seen:
                return True
            deadline = None
            if news.report:
                await self._report(news.report)
                if claim.stall_timeout and claim.goal.acts and not news.report.problems:
                    deadline = workflow.now() + claim.stall_timeout
            elif wait.seen:
                await self._report(wait.seen.stalled(claim.stall_timeout))
            wait = wait.but(seen=news.report or wait.seen, deadline=deadline)
        return False

    async def _report(self, report: Report) -> None:
        await run_local_activity(
            ProfilingActivities.set_conditions,
            ConditionsInput(owner=self._workflow.owner, report=report),
            "Set conditions",
        )
        await self._workflow.publish(report.summary(), report.events(self._workflow.observed))
