"""The worker's and the command's connection to a cluster: raw JSON over the asyncio client of `kubernetes`."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self
from weakref import WeakSet

import aiohttp
from aiohttp_socks import ProxyConnectionError, ProxyConnector, ProxyError, ProxyTimeoutError
from kubernetes.aio.client import ApiClient, Configuration
from multidict import CIMultiDict

from slipway_operator.core.model import Json
from slipway_operator.kube.calls import FIELD_MANAGER, Calls, path_of
from slipway_operator.kube.credentials import Access, Credentials
from slipway_operator.kube.errors import KubeError, from_response

__all__ = ["FIELD_MANAGER", "Kube", "path_of"]

_UNREACHABLE = (aiohttp.ClientError, OSError, EOFError, ProxyConnectionError, ProxyError, ProxyTimeoutError)


class _Clients:
    """The library's clients for one TLS context. Watches have their own, so that they never hold up a request."""

    def __init__(self, access: Access) -> None:
        self.tls = access.tls
        self._pools: list[aiohttp.TCPConnector] = []
        self.responses: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self.for_requests = self._client(access, connections=32)
        self.for_watches = self._client(access, connections=0)

    def _client(self, access: Access, connections: int) -> ApiClient:
        """The pool is ours, because the library's knows no SOCKS and takes a client certificate only from a file."""
        socks = access.proxy if access.proxy and access.proxy.startswith("socks5") else None
        if socks:
            self._pools.append(ProxyConnector.from_url(socks, limit=connections, ssl=self.tls))
        else:
            self._pools.append(aiohttp.TCPConnector(limit=connections, ssl=self.tls))
        configuration = Configuration(
            proxy=None if socks else access.proxy,
            tls_server_name=access.server_name if access.server.startswith("https") else None,
            # With no authority, the library would slowly load all of the system's for a TLS context that is not used.
            ca_cert_data=next(iter(self.tls.get_ca_certs(binary_form=True)), None),
            # With trust_env, aiohttp would read ~/.netrc, and choose a proxy by other rules than kubectl's.
            client_session_kwargs={"connector": self._pools[-1], "trust_env": False},
        )
        return ApiClient(configuration)

    async def close(self) -> None:
        # Closing a pool neither wakes those who read from it nor leaves their timeouts running.
        for response in list(self.responses):
            response.close()
        for each in (self.for_requests, self.for_watches, *self._pools):
            await each.close()


class Kube(Calls):
    """One cluster. No connection may stay silent for more than `silence` seconds."""

    def __init__(self, credentials: Credentials, *, silence: float = 30) -> None:
        self.credentials = credentials
        self.silence = silence
        self._clients: list[_Clients] = []
        """The newest is last."""

    def elsewhere(self, credentials: Credentials) -> "Kube":
        """A client like this one, for another cluster."""
        return Kube(credentials, silence=self.silence)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for clients in list(self._clients):
            await clients.close()

    async def _clients_for(self, access: Access) -> _Clients:
        """New credentials get new connections. The previous ones stay open for the calls that are under way."""
        if not self._clients or self._clients[-1].tls is not access.tls:
            self._clients.append(_Clients(access))
            if len(self._clients) > 2:
                await self._clients.pop(0).close()
        return self._clients[-1]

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
        """Every call goes through here. It yields a successful response unread, to be streamed or read as text."""
        access = await self.credentials.current()
        clients = await self._clients_for(access)
        client = clients.for_watches if "watch" in (params or {}) else clients.for_requests
        # Not the library's param_serialize, which keeps only one of several Impersonate-Group headers.
        sent = CIMultiDict([("User-Agent", "slipway"), *(headers or {}).items(), *access.headers])
        if access.authorization:
            sent["Authorization"] = access.authorization
        query = f"?{client.parameters_to_url_query(params, None)}" if params else ""
        timeout = aiohttp.ClientTimeout(sock_connect=min(10, self.silence), sock_read=self.silence)
        try:
            url = access.server.rstrip("/") + path + query
            answer = await client.call_api(method, url, sent, body, _request_timeout=timeout)
            async with answer.response as response:
                clients.responses.add(response)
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
