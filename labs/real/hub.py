"""The hub's main process: it builds the cluster, starts Slipway, and runs the checks or a shell."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from labs.driver.commands import say
from labs.driver.releases import lay_out_mirror
from labs.driver.slipway import install_slipway, settings_for
from labs.real.checks import CHECKS
from labs.real.cluster import Cluster
from labs.real.hosts import script
from labs.real.layout import HOME, Layout
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.processes import SLIPWAY


def main(verb: str, *words: str) -> int:
    cluster = Cluster(Layout.read())
    try:
        cluster.create()
        say("Starting Slipway")
        lay_out_mirror(HOME / "mirror", cluster.layout.releases)
        install_slipway(cluster, HOME / "mirror")
        return _shell(cluster, words) if verb == "shell" else _check(cluster, words)
    except LabError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        for host in cluster.hosts.values():
            host.keep_command_logs()


def _check(cluster: Cluster, names: Sequence[str]) -> int:
    for name in names:
        started = time.monotonic()
        say(f"Check {name}")
        CHECKS[name](cluster)
        say(f"Passed {name} in {time.monotonic() - started:.0f} s")
    return 0


def _shell(cluster: Cluster, command: Sequence[str]) -> int:
    folder = HOME / "bin"
    folder.mkdir()
    commands = {"slipway": SLIPWAY} | {f"on-{name}": host.entrance for name, host in cluster.hosts.items()}
    for name, argv in commands.items():
        (folder / name).write_text(script(argv))
        (folder / name).chmod(0o755)
    path = f"{folder}:{cluster.layout.tools}:{os.environ['PATH']}"
    say(f"The cluster lasts until this ends. Try: kubectl, temporal, {', '.join(commands)}")
    signal.signal(signal.SIGINT, lambda *_: None)
    environment = os.environ | settings_for(cluster, "admin") | {"PATH": path, "PS1": "real-lab$ "}
    return subprocess.run(["env", *(command or ["bash", "--norc"])], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
