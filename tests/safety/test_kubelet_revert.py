"""A kubelet that does not come back is put back, by the agent alone or on request."""

from tests.support import wait_until
from tests.support.rollouts import TARGET, assert_nothing_left, cordoned, kubelets, locks, upgrade

OLD = "v1.33.5"
CONFIG, FLAGS = "var/lib/kubelet/config.yaml", "var/lib/kubelet/kubeadm-flags.env"


def test_the_agent_reverts_a_dead_kubelet_with_the_api_server_down_and_a_retry_goes_on(make_lab):
    lab = make_lab(workers=2, proxy=True)
    lab.set_version("cp-1", control_plane=TARGET, kubelet=TARGET)
    root = lab.root("worker-1")
    config = (root / CONFIG).read_text()
    lab.fault("hang", "worker-1", "restart kubelet")
    lab.fault("never-ready", "worker-1", output="failed to run Kubelet: no cgroup v2")
    up = upgrade(lab, ready_timeout="5s")
    wait_until(lambda: lab.ledger("restart kubelet"))
    assert (root / CONFIG).read_text() != config
    lab.fault("api-outage")
    lab.clear_faults("hang")

    wait_until(lambda: len(lab.ledger("restart kubelet")) == 2)
    assert OLD in (root / "usr/bin/kubelet").read_text()
    assert (root / CONFIG).read_text() == config
    lab.kill_agents("worker-1")
    up.set(ready_timeout="5m")
    lab.clear_faults()
    message = up.until("Failed").message
    assert f"the kubelet {TARGET} did not come up. {OLD} was put back with its files, and is running" in message
    assert "no cgroup v2" in message
    assert [run.node for run in lab.ledger("restart kubelet")] == ["worker-1"] * 2
    assert (kubelets(lab)["worker-1"], cordoned(lab)) == (OLD, {"worker-1"})

    ran, remaining = lab.slipway("agent", "journal", "--host-root", root).stdout.split("Remaining:")
    assert "$ /usr/bin/kubeadm upgrade node  (exit 0;" in ran
    assert remaining.strip() == f"upgrade kubelet and kubectl to {TARGET}"
    assert "Add --cancel" in lab.slipway("rollback", "up", "--node", "worker-1").stderr

    (root / FLAGS).write_text('KUBELET_KUBEADM_ARGS="--v=2"\n')
    up.answer("retry")
    up.until("Succeeded")
    assert set(kubelets(lab).values()) == {TARGET}
    assert f"kubeadm {TARGET}" in (root / CONFIG).read_text()
    assert "--v=2" in (root / FLAGS).read_text()
    assert len(lab.ledger("upgrade node", node="worker-1")) == 1

    assert "has replaced no kubelet on cp-1" in lab.slipway("rollback", "up", "--node", "cp-1").stderr
    rolled = lab.slipway("rollback", "up", "--node", "worker-2", "--wait")
    assert rolled.exit_code == 0, rolled.output
    assert kubelets(lab)["worker-2"] == OLD
    assert (lab.root("worker-2") / CONFIG).read_text() == config
    assert len(lab.timeline("cordon", node="worker-2")) == 2

    up.delete()
    up.until_gone()
    pool = ("-l", "!node-role.kubernetes.io/control-plane")
    assert "give the earlier version with --to" in lab.slipway("rollback", "up", *pool).stderr
    unkept = lab.slipway("rollback", *pool, "--to", "v1.33.0", "--wait")
    assert f"roll back to one that is kept: {OLD}" in unkept.output
    assert len(lab.timeline("cordon")) == 3
    lab.delete("Operation", "rollback-worker-1-and-1-more")
    rolled = lab.slipway("rollback", *pool, "--to", OLD, "--wait")
    assert rolled.exit_code == 0, rolled.output
    assert (kubelets(lab), len(lab.timeline("cordon"))) == ({"cp-1": TARGET, "worker-1": OLD, "worker-2": OLD}, 4)
    assert_nothing_left(lab)


def test_a_node_that_a_failed_upgrade_holds_is_rolled_back_by_cancelling_it(make_lab):
    lab = make_lab(workers=1)
    lab.set_version("cp-1", control_plane=TARGET, kubelet=TARGET)
    lab.fault("fail", "worker-1", "restart kubelet")
    up = upgrade(lab)
    up.until("Failed")
    installed = lab.root("worker-1") / "usr/bin/kubelet"
    assert TARGET in installed.read_text()
    rolled = lab.slipway("rollback", "up", "--node", "worker-1", "--cancel", "--wait")
    assert rolled.exit_code == 0, rolled.output
    up.until("Cancelled")
    assert OLD in installed.read_text()
    assert_nothing_left(lab)


def test_a_rollback_ends_an_upgrade_that_has_moved_on_and_a_second_upgrade_keeps_the_first_files(make_lab):
    lab = make_lab(workers=2)
    lab.set_version("cp-1", control_plane=TARGET, kubelet=TARGET)
    files = [lab.root("worker-2") / name for name in (CONFIG, FLAGS)]
    config = files[0].read_text()
    lab.fault("hang", "worker-2", "upgrade node")
    first = upgrade(lab)
    wait_until(lambda: lab.ledger("upgrade node", node="worker-2"))
    undone = lab.slipway("rollback", "--node", "worker-2", "--to", OLD)
    assert (undone.exit_code, "is not done with worker-2. Cancel operation/up" in undone.stderr) == (2, True)
    assert lab.slipway("rollback", "up", "--node", "worker-1", "--cancel").exit_code == 0
    lab.clear_faults()
    first.until("Cancelled")
    wait_until(lambda: kubelets(lab)["worker-1"] == OLD and not locks(lab))
    assert kubelets(lab)["worker-2"] == OLD and files[0].read_text() != config

    edited = 'KUBELET_KUBEADM_ARGS="--v=2"\n'
    files[1].write_text(edited)
    second = lab.slipway("upgrade", "--name", "second", "--to", TARGET, "--exclude", "worker-1", "--wait")
    assert second.exit_code == 0, second.output
    kept = lab.root("worker-2") / "var/lib/slipway/kept" / OLD
    assert [(kept / file.name).read_text() for file in files] == [config, edited]
