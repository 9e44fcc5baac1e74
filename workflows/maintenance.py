"""A MaintenancePolicy: see what is due, have one ordinary rollout do it, and sleep until the next check."""

from datetime import timedelta

from temporalio import workflow

from slipway_operator.activities.maintenance.situation import PolicyVerdict
from slipway_operator.activities.maintenance.steps import ChildCall, PolicyActivities, VerdictCall
from slipway_operator.activities.requests import Start
from slipway_operator.core.objects import name_of
from slipway_operator.core.status import Event, Phase, Question, Summary
from slipway_operator.core.text import gist
from slipway_operator.workflows.base import ObjectWorkflow, history_is_long
from slipway_operator.workflows.calls import run_activity, run_local_activity

_LONGEST_SILENCE = timedelta(minutes=10)
"""The watcher signals each change to a child. The policy looks this often too, in case a signal is missed."""
_HURRIED = timedelta(seconds=3)


@workflow.defn(name="MaintenancePolicy")
class PolicyWorkflow(ObjectWorkflow):
    """All that it must remember is in the policy's status, so a new run needs nothing from the last."""

    honours_cancel = True

    @workflow.init
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._rollouts: dict[str, str] = {}

    @workflow.run
    async def run(self, start: Start) -> None:
        await self.serve(self._maintain)

    async def _maintain(self) -> None:
        while verdict := await self._assess():
            await self._report(verdict)
            await self._discard_history(verdict)
            match verdict.action:
                case "start":
                    await self._start(verdict)
                case "follow":
                    await self._follow(verdict)
                case "sleep":
                    await self._sleep(verdict)
                case "stop":
                    return
            if history_is_long():
                self.continue_as_new()

    async def _assess(self) -> PolicyVerdict | None:
        self.changed = False
        assessment = await run_activity(PolicyActivities.assess, self.about, "See what is due")
        if assessment is None:
            return None
        self.observed = assessment.fingerprint
        self._rollouts = {str(each): each.workflow_id for each in assessment.rollouts}
        return assessment.verdict

    async def _report(self, verdict: PolicyVerdict) -> None:
        summary = verdict.summary and self.stamp(verdict.summary)
        label = f"{verdict.reason}: {gist(summary.message)}" if summary else verdict.reason
        call = VerdictCall(
            owner=self.owner, verdict=verdict.but(summary=summary, manifest={}), fingerprint=self.observed
        )
        lines = await run_local_activity(PolicyActivities.report, call, label)
        self.page.show(verdict.reason, "\n".join(lines), self._rollouts, is_final=verdict.action == "stop")

    async def _discard_history(self, verdict: PolicyVerdict) -> None:
        for child in verdict.discard:
            call = ChildCall(owner=self.owner, child=child)
            await run_local_activity(PolicyActivities.discard, call, f"Delete {child}")

    async def _start(self, verdict: PolicyVerdict) -> None:
        call = VerdictCall(owner=self.owner, verdict=verdict, fingerprint=self.observed)
        await run_activity(PolicyActivities.start, call, f"Create {name_of(verdict.manifest)}")

    async def _follow(self, verdict: PolicyVerdict) -> None:
        if verdict.child:
            call = ChildCall(owner=self.owner, child=verdict.child, orders=verdict.orders, fingerprint=self.observed)
            await run_local_activity(PolicyActivities.steer, call, f"Pass options, pause and cancel to {verdict.child}")
        at_most = _HURRIED if verdict.hurried else _LONGEST_SILENCE
        await self.until_changed(at_most, f"Wait for {verdict.child or 'a rollout to go'}")

    async def _sleep(self, verdict: PolicyVerdict) -> None:
        left = (verdict.until or workflow.now()) - workflow.now()
        await self.until_changed(max(left, timedelta(seconds=1)), "Sleep until the next check")

    async def give_up(self, cause: str) -> None:
        await self.is_wanted(has_work=True)  # For the fingerprint, which an assessment that failed did not bring.
        question = Question(answer="retry", token=f"Refused@{self.observed}")
        summary = Summary(phase=Phase.FAILED, message=cause, questions=[question], settled=True)
        event = Event(reason="Refused", message=cause, warning=True)
        await self._report(PolicyVerdict(action="stop", reason="Refused", summary=summary, events=[event]))
