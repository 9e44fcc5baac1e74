"""Pause, approval, cancellation, deletion and adoption."""

from datetime import timedelta

import pytest

from slipway_operator.core.agent_pods import AgentSettings, agent_daemon_set
from slipway_operator.core.objects import annotate, name_of
from slipway_operator.core.progress import progress_of
from slipway_operator.core.status import PROGRESS
from slipway_operator.lab.settings import AGENT_IMAGE
from tests.support import guarded_workload, wait_until
from tests.support.histories import save_history
from tests.support.rollouts import (
    TARGET,
    Rollout,
    agents,
    assert_nothing_left,
    cordoned,
    custom,
    kubelets,
    locks,
    reasons,
    repeats,
    upgrade,
)
from tests.support.waiting import stays

JOIN = "kubeadmUpgradeNode"


def joined(lab):
    return [run.node for run in lab.ledger("upgrade node")]


def held_at_the_first_worker(lab, *commands, **options):
    lab.fault("hang", "worker-1", "upgrade node")
    job = custom(lab, *(commands or ("kubectlDrain", JOIN, "pass", "kubectlUncordon")), **options)
    wait_until(lambda: joined(lab))
    return job


def test_pause_lets_the_command_end_and_reaches_all_three_kinds(make_lab):
    lab = make_lab(workers=2)
    job = held_at_the_first_worker(lab)
    job.patch({"spec": {"paused": True}})
    job.until("Paused")
    lab.clear_faults()
    wait_until(lambda: lab.get("RuntimeTask", "job-01-custom-worker-1")["status"]["phase"] == "Paused")
    assert (job.status["paused"], lab.get("RuntimeTaskGroup", "job-01-custom")["status"]["phase"]) == (True, "Paused")
    stays(lambda: joined(lab) == ["worker-1"])

    job.patch({"spec": {"paused": False}})
    job.until("Succeeded")
    assert joined(lab) == ["worker-1", "worker-2"]
    for kind, name in {
        "Operation": "job",
        "RuntimeTaskGroup": "job-01-custom",
        "RuntimeTask": "job-01-custom-worker-1",
    }.items():
        assert (reasons(lab, name)[f"{kind}Paused"], reasons(lab, name)[f"{kind}Restarted"]) == (1, 1)
    save_history(lab, job.workflow_id, "kubeadm-pause")


def test_a_pause_holds_although_every_watch_has_gone_silent(make_lab):
    lab = make_lab(workers=2, proxy=True, watch_silence=4, worker_env={"SLIPWAY_RESYNC": "3600"})
    job = held_at_the_first_worker(lab, JOIN)
    lab.fault("api-silence", step="worker WATCH")
    job.patch({"spec": {"paused": True}})
    lab.clear_faults("hang")
    job.until("Paused", "1 of 2 nodes done")
    assert joined(lab) == ["worker-1"]


def test_controlled_mode_waits_for_approval_of_each_node_under_this_plan(make_lab):
    lab = make_lab(workers=2)
    job = custom(lab, JOIN, spec={"executionMode": "Controlled"}, approve="01-custom/worker-1@00000000")
    job.until("Running", "approval of worker-1")
    stays(lambda: not joined(lab))
    job.answer("approve")
    job.until("Running", "approval of worker-2")
    assert joined(lab) == ["worker-1"]
    job.answer("approve")
    job.until("Succeeded")


def test_an_edit_to_the_plan_is_reported_and_a_mistyped_option_holds_new_nodes(make_lab):
    lab = make_lab(workers=1)
    lab.fault("hang", "cp-1", "upgrade apply")
    up = upgrade(lab)
    wait_until(lambda: lab.ledger("upgrade apply"))
    up.patch({"spec": {"upgrade": {"kubernetesVersion": "v1.35.0"}}})
    up.until("Running", "edited after the plan was frozen")
    up.set(max_unavailable="lots")
    lab.clear_faults()
    up.until("Running", "valid options")
    assert not lab.timeline("cordon")
    up.set(max_unavailable=None)
    up.until("Succeeded", "edited")
    assert set(kubelets(lab).values()) == {TARGET}


def test_no_eviction_follows_the_cancellation_of_a_blocked_drain(make_lab):
    lab = make_lab(workers=1)
    guarded_workload(lab, replicas=1, min_available=1)
    job = custom(lab, "kubectlDrain", JOIN, "kubectlUncordon", soft_taint="true")
    job.until("Running", "is held by PodDisruptionBudget default/shop (needs 1 healthy, has 1)")
    job.set(cancel="true")
    job.until("Cancelled")
    lab.delete("PodDisruptionBudget", "shop")
    stays(lambda: not lab.timeline("eviction") and not joined(lab))
    assert (job.status["phase"], job.status["errorReason"]) == ("Failed", "Cancelled")
    assert_nothing_left(lab)


