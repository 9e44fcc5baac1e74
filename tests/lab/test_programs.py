import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from slipway_operator.core.objects import is_true
from tests.support import wait_until

APPLY = ("/usr/bin/kubeadm", "upgrade", "apply", "v1.34.3", "--yes")
RESTART = ("systemctl", "restart", "kubelet")
IN_UNIT = (
    "systemd-run",
    "--unit=step",
    "--service-type=oneshot",
    "--remain-after-exit",
    "--property=StandardOutput=append:/step.log",
    "--",
)


@pytest.fixture
def lab(make_lab):
    return make_lab(control_planes=2, workers=1, worker=False)


def node_state(lab, name):
    node = lab.get("Node", name)
    return node["status"]["nodeInfo"]["kubeletVersion"], is_true(node, "Ready")


def unit_state(lab):
    shown = lab.execute("cp-1", "systemctl", "show", "step", "--property=ActiveState,LoadState,ExecMainStatus").stdout
    return [line.partition("=")[2] for line in shown.split()]


def refusal(lab, node, *argv):
    result = lab.execute(node, *argv)
    assert result.exit_code != 0
    return result.output


def test_an_upgrade_by_hand(lab):
    lab.preinstall("v1.34.3")
    assert lab.execute("cp-1", "kubeadm", "version", "-o", "short").stdout == "v1.34.3\n"
    assert lab.execute("cp-1", *APPLY, "--dry-run").exit_code == 0
    assert "v1.33.5" in lab.get("ConfigMap", "kubeadm-config", "kube-system")["data"]["ClusterConfiguration"]

    assert "SUCCESS" in lab.execute("cp-1", *APPLY).stdout
    assert lab.execute("cp-2", "kubeadm", "upgrade", "node").exit_code == 0
    assert lab.execute("cp-1", *RESTART).exit_code == 0

    wait_until(lambda: node_state(lab, "cp-1") == ("v1.34.3", True))
    upgrades = [("api-server", "cp-1"), ("api-server", "cp-2"), ("kubelet", "cp-1")]
    wait_until(lambda: [(each.event, each.node) for each in lab.timeline("api-server", "kubelet")] == upgrades)
    assert [(run.node, run.argv[1], run.exit) for run in lab.ledger()] == [
        ("cp-1", "upgrade", 0),
        ("cp-1", "upgrade", 0),
        ("cp-2", "upgrade", 0),
        ("cp-1", "restart", 0),
    ]
    assert "kube-proxy:v1.34.3" in str(lab.get("DaemonSet", "kube-proxy", "kube-system")["spec"])


def test_kubeadm_refuses_what_the_real_one_does(lab):
    assert "Upgrade kubeadm first" in refusal(lab, "cp-1", *APPLY)
    lab.preinstall("v1.35.0", "kubeadm")
    assert "only 1 minor" in refusal(lab, "cp-1", "kubeadm", "upgrade", "apply", "v1.35.0", "--yes")
    lab.preinstall("v1.34.3", "kubeadm")
    assert "unknown flag: --yes" in refusal(lab, "cp-1", "kubeadm", "upgrade", "node", "--yes")
    assert "invalid phase" in refusal(lab, "cp-1", *APPLY, "--skip-phases=addons")
    assert "no such file" in refusal(lab, "cp-1", *APPLY, "--patches=/missing")
    assert "arguments [force patches]" in refusal(lab, "cp-1", *APPLY, "--config=/c", "--patches=/p", "-f")
    assert "Are you sure" in refusal(lab, "cp-1", *APPLY[:-1])
    assert "admin.conf" in refusal(lab, "worker-1", *APPLY)
    lab.kubectl("cordon", "cp-1", "cp-2", "worker-1")
    assert "CreateJob" in refusal(lab, "cp-1", *APPLY)
    (lab.root("cp-1") / "usr/bin/kubeadm").chmod(0o644)
    assert "Permission denied" in refusal(lab, "cp-1", *APPLY)


def test_a_restarted_kubelet_reads_ready_at_its_old_version_for_a_while(make_lab):
    lab = make_lab(worker=False, pace=3600)
    lab.preinstall("v1.33.6")
    assert lab.execute("worker-1", *RESTART).exit_code == 0
    assert node_state(lab, "worker-1") == ("v1.33.5", True)


def test_a_kubelet_newer_than_an_api_server_does_not_come_up(lab):
    lab.set_version("cp-1", control_plane="v1.34.3")
    lab.preinstall("v1.34.3", "kubelet")
    lab.execute("cp-1", *RESTART)
    wait_until(lambda: node_state(lab, "cp-1") == ("v1.33.5", False))
    assert refusal(lab, "cp-1", "systemctl", "is-active", "kubelet") == "activating\n"
    assert "newer than an API server" in lab.execute("cp-1", "journalctl", "-u", "kubelet", "-n", "5").stdout

    lab.set_version("cp-2", control_plane="v1.34.3")
    wait_until(lambda: node_state(lab, "cp-1") == ("v1.34.3", True))


def test_writing_into_the_running_kubelet_is_caught(lab):
    (lab.root("worker-1") / "usr/bin/kubelet").write_text("slipway-lab-binary kubelet v1.33.6\n")
    assert "Text file busy" in refusal(lab, "worker-1", *RESTART)


def test_a_node_is_never_ready_until_the_fault_is_cleared(lab):
    lab.fault("never-ready", "worker-1")
    lab.execute("worker-1", *RESTART)
    wait_until(lambda: not node_state(lab, "worker-1")[1])
    lab.clear_faults()
    wait_until(lambda: node_state(lab, "worker-1")[1])


def test_a_unit_hangs_then_fails_and_can_run_again_once_reset(lab):
    renew = (*IN_UNIT, "/usr/bin/kubeadm", "certs", "renew", "all")
    certificate = lab.root("cp-1") / "etc/kubernetes/pki/apiserver.crt"
    before = certificate.read_text()
    lab.fault("hang", "cp-1", "certs renew")
    lab.fault("fail", step="certs renew", output="disk full", exit_code=3)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(lab.execute, "cp-1", *renew)
        assert wait_until(lab.ledger)[0].end is None
        assert unit_state(lab) == ["activating", "0", "loaded"]
        lab.clear_faults("hang")
        assert running.result().exit_code == 1
    assert unit_state(lab) == ["failed", "3", "loaded"]
    assert (lab.root("cp-1") / "step.log").read_text() == "disk full\n"
    assert "already loaded" in refusal(lab, "cp-1", *renew)
    assert certificate.read_text() == before

    lab.execute("cp-1", "systemctl", "reset-failed", "step")
    assert lab.execute("cp-1", *renew).exit_code == 0
    assert unit_state(lab) == ["active", "0", "loaded"]
    lab.execute("cp-1", "systemctl", "stop", "step")
    assert unit_state(lab) == ["inactive", "0", "not-found"]
    assert [run.exit for run in lab.ledger()] == [3, 0]
    assert certificate.read_text() != before


def test_the_mirror_serves_checksums_and_faults(lab):
    def download(file):
        return lab.http.request("GET", f"{lab.home.release_url}/v1.40.1/bin/linux/arm64/{file}")

    def intact():
        return hashlib.sha256(download("kubelet").data).hexdigest() == download("kubelet.sha256").data.decode()

    lab.fault("bad-checksum", step="kubelet")
    lab.fault("missing-file", step="v1.40.1 kubeadm")
    assert [intact(), intact()] == [False, True]
    assert [download("kubeadm").status, download("kubeadm").status] == [404, 200]
