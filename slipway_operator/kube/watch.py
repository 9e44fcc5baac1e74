"""A watch that never ends, and the one cache that is built on it.

It lists again after a 410, which the watch in `kubernetes` never does, and it reconnects after silence.
"""

import asyncio
import json
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Generic, Literal, NamedTuple, TypeVar

from slipway_operator.core.kinds import CRD, Kind
from slipway_operator.core.model import Json
from slipway_operator.core.objects import full_name
from slipway_operator.kube.calls import Calls, path_of, selectors
from slipway_operator.kube.errors import KubeError

_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
M = TypeVar("M")


class Change(NamedTuple):
    """A full list comes as LISTING, an ADDED for each object, and LISTED. An object that it lacks is gone.

    BROKEN carries {"message", "missingKind"}, and the watch tries again by itself.
    """

    type: Literal["LISTING", "LISTED", "ADDED", "MODIFIED", "DELETED", "BROKEN"]
    object: Json


async def watch_objects(
    kube: Calls, kind: Kind, namespace: str = "", *, labels: str = "", fields: str = "", existing: bool = True
) -> AsyncGenerator[Change, None]:
    """With `existing=False` no objects are listed, and LISTED only says that changes may have been missed."""
    version = ""
    definition = ""
    pause = _SHORTEST_PAUSE
    while True:
        try:
            if not version:
                yield Change("LISTING", {})
                if existing:
                    async for page in kube.pages(kind, namespace, labels=labels, fields=fields):
                        for item in page["items"]:
                            yield Change("ADDED", item)
                else:
                    page = await kube.request("GET", path_of(kind, namespace), params={"limit": "1"})
                version = page["metadata"]["resourceVersion"]
                yield Change("LISTED", {})
            async for event in _stream(kube, path_of(kind, namespace), version, selectors(labels, fields)):
                version = event["object"]["metadata"]["resourceVersion"]
                pause = _SHORTEST_PAUSE
                if event["type"] != "BOOKMARK":
                    yield Change(event["type"], event["object"])
            await asyncio.sleep(0.05)
        except KubeError as error:
            # An error may come from a server whose storage was restored, where the old version means nothing.
            version = version if error.code in (0, 429) else ""
            if error.code != 410:
                yield Change("BROKEN", {"message": str(error), "missingKind": error.is_missing_kind})
            if error.is_missing_kind and pause > 1 and (newer := await _next_definition(kube, kind, definition)):
                definition = newer
                pause = _SHORTEST_PAUSE
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, _LONGEST_PAUSE)


async def _next_definition(kube: Calls, kind: Kind, known: str) -> str:
    """Wait for the kind's CRD to appear or change, and return its version. Empty if that cannot be watched."""
    async with aclosing(watch_objects(kube, CRD, fields=f"metadata.name={kind.qualified}")) as changes:
        async for event, crd in changes:
            if event == "BROKEN":
                break
            if event in ("ADDED", "MODIFIED") and crd["metadata"]["resourceVersion"] != known:
                return str(crd["metadata"]["resourceVersion"])
    return ""


async def _stream(kube: Calls, path: str, version: str, params: dict[str, str]) -> AsyncIterator[Json]:
    # The server ends a healthy watch before the client's limit on silence, so only a dead one reaches that limit.
    lifetime = max(1, int(kube.silence * random.uniform(0.6, 0.8)))
    options = {"watch": "true", "resourceVersion": version, "allowWatchBookmarks": "true"}
    partial = b""
    async for chunk in kube.stream(path, params | options | {"timeoutSeconds": str(lifetime)}):
        *lines, partial = (partial + chunk).split(b"\n")
        for line in filter(None, lines):
            event = json.loads(line)
            if event["type"] == "ERROR":
                raise KubeError(event["object"].get("code", 500), event["object"].get("message", "watch failed"))
            yield event


def _identity(obj: Json) -> Json:
    return {"metadata": {key: obj["metadata"].get(key, "") for key in ("name", "namespace", "uid")}}


class Informer(Generic[M]):
    """Calls `changed(obj, deleted)` for each object that is new, is gone, or has another value of `mark(obj)`.

    For an object that went or was replaced while the watch was down, `changed` gets only what `remnant` kept of it.
    Informers may share a watch.
    """

    def __init__(
        self,
        mark: Callable[[Json], M],
        changed: Callable[[Json, bool], None],
        remnant: Callable[[Json], Json] = _identity,
    ) -> None:
        self._mark = mark
        self._changed = changed
        self._remnant = remnant
        self.marks: dict[str, M] = {}
        """By namespace/name."""
        self.synced = False
        self._remains: dict[str, Json] = {}
        self._unlisted: set[str] = set()

    def see(self, change: Change) -> None:
        if change.type == "LISTING":
            self.synced = False
            self._unlisted = set(self.marks)
        elif change.type == "LISTED":
            for key in self._unlisted & self.marks.keys():
                self._forget(self._remains[key])
            self.synced = True
        elif change.type == "DELETED":
            self._forget(change.object)
        elif change.type != "BROKEN":
            self._store(change.object)

    def _store(self, obj: Json) -> None:
        key = full_name(obj)
        self._unlisted.discard(key)
        if key in self._remains and self._remains[key]["metadata"]["uid"] != obj["metadata"]["uid"]:
            self._forget(self._remains[key])
        mark = self._mark(obj)
        is_news = key not in self.marks or self.marks[key] != mark
        self.marks[key] = mark
        self._remains[key] = self._remnant(obj)
        if is_news:
            self._changed(obj, False)

    def _forget(self, obj: Json) -> None:
        self.marks.pop(full_name(obj), None)
        self._remains.pop(full_name(obj), None)
        self._changed(obj, True)
