"""Commands as transient systemd units, which outlive the agent's pod, the kubelet and the API server."""

import asyncio
import shlex
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from slipway_operator.agent.host import STATE, Host

_PROPERTIES = "--property=LoadState,ActiveState,SubState,Result,ExecMainCode,ExecMainStatus"
_KILLED_BY_SIGNAL = ("2", "3")
_TAIL_BYTES = 16_000
_LARGEST_LOG = 16 * 2**20


class Unit:
    def __init__(self, host: Host, name: str) -> None:
        self._host, self.name = host, name
        self.log = f"{STATE}/logs/{name}.log"

    async def start(self, argv: Sequence[str]) -> str:
        """Returns what systemd-run said, once the command has ended or could not be started."""
        self._host.path(self.log).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        started = await self._host.execute(
            [
                "systemd-run",
                f"--unit={self.name}",
                f"--description={shlex.join(argv)[:200]}",
                "--service-type=oneshot",
                "--remain-after-exit",
                "--quiet",
                f"--property=StandardOutput=append:{self.log}",
                f"--property=StandardError=append:{self.log}",
                "--",
                argv[0],
                # systemd would otherwise expand environment variables in the arguments.
                *(argument.replace("$", "$$") for argument in argv[1:]),
            ]
        )
        return started.output

    async def exit_code(self) -> int | None:
        """Wait for the command to end. None means that systemd does not know the unit."""
        state = await self._state()
        while _is_running(state):
            await asyncio.sleep(0.5)
            state = await self._state()
        if state.get("LoadState") == "not-found":
            return None
        code = int(state["ExecMainStatus"]) + (128 if state["ExecMainCode"] in _KILLED_BY_SIGNAL else 0)
        return code or int(state["ActiveState"] == "failed")

    async def is_running(self) -> bool:
        return _is_running(await self._state())

    async def _state(self) -> dict[str, str]:
        shown = await self._host.execute(["systemctl", "show", self.name, _PROPERTIES])
        return dict(line.split("=", 1) for line in shown.output.splitlines() if "=" in line)

    @asynccontextmanager
    async def log_kept_small(self) -> AsyncIterator[None]:
        """A command that prints without end must not fill the node's disk."""

        async def keep_trimming() -> None:
            while True:
                await asyncio.sleep(1)
                self._trim()

        trimming = asyncio.create_task(keep_trimming())
        try:
            yield
        finally:
            trimming.cancel()
            self._trim()

    def _trim(self) -> None:
        """In place, since the unit keeps the file open. It appends, so it goes on at the new end."""
        with suppress(OSError), self._host.path(self.log).open("r+b") as file:
            if file.seek(0, 2) > _LARGEST_LOG:
                file.seek(-_LARGEST_LOG // 8, 2)
                tail = file.read(_LARGEST_LOG // 8)
                file.seek(0)
                file.write(b"[earlier output was dropped]\n" + tail)
                file.truncate()

    def has_log(self) -> bool:
        return self._host.path(self.log).exists()

    def output(self) -> str:
        if not self.has_log():
            return ""
        with self._host.path(self.log).open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - _TAIL_BYTES))
            return file.read().decode(errors="replace")

    async def forget(self, *, failed: bool) -> None:
        await self._host.execute(["systemctl", "reset-failed" if failed else "stop", self.name])


def _is_running(state: dict[str, str]) -> bool:
    """No answer from systemd counts as running."""
    ended = state.get("ActiveState") == "failed" or state.get("SubState") == "exited"
    return not ended and state.get("LoadState") != "not-found"
