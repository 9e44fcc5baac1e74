"""Where the API server is and how to authenticate. The cluster is chosen once, and only the credentials are renewed."""

import asyncio
import base64
import json
import os
import ssl
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import quote

import structlog
from pydantic import AwareDatetime, Field, ValidationError

from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json, Model
from slipway_operator.kube import kubeconfig
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.kubeconfig import ChosenContext, ClusterEntry, ExecPlugin, UserEntry

log = structlog.get_logger()

_EXTENSION = "client.authentication.k8s.io/exec"
_PLUGIN_SECONDS = 120
"""How long an exec plugin may take when it has no terminal, and so cannot be waiting for a person."""
_RELOAD_SECONDS = 60
_RETRY_SECONDS = 5


class _Issued(Model):
    """A token or a client certificate, from an exec plugin or from the kubeconfig itself."""

    token: str = Field(default="", repr=False)
    client_certificate_data: str = ""
    client_key_data: str = Field(default="", repr=False)
    expiration_timestamp: AwareDatetime | None = None

    @property
    def has_expired(self) -> bool:
        return self.expiration_timestamp is not None and self.expiration_timestamp <= datetime.now(UTC)


class _ExecCredential(Model):
    api_version: str
    kind: str
    status: _Issued


async def _run_plugin(plugin: ExecPlugin, cluster: ClusterEntry) -> _Issued:
    name = f"the exec plugin {plugin.command}"
    interactive = plugin.interactive_mode != "Never" and os.isatty(0)
    if plugin.interactive_mode == "Always" and not interactive:
        raise BadInput(f"{name} has interactiveMode Always, and standard input is not a terminal.")
    spec = {"interactive": interactive, **({"cluster": _cluster_info(cluster)} if plugin.provide_cluster_info else {})}
    request = json.dumps({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec}, default=str)
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command,
            *plugin.args,
            env=os.environ | {each.name: each.value for each in plugin.env} | {"KUBERNETES_EXEC_INFO": request},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
        )
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise BadInput(f"cannot start {name}: {cause}.\n{plugin.install_hint}".strip()) from None
    try:
        async with asyncio.timeout(None if interactive else _PLUGIN_SECONDS):
            output, _ = await process.communicate()
    except TimeoutError:
        raise BadInput(f"{name} did not answer within {_PLUGIN_SECONDS} seconds.") from None
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise BadInput(f"{name} failed with exit code {process.returncode}.")
    return _read_output(output, plugin.api_version, name)


def _read_output(output: bytes, api_version: str, name: str) -> _Issued:
    try:
        answer = _ExecCredential.model_validate_json(output)
    except ValidationError:
        raise BadInput(f"{name} did not print an ExecCredential with a status.") from None
    if (answer.api_version, answer.kind) != (api_version, "ExecCredential"):
        raise BadInput(f"{name} did not print an ExecCredential of the apiVersion {api_version}.")
    issued = answer.status
    if bool(issued.client_certificate_data) != bool(issued.client_key_data):
        raise BadInput(f"{name} gave only one of clientCertificateData and clientKeyData.")
    if not (issued.token.strip() or issued.client_certificate_data):
        raise BadInput(f"{name} gave neither a token nor a client certificate.")
    return issued


def _cluster_info(cluster: ClusterEntry) -> Json:
    config = next((each.extension for each in cluster.extensions if each.name == _EXTENSION), None)
    return cluster.but(extensions=[]).wire() | {"config": config}


@dataclass(frozen=True)
class Access:
    """All that a request needs to reach the API server and be recognised."""

    server: str
    tls: ssl.SSLContext
    authorization: str | None
    server_name: str | None
    proxy: str | None
    namespace: str
    headers: tuple[tuple[str, str], ...] = ()


class Handover(Model):
    """All that a child process needs to act on the same cluster. It holds credentials: send it through a pipe."""

    choice: ChosenContext
    source: str
    paths: tuple[str, ...] = ()
    """The kubeconfigs in which to look for newer credentials."""


