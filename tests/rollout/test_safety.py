"""The safety rules, each on the paths that once broke it. What happened is counted from the lab's own records."""

import re

import pytest

from slipway_operator.core.decisions import decisions_of
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL
from slipway_operator.core.objects import annotations_of, is_true, name_of
from slipway_operator.core.progress import progress_of
from tests.support import guarded_workload, stays, wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import WORKERS, echo, node_rollout
from tests.support.rollouts import Rollout, assert_nothing_left, cordoned, custom, locks, operation, reasons, repeats
from tests.support.workloads import ready_pods

SYSTEM = "slipway-system"


def ran(lab):
    return [f"{run.node} {run.argv[-1]}" for run in lab.ledger()]


def held_at_the_first_step(lab, *, steps=("one", "two"), **spec):
    lab.fault("hang", step="echo one")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo(step) for step in steps], **spec)
    wait_until(lambda: lab.ledger("echo one"))
    return job


def offer_gpus(lab, amount):
    gpus = {"example.com/gpu": amount}
    lab.patch("Node", "worker-1", {"status": {"capacity": gpus, "allocatable": gpus}}, subresource="status")


def delete_all(lab, kind, job, namespace=SYSTEM):
    found = lab.list(kind, namespace, labels=f"slipway.dev/owner-uid={job.uid}")
    assert found
    for each in found:
        lab.delete(kind, name_of(each), namespace)


def test_a_control_plane_waits_for_the_others_and_is_done_only_when_healthy_again(make_lab):
    lab = make_lab(control_planes=3, workers=0, pace=0.05)
    lab.fault("static-pod-down", "cp-3", "etcd")
    wait_until(lambda: not is_true(lab.get("Pod", "etcd-cp-3", "kube-system"), "Ready"))
    lab.fault("static-pod-stuck", "cp-1", "kube-apiserver")
    lab.fault("hang", "cp-2", "echo one")
    selector = {"matchExpressions": [{"key": CONTROL_PLANE_LABEL, "operator": "Exists"}]}
    job = node_rollout(lab, nodeSelector=selector, steps=[echo("one")], reboot="Always", policy={"exclude": ["cp-3"]})

    said = job.until("Running", "cp-3 has no ready etcd").message
    assert "slipway set noderollout/job --override control-plane/cp-3" in said and "The deadline is" in said
    assert (ran(lab), cordoned(lab), locks(lab), reasons(lab, "job")["PlanWarning"]) == ([], set(), set(), 1)

    job.set(override="control-plane/cp-3", ready_timeout="4s")
    job.until("Failed", "it has no ready kube-apiserver")
    assert (ran(lab), cordoned(lab), reasons(lab, "job")["Overridden"]) == (["cp-1 one", "cp-1 reboot"], {"cp-1"}, 1)

    lab.clear_faults("static-pod-stuck")
    job.set(ready_timeout=None)
    job.answer("retry")
    wait_until(lambda: lab.ledger("echo one", node="cp-2"))
    job.set(override=None)
    lab.clear_faults("hang")
    job.until("Running", "cp-2: waiting for the other control planes")
    assert "cp-2 reboot" not in ran(lab)
    lab.clear_faults()
    job.until("Succeeded")


@pytest.mark.parametrize("way", ["cancel", "delete", "skip", "skip-node"])
def test_a_node_is_not_let_go_under_a_command_even_if_its_task_and_record_are_gone(make_lab, way):
    lab = make_lab(workers=1)
    job = held_at_the_first_step(lab, steps=["one"], policy={"commandTimeout": "1s"})
    job.until("Failed", "It was not stopped")
    job.set(command_timeout="0")
    delete_all(lab, "NodeTask", job)
    if way in ("delete", "skip-node"):
        delete_all(lab, "RolloutRecord", job, "")
        lab.kill_agents()
    if way == "cancel":
        job.set(cancel="true")
    elif way == "delete":
        job.delete()
    else:
        job.answer(way)

    assert "--override command/worker-1" in job.until(saying="`echo one` (unit slipway-").message
    assert (cordoned(lab), locks(lab)) == ({"worker-1"}, {"slipway-node-worker-1"})
    lab.clear_faults()
    job.until_gone() if way == "delete" else job.until("Cancelled" if way == "cancel" else "Succeeded")
    assert ran(lab) == ["worker-1 one"]
    assert lab.ledger()[0].end <= lab.timeline("uncordon")[-1].time
    assert_nothing_left(lab)


