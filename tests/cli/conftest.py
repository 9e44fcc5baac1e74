"""Runs `slipway` in the test's own process, which saves importing everything again for each command."""

import os
import subprocess

import pytest

from slipway_operator.lab.handle import Result
from slipway_operator.lab.processes import SLIPWAY, environment
from slipway_operator.starter.main import main
from tests.support import wait_until


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """`cli(lab)` gives a `slipway(*args, code=0, **env)` that asserts the exit code. No lab means no cluster."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))

    def bind(lab=None):
        def slipway(*args, code=0, **env):
            capsys.readouterr()
            with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
                for name, value in ((lab.env() if lab else {}) | env).items():
                    patch.setenv(name, str(value))
                main([str(arg) for arg in args])
            result = Result(stopped.value.code, *capsys.readouterr())
            assert result.exit_code == code, result.output
            return result

        return slipway

    return bind


class Background:
    def __init__(self, lab, args, log, env):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [*SLIPWAY, *args],
                env=environment(lab.env() | env),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                # A test run that a shell put in the background ignores Ctrl-C, and its children would too.
            )

    @property
    def output(self):
        return self._log.read_text()

    def until_it_says(self, words):
        wait_until(lambda: words in self.output or self.process.poll() is not None, f"{words!r} in {self._log}")
        assert words in self.output

    def exit_code(self):
        return self.process.wait(timeout=120)


@pytest.fixture
def background(tmp_path):
    """`background(lab, *args, **env)` starts `slipway` as a process of its own."""
    started = []

    def start(lab, *args, **env):
        started.append(Background(lab, args, tmp_path / f"background-{len(started)}.log", env))
        return started[-1]

    yield start
    for each in started:
        each.process.kill()
        each.process.wait()
