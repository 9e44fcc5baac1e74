"""One simulated machine: a scratch root, and programs that run against it and enter the ledger."""

from __future__ import annotations

import asyncio
import os
import posixpath
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from slipway_operator.lab import records
from slipway_operator.lab.machines.binaries import RELEASED, binary, identify
from slipway_operator.lab.machines.surroundings import Surroundings
from slipway_operator.lab.versions import Version

_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


class Exit(Exception):
    """Ends a simulated program with a last line of output."""

    def __init__(self, message: str = "", code: int = 1) -> None:
        super().__init__(message)
        self.code = code


class Outcome(NamedTuple):
    exit_code: int
    output: str


@dataclass
class Call:
    """One run of a program. `argv[0]` is a bare name, and `version` is that of the binary, if it has one."""

    machine: Machine
    argv: list[str]
    probe: bool
    log: Path | None
    version: Version | None = None
    lines: list[str] = field(default_factory=list)

    @property
    def world(self) -> Surroundings[Machine]:
        return self.machine.world

    @property
    def args(self) -> list[str]:
        return self.argv[1:]

    def print(self, text: str) -> None:
        self.lines.append(text.removesuffix("\n") + "\n")
        if self.log:
            with self.log.open("a") as log:
                log.write(self.lines[-1])


Program = Callable[[Call], Awaitable[None]]


class Software:
    """What every machine has installed."""

    def __init__(self) -> None:
        # By name. A program returns to exit 0, and raises `Exit` for any other code.
        self.programs: dict[str, Program] = {}
        # Regular expressions for the start of command lines that the ledger marks as probes.
        self.probes: list[str] = []
        # Entered around every run of every program, first to last.
        self.around: list[Callable[[Call], AbstractAsyncContextManager[None]]] = []
        # Each writes files into a new machine's root.
        self.files: list[Callable[[Machine], None]] = []


class Machine:
    def __init__(
        self,
        world: Surroundings[Machine],
        software: Software,
        name: str,
        control_plane: bool,
        version: Version,
        *,
        zone: int,
    ) -> None:
        self.world, self.name, self.control_plane = world, name, control_plane
        self._software = software
        self.zone = f"zone-{'abc'[zone]}"
        self.first_version = version
        self.boot_id = str(uuid.uuid4())
        # While this is clear, nothing on the machine is reported to the cluster.
        self.kubelet_up = asyncio.Event()
        self.kubelet_up.set()
        # For simulators' own use.
        self.state: dict[str, Any] = {}
        self._root: Path | None = None

    @property
    def root(self) -> Path:
        """Made on first use, so that a large fleet starts quickly."""
        if self._root is None:
            self._root = self.world.home.roots / self.name
            self._root.mkdir(parents=True, exist_ok=True)
            for write_files in self._software.files:
                write_files(self)
        return self._root

    def path(self, host_path: str) -> Path:
        """Where a path on the machine is on this computer. As on a real one, `..` stops at the root."""
        return self.root / posixpath.normpath(f"/{host_path}").lstrip("/")

    def write(self, host_path: str, content: str | bytes, mode: int = 0o644) -> None:
        """Replaces the file by a rename."""
        path = self.path(host_path)
        path.parent.mkdir(parents=True, exist_ok=True)
        beside = path.with_name(f".{path.name}.lab")
        beside.write_bytes(content.encode() if isinstance(content, str) else content)
        beside.chmod(mode)
        beside.replace(path)

    def install(self, name: str, version: Version) -> None:
        self.write(f"/usr/bin/{name}", binary(name, version), 0o755)

    def load(self, program: str) -> tuple[str, Version | None]:
        """What a path or a bare name would run. Programs that come with the system need no file."""
        places = [program] if "/" in program else [f"{folder}/{program}" for folder in _PATH]
        file = next((path for path in map(self.path, places) if path.is_file()), None)
        if file is None:
            folder, name = posixpath.split(program)
            if name in self._software.programs and name not in RELEASED and folder in ("", *_PATH):
                return name, None
            raise Exit(f"failed to execute {program}: No such file or directory", 127)
        if not os.access(file, os.X_OK):
            raise Exit(f"failed to execute {program}: Permission denied", 126)
        found = identify(file.read_bytes())
        if found is None or found[0] not in self._software.programs:
            raise Exit(f"failed to execute {program}: Exec format error", 126)
        return found

    async def execute(self, argv: Sequence[str], *, log: Path | None = None) -> Outcome:
        """Runs a program to its end. Its output is also appended to `log` as it comes."""
        world, words = self.world, [posixpath.basename(argv[0]), *argv[1:]]
        probe = any(re.match(pattern, " ".join(words)) for pattern in self._software.probes)
        call, run, code = Call(self, words, probe, log), next(world.run_ids), 0
        started = {"id": run, "node": self.name, "argv": words, "start": time.time(), "probe": probe}
        records.append(world.home.ledger, started)
        try:
            name, call.version = self.load(argv[0])
            async with AsyncExitStack() as stack:
                for wrapper in self._software.around:
                    await stack.enter_async_context(wrapper(call))
                await self._software.programs[name](call)
        except Exit as end:
            code = end.code
            if str(end):
                call.print(str(end))
        except asyncio.CancelledError:
            code = 143  # As after SIGTERM.
            raise
        except Exception as error:
            code = 70
            call.print(f"the simulated {words[0]} crashed: {error!r}")
        finally:
            records.append(world.home.ledger, {"id": run, "end": time.time(), "exit": code})
        return Outcome(code, "".join(call.lines))
