"""A hook that runs once, among rollouts that come and go in any order."""

from datetime import UTC, datetime
from random import Random

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.hooks.steps import answered_for_all
from slipway_operator.core.kinds import Ref
from slipway_operator.core.progress import Decision, NodeProgress, State
from slipway_operator.core.shared_hooks import Sharing, User


def user(uid):
    return User(owner=Ref(kind=NODE_ROLLOUT, name=uid, uid=uid), home="")


class Hook:
    def __init__(self):
        self.sharing = Sharing()
        self.in_effect = False

    def rollout(self, uid, chance):
        """Each `yield` is a point at which any other may act. Any write may be made twice, as after a crash."""
        yield from range(chance.randrange(12))
        while not self.sharing.includes(uid):
            self.sharing = self.sharing.joined(user(uid))
            yield
        ran_before = chance.random() < 0.7
        self.in_effect |= ran_before
        for _ in range(chance.randrange(5) * ran_before):
            yield
            assert self.in_effect
        for _ in range(chance.randint(1, 2)):
            self.sharing = self.sharing.leaving(user(uid), ran_before=ran_before)
            is_due = self.sharing.is_closed_by(uid) and self.sharing.owed
            yield
        self.in_effect &= not is_due
        yield
        self.sharing = self.sharing.closed(uid)


def test_it_is_in_effect_for_every_node_and_the_last_one_out_takes_it_back():
    for seed in range(300):
        chance, hook = Random(seed), Hook()
        rollouts = [hook.rollout(uid, chance) for uid in "abc"]
        for _ in range(1000):
            if rollouts and next(rollout := chance.choice(rollouts), "ended") == "ended":
                rollouts.remove(rollout)
        assert not rollouts and not hook.in_effect and hook.sharing.is_empty, seed


def test_one_that_vanished_keeps_nobody_out_and_its_before_is_taken_back():
    stuck = Sharing().joined(user("a")).leaving(user("a"), ran_before=False)
    assert not stuck.joined(user("b")).includes("b")
    last = stuck.without({"a"}).joined(user("b")).leaving(user("b"), ran_before=False)
    assert last.is_closed_by("b") and last.owed


def test_leaving_out_its_node_runs_the_command_again_elsewhere():
    failed = NodeProgress(node="a", stage="s", titles=["set"], state=State.FAILED, holding=True, data={"host": "b"})
    decision, now = Decision(verb="skip-node", attempt=1), datetime.now(UTC)
    moved = answered_for_all(failed, decision, now)
    assert (moved.step, moved.attempt, moved.leaving, moved.data["leftOut"]) == (0, 2, False, ["b"])
    assert answered_for_all(moved, decision, now) == moved
