"""Maintenance windows, judged by the wall clock of their time zone, so that they follow daylight saving."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_WINDOW = re.compile(r"(?:([a-z,\s-]+?)\s+)?(\d{1,2}):([0-5]\d)\s*-\s*(\d{1,2}):([0-5]\d)")
_DAY = 24 * 60
# Two weeks, because a window that falls in the hour that daylight saving skips does not open that week.
_HORIZON = 15 * _DAY


class Window(NamedTuple):
    days: frozenset[int]
    """The days on which it opens. It may close on the next."""
    opens: int
    closes: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _WINDOW.fullmatch(text.strip().lower().replace("\N{EN DASH}", "-"))
        if match:
            opens, closes = (int(match[i]) * 60 + int(match[i + 1]) for i in (2, 4))
            if opens < _DAY and closes <= _DAY and opens != closes:
                return cls(_parse_days(match[1] or "mon-sun"), opens, closes)
        raise ValueError(f"{text!r} is not a window. Write it as Mon-Fri 22:00-04:00, and separate several with ;")

    def contains(self, local: datetime) -> bool:
        minute, day = local.hour * 60 + local.minute, local.weekday()
        if self.opens < self.closes:
            return day in self.days and self.opens <= minute < self.closes
        return (day in self.days and minute >= self.opens) or ((day - 1) % 7 in self.days and minute < self.closes)


def _parse_days(text: str) -> frozenset[int]:
    days: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        start, end = _day(first), _day(last or first)
        days.update((start + offset) % 7 for offset in range((end - start) % 7 + 1))
    return frozenset(days)


def _day(word: str) -> int:
    word = word.strip()
    for number, name in enumerate(_DAYS):
        if len(word) >= 3 and name.startswith(word):
            return number
    raise ValueError(f"{word!r} is not a day. Use Mon, Tue, Wed, Thu, Fri, Sat or Sun")


def window_state(texts: Sequence[str], zone: str, now: datetime) -> tuple[bool, datetime | None]:
    """Whether a window is open now, and when that next changes. No windows means always open."""
    if not texts:
        return True, None
    windows, timezone = [Window.parse(text) for text in texts], ZoneInfo(zone)

    def is_open(moment: datetime) -> bool:
        local = moment.astimezone(timezone)
        return any(window.contains(local) for window in windows)

    start = now.astimezone(UTC).replace(second=0, microsecond=0)
    open_now = is_open(start)
    moments = (start + timedelta(minutes=step) for step in range(1, _HORIZON))
    return open_now, next((moment for moment in moments if is_open(moment) != open_now), None)
