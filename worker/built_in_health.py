"""Notices that a command's Temporal can no longer do its job. Its clients would only retry, in silence and for ever."""

import asyncio
import os
import re
import tempfile
from datetime import timedelta
from itertools import count
from pathlib import Path

from temporalio.api.namespace.v1 import UpdateNamespaceInfo
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.service import RPCError, RPCStatusCode

from slipway_operator.core.errors import BadInput
from slipway_operator.core.text import first_line
from slipway_operator.worker.built_in_temporal import Server
from slipway_operator.worker.settings import writing_to

_BETWEEN_WRITES = 4
_PATIENCE = timedelta(seconds=10)
_MOST_FAILURES = 5
"""In a row. They are counted and not timed, because a laptop may sleep between two."""
_DAMAGE = re.compile(rb"database disk image is malformed|file is not a database")


class TemporalFailed(BadInput): ...


class DamagedDatabase(TemporalFailed): ...


async def watch_over(server: Server) -> None:
    """Ends only with TemporalFailed."""
    failures = 0
    with server.log.open("rb") as log:
        for number in count():
            await asyncio.sleep(_BETWEEN_WRITES)
            if _DAMAGE.search(log.read()):
                raise DamagedDatabase(
                    f"The built-in Temporal's database is damaged, so it is set aside. See {log.name}"
                )
            trouble = await _try_a_write(server, number)
            failures = failures + 1 if trouble else 0
            if failures == _MOST_FAILURES:
                raise TemporalFailed(f"The built-in Temporal {trouble}. See {server.log}")


async def _try_a_write(server: Server, number: int) -> str:
    """A note on the namespace goes to the same database as the workflows, and adds nothing to the UI's list."""
    note = UpdateNamespaceInfo(data={"slipway-check": str(number)})
    request = UpdateNamespaceRequest(namespace=server.client.namespace, update_info=note)
    try:
        await server.client.workflow_service.update_namespace(request, timeout=_PATIENCE)
    except RPCError as error:
        if error.status in (RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED):
            return "has stopped answering"
        return f"cannot write to its database: {first_line(error.message)[:300]}"
    return ""


def require_room(folder: Path) -> None:
    """Raises BadInput with the system's own words, such as "No space left on device"."""
    with writing_to(folder), tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for _ in range(16):
            file.write(bytes(65536))
        os.fsync(file.fileno())
