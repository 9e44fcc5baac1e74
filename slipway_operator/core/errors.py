"""The one error that means "a person must change something", as opposed to "try again"."""

from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(Exception):
    """The message names the field and the fix. It is shown as it is, without a traceback."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a refusal, or nothing when no known word is close."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""
