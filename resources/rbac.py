"""The permissions that a part of Slipway declares it needs."""

from collections.abc import Iterable
from typing import NamedTuple

from resources.kinds import Kind
from resources.model import Json

READ = ("get", "list", "watch")
EDIT = (*READ, "patch")
MANAGE = (*EDIT, "create", "delete")


class Grant(NamedTuple):
    kind: Kind
    verbs: tuple[str, ...]
    subresource: str = ""
    names: tuple[str, ...] = ()
    """Only objects with these names."""
    at_home: bool = False
    """Only in Slipway's own namespace."""

    def rule(self) -> Json:
        resource = f"{self.kind.plural}/{self.subresource}".rstrip("/")
        limit = {"resourceNames": list(self.names)} if self.names else {}
        return {"apiGroups": [self.kind.group], "resources": [resource], "verbs": list(self.verbs), **limit}


class UrlGrant(NamedTuple):
    """To get a path that is no resource."""

    url: str

    @property
    def at_home(self) -> bool:
        return False

    def rule(self) -> Json:
        return {"nonResourceURLs": [self.url], "verbs": ["get"]}


Permission = Grant | UrlGrant


def status_of(kind: Kind) -> Grant:
    return Grant(kind, ("patch",), "status")


def rules(grants: Iterable[Permission], *, at_home: bool) -> list[Json]:
    return [grant.rule() for grant in dict.fromkeys(grants) if grant.at_home == at_home]
