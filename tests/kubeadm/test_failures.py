"""When an Operation goes wrong, it stops safely, says why, and goes on only when asked."""

import pytest

from slipway_operator.core.objects import name_of
from tests.support import apply_upstream_crds, guarded_workload, wait_until
from tests.support.histories import save_history
from tests.support.rollouts import (
    TARGET,
    agents,
    assert_nothing_left,
    cordoned,
    custom,
    kubelets,
    locks,
    operation,
    reasons,
    repeats,
    upgrade,
)
from tests.support.waiting import stays
from tests.support.workloads import run_pod


def test_a_failed_apply_runs_once_and_once_more_when_retried(make_lab):
    lab = make_lab(control_planes=2, workers=1)
    lab.fault("fail", "cp-1", "upgrade apply", seconds=1, output="static Pod hash for etcd did not change")
    up = upgrade(lab)
    message = up.until("Failed").message

    for words in (
        "cp-1",
        "upgrade apply",
        "code 1",
        "etcd did not change",
        "runs v1.33.5",
        "slipway retry operation/up",
        "slipway cancel operation/up",
    ):
        assert words in message
    assert (up.status["errorReason"], up.status["errorMessage"]) == ("FailedReplics", message)
    assert "completionTime" not in up.status
    group = lab.get("RuntimeTaskGroup", f"up-{TARGET}-01-upgrade-apply")["status"]
    assert (group["phase"], group["errorReason"], group["failedNodes"]) == ("Failed", "FailedNodes", 1)
    wait_until(lambda: not agents(lab))
    assert locks(lab) == {"slipway-control-plane", "slipway-node-cp-1"}
    assert [run.node for run in lab.ledger("kubeadm upgrade")] == ["cp-1"]

    lab.fault("fail", "cp-1", "upgrade apply")
    up.answer("retry")
    up.until("Failed")
    stays(lambda: len(lab.ledger("upgrade apply")) == 2, "an answer counts once")
    up.answer("retry")
    up.until("Succeeded")
    assert [run.exit for run in lab.ledger("upgrade apply")] == [1, 1, 0]
    assert "errorMessage" not in up.status
    assert_nothing_left(lab)
    save_history(lab, up.workflow_id, "kubeadm-failure-and-retry")


def test_both_recovery_modes_work_on_the_task(make_lab):
    lab = make_lab(workers=1)
    apply_upstream_crds(lab, "kubeadm")
    job, task = custom(lab, "pass", "fail", "pass"), "job-01-custom-worker-1"
    job.until("Failed")
    status = lab.get("RuntimeTask", task)["status"]
    assert (status["phase"], status["errorReason"], status["commandProgress"]) == ("Failed", "ExecutionError", "2/3")

    lab.patch("RuntimeTask", task, {"spec": {"recoveryMode": "RetryFailedCommand"}})
    wait_until(lambda: reasons(lab, task)["CommandError"] == 2)
    assert "recoveryMode" not in lab.get("RuntimeTask", task)["spec"]
    lab.patch("RuntimeTask", task, {"spec": {"recoveryMode": "SkipFailedCommand"}})
    job.until("Succeeded")
    assert reasons(lab, task) == {"CommandCompleted": 2, "CommandError": 2, "TaskErrorRetry": 1, "TaskErrorSkip": 1}


def test_a_node_that_does_not_come_back_stays_cordoned_until_it_is_skipped(make_lab):
    lab = make_lab(workers=2)
    lab.set_version("cp-1", control_plane=TARGET, kubelet=TARGET)
    lab.fault("never-ready", "worker-1")
    up = upgrade(lab, ready_timeout="3s")
    assert "worker-1 is still cordoned" in up.until("Failed", "v1.33.5 was put back").message
    assert (cordoned(lab), lab.ledger("restart kubelet", node="worker-2")) == ({"worker-1"}, [])

    up.set(ready_timeout=None)
    up.answer("skip_node")
    up.until("Succeeded", "Skipped, or gone from the cluster: worker-1")
    assert kubelets(lab)["worker-2"] == TARGET
    assert_nothing_left(lab)


def test_skipping_a_control_plane_never_puts_a_kubelet_ahead_of_it(make_lab):
    lab = make_lab(control_planes=2, workers=0)
    lab.fault("fail", "cp-2", "upgrade node")
    up = upgrade(lab)
    up.until("Failed")
    up.answer("skip_node")
    up.until("Failed", "may not be ahead of the API server on cp-2")
    assert (lab.ledger("restart kubelet"), cordoned(lab)) == ([], set())


