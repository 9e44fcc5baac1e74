"""Waiting for another program, such as unattended-upgrades, to finish with the node's packages."""

import asyncio
import fcntl
import struct
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import BinaryIO

from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed, Tell
from slipway_operator.core.text import format_duration

PATIENCE = timedelta(minutes=10)
_FLOCK = struct.Struct("hhqqi4x")


async def wait_until_free(host: Host, locks: Sequence[str], tell: Tell) -> None:
    """It only asks the kernel who holds each file, so it never gets in another program's way."""
    deadline, told = time.monotonic() + PATIENCE.total_seconds(), ""
    with ExitStack() as stack:
        files = {lock: stack.enter_context(host.path(lock).open("rb")) for lock in locks if host.path(lock).exists()}
        while held := [(holder, lock) for lock, file in files.items() if (holder := _holder(host, file))]:
            holder, lock = held[0]
            if time.monotonic() > deadline:
                raise ActionFailed(
                    f"{holder} still holds the lock {lock} after {format_duration(PATIENCE)}. "
                    "Let it finish or end it, and do not delete the file"
                )
            if (reason := f"{holder} to release the lock {lock}") != told:
                told = reason
                tell(reason)
            await asyncio.sleep(0.5)
    if told:
        tell("the package manager")


def _holder(host: Host, file: BinaryIO) -> str:
    kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0)))
    if kind == fcntl.F_UNLCK:
        return ""
    try:
        return f"{host.path(f'/proc/{pid}/comm').read_text().strip()} (process {pid})"
    except OSError:
        return f"process {pid}" if pid > 0 else "another program"