class Credentials:
    """Renews itself every minute, on expiry and after a 401. If that fails, the last good credentials stay in use."""

    problem = ""
    """Why the last renewal failed."""

    def __init__(self, start: Handover) -> None:
        self.choice = start.choice
        self._source = start.source
        self._paths = start.paths
        self._access: Access | None = None
        self._issued = _Issued()
        self._refused = False
        self._offered: ChosenContext | None = None
        self._due = time.monotonic() + _RELOAD_SECONDS
        self._lock = asyncio.Lock()

    def handover(self) -> Handover:
        return Handover(choice=self.choice, source=self._source, paths=self._paths)

    async def current(self) -> Access:
        async with self._lock:
            if self._offered:
                self.choice = self._offered
                self._offered = None
                self._access = None
            if self._access is None:
                try:
                    self._access = await self._log_in(self.choice)
                except BadInput as error:
                    # Not BadInput: a plugin or a token file may work at the next try.
                    raise KubeError(401, f"Cannot use {self._source}: {error}") from None
            elif time.monotonic() > self._due or (not self.problem and (self._refused or self._issued.has_expired)):
                await self._renew()
            return self._access

    def switch_to(self, other: "Credentials") -> bool:
        """From the next call on, log in as `other` does. False, and no change, if that leads anywhere else."""
        is_same_place = other.choice.but(user=self.choice.user) == self.choice
        if is_same_place:
            self._offered = other.choice
        return is_same_place

    def expire(self) -> None:
        """The API server has refused the credentials, so the next call renews them."""
        self._refused = True

    async def _renew(self) -> None:
        problem = ""
        fresh = None
        try:
            fresh = await asyncio.to_thread(self._reload)
            self._access = await self._log_in(fresh)
        except BadInput as error:
            problem = f"Cannot renew the credentials from {self._source}: {error}"
            if fresh != self.choice:
                with suppress(BadInput):  # The last good kubeconfig's plugin or token file may still work.
                    self._access = await self._log_in(self.choice)
        if problem and problem != self.problem:
            log.warning("keeping the last good credentials", cause=problem)
        self.problem = problem
        self._due = time.monotonic() + (_RETRY_SECONDS if problem else _RELOAD_SECONDS)

    def _reload(self) -> ChosenContext:
        if not self._paths:
            return self.choice
        fresh = kubeconfig.from_files(self._paths, self.choice.context)
        if not fresh.is_same_cluster(self.choice):
            raise BadInput(f"the context {fresh.context} now names another cluster. Restart Slipway to use that one.")
        return fresh

    async def _log_in(self, choice: ChosenContext) -> Access:
        """Gets a token or certificate for the context. If any step fails, the previous ones stay in place."""
        cluster = choice.cluster
        user = choice.user
        issued = self._issued
        unchanged = self._access is not None and choice == self.choice
        if not user.exec:
            certificate, key = map(_decoded, (user.client_certificate_data, user.client_key_data))
            issued = _Issued(token=_token(user), client_certificate_data=certificate, client_key_data=key)
        elif not unchanged or self._refused or issued.has_expired:
            issued = await _run_plugin(user.exec, cluster)
        # Kube opens new connections for a new TLS context, so the old context is kept where it can be.
        if self._access and unchanged and issued.client_certificate_data == self._issued.client_certificate_data:
            tls = self._access.tls
        else:
            tls = await asyncio.to_thread(_tls_context, choice, issued)
        authorization = _authorization(user, issued)
        headers = _headers(choice)
        if not all(value.isprintable() for value in (authorization or "", *(value for _, value in headers))):
            raise BadInput("the token or an impersonated name holds a line break or another control character.")
        self.choice = choice
        self._issued = issued
        self._refused = False
        return Access(
            server=cluster.server,
            tls=tls,
            authorization=authorization,
            server_name=cluster.tls_server_name or None,
            proxy=choice.proxy or None,
            namespace=choice.namespace,
            headers=headers,
        )


