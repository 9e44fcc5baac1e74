"""Puts a running cluster back to an earlier state through etcd, which no finalizer or admission policy can hold up.

The API server sees these writes as ordinary changes, so every open watch stays correct.
"""

import base64

import urllib3

from slipway_operator.core.model import Json
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.settings import Home

_SERVERS_OWN = ("/registry/leases/kube-system/apiserver-", "/registry/masterleases/", "/registry/ranges/")
_UNFOLLOWED = ("/registry/events/", "/registry/operator.kubeadm.x-k8s.io/runtimetasks/")
_BATCH = 500


class Snapshot:
    def __init__(self, home: Home) -> None:
        self._url = f"http://127.0.0.1:{home.settings.ports.etcd}/v3/kv"
        self._saved = {entry["key"]: entry for entry in self._entries(keys_only=False)}

    def restore(self) -> None:
        self.remove_additions()
        current = {entry["key"]: entry["mod_revision"] for entry in self._entries()}
        for key, entry in self._saved.items():
            if current.get(key) != entry["mod_revision"]:
                entry["mod_revision"] = self._post("put", {"key": key, "value": entry["value"]})["header"]["revision"]

    def remove_additions(self) -> None:
        """Repeats until none is left, since a controller may recreate an object before it sees the owner go."""
        while added := [entry["key"] for entry in self._entries() if entry["key"] not in self._saved]:
            # A watch that is cut within a revision misses the rest of it, so only what nobody follows shares one.
            bulk = {key for key in added if base64.b64decode(key).decode().startswith(_UNFOLLOWED)}
            for key in added:
                if key not in bulk:
                    self._post("deleterange", {"key": key})
            while bulk:
                batch = [bulk.pop() for _ in range(min(_BATCH, len(bulk)))]
                self._post("txn", {"success": [{"requestDeleteRange": {"key": key}} for key in batch]})

    def _entries(self, *, keys_only: bool = True) -> list[Json]:
        first, after = (base64.b64encode(key).decode() for key in (b"/registry/", b"/registry0"))
        entries = self._post("range", {"key": first, "range_end": after, "keys_only": keys_only})["kvs"]
        return [entry for entry in entries if not base64.b64decode(entry["key"]).decode().startswith(_SERVERS_OWN)]

    def _post(self, method: str, body: Json) -> Json:
        reply = urllib3.request("POST", f"{self._url}/{method}", json=body, timeout=120)
        if reply.status != 200:
            raise LabError(f"etcd refused a {method}: {reply.data.decode()}")
        answer: Json = reply.json()
        return answer
