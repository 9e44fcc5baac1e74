"""Which resources a command's worker serves: those that a command has named, and whatever belongs to them.

The list is on the Lease. A command in another terminal adds its own resource there, and the holder takes that on too.
"""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError

from slipway_operator.activities.api import Served
from slipway_operator.activities.context import Cluster
from slipway_operator.core.kinds import LEASE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, controller_of, digest
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject
from slipway_operator.worker.cluster_lease import CLAIMS, holder_of

_SERVES = "slipway.dev/serves"
_REFS = TypeAdapter(list[Ref])


def named_on(lease: Json) -> list[Ref]:
    with suppress(ValidationError):
        return _REFS.validate_json(annotations_of(lease).get(_SERVES, "[]"))
    return []


def _naming(refs: Iterable[Ref]) -> Json:
    return annotate({_SERVES: _REFS.dump_json(list(dict.fromkeys(refs))).decode()})


async def ask_holder_to_serve(kube: Kube, refs: Sequence[Ref]) -> None:
    await kube.edit(CLAIMS, lambda lease: _naming([*named_on(lease), *refs]) if holder_of(lease) else {})


class Remit:
    def __init__(self, home: Cluster, served: Sequence[Served], named: Iterable[Ref]) -> None:
        self._home = home
        self._served = {each.kind: each for each in served}
        self.named = list(named)

    @property
    def id(self) -> str:
        return digest(sorted(ref.uid for ref in self.named))

    async def announce(self) -> None:
        """It replaces the list of the Lease's last holder."""
        await self._home.kube.edit(CLAIMS, lambda _: _naming(self.named))

    async def requests(self) -> list[Ref]:
        """Waits until another command has asked for more."""

        async def news() -> list[Ref]:
            return [ref for ref in named_on(await self._home.kube.read(CLAIMS) or {}) if ref not in self.named]

        subject = Subject(LEASE, CLAIMS.namespace, fields=f"metadata.name={CLAIMS.name}", mark=annotations_of)
        while True:
            with suppress(KubeError):
                if found := await self._home.waits.until(news, subject, deadline=None):
                    return found
            await asyncio.sleep(1)

    async def covers(self, ref: Ref) -> bool:
        """It covers whatever is gone: no command can name that, and its workflow has only to clean up."""
        if ref in self.named:
            return True
        if ref.kind not in self._served:
            return False
        obj = await self._home.kube.read(ref)
        return obj is None or await self._is_part(ref, obj)

    async def _is_part(self, ref: Ref, obj: Json) -> bool:
        uids = {each.uid for each in self.named}
        for _ in self._served:  # No chain of owners is longer, unless it is a circle.
            owner = controller_of(obj) or {}
            if owner.get("uid") in uids:
                return True
            kind = next((kind for kind in self._served if kind.name == owner.get("kind")), None)
            owned_by = kind and Ref(kind=kind, name=owner["name"], namespace=ref.namespace, uid=owner["uid"])
            above = self._served[ref.kind].part_of(obj) or owned_by
            if not above or not (found := await self._home.kube.read(above)):
                break
            if found["metadata"]["uid"] in uids:
                return True
            ref = above
            obj = found
        return False
