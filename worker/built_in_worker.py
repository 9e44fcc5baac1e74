"""The worker inside a command, and how it goes on from the last one.

A workflow that remembers less than has happened could repeat a drain. So workflows go on only from the very database
that last served the cluster, which the seal on the Lease proves. After a crash, a restore or a move to another machine
the worker takes a new task queue, and migrates them to it.

It does the same when its remit is not the last one's, and migrates only what the remit covers. Other workflows stay on
a queue that nobody polls, with their timers and activities, until a command names their resource.
"""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from slipway_operator.activities.api import Api
from slipway_operator.activities.context import Cluster, Context
from slipway_operator.core.kinds import DEPLOYMENT, SERVICE_ACCOUNT
from slipway_operator.core.objects import dig, full_name
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker import built_in_temporal
from slipway_operator.worker.built_in_health import DamagedDatabase, TemporalFailed, require_room, watch_over
from slipway_operator.worker.built_in_temporal import Server
from slipway_operator.worker.cluster_lease import CLAIMS, FencedKube, Hold, all_claims, standing_claims
from slipway_operator.worker.connections import open_key
from slipway_operator.worker.install import WORKER_ACCOUNT
from slipway_operator.worker.registry import all_apis, served_by
from slipway_operator.worker.remit import Remit
from slipway_operator.worker.service import Service, beside
from slipway_operator.worker.settings import BuiltInSettings, Settings
from slipway_operator.worker.signing.client import signing
from slipway_operator.worker.task_queue import Identity, cluster_id
from slipway_operator.worker.temporal import MAIN_QUEUE

_RETENTION = timedelta(days=90)


@asynccontextmanager
async def fenced(user: Context, hold: Hold) -> AsyncIterator[Context]:
    """A context that writes to no cluster unless the hold is recent."""
    context = replace(user, home=Cluster(FencedKube(user.kube, hold)), _remote={})
    try:
        yield context
    finally:
        await context.close()


@asynccontextmanager
async def serving(
    context: Context, apis: Sequence[Api], remit: Remit, hold: Hold, program: Path, folder: Path
) -> AsyncIterator[Server]:
    queue, _, sealed = hold.seal.partition(" ")
    hold.seal = ""
    database = await asyncio.to_thread(built_in_temporal.database_digest, folder)
    is_current = sealed == f"{database} {remit.id}"
    queue = queue if is_current else f"slipway-{secrets.token_hex(3)}"
    extra = [name for api in apis for name in api.queues]
    settings = Settings.load(task_queue=queue, queues=[MAIN_QUEUE, *extra], retention=_RETENTION)
    try:
        async with AsyncExitStack() as stack:
            try:
                temporal = await stack.enter_async_context(
                    built_in_temporal.running(program, folder, hold.lock, hold.worker)
                )
            except built_in_temporal.ServerEnded:
                require_room(folder)
                if sealed.startswith(database) or not built_in_temporal.set_database_aside(folder):
                    raise
                temporal = await stack.enter_async_context(
                    built_in_temporal.running(program, folder, hold.lock, hold.worker)
                )
            me = Identity.of_this_process(await cluster_id(context.kube))
            signed = signing(temporal.client, await open_key(context))
            service = Service(context, signed, apis, settings, me, remit=remit)
            async with beside(_supervise(temporal)), service.running(resume=not is_current):
                is_current = True
                yield temporal
    except (TemporalFailed, built_in_temporal.ServerEnded) as error:
        is_current = False
        require_room(folder)
        if isinstance(error, DamagedDatabase):
            built_in_temporal.set_database_aside(folder)
        raise
    finally:
        if is_current:
            hold.seal = f"{queue} {built_in_temporal.database_digest(folder)} {remit.id}"


async def _supervise(temporal: Server) -> None:
    try:
        async with beside(temporal.stay_up()):
            await watch_over(temporal)
    except TemporalFailed:
        # The workers would not stop while their last calls hang. Letting go of the tether kills the server.
        assert temporal.process.stdin
        temporal.process.stdin.close()
        raise


async def is_busy(temporal: Client, workflow_id: str) -> bool:
    """Whether the workflow or a child has more to do than wait for a person or a timer."""
    try:
        state = (await temporal.get_workflow_handle(workflow_id).describe()).raw_description
    except RPCError as error:
        return error.status != RPCStatusCode.NOT_FOUND
    if state.workflow_execution_info.HasField("close_time"):
        return False
    if state.pending_activities or state.HasField("pending_workflow_task"):
        return True
    return any([await is_busy(temporal, child.workflow_id) for child in state.pending_children])


async def built_in_apis(kube: Kube, settings: Settings | None = None) -> list[str] | None:
    """The APIs that earlier commands have served. None means that the work is left to a standing worker."""
    chosen = BuiltInSettings.load().built_in
    given = (settings or Settings.load()).model_fields_set
    profile = os.environ.get("TEMPORAL_PROFILE") or os.environ.get("TEMPORAL_CONFIG_FILE")
    if chosen is False or profile or any(name.startswith(("temporal_", "task_queue")) for name in given):
        return None
    try:
        return None if await standing_worker(kube) else list(all_claims(await kube.read(CLAIMS) or {}))
    except KubeError as error:
        if error.code != 403:
            raise
    # Whoever may only ask for work leaves it to a worker. Where there can be none, they learn which rights they lack.
    for served in served_by(all_apis()):
        if await kube.serves(served.kind):
            return None
    return []


async def standing_worker(kube: Kube) -> str:
    """The sign that a standing worker serves this cluster, in words, if there is any."""
    lease = await kube.read(CLAIMS) or {}
    insisted = BuiltInSettings.load().built_in
    if not insisted and (claims := standing_claims(lease)):
        return f"the worker {claims[0].worker} has claimed it"
    # CRDs and an account are no worker. One that has yet to start shows only by what is deployed with that account.
    for account in await kube.list(SERVICE_ACCOUNT, fields=f"metadata.name={WORKER_ACCOUNT}"):
        for each in await kube.list(DEPLOYMENT, account["metadata"]["namespace"]):
            if dig(each, "spec", "template", "spec", "serviceAccountName") == WORKER_ACCOUNT:
                return f"it has the Deployment {full_name(each)}"
    return ""
