"""The limits that belong to the cluster hold across rollouts."""

from itertools import pairwise

from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.objects import is_true, labels_of
from tests.support import wait_until
from tests.support.node_rollouts import echo, node_rollout
from tests.support.rollouts import assert_nothing_left, cordoned, most_down_at_once, upgrade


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


def test_preflight_waits_for_a_control_plane_that_another_rollout_has_down(make_lab):
    lab = make_lab(workers=0, pace=0.02)
    lab.fault("hang", "cp-1", "echo other")
    on(lab, "other", "cp-1", drain=False)
    wait_until(lambda: lab.ledger("echo other"))
    lab.fault("static-pod-down", "cp-1", "etcd")
    wait_until(lambda: not is_true(lab.get("Pod", "etcd-cp-1", "kube-system"), "Ready"))
    up = upgrade(lab, gates="start")
    up.until("Running", "noderollout/other to bring the control plane cp-1 back")
    lab.clear_faults()
    up.until("Running", "slipway approve")


def test_a_hook_that_runs_once_is_shared_moves_off_a_node_that_left_and_repeats_no_job(make_lab):
    lab = make_lab(workers=3, pace=0.02)
    in_a_job = {"job": {"image": "tools:1"}}
    sides = {"before": [echo("set")], "after": [echo("unset") | in_a_job], "undo": [echo("undo")]}
    lab.apply(NODE_HOOK.new("noout") | {"spec": sides | {"once": True}})

    def said():
        return [run.argv[1] + f" {run.node}" * (run.argv[1] != "unset") for run in lab.ledger("echo")]

    lab.fault("fail", "worker-2", "echo long")
    long = on(lab, "long", "worker-1", "worker-2", drain=False, policy={"gates": ["start"]})
    long.until("Running", "approval")
    lab.delete("Node", "worker-1")
    long.answer("approve")
    long.until("Failed", "long failed")
    on(lab, "quick", "worker-3", drain=False).until("Succeeded")
    assert said() == ["set worker-2", "long worker-2", "set worker-3", "quick worker-3"]

    lab.fault("hang", "worker-2", "echo undo")
    long.set(cancel="true")
    wait_until(lambda: lab.ledger("echo undo"))
    late = on(lab, "late", "worker-3", drain=False)
    late.until("Running", "noderollout/long to finish taking back hook noout")
    lab.fault("hang", step="echo unset")
    lab.clear_faults(node="worker-2")
    wait_until(lambda: lab.ledger("echo unset"))
    long.until("Cancelled")

    lab.stop_worker()
    lab.kubectl("delete", "jobs", "--all", "--namespace", "slipway-system")
    lab.clear_faults()
    lab.start_worker()
    late.until("Failed", "its outcome is unknown")
    late.answer("skip")
    late.until("Succeeded")
    assert said()[4:] == ["undo worker-2", "set worker-3", "late worker-3", "unset", "undo worker-3"]
    assert_nothing_left(lab)
    wait_until(lambda: not [each for each in lab.list("ConfigMap", "slipway-system") if "hook" in str(labels_of(each))])
