"""Each host's SSH key, remembered on first use in a ConfigMap of its own.

The ConfigMap has no owner, so it outlasts its Role. Of two playbooks that meet a host at once, only one can create it.
"""

import asyncio
import base64
import hashlib
import json
import re
import time

from slipway_operator.activities.dataplane.playbooks import KeyRefusal
from slipway_operator.activities.dataplane.ssh_wrapper import known_name
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, digest
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError

HOST_KEY_LABEL = "slipway.dev/host-key"
_CERTIFICATE = "-cert-v01@openssh.com"
_PATIENCE_SECONDS = 60
"""How long a check outwaits trouble with Kubernetes. By default, sshd gives a client twice that to log in."""


def record_of(host: str, namespace: str) -> Ref:
    readable = "-".join(re.findall(r"[a-z0-9]+", host))[:60].rstrip("-")
    return Ref(kind=CONFIG_MAP, name=f"host-key-{readable}-{digest(host, 8)}", namespace=namespace)


def name_at(address: str) -> str:
    """What ssh calls the host at `HOST:PORT`, unless its configuration says otherwise."""
    host, _, port = address.rpartition(":")
    return known_name(host, port)


def fingerprint_of(key: str) -> str:
    """As `ssh-keygen -l` prints it."""
    return "SHA256:" + base64.b64encode(hashlib.sha256(base64.b64decode(key.split()[1])).digest()).decode().rstrip("=")


def plain(key: str) -> str:
    """The key within a host certificate, which stays the same when the certificate is renewed."""
    kind, encoded = key.split()
    if not kind.endswith(_CERTIFICATE):
        return key
    kind = kind.removesuffix(_CERTIFICATE)
    blob = base64.b64decode(encoded)
    # Each field begins with its length. The key's own fields follow the type and a nonce.
    ends = [0]
    for _ in range(2 + {"ssh-ed25519": 1, "ssh-dss": 4}.get(kind, 2)):
        ends.append(ends[-1] + 4 + int.from_bytes(blob[ends[-1] : ends[-1] + 4], "big"))
    return (
        f"{kind} {base64.b64encode(len(kind).to_bytes(4, 'big') + kind.encode() + blob[ends[2] : ends[-1]]).decode()}"
    )


async def forget(kube: Kube, address: str, namespace: str) -> bool:
    """Makes the next use a first use. Returns whether a key was remembered."""
    record = await kube.read(record_of(name_at(address), namespace))
    if not record or not dig(record, "data", "fingerprint"):
        return False
    await kube.patch(CONFIG_MAP, record, {"data": {"fingerprint": None, "key": None}})
    return True


class HostKeys:
    """Judges the keys that hosts show to one playbook. `addresses` are by the hosts' names in the inventory."""

    def __init__(self, kube: Kube, namespace: str, addresses: dict[str, str]) -> None:
        self._kube = kube
        self._namespace = namespace
        self._nodes = {name_at(address): node for node, address in addresses.items()}
        self._trusted: dict[str, str] = {}
        self.refusals: dict[str, KeyRefusal] = {}

    async def judge(self, host: str, shown: str) -> str | None:
        """The key to trust, or None. Before the host has shown one, this tells ssh which type of key to ask for."""
        shown = shown and plain(shown)
        if (trusted := self._trusted.get(host)) and shown in ("", trusted):
            return trusted
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return await (self._check(host, shown) if shown else self._recall(host))
            except (KubeError, BadInput) as error:
                if time.monotonic() > give_up:
                    cause = f"the SSH host key of {self._describe(host)} could not be checked: {str(error)[:300]}"
                    self.refusals[host] = KeyRefusal(cause=cause)
                    return None
                await asyncio.sleep(1)

    async def _recall(self, host: str) -> str:
        return str(dig(await self._kube.read(record_of(host, self._namespace)), "data", "key", default=""))

    async def _check(self, host: str, shown: str) -> str | None:
        """The fingerprint decides, so a person accepts one particular key by writing its fingerprint."""
        ref = record_of(host, self._namespace)
        new = fingerprint_of(shown)
        content = {"data": {"host": host, "fingerprint": new, "key": shown}}

        def remember(record: Json) -> Json:
            return content if dig(record, "data", "fingerprint", default="") in ("", new) else {}

        first = CONFIG_MAP.new(ref.name, ref.namespace, labels={HOST_KEY_LABEL: "true"}) | content
        record = await self._kube.read(ref) or await self._kube.ensure(CONFIG_MAP, first)
        old = dig(await self._kube.edit(ref, remember, known=record), "data", "fingerprint")
        if old == new:
            self.refusals.pop(host, None)
            self._trusted[host] = shown
            return shown
        self.refusals[host] = KeyRefusal(
            cause=f"the SSH host key of {self._describe(host)} changed from {old} to {new}, and was refused",
            command=f"kubectl patch {ref.argument} -p '{json.dumps({'data': {'fingerprint': new}})}'",
        )
        return None

    def _describe(self, host: str) -> str:
        node = self._nodes.get(host, host)
        return host if node == host else f"{node} ({host})"
