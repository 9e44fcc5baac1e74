"""When a member's token is renewed, and what to tell people about it."""

from datetime import UTC, datetime, timedelta

from slipway_operator.activities.fleet.models import Member
from slipway_operator.core.objects import timestamp

LIFETIME = timedelta(days=7)
"""Only a valid token can get the next one. With a renewal each day, a hub may be down for six."""
_RENEWALS_IN_A_LIFE = 7
_SHORTEST_USE = timedelta(minutes=1)
_LONG_AGO = datetime.min.replace(tzinfo=UTC)


def with_token(member: Member, expires: datetime, now: datetime) -> Member:
    """An API server may grant less than was asked, so the renewal goes by what it granted."""
    renews = now + max((expires - now) / _RENEWALS_IN_A_LIFE, _SHORTEST_USE)
    return member.but(token_renews=timestamp(renews), token_expires=timestamp(expires))


def is_permanent(member: Member) -> bool:
    """A member without an account has a kubeconfig that someone wrote by hand, and looks after."""
    return bool(member.account) and not member.token_expires


def is_due(member: Member, now: datetime) -> bool:
    return bool(member.account) and now >= _time(member.token_renews)


def has_expired(member: Member, now: datetime) -> bool:
    return bool(member.token_expires) and now >= _time(member.token_expires)


def trouble_with(member: Member, now: datetime) -> str:
    if is_permanent(member):
        return "its token is permanent"
    if has_expired(member, now):
        return f"its token expired at {member.token_expires}"
    renews = _time(member.token_renews)
    is_overdue = is_due(member, now) and now - renews > (_time(member.token_expires) - renews) / _RENEWALS_IN_A_LIFE
    return f"the hub has not renewed its token, which expires at {member.token_expires}" if is_overdue else ""


def how_to_add(name: str) -> str:
    return f"slipway fleet add {name} --context CONTEXT"


def _time(text: str) -> datetime:
    """A time that is missing or damaged has passed."""
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        return _LONG_AGO
