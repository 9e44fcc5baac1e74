"""Packages, whileDrained commands and reboots in the lab, counted from its ledger and its timeline."""

from collections import Counter

import pytest

from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.objects import name_of
from slipway_operator.lab.admin import Rejected
from tests.fleet.test_promotion import HOME, add, entry, everything_in_temporal, promote
from tests.support import wait_until
from tests.support.node_rollouts import WORKERS, boot_ids, echo, node_rollout
from tests.support.rollouts import TARGET, Rollout, assert_nothing_left, cordoned, kubelets, most_down_at_once, upgrade

INSTALL = "apt-get install --yes"
MONDAY = {"openssl": "3.0.2-1", "containerd": "2.1.4-1", "linux-image-amd64": "6.1.40-1"}
IN_A_JOB = echo("announce") | {"job": {"image": "tools:1"}}
THURSDAY = {"openssl": "3.0.3-1", "curl": "8.0.2-1"}


def cordons(lab):
    return Counter(moment.node for moment in lab.timeline("cordon"))


def story(lab, node, *steps):
    """The node's cordons and uncordons, with those of its commands that have these words."""
    events = [(moment.time, moment.event) for moment in lab.timeline("cordon", "uncordon", node=node)]
    events += [(run.start, step) for step in steps for run in lab.ledger(step, node=node) if run.argv[0] != "env"]
    return [what for _, what in sorted(events)]


def runtime_of(lab, node):
    return lab.get("Node", node)["status"]["nodeInfo"]["containerRuntimeVersion"]


def test_an_upgrade_drains_each_node_once_and_all_get_the_canarys_versions_after_the_mirror_has_moved_on(make_lab):
    lab = make_lab(workers=2, pace=0)
    lab.call("real_packages")
    lab.call("publish", packages=MONDAY)
    lab.apply(
        NODE_HOOK.new("firmware") | {"spec": {"nodeSelector": WORKERS, "whileDrained": [IN_A_JOB, echo("flash")]}}
    )
    lab.fault("fail", "worker-2", "apt-get update", count=0, probe=True, output="the mirror is away")
    flags = ["--packages", "all", "--reboot", "if-required", "--canary", "1", "--gates", "canary"]
    started = lab.slipway("upgrade", "--to", TARGET, "--name", "up", *flags)
    assert started.exit_code == 0, started.output
    job = Rollout(lab, lab.get("Operation", "up"))
    assert "the mirror is away" in job.until("Failed", "worker-2: download packages").message
    assert not cordons(lab) and not lab.ledger(INSTALL)

    lab.clear_faults()
    lab.call("publish", packages=THURSDAY)
    lab.kill_worker()
    lab.start_worker()
    job.answer("retry")
    job.until("Running", "approval")
    lab.set_version("worker-2", kubelet=TARGET)
    wait_until(lambda: kubelets(lab)["worker-2"] == TARGET)
    job.answer("approve")
    message = job.until("Succeeded").message

    assert "Installed " in message and "openssl=3.0.2-1" in message and "on 3 nodes" in message
    assert cordons(lab) == dict.fromkeys(kubelets(lab), 1)
    steps = (INSTALL, "restart kubelet", "echo flash", "systemctl reboot")
    assert story(lab, "worker-1", *steps) == ["cordon", *steps, "uncordon"]
    assert story(lab, "worker-2", *steps) == ["cordon", INSTALL, *steps[2:], "uncordon"]
    assert len(lab.ledger("echo announce")) == 2
    for node in kubelets(lab):
        assert lab.call("installed", node=node).items() >= (MONDAY | {"curl": "8.0.1-1"}).items()
        assert runtime_of(lab, node) == "containerd://2.1.4"
    assert "installed " in lab.slipway("status", "up").stdout
    histories = everything_in_temporal(lab, job.uid)[1]
    assert "3.0.2-1" in histories and "8.0.1-1" not in histories
    assert_nothing_left(lab)


def test_a_report_touches_nothing_a_bad_runtime_goes_back_and_a_node_with_nothing_due_is_not_drained(make_lab):
    lab = make_lab(workers=2, pace=0)
    lab.call("real_packages")
    lab.call("publish", packages={"openssl": "3.0.2-1"}, security=True)
    first = {"matchLabels": {"kubernetes.io/hostname": "worker-1"}}
    node_rollout(lab, "first", nodeSelector=first, packages=["security"], drain=False).until(
        "Succeeded", "--if-required"
    )
    report = node_rollout(lab, "report", nodeSelector=WORKERS, packages=["security"], reboot="Report")
    assert "Still to install: 1 package (openssl=3.0.2-1) on 1 node." in report.until("Succeeded").message
    records = [each for each in lab.list("RolloutRecord") if each["spec"]["rollout"] == "report"]
    assert {each["spec"]["nodeName"]: each["status"]["pendingPackages"] for each in records} == {
        "worker-1": 0,
        "worker-2": 1,
    }
    assert not cordons(lab)

    booted = boot_ids(lab)
    patched = lab.slipway(
        "reboot", "--if-required", "--packages", "security", "-l", "!node-role.kubernetes.io/control-plane", "--wait"
    )
    assert patched.exit_code == 0, patched.output
    assert (cordons(lab), boot_ids(lab)) == ({"worker-2": 1}, booted)
    assert lab.get("NodeRollout", "reboot")["status"]["progress"] == "2/2"

    lab.call("publish", packages={"containerd": "2.1.4-1"}, flaw="unreported")
    job = node_rollout(lab, nodeSelector=WORKERS, packages=["containerd"], policy={"readyTimeout": "4s"})
    failure = job.until("Failed", "The old container runtime was put back").message
    assert "containerd://2.1.4" in failure and cordoned(lab) == {"worker-1"}
    job.answer("retry")
    wait_until(lambda: len(lab.ledger("restart containerd")) > 2)
    job.set(cancel="true")
    job.until("Cancelled")
    assert story(lab, "worker-1", "restart containerd") == ["cordon", *["restart containerd"] * 4, "uncordon"]
    for node in ("worker-1", "worker-2"):
        assert lab.call("installed", node=node)["containerd"] == "1.7.24-1"
    assert_nothing_left(lab)

    job.delete()
    wait_until(lambda: not lab.find("ConfigMap", f"slipway-pins-{job.uid}", HOME))