def from_environment(files: str | None = None, context: str | None = None) -> Credentials:
    """As kubectl: the flag, then KUBECONFIG, then ~/.kube/config, then the pod's service account."""
    named = files or os.environ.get("KUBECONFIG")
    source = named or str(Path.home() / ".kube" / "config")
    paths = tuple(str(Path(path).expanduser().absolute()) for path in source.split(os.pathsep) if path)
    found = any(map(os.path.exists, paths))
    if not found and (named or context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        raise BadInput(f"No kubeconfig at {source}. Pass --kubeconfig or set KUBECONFIG.")
    source = source if found else "the pod's service account"
    try:
        choice = kubeconfig.from_files(paths, context) if found else kubeconfig.from_pod()
    except BadInput as error:
        raise BadInput(f"Cannot use {source}: {error}") from None
    # A pipe, as in --kubeconfig <(...), can be read only once.
    return Credentials(Handover(choice=choice, source=source, paths=paths if any(map(os.path.isfile, paths)) else ()))


def from_text(text: bytes, source: str) -> Credentials:
    """A kubeconfig that came from a Secret. It may not run programs or read the worker's own files."""
    try:
        choice = kubeconfig.from_secret(text)
    except BadInput as error:
        raise BadInput(f"Cannot use {source}: {error}") from None
    return Credentials(Handover(choice=choice, source=source))


def _decoded(data: str) -> str:
    return base64.b64decode(data).decode("ascii", "ignore")


def _token(user: UserEntry) -> str:
    """A file wins over the token beside it, since only a file can be rotated."""
    if not user.token_file:
        return user.token
    try:
        token = Path(user.token_file).read_text(errors="replace").strip()
        fault = "it is empty"
    except OSError as error:
        token = ""
        fault = str(error.strerror)
    if not (token or user.token):
        raise BadInput(f"tokenFile: cannot read {user.token_file}: {fault}.")
    return token or user.token


def _authorization(user: UserEntry, issued: _Issued) -> str | None:
    if user.username:
        return "Basic " + base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
    if issued.token and not issued.token.strip():
        raise BadInput("the token is blank.")
    return f"Bearer {issued.token.strip()}" if issued.token else None


def _headers(choice: ChosenContext) -> tuple[tuple[str, str], ...]:
    user = choice.user
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers = [(name, value) for name, value in headers if value]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    headers += [("Accept-Encoding", "identity")] if choice.cluster.disable_compression else []
    return tuple(headers)


class _NamedContext(ssl.SSLContext):
    """A TLS context that holds the kubeconfig's tls-server-name, which aiohttp-socks drops from a request."""

    expected = ""

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        if self.expected:
            options["server_hostname"] = self.expected
        return super().wrap_bio(*args, **options)


def _tls_context(choice: ChosenContext, issued: _Issued) -> ssl.SSLContext:
    cluster = choice.cluster
    tls = _NamedContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.expected = cluster.tls_server_name if choice.proxy.startswith("socks5") else ""
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Go, too, trusts an intermediate that is given as the authority.
    if cluster.insecure_skip_tls_verify:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    elif cluster.certificate_authority_data:
        try:
            tls.load_verify_locations(cadata=_decoded(cluster.certificate_authority_data))
        except (ssl.SSLError, ValueError):
            raise BadInput("certificate-authority: should hold certificates in PEM.") from None
    else:
        tls.load_default_certs()
    if issued.client_certificate_data:
        try:
            with NamedTemporaryFile("w") as file:  # The ssl module takes a key only from a file.
                print(issued.client_certificate_data, issued.client_key_data, sep="\n", file=file, flush=True)
                tls.load_cert_chain(file.name, password="")
        except ssl.SSLError:
            raise BadInput("client-certificate and client-key: should be a matching pair in PEM.") from None
    return tls
