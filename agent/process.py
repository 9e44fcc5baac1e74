"""`slipway agent`. Stopping it at any moment is safe: commands run in host units, and the journal remembers them."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

from agent.host import Host, enter_host
from agent.kubelet import api_server_address
from agent.runner import Agent
from kube.client import Kube
from kube.credentials import WithSpareAddress, from_environment
from resources.errors import BadInput

# Longer than the worker's: every node holds a watch, and each one reconnects within this time.
_SILENCE = 60


async def run_agent(kubeconfig: str | None, root: Path, *, node: str, owner_uid: str, namespace: str) -> None:
    if not node or not owner_uid:
        raise BadInput("slipway agent needs --node and --owner. The worker's DaemonSet passes both.")
    host = Host(root, enter_host)
    if not host.path("/etc").is_dir():
        raise BadInput(f"--host-root: {root} is not a host's root. Mount the node's / there.")
    credentials = from_environment(kubeconfig)
    # The pod's own address is a Service, and the kube-proxy behind it is among the things that an upgrade replaces.
    if direct := api_server_address(host):
        credentials = WithSpareAddress(credentials, direct)
    async with Kube(credentials, silence=_SILENCE) as kube:
        await kube.credentials.current()
        running = asyncio.create_task(Agent(kube, host, node=node, owner_uid=owner_uid, namespace=namespace).run())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with suppress(asyncio.CancelledError):
            await running
