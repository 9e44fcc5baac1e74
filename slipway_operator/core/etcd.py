"""etcd's members as a node finds them. An external etcd has no pods, so only a control plane's agent can ask it."""

from collections.abc import Iterable, Mapping
from typing import ClassVar
from urllib.parse import urlsplit

from slipway_operator.core.model import Json, Model
from slipway_operator.core.node_task import Action
from slipway_operator.core.objects import dig


class CheckEtcd(Action):
    name: ClassVar[str] = "check-etcd"

    def describe(self) -> str:
        return "check the external etcd"


class Member(Model):
    name: str = ""
    url: str = ""
    ailment: str = ""

    @property
    def address(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def label(self) -> str:
        return self.name or self.address or "etcd"


def ailing(members: Iterable[Member], nodes: Mapping[str, Json]) -> dict[str, str]:
    """Why each member is unwell, by the name of the control plane that it runs on, or else by its own."""
    homes = {
        each["address"]: name for name, node in nodes.items() for each in dig(node, "status", "addresses", default=[])
    }
    return {
        each.name if each.name in nodes else homes.get(each.address, each.label): each.ailment
        for each in members
        if each.ailment
    }
