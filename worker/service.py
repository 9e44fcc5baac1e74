"""The one way to serve a cluster, for `slipway worker`, for a fleet's member and for a command's built-in worker."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import structlog
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, UpdateNamespaceRequest
from temporalio.client import Client
from temporalio.common import MetricMeter
from temporalio.service import RPCError

from slipway_operator.activities.api import Api
from slipway_operator.activities.context import Context
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import is_in_hand
from slipway_operator.kube.errors import KubeError
from slipway_operator.worker.migrate import Migration
from slipway_operator.worker.monitoring import Observer, measure, notify
from slipway_operator.worker.registry import served_by
from slipway_operator.worker.remit import Remit
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.signing.client import key_of
from slipway_operator.worker.signing.gate import Gate, Refusal
from slipway_operator.worker.task_queue import CLUSTER_MEMO, Identity
from slipway_operator.worker.temporal import MAIN_QUEUE, build_workers, sandbox
from slipway_operator.worker.watcher import Watcher
from slipway_operator.workflows.base import GENERATION, GENERATION_MEMO
from slipway_operator.workflows.calls import UNCACHED

log = structlog.get_logger()
Duty = Coroutine[Any, Any, None]


class Service:
    """Making one checks the settings, and changes nothing. Its client must be one that `signing` made."""

    def __init__(
        self,
        context: Context,
        temporal: Client,
        apis: Sequence[Api],
        settings: Settings,
        me: Identity,
        *,
        remit: Remit | None = None,
        member: str = "",
    ) -> None:
        self._member = member
        self._kube = context.kube
        self._temporal = temporal
        self._settings = settings
        self._key = key_of(temporal)
        self._refusals: asyncio.Queue[Refusal] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        gate = Gate(sandbox(), self._key, lambda each: loop.call_soon_threadsafe(self._refusals.put_nowait, each))
        self._workers = build_workers(temporal, context, apis, settings, identity=str(me), gate=gate)
        self.watched_apis = apis if MAIN_QUEUE in settings.queues else ()
        self._served = served_by(self.watched_apis)
        self._memo = {GENERATION_MEMO: GENERATION, CLUSTER_MEMO: me.cluster}
        self._memo |= {} if settings.workflow_cache else {UNCACHED: True}
        self._remit = remit
        covers = remit.covers if remit else None
        kinds = [each.kind for each in self._served]
        self._migration = Migration(temporal, settings.task_queue, self._memo, kinds, self._unfinished, covers=covers)
        self.watcher = Watcher(
            context.kube,
            temporal,
            self._served,
            task_queue=settings.task_queue,
            resync=settings.resync,
            memo=self._memo,
            covers=covers,
        )

    @asynccontextmanager
    async def running(self, meter: MetricMeter | None = None, *, resume: bool = False) -> AsyncIterator[None]:
        """With `resume`, work that has lost its workflow goes on without the usual pause for a review."""
        if self._served:
            await self._prepare(resume=resume)
        async with AsyncExitStack() as stack:
            for worker in self._workers:
                await stack.enter_async_context(worker)
            async with beside(*self._duties(meter)):
                yield

    def _duties(self, meter: MetricMeter | None) -> list[Duty]:
        if not self._served:
            return []
        observer = Observer(self._kube, self._served, self._member)
        reporters = [notify(observer, self._temporal, self._settings, self._memo)] if self._settings.webhooks else []
        reporters += [measure(observer, meter)] if meter else []
        reporters += [observer.run()] if reporters else []
        return [self._watch(), self._keep_prepared(), self._end_refused(), *reporters]

    async def _watch(self) -> None:
        """The watcher stops while a remit grows, or it would take the newcomers' workflows for lost ones."""
        while self._remit:
            async with beside(self.watcher.run()):
                more = await self._remit.requests()
            self._remit.named += more
            await self._prepare(resume=True)
        await self.watcher.run()

    async def _prepare(self, *, resume: bool) -> None:
        await self._extend_retention()
        while True:
            try:
                await self._migration.before_polling()
                return await self.watcher.resume() if resume else None
            except (RPCError, KubeError) as error:
                log.warning("cannot take over the workflows; will try again", cause=str(error))
                await asyncio.sleep(2)

    async def _keep_prepared(self) -> None:
        """An older worker may still be running, the key may be replaced, and Temporal may lose its database."""
        while True:
            await asyncio.sleep(self._settings.resync)
            await self._extend_retention()
            with suppress(RPCError, KubeError):
                await self._key.refresh()
                await self._migration.catch_up()

    async def _end_refused(self) -> None:
        """Temporal offers a refused run again, so one that cannot be ended now comes back."""
        while True:
            refusal = await self._refusals.get()
            with suppress(RPCError, KubeError):
                await self._key.refresh()
                if refusal.secret == self._key.secret:
                    await self._migration.end(refusal.workflow_id, refusal.run_id)

    async def _unfinished(self) -> list[Ref]:
        found = []
        for served in self._served:
            try:
                async for obj in self._kube.each(served.kind):
                    found += [Ref.to(served.kind, obj)] if is_in_hand(obj) or served.needs_work(obj) else []
            except KubeError as error:
                if not error.code:  # The watcher reports a kind that the API server answers for and will not list.
                    raise
        return found

    async def _extend_retention(self) -> None:
        if not (wanted := self._settings.retention):
            return
        service = self._temporal.workflow_service
        name = self._temporal.namespace
        try:
            config = (await service.describe_namespace(DescribeNamespaceRequest(namespace=name))).config
            if config.workflow_execution_retention_ttl.ToTimedelta() < wanted:
                request = UpdateNamespaceRequest(namespace=name)
                request.config.workflow_execution_retention_ttl.FromTimedelta(wanted)
                await service.update_namespace(request)
        except RPCError as error:
            log.warning("cannot set how long Temporal keeps finished workflows", cause=error.message)


@asynccontextmanager
async def beside(*duties: Duty) -> AsyncIterator[None]:
    """Runs the duties for as long as the block does. One that fails ends the block."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(duty) for duty in duties]
            yield
            for task in tasks:
                task.cancel()
    except* BadInput as refusals:
        raise refusals.exceptions[0] from None
