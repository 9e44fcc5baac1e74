"""Whose turn it is: a pure decision on whether a node may begin, given the nodes that all rollouts have in hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import Literal, NamedTuple

from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Model
from slipway_operator.core.text import Duration


class Claim(Model):
    """What one rollout asks for one node. It is kept on the node's lock, and on its place in the queue."""

    owner: Ref
    node: str
    since: datetime
    """When it began to wait, or when it got its lock."""
    control_plane: bool = False
    limit: int | None = None
    """Its `max-unavailable`. None is the default: one node at a time, counting only the nodes that Slipway has."""
    checks: dict[str, Duration] = {}
    """The HealthChecks that guard the node, each with the time that its target takes to notice a fault."""
    holding: bool = False
    """The node has its lock already, and is going on after a pause or a failure."""
    preparing: bool = False
    """Its steps leave the node in service. It needs the node's lock, but no turn, and takes up no room."""

    @property
    def key(self) -> tuple[str, str]:
        return self.owner.uid, self.node


class Standing(StrEnum):
    WORKING = "working on it"
    WAITING = "waiting for its turn"
    PAUSED = "paused"
    FAILED = "halted by a failure there"
    STOPPING = "being stopped"
    PARKED = "keeping it cordoned for a later stage"


class Hold(NamedTuple):
    claim: Claim
    standing: Standing = Standing.WORKING

    @property
    def has_its_turn(self) -> bool:
        return self.standing in (Standing.WORKING, Standing.PAUSED) and not self.claim.preparing


@dataclass(frozen=True)
class Scene:
    holds: Sequence[Hold]
    queue: Sequence[Claim]
    down: frozenset[str]
    """The nodes that are cordoned or not Ready."""
    out: frozenset[str]
    """Those of them that the cluster misses. A control plane that is only cordoned still serves."""
    now: datetime


class Obstacle(NamedTuple):
    kind: Literal["node", "control-plane", "check", "room", "queue"]
    holds: list[Hold]
    check: str = ""
    limit: int = 0
    """For `room`: the strictest limit in force."""
    down: frozenset[str] = frozenset()
    """For `room`: the nodes that count although no rollout has them."""


def obstacle_to(claim: Claim, scene: Scene, *, needs_turn: bool = True) -> Obstacle | None:
    """None: the node may begin. A node that only has to be brought back needs its locks, and no turn."""
    if claim.preparing or not needs_turn:
        return _lock_in_the_way(claim, scene)
    return _in_the_way(claim, scene) or _ahead_in_the_queue(claim, scene)


def _in_the_way(claim: Claim, scene: Scene) -> Obstacle | None:
    if (lock := _lock_in_the_way(claim, scene)) or claim.preparing:
        return lock
    # Work on a node that is out makes nothing worse, and finishing it is what frees the others.
    is_out = claim.node in scene.out
    if is_out and claim.holding:
        return None
    # Any other hold takes nothing from the cluster, and has to ask for its turn again before it does.
    counted = [
        hold
        for hold in scene.holds
        if hold.claim.node != claim.node and (hold.has_its_turn or hold.claim.node in scene.out)
    ]
    return _check_in_the_way(claim, counted, scene) or (None if is_out else _no_room(claim, counted, scene))


def _lock_in_the_way(claim: Claim, scene: Scene) -> Obstacle | None:
    locks = [hold for hold in scene.holds if not _is_own(hold, claim) and hold.standing != Standing.PARKED]
    if claim.control_plane and (found := [hold for hold in locks if hold.claim.control_plane]):
        return Obstacle("control-plane", found)
    found = [hold for hold in locks if hold.claim.node == claim.node]
    return Obstacle("node", found) if found else None


def _check_in_the_way(claim: Claim, counted: list[Hold], scene: Scene) -> Obstacle | None:
    """A check is one rollout's at a time. That rollout asks it again once it can have seen the last node."""
    for name, lag in claim.checks.items():
        found = [
            hold
            for hold in counted
            if name in hold.claim.checks
            and not (_is_own(hold, claim) and hold.claim.node in scene.out and scene.now - hold.claim.since >= lag)
        ]
        if found:
            return Obstacle("check", found, check=name)
    return None


def _no_room(claim: Claim, counted: list[Hold], scene: Scene) -> Obstacle | None:
    down = frozenset[str]()
    if claim.limit is not None and not claim.holding:
        down = scene.down - {claim.node, *(hold.claim.node for hold in counted)}
    else:
        # Its own nodes that have failed are the failure budget's affair, and those that it has parked are the plan's.
        # Two rollouts that have both parked nodes would each wait for the other's last stage.
        has_parked = any(_is_own(hold, claim) and hold.standing == Standing.PARKED for hold in scene.holds)
        counted = [
            hold
            for hold in counted
            if hold.standing == Standing.WORKING
            or not (_is_own(hold, claim) or (has_parked and hold.standing == Standing.PARKED))
        ]
    others = [hold.claim for hold in counted if hold.standing == Standing.WORKING and not _is_own(hold, claim)]
    limit = min(each.limit or 1 for each in (claim, *others) if not each.preparing)
    full = len({hold.claim.node for hold in counted} | down) >= limit
    return Obstacle("room", counted, limit=limit, down=down) if full else None


def _ahead_in_the_queue(claim: Claim, scene: Scene) -> Obstacle | None:
    """A node gives way to one that has waited longer, unless that one also needs a person or a repair."""
    if claim.node in scene.out:
        return None
    others = [hold for hold in scene.holds if hold.claim.key != claim.key]
    with_it = replace(scene, holds=[*others, Hold(claim)])
    working = {hold.claim.node for hold in others if hold.standing == Standing.WORKING}
    resting = [hold for hold in others if hold.standing != Standing.WORKING]
    resting += [Hold(claim, Standing.WAITING)] if claim.holding else []
    at_rest = replace(scene, holds=resting, down=scene.down - working, out=scene.out - working)
    for earlier in sorted(scene.queue, key=_place):
        if _place(earlier) >= _place(claim) or earlier.key == claim.key or _in_the_way(earlier, at_rest):
            continue
        if (blocked := _in_the_way(earlier, with_it)) and Hold(claim) in blocked.holds:
            return Obstacle("queue", [Hold(earlier, Standing.WAITING)])
    return None


def _place(claim: Claim) -> tuple[datetime, tuple[str, str]]:
    return claim.since, claim.key


def _is_own(hold: Hold, claim: Claim) -> bool:
    return hold.claim.owner.uid == claim.owner.uid
