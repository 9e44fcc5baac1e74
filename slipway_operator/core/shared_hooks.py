"""A hook that runs once is shared by all rollouts that have it. These are the rules for who comes, goes and ends it."""

from collections.abc import Collection
from typing import Self

from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Model


class User(Model):
    owner: Ref
    home: str
    """The cluster that its resource lives in."""


class Sharing(Model):
    """Every change is one conditional write, and may be repeated."""

    users: list[User] = []
    closer: User | None = None
    """The last one out. Nobody comes in until it has run its `after` or its `undo`."""
    owed: bool = False
    """One that ran its `before` has gone, or is going."""
    left: list[str] = []
    """The uids of those that have gone."""

    @property
    def is_empty(self) -> bool:
        return not (self.users or self.closer or self.owed)

    def includes(self, uid: str) -> bool:
        return any(user.owner.uid == uid for user in self.users)

    def is_closed_by(self, uid: str) -> bool:
        return self.closer is not None and self.closer.owner.uid == uid

    def joined(self, user: User) -> Self:
        uid = user.owner.uid
        return self if self.closer or self.includes(uid) or uid in self.left else self.but(users=[*self.users, user])

    def leaving(self, user: User, *, ran_before: bool) -> Self:
        """The last one out becomes the closer. Any other leaves the hook in effect for the rest."""
        uid = user.owner.uid
        if self.closer:
            return self
        others = [each for each in self.users if each.owner.uid != uid]
        gone = self.but(users=others, owed=self.owed or ran_before)
        return gone.but(left=sorted({*self.left, uid})) if others else gone.but(closer=user)

    def closed(self, uid: str) -> Self:
        return type(self)() if self.is_closed_by(uid) else self

    def without(self, ended: Collection[str]) -> Self:
        """Those that ended without leaving may have run their `before`, so the next one out takes it back."""
        users = [user for user in self.users if user.owner.uid not in ended]
        closer = None if self.closer and self.closer.owner.uid in ended else self.closer
        return self if (users, closer) == (self.users, self.closer) else self.but(users=users, closer=closer, owed=True)
