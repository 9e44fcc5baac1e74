"""Seeing one member through one task. Only this module changes a cluster's entry in the FleetRollout's status."""

import asyncio
from contextlib import suppress

from temporalio import activity

from slipway_operator.activities.context import Activities, Context, NotYet
from slipway_operator.activities.fleet import plan, releases
from slipway_operator.activities.fleet.members import reach, read_member
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterState, ClusterStatus
from slipway_operator.activities.fleet.promotion import (
    ClusterTask,
    Promotion,
)
from slipway_operator.activities.fleet.recall import recall
from slipway_operator.activities.fleet.status import events_between
from slipway_operator.activities.fleet.visit import Vigil, Visit
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig, digest
from slipway_operator.core.soak import look_interval
from slipway_operator.core.status import fingerprint
from slipway_operator.kube import events
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject, Waits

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
        vigil = Vigil()

        async def look() -> ClusterNews | None:
            news = await self._advance(call, vigil)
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

    async def _advance(self, call: ClusterCall, vigil: Vigil) -> ClusterNews:
        """Visits the member until nothing changes. Each visit's result is written before the next visit acts on it."""
        while fleet := await self.kube.read(call.owner):
            promotion = Promotion.of(fleet)
            kind = plan.kind_of(fleet)
            before = promotion.cluster(call.cluster)
            if promotion.task_of(before) != call.task:
                return _news(promotion, before, kind).but(over=True)
            after = await Visit(self.context, promotion, kind, call.cluster, vigil).make()
            if after == before:
                return _news(promotion, after, kind)
            await self._write(call.owner, before, after)
            if after.outage:
                return _news(promotion, after, kind)
        with suppress(KubeError, NotYet, BadInput):  # The hub's own rounds of its members try again.
            await recall(self.context, await read_member(self.context, call.cluster), deleted=call.owner.uid)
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
            chosen = releases.joined(promotion.status.releases, after.releases)
            return {"status": {"clusters": [each.wire() for each in entries], "releases": chosen or None}}

        async with self._writing:
            fleet = await publish(self.kube, owner, None, status=change)
        if fleet is None:
            return
        if Promotion.of(fleet).cluster(after.name) == after:
            for event in events_between(before, after):
                await events.record(self.kube, owner, event)
        elif after.cluster and not before.cluster and change(fleet):
            raise NotYet("the FleetRollout CRD is an earlier release's, and drops fields. Run: slipway crds --install")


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
