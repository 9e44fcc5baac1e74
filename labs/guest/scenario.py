"""What `./run guest` does."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace

from labs.driver.commands import say
from labs.guest import workload
from labs.guest.build import build
from labs.guest.checks import CHECKS
from labs.guest.cluster import Cluster
from labs.guest.host import Cache, require_tools
from slipway_operator.core.agent_pods import PYTHON_IMAGE
from slipway_operator.core.errors import BadInput
from slipway_operator.lab.install import cache_dir


def _places() -> tuple[Cache, Cluster]:
    folder = cache_dir() / "guest"
    return Cache(folder), Cluster(folder / "run")


def build_only(debian_mirror: str | None) -> None:
    require_tools()
    cache, _ = _places()
    with cache.locked():
        build(cache, debian_mirror)
    say(f"Built in {cache.folder}")


def run(names: Sequence[str], debian_mirror: str | None, *, keep: bool) -> None:
    """Run the checks on guests that were kept, or else on fresh ones. With no names, those yet to pass there."""
    if unknown := [name for name in names if name not in CHECKS]:
        raise BadInput(f"There is no check {unknown[0]}. Choose from: {', '.join(CHECKS)}")
    require_tools()
    cache, cluster = _places()
    with cache.locked():
        built = build(cache, debian_mirror)
        try:
            if all(guest.running for guest in cluster.guests.values()):
                say("Using the guests that were kept")
            else:
                cluster.boot(built.base, built.disks)
            cluster.write_kubeconfig()
            cluster.serve(built.mirror)
            # containerd looks for an image with a digest under a name that has no tag.
            cluster.load([replace(built.python, name=re.sub(r":[^:]+@", "@", PYTHON_IMAGE))])
            cluster.wait_until_settled()
            say("Starting the workload")
            workload.deploy(cluster)
            workload.wait_until_available(cluster)
            for name in names or filter(cluster.is_new, CHECKS):
                started = time.monotonic()
                say(f"Check {name}")
                CHECKS[name](cluster)
                cluster.note(name)
                say(f"Passed {name} in {time.monotonic() - started:.0f} s")
        finally:
            say(f"Logs are in {cluster.home.log('mirror').parent}, and Slipway's in {cluster.home.state / 'slipway'}")
            if keep:
                _describe(cluster)
            else:
                cluster.processes.stop_all()


def _describe(cluster: Cluster) -> None:
    print(f"Kept until `./run guest down`:\n  export KUBECONFIG={cluster.home.kubeconfig()}")
    print(f"  export XDG_STATE_HOME={cluster.home.state}")
    for node, guest in cluster.guests.items():
        print(f"  ssh -F {guest.ssh_config} {node.name}")


def down() -> None:
    cache, cluster = _places()
    stopped: list[str] = []
    with cache.locked():
        for each in (cluster, Cluster(cache.folder / "building")):
            stopped += each.processes.running()
            each.processes.stop_all()
    say(f"Stopped {', '.join(stopped)}" if stopped else f"Nothing is running in {cache.folder}")