def test_a_person_may_give_up_on_a_command_and_the_next_rollout_still_finds_it_in_the_journal(make_lab):
    lab = make_lab(workers=1)
    job = held_at_the_first_step(lab, policy={"commandTimeout": "1s"})
    job.until("Failed")
    job.delete()
    job.until("Deleting", "may run on it")
    assert lab.slipway("set", "job", "--override", "command/worker-1").exit_code == 0
    job.until_gone()
    assert reasons(lab, "job")["Overridden"] == 1
    assert_nothing_left(lab)

    other = node_rollout(lab, "other", nodeSelector=WORKERS, steps=[echo("next")])
    other.until("Running", "`echo one`")
    assert (ran(lab), cordoned(lab)) == (["worker-1 one"], set())
    other.set(override="command/worker-1")
    other.until("Succeeded")
    lab.clear_faults()


def test_a_reboot_waits_until_the_node_is_drained_again_and_its_volumes_are_detached(make_lab):
    lab = make_lab(workers=1)
    job = held_at_the_first_step(lab, steps=["one"], reboot="Always", policy={"detachTimeout": "1s"})
    shields = {"cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"}
    assert shields <= annotations_of(lab.get("Node", "worker-1")).keys()
    lab.kubectl("uncordon", "worker-1")
    guarded_workload(lab, replicas=1, min_available=1)
    (pod,) = ready_pods(lab)
    lab.fault("volume-attached", "worker-1")
    wait_until(lambda: lab.faults()[-1]["struck"])
    lab.clear_faults("hang")

    job.until("Running", "is held by PodDisruptionBudget default/shop")
    assert (cordoned(lab), reasons(lab, "job")["Uncordoned"]) == ({"worker-1"}, 1)
    lab.delete("PodDisruptionBudget", "shop")
    assert "--override volumes/worker-1" in job.until("Failed", "volumes to be detached").message
    assert ran(lab) == ["worker-1 one"]
    lab.clear_faults()
    job.set(detach_timeout="5m")
    job.answer("retry")
    job.until("Succeeded")

    (progress,) = map(progress_of, lab.list("RolloutRecord"))
    assert progress.evicted == [f"default/{name_of(pod)}"]
    assert "volumes to be detached" in next(entry.message for entry in progress.log if entry.result == "failed")
    assert not lab.timeline("pod-killed") and not shields & annotations_of(lab.get("Node", "worker-1")).keys()


def test_an_agent_never_preempts_and_no_node_is_drained_for_one_that_cannot_run(make_lab):
    lab = make_lab(workers=1)
    guarded_workload(lab, replicas=2, min_available=0)
    lab.fault("full-node", "worker-1")
    wait_until(lambda: lab.faults()[-1]["struck"])
    policy = {"gates": ["start"], "softTaint": True, "agentTimeout": "4s"}
    job = node_rollout(lab, "a" * 240, nodeSelector=WORKERS, steps=[echo("one")], policy=policy)
    job.until("Running", "approval")
    assert (lab.list("Pod", SYSTEM), lab.get("Node", "worker-1")["spec"].get("taints")) == ([], None)
    assert reasons(lab, job.name)["PlanWarning"] == 1

    job.answer("approve")
    assert "--override agent/worker-1" in job.until("Failed", "does not fit there").message
    lab.patch("Namespace", SYSTEM, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}})
    wait_until(lambda: not lab.list("Pod", SYSTEM))
    job.answer("retry")
    job.until("Failed", "violates PodSecurity")
    assert not lab.timeline("preemption", "eviction", "cordon")

    lab.patch("Namespace", SYSTEM, {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "privileged"}}})
    job.set(override="agent/worker-1", agent_timeout="5m")
    job.answer("retry")
    wait_until(lambda: lab.ledger("echo one"))
    lab.clear_faults()
    job.until("Succeeded")
    assert not lab.timeline("preemption")


