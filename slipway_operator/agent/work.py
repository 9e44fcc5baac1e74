"""One attempt at one step. An action may be run again from its start at any time; its commands never are."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime

from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.journal import Entry, Journal, open_intents
from slipway_operator.core.node_task import Action, NodeTaskSpec
from slipway_operator.core.objects import digest
from slipway_operator.core.text import as_typed

_PROPERTIES = "LoadState,ActiveState,SubState,Result,ExecMainCode,ExecMainStatus"
_KILLED_BY_SIGNAL = ("2", "3")
_TAIL_BYTES = 16_000
_LARGEST_LOG = 16 * 2**20
Check = Callable[[], Awaitable[bool]]
Tell = Callable[[str], None]
"""Says what an action is waiting for, in words that follow "waiting for". It returns at once, and may be lost."""
_UID_LENGTH = 36

_LONGEST_COMMAND = 800


class Unit:
    """A command as a transient systemd unit, which outlives the agent's pod, the kubelet and the API server."""

    def __init__(self, host: Host, name: str) -> None:
        self._host = host
        self.name = name
        self.log = f"{STATE}/logs/{name}.log"

    async def start(self, argv: Sequence[str]) -> str:
        """Returns what systemd-run said, once the command has ended or could not be started."""
        self._host.path(self.log).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        started = await self._host.execute(
            [
                "systemd-run",
                f"--unit={self.name}",
                f"--description={as_typed(argv)[:200]}",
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
        return await self._host.unit_state(self.name, _PROPERTIES)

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
        """The log is cut in place, since the unit keeps it open. The unit appends, so it goes on at the new end."""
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


class ActionFailed(Exception):
    def __init__(self, message: str, *, exit_code: int | None = None, output: str = "") -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.output = output


class Work:
    def __init__(self, host: Host, step: str, attempt: int, tell: Tell = lambda _: None) -> None:
        self.host = host
        self.step = step
        self.attempt = attempt
        self.tell = tell
        self.journal = Journal(host, step)
        self.output = ""

    @property
    def owner_uid(self) -> str:
        """The worker begins each step's name with its resource's uid."""
        return self.step[:_UID_LENGTH]

    def note_file(self, name: str) -> str:
        return f"{STATE}/notes/{self.step}/{name}"

    def recall(self, name: str) -> str | None:
        file = self.host.path(self.note_file(name))
        return file.read_text() if file.exists() else None

    def note(self, name: str, text: str) -> None:
        self.host.write(self.note_file(name), text.encode())

    async def remember(self, name: str, find_out: Callable[[], Awaitable[str]]) -> str:
        """What `find_out` said the first time that any attempt at this step asked."""
        if (text := self.recall(name)) is None:
            text = await find_out()
            await asyncio.to_thread(self.note, name, text)
        return text

    @contextmanager
    def resumable(self, action: Action) -> Iterator[None]:
        """For work that can stop the API server. The task is saved on the node, so a restarted agent can resume it."""
        file = _unfinished(self.owner_uid)
        spec = NodeTaskSpec(
            node_name="", action=action.name, arguments=action.wire(), step=self.step, attempt=self.attempt
        )
        self.host.write(file, spec.model_dump_json().encode())
        try:
            yield
        except Exception:  # Not a cancellation, which is the agent's being stopped.
            self.host.path(file).unlink()
            raise
        self.host.path(file).unlink()

    async def probe(self, *argv: str) -> str:
        """Run a program that changes nothing, and return what it printed."""
        code, output = await self.host.execute(argv)
        if code:
            raise ActionFailed(f"`{as_typed(argv)}` exited with code {code}", exit_code=code, output=output)
        return output.strip()

    async def run(self, command: str, argv: Sequence[str], *, took_effect: Check | None = None) -> str:
        """Run a command at most once per attempt, and never again once any attempt at this step saw it succeed.

        `took_effect` asks the node when the outcome is unknown, as after a power cut. Without it, a person is asked.
        """
        last = next((entry for entry in reversed(self.journal.entries()) if entry.command == command), None)
        if last and last.event == "intent":
            last = await self._finish(last, took_effect)
        if last is None or (last.exit_code != 0 and last.attempt < self.attempt):
            intent = Entry(
                event="intent",
                command=command,
                attempt=self.attempt,
                argv=list(argv),
                unit=f"slipway-{digest([self.step, command, self.attempt], 16)}",
                boot_id=self.host.boot_id(),
            )
            await asyncio.to_thread(self.journal.append, intent)
            last = await self._finish(intent, took_effect)
        output = Unit(self.host, last.unit).output()
        self.output += output
        typed = as_typed(last.argv)
        # Part of a command must not look like one to paste.
        shown = f"`{typed}`" if len(typed) <= _LONGEST_COMMAND else f"the long command of {last.argv[0]}"
        if last.exit_code is None:
            message = f"{shown} was interrupted and its outcome is unknown; check the node before a retry"
            raise ActionFailed(message, output=output)
        if last.exit_code:
            raise ActionFailed(f"{shown} exited with code {last.exit_code}", exit_code=last.exit_code, output=output)
        return output

    async def _finish(self, intent: Entry, took_effect: Check | None) -> Entry:
        unit = Unit(self.host, intent.unit)
        # systemd opens the log before it runs the command, so no log in the same boot means that it never began.
        # If a start is still under way, systemd refuses this one, because the unit's name is taken.
        untried = intent.boot_id == self.host.boot_id() and not unit.has_log()
        async with unit.log_kept_small():
            refusal = await unit.start(intent.argv) if untried else ""
            exit_code = await unit.exit_code()
        loaded = exit_code is not None
        if not loaded and untried and intent.boot_id == self.host.boot_id() and not unit.has_log():
            self.host.write(unit.log, refusal.encode())
            exit_code = 127
        elif not loaded and took_effect and await took_effect():
            exit_code = 0
        result = intent.but(event="result", exit_code=exit_code, at=datetime.now(UTC))
        await asyncio.to_thread(self.journal.append, result)
        if loaded:
            await unit.forget(failed=bool(exit_code))
        return result


def _unfinished(owner_uid: str) -> str:
    return f"{STATE}/unfinished/{owner_uid}.json"


def unfinished_task(host: Host, owner_uid: str) -> NodeTaskSpec | None:
    file = host.path(_unfinished(owner_uid))
    return NodeTaskSpec.model_validate_json(file.read_bytes()) if file.exists() else None


async def await_commands(host: Host, step: str) -> dict[str, int | None]:
    """Another step's exit codes, once whatever it began has ended. It starts nothing, and None means unknown."""
    latest = {entry.command: entry for entry in Journal(host, step).entries()}
    return {
        command: entry.exit_code if entry.event == "result" else await Unit(host, entry.unit).exit_code()
        for command, entry in latest.items()
    }


async def running_command(host: Host, but: str) -> Entry | None:
    """A command that still runs here, of any resource and any step but one."""
    for intent in await asyncio.to_thread(open_intents, host, but):
        if intent.boot_id == host.boot_id() and await Unit(host, intent.unit).is_running():
            return intent
    return None
