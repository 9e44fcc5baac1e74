"""Faults that strike any program, before it has changed anything."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines.machine import Call, Exit
from slipway_operator.lab.machines.registry import Registry

ORDER = 1  # Inside the API outage, which lasts for as long as its command hangs.


def register(registry: Registry) -> None:
    registry.around.append(_interrupt)
    registry.fault_kinds |= {
        "fail": "the command prints --output and exits with --exit-code, after --seconds",
        "hang": "the command waits until the fault is cleared, then runs",
        "slow": "the command takes --seconds longer",
        "talkative": "the command first prints a megabyte of --output, or of four-byte characters",
    }


@asynccontextmanager
async def _interrupt(call: Call) -> AsyncIterator[None]:
    def due(kind: str) -> Fault | None:
        return call.world.faults.take(kind, call.machine.name, call.argv, probe=call.probe)

    if fault := due("hang"):
        await fault.cleared.wait()
    if fault := due("talkative"):
        line = (fault.output or "\N{LARGE GREEN SQUARE}" * 1500) + "\n"
        call.print(line * (2**20 // len(line.encode()) + 1))
    if fault := due("slow"):
        await last(fault, fault.seconds)
    if fault := due("fail"):
        await last(fault, fault.seconds)
        raise Exit(fault.output or f"{call.argv[0]}: injected fault", fault.exit_code)
    yield


async def last(fault: Fault, seconds: float | None) -> None:
    """Waits for so long, or until the fault is cleared."""
    with suppress(TimeoutError):
        await asyncio.wait_for(fault.cleared.wait(), seconds)