def test_a_node_that_is_ready_but_less_healthy_than_before_stays_cordoned(make_lab):
    lab = make_lab(workers=1, pace=0.05)
    lab.kubectl("taint", "node", "worker-1", "example.com/old:NoSchedule")
    offer_gpus(lab, "4")
    lab.fault("bad-condition", output="KernelDeadlock")
    lab.fault("bad-taint", output="example.com/no-network")
    lab.fault("lost-devices")
    job = node_rollout(lab, nodeSelector=WORKERS, reboot="Always", policy={"readyTimeout": "4s"})
    failed = job.until("Failed", "it now has")
    # Kubernetes taints a node that it sees rebooting, and looks again only five seconds later.
    said = re.sub(r", taint node\.kubernetes\.io/unreachable:\w+", "", failed.message)
    problems = "condition KernelDeadlock=True, taint example.com/no-network:NoSchedule"
    assert f"it now has 0 of its 4 example.com/gpu, {problems})" in said
    assert "--override node/worker-1\n" in said and "--override resource/example.com/gpu\n" in said
    assert cordoned(lab) == {"worker-1"}

    lab.clear_faults("bad-condition")
    lab.clear_faults("bad-taint")
    job.set(ready_timeout="15m")
    job.answer("retry")
    for again in range(1, 4):
        lab.kubectl("uncordon", "worker-1")
        wait_until(lambda again=again: reasons(lab, "job")["Uncordoned"] == again and cordoned(lab))
    lab.kubectl("uncordon", "worker-1")
    job.until("Failed", "something keeps uncordoning")

    job.set(override="resource/example.com/gpu")
    job.answer("retry")
    assert "Warning: worker-1 now has 0 of its 4 example.com/gpu." in job.until("Succeeded").message
    lab.clear_faults()


def test_a_node_that_one_stage_drains_and_another_returns_is_judged_by_how_it_served(make_lab):
    lab = make_lab(workers=1)
    offer_gpus(lab, "4")
    lab.fault("hang", "worker-1", "upgrade node")
    groups = [
        {"spec": {"nodeSelector": WORKERS, "template": {"spec": {"commands": [{command: {}}]}}}}
        for command in ("kubectlDrain", "kubeadmUpgradeNode", "kubectlUncordon")
    ]
    job = operation(lab, "split", {"custom": {"workflow": groups}}, ready_timeout="1s")
    wait_until(lambda: lab.ledger("upgrade node"))
    offer_gpus(lab, "3")
    lab.clear_faults()
    job.until("Failed", "uncordon failed")
    assert cordoned(lab) == {"worker-1"}
    job.set(cancel="true")
    assert "Warning: worker-1 now has 3 of its 4 example.com/gpu." in job.until("Cancelled").message

    lab.fault("hang", "worker-1", "upgrade node")
    undrained = custom(lab, "kubeadmUpgradeNode", ready_timeout="1s")
    wait_until(lambda: len(lab.ledger("upgrade node")) == 2)
    offer_gpus(lab, "2")
    lab.clear_faults()
    undrained.until("Failed", "it now has 2 of its 3 example.com/gpu")


def test_a_node_that_never_returns_is_named_and_can_be_left_out_or_cancelled(make_lab):
    lab = make_lab(workers=2, pace=0.05)
    lab.fault("stuck-boot", count=0)
    job = node_rollout(lab, nodeSelector=WORKERS, reboot="Always")
    assert "--override command/worker-1" in job.until("Running", "worker-1 is not Ready, since 20").message
    lab.stop_worker()
    job.set(override="command/worker-1")
    lab.start_worker()
    job.until("Failed", "was given up on")
    job.answer("skip_node")

    wait_until(lambda: lab.ledger("reboot", node="worker-2"))
    job.set(cancel="true")
    said = job.until("Cancelling", "worker-2 is not Ready").message
    assert "--override command/worker-1,command/worker-2" in said
    assert (cordoned(lab), locks(lab)) == ({"worker-2"}, {"slipway-node-worker-2"})
    job.set(override="command/worker-1,command/worker-2")
    assert job.until("Cancelled").message.count("is not Ready") == 2
    assert (cordoned(lab), locks(lab)) == (set(), set())
    lab.clear_faults()


def test_an_answer_counts_for_one_question_of_one_resource_and_is_logged(make_lab):
    lab = make_lab(workers=1)
    lab.fault("fail", step="echo one", count=0)
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("one")], drain=False, policy={"gates": ["start"]})
    job.until("Running", "approval")
    job.set(retry="steps/worker-1/1", soak="1m")
    wait_until(lambda: "slipway.dev/retry" not in annotations_of(job.get()))
    assert lab.slipway("approve", "job").exit_code == 0
    job.until("Failed")
    job.answer("skip")
    job.until("Succeeded")
    assert (ran(lab), reasons(lab, "job")["AnswerRefused"]) == (["worker-1 one"], 1)
    log = decisions_of(exported := job.get())
    assert [entry.text for entry in log] == [
        "refused retry steps/worker-1/1",
        "set soak=1m",
        "approved workers in steps",
        "skipped a step of worker-1 in steps after attempt 1",
    ]
    assert log[2].by.startswith("slipway (") and log[3].by
    save_history(lab, job.workflow_id, "stages-answered")

    job.delete()
    job.until_gone()
    exported["metadata"] = {key: exported["metadata"][key] for key in ("name", "annotations")}
    again = Rollout(lab, lab.apply(exported | {"status": None}))
    again.until("Running", "approval")
    assert [entry.verb for entry in decisions_of(again.get())] == ["refused", "refused"]
    assert ran(lab) == ["worker-1 one"]


