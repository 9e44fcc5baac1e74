"""Waiting for a service or a static pod to come up, and to stay up."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import NamedTuple

SHORTEST_PROBATION = 2.0
CRASHES_IN_A_LOOP = 3


class Probation(NamedTuple):
    """A component can answer and then die, so it must stay well for twice as long as it took, within these seconds."""

    least: float = SHORTEST_PROBATION
    most: float = 10.0

    def after(self, took: float) -> float:
        return max(self.least, min(2 * took, self.most))


_NONE = Probation(0, 0)


class CrashLoop(Exception):
    """An obstacle that no patience will outlast."""


async def until_clear(obstacle: Callable[[], Awaitable[str]], patience: timedelta, probation: Probation = _NONE) -> str:
    """Returns the obstacle that outlasted the patience, or nothing."""
    began = time.monotonic()
    waited = 0.0
    cleared_after = None
    while True:
        try:
            why = await obstacle()
        except CrashLoop as crashing:
            return str(crashing)
        if why:
            cleared_after = None
            if time.monotonic() - began >= patience.total_seconds():
                return why
        else:
            cleared_after = waited if cleared_after is None else cleared_after
            if waited - cleared_after >= probation.after(cleared_after):
                return ""
        await asyncio.sleep(0.25)
        waited = time.monotonic() - began
