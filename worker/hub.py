"""The hub as each member's worker: a watcher and a Temporal worker on a task queue of the member's own."""

import asyncio
import base64
from datetime import timedelta

import structlog
from temporalio.client import Client

from slipway_operator.activities.context import Cluster, Context
from slipway_operator.activities.fleet.members import context_of, queue_suffix
from slipway_operator.activities.fleet.models import KUBECONFIG, MEMBER_LABEL, Member, is_member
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
from slipway_operator.worker.service import Service, beside
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.task_queue import Identity, cluster_id
from slipway_operator.worker.temporal import MAIN_QUEUE

log = structlog.get_logger()

_AFTER_OUTAGE = 3
_AFTER_REFUSAL = 30


async def serve_members(hub: Context, temporal: Client, settings: Settings) -> None:
    """Each member has a task of its own, so that one's trouble holds up no other."""
    serving: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as group:

        async def take_over(before: asyncio.Task[None] | None, secret: Json | None) -> None:
            if before:  # One client cannot have two workers on a queue.
                await _outlast(before)
            if secret and is_member(secret) and not Member.of(secret).own_worker:
                await _keep_serving(hub, temporal, settings, secret)

        def changed(secret: Json, deleted: bool) -> None:
            if before := serving.get(full_name(secret)):
                before.cancel()
            serving[full_name(secret)] = group.create_task(take_over(before, None if deleted else secret))

        informer = Informer(_how_to_serve, changed)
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


def _how_to_serve(secret: Json) -> object:
    member = Member.of(secret)
    return digest([secret.get("data"), member.own_worker, member.agent_api_server])


async def _keep_serving(hub: Context, temporal: Client, settings: Settings, secret: Json) -> None:
    member = Member.of(secret)
    told = ""
    structlog.contextvars.bind_contextvars(member=member.name)
    own: Json = {
        "task_queue": settings.task_queue + queue_suffix(member.name),
        "queues": [MAIN_QUEUE],
        "default_options": {},
        # The FleetRollout tells of what happens in a member, and the hub's own service looks after Temporal.
        "webhook_url": None,
        "slack_webhook_url": None,
        "retention": timedelta(),
    }
    while True:
        try:
            text = base64.b64decode(dig(secret, "data", KUBECONFIG, default=""))
            cluster = Cluster(Kube(from_text(text, f"Secret {full_name(secret)}"), silence=hub.kube.silence))
            try:
                await _serve(context_of(hub, member, cluster), temporal, settings.model_copy(update=own), member)
            finally:
                await cluster.close()
        except Exception as error:
            if str(error) != told:
                told = str(error)
                log.warning("not serving a member", cause=told, exc_info=not isinstance(error, BadInput | KubeError))
            await asyncio.sleep(_AFTER_OUTAGE if isinstance(error, KubeError) else _AFTER_REFUSAL)


async def _serve(context: Context, temporal: Client, settings: Settings, member: Member) -> None:
    me = Identity.of_this_process(await cluster_id(context.kube))
    if member.cluster not in ("", me.cluster):
        raise BadInput(f"its kubeconfig leads to another cluster than the one that was added ({member.cluster}).")
    # Pairing would overwrite the claim of a worker that is only restarting, and then keep that worker out.
    for claim in standing_claims(await context.kube.read(CLAIMS) or {}):
        if claim.task_queue != settings.task_queue:
            raise BadInput(f"it is left to its own worker, {claim.worker}.")
    pairing = Pairing(context.home, temporal, settings, me, [api.name for api in MEMBER_APIS])
    await pairing.establish()
    async with beside(pairing.hold()), Service(context, temporal, MEMBER_APIS, settings, me).running():
        log.info("serving a member", task_queue=settings.task_queue)
        await asyncio.Future()
