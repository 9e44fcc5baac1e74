"""`slipway worker`: the Temporal workers and the watcher, until a signal stops them."""

import asyncio
import gc
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeVar

import structlog
from temporalio.runtime import PrometheusConfig, Runtime, TelemetryConfig

from slipway_operator.activities.fleet import api as fleet
from slipway_operator.core.errors import BadInput
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker.cluster_lease import Pairing
from slipway_operator.worker.connections import connect_temporal, open_context, open_key
from slipway_operator.worker.hub import serve_members
from slipway_operator.worker.monitoring import serve_health
from slipway_operator.worker.registry import select_apis
from slipway_operator.worker.service import Service, beside
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.signing.client import signing
from slipway_operator.worker.task_queue import Identity, cluster_id

log = structlog.get_logger()
T = TypeVar("T")


async def run_worker(settings: Settings) -> None:
    apis = select_apis(settings.apis)
    stopping = asyncio.Event()
    async with AsyncExitStack() as stack:
        context = open_context(settings)
        stack.push_async_callback(context.close)
        service: Service | None = None
        health = serve_health(
            settings.health_address, lambda: bool(service and service.watcher.ready and not stopping.is_set())
        )
        await stack.enter_async_context(health)
        _on_signal(sys.exit)  # Process 1 of a container has no default handler.
        me = Identity.of_this_process(await _reach_cluster(partial(cluster_id, context.kube), settings))
        runtime = _runtime(settings)
        temporal = await connect_temporal(settings, runtime, identity=str(me))
        temporal = signing(temporal, await _reach_cluster(partial(open_key, context), settings))
        starting = Service(context, temporal, apis, settings, me)
        pairing = Pairing(context.home, temporal, settings, me, [api.name for api in starting.watched_apis])
        await pairing.establish()
        meter = runtime.metric_meter if runtime else None
        async with beside(pairing.hold()), starting.running(meter):
            service = starting
            _on_signal(stopping.set)
            gc.freeze()  # What start-up built lasts for good, and every full collection would walk it.
            places = {"cluster": str(context.kube.credentials.choice), "temporal": settings.temporal_address}
            log.info("worker started", apis=[api.name for api in apis], **places)
            hub = [serve_members(context, temporal, settings, meter)] if fleet.API in service.watched_apis else []
            async with beside(*hub):
                await stopping.wait()
                log.info("worker stopping")


def _on_signal(act: Callable[[], None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, act)


def _runtime(settings: Settings) -> Runtime | None:
    if not settings.metrics_address:
        return None
    try:
        return Runtime(telemetry=TelemetryConfig(metrics=PrometheusConfig(bind_address=settings.metrics_address)))
    except (RuntimeError, ValueError) as error:
        raise BadInput(f"--metrics-address: cannot listen on {settings.metrics_address}: {error}") from None


async def _reach_cluster(ask: Callable[[], Awaitable[T]], settings: Settings) -> T:
    """For the cluster's id and its key, without which a worker cannot tell its own workflows from others."""
    while True:
        try:
            return await ask()
        except KubeError as error:
            if not settings.wait_for_cluster:
                raise
            log.warning("cannot reach the cluster; will keep trying", cause=str(error))
            await asyncio.sleep(2)
