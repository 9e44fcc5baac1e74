"""Fixed times for commands, so that a benchmark's figures do not follow the speed of a real program."""

import asyncio
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from slipway_operator.lab.machines.machine import Call
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World


def register(registry: Registry) -> None:
    registry.around.append(_last)
    registry.actions["set_durations"] = set_durations


async def set_durations(world: World, seconds: dict[str, float]) -> None:
    """Each key is a regular expression for the start of `NODE PROGRAM ARGUMENTS`. All that match are added up."""
    world.state["durations"] = seconds


@asynccontextmanager
async def _last(call: Call) -> AsyncIterator[None]:
    line = " ".join([call.machine.name, *call.argv])
    durations = call.world.state.get("durations", {})
    end = time.monotonic() + sum(seconds for pattern, seconds in durations.items() if re.match(pattern, line))
    try:
        yield
    finally:
        if (left := end - time.monotonic()) > 0:
            await asyncio.sleep(left)
