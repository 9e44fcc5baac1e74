"""Waiting for the cluster without polling. Waiters share watches, and an event only prompts a fresh read.

A look is one run of a wait's check.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Generic, NamedTuple, TypeVar

from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.watch import Informer, watch_objects

T = TypeVar("T")
Deadline = datetime | Callable[[], datetime | None] | None

SHORTEST_LOOK = 5.0
"""Seconds that any look may take, however near the deadline is."""
OVERDUE_LOOK = 30.0
"""Seconds for the only look of a wait that began after its deadline."""
_INSTANT = 0.01
"""A deadline that falls within so many seconds of a wait's start counts as already passed."""
_SECOND_LOOK = 1.0
"""Seconds until a wait looks again even though no event has come. It does so only once."""


class Subject(NamedTuple):
    """Objects whose changes matter. Subjects that differ only in `name` share one watch."""

    kind: Kind
    namespace: str = ""
    labels: str = ""
    fields: str = ""
    name: str = ""
    mark: Callable[[Json], object] | None = None
    """With a mark, only a deletion or a change of its value counts, and `Waits.marks` can tell the values."""


def changes_to(ref: Ref) -> Subject:
    return Subject(ref.kind, ref.namespace, name=ref.name)


class _SharedWatch:
    def __init__(self, kube: Kube, subject: Subject) -> None:
        self.waiters: list[tuple[str, asyncio.Event]] = []
        self.informer = Informer(subject.mark or (lambda _: None), self._wake)
        self.problem = ""
        self.closing: asyncio.TimerHandle | None = None
        self.task = asyncio.create_task(self._run(kube, subject))

    async def _run(self, kube: Kube, on: Subject) -> None:
        changes = watch_objects(kube, on.kind, on.namespace, labels=on.labels, fields=on.fields, existing=bool(on.mark))
        async for change in changes:
            if on.mark or change.type in ("LISTING", "LISTED"):
                self.informer.see(change)
            elif change.type != "BROKEN":
                self._wake(change.object)
            if change.type in ("LISTED", "BROKEN"):
                # A broken watch wakes everyone too: their reads then succeed, or fail with a cause that is published.
                self.problem = change.object.get("message", "")
                for _, waiter in self.waiters:
                    waiter.set()

    def _wake(self, obj: Json, _deleted: bool = False) -> None:
        for name, waiter in self.waiters if self.informer.synced else ():
            if name in ("", obj["metadata"]["name"]):
                waiter.set()


class _Looks(Generic[T]):
    """The looks of one wait. A look may move the deadline, so the deadline is read anew each time."""

    def __init__(self, check: Callable[[], Awaitable[T | None]], deadline: Deadline) -> None:
        self._check = check
        self._deadline = deadline
        self._first = True
        self.cut_short = False

    def seconds_left(self) -> float | None:
        ends = self._deadline() if callable(self._deadline) else self._deadline
        return (ends - datetime.now(UTC)).total_seconds() if ends else None

    async def take(self) -> T | None:
        loop = asyncio.get_running_loop()
        limit = asyncio.timeout(None)
        began = loop.time()
        overdue = False
        timer: asyncio.TimerHandle

        def supervise() -> None:
            nonlocal timer, overdue
            left = self.seconds_left()
            if left is None or left > 0:
                timer = loop.call_later(min(left or SHORTEST_LOOK, SHORTEST_LOOK), supervise)
            else:
                overdue = self._first and loop.time() + left <= began + _INSTANT
                limit.reschedule(began + OVERDUE_LOOK if overdue else loop.time())

        timer = loop.call_later(SHORTEST_LOOK, supervise)
        try:
            async with limit:
                return await self._check()
        except TimeoutError:
            if not limit.expired():
                raise
            if overdue:
                # The cluster was never seen, so the caller must not conclude that its condition was not met.
                raise KubeError(0, f"the cluster did not answer within {OVERDUE_LOOK:g}s") from None
            self.cut_short = True
            return None
        finally:
            timer.cancel()
            self._first = False


class Waits:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._watches: dict[Subject, _SharedWatch] = {}

    async def until(
        self,
        check: Callable[[], Awaitable[T | None]],
        *subjects: Subject,
        deadline: Deadline,
        poll: float | None = None,
        elsewhere: Sequence[tuple["Waits", Subject]] = (),
        changed: asyncio.Event | None = None,
    ) -> T | None:
        """Run `check` now and after each change, until it returns something true. None means the deadline passed.

        A check that outlasts the deadline is cancelled. `poll` also runs it every so many seconds, for what has no
        event. `elsewhere` adds other clusters' subjects. Setting `changed` also prompts a check.
        """
        everything = [*((self, subject) for subject in subjects), *elsewhere]
        watched = all(subject._replace(name="") in waits._watches for waits, subject in everything)
        looks = _Looks(check, deadline)
        changed = changed or asyncio.Event()
        if not watched and ((result := await looks.take()) or looks.cut_short):
            return result
        with ExitStack() as stack:
            for waits, subject in everything:
                stack.enter_context(waits._subscribe(subject, changed))
            # The first look may rest on what its caller read before the subscription, and so have missed a change.
            quiet_for: float | None = _SECOND_LOOK if poll is None else min(poll, _SECOND_LOOK)
            while not (result := await looks.take()):
                left = looks.seconds_left()
                if looks.cut_short or (left is not None and left <= 0):
                    return None
                with suppress(TimeoutError):
                    async with asyncio.timeout(min((t for t in (left, quiet_for) if t is not None), default=None)):
                        await changed.wait()
                changed.clear()
                quiet_for = poll
            return result

    async def marks(self, subject: Subject) -> dict[str, object]:
        """Each object's mark by namespace/name, as the watch last saw it."""
        changed = asyncio.Event()
        with self._subscribe(subject, changed) as watch:
            while not watch.informer.synced:
                await changed.wait()
                changed.clear()
                if watch.problem and not watch.informer.synced:
                    raise KubeError(0, watch.problem)
            return watch.informer.marks

    def close(self) -> None:
        for key in list(self._watches):
            self._drop(key)

    @contextmanager
    def _subscribe(self, subject: Subject, changed: asyncio.Event) -> Iterator[_SharedWatch]:
        key = subject._replace(name="")
        watch = self._watches.get(key)
        if watch and watch.closing:
            watch.closing.cancel()
        if watch is None or watch.task.done():
            watch = self._watches[key] = _SharedWatch(self._kube, key)
        watch.waiters.append((subject.name, changed))
        try:
            yield watch
        finally:
            watch.waiters.remove((subject.name, changed))
            if not watch.waiters and self._watches.get(key) is watch:
                # The next step usually wants the same watch. One narrowed to a node is rarely wanted again.
                watch.closing = asyncio.get_running_loop().call_later(2 if key.fields else 60, self._drop, key)

    def _drop(self, key: Subject) -> None:
        if watch := self._watches.pop(key, None):
            watch.task.cancel()
