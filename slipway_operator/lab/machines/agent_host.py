"""Many real agents in one process. Each line of input, `[pod uid, agent or null]`, starts or stops one."""

import asyncio
import json
import ssl
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import aiohttp

from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.runner import Agent
from slipway_operator.core.model import Json
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import Access, Credentials
from slipway_operator.lab.settings import Home


class _PodToken(Credentials):
    """Spares thousands of agents a kubeconfig and a TLS context each."""

    def __init__(self, access: Access) -> None:
        self._fixed = access

    async def current(self) -> Access:
        return self._fixed

    def expire(self) -> None:
        """The token lasts for as long as its pod."""


async def _run(home: Home, machines: aiohttp.ClientSession, tls: ssl.SSLContext, order: Json) -> None:
    async def execute(argv: Sequence[str]) -> Finished:
        command = {"node": order["node"], "argv": list(argv)}
        async with machines.post(f"{home.machines_url}/actions/execute", json=command, raise_for_status=True) as reply:
            return Finished(**await reply.json())

    token = _PodToken(Access(order["server"], tls, f"Bearer {order['token']}", None, None, order["namespace"]))
    while True:
        try:
            async with Kube(token, silence=order["silence"]) as kube:
                host = Host(Path(order["root"]), execute)
                await Agent(
                    kube, host, node=order["node"], owner_uid=order["owner_uid"], namespace=order["namespace"]
                ).run()
        except Exception:  # A crash restarts one agent, as it would restart one container.
            traceback.print_exc()
        await asyncio.sleep(1)


async def main(home: Home) -> None:
    orders = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    tls = ssl.create_default_context(cafile=home.pki / "ca.crt")
    agents: dict[str, asyncio.Task[None]] = {}
    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=unlimited, timeout=aiohttp.ClientTimeout()) as machines:
        async for line in orders:
            uid, order = json.loads(line)
            if order:
                agents[uid] = asyncio.create_task(_run(home, machines, tls, order))
            else:
                agents.pop(uid).cancel()


if __name__ == "__main__":
    asyncio.run(main(Home(Path(sys.argv[1]))))
