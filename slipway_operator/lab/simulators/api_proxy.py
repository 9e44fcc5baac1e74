"""A proxy in front of the API server that misbehaves on demand. The lab's own clients go around it.

A fault's step is matched against the words of a request: `worker` or `agent`, the method (`WATCH` for a watch), and
the parts of the path. "worker PATCH nodes" is a worker's patch of any Node.
"""

import asyncio
import base64
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp
from aiohttp import web
from yarl import URL

from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.lab.faults import Fault
from slipway_operator.lab.machines.machine import Call
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.serving import listen
from slipway_operator.lab.machines.world import World
from slipway_operator.lab.records import has_words
from slipway_operator.lab.simulators import static_pods
from slipway_operator.lab.simulators.interruptions import last

ORDER = 0
_FORWARDED = ("Authorization", "Accept", "Content-Type", "User-Agent")


@dataclass(eq=False)
class _Exchange:
    request: web.Request
    node: str | None
    words: list[str]
    relay: asyncio.Task[None] | None = None
    expired: bool = False

    def suffers(self, fault: Fault) -> bool:
        return fault.node in (None, self.node) and has_words(self.words, fault.step)

    def cut(self) -> None:
        if self.request.transport:
            self.request.transport.abort()


class Proxy:
    def __init__(self) -> None:
        self._open: set[_Exchange] = set()
        self._outages: list[Fault] = []
        self._forbidding: list[Fault] = []

    async def serve(self, world: World) -> None:
        connector = aiohttp.TCPConnector(limit=0, ssl=ssl.create_default_context(cafile=world.home.pki / "ca.crt"))
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as upstream:

            async def handle(request: web.Request) -> web.StreamResponse:
                exchange = _read(request)
                self._open.add(exchange)
                try:
                    return await self._answer(world, upstream, exchange)
                finally:
                    self._open.discard(exchange)

            app = web.Application(client_max_size=2**24)
            app.router.add_route("*", "/{path:.*}", handle)
            await listen(app, world.home.settings.ports.proxy, tls_of=world.home)
            await asyncio.Future()

    async def _answer(self, world: World, upstream: aiohttp.ClientSession, exchange: _Exchange) -> web.StreamResponse:
        request, response = exchange.request, web.StreamResponse()
        if fault := world.faults.take("api-slow", exchange.node, exchange.words):
            await last(fault, fault.seconds or None)
        away = _any_in_force(self._outages) or not static_pods.is_serving(world)
        if away or (exchange.node and world.faults.take("api-no-route", exchange.node)):
            exchange.cut()
            return response
        if _any_in_force(self._forbidding):
            return web.json_response(
                _status(403, "forbidden: the server's authorizer has only just started"), status=403
            )
        if fault := world.faults.take("api-error", exchange.node, exchange.words):
            return web.json_response(_status(fault.status, fault.output or "injected fault"), status=fault.status)
        lost = world.faults.take("api-lost-reply", exchange.node, exchange.words) if request.method != "GET" else None

        async def relay() -> None:
            try:
                async with upstream.request(
                    request.method,
                    URL(world.home.api_url() + request.raw_path, encoded=True),
                    data=await request.read() or None,
                    headers={name: request.headers[name] for name in _FORWARDED if name in request.headers},
                ) as reply:
                    if lost:
                        exchange.cut()
                        return
                    response.set_status(reply.status)
                    response.content_type = reply.content_type
                    await response.prepare(request)
                    partial = b""
                    async for chunk in reply.content.iter_any():  # Whole lines, so that an event is never split.
                        lines, newline, partial = (partial + chunk).rpartition(b"\n")
                        await response.write(lines + newline)
                    await response.write(partial)
            except (aiohttp.ClientError, ConnectionError):
                exchange.cut()

        exchange.relay = asyncio.create_task(relay())
        try:
            await asyncio.wait([exchange.relay])
        finally:
            exchange.relay.cancel()
        if exchange.expired:
            with suppress(ConnectionError):
                await response.prepare(request)
                event = {"type": "ERROR", "object": _status(410, "too old resource version") | {"reason": "Expired"}}
                await response.write(json.dumps(event).encode() + b"\n")
        elif exchange.relay.cancelled():
            await asyncio.Future()  # Silence, until the client gives up.
        return response

    def interrupt_streams(self, world: World, fault: Fault) -> None:
        expire = fault.kind == "api-expire-watches"
        for exchange in self._open:
            if exchange.relay and exchange.suffers(fault) and ("WATCH" in exchange.words or not expire):
                fault.struck += 1
                exchange.expired = expire
                exchange.relay.cancel()
                if not expire:
                    world.spawn(_cut_when_cleared(exchange, fault))

    def begin_outage(self, world: World, fault: Fault) -> None:
        if not fault.step:
            fault.struck = fault.count = 1
            self._go_away(fault)
            world.spawn(self._come_back(fault, fault.seconds or None))

    @asynccontextmanager
    async def outage_during(self, call: Call) -> AsyncIterator[None]:
        machine = call.machine
        fault = machine.control_plane and call.world.faults.take(
            "api-outage", machine.name, call.argv, probe=call.probe
        )
        if fault:
            self._go_away(fault)
        try:
            yield
        finally:
            if fault:
                call.world.spawn(self._come_back(fault, fault.seconds))

    def _go_away(self, fault: Fault) -> None:
        self._outages.append(fault)
        for exchange in self._open:
            exchange.cut()

    async def _come_back(self, fault: Fault, after: float | None) -> None:
        await last(fault, after)
        self._outages.remove(fault)
        self._forbidding.append(fault)
        await last(fault, fault.forbidden_for)
        self._forbidding.remove(fault)


def register(registry: Registry) -> None:
    proxy = Proxy()
    registry.services.append(proxy.serve)
    registry.around.append(proxy.outage_during)
    registry.on_fault |= {
        "api-outage": proxy.begin_outage,
        "api-silence": proxy.interrupt_streams,
        "api-expire-watches": proxy.interrupt_streams,
    }
    registry.fault_kinds |= {
        "api-outage": "no API server for --seconds, or while a control plane runs --step; then 403 for --forbidden-for",
        "api-silence": "requests and watches that are open now get no more data, and are not closed",
        "api-expire-watches": "watches that are open now end with 410 Gone",
        "api-no-route": "a node's agent cannot connect at its usual address, as when kube-proxy has lost a rule",
        "api-error": "requests that match --step are answered with --status",
        "api-slow": "requests that match --step are held for --seconds, or until the fault is cleared",
        "api-lost-reply": "a write that matches --step takes effect, but its connection is cut",
    }


async def _cut_when_cleared(exchange: _Exchange, fault: Fault) -> None:
    try:
        await fault.cleared.wait()
    finally:
        exchange.cut()


def _any_in_force(faults: list[Fault]) -> bool:
    return any(not fault.cleared.is_set() for fault in faults)


def _read(request: web.Request) -> _Exchange:
    """An agent's token names its node."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(request.headers["Authorization"].split(".")[1] + "=="))
    except (LookupError, ValueError):
        claims = {}
    node = dig(claims, "kubernetes.io", "node", "name")
    verb = "WATCH" if request.query.get("watch") in ("true", "1") else request.method
    return _Exchange(request, node, ["agent" if node else "worker", verb, *request.path.split("/")])


def _status(code: int, message: str) -> Json:
    reason = next((status.phrase.replace(" ", "") for status in HTTPStatus if status == code), "")
    return {
        "kind": "Status",
        "apiVersion": "v1",
        "status": "Failure",
        "code": code,
        "reason": reason,
        "message": message,
    }
