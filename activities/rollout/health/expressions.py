"""Checks and evaluates CEL in one child process, which starts at the first use."""

import asyncio
import atexit
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json

TOO_COSTLY = "takes too much time or memory"
_PROGRAM = Path(__file__).with_name("cel_process.py")


class _Evaluator:
    def __init__(self) -> None:
        self._turns = ThreadPoolExecutor(1, "cel")
        self._child: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    async def ask(self, request: Json) -> Json | None:
        """None: the request ended the process."""
        return await asyncio.get_running_loop().run_in_executor(self._turns, self._ask, request)

    def _ask(self, request: Json) -> Json | None:
        child = self._child if self._child and self._child.poll() is None else self._start()
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(request).encode() + b"\n")
            child.stdin.flush()
        if line := child.stdout.readline():
            return dict(json.loads(line))
        self._stop()
        return None

    def _start(self) -> subprocess.Popen[bytes]:
        self._stop()
        # What it prints as it dies may quote an object.
        child = self._child = subprocess.Popen(
            [sys.executable, "-P", _PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        if not (child.stdout and child.stdout.readline()):
            raise RuntimeError(f"CEL does not start. To see why, run: {sys.executable} -P {_PROGRAM}")
        return child

    def _stop(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None


_evaluator = _Evaluator()


async def faults_of(expression: str, objects: list[Json], node: str = "") -> list[str]:
    """For each object, "" if the expression is true of it, or else words that follow "the expression".

    Raises BadInput if the expression does not compile.
    """
    answer = await _evaluator.ask({"expression": expression, "objects": objects, "node": node})
    if answer is None and objects:
        return [TOO_COSTLY] * len(objects)
    if answer is None or "refusal" in answer:
        raise BadInput(answer["refusal"] if answer else TOO_COSTLY)
    return list(answer["faults"])
