"""Kubernetes calls on raw JSON, so that fields which Slipway does not model survive its writes."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from urllib.parse import quote

from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import changes
from slipway_operator.kube.errors import KubeError

FIELD_MANAGER = "slipway"
_PAGE = 500
_AT_ONCE = 10
_CONFLICT_RETRIES = 20
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


def path_of(kind: Kind, namespace: str = "", name: str = "", subresource: str = "") -> str:
    scope = ["namespaces", namespace] if kind.namespaced and namespace else []
    parts = [quote(part, safe="") for part in (*scope, kind.plural, name, subresource) if part]
    return "/".join(["/apis" if kind.group else "/api", kind.api_version, *parts])


def selectors(labels: str, fields: str) -> dict[str, str]:
    return {key: value for key, value in (("labelSelector", labels), ("fieldSelector", fields)) if value}


class Calls(ABC):
    """What Kube and the agent's PodKube share. Each brings a connection, and raises KubeError when that fails."""

    silence: float
    """No connection may stay silent for more seconds than this."""

    @abstractmethod
    async def request(
        self,
        method: str,
        path: str,
        *,
        params: dict[str, str] | None = None,
        body: Json | None = None,
        headers: dict[str, str] | None = None,
    ) -> Json: ...

    @abstractmethod
    def stream(self, path: str, params: dict[str, str]) -> AsyncIterator[bytes]:
        """The body of a GET, as it arrives."""

    async def get(self, kind: Kind, name: str, namespace: str = "") -> Json | None:
        return await self._unless_gone("GET", path_of(kind, namespace, name))

    async def read(self, ref: Ref) -> Json | None:
        """The object, or None when it is gone or another has taken its name."""
        obj = await self.get(ref.kind, ref.name, ref.namespace)
        return obj if obj and ref.uid in ("", obj["metadata"]["uid"]) else None

    async def serves(self, kind: Kind) -> bool:
        """Whether the cluster has this kind at this version. Discovery needs no permission."""
        try:
            group = await self.request("GET", path_of(kind).rpartition("/")[0])
        except KubeError as error:
            if error.code == 404:
                return False
            raise
        return any(resource["name"] == kind.plural for resource in group["resources"])

    async def pages(
        self, kind: Kind, namespace: str = "", *, labels: str = "", fields: str = "", metadata_only: bool = False
    ) -> AsyncIterator[Json]:
        params = {"limit": str(_PAGE), **selectors(labels, fields)}
        headers = {"Accept": _METADATA_ONLY} if metadata_only else None
        while True:
            page = await self.request("GET", path_of(kind, namespace), params=params, headers=headers)
            page["items"] = page.get("items") or []
            yield page
            if not page["metadata"].get("continue"):
                return
            params["continue"] = page["metadata"]["continue"]

    async def each(
        self, kind: Kind, namespace: str = "", *, labels: str = "", fields: str = "", metadata_only: bool = False
    ) -> AsyncIterator[Json]:
        """Like `list`, holding one page in memory at a time."""
        async for page in self.pages(kind, namespace, labels=labels, fields=fields, metadata_only=metadata_only):
            for item in page["items"]:
                yield item

    async def list_if_served(self, kind: Kind, namespace: str = "", *, metadata_only: bool = False) -> list[Json]:
        """Like `list`, but empty when the kind's CRD is not installed."""
        try:
            return [item async for item in self.each(kind, namespace, metadata_only=metadata_only)]
        except KubeError as error:
            if error.is_missing_kind and not await self.serves(kind):
                return []
            raise

    async def list(self, kind: Kind, namespace: str = "", *, labels: str = "", fields: str = "") -> list[Json]:
        return [item async for item in self.each(kind, namespace, labels=labels, fields=fields)]

    async def create(self, kind: Kind, obj: Json, *, dry_run: bool = False) -> Json:
        path = path_of(kind, obj["metadata"].get("namespace", ""))
        return await self.request("POST", path, params=_write_options(dry_run), body=obj)

    async def ensure(self, kind: Kind, obj: Json) -> Json:
        """Create the object, or return the one that already has its name, untouched."""
        meta = obj["metadata"]
        try:
            return await self.create(kind, obj)
        except KubeError as error:
            if error.code == 409 and (existing := await self.get(kind, meta["name"], meta.get("namespace", ""))):
                return existing
            raise

    async def apply(self, kind: Kind, obj: Json, *, manager: str = FIELD_MANAGER, dry_run: bool = False) -> Json:
        """Server-side apply, for whole objects that Slipway owns."""
        meta = obj["metadata"]
        return await self.request(
            "PATCH",
            path_of(kind, meta.get("namespace", ""), meta["name"]),
            params=_write_options(dry_run) | {"fieldManager": manager, "force": "true"},
            body=obj,
            headers={"Content-Type": "application/apply-patch+yaml"},
        )

    async def patch(
        self, kind: Kind, obj: Json, patch: Json, *, subresource: str = "", manager: str = FIELD_MANAGER
    ) -> Json | None:
        """Merge-patch exactly the version that was read, or raise a 409. A patch that changes nothing is not sent."""
        if not changes(obj, patch):
            return obj
        meta = obj["metadata"]
        guard = {"uid": meta["uid"], "resourceVersion": meta["resourceVersion"]}
        path = path_of(kind, meta.get("namespace", ""), meta["name"], subresource)
        try:
            return await self._merge(path, {**patch, "metadata": {**patch.get("metadata", {}), **guard}}, manager)
        except KubeError as error:
            if error.code == 422 and "metadata.uid" in str(error):
                return None
            raise

    async def edit(
        self,
        ref: Ref,
        change: Callable[[Json], Json],
        *,
        subresource: str = "",
        known: Json | None = None,
        manager: str = FIELD_MANAGER,
    ) -> Json | None:
        """Apply the merge patch that `change` makes of the current object. Returns None if the object is gone.

        `known` saves the first read when the caller has just seen the object.
        """
        conflicts = 0
        while obj := known or await self.read(ref):
            try:
                return await self.patch(ref.kind, obj, change(obj), subresource=subresource, manager=manager)
            except KubeError as error:
                conflicts += 1
                if error.code != 409 or conflicts > _CONFLICT_RETRIES:
                    raise
                known = None
        return None

    async def edit_each(self, refs: Sequence[Ref], change: Callable[[Json], Json]) -> None:
        """Edits the objects in order, a few at a time, so that other requests still get a connection."""
        for start in range(0, len(refs), _AT_ONCE):
            await asyncio.gather(*(self.edit(ref, change) for ref in refs[start : start + _AT_ONCE]))

    async def overwrite_each(self, refs: Sequence[Ref], patch: Json) -> None:
        """Like `edit_each`, for fields that only the caller writes. It needs no read, and meets no conflict."""
        for start in range(0, len(refs), _AT_ONCE):
            paths = (path_of(ref.kind, ref.namespace, ref.name) for ref in refs[start : start + _AT_ONCE])
            await asyncio.gather(*(self._merge(path, patch) for path in paths))

    async def delete(self, ref: Ref, *, if_version: str = "") -> bool:
        """False means that it was gone or replaced already. With `if_version`, a changed object raises a 409."""
        guards = {key: value for key, value in (("uid", ref.uid), ("resourceVersion", if_version)) if value}
        options = {"propagationPolicy": "Background", "preconditions": guards}
        try:
            return (
                await self._unless_gone("DELETE", path_of(ref.kind, ref.namespace, ref.name), body=options) is not None
            )
        except KubeError as error:
            if error.code != 409 or await self.read(ref):
                raise
            return False

    async def withdraw(self, kind: Kind, obj: Json) -> bool:
        """Delete exactly the version that was read. False means that it has changed since."""
        try:
            await self.delete(Ref.to(kind, obj), if_version=obj["metadata"]["resourceVersion"])
        except KubeError as error:
            if error.code != 409:
                raise
            return False
        return True

    async def _merge(self, path: str, patch: Json, manager: str = FIELD_MANAGER) -> Json | None:
        headers = {"Content-Type": "application/merge-patch+json"}
        return await self._unless_gone("PATCH", path, params={"fieldManager": manager}, body=patch, headers=headers)

    async def _unless_gone(
        self,
        method: str,
        path: str,
        *,
        params: dict[str, str] | None = None,
        body: Json | None = None,
        headers: dict[str, str] | None = None,
    ) -> Json | None:
        try:
            return await self.request(method, path, params=params, body=body, headers=headers)
        except KubeError as error:
            if error.is_missing_object:
                return None
            raise


def _write_options(dry_run: bool) -> dict[str, str]:
    return {"fieldManager": FIELD_MANAGER, **({"dryRun": "All"} if dry_run else {})}
