"""A small synchronous client for looking at and arranging a lab's cluster as its administrator."""

import builtins
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
import yaml

from slipway_operator.core.model import Json
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.settings import Home

_DISCOVERY = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"


class Rejected(LabError):
    """The API server answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


@dataclass(frozen=True)
class _Resource:
    group: str
    version: str
    kind: str
    plural: str
    namespaced: bool

    @property
    def names(self) -> set[str]:
        short = {self.kind.lower(), self.plural}
        return short | {f"{name}.{end}" for name in short for end in (self.group, f"{self.version}.{self.group}")}

    def path(self, namespace: str | None, *rest: str) -> str:
        base = f"/apis/{self.group}/{self.version}" if self.group else f"/api/{self.version}"
        scope = ("namespaces", namespace) if self.namespaced and namespace else ()
        return "/".join(filter(None, (base, *scope, self.plural, *rest)))


class Admin:
    """Kinds are named as for kubectl: `Node`, `nodes`, `machines.cluster.x-k8s.io`."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.http = urllib3.PoolManager(ca_certs=str(home.pki / "ca.crt"), retries=False, timeout=120, maxsize=8)
        self._resources: list[_Resource] = []

    def request(self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        sent = {"Authorization": f"Bearer {self.home.settings.admin_token}", "Content-Type": "application/json"}
        reply = self.http.request(
            method,
            self.home.api_url() + path,
            body=None if body is None else json.dumps(body, default=str),
            headers=sent | (headers or {}),
        )
        answer = reply.json() if "json" in reply.headers.get("Content-Type", "") else reply.data.decode()
        if reply.status >= 400:
            raise Rejected(reply.status, answer.get("message", "") if isinstance(answer, dict) else answer)
        return answer

    def get(self, kind: str, name: str, namespace: str = "default") -> Json:
        found: Json = self.request("GET", self._resource(kind).path(namespace, name))
        return found

    def find(self, kind: str, name: str, namespace: str = "default") -> Json | None:
        """Like `get`, but None when there is no such object."""
        try:
            return self.get(kind, name, namespace)
        except Rejected as error:
            if error.status == 404:
                return None
            raise

    def list(self, kind: str, namespace: str | None = None, *, labels: str = "", fields: str = "") -> list[Json]:
        """From every namespace, unless one is given."""
        query = urlencode({"labelSelector": labels, "fieldSelector": fields})
        return builtins.list(self.request("GET", f"{self._resource(kind).path(namespace)}?{query}")["items"])

    def apply(self, manifest: Json | str | Path, namespace: str = "default") -> Json:
        """Server-side applies an object, or each document of YAML text or a file. Returns the last."""
        text = manifest.read_text() if isinstance(manifest, Path) else manifest
        applied: Json = {}
        for document in filter(None, yaml.safe_load_all(text)) if isinstance(text, str) else [text]:
            group, _, version = document["apiVersion"].rpartition("/")
            resource = self._resource(f"{document['kind']}.{version}.{group}")
            path = resource.path(document["metadata"].get("namespace", namespace), document["metadata"]["name"])
            applied = self.request(
                "PATCH",
                f"{path}?fieldManager=lab&force=true&fieldValidation=Strict",
                document,
                {"Content-Type": "application/apply-patch+yaml"},
            )
        return applied

    def patch(self, kind: str, name: str, patch: Json, namespace: str = "default", *, subresource: str = "") -> Json:
        """A merge patch."""
        path = self._resource(kind).path(namespace, name, subresource)
        patched: Json = self.request("PATCH", path, patch, {"Content-Type": "application/merge-patch+json"})
        return patched

    def delete(self, kind: str, name: str, namespace: str = "default", *, propagation: str = "Background") -> None:
        """Asks for the deletion and does not wait for it."""
        self.request("DELETE", self._resource(kind).path(namespace, name), {"propagationPolicy": propagation})

    def answers(self, url: str) -> bool:
        """Whether a loopback server's health endpoint says that it is ready."""
        try:
            return self.http.request("GET", url, timeout=10).status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def _resource(self, kind: str) -> _Resource:
        for refreshed in (False, True):
            if refreshed:
                self._discover()
            for resource in self._resources:
                if kind.lower() in resource.names:
                    return resource
        raise Rejected(404, f"the lab's API server has no kind {kind}")

    def _discover(self) -> None:
        self._resources = [
            _Resource(
                group["metadata"].get("name", ""),
                version["version"],
                resource["responseKind"]["kind"],
                resource["resource"],
                resource["scope"] == "Namespaced",
            )
            for root in ("/api", "/apis")
            for group in self.request("GET", root, headers={"Accept": _DISCOVERY})["items"]
            for version in group["versions"]
            for resource in version.get("resources", [])
        ]