@pytest.mark.parametrize("how", ["cancel", "Background", "Foreground"])
def test_kubeadm_runs_to_its_end_under_its_lock_when_the_operation_is_stopped(make_lab, how):
    lab = make_lab(workers=2)
    job = held_at_the_first_worker(lab)
    job.set(cancel="true") if how == "cancel" else job.delete(propagation=how)
    job.until("Cancelling" if how == "cancel" else "Deleting")
    second = custom(lab, JOIN, name="second", exclude="worker-2")
    stays(
        lambda: (
            joined(lab) == ["worker-1"]
            and lab.get("Lease", "slipway-node-worker-1", "slipway-system")["spec"]["holderIdentity"] == job.uid
        )
    )
    wait_until(lambda: "controller-agent-job" in agents(lab))

    lab.clear_faults()
    job.until("Cancelled") if how == "cancel" else job.until_gone()
    second.until("Succeeded")
    first, then = lab.ledger("upgrade node")
    assert (first.exit, then.node) == (0, "worker-1") and first.end <= then.start
    assert_nothing_left(lab)
    save_history(lab, job.workflow_id, f"kubeadm-{'cancel' if how == 'cancel' else 'deletion'}")


def test_agents_that_an_earlier_resource_of_its_name_left_behind_come_with_the_way_out(make_lab):
    lab = make_lab(workers=1)
    settings = AgentSettings(namespace="slipway-system", image=AGENT_IMAGE)
    lab.apply(agent_daemon_set("controller-agent-job", "earlier", settings))
    job = custom(lab, JOIN)
    advice = job.until("Pending", "controller-agent-job").retrying.partition("run: ")[2]
    assert joined(lab) == []
    assert lab.run(*advice.split()).exit_code == 0
    job.until("Succeeded")
    assert_nothing_left(lab)


def test_a_name_that_is_used_again_inherits_nothing(make_lab):
    lab = make_lab(workers=1)
    first = custom(lab, "kubectlDrain", JOIN, "fail")
    first.until("Failed")
    copy = first.get()
    first.delete()
    first.until_gone()
    assert_nothing_left(lab)

    copy["metadata"] = {key: copy["metadata"][key] for key in ("name", "labels", "annotations")}
    again = Rollout(lab, lab.apply({key: value for key, value in copy.items() if key != "status"}))
    again.until("Failed")
    assert joined(lab) == ["worker-1", "worker-1"]
    again.patch({"metadata": {"finalizers": None}})
    again.delete()
    wait_until(lambda: not locks(lab) and not cordoned(lab))


@pytest.mark.parametrize("loss", ["terminated", "database"])
def test_a_lost_workflow_is_rebuilt_finishes_the_node_in_flight_and_waits_for_resume(make_lab, loss):
    lab = make_lab(workers=2, worker_env={"SLIPWAY_RESYNC": "1"})
    job = held_at_the_first_worker(lab)
    if loss == "database":
        lab.wipe_temporal()
    else:
        assert lab.run("temporal", "workflow", "terminate", "-w", job.workflow_id).exit_code == 0
    lab.clear_faults()
    job.until("Paused", "1 of 2 nodes done")
    assert (joined(lab), cordoned(lab), reasons(lab, "job")["Adopted"]) == (["worker-1"], set(), 1)

    job.set(paused=None)
    job.until("Succeeded")
    assert not repeats(lab)
    assert_nothing_left(lab)


def test_a_missing_permission_shows_in_the_status_and_heals(make_lab):
    lab = make_lab(workers=1)
    rules = lab.get("ClusterRole", "slipway-worker-kubeadm")["rules"]
    fewer = [rule for rule in rules if rule.get("resources") != ["runtimetaskgroups"]]
    lab.patch("ClusterRole", "slipway-worker-kubeadm", {"rules": fewer})
    job = custom(lab, "pass")
    assert "runtimetaskgroups" in job.until(saying="is forbidden").retrying
    lab.patch("ClusterRole", "slipway-worker-kubeadm", {"rules": rules})
    assert not job.until("Succeeded").retrying


def test_a_deadline_that_passed_with_no_worker_running_does_not_fail_the_step(make_lab):
    lab = make_lab(workers=1)
    guarded_workload(lab, replicas=1, min_available=1)
    job = custom(lab, "kubectlDrain", "kubectlUncordon")
    job.until("Running", "is held by")
    lab.stop_worker()
    (task,) = lab.list("RuntimeTask")
    progress = progress_of(task)
    long_ago = progress.but(since=progress.since - timedelta(hours=1)).model_dump_json()
    lab.patch("RuntimeTask", name_of(task), annotate({PROGRESS: long_ago}))
    lab.run("temporal", "workflow", "terminate", "-w", job.workflow_id)
    lab.start_worker()
    stays(lambda: job.summary.phase != "Failed", seconds=3)
    lab.delete("PodDisruptionBudget", "shop")
    job.set(drain_timeout="30m")
    wait_until(lambda: lab.timeline("eviction"))
    wait_until(lambda: not cordoned(lab))
