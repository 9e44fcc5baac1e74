"""The world that simulators act on."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from slipway_operator.lab.machines.machine import Machine
from slipway_operator.lab.machines.surroundings import Surroundings

T = TypeVar("T")

World = Surroundings[Machine]


async def in_parallel(work: Callable[[T], Awaitable[object]], items: Iterable[T]) -> None:
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    await asyncio.gather(*(take_turns() for _ in range(16)))
