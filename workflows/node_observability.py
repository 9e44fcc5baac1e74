"""CRI-O profiling on OpenShift. Slipway moves nodes between pools, and the Machine Config Operator updates them."""

from temporalio import workflow

from slipway_operator.activities.node_observability.models import PROFILING
from slipway_operator.activities.node_observability.plan import Goal
from slipway_operator.activities.node_observability.status import ProfilingReport, Reason, cancellation
from slipway_operator.activities.node_observability.steps import (
    PoolClaim,
    ProfilingActivities,
    ReportCall,
    WaitInput,
    WaitResult,
)
from slipway_operator.activities.requests import Start
from slipway_operator.core.status import Phase, Summary
from slipway_operator.core.text import gist
from slipway_operator.workflows.base import ObjectWorkflow, history_is_long
from slipway_operator.workflows.calls import run_local_activity


@workflow.defn(name=PROFILING.name)
class ProfilingWorkflow(ObjectWorkflow):
    cleans_up = True

    @workflow.run
    async def run(self, start: Start) -> str:
        return await self.serve(self._runbook)

    async def _runbook(self) -> None:
        claim = await self.step(ProfilingActivities.claim, self.about, "Claim the pool's name")
        if claim.goal != Goal.LEAVE and not await self._move_nodes(claim):
            return
        if claim.goal == Goal.DELETE:
            label = "Remove the MachineConfig and the pool"
            if not await self.step(ProfilingActivities.remove_pool, self.about, label):
                self.continue_as_new()
        if claim.goal in (Goal.DELETE, Goal.LEAVE):
            await self.step(ProfilingActivities.remove_finalizer, self.about, "Remove the finalizer")
            await self.publish(Summary(phase=Phase.DELETING, message="Nothing is left to clean up.", settled=True))

    async def _move_nodes(self, claim: PoolClaim) -> bool:
        """Nodes that begin or cease to match on the way are moved too. False means that a newer request takes over."""
        while True:
            if claim.moves:
                await self.step(ProfilingActivities.create_pool, self.about, "Create the MachineConfig and the pool")
            await self.step(
                ProfilingActivities.pause_pool, self.about, "Pause the pool only while it must move no node"
            )
            if claim.goal.acts:
                label = "Label the selected nodes" if claim.moves else "Leave no node in the profiling pool"
                await self.step(ProfilingActivities.label_nodes, self.about, label)
            result = await self._wait_for_pools(claim)
            if result.cause != "nodes":
                return result.cause is None
            claim = claim.but(moves=claim.goal == Goal.ENABLE)

    async def _wait_for_pools(self, claim: PoolClaim) -> WaitResult:
        """One wait for each thing that the pools get done.

        The last report is checked once more after it is published: only from then on does the watcher wake a settled
        resource, so no change falls between the two.
        """
        wait = WaitInput(owner=self.owner, goal=claim.goal, request=self.observed)
        label = "Check the pools"
        while True:
            result = await self.step(ProfilingActivities.await_news, wait, label)
            if result.cause == "goal" or history_is_long():
                self.continue_as_new()
            if result.cause or (result.report and result.report == wait.seen):
                return result
            wait = wait.but(seen=result.report or wait.seen, deadline=None)
            if report := result.report:
                self.stamp(report.summary())
                label = "Confirm that the pools are at rest" if report.final else f"Wait for {report.waiting_for}"
                if claim.stall_timeout and claim.goal.acts and not report.problems:
                    wait = wait.but(deadline=workflow.now() + claim.stall_timeout)
            elif wait.seen:
                await self._report(wait.seen.stalled(claim.stall_timeout))

    async def _report(self, report: ProfilingReport) -> None:
        summary = self.stamp(report.summary())
        call = ReportCall(owner=self.owner, report=report, request=self.observed)
        await run_local_activity(ProfilingActivities.show, call, f"{summary.phase}: {gist(summary.message)}")

    async def give_up(self, cause: str) -> None:
        await self._report(ProfilingReport(goal=Goal.REFUSE, reason=Reason.INVALID, text=cause))

    async def cancelled(self) -> None:
        await self._report(cancellation(self.owner))
