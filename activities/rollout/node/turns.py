"""One node's wait for its turn: it looks at what every rollout has in hand, takes its locks, and looks again."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import NamedTuple, cast

from temporalio import activity

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.rollout.node.locks import Lock
from slipway_operator.activities.rollout.node.run import NodeRun, WaitReason, now
from slipway_operator.activities.rollout.plan.store import unchecked_plan
from slipway_operator.core import nodes
from slipway_operator.core.controls import Controls, how_to_see_holder
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_true, labels_of
from slipway_operator.core.status import summary_of
from slipway_operator.core.text import some
from slipway_operator.core.turns import Claim, Hold, Obstacle, Scene, Standing, obstacle_to
from slipway_operator.kube.waits import Subject

_LOOK_AGAIN = 5.0
"""Seconds until the next look at a holder, since its failure or its cancellation causes no event on its lock."""
_PATIENCE = 15.0
"""Seconds for which a turn is kept for a node that could take it. That node's worker may be gone."""

# Only spares this process's own admissions from colliding. The Leases are what is safe across workers.
_one_by_one: defaultdict[Cluster, asyncio.Lock] = defaultdict(asyncio.Lock)


class _Service(NamedTuple):
    out: bool
    cordoned_by: str


def _service(node: Json) -> _Service | None:
    """None for a node that is in service."""
    if not nodes.is_down(node):
        return None
    out = not (is_true(node, "Ready") and nodes.is_control_plane(node))
    return _Service(out, labels_of(node).get(nodes.CORDONED_BY, "") if nodes.is_cordoned(node) else "")


DOWN_NODES = Subject(NODE, mark=_service)
Precondition = Callable[[], Awaitable[WaitReason | None]]


