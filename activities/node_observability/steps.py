"""The steps of the profiling workflow. Each observes afresh, so a late or repeated one does what is right now."""

from datetime import UTC, datetime
from functools import partial
from typing import Literal

from temporalio import activity

from slipway_operator.activities.context import Activities
from slipway_operator.activities.node_observability import models
from slipway_operator.activities.node_observability.models import MACHINE_CONFIG, POOL, PROFILING, Pool, PoolNode
from slipway_operator.activities.node_observability.plan import Goal, Snapshot, home_of, is_astray, maker_of
from slipway_operator.activities.node_observability.status import ProfilingReport, assess
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import add_finalizer, is_deleting, name_of, remove_finalizer
from slipway_operator.core.status import Phase, fingerprint, is_settled, summary_of
from slipway_operator.core.text import Duration
from slipway_operator.kube.client import Kube
from slipway_operator.kube.waits import Subject

_SUBJECTS = (
    Subject(PROFILING, mark=fingerprint),
    Subject(POOL),
    Subject(MACHINE_CONFIG),
    Subject(NODE, mark=PoolNode.of),
)


async def observe(kube: Kube, owner: Ref) -> Snapshot:
    resources = await kube.list(PROFILING)
    pools = {name_of(pool): Pool(pool) for pool in await kube.list_if_served(POOL)}
    nodes = [PoolNode.of(node) async for node in kube.each(NODE)] if pools else []
    # After the nodes: a config is rendered before a node names it, so one that is absent now has really gone.
    configs = await kube.list_if_served(MACHINE_CONFIG, metadata_only=True)
    target = pools[models.WORKER].target if models.WORKER in pools else ""
    in_use = {node.current for node in nodes if node.configs_from(models.WORKER) or node.configs_from(models.POOL_NAME)}
    with_setting = frozenset([name for name in in_use | {target} if await _has_setting(kube, name)])
    by_name = {name_of(config): config for config in configs}
    return Snapshot(owner, resources, nodes, pools, by_name, target in with_setting, with_setting)


async def _has_setting(kube: Kube, config: str) -> bool:
    return bool(config) and models.enables_profiling(await kube.get(MACHINE_CONFIG, config))


async def outdated(kube: Kube, _changed: Json) -> list[Ref]:
    """The settled resources whose labels, pool or conditions are no longer right."""
    found = []
    for resource in await _settled(kube):
        snapshot = await observe(kube, Ref.to(PROFILING, resource))
        if snapshot.resource and not is_deleting(snapshot.resource):
            untrue = assess(snapshot).status_patch(snapshot.resource, datetime.now(UTC))
            found += [snapshot.owner] if untrue or snapshot.has_work else []
    return found


async def outdated_by_node(kube: Kube, changed: Json) -> list[Ref]:
    """Called for every worker when Slipway starts, so it observes the cluster only for a node that stands out."""
    node = PoolNode.of(changed)
    resources = await _settled(kube)
    stands_out = any(is_astray(node, resource) for resource in resources)
    if resources and models.NODE_LABEL in node.labels and not stands_out:
        now = await kube.read(Ref.to(NODE, changed))
        pools = map(Pool, await kube.list_if_served(POOL))
        stands_out = not now or home_of(PoolNode.of(now), pools) != models.WORKER
    elif stands_out and models.NODE_LABEL not in node.labels and not node.configs_from(models.POOL_NAME):
        target = Pool(await kube.get(POOL, models.WORKER) or {}).target
        stands_out = not all([await _has_setting(kube, config) for config in {target, node.current}])
    return await outdated(kube, changed) if stands_out else []


async def _settled(kube: Kube) -> list[Json]:
    """The settled resources, except cancelled ones, which only a person takes up again."""
    resources = await kube.list_if_served(PROFILING)
    return [each for each in resources if is_settled(each) and summary_of(each).phase != Phase.CANCELLED]


class PoolClaim(Model):
    goal: Goal
    stall_timeout: Duration
    moves: bool = True
    """Some node belongs in the profiling pool."""


class WaitInput(ResourceInput):
    goal: Goal
    request: str
    """The fingerprint of the request that the workflow is serving."""
    seen: ProfilingReport | None = None
    deadline: datetime | None = None


class WaitResult(Model):
    """With no field set, the deadline has passed."""

    report: ProfilingReport | None = None
    cause: Literal["request", "goal", "nodes"] | None = None
    """What has changed, so that this wait is the wrong one."""


class ReportCall(ResourceInput):
    report: ProfilingReport
    request: str


