"""Seeing one member through one task. Only this module changes a cluster's entry in the FleetRollout's status."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from temporalio import activity

from slipway_operator.activities.context import Activities, Context, NotYet
from slipway_operator.activities.fleet import plan
from slipway_operator.activities.fleet.members import reach, read_member
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterState, ClusterStatus, Member
from slipway_operator.activities.fleet.promotion import (
    UNDER_WAY,
    ClusterTask,
    Promotion,
    answers_for,
    failed,
    is_left_out,
    mirrored,
    moved,
    retried,
    unreachable,
)
from slipway_operator.activities.fleet.soak import fault_in, latest_change, problems_now
from slipway_operator.activities.fleet.status import events_between, in_brief
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, dig, digest, is_deleting
from slipway_operator.core.policy import Options, window_state
from slipway_operator.core.soak import SoakClock, look_interval
from slipway_operator.core.status import PREFIX, Phase, fingerprint, summary_of, with_options
from slipway_operator.core.text import format_duration
from slipway_operator.kube import events
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject, Waits

_MOST_WARNINGS = 3
_USUAL_POLL = 30
"""Seconds between looks for what has no event: a window that opens, or an edit to the member's Secret."""
_OUTAGE_POLL = 3


class ClusterCall(ResourceInput):
    cluster: str
    task: ClusterTask
    told: str = ""
    """The mark of the last news."""


class ClusterNews(Model):
    mark: str = ""
    over: bool = False
    status: ClusterStatus | None = None
    """None: the FleetRollout is gone."""
    resource: Ref | None = None
    elsewhere: bool = False
    """The resource's workflow is not the hub's, and may be in another Temporal."""