class Turn:
    def __init__(self, run: NodeRun, *, holding: bool, needed: bool) -> None:
        self._run = run
        self._locks = run.locks
        self._holding = holding
        self._needed = needed
        self._since = activity.info().scheduled_time
        self._control_plane = run.plan.nodes[run.node].control_plane
        self._own: list[Lock] = []
        """This node's locks and its place in the queue, as last seen or made."""
        self._kept_since: dict[Ref, float] = {}
        self._parkers: dict[str, Ref | None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self.prompt = asyncio.Event()

    async def take(self, precondition: Precondition) -> WaitReason | None:
        """None: the node has its locks and its turn, and the precondition has held since it got them."""
        unmet = await precondition()
        async with _one_by_one[self._run.cluster]:
            # Taking a lock and giving it back wakes everyone who waits, so only a first try goes without looking.
            if (self._holding or not activity.info().is_local) and (reason := await self._look()):
                return reason
            if unmet:
                return await self._step_aside(unmet)
            if taken := await self._locks.acquire(self._claim()):
                return await self._look() or WaitReason(f"the Lease {taken.ref.name}, held by {taken.claim.owner}")
            await self._leave_queue()
            # Take first and count after: of two workers that race, the one that counts last sees both.
            if reason := await self._look():
                await asyncio.sleep(random.uniform(0, 0.3))
                return reason
            # A place that an earlier try left in the queue tells the others that this lock does not count.
            if await self._leave_queue() and (reason := await self._look()):
                return reason
        return await self._step_aside(unmet) if (unmet := await precondition()) else None

    async def give_up(self) -> None:
        """It looks once more, since a look that its deadline cut short may have left a lock."""
        self._own = [lock for lock in await self._locks.own() if lock.claim.node == self._run.node]
        await self._step_aside()

    def _claim(self) -> Claim:
        run = self._run
        preparing = bool(run.node_state.ahead)
        checks = [each for each in run.plan.health_checks if each.guards(run.node) and not preparing]
        return Claim(
            owner=run.plan.owner,
            node=run.node,
            since=self._since,
            control_plane=self._control_plane,
            limit=run.policy.limit(len(run.stage.nodes)),
            checks={c.name: c.spec.stable_for for c in checks if not c.is_overridden(run.node, run.policy.override)},
            holding=self._holding,
            preparing=preparing,
        )

    async def _step_aside(self, reason: WaitReason | None = None) -> WaitReason | None:
        await self._leave_queue()
        await self._give_back()
        return reason

    async def _look(self) -> WaitReason | None:
        """Whatever is in the way, the node gives back what it has taken, so nothing deadlocks."""
        claim = self._claim()
        locks = await self._locks.everyones()
        self._own = [lock for lock in locks if lock.claim.key == claim.key]
        scene = await self._scene(locks)
        if (obstacle := obstacle_to(claim, scene, needs_turn=self._needed)) is None:
            return None
        foreign = [hold for hold in obstacle.holds if hold.claim.owner.uid != claim.owner.uid]
        if (foreign or self._holding) and not any(
            lock.queued and lock.claim.wire() == claim.wire() for lock in self._own
        ):
            await self._leave_queue()
            self._own.append(await self._locks.join_queue(claim))
        await self._give_back()
        await self._drop_absent(obstacle, scene, locks)
        # The time limit is for a wait that does not move, so it starts again whenever another rollout's node begins.
        began = [hold.claim.since for hold in foreign if hold.standing == Standing.WORKING]
        self._run.node_state = self._run.node_state.but(since=max([self._run.since, *began]))
        if self._timer:
            self._timer.cancel()
        if obstacle.holds:
            self._timer = asyncio.get_running_loop().call_later(_LOOK_AGAIN, self.prompt.set)
        return _reason(self._run, claim, obstacle, foreign)

    async def _give_back(self) -> None:
        for lock in [lock for lock in self._own if not (lock.queued or self._holding)]:
            await self._run.cluster.kube.delete(lock.ref)
            self._own.remove(lock)

    async def _leave_queue(self) -> bool:
        places = [lock for lock in self._own if lock.queued]
        for lock in places:
            await self._run.cluster.kube.delete(lock.ref)
            self._own.remove(lock)
        return bool(places)

    async def _drop_absent(self, obstacle: Obstacle, scene: Scene, locks: list[Lock]) -> None:
        """A node that is still waiting takes its old place again."""
        ahead = [hold.claim for hold in obstacle.holds if obstacle.kind == "queue"]
        called = [lock.ref for lock in locks if lock.claim in ahead and not obstacle_to(lock.claim, scene)]
        self._kept_since = {ref: self._kept_since.get(ref, time.monotonic()) for ref in called}
        for ref, since in self._kept_since.items():
            if time.monotonic() - since >= _PATIENCE:
                await self._run.cluster.kube.delete(ref)

    async def _scene(self, locks: list[Lock]) -> Scene:
        run = self._run
        owners = await self._owners(locks)
        for lock in locks:
            owner = owners.get(lock.claim.owner.uid)
            if lock.claim.owner.uid in owners and _has_ended(owner) and await self._locks.reap(lock):
                locks = [each for each in locks if each is not lock]
        queue = [lock.claim for lock in locks if lock.queued]
        waiting = {claim.key for claim in queue}
        holds = [Hold(lock.claim, _standing(lock.claim, owners, waiting)) for lock in locks if not lock.queued]
        marks = await run.cluster.waits.marks(DOWN_NODES)
        down = {name: cast(_Service, mark) for name, mark in marks.items() if mark}
        # The watch may lag, so it is not believed where it would let this node go.
        at_rest = {hold.claim.node for hold in holds if hold.standing != Standing.WORKING}
        for name in sorted(at_rest | ({run.node} & down.keys())):
            down.pop(name, None)
            if service := _service(await run.cluster.kube.get(NODE, name) or {}):
                down[name] = service
        locked = {hold.claim.node for hold in holds}
        for name, service in down.items():
            if name not in locked and (parker := await self._parker(service.cordoned_by)):
                holds.append(Hold(Claim(owner=parker, node=name, since=self._since), Standing.PARKED))
        return Scene(holds, queue, frozenset(down), frozenset(name for name in down if down[name].out), now())

    async def _owners(self, locks: list[Lock]) -> dict[str, Json | None]:
        """By uid, those holders that can be looked up. A rollout shows that a node goes on before that node counts."""
        run = self._run
        own = run.plan.owner.uid
        has_failures = run.owner_object is not None and bool(summary_of(run.owner_object).questions)
        wanted = [
            each for each in locks if each.claim.owner.uid != own or (has_failures and each.claim.node != run.node)
        ]
        return await self._locks.holders({lock.claim.owner: lock.home for lock in wanted})

    async def _parker(self, uid: str) -> Ref | None:
        """The rollout whose mark a cordon has, unless that has ended."""
        engine = self._run.engine
        own = self._run.plan.owner
        if uid in ("", own.uid):
            return own if uid else None
        if uid not in self._parkers:
            plan = await unchecked_plan(engine.context, own.but(uid=uid))
            self._parkers[uid] = plan.owner if plan else None
        parker = self._parkers[uid]
        return parker if parker and not _has_ended(await engine.kube.read(parker)) else None


def _has_ended(owner: Json | None) -> bool:
    return owner is None or summary_of(owner).finished


def _standing(claim: Claim, owners: dict[str, Json | None], waiting: set[tuple[str, str]]) -> Standing:
    if claim.key in waiting:
        return Standing.WAITING
    if claim.owner.uid not in owners:
        return Standing.WORKING
    owner = owners[claim.owner.uid]
    controls = Controls.of(owner)
    if owner is None or controls.stop or _has_ended(owner):
        return Standing.STOPPING
    if any(each.answer == "retry" and each.node == claim.node for each in summary_of(owner).questions):
        return Standing.FAILED
    return Standing.PAUSED if controls.paused else Standing.WORKING


def _reason(run: NodeRun, claim: Claim, obstacle: Obstacle, foreign: list[Hold]) -> WaitReason:
    def told(hold: Hold) -> str:
        return hold.claim.node + (f" ({hold.claim.owner} is {hold.standing})" if hold in foreign else "")

    held = some({*map(told, obstacle.holds), *obstacle.down})
    first = obstacle.holds[0].claim.owner if obstacle.holds else None
    text = {
        "node": f"the node's lock, held by {first}",
        "control-plane": f"the control plane's lock, held by {first}",
        "check": f"its turn under HealthCheck {obstacle.check}, after {held}",
        "room": f"room under max-unavailable {obstacle.limit}; down or held: {held}",
        "queue": f"its turn, after {held}",
    }[obstacle.kind]
    stuck = [hold for hold in foreign if hold.standing not in (Standing.WORKING, Standing.WAITING)]
    advice = []
    for holder in [hold.claim.owner for hold in (stuck or foreign)[:1]]:
        advice.append(how_to_see_holder(holder))
        advice.append(f"To end it, run: slipway cancel {holder.argument}")
    if obstacle.kind == "check" and foreign:
        override = run.how_to_override("health", f"{obstacle.check}/{run.node}")
        advice.append(f"To go on with this node regardless, run: {override}")
    if obstacle.kind == "room" and (stuck or obstacle.down) and obstacle.limit == (claim.limit or 1):
        wider = len({hold.claim.node for hold in obstacle.holds} | obstacle.down) + 1
        advice.append(f"To have more nodes down, run: slipway set {claim.owner.argument} --max-unavailable {wider}")
    return WaitReason(text, blocking=bool(stuck), advice="\n".join(advice))