class ProfilingActivities(Activities):
    @activity.defn(name="profiling-claim")
    async def claim(self, about: ResourceInput) -> PoolClaim:
        snapshot = await observe(self.kube, about.owner)
        if snapshot.goal.acts:
            await self.kube.edit(about.owner, lambda obj: add_finalizer(obj, models.FINALIZER), known=snapshot.resource)
        if snapshot.inherited:
            labels = {models.INHERITED: snapshot.inherited}
            await self.kube.edit(about.owner, lambda _: {"metadata": {"labels": labels}})
        try:
            options = models.options_of(snapshot.resource)
        except BadInput:  # It has been reported, and must not hold up a deletion.
            options = models.ProfilingOptions()
        return PoolClaim(goal=snapshot.goal, stall_timeout=options.stall_timeout, moves=bool(snapshot.wanted))

    @activity.defn(name="profiling-create-pool")
    async def create_pool(self, about: ResourceInput) -> None:
        snapshot = await observe(self.kube, about.owner)
        if not snapshot.needs_pool:
            return
        metadata = models.ownership(about.owner, snapshot.pools[models.WORKER].obj)
        left_behind = {obj["metadata"]["uid"] for obj in snapshot.shared}
        pool = models.pool(metadata, paused=snapshot.must_pause)
        # The MachineConfig comes first, so that the pool's first render has it and no node reboots twice.
        for kind, manifest in ((MACHINE_CONFIG, models.machine_config(metadata)), (POOL, pool)):
            obj = await self.kube.ensure(kind, manifest)
            if maker_of(obj) != about.owner.uid:
                if obj["metadata"]["uid"] not in left_behind:
                    return  # Another resource has just won the names.
                await self.kube.patch(kind, obj, {"metadata": metadata})

    @activity.defn(name="profiling-pause-pool")
    async def pause_pool(self, about: ResourceInput) -> None:
        snapshot = await observe(self.kube, about.owner)
        if patch := snapshot.pause_patch:
            await self.kube.patch(POOL, snapshot.pools[models.POOL_NAME].obj, patch)

    @activity.defn(name="profiling-label-nodes")
    async def label_nodes(self, about: ResourceInput) -> None:
        snapshot = await observe(self.kube, about.owner)
        if snapshot.needs_pool or snapshot.pause_patch:
            return
        for name in snapshot.mislabelled:
            if await self._is_overtaken(snapshot):
                return
            await self.kube.edit(Ref(kind=NODE, name=name), snapshot.relabel)

    async def _is_overtaken(self, snapshot: Snapshot) -> bool:
        """Each label costs a node a reboot, so none is set after the request has changed or the workers are paused."""
        resource = await self.kube.read(snapshot.owner) or {}
        if (resource and fingerprint(resource)) != (snapshot.resource and fingerprint(snapshot.resource)):
            return True
        return not snapshot.must_pause and Pool(await self.kube.get(POOL, models.WORKER) or {}).paused

    @activity.defn(name="profiling-await-news")
    async def await_news(self, wait: WaitInput) -> WaitResult:
        """Returns when there is something new to say, and at once when there is nothing to wait for."""

        async def news() -> WaitResult | None:
            snapshot = await observe(self.kube, wait.owner)
            request = fingerprint(snapshot.resource) if snapshot.resource else ""
            if request not in (wait.request, ""):
                return WaitResult(cause="request")
            if (request, snapshot.goal) != (wait.request, wait.goal):
                return WaitResult(cause="goal")
            if snapshot.has_work:
                return WaitResult(cause="nodes")
            report = assess(snapshot)
            if report != wait.seen:
                await self.show(ReportCall(owner=wait.owner, report=report, request=wait.request))
            return WaitResult(report=report) if report.final or report != wait.seen else None

        return await self.context.home.waits.until(news, *_SUBJECTS, deadline=wait.deadline) or WaitResult()

    @activity.defn(name="profiling-report")
    async def show(self, call: ReportCall) -> None:
        report = call.report
        summary = report.summary().but(observed=call.request)
        conditions = partial(report.status_patch, now=datetime.now(UTC))
        await publish(self.kube, call.owner, summary, status=conditions, events=report.events(call.request))

    @activity.defn(name="profiling-remove-pool")
    async def remove_pool(self, about: ResourceInput) -> bool:
        """False if the pool has come into use again."""
        snapshot = await observe(self.kube, about.owner)
        if snapshot.goal != Goal.DELETE:
            return True
        if snapshot.has_work or not assess(snapshot).final:
            return False
        if config := snapshot.configs.get(models.CONFIG_NAME):
            await self.kube.delete(Ref.to(MACHINE_CONFIG, config))
        if pool := snapshot.pools.get(models.POOL_NAME):
            await self.kube.delete(Ref.to(POOL, pool.obj))
        return True

    @activity.defn(name="profiling-remove-finalizer")
    async def remove_finalizer(self, about: ResourceInput) -> None:
        await self.kube.edit(about.owner, lambda obj: remove_finalizer(obj, models.FINALIZER))
