"""Hooks around the rollouts of any API."""

from pathlib import Path

import pytest
import yaml

from slipway_operator.activities.rollout.hooks.models import NODE_HOOK, NodeHookSpec, hooks_of, with_hooks
from slipway_operator.core.plan import Stage, Wave
from slipway_operator.core.steps import ApiStep, Drain, Uncordon
from tests.eks_anywhere.fleet import Fleet, ready_for_workers
from tests.support import wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import WORKERS, echo, node_rollout
from tests.support.rollouts import assert_nothing_left, cordoned, custom, locks, reasons

EXAMPLE = Path(__file__).parents[2] / "examples" / "hooks" / "load-balancer.yaml"


def test_hooks_nest_around_an_operation_on_their_own_nodes_and_a_failed_one_stops_the_drain(make_lab):
    lab = make_lab(workers=2)
    lab.kubectl("label", "node", "worker-2", "role=ingress")
    lab.apply(EXAMPLE)
    storage = {"before": [echo("hand", "over", "$(NODE_NAME)")], "after": [echo("take back")]}
    lab.apply(NODE_HOOK.new("storage") | {"spec": storage})
    lab.fault("fail", "worker-1", "hand over", output="replicas are degraded")
    job = custom(lab, "kubectlDrain", "kubectlUncordon")
    assert "replicas are degraded" in job.until("Failed", "worker-1: hook storage: hand over").message
    assert not cordoned(lab)
    job.answer("retry")
    job.until("Succeeded")

    assert [(run.node, run.command) for run in lab.ledger()][1:] == [
        ("worker-1", "echo hand over worker-1"),
        ("worker-1", "echo take back"),
        ("worker-2", "touch /var/lib/out-of-service"),
        ("worker-2", "echo hand over worker-2"),
        ("worker-2", "echo take back"),
        ("worker-2", "rm -f /var/lib/out-of-service"),
    ]
    assert [task["status"]["commandProgress"] for task in lab.list("RuntimeTask")] == ["2/2", "2/2"]
    assert_nothing_left(lab)
    save_history(lab, job.workflow_id, "hooks-retried")


def hook(lab, name, *parts, job=False, **spec):
    where = {"job": {"image": "tools:1"}} if job else {}
    lab.apply(NODE_HOOK.new(name) | {"spec": {part: [echo(name, part) | where] for part in parts} | spec})


def said(lab):
    return [run.command.removeprefix("echo ") for run in lab.ledger()]


def test_a_skip_undoes_the_nodes_hooks_and_one_that_runs_once_wraps_the_approved_rollout(make_lab):
    lab = make_lab(workers=2)
    hook(lab, "all", "before", "after", "undo", once=True, job=True)
    hook(lab, "each", "before", "after", "undo")
    hook(lab, "oneway", "before", "after", job=True)
    lab.fault("fail", step="all before")
    lab.fault("fail", "worker-1", "echo patch")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("patch")], drain=False, policy={"gates": ["start"]})
    job.until("Running", "approval")
    assert not said(lab)
    job.answer("approve")
    assert "kubectl -n slipway-system logs job/" in job.until("Failed", "hook all: all before failed").message
    job.answer("retry")
    job.until("Failed", "patch failed")
    job.answer("skip-node")

    summary = job.until("Succeeded")
    assert "nothing has undone it: oneway on worker-1." in summary.message
    assert summary.left_out == ["worker-1"]
    assert said(lab) == [
        *("all before", "all before"),
        *("each before", "oneway before", "patch", "each undo"),
        *("each before", "oneway before", "patch", "oneway after", "each after"),
        "all after",
    ]
    assert_nothing_left(lab)
    wait_until(lambda: not lab.list("Job") and not lab.list("ConfigMap", labels="slipway.dev/hook"))
    save_history(lab, job.workflow_id, "stages-hooks")

    job.patch({"spec": {"reboot": "Always"}})
    assert job.until("Succeeded", "edited after it had ended").edited
    job.patch({"spec": {"reboot": "Never"}})
    wait_until(lambda: not job.summary.edited)
    assert (reasons(lab, "job")["EditIgnored"], len(said(lab))) == (1, 12)


@pytest.mark.parametrize("way", ["cancel", "delete"])
def test_a_stop_undoes_every_hook_through_a_crash_and_a_failed_undo_waits_for_a_person(make_lab, way):
    lab = make_lab(workers=1)
    hook(lab, "all", "before", "after", "undo", once=True)
    hook(lab, "each", "before", "after", "undo")
    lab.fault("fail", step="echo patch")
    lab.fault("fail", step="all undo", output="monitors are away")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("patch")])
    job.until("Failed")
    if way == "cancel":
        job.set(cancel="true")
    else:
        lab.kill_worker()
        job.delete(propagation="Foreground")
        wait_until(
            lambda: not lab.list("RolloutRecord") and len(lab.list("ConfigMap", labels="slipway.dev/owner-uid")) == 2
        )
        lab.start_worker()

    job.until("Failed", "monitors are away")
    assert (cordoned(lab), locks(lab)) == (set(), {"slipway-node-worker-1"})
    assert lab.slipway("retry", "job").exit_code == 0
    job.until("Cancelled") if way == "cancel" else job.until_gone()
    assert said(lab) == ["all before", "each before", "patch", "each undo", "all undo", "all undo"]
    assert_nothing_left(lab)


def test_the_ceph_example_is_a_valid_hook():
    (spec,) = hooks_of([yaml.safe_load((EXAMPLE.parent / "ceph-noout.yaml").read_text())]).values()
    assert spec.once and spec.undo == spec.after and spec.before[0].job


@pytest.mark.slow
def test_an_eks_anywhere_upgrade_runs_the_hooks_of_the_cluster_that_holds_its_node(make_lab, second_lab):
    management = make_lab(workers=0)
    workload = ready_for_workers(second_lab(workers=1, pace=0.02))
    management.apply(NODE_HOOK.new("other") | {"spec": {"before": [echo("management")]}})
    workload.apply(NODE_HOOK.new("storage") | {"spec": {"before": [echo("out")], "after": [echo("in")]}})
    Fleet(management, workload).upgrade_node("worker-1").until("Succeeded")

    first, *upgrade, last = (run.command for run in workload.ledger())
    assert (first, last) == ("echo out", "echo in")
    assert upgrade
    assert len(workload.ledger("echo")) == 2
    assert_nothing_left(workload)


def test_where_hooks_go_in_a_stage():
    def titles(*steps, non_disruptive=False, **hook):
        stage = Stage(name="s", steps=list(steps), waves=[Wave(name="w", nodes=["n"])], non_disruptive=non_disruptive)
        hooks = {"h": NodeHookSpec(before=[echo("out")], after=[echo("in")], **hook)}
        return [step.title.removeprefix("hook h: ") for step in with_hooks(stage, hooks, {}).steps]

    check = ApiStep(name="check", title="check")
    assert titles(check, Drain(), Uncordon()) == ["check", "out", "drain", "uncordon", "in"]
    assert titles(check) == ["out", "check", "in"]
    assert titles(Drain()) == ["out", "drain"]
    assert titles(check, only_when_draining=True) == titles(check, non_disruptive=True) == ["check"]