class Visit:
    """One look at one member. It does one thing, which is safe to repeat if its result is never written."""

    def __init__(self, hub: Context, promotion: Promotion, kind: Kind, name: str, clock: SoakClock) -> None:
        self._hub = hub
        self._promotion = promotion
        self._kind = kind
        self._clock = clock
        self._me = promotion.cluster(name)
        self._pacing = promotion.pacing(self._me.stage)
        self._is_check = self._me.state == ClusterState.CHECKING

    async def make(self) -> ClusterStatus:
        if (answered := self._take_answer()) is not None:
            return answered
        me = self._me
        if me.state == ClusterState.PENDING:
            return moved(me, ClusterState.CHECKING)
        if me.failed and not (me.relayed or me.leaving or self._promotion.stop):
            return me
        try:
            member = await read_member(self._hub, me.name)
            if me.state == ClusterState.CHECKED:
                return await self._await_turn(member)
            context = await reach(self._hub, member)
            work = (
                self._soak(context)
                if me.state in (ClusterState.APPLIED, ClusterState.SOAKING)
                else self._follow(member, context)
            )
            return (await work).but(outage=None)
        except (KubeError, NotYet, BadInput) as error:
            self._clock.interrupt()
            if isinstance(error, KubeError) and error.is_final and not (me.uid or self._promotion.stop):
                return failed(self._promotion, me, f"it refuses the {self._kind.name}: {error}")
            return unreachable(me, str(error), datetime.now(UTC))

    def _take_answer(self) -> ClusterStatus | None:
        """Acts on an answer to a question that the hub itself asked. This needs nothing from the member."""
        me = self._me
        promotion = self._promotion
        if verb := promotion.controls.answer_to(promotion.outage_question(me)):
            left = f" Its {self._ref()} may still be there, and go on." if me.state in UNDER_WAY else ""
            skipped = moved(me, ClusterState.SKIPPED, f"It was skipped while it was unreachable.{left}")
            return me.but(outage=None) if verb == "retry" else skipped
        verb = "" if me.relayed or not me.questions else promotion.controls.answer_to(me.questions[0])
        if not verb:
            return None
        if verb == "retry":
            return retried(me)
        if me.state == ClusterState.SOAKING:
            return moved(me, ClusterState.SKIPPED, f"It got the change, and was skipped after {me.message}")
        return moved(me, me.state).but(leaving=True)

    async def _await_turn(self, member: Member) -> ClusterStatus:
        me = self._me
        own = Options.of(with_options(member.options))
        is_open, opens = window_state(own.window, own.time_zone, datetime.now(UTC))
        when = f", which opens {opens:%a %Y-%m-%d %H:%M} UTC" if opens else ""
        me = me.but(window_closed=not is_open, waiting_for="" if is_open else f"its window{when}")
        is_due = is_open and self._promotion.may_start(me.name)
        if not (is_due or me.outage):
            return me
        problems = await problems_now((await reach(self._hub, member)).kube)
        return moved(me, ClusterState.RUNNING).but(problems_before=problems) if is_due else me.but(outage=None)

    def _ref(self) -> Ref:
        name = plan.resource_name(self._promotion.ref, self._me.attempt, check=self._is_check)
        return Ref(kind=self._kind, name=name, uid=self._me.uid)

    async def _follow(self, member: Member, context: Context) -> ClusterStatus:
        me = self._me
        promotion = self._promotion
        resource = await context.kube.read(self._ref())
        stopping = promotion.stop or me.leaving
        if self._is_check and (stopping or me.plan):
            return await self._end_check(context, resource)
        if resource is None:
            if stopping:
                return moved(me, ClusterState.SKIPPED if me.leaving else ClusterState.CANCELLED)
            if me.uid:
                return failed(promotion, me, f"{self._ref()} was deleted.")
            return await self._create(member, context)
        ref = Ref.to(self._kind, resource)
        summary = summary_of(resource)
        seen = mirrored(promotion, me, ref, resource)
        succeeded = summary.finished and summary.phase == Phase.SUCCEEDED
        if self._is_check and (succeeded or any(question.answer == "approve" for question in summary.questions)):
            return await self._pass_check(context, ref, seen)
        if succeeded:
            soaks = self._pacing is None or self._pacing.soak
            return moved(seen, ClusterState.APPLIED if soaks else ClusterState.SUCCEEDED, seen.message)
        if summary.finished:
            stopped = moved(seen, ClusterState.SKIPPED if me.leaving else ClusterState.CANCELLED, seen.message)
            return stopped if stopping else failed(promotion, seen, f"{ref} was cancelled in that cluster.")
        if is_left_out(promotion, me, resource):
            seen = seen.but(leaving=True)
        await context.kube.edit(ref, lambda current: self._steering(member, current, stopping), known=resource)
        return seen

    async def _create(self, member: Member, context: Context) -> ClusterStatus:
        me = self._me
        promotion = self._promotion
        if promotion.spec is None or promotion.controls.paused:
            return me
        source = promotion.spec.template
        options = plan.options_for(source, member, check=self._is_check)
        manifest = plan.manifest_for(promotion.ref, self._ref().name, source, options, check=self._is_check)
        resource = await context.kube.ensure(self._kind, manifest)
        return mirrored(promotion, me, Ref.to(self._kind, resource), resource)

    def _steering(self, member: Member, resource: Json, stopping: bool) -> Json:
        promotion = self._promotion
        spec = promotion.spec
        if stopping:
            return annotate({f"{PREFIX}cancel": "true"})
        options = plan.options_for(spec.template, member, check=self._is_check) if spec else None
        annotations = plan.handing_on(resource, options, paused=promotion.controls.paused)
        return annotate(annotations | answers_for(promotion, self._me, resource))

    async def _pass_check(self, context: Context, ref: Ref, seen: ClusterStatus) -> ClusterStatus:
        passed = moved(seen, ClusterState.CHECKING)
        if (frozen := await read_plan(context, ref)) is None:
            return passed.but(plan="planned")
        warnings = [warning[:300] for warning in frozen.warnings[:_MOST_WARNINGS]]
        return passed.but(plan=in_brief(frozen), warnings=warnings)

    async def _end_check(self, context: Context, resource: Json | None) -> ClusterStatus:
        """Deletes the check. The cluster's turn may be a week away, too long for privileged pods or a plan to wait."""
        me = self._me
        if resource:
            if not is_deleting(resource):
                await context.kube.delete(Ref.to(self._kind, resource))
            return moved(me, ClusterState.CHECKING).but(leaving=me.leaving, waiting_for=f"{self._ref()} to be deleted")
        state = ClusterState.SKIPPED if me.leaving else ClusterState.CHECKED if me.plan else ClusterState.PENDING
        return moved(me, state).but(attempt=1, resource="", uid="", done=0, total=0)

    async def _soak(self, context: Context) -> ClusterStatus:
        me = self._me
        spec = self._promotion.spec
        if not me.soak_from:
            return moved(me, ClusterState.SOAKING).but(soak_from=await latest_change(context.kube))
        overrides = plan.overrides_of(spec.template) if spec else []
        if fault := await fault_in(context.kube, me, overrides):
            return failed(self._promotion, me, f"its soak failed: {fault}")
        if self._pacing is None:
            self._clock.interrupt()
            return me
        wanted = self._pacing.soak
        me = me.but(soaked_seconds=self._clock.saw_healthy(me.soaked_seconds, wanted))
        if me.soaked_seconds < wanted.total_seconds():
            return me
        return moved(me, ClusterState.SUCCEEDED, f"It stayed healthy for {format_duration(wanted)}.").but(
            problems_before=[]
        )


def _turns(fleet: Json) -> object:
    """The parts of a FleetRollout that can change one cluster's work. Other clusters' counts of nodes are left out."""
    entries = dig(fleet, "status", "clusters", default=[])
    places = [(each.get("state"), each.get("failed"), "outage" in each, each.get("windowClosed")) for each in entries]
    return fingerprint(fleet), dig(fleet, "status", "stopped"), digest(places)


