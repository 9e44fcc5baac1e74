"""Runs `slipway` command lines, each in a process of its own that the lab can signal.

The processes are forked from one that has imported the commands. Importing them takes far longer than most of them run.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from slipway_operator.lab.handle import Lab
from slipway_operator.lab.processes import environment
from slipway_operator.starter.main import main

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [__name__, *(f"slipway_operator.starter.{name}" for name in ("start", "steer", "read", "recover", "fleet"))]
)


def warm_up() -> None:
    """On a busy machine the imports take longer than a round waits for anything."""
    (first := FORKS.Process()).start()
    first.join()


class Command:
    def __init__(self, lab: Lab, words: Sequence[str], env: Mapping[str, str]) -> None:
        self.words = words
        self.began = time.time()
        self._lab = lab
        self._name = f"command-{time.time_ns()}"
        log = lab.home.log(self._name)
        self._process = FORKS.Process(target=_run, args=(words, environment(lab.env() | dict(env)), log))
        self._process.start()
        self.pid = self._process.pid or 0
        while not log.exists() and self.is_running:  # It leads its own process group by then.
            time.sleep(0.01)
        lab.processes.record(self._name, self.pid)

    @property
    def is_running(self) -> bool:
        return self._process.is_alive()

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    @property
    def output(self) -> str:
        return self._lab.logs(self._name)

    def stop(self, how: signal.Signals) -> None:
        """A terminal sends Ctrl-C to the whole process group, and `kill -9` reaches one process."""
        if self.is_running:
            (os.killpg if how == signal.SIGINT else os.kill)(self.pid, how)
        self._process.join(60)


def _run(words: Sequence[str], env: Mapping[str, str], log: Path) -> None:
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(env)
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    main(list(words))
