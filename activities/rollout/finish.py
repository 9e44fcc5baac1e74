"""The end of a rollout: its last hooks, cleaning up, and the closing message."""

from contextlib import suppress
from functools import partial

from pydantic import ValidationError
from temporalio import activity

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.rollout.clean_up import STILL_CORDONED, CleanUp
from slipway_operator.activities.rollout.engine import Engine
from slipway_operator.activities.rollout.hooks.commands import OpenHooks
from slipway_operator.activities.rollout.hooks.jobs import remove_job_notes
from slipway_operator.activities.rollout.hooks.undo import HookUndoing
from slipway_operator.activities.rollout.node.agents import Agents
from slipway_operator.activities.rollout.node.records import Record, progress_of_all, remove_hook_records
from slipway_operator.activities.rollout.payloads import CleanUpCall, FinishCall, RolloutResult
from slipway_operator.activities.rollout.plan.store import plan_ref
from slipway_operator.activities.rollout.remote import clean_up_in
from slipway_operator.activities.rollout.status import StatusActivities, going_on_from
from slipway_operator.activities.rollout.visit import report
from slipway_operator.activities.rollout.visit.plan import download_stage, has_part
from slipway_operator.core.controls import how_to_override, overrides_of
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, labels_of
from slipway_operator.core.overview import EDITED, Overview
from slipway_operator.core.plan import Plan
from slipway_operator.core.progress import State
from slipway_operator.core.status import ROUTINE, Event, Phase, Summary, summary_of
from slipway_operator.core.text import printable, some
from slipway_operator.kube import events

_MOST_LEFT_OUT = 200
_OUT_OF_REACH = "Its cluster was given up on, so its cordons, locks and pods may still be there."
_ENDINGS = {"succeeded": Phase.SUCCEEDED, "cancelled": Phase.CANCELLED, "deleted": Phase.DELETING}


class EndActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._context = engine.context
        self._kube = engine.kube
        self._status = StatusActivities(engine)

    @activity.defn(name="finish-rollout")
    async def finish(self, call: FinishCall) -> RolloutResult:
        """Clean up, and then say how it ended."""
        ref = call.owner
        outline = call.outline
        owner = await self._kube.read(ref)
        plan = await self._engine.plan(ref)
        controls = self._engine.controls(plan, owner)
        before = summary_of(owner) if owner else Summary()
        open_hooks = OpenHooks(self._context, ref)
        if before.finished and not controls.deleting:  # An earlier try at this activity got as far as the status.
            summary = before
            await self._status.show_summary(ref, call.last, before)
        else:
            call = call.but(ending="deleted") if call.ending == "cancelled" and controls.deleting else call
            last = call.last or Overview(
                summary=Summary(total=outline.size, done=before.done), stages=len(outline.stages)
            )
            summary = await self._closing_summary(call, plan, last, await self._clean_up(call, last))
            ending = Event(reason=call.ending.capitalize(), message=summary.message)
            await self._status.show_summary(ref, last, summary, ending)
        for hook in await open_hooks.innermost_first():  # The closing message has named them by now.
            await open_hooks.close(hook)
        # Until the end is on the resource, a run that adopts it needs these to know what has run.
        await remove_hook_records(self._context, ref)
        await remove_job_notes(self._context, ref)
        # A resource that had already ended is not cancelled by its deletion.
        outcome = "removed" if before.finished and controls.deleting else call.ending
        return RolloutResult(outcome=outcome, message=summary.message)

    async def _closing_summary(
        self, call: FinishCall, plan: Plan | None, last: Overview, remarks: list[str]
    ) -> Summary:
        outline = call.outline
        owner = await self._kube.read(call.owner)
        controls = self._engine.controls(plan, owner)
        summary = going_on_from(last, call.owner, controls.fingerprint)
        if call.ending == "succeeded":
            result = "nothing to do" if not outline.stages else "dry run done" if outline.dry_run else "done"
            left_out = await self._left_out(plan) if plan else []
            lines = [
                f"{outline.goal}: {result}.",
                *([f"Skipped, or gone from the cluster: {some(left_out)}."] if left_out else []),
            ]
            summary = summary.but(done=outline.size, left_out=left_out[:_MOST_LEFT_OUT])
        else:
            how = "unlocked" if any(each.startswith(STILL_CORDONED) for each in remarks) else "uncordoned and unlocked"
            released = "" if _OUT_OF_REACH in remarks else f" Its nodes were {how}."
            lines = [f"{call.ending.capitalize()}.{released}"]
        return summary.but(
            phase=_ENDINGS[call.ending],
            message="\n".join([*lines, *remarks, *([EDITED] if controls.edited else [])]),
            finished=True,
            edited=controls.edited,
            signature=plan.signature if plan else "",
            generation=dig(owner, "metadata", "generation", default=0),
        )

    async def _clean_up(self, call: CleanUpCall, last: Overview) -> list[str]:
        ref = call.owner
        driver = self._engine.driver(call.owner)
        succeeded = call.ending == "succeeded"
        owner = await self._kube.read(ref)
        plan = await self._engine.plan(ref)
        open_hooks = OpenHooks(self._context, ref)
        not_undone = [hook for hook in await open_hooks.innermost_first() if hook.had_before]
        remarks = []

        async def release(cluster: Cluster) -> None:
            nonlocal not_undone
            clean_up = CleanUp(self._engine, ref, plan, cluster)
            hooks = HookUndoing(self._engine, ref, plan, cluster, partial(self._status.show_wait, ref, last))
            if not succeeded:
                # The next rollout must not run a `before` on a node that this one has yet to undo.
                await clean_up.await_idle_nodes(partial(self._show_busy, ref, last), {hook.node for hook in not_undone})
            not_undone = await hooks.undo(call.cluster, succeeded=succeeded)
            await hooks.remove_jobs()
            await clean_up.remove_everything(plan.left_cordoned() if plan and succeeded else set())
            remarks.extend(await clean_up.left_cordoned())
            remarks.extend([] if succeeded else await clean_up.left_prepared())
            remarks.extend(await clean_up.left_unwell())

        if not await clean_up_in(self._context, call.cluster, ref, owner, release):
            remarks.append(_OUT_OF_REACH)
        remarks += await driver.complete(owner, plan) if owner and plan and succeeded else []
        if owner and not (succeeded or summary_of(owner).finished):
            remarks += await driver.break_off(ref, plan)
        if owner and plan and not plan.dry_run and call.ending != "deleted":
            with suppress(ValidationError):
                remarks += await self._visit_remarks(owner, plan, succeeded=succeeded)
        if not_undone:
            remarks.append(
                f"These hooks ran their `before`, and nothing has undone it: {some(map(str, not_undone), 20)}."
            )
        if plan and call.ending == "cancelled":
            with suppress(ValidationError):  # A damaged record must not keep it from ending.
                await self._cancel_records(plan)
        if owner and call.ending == "deleted":
            await driver.delete(owner)
        if call.ending == "deleted" and owner is None:
            await self._kube.delete(plan_ref(self._context.namespace, ref))
        return remarks

    async def _visit_remarks(self, owner: Json, plan: Plan, *, succeeded: bool) -> list[str]:
        if not any(has_part(stage, "report", "install", "reboot") for stage in plan.stages):
            return []
        reports: dict[str, Json] = {}
        async for _, progress in progress_of_all(self._kube, self._engine.driver(plan.owner).record_kind, plan.owner):
            reports.setdefault(progress.node, {}).update({k: v for k, v in progress.data.items() if k in report.TOLD})
        warnings = report.reboot_warnings(reports)
        if warnings and ROUTINE not in labels_of(owner):  # A policy warns for its own checks.
            event = Event(reason="RebootWarning", message="\n".join(warnings), warning=True)
            await events.record(self._kube, plan.owner, event)
        downloads = download_stage(plan) if succeeded else None
        rebooted = succeeded and any(has_part(stage, "reboot") for stage in plan.stages)
        packages = report.package_remarks(reports, downloads.nodes if downloads else [], rebooted=rebooted)
        return [printable(line) for line in (*packages, *(f"Warning: {each}" for each in warnings))]

    @activity.defn(name="stop-agents")
    async def stop_agents(self, call: CleanUpCall) -> None:
        if not await self._engine.gives_way(call.owner):
            await Agents(self._context, await self._context.cluster(call.cluster), call.owner).stop()

    async def _show_busy(self, ref: Ref, last: Overview, owner: Json, busy: dict[str, str]) -> None:
        reasons = [printable(f"{node}: waiting for {what}") for node, what in busy.items()]
        lines = [*reasons[:5], "A node stays cordoned and locked for as long as a command may run on it."]
        lines.append(f"If it will never end, run: {how_to_override(ref, overrides_of(owner), 'command', *busy)}")
        await self._status.show_wait(ref, last, owner, f"the commands on {some(busy)} to end", "\n".join(lines), [])

    async def _left_out(self, plan: Plan) -> list[str]:
        records = progress_of_all(self._kube, self._engine.driver(plan.owner).record_kind, plan.owner)
        return sorted({progress.node async for _, progress in records if progress.state == State.SKIPPED})

    async def _cancel_records(self, plan: Plan) -> None:
        driver = self._engine.driver(plan.owner)
        async for position, progress in progress_of_all(self._kube, driver.record_kind, plan.owner):
            if not progress.over and progress.state != State.FAILED:
                record = Record(driver, plan, plan.stages[int(position.partition(".")[0])], progress.node)
                await record.update(lambda p: p.waiting("").but(state=State.CANCELLED, holding=False))
