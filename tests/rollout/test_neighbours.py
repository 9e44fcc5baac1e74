"""The limits that belong to the cluster hold across rollouts."""

from itertools import pairwise

from tests.support import wait_until
from tests.support.node_rollouts import echo, node_rollout
from tests.support.rollouts import assert_nothing_left, cordoned, most_down_at_once


def on(lab, name, *nodes, **spec):
    selector = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": list(nodes)}]}
    return node_rollout(lab, name, nodeSelector=selector, steps=[echo(name)], **spec)


def test_rollouts_take_turns_and_a_failed_node_in_service_gives_up_its_own(make_lab):
    lab = make_lab(workers=3, pace=0.02)
    lab.fault("fail", "cp-1", "echo old")
    old = on(lab, "old", "cp-1")
    old.until("Failed")

    lab.fault("hang", "worker-1", "echo long")
    long = on(lab, "long", "worker-1", "worker-2")
    wait_until(lambda: lab.ledger("echo long"))
    wide = on(lab, "wide", "worker-3", policy={"maxUnavailable": 3})
    waiting = wide.until("Running", "worker-1 (noderollout/long is working on it)")
    assert "slipway cancel noderollout/long" in waiting.message
    old.answer("retry")
    old.until("Running", "room under max-unavailable 1")
    assert cordoned(lab) == {"cp-1", "worker-1"}

    lab.clear_faults()
    for job in (old, long, wide):
        job.until("Succeeded")
    runs = lab.ledger("echo")
    assert [run.argv[1] for run in runs] == ["old", "long", "wide", "old", "long"]
    assert all(first.end <= then.start for first, then in pairwise(runs))
    assert most_down_at_once(lab) == 2
    assert_nothing_left(lab)
