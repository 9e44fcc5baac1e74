"""Which rollouts rely on a hook that runs once. It is kept in the nodes' cluster, which all of them can reach."""

from collections.abc import Callable
from dataclasses import dataclass

from slipway_operator.activities.rollout.hooks.commands import OpenHooks
from slipway_operator.activities.rollout.node.locks import Locks
from slipway_operator.activities.rollout.plan.store import unchecked_plan
from slipway_operator.core.kinds import CONFIG_MAP, ClusterRef, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import fit
from slipway_operator.core.shared_hooks import Sharing, User
from slipway_operator.core.status import Event, summary_of
from slipway_operator.core.text import some
from slipway_operator.kube import events
from slipway_operator.kube.errors import KubeError

_SHARED = "slipway.dev/shared-hook"
_NAME = "name"
_KEY = "sharing.json"


def _sharing_in(stored: Json | None) -> Sharing:
    return Sharing.model_validate_json(stored["data"][_KEY]) if stored else Sharing()


@dataclass(frozen=True)
class SharedHooks:
    locks: Locks
    place: ClusterRef | None

    async def join(self, name: str) -> Ref | None:
        """Returns the rollout to wait for, if one is taking the hook back."""
        user = await self._user(self.locks.owner)
        sharing = await self._change(name, lambda now: now.joined(user))
        return sharing.closer.owner if sharing.closer else None

    async def leave(self, name: str, *, ran_before: bool) -> bool:
        """Whether this rollout is to take the hook back. Call `close` afterwards in any case."""
        user = await self._user(self.locks.owner)
        unlisted = await self._unlisted_users(name)

        def leaving(sharing: Sharing) -> Sharing:
            for other in unlisted:
                sharing = sharing.joined(other)
            return sharing.leaving(user, ran_before=ran_before)

        sharing = await self._change(name, leaving)
        if others := some(str(each.owner) for each in sharing.users):
            message = f"Hook {name} stays in effect for {others}. The last rollout to end takes it back."
            await events.record(self.locks.context.kube, user.owner, Event(reason="HookKept", message=message))
        return sharing.is_closed_by(user.owner.uid) and sharing.owed

    async def close(self, name: str) -> None:
        """Lets others in again, if this rollout was the last one out."""
        await self._change(name, lambda now: now.closed(self.locks.owner.uid))

    async def in_use(self) -> set[str]:
        """The hooks that this rollout has joined, and has yet to leave or to close."""
        uid = self.locks.owner.uid
        listed = await self.locks.cluster.kube.list(CONFIG_MAP, self.locks.context.namespace, labels=_SHARED)
        found = {each["data"][_NAME]: _sharing_in(each) for each in listed}
        return {name for name, sharing in found.items() if sharing.includes(uid) or sharing.is_closed_by(uid)}

    async def _change(self, name: str, change: Callable[[Sharing], Sharing]) -> Sharing:
        kube = self.locks.cluster.kube
        ref = Ref(kind=CONFIG_MAP, namespace=self.locks.context.namespace, name=fit(f"slipway-shared-hook-{name}"))
        while True:
            stored = await kube.read(ref)
            before = _sharing_in(stored)
            after = change(before.without(await self._ended(before)))
            data = {"data": {_NAME: name, _KEY: after.model_dump_json()}}
            try:
                if after == before:
                    return after
                if stored is None:
                    await kube.create(CONFIG_MAP, CONFIG_MAP.new(ref.name, ref.namespace, labels={_SHARED: ""}) | data)
                    return after
                if await (
                    kube.withdraw(CONFIG_MAP, stored) if after.is_empty else kube.patch(CONFIG_MAP, stored, data)
                ):
                    return after
            except KubeError as error:
                if error.code != 409:
                    raise

    async def _ended(self, sharing: Sharing) -> set[str]:
        """A resource that is gone may still be cleaning up, and then it holds its nodes' locks."""
        everyone = [*sharing.users, *([sharing.closer] if sharing.closer else [])]
        others = {user.owner: user.home for user in everyone if user.owner.uid != self.locks.owner.uid}
        found = await self.locks.holders(others)
        locking = {lock.claim.owner.uid for lock in await self.locks.everyones()} if None in found.values() else ()
        return {uid for uid, owner in found.items() if (summary_of(owner).finished if owner else uid not in locking)}

    async def _unlisted_users(self, name: str) -> list[User]:
        """An earlier release noted only that a rollout had opened the hook."""
        context = self.locks.context
        users = []
        for uid in await OpenHooks(context, self.locks.owner).opened_alone_by_others(name):
            plan = await unchecked_plan(context, self.locks.owner.but(uid=uid))
            owner = await context.kube.read(plan.owner) if plan and plan.cluster == self.place else None
            if plan and owner and not summary_of(owner).finished:
                users.append(await self._user(plan.owner))
        return users

    async def _user(self, owner: Ref) -> User:
        return User(owner=owner, home=await self.locks.home())
