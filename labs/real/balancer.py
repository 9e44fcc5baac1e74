"""The cluster's control-plane endpoint: a TCP proxy that, like HAProxy, takes turns among the ready API servers."""

import asyncio
import itertools
from contextlib import closing, suppress

import aiohttp

from labs.real.layout import API_PORT, HUB, Layout
from labs.real.probes import answers


class Balancer:
    def __init__(self, addresses: list[str]) -> None:
        self._ready = dict.fromkeys(addresses, False)
        self._turns = itertools.count()

    async def run(self) -> None:
        server = await asyncio.start_server(self._forward, [HUB, "127.0.0.1"], API_PORT)
        async with server, aiohttp.ClientSession() as session:
            await asyncio.gather(*(self._probe(session, address) for address in self._ready))

    async def _probe(self, session: aiohttp.ClientSession, address: str) -> None:
        while True:
            self._ready[address] = await answers(session, f"https://{address}:{API_PORT}/readyz")
            await asyncio.sleep(1)

    async def _forward(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        ready = [address for address, is_ready in self._ready.items() if is_ready]
        first = next(self._turns) % max(len(ready), 1)
        with closing(to_client):
            for address in ready[first:] + ready[:first]:
                with suppress(OSError):
                    from_server, to_server = await asyncio.open_connection(address, API_PORT)
                    await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))
                    return


async def _copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
    with closing(target), suppress(OSError):
        while data := await source.read(1 << 16):
            target.write(data)
            await target.drain()


if __name__ == "__main__":
    layout = Layout.read()
    asyncio.run(Balancer([layout.address(node) for node in layout.control_planes]).run())
