"""A wait ends at its deadline however slow a look is, and never without having looked."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from slipway_operator.kube import waits
from slipway_operator.kube.errors import KubeError


@pytest.fixture
def until(monkeypatch):
    monkeypatch.setattr(waits, "SHORTEST_LOOK", 0.05)
    return waits.Waits(None).until


def soon(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


@pytest.mark.parametrize("quick_looks", [0, 1, 2])
async def test_a_look_that_hangs_is_given_up_at_the_deadline(until, quick_looks):
    looks, deadline = [], soon(0.4)

    async def look():
        looks.append(1)
        if len(looks) > quick_looks:
            await asyncio.Event().wait()

    assert await until(look, deadline=deadline, poll=0) is None
    assert len(looks) == quick_looks + 1 and datetime.now(UTC) >= deadline


async def test_an_overdue_wait_still_looks_and_does_not_take_silence_for_an_answer(until, monkeypatch):
    assert await until(lambda: asyncio.sleep(0.15, "seen"), deadline=soon(-60)) == "seen"
    monkeypatch.setattr(waits, "OVERDUE_LOOK", 0.1)
    with pytest.raises(KubeError, match="did not answer"):
        await until(asyncio.Event().wait, deadline=soon(0))


async def test_a_look_may_lift_the_deadline_and_its_own_timeout_is_not_the_deadline(until):
    deadline = soon(0.02)

    async def look():
        nonlocal deadline
        deadline = None
        await asyncio.sleep(0.15)
        raise TimeoutError

    with pytest.raises(TimeoutError):
        await until(look, deadline=lambda: deadline)


async def test_a_change_between_the_callers_read_and_the_wait_is_not_missed(until, monkeypatch):
    monkeypatch.setattr(waits, "_SECOND_LOOK", 0.01)
    sights = iter([None, "seen"])
    async with asyncio.timeout(30):
        assert await until(lambda: asyncio.sleep(0, next(sights)), deadline=None) == "seen"
