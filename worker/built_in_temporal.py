"""Temporal's development server, closed to other accounts, with its database in the cluster's state folder."""

import asyncio
import hashlib
import os
import platform
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError

from slipway_operator.core.errors import BadInput
from slipway_operator.worker import enclosure, programs
from slipway_operator.worker.connections import connect_temporal
from slipway_operator.worker.settings import BuiltInSettings, Settings
from slipway_operator.worker.tether import BARE_PYTHON, tethered
from slipway_operator.workflows import search

VERSION = "1.7.0"
PACKAGE = f"temporalio-cli={VERSION}"
_DATABASE = f"temporal-{VERSION}.db"
"""The server never migrates its file, so each version has its own."""
_PATIENCE = 120
NOT_PRIVATE = (
    "warning: this system gives Temporal no network namespace of its own, so other accounts on this machine can read, "
    "stall and cancel its workflows. They cannot start or change work, since the worker acts only on what it signed."
)
_OWN_COPY = f"SLIPWAY_TEMPORAL_BINARY to your own copy of the temporal command, version {VERSION}."


class ServerEnded(BadInput): ...


@dataclass(frozen=True)
class Server:
    client: Client
    ui: str
    process: "subprocess.Popen[bytes]"
    log: Path
    private: bool
    """No other account can reach it."""

    async def stay_up(self) -> None:
        while True:
            _require_alive(self.process, self.log)
            await asyncio.sleep(1)


def needs_download(settings: BuiltInSettings) -> bool:
    return not (settings.temporal_binary or programs.is_complete(programs.prefix_of([PACKAGE], settings.conda_channel)))


def require_a_build() -> None:
    if (platform.system(), platform.machine()) == ("Darwin", "x86_64"):
        raise BadInput(f"conda-forge has no Temporal for Intel Macs, and no node was touched. Set {_OWN_COPY}")


async def find_program(settings: BuiltInSettings) -> Path:
    if settings.temporal_binary:
        return settings.temporal_binary.absolute()
    require_a_build()
    try:
        return await programs.install([PACKAGE], settings.conda_channel) / "temporal"
    except (programs.NotInstalled, OSError) as error:
        raise BadInput(
            f"The download of Temporal failed, and no node was touched. {error}\n"
            "Check the network and HTTPS_PROXY. "
            f"Or set SLIPWAY_CONDA_CHANNEL to a mirror of conda-forge, or {_OWN_COPY}"
        ) from None


def database_options(database: Path, *, synchronous: str) -> list[str]:
    """The lab's Temporal is tuned in the same way."""
    return [
        f"--db-filename={database}",
        "--sqlite-pragma=journal_mode=WAL",
        f"--sqlite-pragma=synchronous={synchronous}",
        "--dynamic-config-value=history.transferProcessorMaxPollRPS=1000",
        "--dynamic-config-value=system.enableActivityEagerExecution=true",
        "--dynamic-config-value=frontend.enableServerVersionCheck=false",
        *(f"--search-attribute={key.name}=Keyword" for key in search.KEYS),
    ]


def database_digest(folder: Path) -> str:
    """The server must have stopped."""
    total = hashlib.sha256()
    for file in (folder / _DATABASE, folder / f"{_DATABASE}-wal"):
        with suppress(FileNotFoundError), file.open("rb") as content:
            total.update(hashlib.file_digest(content, "sha256").digest())
    return total.hexdigest()


def set_database_aside(folder: Path) -> bool:
    """Whether there was one."""
    return bool([file.replace(folder / f"damaged-{file.name}") for file in folder.glob(f"{_DATABASE}*")])


@asynccontextmanager
async def running(program: Path, folder: Path, lock: int, identity: str) -> AsyncIterator[Server]:
    """The server inherits the descriptor `lock`, so that no second one can open its database."""
    private = await asyncio.to_thread(can_be_private)
    await asyncio.to_thread(folder.chmod, 0o700)
    log = folder / "temporal.log"
    quiet = Runtime(telemetry=TelemetryConfig(logging=None))
    env = {"USER": "slipway", "HOME": str(folder)}  # It does not start without them if its uid has no name.
    env |= {name: value for name, value in os.environ.items() if name in ("PATH", "TMPDIR")}
    with ExitStack() as stack:
        with socket.socket() as first, socket.socket() as second, log.open("w") as output:
            for door in (first, second):
                door.bind(("127.0.0.1", 0))
            port, ui = first.getsockname()[1], second.getsockname()[1]
            doors = [first.fileno(), second.fileno()] if private else []
            through = [enclosure.__file__, *map(str, doors)] if private else []
            argv = [str(program), "server", "start-dev", "--disable-config-file", "--ip=127.0.0.1"]
            argv += [f"--port={port}", f"--ui-port={ui}", *database_options(folder / _DATABASE, synchronous="FULL")]
            process = stack.enter_context(
                tethered(argv, through, stdout=output, stderr=output, env=env, pass_fds=[lock, *doors], umask=0o077)
            )
        try:
            async with asyncio.timeout(_PATIENCE):
                while not (client := await _connect(port, quiet, identity)):
                    _require_alive(process, log)
                    await asyncio.sleep(0.1)
        except TimeoutError:
            raise BadInput(f"The built-in Temporal did not start within {_PATIENCE} seconds. See {log}") from None
        yield Server(client, f"http://127.0.0.1:{ui}", process, log, private)


def can_be_private() -> bool:
    return subprocess.run([*BARE_PYTHON, enclosure.__file__], capture_output=True, check=False).returncode == 0


async def _connect(port: int, quiet: Runtime, identity: str) -> Client | None:
    """It is ready once it knows the search attributes, which it registers last."""
    with suppress(OSError, BadInput, RPCError):
        socket.create_connection(("127.0.0.1", port), timeout=1).close()  # A client's own retries back off too far.
        client = await connect_temporal(Settings.load(temporal_address=f"127.0.0.1:{port}"), quiet, identity=identity)
        query = " AND ".join(f"{key.name} = 'any'" for key in search.KEYS)
        await client.count_workflows(query, rpc_timeout=timedelta(seconds=2))
        return client
    return None


def _require_alive(process: "subprocess.Popen[bytes]", log: Path) -> None:
    if process.poll() is not None:
        last_words = "".join(log.read_text(errors="replace").splitlines()[-1:])[:300]
        raise ServerEnded(f"The built-in Temporal has ended. See {log}\n  {last_words}".strip())
