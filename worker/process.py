"""`slipway worker`: the Temporal workers and the watcher, until a signal stops them."""

import asyncio
import gc
import signal
from contextlib import AsyncExitStack

import structlog
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.runtime import PrometheusConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from kube.client import Kube
from kube.errors import KubeError
from resources.errors import BadInput
from worker.connections import connect_temporal, open_context
from worker.health import serve_health
from worker.metrics import measure
from worker.notifier import notify
from worker.observer import Observer
from worker.registry import select_apis, served_by
from worker.settings import Settings
from worker.temporal import MAIN_QUEUE, build_workers
from worker.watcher import Watcher

log = structlog.get_logger()


async def run_worker(settings: Settings) -> None:
    apis = select_apis(settings.apis)
    stopping = asyncio.Event()
    async with AsyncExitStack() as stack:
        context = open_context(settings)
        stack.push_async_callback(context.close)
        await _check_cluster(context.kube, patient=settings.wait_for_cluster)
        runtime = _runtime(settings)
        temporal = await connect_temporal(settings, runtime)
        await _check_namespace(temporal)
        workers = build_workers(temporal, context, apis, settings)
        watched = served_by(apis) if MAIN_QUEUE in settings.queues else []
        watcher = Watcher(
            context.kube,
            temporal,
            watched,
            task_queue=settings.task_queue,
            resync=settings.resync,
            cached=settings.workflow_cache > 0,
        )
        health = serve_health(settings.health_address, lambda: watcher.ready and not stopping.is_set())
        await stack.enter_async_context(health)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        for worker in workers:
            await stack.enter_async_context(worker)
        gc.freeze()  # What start-up built lasts for good, and every full collection would walk it.
        log.info("worker started", apis=[api.name for api in apis], temporal=settings.temporal_address)
        observer = Observer(context.kube, watched)
        reporters = [notify(observer, temporal, settings)] if watched and settings.webhooks else []
        reporters += [measure(observer, runtime.metric_meter)] if watched and runtime else []
        duties = [watcher.run(), *reporters, *([observer.run()] if reporters else [])]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(duty) for duty in duties]
            await stopping.wait()
            log.info("worker stopping")
            for task in tasks:
                task.cancel()


def _runtime(settings: Settings) -> Runtime | None:
    if not settings.metrics_address:
        return None
    try:
        return Runtime(telemetry=TelemetryConfig(metrics=PrometheusConfig(bind_address=settings.metrics_address)))
    except (RuntimeError, ValueError) as error:
        raise BadInput(f"--metrics-address: cannot listen on {settings.metrics_address}: {error}") from None


async def _check_cluster(kube: Kube, *, patient: bool) -> None:
    try:
        await kube.request("GET", "/version")
    except KubeError as error:
        if not patient:
            raise
        log.warning("cannot reach the cluster; will keep trying", cause=str(error))


async def _check_namespace(temporal: Client) -> None:
    try:
        await temporal.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=temporal.namespace))
    except RPCError as error:
        raise BadInput(f"Cannot use the Temporal namespace {temporal.namespace}: {error.message}") from None
