"""Whose turn it is, among several rollouts."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.kinds import Ref
from slipway_operator.core.turns import Claim, Hold, Scene, Standing, obstacle_to

START = datetime(2026, 1, 1, tzinfo=UTC)
CEPH = {"ceph": timedelta(seconds=5)}


def claim(owner, node, at=0, **fields):
    since = START + timedelta(seconds=at)
    return Claim(owner=Ref(kind=NODE_ROLLOUT, name=owner, uid=owner), node=node, since=since, **fields)


def scene(*holds, queue=(), down=(), at=0):
    out = frozenset(node for node in down if not node.startswith("cp"))
    return Scene(holds, queue, frozenset(down), out, START + timedelta(seconds=at))


def held_by(wanted, *holds, **state):
    obstacle = obstacle_to(wanted, scene(*holds, **state))
    return obstacle and obstacle.kind


@pytest.mark.parametrize("standing", Standing)
def test_a_node_of_another_rollout_counts_unless_it_is_in_service_and_has_to_ask_again(standing):
    goes_on = standing in (Standing.WORKING, Standing.PAUSED)
    mine = claim("b", "w2")
    assert held_by(mine, Hold(claim("a", "w1"), standing), down=["w1"]) == "room"
    assert bool(held_by(mine, Hold(claim("a", "w1"), standing))) == goes_on
    assert bool(held_by(mine, Hold(claim("a", "cp1"), standing), down=["cp1"])) == goes_on


def test_the_default_counts_neither_a_strangers_node_nor_its_own_failed_or_parked_ones():
    own = [Hold(claim("a", "w1"), Standing.FAILED), Hold(claim("a", "w2"), Standing.PARKED)]
    assert not held_by(claim("a", "w4"), *own, down=["w1", "w2", "w3"])
    assert held_by(claim("a", "w4", limit=3), *own, down=["w1", "w2", "w3"]) == "room"
    assert not held_by(claim("a", "w4"), *own, Hold(claim("b", "w3"), Standing.PARKED), down=["w1", "w2", "w3"])


def test_the_strictest_limit_holds_while_its_node_is_worked_on():
    assert held_by(claim("b", "w2", limit=3), Hold(claim("a", "w1"))) == "room"
    assert not held_by(claim("b", "w2", limit=3), Hold(claim("a", "w1", limit=2)))
    assert not held_by(claim("b", "w2", limit=3), Hold(claim("a", "w1"), Standing.FAILED), down=["w1"])


def test_a_node_that_is_being_prepared_needs_only_its_lock_and_takes_no_room_while_it_serves():
    preparing = claim("a", "w1", preparing=True)
    assert not held_by(preparing, Hold(claim("b", "w2")), down=["w2"], queue=[claim("c", "w3", -1)])
    assert held_by(preparing, Hold(claim("b", "w1"))) == held_by(claim("b", "w1"), Hold(preparing)) == "node"
    assert not any(held_by(claim("b", "w2"), Hold(preparing, standing)) for standing in Standing)
    assert not held_by(claim("b", "w2", 1), queue=[preparing])
    assert held_by(claim("b", "w2"), Hold(preparing), down=["w1"]) == "room"
    assert not held_by(claim("b", "w2", limit=2), Hold(preparing), down=["w1"])


def test_a_check_is_asked_again_only_when_it_can_have_seen_the_rollouts_last_node():
    first, second = Hold(claim("a", "w1", limit=3, checks=CEPH)), claim("a", "w2", limit=3, checks=CEPH)
    assert held_by(second, first, at=9) == held_by(second, first, down=["w1"], at=4) == "check"
    assert not held_by(second, first, down=["w1"], at=9)
    assert held_by(claim("b", "w2", limit=3, checks=CEPH), first, down=["w1", "w2"], at=9) == "check"


def test_a_node_gives_way_to_an_earlier_one_unless_that_one_needs_a_person():
    late, early = claim("a", "w3", 2, limit=3), claim("b", "w2", 1)
    assert held_by(late, Hold(claim("a", "w1", limit=3)), queue=[early], down=["w1"]) == "queue"
    assert not held_by(late, Hold(claim("a", "w1", limit=3), Standing.FAILED), queue=[early], down=["w1"])


class Cluster:
    """Rollouts on workers of their own. Each `yield` is a point at which any other may act."""

    def __init__(self, chance, failures=0.15):
        self.failures = failures
        self.chance = chance
        self.clock = 0
        self.holds, self.queue, self.down, self.acting = {}, {}, set(), {}
        self.turns = []

    def obstacle(self, wanted):
        holds = [Hold(c, Standing.WAITING if c.key in self.queue else standing) for c, standing in self.holds.values()]
        return obstacle_to(wanted, scene(*holds, queue=list(self.queue.values()), down=self.down, at=self.clock))

    def take_turn(self, wanted):
        wanted = wanted.but(since=START + timedelta(seconds=self.clock))
        while True:
            if not self.obstacle(wanted):
                yield
                if self.holds.setdefault(wanted.node, Hold(wanted)).claim.key == wanted.key:
                    yield
                    self.queue.pop(wanted.key, None)
                    yield
                    if not self.obstacle(wanted):
                        return
            self.queue[wanted.key] = wanted
            yield
            if not wanted.holding and self.holds.get(wanted.node) == Hold(wanted):
                del self.holds[wanted.node]
            yield

    def maintain(self, wanted):
        node = wanted.node
        yield from self.take_turn(wanted)
        self.turns.append(wanted.owner.name)
        for step in ("hook", "cordon", "command"):
            self.acting[node] = wanted
            self.down |= {node} if step == "cordon" else set()
            yield
            if self.chance.random() < self.failures:
                del self.acting[node]
                self.holds[node] = Hold(wanted, Standing.FAILED)
                yield from range(self.chance.randrange(40))
                self.holds[node] = Hold(wanted)
                yield
                yield from self.take_turn(wanted.but(holding=True))
        self.acting.pop(node, None)
        self.down.discard(node)
        del self.holds[node]

    def lane(self, claims):
        while claims:
            yield from self.maintain(claims.pop())

    def check(self):
        acting = list(self.acting.values())
        assert sum(each.control_plane for each in acting) <= 1
        assert len({each.owner for each in acting if each.checks}) <= 1
        # A node that failed while it was out goes on whatever else does.
        fresh = [each for each in acting if each.node not in self.down]
        for each in fresh:
            assert len(fresh) <= (each.limit or 1)


@pytest.mark.parametrize("seed", range(10))
def test_interleaved_rollouts_keep_every_limit_and_all_end(seed):
    for round_ in range(6):
        chance = Random(f"{seed}/{round_}")
        cluster = Cluster(chance)
        lanes = []
        for owner in "abc"[: chance.randint(2, 3)]:
            fields = {"limit": chance.choice([None, None, 1, 3]), "checks": chance.choice([{}, CEPH])}
            nodes = chance.sample(["w1", "w2", "w3", "w4", "w5", "w6"], 4)
            serial = chance.random() < 0.3
            claims = [claim(owner, node, **fields) for node in nodes]
            claims += [claim(owner, f"cp{chance.randrange(2)}", control_plane=True, **fields)] * serial
            lanes += [cluster.lane(claims) for _ in range(1 if serial else fields["limit"] or 1)]
        while lanes:
            cluster.clock += 1
            assert cluster.clock < 20_000, "they wait for one another"
            lane = chance.choice(lanes)
            if next(lane, "ended") == "ended":
                lanes.remove(lane)
            cluster.check()
        assert not (cluster.holds or cluster.queue)


def test_rollouts_with_the_default_have_one_node_out_and_take_turns():
    for seed in range(30):
        chance = Random(seed)
        cluster = Cluster(chance, failures=seed % 2 * 0.15)
        lanes = [cluster.lane([claim(owner, f"{owner}{n}") for n in range(6)]) for owner in "ab"]
        while lanes:
            cluster.clock += 1
            lanes = [lane for lane in chance.sample(lanes, len(lanes)) if next(lane, "ended") != "ended"]
            assert len({*cluster.acting, *cluster.down}) <= 1
        assert cluster.failures or "".join(cluster.turns) in ("ab" * 6, "ba" * 6)
