"""Lets new work in no faster than it is taken up, so that a thousand resources queue instead of all timing out."""

import asyncio
from collections.abc import Callable

WINDOW = 4
_PATIENCE = 10.0


class Intake:
    """First come, first served, with a few resources at a time between their start and their first status.

    That stretch passes through Temporal, a worker and the API server, so whichever is slowest sets the pace. It does
    not limit how many resources are in progress.
    """

    def __init__(self, *, window: int = WINDOW, patience: float = _PATIENCE) -> None:
        self._window = window
        self._patience = patience
        self._waiting: dict[str, Callable[[], None]] = {}
        self._let_in: dict[str, asyncio.TimerHandle | None] = {}

    def __contains__(self, uid: str) -> bool:
        return uid in self._waiting or uid in self._let_in

    def offer(self, uid: str, start: Callable[[], None]) -> None:
        """A later offer for the same resource replaces the earlier one, and keeps its place."""
        if uid in self._let_in:
            start()
        else:
            self._waiting[uid] = start
            self._fill()

    def started(self, uid: str) -> None:
        """Its workflow exists. If that never reports, it holds up the others only for a while."""
        if uid in self._let_in and self._let_in[uid] is None:
            self._let_in[uid] = asyncio.get_running_loop().call_later(self._patience, self.forget, uid)

    def taken_up(self, uid: str) -> None:
        """Another watcher may have started it, from an older request than the one that waits here."""
        if start := self._waiting.get(uid):
            start()
        self.forget(uid)

    def forget(self, uid: str) -> None:
        self._waiting.pop(uid, None)
        if timer := self._let_in.pop(uid, None):
            timer.cancel()
        self._fill()

    def _fill(self) -> None:
        while self._waiting and len(self._let_in) < self._window:
            uid = next(iter(self._waiting))
            self._let_in[uid] = None
            self._waiting.pop(uid)()
