"""Reads kubeconfigs by kubectl's rules. No refusal quotes a file, which holds credentials.

The loader in `kubernetes` would drop `as:` and act as the administrator, and goes on after a failed exec plugin.
"""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import yaml
from pydantic import ConfigDict, Field, model_validator

from slipway_operator.core.documents import Budget, TooBig
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.kube.in_pod import SERVICE_ACCOUNT, own_server
from slipway_operator.kube.proxies import checked_proxy, proxy_from_environment

_SECTIONS = ("cluster", "user", "context")
_REACH_OUTSIDE = {"certificate-authority", "client-certificate", "client-key", "tokenFile", "exec", "auth-provider"}


class _Fields(Model):
    """A part of a kubeconfig. As for kubectl, a null field is absent. The repr is empty, to hide credentials."""

    model_config = ConfigDict(hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return []


class _Dashed(_Fields):
    model_config = ConfigDict(alias_generator=lambda name: name.replace("_", "-"))


class _Extension(_Fields):
    name: str = ""
    extension: Any = None


class ClusterEntry(_Dashed):
    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: list[_Extension] = []


class _Variable(_Fields):
    name: Annotated[str, Field(min_length=1)]
    value: str = ""


class ExecPlugin(_Fields):
    command: Annotated[str, Field(min_length=1)]
    args: list[str] = []
    env: list[_Variable] = []
    api_version: Literal["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"]
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["", "Never", "IfAvailable", "Always"] = ""


class _AuthProvider(_Fields):
    name: str = ""
    config: dict[str, str] = {}


class UserEntry(_Dashed):
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    token: str = ""
    token_file: str = Field(default="", alias="tokenFile")
    username: str = ""
    password: str = ""
    as_user: str = Field(default="", alias="as")
    as_uid: str = ""
    as_groups: list[str] = []
    as_user_extra: dict[str, list[str]] = {}
    auth_provider: _AuthProvider | None = None
    exec: ExecPlugin | None = None

    @property
    def has_own_credentials(self) -> bool:
        """kubectl runs an exec plugin only for a user without any."""
        return bool(self.token or self.token_file or self.username or self.client_certificate_data)


class _ContextEntry(_Fields):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class ChosenContext(Model):
    """One context and all that it names. Certificates are inline, and other paths are absolute."""

    context: str
    """Empty for a pod's service account."""
    cluster_name: str
    namespace: str
    proxy: str = Field(default="", repr=False)
    cluster: ClusterEntry
    user: UserEntry

    def __str__(self) -> str:
        who = f"context {self.context}" if self.context else "the pod's service account"
        who += f", as {self.user.as_user}" if self.user.as_user else ""
        return f"{self.cluster_name} ({self.cluster.server}), {who}"

    def is_same_cluster(self, other: Self) -> bool:
        """Whether both have the same address and share a certificate authority.

        Tunnels give many clusters one address. One shared authority is enough, since a rotation adds a second.
        """
        ours, theirs = (each.cluster for each in (self, other))
        routes = {(each.server.rstrip("/"), each.tls_server_name, each.proxy_url) for each in (ours, theirs)}
        return len(routes) == 1 and bool(_authorities(ours) & _authorities(theirs))


def _authorities(cluster: ClusterEntry) -> set[bytes]:
    bundle = b"".join(base64.b64decode(cluster.certificate_authority_data).split())
    return set(bundle.split(b"-----BEGINCERTIFICATE-----")[1:]) or {b""}


def from_files(paths: Sequence[str], context: str | None) -> ChosenContext:
    """The first file to set a name, or the current context, wins. A missing file counts as empty."""
    merged = _Merged()
    for path in filter(os.path.exists, paths):
        merged.add(_read(path, "the file"), Path(path).absolute().parent, f"{path}: " if len(paths) > 1 else "")
    return merged.choose(context)


def from_secret(text: bytes) -> ChosenContext:
    merged = _Merged()
    merged.add(text, None)
    return merged.choose(None)


def from_pod() -> ChosenContext:
    """The pod's own API server is reached directly, even where a proxy is set for downloads and webhooks."""
    cluster = ClusterEntry.model_validate(
        {
            "server": own_server(),
            "certificate-authority-data": _inline("certificate-authority", "ca.crt", "", SERVICE_ACCOUNT),
        }
    )
    user = UserEntry.model_validate({"tokenFile": str(SERVICE_ACCOUNT / "token")})
    namespace = os.environ.get("POD_NAMESPACE") or _read(SERVICE_ACCOUNT / "namespace", "namespace").decode().strip()
    return ChosenContext(context="", cluster_name="in-cluster", namespace=namespace, cluster=cluster, user=user)


class _Merged:
    """The entries of several kubeconfigs, each with the folder that its relative paths start from."""

    def __init__(self) -> None:
        self._current = ""
        self._entries: dict[str, dict[str, tuple[object, Path | None]]] = {section: {} for section in _SECTIONS}

    def add(self, text: bytes, folder: Path | None, place: str = "") -> None:
        """Without a folder, the text is a Secret's, and may name no file and no program."""
        try:
            Budget().spend_on_yaml(text)
            document: Json = yaml.load(text, yaml.CSafeLoader) or {}
            self._current = self._current or str(document.get("current-context") or "")
            for section in _SECTIONS:
                listed = document.get(f"{section}s") or []
                named = {str(entry.get("name") or ""): (entry.get(section) or {}, folder) for entry in listed}
                if len(named) < len(listed):
                    raise BadInput(f"{place}two of its {section}s have one name. Remove or rename one.")
                self._entries[section] = named | self._entries[section]
        except TooBig as error:
            raise BadInput(f"{place}{error}.") from None
        except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
            line = f" (line {mark.line + 1})" if (mark := getattr(error, "problem_mark", None)) else ""
            raise BadInput(f"{place}it does not hold a kubeconfig{line}.") from None

    def choose(self, name: str | None) -> ChosenContext:
        if not (name := name or self._current):
            raise BadInput("it sets no current-context. Pass --context, or run: kubectl config use-context NAME")
        context = parse(_ContextEntry, self._entry("context", name)[0], at=f"contexts[{name}]")
        cluster = self._cluster(context.cluster)
        secure = cluster.server.startswith("https://")
        if secure and not context.user:
            raise BadInput(f"the context {name} names no user. Slipway never acts as system:anonymous.")
        return ChosenContext(
            context=name,
            cluster_name=context.cluster,
            namespace=context.namespace or "default",
            proxy=cluster.proxy_url or proxy_from_environment(cluster.server, os.environ),
            cluster=cluster,
            user=self._user(context.user, secure=secure) if context.user else UserEntry(),
        )

    def _entry(self, section: str, name: str) -> tuple[object, Path]:
        known = self._entries[section]
        if name not in known:
            raise BadInput(f"it has no {section} named {name!r}.{did_you_mean(name, known)}")
        fields, folder = known[name]
        if folder is None and isinstance(fields, dict):
            refused = sorted(field for field in _REACH_OUTSIDE if fields.get(field))
            if refused:
                raise BadInput(f"it uses {', '.join(refused)}. Put the token or certificates inline instead.")
        return fields, folder or Path()

    def _cluster(self, name: str) -> ClusterEntry:
        at = f"clusters[{name}]"
        fields, folder = self._entry("cluster", name)
        cluster = parse(ClusterEntry, fields, at=at)
        if not _is_server(cluster.server):
            raise BadInput(f"{at}.server: should be an address such as https://host:6443.")
        field = f"{at}.certificate-authority"
        authority = _inline(field, cluster.certificate_authority, cluster.certificate_authority_data, folder)
        if authority and cluster.insecure_skip_tls_verify:
            raise BadInput(f"{field} and insecure-skip-tls-verify contradict each other. Remove one.")
        proxy = cluster.proxy_url and checked_proxy(cluster.proxy_url, f"{at}.proxy-url")
        return cluster.but(certificate_authority="", certificate_authority_data=authority, proxy_url=proxy)

    def _user(self, name: str, *, secure: bool) -> UserEntry:
        at = f"users[{name}]"
        fields, folder = self._entry("user", name)
        user = parse(UserEntry, fields, at=at)
        if (user.as_uid or user.as_groups or user.as_user_extra) and not user.as_user:
            raise BadInput(f"{at}: as-uid, as-groups and as-user-extra need a user to impersonate. Add `as`.")
        if not secure:
            # Like kubectl, send no credentials in the clear. What answers there, such as `kubectl proxy`, adds its own.
            return UserEntry().but(**{field: value for field, value in user if field.startswith("as_")})
        user = _with_certificate(user, at, folder)
        if user.auth_provider:
            user = user.but(token=user.token or _id_token(user.auth_provider, user, at))
        if (user.token or user.token_file) and (user.username or user.password):
            raise BadInput(f"{at} has both a token and a username or password. Remove one.")
        if not (user.has_own_credentials or user.exec):
            raise BadInput(
                f"{at} has no token, tokenFile, client-certificate, username or exec. "
                "Slipway never acts as system:anonymous."
            )
        plugin = user.exec and _located(user.exec, at, folder)
        return user.but(
            token_file=user.token_file and str(folder / user.token_file),
            exec=None if user.has_own_credentials else plugin,
        )


def _is_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return url.startswith(("https://", "http://")) and bool(parts.hostname) and parts.port != 0 and "@" not in url
    except ValueError:
        return False


def _with_certificate(user: UserEntry, at: str, folder: Path) -> UserEntry:
    certificate = _inline(f"{at}.client-certificate", user.client_certificate, user.client_certificate_data, folder)
    key = certificate and _inline(f"{at}.client-key", user.client_key, user.client_key_data, folder)
    if certificate and not key:
        raise BadInput(f"{at} has a client certificate without its key. Add client-key or client-key-data.")
    return user.but(client_certificate="", client_certificate_data=certificate, client_key="", client_key_data=key)


def _id_token(provider: _AuthProvider, user: UserEntry, at: str) -> str:
    """The OIDC token in the file. Slipway does not renew it, since that would use up kubectl's refresh token."""
    if user.exec:
        raise BadInput(f"{at} has both auth-provider and exec. Remove auth-provider.")
    if provider.name != "oidc":
        raise BadInput(f"{at}.auth-provider: {provider.name} is not supported. Use its exec plugin instead.")
    if not provider.config.get("id-token"):
        raise BadInput(f"{at}.auth-provider has no id-token. Run any kubectl command to get one, or use exec.")
    return provider.config["id-token"]


def _located(plugin: ExecPlugin, at: str, folder: Path) -> ExecPlugin:
    if not plugin.interactive_mode and plugin.api_version.endswith("/v1"):
        raise BadInput(f"{at}.exec.interactiveMode: this field is required. Add Never, IfAvailable or Always.")
    return plugin.but(command=str(folder / plugin.command)) if os.sep in plugin.command else plugin


def _inline(field: str, path: str, data: str, folder: Path) -> str:
    """The content in base64, whether the kubeconfig gives it as a file's path or in the field's -data form."""
    if path and data:
        raise BadInput(f"{field} and its -data are both set. Remove one.")
    try:
        content = _read(folder / path, field) if path else base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise BadInput(f"{field}-data: should be base64.") from None
    if path and not content:
        raise BadInput(f"{field}: {folder / path} is empty.")
    return base64.b64encode(content).decode()


def _read(path: str | Path, field: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise BadInput(f"{field}: cannot read {path}: {error.strerror}.") from None
