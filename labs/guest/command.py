"""`slipway`, as someone runs it who has a kubeconfig and nothing else."""

import subprocess
import time
from collections.abc import Callable

from labs.driver.commands import say
from labs.driver.slipway import COMMAND_SECONDS
from labs.guest.cluster import Cluster
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.processes import SLIPWAY, environment


def run_slipway(cluster: Cluster, *arguments: str, kill_when: Callable[[], bool] = lambda: False) -> int:
    """Shows its output, and returns its exit code. `kill_when` is asked every two seconds, and sends it SIGKILL."""
    say(f"$ slipway {' '.join(arguments)}")
    home = cluster.home
    env = environment(
        {"KUBECONFIG": str(home.kubeconfig()), "XDG_STATE_HOME": str(home.state), "PYTHONUNBUFFERED": "1"}
    )
    with subprocess.Popen([*SLIPWAY, *arguments], env=env, stdin=subprocess.DEVNULL) as command:
        deadline = time.monotonic() + COMMAND_SECONDS
        try:
            while command.poll() is None and not kill_when():
                if time.monotonic() > deadline:
                    raise LabError(f"slipway {arguments[0]} did not end in {COMMAND_SECONDS} s.")
                time.sleep(2)
        finally:
            command.kill()
    return command.returncode


def slipway(cluster: Cluster, *arguments: str, exits: int = 0) -> None:
    if (code := run_slipway(cluster, *arguments)) != exits:
        raise LabError(f"slipway {arguments[0]} exited with {code}, not {exits}.")
