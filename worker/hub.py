"""The hub as each member's worker: a watcher and a Temporal worker on a task queue of the member's own."""

import asyncio
import base64
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import aiohttp
import structlog
from temporalio.client import Client
from temporalio.common import MetricMeter
from temporalio.service import RPCError

from slipway_operator.activities.context import Cluster, Context, NotYet
from slipway_operator.activities.fleet.members import context_of, queue_suffix, reach
from slipway_operator.activities.fleet.models import KUBECONFIG, MEMBER_LABEL, Member, is_member
from slipway_operator.activities.fleet.recall import recall
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import SECRET
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, digest, full_name
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_text
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.watch import Informer, watch_objects
from slipway_operator.worker.cluster_lease import CLAIMS, Pairing, standing_claims
from slipway_operator.worker.enrolment import MEMBER_APIS
from slipway_operator.worker.member_upkeep import look_after
from slipway_operator.worker.service import Service, beside
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.task_queue import Identity, cluster_id
from slipway_operator.worker.temporal import MAIN_QUEUE

log = structlog.get_logger()

_AFTER_OUTAGE = 3
_AFTER_REFUSAL = 30
_LEFT = "The hub no longer serves this member."


async def serve_members(hub: Context, temporal: Client, settings: Settings, meter: MetricMeter | None) -> None:
    """Each member has a task of its own, so that one's trouble holds up no other."""
    serving: dict[str, tuple[object, asyncio.Task[None]]] = {}
    upkeep: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:

        async def take_over(before: asyncio.Task[None] | None, member: Member | None) -> None:
            if before:  # One client cannot have two workers on a queue.
                await _outlast(before)
            if member and not member.own_worker:
                await _keep_serving(hub, temporal, settings, member, meter)
            else:
                with suppress(RPCError, KubeError):  # This is done again before any member is served.
                    await _end_leftovers(hub, temporal, settings.task_queue)

        def changed(secret: Json, deleted: bool) -> None:
            name = full_name(secret)
            member = Member.of(secret) if is_member(secret) and not deleted else None
            if name in upkeep:
                upkeep.pop(name).cancel()
            if member:
                upkeep[name] = group.create_task(look_after(hub, secret))
            how = _how_to_serve(member, secret) if member else None
            known, before = serving.get(name, (None, None))
            if how != known:
                if before:
                    before.cancel()
                serving[name] = how, group.create_task(take_over(before, member))

        informer = Informer(lambda secret: secret["metadata"]["resourceVersion"], changed)
        problem = ""
        async for change in watch_objects(hub.kube, SECRET, hub.namespace, labels=MEMBER_LABEL):
            informer.see(change)
            if change.type == "BROKEN" and problem != change.object["message"]:
                problem = change.object["message"]
                log.warning("not watching the fleet's members", cause=problem)


async def _outlast(task: asyncio.Task[None]) -> None:
    """Waits for the task even when the caller is cancelled, since the caller's successor waits only for the caller."""
    try:
        await asyncio.wait([task])
    finally:
        await asyncio.wait([task])


def _how_to_serve(member: Member, secret: Json) -> object:
    """A new token is left out, since the running worker switches to it."""
    try:
        choice = from_text(base64.b64decode(dig(secret, "data", KUBECONFIG, default="")), "").choice
    except BadInput:
        return digest(secret.get("data"))
    return choice.model_dump(exclude={"user"}), member.cluster, member.own_worker, member.agent_api_server


async def _end_leftovers(hub: Context, temporal: Client, queue: str) -> None:
    """Ends the workflows from an earlier membership.

    Another worker may have gone on with their work. And they would keep a new member of that name, or the same cluster
    under another, from being served.
    """
    prefix = queue + queue_suffix("")
    query = f"TaskQueue STARTS_WITH {prefix!r} AND ExecutionStatus = 'Running'"
    if not (runs := [run async for run in temporal.list_workflows(query)]):
        return
    since = {
        prefix + Member.of(secret).name: datetime.fromisoformat(secret["metadata"]["creationTimestamp"])
        async for secret in hub.kube.each(SECRET, hub.namespace, labels=MEMBER_LABEL, metadata_only=True)
        if not Member.of(secret).own_worker
    }
    for run in runs:
        if run.task_queue not in since or run.start_time < since[run.task_queue]:
            with suppress(RPCError):  # The list lags, so it may have ended.
                await temporal.get_workflow_handle(run.id, run_id=run.run_id).terminate(reason=_LEFT)


class _CaughtUpKube(Kube):
    """At the start and after an outage, no call goes through until the member has the latest stops and pauses.

    Otherwise its rollout could take the next node in the moment before a cancellation reached it.
    """

    def __init__(self, shared: Kube, catch_up: Callable[[], Awaitable[None]]) -> None:
        super().__init__(shared.credentials, silence=shared.silence)
        self._catch_up = catch_up
        self._outages = 1
        self._caught_up = 0
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def open(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._turn:
            if (outages := self._outages) != self._caught_up:
                try:
                    await self._catch_up()
                except (KubeError, NotYet, BadInput) as error:
                    # Another request's status, such as a 404, would say something false about this one.
                    raise KubeError(0, str(error)) from None
                self._caught_up = outages
        try:
            async with super().open(method, path, **options) as response:
                yield response
        except KubeError as error:
            self._outages += error.code in (0, 401) or error.code >= 500
            raise


async def _keep_serving(
    hub: Context, temporal: Client, settings: Settings, member: Member, meter: MetricMeter | None
) -> None:
    told = ""
    structlog.contextvars.bind_contextvars(member=member.name)
    own: Json = {
        "task_queue": settings.task_queue + queue_suffix(member.name),
        "queues": [MAIN_QUEUE],
        "default_options": {},
        "retention": timedelta(),  # The hub's own service looks after Temporal.
    }
    meter = meter and meter.with_additional_attributes({"member": member.name})
    while True:
        try:
            await _end_leftovers(hub, temporal, settings.task_queue)
            cluster = Cluster(_CaughtUpKube((await reach(hub, member)).kube, partial(recall, hub, member)))
            try:
                await _serve(context_of(hub, member, cluster), temporal, settings.model_copy(update=own), member, meter)
            finally:
                await cluster.close()
        except Exception as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise asyncio.CancelledError from None  # A task group raises its failure in place of a cancellation.
            if str(error) != told:
                told = str(error)
                log.warning(
                    "not serving a member", cause=told, exc_info=not isinstance(error, BadInput | KubeError | NotYet)
                )
            await asyncio.sleep(_AFTER_OUTAGE if isinstance(error, KubeError | RPCError) else _AFTER_REFUSAL)


async def _serve(
    context: Context, temporal: Client, settings: Settings, member: Member, meter: MetricMeter | None
) -> None:
    me = Identity.of_this_process(await cluster_id(context.kube))
    if member.cluster not in ("", me.cluster):
        raise BadInput(f"its kubeconfig leads to another cluster than the one that was added ({member.cluster}).")
    # Pairing would overwrite the claim of a worker that is only restarting, and then keep that worker out.
    for claim in standing_claims(await context.kube.read(CLAIMS) or {}):
        if claim.task_queue != settings.task_queue:
            raise BadInput(f"it is left to its own worker, {claim.worker}.")
    pairing = Pairing(context.home, temporal, settings, me, [api.name for api in MEMBER_APIS])
    await pairing.establish()
    service = Service(context, temporal, MEMBER_APIS, settings, me, member=member.name)
    async with beside(pairing.hold()), service.running(meter):
        log.info("serving a member", task_queue=settings.task_queue)
        await asyncio.Future()
