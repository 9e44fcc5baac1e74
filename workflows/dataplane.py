"""The OpenStack data plane. A data plane directs its Roles, and each Role or Node runs its own services in order.

Every step is safe to repeat, and a deploy's progress is on the resource. So when the request changes, a runbook starts
again from its first line.
"""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import TypeVar

from temporalio import workflow
from temporalio.exceptions import ActivityError

from slipway_operator.activities.dataplane.deploy_steps import DeployActivities, Following
from slipway_operator.activities.dataplane.launch import ANSIBLE_QUEUE, LaunchActivities
from slipway_operator.activities.dataplane.models import ROLE
from slipway_operator.activities.dataplane.plane_steps import PlaneActivities
from slipway_operator.activities.dataplane.setup_steps import SetupActivities
from slipway_operator.activities.dataplane.steps import DEPLOY_FAILED, Observation, Playbook, Query
from slipway_operator.activities.requests import Start
from slipway_operator.core.objects import timestamp
from slipway_operator.core.status import Phase, Summary
from slipway_operator.core.text import format_duration
from slipway_operator.workflows.base import ObjectWorkflow, Superseded
from slipway_operator.workflows.calls import Method, run_activity, run_local_activity

_USUAL_LAUNCH_SECONDS = 5
_IDLE = (Phase.PENDING, Phase.CANCELLED)
"""With no deploy under way, a run that Temporal has cancelled has nothing to wait for."""
T = TypeVar("T")


class _DataPlaneObject(ObjectWorkflow):
    honours_cancel = True

    @workflow.init
    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self.query = Query(owner=self.owner)
        self.seen = Observation()
        self._waiting_since: dict[str, datetime] = {}

    async def is_wanted(self, has_work: bool) -> bool:
        self.query = Query(owner=self.owner, request=None)
        return await super().is_wanted(has_work)

    async def observe(self, method: Method[Query, Observation], title: str) -> None:
        """A step that has to wait gets a second row in the timeline, which lasts as long as the wait."""
        with self.clock(title) as since:
            query = self.query.but(since=since)
            self.take(await run_local_activity(method, query, title))
            if self.seen.outcome == "waiting":
                if workflow.cancellation_reason() is not None and self.seen.summary.phase in _IDLE:
                    raise Superseded
                title = f"Wait for {self.seen.summary.waiting_for or 'the Roles'}"
                self.take(await self.unless_changed(run_activity(method, query.but(wait=True), title)))
        self.query = self.query.but(request=self.observed, notes=self.query.notes + self.seen.notes)

    @contextmanager
    def clock(self, wait: str) -> Iterator[datetime]:
        """Yields when the wait began. If the runbook starts over, the wait keeps that time, and so its deadline."""
        since = self._waiting_since.pop(wait, workflow.now())
        try:
            yield since
        except Superseded:
            self._waiting_since[wait] = since
            raise

    def take(self, seen: Observation) -> None:
        if seen.outcome == "gone":
            raise Superseded
        if seen.outcome == "superseded":
            self.start_over()
        self.seen = seen
        self.observed = seen.fingerprint
        self.stamp(seen.summary)

    async def unless_changed(
        self, call: Coroutine[None, None, T], if_slow: Summary | None = None, deadline: datetime | None = None
    ) -> T:
        """A change calls the activity off, and starts the runbook over once it has stopped."""
        task = asyncio.create_task(call)
        try:
            if if_slow and (await workflow.wait([task], timeout=_USUAL_LAUNCH_SECONDS))[1]:
                await self.publish(if_slow)
            left = max(1, (deadline - workflow.now()).total_seconds()) if deadline and not task.done() else None
            await workflow.wait_condition(lambda: task.done() or self.changed, timeout=left)
        finally:
            interrupted = task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        return self.start_over() if interrupted else task.result()


@workflow.defn(name="OpenStackDataPlane")
class DataPlaneWorkflow(_DataPlaneObject):
    @workflow.run
    async def run(self, start: Start) -> str:
        return await self.serve(self.direct)

    async def direct(self) -> None:
        await self.observe(PlaneActivities.prepare, "Adopt the record")
        await self.observe(PlaneActivities.sync_children, "Write the Roles and Nodes")
        await self.observe(PlaneActivities.begin, "Begin a deploy, if one is asked for")
        await self.observe(PlaneActivities.direct_roles, "Direct the Roles")
        await self.publish(self.seen.summary)


class _Deploying(_DataPlaneObject):
    cleans_up = True

    async def deploy(self) -> None:
        await self.observe(DeployActivities.prepare, "Adopt the record")
        if self.seen.playbook:
            # An edit never applies to half of a deploy. With no request in hand, the runbook starts over afterwards.
            self.query = Query(owner=self.owner)
        else:
            await self.set_up()
            await self.observe(DeployActivities.begin, "Begin a deploy, if one is asked for")
        try:
            while playbook := self.seen.playbook:
                await self.run_service(playbook)
            if self.seen.summary.phase == Phase.RUNNING:
                await self.observe(SetupActivities.hand_to_nova, "Hand over to Nova, if a node has `nova`")
        except ActivityError as error:
            if getattr(error.cause, "type", "") != DEPLOY_FAILED:
                raise
        await self.observe(DeployActivities.conclude, "Sum up")
        await self.publish(self.seen.summary)

    async def set_up(self) -> None:
        if is_role := self.owner.kind == ROLE:
            await self.observe(SetupActivities.reserve_addresses, "Reserve addresses, if there is a NetConfig")
            await self.observe(SetupActivities.register_names, "Register host names, if there is a DNSMasq")
        await self.observe(SetupActivities.write_inventory, "Write the inventory")
        await self.observe(SetupActivities.check_input, "Check the Services and Secrets")
        if is_role:
            await self.observe(SetupActivities.provision, "Provision bare metal, if there is any")
            await self.observe(SetupActivities.check_nodes, "Check that the Nodes are set up")

    async def run_service(self, playbook: Playbook) -> None:
        if self.seen.summary.phase == Phase.PAUSED:
            await self.publish(self.seen.summary)
            await self.until_changed()
            self._waiting_since.clear()
            self.start_over()
        unlaunched = "" if self.seen.launched else await self.launch(playbook)
        following = Following(owner=self.owner, playbook=playbook, unlaunched=unlaunched)
        self.take(await run_activity(DeployActivities.follow, following, f"Run {playbook.service}"))

    async def launch(self, playbook: Playbook) -> str:
        """Returns why the launch was given up, or nothing if it got through."""
        queue = f"{workflow.info().task_queue}-{ANSIBLE_QUEUE}"
        limit = self.seen.limits.lock_timeout
        needs = f"an Ansible worker (slipway worker --queues {ANSIBLE_QUEUE}) and idle hosts"
        with self.clock(playbook.token) as since, suppress(TimeoutError):
            launch = run_activity(LaunchActivities.launch, playbook, f"Launch {playbook.service}", task_queue=queue)
            if_slow = self.seen.summary.but(waiting_for=f"{needs}, until {timestamp(since + limit)}")
            await self.unless_changed(launch, if_slow, deadline=since + limit)
            return ""
        return f"timed out after {format_duration(limit)} (slipway.dev/lock-timeout), waiting for {needs}"


@workflow.defn(name="OpenStackDataPlaneRole")
class RoleWorkflow(_Deploying):
    @workflow.run
    async def run(self, start: Start) -> str:
        return await self.serve(self.deploy)


@workflow.defn(name="OpenStackDataPlaneNode")
class NodeWorkflow(_Deploying):
    @workflow.run
    async def run(self, start: Start) -> str:
        return await self.serve(self.deploy)