def test_while_drained_commands_keep_the_only_nodes_drain_come_before_its_reboot_and_are_undone(make_lab):
    lab = make_lab(workers=0, pace=0)
    with pytest.raises(Rejected, match="cannot go with once"):
        lab.apply(NODE_HOOK.new("bad") | {"spec": {"once": True, "whileDrained": [echo("flash")]}})
    lab.apply(NODE_HOOK.new("firmware") | {"spec": {"whileDrained": [IN_A_JOB]}})
    node_rollout(lab, "stranded", reboot="Always").until("Failed", "a Job has nowhere to run")
    lab.delete("NodeRollout", "stranded")
    during = [echo("flash"), echo("verify")]
    lab.apply(NODE_HOOK.new("firmware") | {"spec": {"whileDrained": during, "undo": [echo("unflash")]}})
    steps = ("echo flash", "echo verify", "echo unflash", "systemctl reboot")

    lab.fault("fail", step="echo verify")
    stopped = node_rollout(lab, "stopped", reboot="Always")
    stopped.until("Failed", "hook firmware: verify failed")
    stopped.set(cancel="true")
    assert "undone" not in stopped.until("Cancelled").message
    assert [run.command for run in lab.ledger()] == list(steps[:3])

    node_rollout(lab, "idle", reboot="IfRequired").until("Succeeded")
    renewed = lab.slipway("renew-certs", "--reboot", "if-required", "--wait")
    assert renewed.exit_code == 0, renewed.output
    assert (cordons(lab), len(lab.ledger("echo"))) == ({"cp-1": 1}, 3)

    rebooted = lab.slipway("renew-certs", "--reboot", "always", "--wait")
    assert rebooted.exit_code == 0, rebooted.output
    assert [run.command for run in lab.ledger()][-3:] == [*steps[:2], steps[3]]
    assert cordons(lab) == {"cp-1": 2}
    assert [name_of(each) for each in lab.list("ConfigMap", HOME, labels="slipway.dev/hook")] == []
    assert_nothing_left(lab)


def test_a_promotion_gives_every_cluster_the_versions_that_the_first_one_soaked(make_lab, second_lab):
    hub = make_lab(workers=0, pace=0)
    dev = second_lab(workers=0, pace=0)
    add(hub, "dev", dev, "--no-own-worker")
    add(hub, "prod", hub)
    for lab in (dev, hub):
        lab.call("real_packages")
        lab.call("publish", packages={"openssl": "3.0.2-1"})
    template = {"kind": "NodeRollout", "spec": {"packages": ["all"]}}
    stages = [{"name": "dev", "clusters": ["dev"]}, {"name": "prod", "clusters": ["prod"], "approval": True}]
    fleet = promote(hub, template, *stages)
    fleet.until("Running", "approval")
    assert entry(fleet, "dev")["state"] == "Succeeded" and not hub.ledger(INSTALL)

    hub.call("publish", packages=THURSDAY)
    fleet.answer("approve")
    fleet.until("Succeeded")
    assert hub.call("installed", node="cp-1") == dev.call("installed", node="cp-1")
    assert hub.call("installed", node="cp-1")["openssl"] == "3.0.2-1"


@pytest.mark.slow
def test_preflight_counts_on_the_downloaded_runtime_and_a_rollback_leaves_the_packages(make_lab):
    old, new = "v1.36.1", "v1.38.0"
    lab = make_lab(control_planes=3, workers=1, version=old, pace=0)
    lab.call("real_packages")
    options = {"packages": "all", "reboot": "always", "drain_once": "true", "via": "v1.37.1"}
    options["ignore_findings"] = f"release/{new}"
    upgrade(lab, new, name="dry", spec={"executionMode": "DryRun"}, **options).until("Succeeded", "dry run done")
    assert not lab.ledger(probes=True)
    blocked = upgrade(lab, new, name="blocked", **options)
    assert "--packages" in blocked.until("Failed", "runtime/containerd").message
    blocked.set(cancel="true")
    blocked.until("Cancelled")

    lab.call("publish", packages={"containerd": "2.1.4-1"})
    job = upgrade(lab, new, **options)
    wait_until(lambda: job.summary.phase in ("Succeeded", "Failed"), timeout=400)
    assert job.summary.phase == "Succeeded", job.summary.message
    assert cordons(lab) == {"cp-1": 2, "cp-2": 2, "cp-3": 2, "worker-1": 1}
    assert Counter(run.node for run in lab.ledger("systemctl reboot")) == dict.fromkeys(kubelets(lab), 1)
    assert most_down_at_once(lab) == 1

    rolled = lab.slipway("rollback", "up", "--node", "worker-1", "--wait")
    assert rolled.exit_code == 0, rolled.output
    assert (kubelets(lab)["worker-1"], runtime_of(lab, "worker-1")) == (old, "containerd://2.1.4")
    assert_nothing_left(lab)