def test_a_budget_over_unready_pods_is_named_and_always_allow_lets_the_drain_finish(make_lab):
    lab = make_lab(workers=1)
    guarded_workload(lab, replicas=2, unready=True)
    job = custom(lab, "kubectlDrain", "kubectlUncordon")
    job.until("Running", "is held by PodDisruptionBudget default/shop")
    assert reasons(lab, "job")["PlanWarning"] == 1

    job.set(drain_timeout="1s")
    assert "default/shop-" in job.until("Failed", "unhealthyPodEvictionPolicy").message
    lab.patch("PodDisruptionBudget", "shop", {"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}})
    job.set(drain_timeout=None)
    job.answer("retry")
    job.until("Succeeded")
    assert len(lab.timeline("eviction")) == 2


def test_a_drain_follows_kubectls_rules_and_its_options_can_be_given_meanwhile(make_lab):
    lab = make_lab(workers=1)
    run_pod(lab, "loner", "worker-1")
    run_pod(lab, "batch", "worker-1", labels={"protect": "yes"})
    guarded_workload(lab, replicas=1, min_available=0, pod={"volumes": [{"name": "scratch", "emptyDir": {}}]})
    job = custom(lab, "kubectlDrain", "kubectlUncordon", wait_for_pods="protect=yes")
    message = job.until("Running", "default/loner has no controller").message
    assert "has emptyDir data" in message
    job.set(drain_force="true", drain_delete_emptydir_data="true")
    job.until("Running", "1 pod to leave:\n  default/batch is protected")
    assert not lab.timeline("eviction")

    lab.patch("Pod", "batch", {"metadata": {"annotations": {"lab.slipway.dev/phase": "Succeeded"}}})
    job.until("Succeeded")
    assert not {"loner", "batch"} & {name_of(pod) for pod in lab.list("Pod", "default")}


def test_a_bad_download_or_an_absent_agent_changes_nothing(make_lab):
    lab = make_lab(workers=1)
    lab.fault("bad-checksum", step=f"{TARGET} kubeadm", count=0)
    lab.fault("agent-down", "worker-1", count=0)
    before = (lab.root("cp-1") / "usr/bin/kubeadm").read_bytes()
    upgrade(lab, exclude="worker-1").until("Failed", "checksum")
    custom(lab, "pass", agent_timeout="2s").until("Failed", "waiting for the agent to take its task")
    assert (lab.root("cp-1") / "usr/bin/kubeadm").read_bytes() == before
    assert (lab.ledger("kubeadm upgrade"), cordoned(lab)) == ([], set())


def test_bad_input_is_refused_in_the_status_and_touches_no_node(make_lab):
    lab = make_lab(workers=1)
    refused = {
        "Did you mean DryRun?": upgrade(lab, name="mode", spec={"executionMode": "Dryrun"}),
        "spec.upgrade.kubernetesVersion: '1' is not a version": upgrade(lab, "1", name="short"),
        "would be a downgrade": upgrade(lab, "v1.33.0", name="down"),
        "Did you mean max-unavailable?": upgrade(lab, name="typo", max_unavailble=2),
        "no node matches pool=gpu": custom(lab, "pass", selector={"matchLabels": {"pool": "gpu"}}),
        "set exactly one of": operation(lab, "empty", {}),
    }
    for words, each in refused.items():
        each.until("Failed", words)
        assert each.status["errorReason"] == "InvalidState"
    assert (lab.ledger(probes=True), lab.list("RuntimeTaskGroup")) == ([], [])
    assert_nothing_left(lab)

    mended = refused["Did you mean DryRun?"]
    mended.patch({"spec": {"executionMode": "DryRun"}})
    mended.until("Succeeded", "dry run")
    assert (lab.ledger(probes=True), lab.timeline("cordon")) == ([], [])


@pytest.mark.parametrize("victim", ["worker", "agents"])
def test_kill_9_in_the_middle_of_a_command_repeats_nothing(make_lab, victim):
    lab = make_lab(workers=1, agents="processes" if victim == "agents" else "shared")
    lab.fault("hang", "cp-1", "upgrade apply")
    up = upgrade(lab)
    wait_until(lambda: lab.ledger("upgrade apply"))
    if victim == "worker":
        lab.kill_worker()
        lab.clear_faults()
        lab.start_worker()
    else:
        assert lab.kill_agents()
        lab.clear_faults()
    up.until("Succeeded")
    assert not repeats(lab)
    assert set(kubelets(lab).values()) == {TARGET}
    assert_nothing_left(lab)
    save_history(lab, up.workflow_id, f"kubeadm-success-{victim}-killed")
