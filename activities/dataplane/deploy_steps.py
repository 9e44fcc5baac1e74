"""The steps of a Role's or a Node's deploy: adopt its record, begin, follow each playbook, and sum up."""

from datetime import UTC, datetime, timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError

from slipway_operator.activities.dataplane import leases, runs, status
from slipway_operator.activities.dataplane.models import SERVICE
from slipway_operator.activities.dataplane.plan import parent_label
from slipway_operator.activities.dataplane.playbooks import PlaybookReport
from slipway_operator.activities.dataplane.runs import run_of
from slipway_operator.activities.dataplane.status import SETUP_COMPLETE
from slipway_operator.activities.dataplane.steps import (
    DEPLOY_FAILED,
    Observation,
    Playbook,
    Query,
    Steps,
    by_name,
    plane_of,
    read_target,
    step,
)
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import LEASE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, timestamp
from slipway_operator.core.status import Event, Phase, fingerprint
from slipway_operator.core.text import format_duration, gist
from slipway_operator.kube import events
from slipway_operator.kube.waits import Subject, changes_to

_PROGRESS_EVERY = timedelta(seconds=5)


class Following(Query):
    playbook: Playbook
    unlaunched: str = ""
    """Why the playbook has failed, unless a launch got through at the last moment."""


class DeployActivities(Steps):
    @activity.defn(name="dataplane-prepare")
    async def prepare(self, query: Query) -> Observation:
        """Adopts the record and any playbook that still runs. If no playbook is due, it acts on a cancel."""
        owner = query.owner
        held = await self.kube.list(LEASE, self.context.namespace, labels=leases.held_by(owner))
        obj = await self.kube.read(owner)
        for lease in held:
            # A Lease is left over when a workflow was lost, or when the object or its record was deleted.
            if not (obj and runs.is_due(obj, leases.playbook_of(lease).token)):
                if leases.report_of(lease).state == "running":
                    return Observation(playbook=leases.playbook_of(lease), launched=True)
                await leases.close(self.kube, Ref.to(LEASE, lease))

        async def adopt(obj: Json) -> Observation:
            obj = await self.patch(owner, obj, runs.adopting(obj))
            if runs.HELD in annotations_of(obj) and not Controls.of(await plane_of(self.kube, owner, obj)).paused:
                # A data plane that is gone, is invalid or no longer has this Role would never lift its pause.
                obj = await self.patch(owner, obj, annotate({runs.HELD: None}))
            if runs.is_cancelled(obj) and not run_of(obj).is_playing:
                obj = await self.patch(owner, obj, runs.cancelling(obj))
            obj = await self.patch(owner, obj, {"metadata": {"labels": parent_label(owner.kind, obj.get("spec", {}))}})
            return await self._what_is_due(owner, obj)

        return await self.observe(query.but(request=None), adopt)

    @step("dataplane-begin-deploy")
    async def begin(self, query: Query, obj: Json) -> Observation:
        owner = query.owner
        target = await read_target(self.kube, owner, obj)
        if runs.is_retried(obj, run_of(obj)):
            await self._release_hosts(Playbook(owner=owner, service=run_of(obj).service, token=run_of(obj).token))
        if runs.is_wanted(obj) and run_of(obj).state != "running":
            services = await by_name(self.kube, SERVICE, owner.namespace)
            definitions = {name: target.definition(services.get(name)) for name in target.services}
            obj = await self.patch(owner, obj, runs.beginning(obj, target.selection, definitions))
        if (run := run_of(obj)).is_playing and not target.nodes:
            obj = await self.patch(owner, obj, run.but(results=["no hosts"] * len(run.services)).patch())
        await self.write_status(owner, obj, [SETUP_COMPLETE], target)
        seen = await self._what_is_due(owner, obj)
        if run_of(obj).state == "running":
            await self.show(owner, seen)
        return seen

    @activity.defn(name="dataplane-follow-playbook")
    async def follow(self, following: Following) -> Observation:
        """Reports on the playbook until it has ended, records how, and names the next."""
        owner = following.owner
        ref = leases.lease_ref(following.playbook, self.context.namespace)
        token = following.playbook.token
        shown = ""
        due = datetime.now(UTC)

        async def has_ended() -> bool:
            nonlocal shown, due
            obj = await self.kube.read(owner)
            lease = await self.kube.read(ref)
            stop = obj is None or runs.must_stop(obj, token)
            report = await self._report(following, ref, lease, stop=stop)
            if not lease or report.state != "running":
                await self.kube.edit(owner, lambda current: runs.ending(current, token, report, stopped=stop))
                return True
            if stop:
                await leases.ask_to_stop(self.kube, Ref.to(LEASE, lease), known=lease)
            if obj and (shown != fingerprint(obj) or datetime.now(UTC) > due):
                shown = fingerprint(obj)
                due = datetime.now(UTC) + _PROGRESS_EVERY
                await self._supervise(owner, obj, lease, report, stop=stop)
            return False

        itself = Subject(owner.kind, owner.namespace, name=owner.name, mark=fingerprint)
        await self.context.home.waits.until(has_ended, changes_to(ref), itself, deadline=None, poll=3)
        await leases.close(self.kube, ref)

        async def next_service(obj: Json) -> Observation:
            await self.write_status(owner, obj)
            if run_of(obj).state == "failed":
                raise ApplicationError(run_of(obj).failure, type=DEPLOY_FAILED, non_retryable=True)
            return await self._what_is_due(owner, obj)

        return await self.observe(following.but(request=None), next_service)

    @step("dataplane-conclude")
    async def conclude(self, query: Query, obj: Json) -> Observation:
        owner = query.owner
        run = run_of(obj)
        target = await read_target(self.kube, owner, obj)
        if runs.is_wanted(obj) or runs.is_cancelled(obj) or run.state == "running":
            return Observation(outcome="superseded")
        await self.write_status(owner, obj, target=target)
        summary = status.rest_summary(owner, run, query.notes, role_is_ready=target.role_is_ready)
        if run.state != "none":
            message = gist(summary.message)
            warning = summary.phase == Phase.FAILED
            event = Event(reason=f"Deploy{summary.phase}", message=message, warning=warning, occasion=run.token)
            await events.record(self.kube, owner, event)
        return Observation(summary=summary)

    async def _what_is_due(self, owner: Ref, obj: Json) -> Observation:
        run = run_of(obj)
        seen = Observation(summary=status.run_summary(owner, run), fingerprint=fingerprint(obj))
        if not run.is_playing:
            return seen
        playbook = Playbook(owner=owner, service=run.service, token=run.token)
        lease = await self.kube.read(leases.lease_ref(playbook, self.context.namespace))
        # A cancelled playbook counts as launched, since `follow` is also the step that calls one off.
        launched = leases.is_launched(lease) or runs.is_cancelled(obj)
        summary = status.paused(seen.summary, obj) if runs.is_paused(obj) and not launched else seen.summary
        return seen.but(summary=summary, playbook=playbook, launched=launched, limits=await self.limits(obj))

    async def _report(self, following: Following, ref: Ref, lease: Json | None, *, stop: bool) -> PlaybookReport:
        if lease and leases.is_launched(lease):
            report = leases.report_of(lease)
            why = annotations_of(lease).get(leases.STOP, "true")
            return report.but(state="failed", error=why) if report.state == "stopped" and why != "true" else report
        if lease:
            await self.kube.delete(Ref.to(LEASE, lease), if_version=lease["metadata"]["resourceVersion"])
        lost = f"the playbook's Lease {ref.name} was deleted, so its outcome is unknown"
        return (
            PlaybookReport(state="stopped")
            if stop
            else PlaybookReport(state="failed", error=following.unlaunched or lost)
        )

    async def _supervise(self, owner: Ref, obj: Json, lease: Json, report: PlaybookReport, *, stop: bool) -> None:
        """Shows a running playbook's progress, and holds it to its deadline."""
        summary = status.run_summary(owner, run_of(obj), report)
        limit = (await self.limits(obj)).command_timeout
        deadline = datetime.fromisoformat(lease["metadata"]["creationTimestamp"]) + limit
        if stop:
            summary = summary.but(phase=Phase.CANCELLING, waiting_for="the task to end")
        elif datetime.now(UTC) > deadline:
            why = f"timed out after {format_duration(limit)} (slipway.dev/command-timeout)"
            await leases.ask_to_stop(self.kube, Ref.to(LEASE, lease), why, known=lease)
            summary = summary.but(waiting_for="the task to end, since the playbook has timed out")
        else:
            summary = summary.but(message=f"{summary.message}\nThe playbook may run until {timestamp(deadline)}.")
        await self.show(owner, Observation(summary=summary.but(settled=False), fingerprint=fingerprint(obj)))

    async def _release_hosts(self, failed: Playbook) -> None:
        """A person who retries a playbook of unknown outcome says that it has ended, so its Lease is deleted."""
        if lease := await self.kube.read(leases.lease_ref(failed, self.context.namespace)):
            message = f"A retry released the hosts on which {failed.service} might still have run a command."
            event = Event(reason="HostsReleased", message=message, warning=True, occasion=failed.token)
            await events.record(self.kube, failed.owner, event)
            await self.kube.delete(Ref.to(LEASE, lease))
