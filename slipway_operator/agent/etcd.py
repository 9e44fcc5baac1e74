"""The etcd behind this control plane, through its HTTP gateway, so that the host needs no etcdctl."""

import asyncio
import base64
import hashlib
import json
import os
import ssl
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from slipway_operator.agent import static_pods
from slipway_operator.agent.host import Host
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.etcd import Member
from slipway_operator.core.model import Json
from slipway_operator.core.versions import Version, image_version
from slipway_operator.kube.in_pod import UNREACHABLE, cause_of, exchange, in_thread

MANIFEST = static_pods.manifest_of("etcd")
_DIGEST_BYTES = 32
_TO_ANSWER = 15
_TO_SEND_MORE = 120


class ClientFiles(NamedTuple):
    ca: str
    certificate: str
    key: str


@dataclass(frozen=True)
class Etcd:
    host: Host
    urls: list[str]
    """This node's own member, or the endpoints of an external etcd."""
    credentials: ClientFiles
    image: str = ""
    data_dir: str = ""
    """An external etcd has no image and no data folder."""

    @classmethod
    def on(cls, host: Host, certificates_dir: str) -> Self | None:
        """The static pod here, or else whatever the API server here uses."""
        if not host.path(MANIFEST).exists():
            return cls.external(host)
        pod = static_pods.read(host, MANIFEST)
        flags = static_pods.last_flags(pod)
        if not (url := flags.get("--advertise-client-urls", "").partition(",")[0]):
            raise ActionFailed(f"{MANIFEST} has no --advertise-client-urls=")
        names = ("ca.crt", "healthcheck-client.crt", "healthcheck-client.key")
        credentials = ClientFiles(*(f"{certificates_dir}/etcd/{name}" for name in names))
        image = pod["spec"]["containers"][0]["image"]
        return cls(host, [url], credentials, image, flags.get("--data-dir", "/var/lib/etcd"))

    @classmethod
    def external(cls, host: Host) -> Self | None:
        """Reads the API server's manifest, since Kubespray sets files there that the ClusterConfiguration omits."""
        flags = static_pods.last_flags(static_pods.read(host, static_pods.manifest_of("kube-apiserver")))
        urls = [url.strip().rstrip("/") for url in flags.get("--etcd-servers", "").split(",") if url.strip()]
        credentials = ClientFiles(*(flags.get(f"--etcd-{name}file", "") for name in ("ca", "cert", "key")))
        return cls(host, urls, credentials) if urls else None

    @property
    def version(self) -> Version | None:
        """The version in the manifest's image tag."""
        return image_version(self.image)

    async def running_version(self) -> str:
        return str((await self._ask("GET", self.urls[0], "/version"))["etcdserver"])

    def data_size(self) -> int:
        total = 0
        for file in self.host.path(self.data_dir).rglob("*") if self.data_dir else ():
            with suppress(FileNotFoundError):
                total += file.stat().st_size if file.is_file() else 0
        return total

    async def snapshot_size(self) -> int:
        return int((await self._ask_any("/v3/maintenance/status")).get("dbSize", 0))

    async def member_list(self) -> list[Json]:
        return list((await self._ask_any("/v3/cluster/member/list"))["members"])

    async def members(self) -> list[Member]:
        """The members and their health. If the gateway does not list them, each known address counts as one."""
        try:
            listed = await self.member_list()
        except ActionFailed:
            listed = [{"clientURLs": [url]} for url in self.urls]

        async def look_at(entry: Json) -> Member:
            url = entry.get("clientURLs", [""])[0]
            ailment = await self.ailment(url) if url else "it has never started"
            return Member(name=entry.get("name") or entry.get("ID", ""), url=url, ailment=ailment)

        return await asyncio.gather(*map(look_at, listed))

    async def ailment(self, url: str) -> str:
        """Empty for a member that has no alarm, and can serve a read that a quorum has confirmed."""
        try:
            health = await self._ask("GET", url, "/health")
        except ActionFailed as error:
            return str(error)
        return "" if health.get("health") == "true" else f"{url} reports {health.get('reason') or 'bad health'}"

    async def snapshot(self, into: Path) -> None:
        """An external etcd's snapshot comes from a healthy member, since one that is cut off would give old data."""
        ailment = ""
        for url in self.urls:
            if not (ailment := await self.ailment(url)) or self.image:
                return await in_thread(lambda: self._save_snapshot(url, into))  # noqa: B023
        raise ActionFailed(f"no member of etcd can give a snapshot: {ailment}")

    def _save_snapshot(self, url: str, into: Path) -> None:
        """etcd ends the stream with the SHA-256 of all before it, which a restore checks as well."""
        checksum = hashlib.sha256()
        tail = b""
        with into.open("wb") as file:
            for line in self._lines("POST", url, "/v3/maintenance/snapshot", _TO_SEND_MORE):
                message = json.loads(line)
                if "result" not in message:
                    raise ActionFailed(f"etcd broke off the snapshot: {message.get('error')}")
                blob = base64.b64decode(message["result"].get("blob", ""))
                file.write(blob)
                tail += blob
                checksum.update(tail[:-_DIGEST_BYTES])
                tail = tail[-_DIGEST_BYTES:]
            file.flush()
            os.fsync(file.fileno())
        if checksum.digest() != tail:
            raise ActionFailed("the etcd snapshot does not match its own checksum")

    async def _ask_any(self, path: str) -> Json:
        for url in self.urls[:-1]:
            with suppress(ActionFailed):
                return await self._ask("POST", url, path)
        return await self._ask("POST", self.urls[-1], path)

    async def _ask(self, method: str, url: str, path: str) -> Json:
        text = await in_thread(lambda: b"".join(self._lines(method, url, path, _TO_ANSWER)))
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError):
            raise ActionFailed(f"what answers at {url} is not etcd") from None

    def _lines(self, method: str, url: str, path: str, silence: float) -> Iterator[bytes]:
        if not url.startswith(("http://", "https://")):
            raise ActionFailed(f"Slipway cannot reach etcd at {url}, which is not an HTTP address")
        tls = self._tls() if url.startswith("https") else None
        body = b"{}" if method == "POST" else None
        try:
            with exchange(
                method,
                url + path,
                connect_within=_TO_ANSWER,
                silence=silence,
                tls=tls,
                body=body,
                headers={"Content-Type": "application/json"},
            ) as response:
                # A member in bad health gives its reason with a 503.
                if response.status >= 300 and (path, response.status) != ("/health", 503):
                    raise ActionFailed(f"etcd does not answer at {url}: HTTP {response.status} {response.reason}")
                yield from response
        except UNREACHABLE as error:
            raise ActionFailed(f"etcd does not answer at {url}: {cause_of(error)}") from None

    def _tls(self) -> ssl.SSLContext:
        ca, certificate, key = self.credentials
        # Not the default context, whose strict checks refuse certificates that older kubeadm issued.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_verify_locations(self.host.path(ca))
            if certificate:
                context.load_cert_chain(self.host.path(certificate), self.host.path(key))
        except OSError as error:
            raise ActionFailed(f"cannot load etcd's credentials, {', '.join(self.credentials)}: {error}") from None
        return context
