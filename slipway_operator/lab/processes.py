"""Named background processes that outlive the command that started them, and that any later command can end."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from slipway_operator.lab.errors import LabError
from slipway_operator.lab.settings import Home

FLAT_LAYOUT = "LAB_FLAT_LAYOUT"
"""Set beside a PYTHONPATH that names a release before 0.3.0, whose packages were all at the top."""
_PATIENCE = 180.0


def python_module(name: str, env: Mapping[str, str] | None = None) -> tuple[str, ...]:
    """The command that runs one of Slipway's modules."""
    return sys.executable, "-P", "-m", name if FLAT_LAYOUT in (env or {}) else f"slipway_operator.{name}"


SLIPWAY = python_module("starter")


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """The caller's environment, without anything that could point a lab process at a real cluster or a proxy."""
    foreign = ("KUBE", "TEMPORAL_", "SLIPWAY_", "ETCD_")
    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "SLIPWAY_CACHE_DIR" or not (name.startswith(foreign) or name.upper().endswith("_PROXY"))
    }
    return kept | {"PYTHONPATH": str(Path(__file__).parents[2])} | dict(extra or {})


def identity(pid: int) -> str | None:
    """When the process started, which tells it from a later one with the same pid. None once it has exited."""
    if sys.platform == "linux":
        try:
            state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return None
        # A killed process reads as a zombie while its other threads still hold its ports and files.
        return None if state == "Z" and fields[16] == "1" else fields[18]
    listed = subprocess.run(["ps", "-o", "state=,lstart=", "-p", str(pid)], capture_output=True, text=True).stdout
    state, _, started = listed.strip().partition(" ")
    return None if state.startswith("Z") else started.strip() or None


class Processes:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._records = home.state / "pids"
        self._children: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        if self.pid(name):
            raise LabError(f"{name} is already running.")
        with self._home.log(name).open("ab") as log:
            self._children[name] = child = subprocess.Popen(
                argv,
                env=environment(env),
                cwd=self._home.state,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.record(name, child.pid)

    def record(self, name: str, pid: int) -> None:
        """Makes a process, which must lead its own group, one of the lab's."""
        (self._records / name).write_text(f"{pid} {identity(pid)}")

    def pid(self, name: str) -> int | None:
        try:
            pid, _, started = (self._records / name).read_text().partition(" ")
        except FileNotFoundError:
            return None
        return int(pid) if pid and identity(int(pid)) == started else None

    def running(self, prefix: str = "") -> list[str]:
        return sorted(record.name for record in self._records.glob(f"{prefix}*") if self.pid(record.name))

    def stop(self, name: str, how: signal.Signals = signal.SIGKILL) -> int | None:
        """Signals the process's group and waits for its end. Returns its exit code, if this object started it."""
        if pid := self.pid(name):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, how)
            deadline = time.monotonic() + _PATIENCE
            while self.pid(name) == pid:
                if time.monotonic() > deadline:
                    raise LabError(f"{name} (pid {pid}) did not end after {how.name}.")
                time.sleep(0.01)
        child = self._children.pop(name, None)
        return child.wait() if child else None

    def stop_all(self, *, spare: str | None = None) -> None:
        # The machines process goes first, or it would restart the agents.
        while names := [name for name in self.running() if name != spare]:
            for name in sorted(names, key=lambda name: name != "machines"):
                self.stop(name)

    def wait_ready(self, name: str, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not ready():
            if not self.pid(name):
                raise LabError(f"{name} exited while starting. Its log ends:\n{self.log(name, last=15)}")
            if time.monotonic() > deadline:
                raise LabError(f"{name} was not ready in {_PATIENCE:.0f}s. Its log ends:\n{self.log(name, last=15)}")
            time.sleep(0.1)

    def log(self, name: str, *, last: int = 0) -> str:
        path = self._home.log(name)
        return "\n".join(path.read_text(errors="replace").splitlines()[-last:]) if path.exists() else ""
