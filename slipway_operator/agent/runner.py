"""Watches this node's tasks, runs each once the node is idle, and keeps trying until its result is reported."""

import asyncio
import shlex
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime
from functools import partial

from slipway_operator.agent.handlers import perform
from slipway_operator.agent.host import Host, log
from slipway_operator.agent.journal import Entry
from slipway_operator.agent.work import running_command, unfinished_task
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import CHECK_IDLE, NODE_TASK, NodeTaskSpec, NodeTaskStatus, task_status, tasks_of
from slipway_operator.core.objects import timestamp
from slipway_operator.kube.calls import Calls
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.watch import watch_objects

_WHILE_BUSY = 1.0
_BETWEEN_NOTES = 1.0


class Agent:
    def __init__(self, kube: Calls, host: Host, *, node: str, owner_uid: str, namespace: str) -> None:
        self._kube = kube
        self._host = host
        self._node = node
        self._namespace = namespace
        self._owner_uid = owner_uid
        self._selector = tasks_of(owner_uid, node)
        self._open: dict[str, Json] = {}
        self._taken: set[str] = set()
        self._turn = asyncio.Lock()
        self._steps: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self) -> None:
        if unfinished := unfinished_task(self._host, self._owner_uid):
            await perform(self._host, unfinished)
        listing = True
        async with asyncio.TaskGroup() as group:
            async for event, task in watch_objects(self._kube, NODE_TASK, self._namespace, labels=self._selector):
                if event == "BROKEN":
                    log("warning", "cannot watch tasks", node=self._node, cause=task["message"])
                elif event in ("LISTING", "LISTED"):
                    listing = event == "LISTING"
                elif event == "DELETED" or task_status(task).ended or task["spec"]["nodeName"] != self._node:
                    self._open.pop(task["metadata"]["uid"], None)
                    self._taken.discard(task["metadata"]["uid"])
                else:
                    self._open[task["metadata"]["uid"]] = task
                for each in [] if listing else sorted(self._open.values(), key=_oldest_first):
                    if each["metadata"]["uid"] not in self._taken:
                        self._taken.add(each["metadata"]["uid"])
                        group.create_task(self._handle(each))

    async def _handle(self, task: Json) -> None:
        """A task stays unclaimed while it waits for its turn, so that the worker can still withdraw it."""
        uid = task["metadata"]["uid"]
        spec = NodeTaskSpec.model_validate(task["spec"])
        if not spec.concurrent and self._turn.locked():
            await self._say_busy(task, await running_command(self._host, ""))
        async with nullcontext() if spec.concurrent else self._turn, self._steps[spec.step]:
            waits = not spec.concurrent and task_status(task).phase == "Pending"
            while waits and uid in self._open and (other := await running_command(self._host, spec.step)):
                await self._say_busy(task, other)
                await asyncio.sleep(_WHILE_BUSY)
            if current := self._open.get(uid):
                await self._perform(current, spec)

    async def _say_busy(self, task: Json, command: Entry | None) -> None:
        what = f"`{shlex.join(command.argv)[:200]}` (unit {command.unit})" if command else "an earlier step"
        if current := self._open.get(task["metadata"]["uid"]):
            await self._write_status(current, partial(_note, f"{what} to end"))

    async def _perform(self, seen: Json, spec: NodeTaskSpec) -> None:
        if spec.action == CHECK_IDLE:
            await self._report(seen, NodeTaskStatus(phase="Succeeded"))
            return
        # The claim is a conditional write, as is the worker's withdrawal of a task, so exactly one of them wins.
        task = await self._write_status(seen, _claim)
        if task is None or task_status(task).ended:
            return
        log("info", "task started", node=self._node, action=spec.action, step=spec.step, attempt=spec.attempt)
        notes: asyncio.Queue[str] = asyncio.Queue()
        telling = asyncio.create_task(self._tell(task, notes))
        try:
            outcome = await perform(self._host, spec, notes.put_nowait)
        finally:
            telling.cancel()
        log("info", "task ended", node=self._node, step=spec.step, phase=outcome.phase, cause=outcome.message)
        await self._report(task, outcome)

    async def _report(self, task: Json, outcome: NodeTaskStatus) -> None:
        status = {"message": None} | outcome.wire() | {"completionTime": timestamp(datetime.now(UTC))}
        await self._write_status(task, lambda _: {"status": status})

    async def _tell(self, task: Json, notes: asyncio.Queue[str]) -> None:
        """Only the latest note is written, and late, so that a brief task costs the API server no write for them."""
        while True:
            note = await notes.get()
            await asyncio.sleep(_BETWEEN_NOTES)
            while not notes.empty():
                note = notes.get_nowait()
            task = await self._write_status(task, partial(_note, note)) or task

    async def _write_status(self, task: Json, change: Callable[[Json], Json]) -> Json | None:
        pause = 0.2
        while True:
            try:
                return await self._kube.edit(Ref.to(NODE_TASK, task), change, subresource="status", known=task)
            except KubeError as error:
                log("warning", "cannot report; will try again", node=self._node, cause=str(error))
                await asyncio.sleep(pause)
                pause = min(pause * 2, 5)


def _claim(task: Json) -> Json:
    unclaimed = task_status(task).phase == "Pending"
    claimed = {"phase": "Running", "startTime": timestamp(datetime.now(UTC)), "message": None}
    return {"status": claimed} if unclaimed else {}


def _note(text: str, task: Json) -> Json:
    return {} if task_status(task).ended else {"status": {"message": text[:500]}}


def _oldest_first(task: Json) -> tuple[bool, str, int]:
    return task_status(task).phase != "Running", task["metadata"]["creationTimestamp"], task["spec"].get("attempt", 1)