class ClusterActivities(Activities):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._writing = asyncio.Lock()
        """All clusters write to one FleetRollout, so they take turns, which avoids most conflicts."""

    @activity.defn(name="fleet-follow-cluster")
    async def follow(self, call: ClusterCall) -> ClusterNews:
        """Returns when the task is over, or with news that is worth a row in the timeline."""
        clock = SoakClock()

        async def look() -> ClusterNews | None:
            news = await self._advance(call, clock)
            return news if news.over or news.mark != call.told else None

        in_member, poll = await self._what_to_watch(call)
        in_hub = Subject(FLEET_ROLLOUT, name=call.owner.name, mark=_turns)
        news = await self.context.home.waits.until(look, in_hub, elsewhere=in_member, poll=poll, deadline=None)
        assert news is not None
        with suppress(NotYet):
            news = news.but(elsewhere=(await read_member(self.context, call.cluster)).own_worker)
        return news

    async def _what_to_watch(self, call: ClusterCall) -> tuple[list[tuple[Waits, Subject]], float]:
        if (fleet := await self.kube.read(call.owner)) is None:
            return [], _USUAL_POLL
        promotion = Promotion.of(fleet)
        me = promotion.cluster(call.cluster)
        if call.task == ClusterTask.SOAK:
            return [], _soak_interval(promotion, me)
        if me.uid and not me.outage:
            with suppress(NotYet, BadInput):
                member = await reach(self.context, await read_member(self.context, me.name))
                return [(member.home.waits, Subject(plan.kind_of(fleet), name=me.resource))], _USUAL_POLL
        return [], _OUTAGE_POLL if me.outage else _USUAL_POLL

    async def _advance(self, call: ClusterCall, clock: SoakClock) -> ClusterNews:
        """Visits the member until nothing changes. Each visit's result is written before the next visit acts on it."""
        while fleet := await self.kube.read(call.owner):
            promotion = Promotion.of(fleet)
            kind = plan.kind_of(fleet)
            before = promotion.cluster(call.cluster)
            if promotion.task_of(before) != call.task:
                return _news(promotion, before, kind).but(over=True)
            after = await Visit(self.context, promotion, kind, call.cluster, clock).make()
            if after == before:
                return _news(promotion, after, kind)
            await self._write(call.owner, before, after)
            if after.outage:
                return _news(promotion, after, kind)
        await self._abandon(call)
        return ClusterNews(over=True)

    async def _write(self, owner: Ref, before: ClusterStatus, after: ClusterStatus) -> None:
        """Writes the cluster's entry. A start is judged again in the same write, so two cannot take one free place."""

        def change(fleet: Json) -> Json:
            promotion = Promotion.of(fleet)
            starts = (before.state, after.state) == (ClusterState.CHECKED, ClusterState.RUNNING)
            if promotion.cluster(before.name) != before or promotion.task_of(before) is None:
                return {}
            if starts and not promotion.may_start(before.name):
                return {}
            entries = [after if each.name == after.name else each for each in promotion.status.clusters]
            return {"status": {"clusters": [each.wire() for each in entries]}}

        async with self._writing:
            fleet = await publish(self.kube, owner, None, status=change)
        if fleet and Promotion.of(fleet).cluster(after.name) == after:
            for event in events_between(before, after):
                await events.record(self.kube, owner, event)

    async def _abandon(self, call: ClusterCall) -> None:
        """Cancels the member's resources when the FleetRollout is gone. With nowhere to report, it tries once."""
        labels = f"{plan.FLEET_UID_LABEL}={call.owner.uid}"
        with suppress(KubeError, NotYet, BadInput):
            kube = (await reach(self.context, await read_member(self.context, call.cluster))).kube
            for kind in plan.KINDS.values():
                for resource in await kube.list(kind, labels=labels) if await kube.serves(kind) else []:
                    if not summary_of(resource).finished:
                        await kube.edit(Ref.to(kind, resource), lambda _: annotate({f"{PREFIX}cancel": "true"}))


def _soak_interval(promotion: Promotion, cluster: ClusterStatus) -> float:
    pacing = promotion.pacing(cluster.stage)
    return look_interval(pacing.soak) if pacing else _USUAL_POLL


def _news(promotion: Promotion, cluster: ClusterStatus, kind: Kind) -> ClusterNews:
    """The mark covers all that `_what_to_watch` reads, so a change ends this activity and the next one chooses anew."""
    essence = cluster.model_dump(mode="json", include={"state", "uid", "failed", "questions", "window_closed"})
    return ClusterNews(
        mark=digest([essence, cluster.outage is None, _soak_interval(promotion, cluster)]),
        status=cluster.but(problems_before=[]),
        resource=Ref(kind=kind, name=cluster.resource, uid=cluster.uid) if cluster.uid else None,
    )
