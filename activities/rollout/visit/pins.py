"""The versions that a resource's nodes agree on. They are in a ConfigMap, which outlasts workers and Temporal."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from slipway_operator.activities.context import Context
from slipway_operator.activities.rollout.visit.models import MOST_PIN_BYTES
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import OWNER_UID
from slipway_operator.core.packages import Pins

_KEY = "pins.json"


def joined(chosen: Pins, offered: Pins) -> Pins:
    """What has been chosen stays, and `offered` fills in the other packages."""
    return {system: offered.get(system, {}) | chosen.get(system, {}) for system in offered | chosen}


@dataclass(frozen=True)
class PinStore:
    context: Context
    owner: Ref

    @property
    def ref(self) -> Ref:
        return Ref(kind=CONFIG_MAP, namespace=self.context.namespace, name=f"slipway-pins-{self.owner.uid}")

    async def read(self) -> Pins | None:
        stored = await self.context.kube.read(self.ref)
        return _pins_in(stored) if stored else None

    async def add(self, offer: Callable[[Pins], Pins]) -> Pins:
        """`offer` gets the pins as they stand, and is asked again if another writer comes first. Returns them all."""

        def change(stored: Json) -> Json:
            pins = _pins_in(stored)
            text = json.dumps(joined(pins, offer(pins)), sort_keys=True, indent=0)
            if len(text) > MOST_PIN_BYTES:
                raise BadInput("the nodes run too many different systems to keep their versions. Split the rollout")
            return {"data": {_KEY: text}}

        kube = self.context.kube
        marks = {"labels": {OWNER_UID: self.owner.uid}, "ownerReferences": [self.owner.as_owner()]}
        new = CONFIG_MAP.new(self.ref.name, self.ref.namespace, **marks)
        stored = await kube.read(self.ref) or await kube.ensure(CONFIG_MAP, new)
        return _pins_in(await kube.edit(self.ref, change, known=stored) or {})


def _pins_in(stored: Json) -> Pins:
    return dict(json.loads(stored.get("data", {}).get(_KEY, "{}")))
