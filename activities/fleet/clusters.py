"""Seeing one cluster through one task. It alone writes that cluster's entry in the FleetRollout's status."""

import asyncio
from contextlib import suppress

from temporalio import activity

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet import template
from slipway_operator.activities.fleet.member_access import reach, read_member
from slipway_operator.activities.fleet.member_sync import Visit
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterStatus, State
from slipway_operator.activities.fleet.promotion import Promotion, Task
from slipway_operator.activities.fleet.status import events_between
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, dig, digest
from slipway_operator.core.soak import SoakClock, look_interval
from slipway_operator.core.status import PREFIX, fingerprint, summary_of
from slipway_operator.kube import events
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject, Waits

_USUAL_POLL, _OUTAGE_POLL = 30, 3
"""For what has no event: a window that opens, an edit to the member's Secret, and a member that comes back."""


class ClusterCall(ResourceInput):
    cluster: str
    task: Task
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


def _turns(fleet: Json) -> object:
    """All that one cluster's work depends on in the hub. The others' progress through their nodes is not part of it."""
    entries = dig(fleet, "status", "clusters", default=[])
    places = [(each.get("state"), each.get("failed"), "outage" in each, each.get("windowClosed")) for each in entries]
    return fingerprint(fleet), dig(fleet, "status", "stopped"), digest(places)


class ClusterActivities:
    def __init__(self, context: Context) -> None:
        self._context, self._kube = context, context.kube
        self._writing = asyncio.Lock()
        """Every cluster writes to one object. Taking turns spares this worker's share of the conflicts."""

    @activity.defn(name="fleet-follow-cluster")
    async def follow(self, call: ClusterCall) -> ClusterNews:
        """Returns when the task is over, or with news that is worth a row in the timeline."""
        clock = SoakClock()

        async def look() -> ClusterNews | None:
            news = await self._advance(call, clock)
            return news if news.over or news.mark != call.told else None

        in_member, poll = await self._what_to_watch(call)
        in_hub = Subject(FLEET_ROLLOUT, name=call.owner.name, mark=_turns)
        news = await self._context.home.waits.until(look, in_hub, elsewhere=in_member, poll=poll, deadline=None)
        assert news is not None
        with suppress(NotYet):
            news = news.but(elsewhere=(await read_member(self._context, call.cluster)).own_worker)
        return news

    async def _what_to_watch(self, call: ClusterCall) -> tuple[list[tuple[Waits, Subject]], float]:
        if (fleet := await self._kube.read(call.owner)) is None:
            return [], _USUAL_POLL
        promotion = Promotion.of(fleet)
        me = promotion.cluster(call.cluster)
        if call.task == Task.SOAK:
            return [], _soak_interval(promotion, me)
        if me.uid and not me.outage:
            with suppress(NotYet, BadInput):
                member = await reach(self._context, await read_member(self._context, me.name))
                return [(member.home.waits, Subject(template.kind_of(fleet), name=me.resource))], _USUAL_POLL
        return [], _OUTAGE_POLL if me.outage else _USUAL_POLL

    async def _advance(self, call: ClusterCall, clock: SoakClock) -> ClusterNews:
        """What a visit decides is written before the next acts on it."""
        while fleet := await self._kube.read(call.owner):
            promotion, kind = Promotion.of(fleet), template.kind_of(fleet)
            before = promotion.cluster(call.cluster)
            if promotion.task_of(before) != call.task:
                return _news(promotion, before, kind).but(over=True)
            after = await Visit(self._context, promotion, kind, call.cluster, clock).make()
            if after == before:
                return _news(promotion, after, kind)
            await self._write(call.owner, before, after)
            if after.outage:
                return _news(promotion, after, kind)
        await self._abandon(call)
        return ClusterNews(over=True)

    async def _write(self, owner: Ref, before: ClusterStatus, after: ClusterStatus) -> None:
        """A start is judged again on the very version that is written, so two clusters cannot take one place."""

        def change(fleet: Json) -> Json:
            promotion = Promotion.of(fleet)
            starts = (before.state, after.state) == (State.CHECKED, State.RUNNING)
            if promotion.cluster(before.name) != before or promotion.task_of(before) is None:
                return {}
            if starts and not promotion.may_start(before.name):
                return {}
            entries = [after if each.name == after.name else each for each in promotion.status.clusters]
            return {"status": {"clusters": [each.wire() for each in entries]}}

        async with self._writing:
            fleet = await self._kube.edit(owner, change, subresource="status")
        if fleet and Promotion.of(fleet).cluster(after.name) == after:
            for event in events_between(before, after):
                await events.record(self._kube, owner, event)

    async def _abandon(self, call: ClusterCall) -> None:
        """Someone removed the finalizer. There is nowhere left to report an outage, so this is tried once."""
        labels = f"{template.FLEET_UID_LABEL}={call.owner.uid}"
        with suppress(KubeError, NotYet, BadInput):
            kube = (await reach(self._context, await read_member(self._context, call.cluster))).kube
            for kind in template.KINDS.values():
                for resource in await kube.list(kind, labels=labels) if await kube.serves(kind) else []:
                    if not summary_of(resource).finished:
                        await kube.edit(Ref.to(kind, resource), lambda _: annotate({f"{PREFIX}cancel": "true"}))


def _soak_interval(promotion: Promotion, cluster: ClusterStatus) -> float:
    pacing = promotion.pacing(cluster.stage)
    return look_interval(pacing.soak) if pacing else _USUAL_POLL


def _news(promotion: Promotion, cluster: ClusterStatus, kind: Kind) -> ClusterNews:
    """The mark has all that `_what_to_watch` goes by, so that the next activity asks it again."""
    essence = cluster.model_dump(mode="json", include={"state", "uid", "failed", "questions", "window_closed"})
    return ClusterNews(
        mark=digest([essence, cluster.outage is None, _soak_interval(promotion, cluster)]),
        status=cluster.but(problems_before=[]),
        resource=Ref(kind=kind, name=cluster.resource, uid=cluster.uid) if cluster.uid else None,
    )
