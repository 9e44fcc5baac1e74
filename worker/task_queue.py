"""One task queue serves one cluster. Temporal knows which from its pollers' identities and its workflows' memos."""

import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypeVar

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus

from slipway_operator.activities.api import Conflict
from slipway_operator.core.kinds import NAMESPACE
from slipway_operator.core.objects import dig
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

CLUSTER_MEMO = "cluster"
T = TypeVar("T")

_POLLER_ALIVE = timedelta(seconds=75)
"""A worker's poll lasts a minute at most, but Temporal goes on listing a dead worker for five."""

_RPC_TIMEOUT = timedelta(seconds=5)

_MOST_WORKFLOWS = 1000

_IDENTITY = re.compile(r"(?P<worker>.+) cluster (?P<cluster>\w+) since (?P<since>\S+)")


class Identity(NamedTuple):
    """Who polls. Of two rivals that are both running, the one that started later gives way."""

    worker: str
    cluster: str
    since: str

    @classmethod
    def of_this_process(cls, cluster: str) -> "Identity":
        return cls(this_process(), cluster, datetime.now(UTC).isoformat("T", "milliseconds"))

    def __str__(self) -> str:
        return f"{self.worker} cluster {self.cluster} since {self.since}" if self.cluster else self.worker


def this_process() -> str:
    return f"{os.getpid()}@{socket.gethostname()}"


async def cluster_id(kube: Kube) -> str:
    """The start of kube-system's uid. Empty for an account that may not read it."""
    try:
        return str(dig(await kube.get(NAMESPACE, "kube-system"), "metadata", "uid", default=""))[:8]
    except KubeError as error:
        if error.code != 403:
            raise
        return ""


async def namespace_id_of(temporal: Client) -> str:
    request = DescribeNamespaceRequest(namespace=temporal.namespace)
    return (await temporal.workflow_service.describe_namespace(request, timeout=_RPC_TIMEOUT)).namespace_info.id


async def shared_queue(temporal: Client, queue: str, cluster: str) -> Conflict | None:
    if rivals := await foreign_pollers(temporal, queue, cluster):
        return polled_by(rivals, queue)
    # With that cluster's worker away, this one would find none of its resources, and end their workflows.
    running = f"TaskQueue = {queue!r} AND ExecutionStatus = 'Running'"
    async for listed in temporal.list_workflows(running, limit=_MOST_WORKFLOWS):
        theirs = await memo_of(listed, CLUSTER_MEMO, "")
        if cluster and theirs not in ("", cluster):
            described = await temporal.get_workflow_handle(listed.id).describe()  # The list lags.
            if described.status == WorkflowExecutionStatus.RUNNING:
                return Conflict(
                    f"The task queue {queue} has running workflows of another cluster ({theirs}), such as {listed.id}",
                    "give this cluster its own --task-queue, or, if the other is gone for good, "
                    f'run: temporal workflow terminate --query "{running}"',
                )
    return None


async def memo_of(run: WorkflowExecution, name: str, default: T) -> T:
    """Anyone who can start a workflow can write any bytes there."""
    with suppress(ValueError, RuntimeError, LookupError):
        return await run.memo_value(name, default, type_hint=type(default))
    return default


async def foreign_pollers(temporal: Client, queue: str, cluster: str) -> list[Identity]:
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


def polled_by(rivals: Sequence[Identity], queue: str) -> Conflict:
    workers = some(f"{rival.worker} (cluster {rival.cluster})" for rival in rivals)
    return Conflict(
        f"The task queue {queue} serves another cluster, whose workers poll it: {workers}",
        f"give each cluster its own --task-queue, or stop those workers and wait {_POLLER_ALIVE.seconds} seconds",
    )
