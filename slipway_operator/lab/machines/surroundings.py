"""What machines share: the fleet, the faults, the timeline and an administrator's connection to the cluster."""

import asyncio
import itertools
import shutil
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, Protocol, TypeVar

from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.errors import KubeError
from slipway_operator.lab import records
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.faults import Fault, Faults
from slipway_operator.lab.settings import Fleet, Home


class _Member(Protocol):
    control_plane: bool


M = TypeVar("M", bound=_Member)
T = TypeVar("T")


class Surroundings(Generic[M]):
    """Simulators know it as `World`. It holds the machines, and knows next to nothing about them."""

    def __init__(self, home: Home, kube: Kube) -> None:
        self.home = home
        self.kube = kube
        self.fleet = Fleet(control_planes=0, workers=0)
        self.machines: dict[str, M] = {}
        self.faults = Faults()
        # For simulators' own use, until the fleet is replaced.
        self.state: dict[str, Any] = {}
        self.run_ids = itertools.count()
        self._revision = 0
        self._tasks: set[asyncio.Task[Any]] = set()

    def machine(self, name: str) -> M:
        if name not in self.machines:
            raise LabError(f"The lab has no node {name}. Its nodes are {', '.join(list(self.machines)[:8])}.")
        return self.machines[name]

    def struck_by(self, fault: Fault) -> list[M]:
        """For a fault that strikes at once."""
        return [self.machine(fault.node)] if fault.node else list(self.machines.values())

    @property
    def control_planes(self) -> list[M]:
        return [machine for machine in self.machines.values() if machine.control_plane]

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs in the background until the fleet is replaced."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            traceback.print_exception(error)

    def note(self, event: str, *, revision: int = 0, **details: object) -> None:
        """Adds a moment to the timeline. One that has no revision comes after all that have been seen."""
        self._revision = max(self._revision, revision)
        moment = {"revision": revision or self._revision, "time": time.time(), "event": event}
        records.append(self.home.timeline, moment | details)

    async def pause(self, paces: float = 1) -> None:
        await asyncio.sleep(paces * self.fleet.pace)

    async def persist(self, request: Callable[[], Awaitable[T]]) -> T | None:
        """Repeats a request through outages. None means that the object is gone, or that someone else got there."""
        while True:
            try:
                return await request()
            except KubeError as error:
                if error.code in (404, 409) or "metadata.uid" in str(error):
                    return None
                if error.is_final:
                    raise
                await asyncio.sleep(0.5)

    async def create(self, kind: Kind, obj: Json) -> Json | None:
        return await self.persist(lambda: self.kube.create(kind, obj))

    async def patch(self, kind: Kind, name: str, patch: Json, namespace: str = "", *, status: bool = False) -> None:
        """A strategic merge patch for a built-in kind, so that others' conditions stay; else a plain merge patch."""
        style = "merge" if "." in kind.group and not kind.group.endswith(".k8s.io") else "strategic-merge"
        path = path_of(kind, namespace, name, "status" if status else "")
        headers = {"Content-Type": f"application/{style}-patch+json"}
        await self.persist(lambda: self.kube.request("PATCH", path, body=patch, headers=headers))

    async def edit(self, ref: Ref, change: Callable[[Json], Json], *, status: bool = False) -> None:
        """For a list that a patch would replace whole, such as a Node's taints."""
        await self.persist(lambda: self.kube.edit(ref, change, subresource="status" if status else ""))

    async def clear(self) -> None:
        """Stops and forgets the fleet. Its objects in the cluster are the caller's to remove."""
        while tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._tasks.difference_update(tasks)
        self.faults.clear()
        self.machines, self.state = {}, {}
        shutil.rmtree(self.home.roots, ignore_errors=True)
        self.home.ledger.unlink(missing_ok=True)
        self.home.timeline.unlink(missing_ok=True)
