"""One task queue serves one cluster, and one cluster has one task queue for each API.

Temporal knows whose queue it is from its pollers' identities and its workflows' memos. The cluster knows from a claim
on a Lease. A claim is never renewed: a newcomer overwrites it, and a holder that is alive writes it back.
"""

import asyncio
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import structlog
from pydantic import AwareDatetime, ValidationError
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from slipway_operator.activities.context import Cluster
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import LEASE, NAMESPACE, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate, annotations_of, dig
from slipway_operator.core.rbac import EDIT, Grant
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject
from slipway_operator.worker.settings import Settings

log = structlog.get_logger()

CLAIMS = Ref(kind=LEASE, name="slipway-workers", namespace="kube-system")
PAIRING_GRANTS = (
    Grant(NAMESPACE, ("get",), names=("kube-system",)),
    Grant(LEASE, (*EDIT, "create"), names=(CLAIMS.name,)),
)
CLUSTER_MEMO = "cluster"
BUILT_IN = "built-in"
"""The namespace id in the claim of a command that is its own worker. Such a claim is never defended."""
_POLLER_ALIVE = timedelta(seconds=75)
"""A worker's poll lasts a minute at most, but Temporal goes on listing a dead worker for five."""

_TIME_TO_OBJECT = timedelta(seconds=10)
_BETWEEN_LOOKS = 15
_RPC_TIMEOUT = timedelta(seconds=5)
_MOST_WORKFLOWS = 1000
_IDENTITY = re.compile(r"(?P<worker>.+) cluster (?P<cluster>\w+) since (?P<since>\S+)")
CLAIM_PREFIX = "claim.slipway.dev/"


class Conflict(NamedTuple):
    problem: str
    fix: str

    def refusal(self) -> BadInput:
        return BadInput(f"{self.problem}.\nTo go on, {self.fix}.")


class Identity(NamedTuple):
    """Who polls. Of two rivals that are both running, the one that started later gives way."""

    worker: str
    cluster: str
    since: str

    @classmethod
    def of_this_process(cls, cluster: str) -> "Identity":
        return cls(f"{os.getpid()}@{socket.gethostname()}", cluster, datetime.now(UTC).isoformat("T", "milliseconds"))

    def __str__(self) -> str:
        return f"{self.worker} cluster {self.cluster} since {self.since}" if self.cluster else self.worker


class Claim(Model):
    namespace_id: str
    """Tells Temporals apart where addresses cannot: one has many, and every laptop has localhost:7233."""
    task_queue: str
    namespace: str
    address: str
    worker: str
    since: AwareDatetime

    def conflict(self, api: str) -> Conflict:
        return Conflict(
            f"This cluster's {api} API belongs to another Temporal or task queue: the worker {self.worker} claimed it "
            f"for the task queue {self.task_queue} in namespace {self.namespace} at {self.address}",
            "use that TEMPORAL_ADDRESS, TEMPORAL_NAMESPACE and --task-queue, "
            "or, to move, stop all of its workers and then start the new one",
        )


async def cluster_id(kube: Kube) -> str:
    """The start of kube-system's uid. Empty for an account whose roles are older than this check."""
    try:
        return str(dig(await kube.get(NAMESPACE, "kube-system"), "metadata", "uid", default=""))[:8]
    except KubeError as error:
        if error.code != 403:
            raise
        return ""


async def conflicts(kube: Kube, temporal: Client, settings: Settings, apis: Sequence[str]) -> list[Conflict]:
    """What `doctor` reports. It writes nothing, so it cannot tell whether a claim's holder is alive."""
    ours = await _namespace_id(temporal), settings.task_queue
    claims = _claims(await kube.read(CLAIMS) or {}, apis)
    found = [claim.conflict(api) for api, claim in claims.items() if (claim.namespace_id, claim.task_queue) != ours]
    shared = await _shared_queue(temporal, settings.task_queue, await cluster_id(kube))
    return [*found[:1], *([shared] if shared else [])]


