"""A cluster that has no worker and no Temporal, so that the person's commands are both. And the faults of that."""

import signal
import time
from itertools import count
from random import Random

from benchmarks.chaos.mishaps import Strike
from benchmarks.chaos.mixtures import Mixture
from benchmarks.chaos.rounds import Round
from benchmarks.chaos.scenarios import own_kubeconfig
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import NAMESPACE
from slipway_operator.worker.install import WORKER_ACCOUNT

_ABSENCE = 6
"""Seconds for which the person leaves stopped work alone. A command for other work is under way by then."""
_TIME_TO_RETYPE = 2


class BuiltIn(Mixture):
    share = 18
    has_standing_worker = False
    works = ("reboot", "commands", "upgrade")

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        lab.delete("ServiceAccount", WORKER_ACCOUNT, NAMESPACE)
        self._machines = count(1)
        self.env = dict.fromkeys(["TEMPORAL_ADDRESS", "TEMPORAL_NAMESPACE", "SLIPWAY_HEALTH_ADDRESS"], "") | {
            "KUBECONFIG": str(own_kubeconfig(lab)),
            "SLIPWAY_TEMPORAL_BINARY": str(lab.home.settings.programs / "temporal"),
            "SLIPWAY_WATCH_SILENCE": f"{lab.fleet.watch_silence:g}",
        }
        self.move()

    def move(self) -> None:
        """The person's next commands run on a machine that has none of the state."""
        self.env["XDG_STATE_HOME"] = str(self.lab.home.state / f"machine-{next(self._machines)}")

    def stop_worker(self, current: Round, how: signal.Signals = signal.SIGKILL) -> bool:
        running = [command for command in current.person.commands if command.is_running]
        for command in reversed(running):  # The last would take over from the first.
            command.stop(how)
        if running:
            current.note("stopped the worker", detail=how.name)
        for resource in current.own:
            current.note("left alone", about=resource)
        return bool(running)

    def start_worker(self, current: Round) -> None:
        current.note("started the worker")

    def make_way(self, current: Round) -> None:
        """A command that starts work is refused while another runs."""
        self.stop_worker(current, signal.SIGINT)
        self.start_worker(current)
        for resource in current.own:
            resource.left_until = max(resource.left_until, time.time() + _ABSENCE)

    def tend(self, current: Round) -> None:
        """Work goes on only while a command follows it. One that has stopped at a failure waits for its answer."""
        super().tend(current)
        for resource in current.own:
            has_work = not resource.summary.finished or resource.controls.deleting
            is_asked = current.person.failures(resource) and not resource.controls.stop
            is_followed = any(
                each.is_running or each.began > time.time() - _TIME_TO_RETYPE for each in resource.commands
            )
            if has_work and not (resource.is_gone or is_asked or is_followed or time.time() < resource.left_until):
                current.person.take_up(resource, "watch", *resource.argument, until=lambda: True)


def interrupt(how: signal.Signals, *, moves: bool = False) -> Strike:
    """Afterwards the person goes on with one resource only, by the command that started it."""

    def strike(current: Round, chance: Random) -> bool:
        scenario = current.scenario
        assert isinstance(scenario, BuiltIn)
        if not scenario.stop_worker(current, how):
            return False
        if moves:
            scenario.move()
        scenario.make_way(current)
        current.look()
        for resource in chance.sample(current.at_work, min(1, len(current.at_work))):
            resource.left_until = 0
            current.person.take_up(resource, *resource.typed, until=lambda: True)
        return True

    return strike
