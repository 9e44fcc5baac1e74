"""Child processes that cannot outlive their parent, even when that is killed.

This file also runs as a script, between the two. It kills the program when its standard input closes, which the
kernel sees to however the parent dies. It imports only the standard library.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

BARE_PYTHON = (sys.executable, "-I", "-S")


@contextmanager
def tethered(argv: Sequence[str], through: Sequence[str] = (), **options: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Takes Popen's options. The program has a session of its own, so Ctrl-C reaches only the caller.

    `through` is a script, with its first arguments, that prepares the process and then runs this one in it.
    """
    command = [*BARE_PYTHON, *through, __file__, *argv]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options) as tether:
        try:
            yield tether
        finally:
            assert tether.stdin
            tether.stdin.close()
            if tether.wait() < 0:  # Someone killed the tether, and the program may be left.
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(tether.pid, signal.SIGKILL)


def _run(argv: Sequence[str]) -> int:
    def kill_when_let_go() -> None:
        os.read(0, 1)
        program.kill()

    try:
        program = subprocess.Popen(argv, stdin=subprocess.DEVNULL, close_fds=False)
    except OSError as error:
        print(f"Cannot run {argv[0]}: {error.strerror}.", file=sys.stderr)
        return 127
    threading.Thread(target=kill_when_let_go, daemon=True).start()
    code = program.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_run(sys.argv[1:]))