class Pairing:
    """A worker's hold on its cluster and its task queue. One that starts no workflows claims no API."""

    def __init__(self, home: Cluster, temporal: Client, settings: Settings, me: Identity, apis: Sequence[str]) -> None:
        self._home, self._temporal, self._settings, self._me, self._apis = home, temporal, settings, me, apis
        self._namespace_ids: list[str] = []
        """The last is today's. Temporal has a new one when it has lost its database."""
        self._claimed = False
        self._trouble = ""

    async def establish(self) -> None:
        """Raises BadInput if either is taken."""
        try:
            await self._look_up_namespace()
        except RPCError as error:
            raise BadInput(f"Cannot use the Temporal namespace {self._temporal.namespace}: {error.message}") from None
        try:
            if shared := await _shared_queue(self._temporal, self._settings.task_queue, self._me.cluster):
                raise shared.refusal()
        except RPCError as error:
            self._warn(error.message)
        if self._apis:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIME_TO_OBJECT.total_seconds()):
                    if await self._try_to_claim():
                        log.info("waiting to see whether the cluster's last worker is still running")
                        await self._defend_claims()
            await self._outwait_command()

    async def _outwait_command(self) -> None:
        """A command that is its own worker holds the Lease. It lets go when it sees our claim, or its hold lapses."""

        async def released() -> bool:
            return not dig(await self._home.kube.read(CLAIMS), "spec", "holderIdentity")

        with suppress(KubeError):
            lease = await self._home.kube.read(CLAIMS) or {}
            if dig(lease, "spec", "holderIdentity"):
                lapse = datetime.now(UTC) + timedelta(seconds=dig(lease, "spec", "leaseDurationSeconds", default=0))
                if not await self._home.waits.until(released, deadline=lapse, poll=1):
                    await self._home.kube.edit(CLAIMS, lambda _: {"spec": {"holderIdentity": None}})

    async def hold(self) -> None:
        """Ends only with BadInput, when a rival turns out to have been there first."""
        duties = [asyncio.create_task(duty) for duty in (self._defend_claims(), self._watch_temporal())]
        try:
            await asyncio.gather(*duties)
        finally:
            for duty in duties:
                duty.cancel()

    async def _defend_claims(self) -> None:
        async def look() -> None:
            await self._claim()

        fields = f"metadata.name={CLAIMS.name}"
        subject = Subject(LEASE, CLAIMS.namespace, fields=fields, mark=annotations_of)
        while self._apis:
            try:
                await self._home.waits.until(look, subject, deadline=None)
            except KubeError as error:
                self._warn(str(error))
                await asyncio.sleep(1)

    async def _watch_temporal(self) -> None:
        while True:
            await asyncio.sleep(_BETWEEN_LOOKS)
            with suppress(RPCError):
                if await self._look_up_namespace() and self._apis:
                    await self._try_to_claim()
                rivals = await _foreign_pollers(self._temporal, self._settings.task_queue, self._me.cluster)
                if senior := [rival for rival in rivals if rival.since <= self._me.since]:
                    raise _polled_by(senior, self._settings.task_queue).refusal()

    async def _try_to_claim(self) -> bool:
        try:
            return await self._claim()
        except KubeError as error:
            self._warn(str(error))
            return False

    async def _claim(self) -> bool:
        """Whether it overwrote a rival's claim. One that appears after our own was written is from a live worker."""
        kube = self._home.kube
        lease = await kube.read(CLAIMS)
        if not lease and self._claimed:
            return False  # Someone deleted it. The next worker to start makes another, which wakes this one.
        lease = lease or await kube.apply(LEASE, LEASE.new(CLAIMS.name, CLAIMS.namespace))
        if self._rivals(lease):
            with suppress(RPCError):
                await self._look_up_namespace()
        rivals: dict[str, Claim] = {}

        def overwrite(current: Json) -> Json:
            nonlocal rivals
            rivals, ours, claims = self._rivals(current), self._own_claim(), _claims(current, self._apis)
            for api, rival in rivals.items():
                if self._claimed and (rival.since, rival.worker) < (ours.since, ours.worker):
                    raise rival.conflict(api).refusal()
            held = {api for api, claim in claims.items() if claim.namespace_id == ours.namespace_id} - rivals.keys()
            return annotate({CLAIM_PREFIX + api: ours.model_dump_json() for api in self._apis if api not in held})

        await kube.edit(CLAIMS, overwrite, known=lease)
        if rivals and self._claimed:
            log.warning("turned away a worker of another Temporal", rival=next(iter(rivals.values())).wire())
        self._claimed = True
        self._trouble = ""
        return bool(rivals)

    def _rivals(self, lease: Json) -> dict[str, Claim]:
        return {
            api: claim
            for api, claim in _claims(lease, self._apis).items()
            if claim.namespace_id not in self._namespace_ids or claim.task_queue != self._settings.task_queue
        }

    def _own_claim(self) -> Claim:
        return Claim(
            namespace_id=self._namespace_ids[-1],
            task_queue=self._settings.task_queue,
            namespace=self._temporal.namespace,
            address=self._temporal.service_client.config.target_host,
            worker=self._me.worker,
            since=datetime.fromisoformat(self._me.since),
        )

    async def _look_up_namespace(self) -> bool:
        """Whether its id is new."""
        found = await _namespace_id(self._temporal)
        is_new = self._namespace_ids[-1:] != [found]
        self._namespace_ids += [found] if is_new else []
        return is_new

    def _warn(self, cause: str) -> None:
        if cause != self._trouble:
            log.warning("cannot check that this cluster and task queue have no other partner", cause=cause)
        self._trouble = cause


