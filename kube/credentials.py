"""Where the API server is and how to authenticate. The official client reads the kubeconfig."""

import asyncio
import os
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from kubernetes.aio import config
from kubernetes.aio.client import Configuration

from resources.errors import BadInput
from resources.model import Json
from resources.objects import dig

_TOKEN_LIFETIME = 60
_INLINE_USER_FIELDS = {"token", "client-certificate-data", "client-key-data", "username", "password"}


@dataclass(frozen=True)
class Access:
    server: str
    tls: ssl.SSLContext
    authorization: str | None
    server_name: str | None
    proxy: str | None
    namespace: str


class Credentials:
    """Loads again now and then, because service account tokens and exec plugins' tokens expire."""

    def __init__(self, load: Callable[[Any], Awaitable[Any]], source: str) -> None:
        self._load, self._source = load, source
        self._access: Access | None = None
        self._loaded_at = 0.0
        self._lock = asyncio.Lock()

    async def current(self) -> Access:
        async with self._lock:
            if self._access is None or time.monotonic() - self._loaded_at > _TOKEN_LIFETIME:
                self._access, self._loaded_at = await self._read(), time.monotonic()
            return self._access

    def expire(self) -> None:
        self._loaded_at = float("-inf")

    def unreachable(self, server: str) -> None:
        """Told of each connection that failed."""

    async def _read(self) -> Access:
        found = Configuration()
        try:
            loader = await self._load(found)
            tls = await asyncio.to_thread(_tls_context, found)
        except config.ConfigException as error:
            raise BadInput(f"Cannot use {self._source}: {error}") from None
        except (OSError, ValueError, TypeError, AttributeError, yaml.YAMLError) as error:
            # The error's own text may quote the file, and so a credential.
            raise BadInput(
                f"Cannot use {self._source}: it is not a valid kubeconfig ({type(error).__name__})."
            ) from None
        namespace = dig(loader.current_context, "context", "namespace") if loader else None
        token = await found.get_api_key_with_prefix("BearerToken")
        return Access(found.host, tls, token, found.tls_server_name, found.proxy, namespace or "default")


class WithSpareAddress(Credentials):
    """The same cluster at a second address. Whichever is in use stays in use until a connection to it fails."""

    def __init__(self, usual: Credentials, spare: str) -> None:
        self._usual, self._spare, self._on_spare = usual, spare, False

    async def current(self) -> Access:
        access = await self._usual.current()
        return replace(access, server=self._spare, server_name=None) if self._on_spare else access

    def expire(self) -> None:
        self._usual.expire()

    def unreachable(self, server: str) -> None:
        self._on_spare = server != self._spare


def from_environment(kubeconfig: str | None = None, context: str | None = None) -> Credentials:
    """As kubectl chooses: the given file, then KUBECONFIG, then ~/.kube/config, then the pod's service account."""
    paths = kubeconfig or os.environ.get("KUBECONFIG")
    default = Path.home() / ".kube" / "config"
    if not paths and not default.exists() and "KUBERNETES_SERVICE_HOST" in os.environ:

        async def in_cluster(into: Any) -> None:
            config.load_incluster_config(client_configuration=into, try_refresh_token=False)

        return Credentials(in_cluster, "the pod's service account")
    paths = paths or str(default)
    if not any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep)):
        raise BadInput(f"No kubeconfig at {paths}. Pass --kubeconfig or set KUBECONFIG.")
    return Credentials(lambda into: config.load_kube_config(paths, context, into, persist_config=False), paths)


def from_text(text: bytes, source: str) -> Credentials:
    """A kubeconfig that came from a Secret. It may not run programs or read the worker's own files."""
    try:
        document: Json = yaml.safe_load(text)
        fields = {field for user in document.get("users") or [] for field in user.get("user") or {}}
        clusters = [entry["cluster"] for entry in document["clusters"]]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise BadInput(f"{source} does not hold a kubeconfig.") from None
    refused = fields - _INLINE_USER_FIELDS | {"certificate-authority" for c in clusters if "certificate-authority" in c}
    if refused:
        raise BadInput(f"{source} uses {', '.join(sorted(refused))}. Put the token or certificates inline instead.")
    return Credentials(lambda into: config.load_kube_config_from_dict(document, None, into), source)


def _tls_context(found: Any) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
    # Python 3.13 turned this on, and it refuses the certificates of older kubeadm clusters.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if found.cert_file:
        tls.load_cert_chain(found.cert_file, found.key_file)
    if not found.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    return tls
