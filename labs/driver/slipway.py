"""Slipway as a user would run it beside a cluster: Temporal, a release mirror, the worker and the command."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

import urllib3

from labs.driver.cluster import KubeadmCluster
from labs.driver.commands import say, wait_for
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.processes import SLIPWAY, environment
from slipway_operator.lab.servers import servers
from slipway_operator.lab.settings import NAMESPACE
from slipway_operator.worker.install import WORKER_ACCOUNT, install_crds, manifests

COMMAND_SECONDS = 3 * 3600


def install_slipway(cluster: KubeadmCluster, mirror: Path) -> None:
    """Install this checkout's CRDs and roles, and restart its worker. Temporal and the mirror stay up."""
    home, processes = cluster.home, cluster.processes
    if not processes.pid("mirror"):
        port = str(home.settings.ports.machines)
        server = [sys.executable, "-m", "http.server", "--bind", cluster.mirror_address]
        processes.start("mirror", [*server, "--directory", str(mirror), port])
    if not processes.pid("temporal"):
        temporal = servers(home)["temporal"]
        processes.start("temporal", temporal.argv, temporal.env)
        processes.wait_ready("temporal", lambda: _answers(str(temporal.ready_url)))

    async def crds() -> dict[str, str]:
        async with Kube(from_environment(str(home.kubeconfig())), silence=120) as kube:
            try:
                return await install_crds(kube)
            except KubeError as error:
                raise LabError(str(error)) from error

    wait_for("the CRDs", lambda: asyncio.run(crds()))
    cluster.apply(*manifests())
    token = cluster.kubectl("create", "token", WORKER_ACCOUNT, f"--namespace={NAMESPACE}", "--duration=24h")
    cluster.write_kubeconfig("worker", token.strip())
    processes.stop("worker")
    start_worker(cluster)


def _answers(url: str) -> bool:
    try:
        return urllib3.request("GET", url, retries=False, timeout=10).status == 200
    except urllib3.exceptions.HTTPError:
        return False


def settings_for(cluster: KubeadmCluster, user: str) -> dict[str, str]:
    return {
        "KUBECONFIG": str(cluster.home.kubeconfig(user)),
        "TEMPORAL_ADDRESS": f"127.0.0.1:{cluster.home.settings.ports.temporal}",
        "SLIPWAY_WAIT_FOR_CLUSTER": "true",
        "SLIPWAY_AGENT_IMAGE": cluster.agent_image,
        "SLIPWAY_RELEASE_URL": cluster.release_url,
    }


def start_worker(cluster: KubeadmCluster) -> None:
    cluster.processes.start("worker", [*SLIPWAY, "worker"], settings_for(cluster, "worker"))


def slipway(cluster: KubeadmCluster, *arguments: str, exits: int = 0) -> None:
    """Run the command as the administrator, showing its output."""
    say(f"$ slipway {' '.join(arguments)}")
    env = environment(settings_for(cluster, "admin") | {"PYTHONUNBUFFERED": "1"})
    with subprocess.Popen([*SLIPWAY, *arguments], env=env, stdin=subprocess.DEVNULL) as command:
        deadline = time.monotonic() + COMMAND_SECONDS
        try:
            while command.poll() is None:
                if not cluster.processes.pid("worker"):
                    raise LabError(f"The worker exited. Its log ends:\n{cluster.processes.log('worker', last=15)}")
                if time.monotonic() > deadline:
                    raise LabError(f"slipway {arguments[0]} did not end in {COMMAND_SECONDS} s.")
                time.sleep(2)
        finally:
            command.kill()
    if command.returncode != exits:
        raise LabError(f"slipway {arguments[0]} exited with {command.returncode}, not {exits}.")
