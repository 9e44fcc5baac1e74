"""Locks are Leases held by a resource's uid, with no expiry: one for each node, and one for the control plane.

A node that waits for another rollout has a Lease as well, which is its place in the queue.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from slipway_operator.activities.context import Cluster, Context
from slipway_operator.core.kinds import LEASE, NAMESPACE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import NODE_TASK, task_status, tasks_of
from slipway_operator.core.objects import OWNER_UID, annotations_of, dig, digest, fit, labels_of
from slipway_operator.core.plan import MOST_NODES
from slipway_operator.core.turns import Claim
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

_LOCK = "slipway.dev/lock"
_HOLDER, _HOME, _NODE = "slipway.dev/holder", "slipway.dev/holder-cluster", "slipway.dev/node"
_CLAIM = "slipway.dev/claim"
_CONTROL_PLANE = "slipway-control-plane"
_QUEUE = "queue"


def _node_lock(node: str) -> str:
    return fit(f"slipway-node-{node}")


class _Identity(NamedTuple):
    uid: str
    holder: str


def _identity(lease: Json | None) -> _Identity:
    return _Identity(dig(lease, "metadata", "uid"), dig(lease, "spec", "holderIdentity"))


class Lock(NamedTuple):
    ref: Ref
    claim: Claim
    home: str
    """The cluster that its holder lives in."""
    queued: bool
    """It is only a place in the queue."""

    @classmethod
    def of(cls, lease: Json) -> Self:
        """A lock that has no claim, as those of earlier releases, sets no limit for the others."""
        notes = annotations_of(lease)
        kind = labels_of(lease).get(_LOCK)
        ref = Ref.to(LEASE, lease)
        unknown = ref.but(uid=_identity(lease).holder or "")
        claim = Claim(
            owner=Ref.model_validate_json(notes[_HOLDER]) if _HOLDER in notes else unknown,
            node=notes.get(_NODE, ""),
            since=lease["metadata"]["creationTimestamp"],
            control_plane=kind == "control-plane",
            limit=MOST_NODES,
        )
        if _CLAIM in notes:
            asked = Claim.model_validate_json(notes[_CLAIM])
            claim = (
                asked
                if kind == _QUEUE
                else claim.but(limit=asked.limit, checks=asked.checks, preparing=asked.preparing)
            )
        return cls(ref, claim, notes.get(_HOME, ""), kind == _QUEUE)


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

    async def acquire(self, claim: Claim) -> Lock | None:
        """The control plane's lock is taken first. Returns the lock that another resource holds, if one does."""
        wanted = {_CONTROL_PLANE: "control-plane"} if claim.control_plane else {}
        for name, kind in (wanted | {_node_lock(claim.node): "node"}).items():
            if (lock := await self._ensure(name, kind, claim)).claim.owner.uid != self.owner.uid:
                return lock
            # A late try at preparing the node may have left this lock, which the other rollouts do not count.
            if lock.claim.preparing and not claim.preparing:
                await self.cluster.kube.delete(lock.ref)
                return await self.acquire(claim)
        return None

    async def join_queue(self, claim: Claim) -> Lock:
        return await self._ensure(f"slipway-queue-{digest(claim.key, 20)}", _QUEUE, claim)

    async def release(self, node: str, *, control_plane: bool) -> None:
        await self._drop(_node_lock(node))
        if control_plane:
            await self._drop(_CONTROL_PLANE)

    async def held(self) -> set[str]:
        """The nodes that this resource has locked."""
        return {lock.claim.node for lock in await self.own() if not lock.queued}

    async def held_by_others(self) -> dict[str, Ref]:
        """The nodes that other resources have locked, each with its holder."""
        claims = (lock.claim for lock in await self.everyones() if not lock.queued)
        return {claim.node: claim.owner for claim in claims if claim.owner.uid != self.owner.uid}

    async def release_all(self, but: Collection[str] = ()) -> None:
        for lock in await self.own():
            if lock.queued or lock.claim.node not in but:
                await self.cluster.kube.delete(lock.ref)

    async def own(self) -> list[Lock]:
        return await self._list(f"{_LOCK},{OWNER_UID}={self.owner.uid}")

    async def everyones(self) -> list[Lock]:
        return await self._list(_LOCK)

    async def holders(self, homes: Mapping[Ref, str]) -> dict[str, Json | None]:
        """By uid, with None for one that is gone. One that cannot be looked up from this cluster is left out."""
        found = {}
        for holder, home in homes.items():
            try:
                if home == await self.home():
                    found[holder.uid] = await self.context.kube.read(holder)
            except KubeError as error:
                if error.code not in (403, 404):
                    raise
        return found

    async def reap(self, lock: Lock) -> bool:
        """Remove the lock of a holder that is gone or finished, unless its command is known to run on the node.

        If its tasks are gone too, the next holder's agent finds such a command in the journal, and waits for it.
        """
        kube = self.cluster.kube
        labels = tasks_of(lock.claim.owner.uid, lock.claim.node)
        tasks = (
            await kube.list(NODE_TASK, self.context.namespace, labels=labels) if await kube.serves(NODE_TASK) else []
        )
        if any(task_status(task).phase == "Running" for task in tasks):
            return False
        await kube.delete(lock.ref)
        return True

    async def _list(self, labels: str) -> list[Lock]:
        return [Lock.of(each) for each in await self.cluster.kube.list(LEASE, self.context.namespace, labels=labels)]

    async def _ensure(self, name: str, kind: str, claim: Claim) -> Lock:
        notes = {_HOLDER: self.owner.model_dump_json(), _HOME: await self.home(), _NODE: claim.node}
        notes[_CLAIM] = claim.model_dump_json()
        wanted = LEASE.new(
            name, self.context.namespace, labels={_LOCK: kind, OWNER_UID: self.owner.uid}, annotations=notes
        )
        return Lock.of(await self.cluster.kube.ensure(LEASE, wanted | {"spec": {"holderIdentity": self.owner.uid}}))

    async def _drop(self, name: str) -> None:
        """A Lease never changes its holder, and the deletion names its uid, so it cannot remove another's lock."""
        if (lease := await self._own_lease(name, trust_watch=True)) is None:
            return
        # The watch may have shown an earlier Lease of ours, and then nothing is deleted.
        if not await self.cluster.kube.delete(lease) and (lease := await self._own_lease(name, trust_watch=False)):
            await self.cluster.kube.delete(lease)

    async def home(self) -> str:
        if not self.context.home_id:
            self.context.home_id = dig(await self.context.kube.get(NAMESPACE, "kube-system"), "metadata", "uid")
        return self.context.home_id
