"""Reads and writes the ConfigMaps in which kubeadm keeps the configurations. A write never undoes another's edit."""

from collections.abc import Mapping
from typing import NamedTuple

from slipway_operator.activities.kubeadm.cluster import mapping_in, yaml_of
from slipway_operator.activities.reconfigure.models import Intent, Part
from slipway_operator.activities.reconfigure.plan import Stored, merged_into
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, digest
from slipway_operator.kube.calls import FIELD_MANAGER
from slipway_operator.kube.client import Kube


class Edited(BadInput):
    def __init__(self, part: Part) -> None:
        super().__init__(
            f"{part} has been edited since the plan was made, and Slipway will not overwrite that.\n"
            "Take the edit back and retry. Or cancel this reconfiguration, and start it again"
        )


class Move(NamedTuple):
    old: Json
    new: Json


def content_of(config_map: Json | None, part: Part) -> Json:
    return mapping_in(dig(config_map, "data", part.key, default=""))


def edited_at(config_map: Json | None, part: Part) -> str:
    """When the configuration was last written, by the API server's notes. Empty if kubeadm or Slipway wrote it."""
    entries = dig(config_map, "metadata", "managedFields", default=[])
    writers = [each for each in entries if f"f:{part.key}" in dig(each, "fieldsV1", "f:data", default={})]
    others = [each.get("time", "") for each in writers if each["manager"] not in ("kubeadm", FIELD_MANAGER)]
    return str(max(others, default=""))


async def read(kube: Kube, part: Part) -> Stored:
    config_map = await kube.read(part.ref)
    if not (content := content_of(config_map, part)):
        raise BadInput(f"{part.kind}: {part} is missing, or its key {part.key} is not a YAML mapping. Repair it.")
    return Stored(content, bool(edited_at(config_map, part)))


async def read_moves(kube: Kube, intent: Intent) -> Mapping[Part, Move]:
    """What each configuration is, and is to be. Once its ConfigMap has been written, the two are the same."""
    return {part: await read_move(kube, intent, part) for part in intent.parts}


async def read_move(kube: Kube, intent: Intent, part: Part) -> Move:
    old = content_of(await kube.read(part.ref), part)
    if digest(old) == intent.after[part.config_map]:
        return Move(old, old)
    if digest(old) != intent.before[part.config_map]:
        raise Edited(part)
    return Move(old, merged_into(old, part, intent.spec.parts[part])[0])


async def write(kube: Kube, part: Part, content: Json, *, expected: str) -> None:
    """Raises Edited unless the ConfigMap holds `content` already, or the configuration whose digest is `expected`."""

    def change(config_map: Json) -> Json:
        found = content_of(config_map, part)
        if found != content and digest(found) != expected:
            raise Edited(part)
        return {} if found == content else {"data": {part.key: yaml_of(content)}}

    if await kube.edit(part.ref, change) is None:
        raise Edited(part)