def test_an_answer_to_a_failure_that_missed_the_record_is_spent_on_that_failure(make_lab):
    lab = make_lab(workers=1, proxy=True)
    lab.fault("fail", step="echo two", count=0)
    job = held_at_the_first_step(lab)
    lab.fault("api-error", step="worker PATCH rolloutrecords", status=422, count=0)
    lab.clear_faults("hang")
    job.until("Failed")
    lab.clear_faults("api-error")
    job.answer("retry")
    job.until("Failed", "two failed")
    stays(lambda: ran(lab) == ["worker-1 one", "worker-1 two"])


def test_a_slow_eviction_fails_at_the_deadline_and_names_the_pod(make_lab):
    lab = make_lab(workers=1, proxy=True)
    guarded_workload(lab, replicas=1, min_available=0)
    lab.fault("api-slow", step="worker POST eviction", count=0)
    job = node_rollout(lab, nodeSelector=WORKERS, reboot="Always", policy={"drainTimeout": "2s"})
    assert "default/shop-" in job.until("Failed", "timed out after 2s").message
    lab.clear_faults()


def test_a_cancellation_in_temporal_is_for_good(make_lab):
    lab = make_lab(workers=2, worker_env={"SLIPWAY_RESYNC": "1"})
    job = held_at_the_first_step(lab)
    assert lab.run("temporal", "workflow", "cancel", "-w", job.workflow_id).exit_code == 0
    job.until("Cancelling")
    assert cordoned(lab) == {"worker-1"}
    lab.clear_faults()
    job.until("Cancelled")
    wait_until(lambda: "CANCELED" in lab.run("temporal", "workflow", "describe", "-w", job.workflow_id).stdout)
    stays(lambda: ran(lab) == ["worker-1 one"] and job.summary.phase == "Cancelled")
    assert [(entry.verb, entry.by) for entry in decisions_of(job.get())] == [("cancel", "temporal-cancel")]
    assert_nothing_left(lab)
    save_history(lab, job.workflow_id, "stages-cancelled-in-temporal")


def test_what_is_deleted_mid_step_is_made_again_or_reported_as_lost(make_lab):
    lab = make_lab(workers=2)
    lab.fault("hang", "worker-2", "echo one")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("one"), echo("two")])
    lab.fault("hang", "worker-1", "echo two")
    wait_until(lambda: lab.ledger("echo two"))
    lab.stop_worker()
    for kind in ("ConfigMap", "NodeTask", "DaemonSet"):
        delete_all(lab, kind, job)
    delete_all(lab, "RolloutRecord", job, "")
    lab.start_worker()
    lab.clear_faults(node="worker-1")
    wait_until(lambda: lab.ledger("echo one", node="worker-2"))
    assert reasons(lab, "job").items() >= {"PlanRestored": 1, "RecordLost": 1}.items()

    lab.stop_worker()
    delete_all(lab, "ConfigMap", job)
    lab.add_node("worker-3")
    lab.start_worker()
    job.until("Failed", "is lost or damaged")
    assert cordoned(lab) == {"worker-2"}
    job.set(cancel="true")
    job.until("Cancelling", "worker-2")
    lab.clear_faults()
    job.until("Cancelled")
    assert "worker-2 two" not in ran(lab) and not repeats(lab)
    assert_nothing_left(lab)


def test_talkative_steps_fit_on_the_record_and_defaults_fill_in_what_is_not_set(make_lab):
    lab = make_lab(workers=1, worker_env={"SLIPWAY_DEFAULT_OPTIONS": "drain-timeout=7m\nsoak=1h\nbinary-dir=/opt/bin"})
    lab.fault("talkative", step="echo", count=0)
    steps = [echo(str(number)) for number in range(16)]
    job = node_rollout(lab, nodeSelector=WORKERS, steps=steps, drain=False, policy={"soak": "0s"})
    job.until("Succeeded")
    (record,) = lab.list("RolloutRecord")
    assert sum(len(text.encode()) for text in annotations_of(record).values()) < 64_000
    assert len(progress_of(record).log) == 17 and progress_of(record).log[-2].output
    options = {
        key: value for key, value in annotations_of(job.get()).items() if not key.endswith(("status", "decisions"))
    }
    assert options == {"slipway.dev/drain-timeout": "7m"}
