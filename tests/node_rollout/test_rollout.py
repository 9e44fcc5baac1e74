"""Own steps and reboots, end to end."""

from pathlib import Path

from slipway_operator.core.objects import condition_of, name_of
from tests.support import guarded_workload, stays, wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import WORKERS, boot_ids, node_rollout
from tests.support.rollouts import Rollout, assert_budgets_kept, assert_nothing_left, cordoned, repeats

EXAMPLES = Path(__file__).parents[2] / "examples" / "node-rollout"


def test_the_example_runs_its_step_on_and_reboots_each_worker_once(make_lab):
    lab = make_lab(workers=2)
    guarded_workload(lab, replicas=2)
    before = boot_ids(lab)
    patch = Rollout(lab, lab.apply(EXAMPLES / "check-disks.yaml"))
    lab.kubectl("wait", "nro/check-disks", "--for=condition=AwaitingApproval", "--timeout=120s")
    head, row = lab.kubectl("get", "noderollouts").stdout.splitlines()
    assert head.split() == ["NAME", "PHASE", "DONE", "WAITING", "FOR", "AGE"]
    assert row.split()[:6] == ["check-disks", "Running", "1/2", "approval", "of", "workers"]
    assert {run.node for run in lab.ledger()} == {"worker-1"}
    patch.answer("approve")
    lab.kubectl("wait", "nro/check-disks", "--for=condition=Complete", "--timeout=120s")

    commands = ["touch /forcefsck", "systemctl reboot"]
    assert [(run.node, run.command) for run in lab.ledger()] == [(f"worker-{n}", c) for n in (1, 2) for c in commands]
    story = [each.event for each in lab.timeline("cordon", "not-ready", "uncordon", node="worker-1")]
    assert story[story.index("cordon") :] == ["cordon", "not-ready", "uncordon"]
    rebooted = {node: boot for node, boot in boot_ids(lab).items() if boot != before[node]}
    assert {r["spec"]["nodeName"]: r["status"]["bootId"] for r in lab.list("RolloutRecord")} == rebooted
    assert rebooted.keys() == {"worker-1", "worker-2"}
    conditions = {each["type"]: each["status"] for each in patch.status["conditions"]}
    others = ("Failed", "Progressing", "AwaitingApproval", "Reconciling", "Stalled")
    assert conditions == {"Complete": "True", "Ready": "True"} | dict.fromkeys(others, "False")
    assert_budgets_kept(lab)
    assert_nothing_left(lab)
    patch.until("Succeeded")
    save_history(lab, patch.workflow_id, "node-rollout-approved")
    patch.delete()
    wait_until(lambda: not lab.list("RolloutRecord"))


def test_the_shortcut_drains_and_reboots_only_the_nodes_that_ask_for_it(make_lab):
    """worker-1 hides its kernel. worker-2 has a new one and no marker, and boots the old one again."""
    lab = make_lab(workers=2, agents="processes")
    for kernel in (lab.root("worker-1") / "boot").iterdir():
        kernel.unlink()
    (lab.root("worker-2") / "boot/vmlinuz-6.1.0-40-amd64").touch()
    (lab.root("worker-2") / "proc/stat").write_text("btime 1\n")
    result = lab.slipway("reboot", "--if-required", "-l", "!node-role.kubernetes.io/control-plane", "--wait")

    assert result.exit_code == 0, result.output
    assert [run.node for run in lab.ledger("reboot") if run.argv[0] == "systemctl"] == ["worker-2"]
    assert [each.node for each in lab.timeline("cordon")] == ["worker-2"]
    assert lab.get("NodeRollout", "reboot")["status"]["progress"] == "2/2"
    (event,) = [each for each in lab.list("Event") if each["reason"] == "RebootWarning"]
    assert event["type"] == "Warning"
    for text in (event["message"], " ".join(result.output.split())):
        assert "Cannot tell whether a reboot is required on worker-1: it shows no kernel" in text
        assert "on worker-2: the kernel 6.1.0-40-amd64 was there before the last boot" in text


def test_a_reboot_that_outlasts_its_deadline_is_not_repeated_by_a_retry(make_lab):
    lab = make_lab(workers=1)
    lab.fault("stuck-boot")
    policy = {"commandTimeout": "2s"}
    reboot = node_rollout(lab, nodeSelector=WORKERS, reboot="Always", policy=policy)
    reboot.until("Failed", "worker-1: reboot failed: timed out after 2s")
    assert "worker-1 is still cordoned" in condition_of(reboot.get(), "Failed")["message"]

    reboot.patch({"spec": {"policy": {"commandTimeout": "1h"}}})
    reboot.answer("retry")
    stays(lambda: cordoned(lab) == {"worker-1"}, seconds=1)
    lab.clear_faults()
    assert "edited" not in reboot.until("Succeeded").message
    assert [run.command for run in lab.ledger()] == ["systemctl reboot"]
    assert_nothing_left(lab)
    save_history(lab, reboot.workflow_id, "node-rollout-retried")


def test_only_a_new_boot_id_proves_a_reboot(make_lab):
    lab = make_lab(workers=1)
    before = boot_ids(lab)
    lab.fault("fail", step="systemctl reboot", output="Operation inhibited by backup")
    reboot = node_rollout(lab, nodeSelector=WORKERS, reboot="Always", policy={"readyTimeout": "2s"})
    reboot.until("Failed", "Operation inhibited by backup")

    lab.fault("ignored-reboot")
    reboot.answer("retry")
    reboot.until("Failed", "still in the same boot")
    assert boot_ids(lab) == before

    reboot.set(ready_timeout="15m")
    lab.execute("worker-1", "systemctl", "reboot")
    wait_until(lambda: boot_ids(lab) != before)
    reboot.answer("retry")
    reboot.until("Succeeded")
    assert len(lab.ledger("reboot")) == 3  # The refused one, the ignored one, and the person's.


def test_a_refused_rollout_says_why_and_runs_its_arguments_as_text_once_corrected(make_lab):
    lab = make_lab(workers=1)
    steps = [{"name": "greet", "command": ["echo", "$HOME; rm -f x", "${PATH}"]}]
    job = node_rollout(lab, nodeSelector={"matchLabels": {"pool": "typo"}}, steps=steps, drain=False)
    job.until("Failed", "spec.nodeSelector: no node matches pool=typo")
    assert condition_of(job.get(), "Failed")["reason"] == "Refused"

    job.patch({"spec": {"nodeSelector": None}})
    job.until("Succeeded")
    assert [(run.node, run.argv) for run in lab.ledger()] == [
        (name_of(n), steps[0]["command"]) for n in lab.list("Node")
    ]
    assert not repeats(lab)
    assert not lab.timeline("cordon")
