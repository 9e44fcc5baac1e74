"""kubelet.service. Its unit files and the real kubelet's reading of its flags decide whether the stand-in starts."""

import asyncio
import logging
import shlex
import traceback
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from labs.driver.commands import run
from slipway_operator.lab.errors import LabError

_UNIT = Path("/usr/lib/systemd/system/kubelet.service")


class KubeletService:
    def __init__(self, run_kubelet: Callable[[str, Mapping[str, str]], Awaitable[None]]) -> None:
        """`run_kubelet` takes the version and the flags."""
        self.journal: list[str] = []
        self._run_kubelet = run_kubelet
        self._task: asyncio.Task[None] | None = None
        self._state = ("inactive", "dead")
        self._restarts = 0

    def unit_files(self) -> list[Path]:
        return [_UNIT, *sorted(_UNIT.with_suffix(".service.d").glob("*.conf"))]

    def properties(self) -> list[tuple[str, str]]:
        unit, *drop_ins = self.unit_files()
        command = self._setting("ExecStart")[-1]
        return [
            ("LoadState", "loaded"),
            *zip(("ActiveState", "SubState"), self._state, strict=True),
            ("NRestarts", str(self._restarts)),
            ("MainPID", "0"),
            ("FragmentPath", str(unit)),
            ("DropInPaths", " ".join(map(str, drop_ins))),
            ("ExecStart", f"{{ path={command.split()[0]} ; argv[]={command} ; ignore_errors=no ; pid=0 }}"),
            ("Environment", " ".join(self._setting("Environment"))),
            *(("EnvironmentFiles", f"{file[1:]} (ignore_errors=yes)") for file in self._setting("EnvironmentFile")),
        ]

    def start(self) -> None:
        if not self._task:
            self._restarts = 0
            self._state = ("active", "running")
            self._task = asyncio.create_task(self._keep_running())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
            self._task = None
            self._state = ("inactive", "dead")

    async def _keep_running(self) -> None:
        while True:
            try:
                argv = self._command_line()
                # The real kubelet parses every flag, prints its version and exits.
                version = (await asyncio.to_thread(run, *argv, "--version")).split()[-1]
                self._log(f"Started kubelet.service at {version}.")
                await self._run_kubelet(version, dict(flag.partition("=")[::2] for flag in argv[1:]))
            except Exception as error:  # As Restart=always.
                self._log(str(error) if isinstance(error, LabError) else traceback.format_exc())
            self._state = ("activating", "auto-restart")
            await asyncio.sleep(1)
            self._restarts += 1
            self._state = ("active", "running")

    def _command_line(self) -> list[str]:
        assignments = self._setting("Environment")
        for file in (Path(name.removeprefix("-")) for name in self._setting("EnvironmentFile")):
            assignments += [file.read_text()] if file.exists() else []
        variables = dict(word.partition("=")[::2] for text in assignments for word in shlex.split(text, comments=True))
        words = self._setting("ExecStart")[-1].split()
        return " ".join(variables.get(word[1:], "") if word[0] == "$" else word for word in words).split()

    def _setting(self, name: str) -> list[str]:
        lines = (line for file in self.unit_files() for line in file.read_text().splitlines())
        return [line.removeprefix(f"{name}=") for line in lines if line.startswith(f"{name}=")]

    def _log(self, text: str) -> None:
        logging.info(text)
        self.journal += text.splitlines()