def all_claims(lease: Json) -> dict[str, Claim]:
    keys = [key for key in annotations_of(lease) if key.startswith(CLAIM_PREFIX)]
    return _claims(lease, [key.removeprefix(CLAIM_PREFIX) for key in keys])


def _claims(lease: Json, apis: Sequence[str]) -> dict[str, Claim]:
    found = {}
    for api in apis:
        with suppress(ValidationError):
            found[api] = Claim.model_validate_json(annotations_of(lease).get(CLAIM_PREFIX + api, ""))
    return found


async def _namespace_id(temporal: Client) -> str:
    request = DescribeNamespaceRequest(namespace=temporal.namespace)
    return (await temporal.workflow_service.describe_namespace(request, timeout=_RPC_TIMEOUT)).namespace_info.id


async def _shared_queue(temporal: Client, queue: str, cluster: str) -> Conflict | None:
    if rivals := await _foreign_pollers(temporal, queue, cluster):
        return _polled_by(rivals, queue)
    # With that cluster's worker away, this one would find none of its resources, and end their workflows.
    running = f"TaskQueue = {queue!r} AND ExecutionStatus = 'Running'"
    async for listed in temporal.list_workflows(running, limit=_MOST_WORKFLOWS):
        theirs = await listed.memo_value(CLUSTER_MEMO, "")
        if cluster and theirs not in ("", cluster):
            described = await temporal.get_workflow_handle(listed.id).describe()  # The list lags.
            if described.status == WorkflowExecutionStatus.RUNNING:
                return Conflict(
                    f"The task queue {queue} has running workflows of another cluster ({theirs}), such as {listed.id}",
                    "give this cluster its own --task-queue, or, if the other is gone for good, "
                    f'run: temporal workflow terminate --query "{running}"',
                )
    return None


async def _foreign_pollers(temporal: Client, queue: str, cluster: str) -> list[Identity]:
    named = (_IDENTITY.fullmatch(identity) for identity in await live_pollers(temporal, queue))
    return [Identity(**each.groupdict()) for each in named if each and cluster and each["cluster"] != cluster]


async def live_pollers(temporal: Client, queue: str) -> dict[str, timedelta]:
    """The time since each worker's last poll, by its identity."""
    request = DescribeTaskQueueRequest(
        namespace=temporal.namespace,
        task_queue=TaskQueue(name=queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
    )
    pollers = (await temporal.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)).pollers
    silences = {each.identity: datetime.now(UTC) - each.last_access_time.ToDatetime(UTC) for each in pollers}
    return {identity: silence for identity, silence in silences.items() if silence < _POLLER_ALIVE}


def _polled_by(rivals: Sequence[Identity], queue: str) -> Conflict:
    workers = some(f"{rival.worker} (cluster {rival.cluster})" for rival in rivals)
    return Conflict(
        f"The task queue {queue} serves another cluster, whose workers poll it: {workers}",
        f"give each cluster its own --task-queue, or stop those workers and wait {_POLLER_ALIVE.seconds} seconds",
    )
