"""A soak: time during which canaries or a fleet's cluster must stay healthy. Only time that was watched counts."""

import time
from datetime import timedelta

from slipway_operator.core.model import Json
from slipway_operator.core.objects import condition_of, dig, digest

_LONGEST_GAP = 120
"""Seconds between two looks beyond which nobody was watching."""


def look_interval(soak: timedelta) -> float:
    return min(30, max(1, soak.total_seconds() / 20))


def unbroken_run(node: Json) -> str:
    """A mark that changes when the node is replaced, boots, or is not Ready for a while, even if nobody is looking."""
    ready = condition_of(node, "Ready").get("lastTransitionTime")
    return digest([node["metadata"]["uid"], dig(node, "status", "nodeInfo", "bootID"), ready], 8)


class SoakClock:
    """Counts the time between two looks that both found everything well. Its caller stores the total."""

    def __init__(self) -> None:
        self._last_look: float | None = None
        self._unsaved = 0.0

    def saw_healthy(self, saved: int, wanted: timedelta) -> int:
        """The seconds soaked so far. To spare writes, they rise by a twentieth of the soak at a time, or to its end."""
        now = time.monotonic()
        if self._last_look is not None:
            self._unsaved += _watched(now - self._last_look, look_interval(wanted))
        self._last_look = now
        gained = int(self._unsaved)
        if saved + gained < wanted.total_seconds() and gained < min(wanted.total_seconds() / 20, 300):
            return saved
        self._unsaved -= gained
        return saved + gained

    def interrupt(self) -> None:
        self._last_look = None


def _watched(gap: float, interval: float) -> float:
    """A look that comes late, as after a frozen worker, vouches for one interval. Slow looks so still end a soak."""
    if gap >= _LONGEST_GAP:
        return 0
    return gap if gap <= 2 * interval + 2 else interval
