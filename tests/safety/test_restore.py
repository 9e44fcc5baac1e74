"""The runbook in docs/recovery.md, against a real etcd. A restore turns revisions back, so it gets its own lab."""

import re

import pytest

from labs.real.recovery import runbook_blocks
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.servers import servers
from slipway_operator.lab.settings import Fleet
from tests.support import wait_until, waiting
from tests.support.histories import save_history
from tests.support.rollouts import TARGET, upgrade

pytestmark = pytest.mark.e2e


@pytest.fixture
def lab(tmp_path):
    lab = Lab.up(tmp_path / "lab", Fleet(control_planes=1, workers=1, pace=0.1, agents="shared"), detached=False)
    waiting.labs_in_use.append(lab)
    yield lab
    waiting.labs_in_use.clear()
    lab.down()


def test_the_runbook_restores_the_cluster_and_slipway_stops(lab):
    root, ports = lab.root("cp-1"), lab.home.settings.ports
    (root / "mnt/share").mkdir(parents=True)
    lab.apply(CONFIG_MAP.new("before", "default"))
    lab.fault("fail", "cp-1", "restart kubelet")
    up = upgrade(lab, backup_copy_dir="/mnt/share")
    up.until("Failed", "restart kubelet")
    lab.apply(CONFIG_MAP.new("after", "default"))
    manifest = root / "etc/kubernetes/manifests/kube-apiserver.yaml"
    assert TARGET in manifest.read_text()
    (backup,), (copy,) = (
        root.glob(f"{folder}/*-before-{TARGET}*") for folder in ("var/lib/slipway/backups", "mnt/share")
    )
    assert (backup / "SHA256SUMS").read_text() == (copy / "SHA256SUMS").read_text()
    assert not any(file.stat().st_mode & 0o077 for file in (backup, copy, *backup.iterdir(), *copy.iterdir()))
    ran = len(lab.ledger())

    for name in ("worker", "kube-scheduler", "kube-controller-manager", "kube-apiserver", "etcd"):
        lab.kill(name)
    peer = f"http://127.0.0.1:{ports.etcd_peer}"
    settings = {
        "BACKUP": str(copy),
        "ROOT": str(root),
        "DATA": str(lab.home.state / "etcd"),
        "NAME": "default",
        "PEER": peer,
        "MEMBERS": f"default={peer}",
        "RESTORE": f"{lab.home.settings.programs / 'etcdctl'} snapshot restore",
    }
    (script,) = (block for block in runbook_blocks() if "$RESTORE" in block)
    restored = lab.run("sh", "-ec", f'{script}\ntar -xzf "$BACKUP/kubernetes.tar.gz" -C "$ROOT"', env=settings)
    assert restored.exit_code == 0, restored.output
    lab.start("etcd")
    # This start also serves an API that v1.37 removes, for the last check below.
    server = servers(lab.home)["kube-apiserver"]
    lab.processes.start("kube-apiserver", [*server.argv, "--runtime-config=networking.k8s.io/v1beta1=true"], server.env)
    wait_until(lambda: lab.answers(server.ready_url), timeout=180)
    assert lab.find("ConfigMap", "before")
    assert not lab.find("ConfigMap", "after")
    assert "v1.33.5" in manifest.read_text()

    lab.start_worker()
    up.until(saying="Slipway's records are ahead of the cluster")
    assert up.status["paused"]
    assert len(lab.ledger()) == ran
    save_history(lab, up.workflow_id, "kubeadm-restored")

    lab.request("GET", "/apis/networking.k8s.io/v1beta1/servicecidrs")
    plan = lab.slipway("upgrade", "--to", "v1.37.0", "--name", "next", "--plan").output
    assert re.search(r"\[removed-apis/servicecidrs.v1beta1.networking.k8s.io\].* v1.37 removes.*will block", plan), plan
