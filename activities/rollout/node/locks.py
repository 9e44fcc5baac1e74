"""Locks are Leases held by a resource's uid, with no expiry: one for each node, and one for the control plane."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from slipway_operator.activities.context import Cluster, Context
from slipway_operator.core.kinds import LEASE, NAMESPACE, NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NODE_TASK, task_status, tasks_of
from slipway_operator.core.nodes import is_down
from slipway_operator.core.objects import OWNER_UID, annotations_of, dig, fit
from slipway_operator.core.status import summary_of
from slipway_operator.core.text import some
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

_LOCK = "slipway.dev/lock"
_HOLDER, _HOME, _NODE = "slipway.dev/holder", "slipway.dev/holder-cluster", "slipway.dev/node"
_CONTROL_PLANE = "slipway-control-plane"
DOWN_NODES = Subject(NODE, mark=is_down)

# Only spares this process's own admissions from colliding. The Leases are what is safe across workers.
_turns: defaultdict[Cluster, asyncio.Lock] = defaultdict(asyncio.Lock)


def _node_lock(node: str) -> str:
    return fit(f"slipway-node-{node}")


class _Identity(NamedTuple):
    uid: str
    holder: str


def _identity(lease: Json | None) -> _Identity:
    return _Identity(dig(lease, "metadata", "uid"), dig(lease, "spec", "holderIdentity"))


@dataclass(frozen=True)
class Locks:
    context: Context
    cluster: Cluster
    owner: Ref

    @property
    def subject(self) -> Subject:
        return Subject(LEASE, self.context.namespace, labels=_LOCK, mark=_identity)

    async def holds(self, node: str, *, trust_watch: bool = False) -> bool:
        return await self._own_lease(_node_lock(node), trust_watch=trust_watch) is not None

    async def _own_lease(self, name: str, *, trust_watch: bool) -> Ref | None:
        """The watch may lag, so it is believed only when it says yes."""
        namespace = self.context.namespace
        seen = (await self.cluster.waits.marks(self.subject)).get(f"{namespace}/{name}") if trust_watch else None
        if not (isinstance(seen, _Identity) and seen.holder == self.owner.uid):
            seen = _identity(await self.cluster.kube.get(LEASE, name, namespace))
        return Ref(kind=LEASE, name=name, namespace=namespace, uid=seen.uid) if seen.holder == self.owner.uid else None

    async def acquire(self, node: str, *, control_plane: bool, limit: int | None, again: bool = True) -> str:
        """Take the node, or say what stands in the way. With a limit, at most that many nodes are down or held.

        The control plane's lock is always taken first, and nobody waits while holding a node, so nothing deadlocks.
        """
        if control_plane and (holder := await self._take(_CONTROL_PLANE, node)):
            return f"the control plane's lock, held by {holder}"
        async with _turns[self.cluster]:
            # Taking a lock and giving it back wakes everyone who waits, so only a first try goes without looking.
            crowd = await self._crowd(node, limit) if again else ""
            if not crowd:
                if holder := await self._take(_node_lock(node), node):
                    return f"the node's lock, held by {holder}"
                # Take first and count after: of two workers that race, the one that counts last sees both.
                crowd = await self._crowd(node, limit)
            if crowd and await self._drop(_node_lock(node)):
                await asyncio.sleep(random.uniform(0, 0.3))
            return crowd

    async def release(self, node: str, *, control_plane: bool) -> None:
        await self._drop(_node_lock(node))
        if control_plane:
            await self._drop(_CONTROL_PLANE)

    async def held(self) -> set[str]:
        """The nodes that this resource has locked."""
        return {annotations_of(lease)[_NODE] for lease in await self._own()}

    async def release_all(self, but: Collection[str] = ()) -> None:
        for lease in await self._own():
            if annotations_of(lease)[_NODE] not in but:
                await self.cluster.kube.delete(Ref.to(LEASE, lease))

    async def _own(self) -> list[Json]:
        return await self.cluster.kube.list(
            LEASE, self.context.namespace, labels=f"{_LOCK},{OWNER_UID}={self.owner.uid}"
        )

    async def _crowd(self, node: str, limit: int | None) -> str:
        if limit is None:
            return ""
        leases = await self.cluster.kube.list(LEASE, self.context.namespace, labels=f"{_LOCK}=node")
        down = {name for name, mark in (await self.cluster.waits.marks(DOWN_NODES)).items() if mark}
        others = (down | {annotations_of(lease)[_NODE] for lease in leases}) - {node}
        if len(others) < limit:
            return ""
        # Work on a node that is down makes nothing worse. The watch may lag behind its uncordon, so look again.
        if node in down and is_down(await self.cluster.kube.get(NODE, node) or {}):
            return ""
        for lease in leases:
            if not self._is_mine(lease):
                await self._reap(lease)
        return f"room under max-unavailable {limit}; down or held: {some(others)}"

    async def _take(self, name: str, node: str) -> str:
        """Returns who holds it instead."""
        labels = {_LOCK: "control-plane" if name == _CONTROL_PLANE else "node", OWNER_UID: self.owner.uid}
        notes = {_HOLDER: self.owner.model_dump_json(), _HOME: await self._home(), _NODE: node}
        wanted = LEASE.new(name, self.context.namespace, labels=labels, annotations=notes)
        wanted["spec"] = {"holderIdentity": self.owner.uid}
        while True:
            lease = await self.cluster.kube.ensure(LEASE, wanted)
            if self._is_mine(lease):
                return ""
            if not await self._reap(lease):
                return str(_holder(lease) or dig(lease, "spec", "holderIdentity"))

    async def _drop(self, name: str) -> bool:
        """A Lease never changes its holder, and the deletion names its uid, so it cannot remove another's lock."""
        if (lease := await self._own_lease(name, trust_watch=True)) is None:
            return False
        # The watch may have shown an earlier Lease of ours, and then nothing is deleted.
        if not await self.cluster.kube.delete(lease) and (lease := await self._own_lease(name, trust_watch=False)):
            await self.cluster.kube.delete(lease)
        return True

    async def _reap(self, lease: Json) -> bool:
        """Remove a lock whose holder is gone or finished, unless its command is known to run on the node.

        If its tasks are gone too, the next holder's agent finds such a command in the journal, and waits for it.
        """
        holder = _holder(lease)
        notes = annotations_of(lease)
        if holder is None or notes.get(_HOME) != await self._home():
            return False
        try:
            alive = await self.context.kube.read(holder)
        except KubeError as error:
            if error.code in (403, 404):
                return False
            raise
        if alive and not summary_of(alive).finished:
            return False
        kube = self.cluster.kube
        labels = tasks_of(holder.uid, notes[_NODE])
        tasks = (
            await kube.list(NODE_TASK, self.context.namespace, labels=labels) if await kube.serves(NODE_TASK) else []
        )
        if any(task_status(task).phase == "Running" for task in tasks):
            return False
        await self.cluster.kube.delete(Ref.to(LEASE, lease))
        return True

    def _is_mine(self, lease: Json | None) -> bool:
        return bool(dig(lease, "spec", "holderIdentity") == self.owner.uid)

    async def _home(self) -> str:
        """A holder can be looked up only from the cluster that it lives in."""
        if not self.context.home_id:
            self.context.home_id = dig(await self.context.kube.get(NAMESPACE, "kube-system"), "metadata", "uid")
        return self.context.home_id


def _holder(lease: Json) -> Ref | None:
    text = annotations_of(lease).get(_HOLDER)
    return Ref.model_validate_json(text) if text else None
