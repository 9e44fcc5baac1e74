"""What the worker tells the outside: notifications, metrics, and its own health."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain

import structlog
from aiohttp import web
from temporalio.client import Client
from temporalio.common import MetricMeter, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from slipway_operator.activities.api import Served
from slipway_operator.activities.fleet.plan import FLEET_UID_LABEL
from slipway_operator.activities.notifications import Delivery, Notification, notifications, standstill
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, full_name, labels_of
from slipway_operator.core.policy import Policy, window_state
from slipway_operator.core.status import ROUTINE, Phase, Summary, summary_of
from slipway_operator.kube.client import FIELD_MANAGER, Kube
from slipway_operator.kube.watch import Informer, watch_objects
from slipway_operator.worker.settings import Settings
from slipway_operator.workflows.notification import Notify

log = structlog.get_logger()

_INTERVAL = 5
# Temporal remembers an id for a day or more. Without this limit, a restart after that would tell everything again.
_STALE = timedelta(hours=12)
_LONGEST_NAP = 10


@dataclass
class Sighting:
    ref: Ref
    summary: Summary
    policy: Policy
    written_at: datetime
    """When a worker last wrote to the resource."""
    moved_at: float
    patient: bool = False
    """Standing still is no stall."""
    routine: bool = False
    """Its success is no news."""
    readings: dict[str, float | None] = field(default_factory=dict)

    def stalled_for(self) -> float:
        """Seconds without progress, as far as this process has seen. A closed window or a soak is no stall."""
        if self.patient or standstill(self.summary) is None:
            return 0
        if not window_state(self.policy.window, self.policy.time_zone, datetime.now(UTC))[0]:
            self.moved_at = time.monotonic()
        return max(0, time.monotonic() - self.moved_at - self.policy.soak.total_seconds())


class Observer:
    def __init__(self, kube: Kube, served: Sequence[Served], member: str = "") -> None:
        """`member` is the cluster's name, when it is a hub that looks."""
        self.member = member
        self._kube = kube
        self.served = served
        self.changed = asyncio.Event()
        self._informers: dict[Kind, Informer[Sighting | None]] = {
            each.kind: Informer(partial(self._sight, each), lambda *_: self.changed.set()) for each in served
        }

    def sightings(self, served: Served) -> list[Sighting]:
        return [seen for seen in self._informers[served.kind].marks.values() if seen]

    async def run(self) -> None:
        await asyncio.gather(*map(self._follow, self._informers))

    async def _follow(self, kind: Kind) -> None:
        async for change in watch_objects(self._kube, kind):
            self._informers[kind].see(change)

    def _sight(self, served: Served, obj: Json) -> Sighting | None:
        ref = Ref.to(served.kind, obj)
        summary = summary_of(obj)
        policy = Policy()
        # Another resource's record, or one that another controller finished: it has no story of its own.
        if summary.workflow_id != ref.workflow_id and (summary.workflow_id or not served.needs_work(obj)):
            return None
        if self.member and FLEET_UID_LABEL in labels_of(obj):  # Its FleetRollout tells of it.
            return None
        with suppress(BadInput):
            policy = served.rollout.options(obj) if served.rollout else policy
        before = self._informers[served.kind].marks.get(full_name(obj))
        moved_at = before.moved_at if before and standstill(before.summary) == standstill(summary) else time.monotonic()
        routine = served.standing or ROUTINE in labels_of(obj)
        readings = {gauge.name: gauge.read(obj) for gauge in served.gauges}
        patient = served.standing or served.unhurried
        return Sighting(ref, summary, policy, _written_at(obj), moved_at, patient, routine, readings)


def _written_at(obj: Json) -> datetime:
    writes = [
        each for each in dig(obj, "metadata", "managedFields", default=[]) if each.get("manager") == FIELD_MANAGER
    ]
    return datetime.fromisoformat(max([obj["metadata"]["creationTimestamp"], *(w.get("time", "") for w in writes)]))


async def measure(observer: Observer, meter: MetricMeter) -> None:
    resources = meter.create_gauge("slipway_resources", "Resources by kind and phase.")
    stalled = meter.create_gauge("slipway_stalled_seconds", "The longest that a resource has gone without progress.")
    heartbeat = meter.create_gauge("slipway_worker_heartbeat_timestamp_seconds", "When the worker last measured.")
    own = {g.name: meter.create_gauge(g.name, g.description) for served in observer.served for g in served.gauges}

    def record(served: Served, seen: Sequence[Sighting]) -> None:
        kind = served.kind.name
        phases = Counter(each.summary.phase for each in seen)
        for phase in Phase:
            resources.set(phases[phase], {"kind": kind, "phase": phase.value})
        stalled.set(int(max((each.stalled_for() for each in seen), default=0)), {"kind": kind})
        for gauge in served.gauges:
            readings = (each.readings[gauge.name] for each in seen)
            own[gauge.name].set(int(min(filter(None, readings), default=0)))

    try:
        while True:
            for served in observer.served:
                record(served, observer.sightings(served))
            heartbeat.set(int(time.time()))
            await asyncio.sleep(_INTERVAL)
    finally:  # A gauge keeps its last value, so a member that has left would go on raising alerts.
        for served in observer.served:
            record(served, [])


async def notify(observer: Observer, temporal: Client, settings: Settings, memo: Json) -> None:
    started: set[str] = set()
    patience = settings.blocked_after.total_seconds()
    while True:
        observer.changed.clear()
        due = _due(observer, patience)
        started &= due.keys()
        try:
            for key in [key for key in due if key not in started]:
                await _start(temporal, settings, memo, due[key])
                started.add(key)
        except RPCError as error:
            log.warning("cannot start a notification; will try again", cause=error.message)
            await asyncio.sleep(1)
        with suppress(TimeoutError):
            async with asyncio.timeout(max(1, min(_LONGEST_NAP, patience / 2))):
                await observer.changed.wait()


def _due(observer: Observer, patience: float) -> dict[str, Notification]:
    due: dict[str, Notification] = {}
    for seen in chain.from_iterable(map(observer.sightings, observer.served)):
        blocked = seen.stalled_for() > patience
        if blocked or datetime.now(UTC) - seen.written_at < _STALE:
            news = notifications(seen.ref, seen.summary, blocked=blocked)
            told = [each for each in news if not (seen.routine and each.event == "done")]
            due |= {each.id: each.but(member=observer.member) for each in told}
    return due


async def _start(temporal: Client, settings: Settings, memo: Json, notification: Notification) -> None:
    for format in settings.webhooks:
        with suppress(WorkflowAlreadyStartedError):
            await temporal.start_workflow(
                Notify.run,
                Delivery(format=format, notification=notification),
                id=f"notify/{format}/{notification.event}/{notification.id}",
                task_queue=settings.task_queue,
                memo=memo,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                static_summary=f"{notification.kind} {notification.name}: {notification.event}"[:200],
                rpc_timeout=timedelta(seconds=10),
            )


@asynccontextmanager
async def serve_health(address: str, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    async def alive(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok\n") if is_ready() else web.Response(status=503, text="starting or stopping\n")

    app = web.Application()
    app.add_routes([web.get("/healthz", alive), web.get("/readyz", ready)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        if address:
            host, _, port = address.rpartition(":")
            try:
                await web.TCPSite(runner, host.strip("[]"), int(port)).start()
            except OSError as error:
                raise BadInput(f"--health-address: cannot listen on {address}: {error.strerror}.") from None
        yield
    finally:
        await runner.cleanup()
