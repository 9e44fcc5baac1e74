"""Keeping the objects that a data plane, Role or Node owns as it wants them."""

from collections.abc import Iterable

from kube.client import Kube
from resources.errors import BadInput
from resources.kinds import Kind, Ref
from resources.model import Json
from resources.objects import controller_of, dig, is_controlled_by, name_of, replacing


async def by_name(kube: Kube, kind: Kind, namespace: str) -> dict[str, Json]:
    """In the order of their names. There are none of a kind whose CRD is not installed."""
    return {name_of(obj): obj for obj in sorted(await kube.list_if_served(kind, namespace), key=name_of)}


def check_free(kind: Kind, obj: Json, owner: Ref) -> None:
    """An object that nobody controls may be adopted, and so may one of an earlier owner of the same name."""
    other = controller_of(obj)
    if other and (other["kind"], other["name"]) != (owner.kind.name, owner.name):
        raise BadInput(f"{kind.name} {name_of(obj)} belongs to {other['kind']} {other['name']}. Choose another name.")


async def put(kube: Kube, kind: Kind, wanted: Json, existing: Json | None) -> Json:
    """Create the child, or give it exactly the wanted spec or data. Raises a 409 if it changed since it was read."""
    if existing:
        others = [ref for ref in dig(existing, "metadata", "ownerReferences", default=[]) if not ref.get("controller")]
        metadata = wanted["metadata"] | {"ownerReferences": others + wanted["metadata"]["ownerReferences"]}
        content: Json = {key: replacing(existing.get(key), wanted[key]) for key in ("spec", "data") if key in wanted}
        if patched := await kube.patch(kind, existing, {"metadata": metadata, **content}):
            return patched
    return await kube.create(kind, wanted)


async def prune(kube: Kube, kind: Kind, owner: Ref, existing: dict[str, Json], keep: Iterable[str]) -> None:
    for name in existing.keys() - set(keep):
        if is_controlled_by(existing[name], owner.uid):
            await kube.delete(Ref.to(kind, existing.pop(name)))
