"""The worker's and the command's connection to a cluster: any kubeconfig, over aiohttp."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyTimeoutError

from slipway_operator.core.model import Json
from slipway_operator.kube.calls import FIELD_MANAGER, Calls, path_of
from slipway_operator.kube.credentials import Credentials
from slipway_operator.kube.errors import KubeError, from_response

__all__ = ["FIELD_MANAGER", "Kube", "path_of"]

_UNREACHABLE = (aiohttp.ClientError, OSError, EOFError, ProxyConnectionError, ProxyError, ProxyTimeoutError)


class Kube(Calls):
    """One cluster. No connection may stay silent for more than `silence` seconds."""

    def __init__(self, credentials: Credentials, *, silence: float = 30) -> None:
        self.credentials = credentials
        self.silence = silence
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for session in list(self._sessions.values()):
            await session.close()

    def _session(self, socks: str | None, *, watching: bool) -> aiohttp.ClientSession:
        """Watches have a pool of their own, so that they never keep a request from getting a connection."""
        if not self._sessions:
            for watches, limit in ((False, 32), (True, 0)):
                pool = ProxyConnector.from_url(socks, limit=limit) if socks else aiohttp.TCPConnector(limit=limit)
                self._sessions[watches] = aiohttp.ClientSession(connector=pool)
        return self._sessions[watching]

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        params: dict[str, str] | None = None,
        body: Json | None = None,
        headers: dict[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response, for callers that stream it or want text."""
        access = await self.credentials.current()
        sent = {"User-Agent": "slipway", "Content-Type": "application/json", **(headers or {})}
        if access.authorization:
            sent["Authorization"] = access.authorization
        socks = access.proxy if access.proxy and access.proxy.startswith("socks5") else None
        session = self._session(socks, watching="watch" in (params or {}))
        try:
            async with session.request(
                method,
                access.server.rstrip("/") + path,
                params=params,
                data=None if body is None else json.dumps(body),
                headers=[*sent.items(), *access.headers],
                ssl=access.tls,
                server_hostname=access.server_name if access.server.startswith("https") else None,
                proxy=None if socks else access.proxy,
                timeout=aiohttp.ClientTimeout(sock_connect=min(10, self.silence), sock_read=self.silence),
            ) as response:
                if response.status == 401:
                    self.credentials.expire()
                    advice = self.credentials.problem or "Log in again, or renew them."
                    raise KubeError(401, f"Unauthorized: {access.server} refused the credentials. {advice}")
                if response.status >= 400:
                    raise from_response(response.status, await response.read(), path)
                yield response
        except _UNREACHABLE as error:
            route = f" through the proxy {access.proxy.rpartition('@')[2]}" if access.proxy else ""
            raise KubeError(0, f"cannot reach the API server at {access.server}{route}: {_cause(error)}") from None

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: dict[str, str] | None = None,
        body: Json | None = None,
        headers: dict[str, str] | None = None,
    ) -> Json:
        async with self.open(method, path, params=params, body=body, headers=headers) as response:
            answer: Json = json.loads(await response.read())
            return answer

    async def stream(self, path: str, params: dict[str, str]) -> AsyncIterator[bytes]:
        async with self.open("GET", path, params=params) as response:
            async for chunk in response.content.iter_any():
                yield chunk


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return f"{error.status} {error.message}"  # Its own text has the proxy's URL, with any password.
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection was closed"
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    return str(cause) or type(cause).__name__
