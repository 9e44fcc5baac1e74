"""The agent's connection to the API server: a pod's service account, over the standard library."""

import asyncio
import json
import os
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from pathlib import Path
from threading import Thread
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.kube.calls import Calls
from slipway_operator.kube.errors import KubeError, from_response

T = TypeVar("T")

UNREACHABLE = (OSError, HTTPException)
SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


async def in_thread(call: Callable[[], T]) -> T:
    """Runs a blocking call in a thread of its own.

    In asyncio's pool, a call to a silent server would hold up the journal's writes and the process's exit.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(call())
            except Exception as error:
                outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)


@contextmanager
def exchange(
    method: str,
    url: str,
    *,
    connect_within: float,
    silence: float,
    tls: ssl.SSLContext | None = None,
    body: bytes | None = None,
    headers: Mapping[str, str] | None = None,
) -> Iterator[HTTPResponse]:
    """One request on a connection of its own. It uses no proxy and follows no redirect."""
    parts = urlsplit(url)
    connection = (
        HTTPSConnection(parts.netloc, timeout=connect_within, context=tls)
        if parts.scheme == "https"
        else HTTPConnection(parts.netloc, timeout=connect_within)
    )
    with closing(connection):
        connection.connect()
        connection.sock.settimeout(silence)
        connection.request(method, f"{parts.path}?{parts.query}".removesuffix("?"), body, dict(headers or {}))
        with connection.getresponse() as response:
            yield response


def cause_of(error: object) -> str:
    return str(error) or type(error).__name__


def own_server() -> str:
    """The API server's address, as the kubelet gives it to every pod."""
    if not (host := os.environ.get("KUBERNETES_SERVICE_HOST")):
        raise BadInput("KUBERNETES_SERVICE_HOST is not set, so this is not a pod.")
    return f"https://{f'[{host}]' if ':' in host else host}:{os.environ.get('KUBERNETES_SERVICE_PORT', '443')}"


class PodKube(Calls):
    """The agent's client. It uses one of the servers until a connection to it fails, and then the next.

    The kubelet rotates the token and the authority, so both are read for each request.
    """

    def __init__(self, servers: list[str], account: Path = SERVICE_ACCOUNT, *, silence: float) -> None:
        self.silence = silence
        self._servers = servers
        self._server = servers[0]
        self._account = account
        try:
            self._credentials()
        except KubeError as error:
            raise BadInput(str(error)) from None

    async def request(
        self,
        method: str,
        path: str,
        *,
        params: dict[str, str] | None = None,
        body: Json | None = None,
        headers: dict[str, str] | None = None,
    ) -> Json:
        chunks = self._send(method, path, params or {}, body, headers or {})
        answer: Json = json.loads(await in_thread(lambda: b"".join(chunks)))
        return answer

    async def stream(self, path: str, params: dict[str, str]) -> AsyncIterator[bytes]:
        chunks = self._send("GET", path, params, None, {})
        while chunk := await in_thread(lambda: next(chunks, b"")):
            yield chunk

    def _send(
        self, method: str, path: str, params: dict[str, str], body: Json | None, headers: dict[str, str]
    ) -> Iterator[bytes]:
        server = self._server
        tls, token = self._credentials()
        usual = {"User-Agent": "slipway", "Content-Type": "application/json", "Authorization": f"Bearer {token}"}
        try:
            with exchange(
                method,
                f"{server.rstrip('/')}{path}?{urlencode(params)}",
                connect_within=min(10, self.silence),
                silence=self.silence,
                tls=tls,
                body=None if body is None else json.dumps(body).encode(),
                headers=usual | headers,
            ) as response:
                if response.status >= 300:
                    raise from_response(response.status, response.read(), path)
                while chunk := response.read1():
                    yield chunk
                if response.length:
                    raise ConnectionError("the connection was closed")
        except UNREACHABLE as error:
            self._server = self._servers[(self._servers.index(server) + 1) % len(self._servers)]
            raise KubeError(0, f"cannot reach the API server at {server}: {cause_of(error)}") from None

    def _credentials(self) -> tuple[ssl.SSLContext, str]:
        # Not the default context: from Python 3.13 it refuses authorities that Kubernetes accepts.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        try:
            tls.load_verify_locations(self._account / "ca.crt")
            return tls, (self._account / "token").read_text().strip()
        except OSError as error:
            raise KubeError(401, f"Cannot use the service account in {self._account}: {error}") from None
