"""The worker inside a command, and how it goes on from the last one.

A workflow that remembers less than has happened could repeat a drain. So workflows go on only from the very database
that last served the cluster, which the seal on the Lease proves. After a crash, a restore or a move to another machine
the worker takes a new task queue, and migrates them to it.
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
from slipway_operator.core.kinds import CRD, SERVICE_ACCOUNT
from slipway_operator.core.node_task import NODE_TASK
from slipway_operator.core.objects import full_name, labels_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker import built_in_temporal
from slipway_operator.worker.built_in_temporal import Server
from slipway_operator.worker.cluster_lease import CLAIMS, FencedKube, Hold, all_claims, standing_claims
from slipway_operator.worker.install import LABEL, WORKER_ACCOUNT
from slipway_operator.worker.registry import all_apis, served_by
from slipway_operator.worker.service import Service, beside
from slipway_operator.worker.settings import BuiltInSettings, Settings
from slipway_operator.worker.task_queue import Identity, cluster_id
from slipway_operator.worker.temporal import MAIN_QUEUE

_RETENTION = timedelta(days=90)


@asynccontextmanager
async def serving(user: Context, apis: Sequence[Api], hold: Hold, program: Path, folder: Path) -> AsyncIterator[Server]:
    queue, _, sealed = hold.seal.partition(" ")
    hold.seal = ""
    is_current = sealed == await asyncio.to_thread(built_in_temporal.database_digest, folder)
    queue = queue if is_current else f"slipway-{secrets.token_hex(3)}"
    extra = [name for api in apis for name in api.queues]
    settings = Settings.load(task_queue=queue, queues=[MAIN_QUEUE, *extra], retention=_RETENTION)
    context = replace(user, home=Cluster(FencedKube(user.kube, hold)))
    try:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(context.home.close)
            try:
                temporal = await stack.enter_async_context(
                    built_in_temporal.running(program, folder, hold.lock, hold.worker)
                )
            except built_in_temporal.ServerEnded:
                if is_current or not built_in_temporal.set_database_aside(folder):
                    raise
                temporal = await stack.enter_async_context(
                    built_in_temporal.running(program, folder, hold.lock, hold.worker)
                )
            me = Identity.of_this_process(await cluster_id(context.kube))
            service = Service(context, temporal.client, apis, settings, me, built_in=True)
            async with beside(temporal.stay_up()), service.running(resume=not is_current):
                is_current = True
                yield temporal
    finally:
        if is_current:
            hold.seal = f"{queue} {built_in_temporal.database_digest(folder)}"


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
    if accounts := await kube.list(SERVICE_ACCOUNT, fields=f"metadata.name={WORKER_ACCOUNT}"):
        return f"it has the ServiceAccount {full_name(accounts[0])}"
    if insisted or all_claims(lease):
        return ""
    # A worker from before the claims, on someone's own credentials, leaves no other trace.
    crd = await kube.get(CRD, NODE_TASK.qualified)
    return "Slipway's CRDs were installed for one" if crd and LABEL not in labels_of(crd) else ""
