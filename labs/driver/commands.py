"""The steps that a check is written in: run a command, wait, and compare."""

import shlex
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from slipway_operator.lab.errors import LabError

T = TypeVar("T")


def say(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, flush=True)


def run(
    *argv: str | Path, stdin: str | Path = "", timeout: float | None = None, env: Mapping[str, str] | None = None
) -> str:
    """Return the command's output, or fail with its last lines."""
    words = [str(word) for word in argv]
    given = stdin.read_bytes() if isinstance(stdin, Path) else stdin.encode()
    try:
        done = subprocess.run(words, input=given, capture_output=True, timeout=timeout, env=env)
    except subprocess.TimeoutExpired:
        raise LabError(f"{shlex.join(words)} did not finish in {timeout} s.") from None
    if done.returncode:
        last_lines = "\n".join((done.stdout + done.stderr).decode(errors="replace").splitlines()[-30:])
        raise LabError(f"{shlex.join(words)} exited with {done.returncode}:\n{last_lines}")
    return done.stdout.decode(errors="replace")


def wait_for(what: str, condition: Callable[[], T], within: float = 1200, every: float = 2) -> T:
    """Return the first true result. A command that fails inside it counts as "not yet"."""
    deadline = time.monotonic() + within
    while True:
        cause = ""
        try:
            if result := condition():
                return result
        except LabError as error:
            cause = f" Last error: {error}"
        if time.monotonic() > deadline:
            raise LabError(f"Waited {within:.0f} s for {what}.{cause}")
        time.sleep(every)


def expect(what: str, seen: object, wanted: object) -> None:
    if seen != wanted:
        raise LabError(f"{what}: expected {wanted!r}, saw {seen!r}")
    say(f"ok  {what}: {seen!r}")
