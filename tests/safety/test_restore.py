"""The script in a backup, against a real etcd. A restore turns revisions back, so it gets its own lab."""

import re

import pytest

from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.servers import servers
from slipway_operator.lab.settings import Fleet
from tests.support import wait_until, waiting
from tests.support.histories import save_history
from tests.support.restore import needs_namespaces, run_script
from tests.support.rollouts import TARGET, upgrade

pytestmark = [pytest.mark.e2e, needs_namespaces]


@pytest.fixture
def lab(tmp_path):
    lab = Lab.up(tmp_path / "lab", Fleet(control_planes=1, workers=1, pace=0.1, agents="shared"), detached=False)
    waiting.labs_in_use.append(lab)
    yield lab
    waiting.labs_in_use.clear()
    lab.down()


def _restore(root, data, backup):
    """On the way it makes each mistake that a person might, none of which may cost the present data."""

    def phase(*words, refused=""):
        done = run_script(root, data, f"/{backup.relative_to(root)}/restore.sh", *words)
        assert bool(done.returncode) == bool(refused) and refused in done.stdout, done.stdout

    manifests = sorted((root / "etc/kubernetes/manifests").iterdir())
    present = (data / "member").stat().st_ino
    snapshot = (backup / "etcd.db").read_bytes()
    phase(refused="name a phase")
    phase("data", refused="restore.sh stop")
    (backup / "etcd.db").write_bytes(snapshot[:-1])
    phase("stop", refused="this backup is damaged")
    assert all(file.exists() for file in manifests)
    (backup / "etcd.db").write_bytes(snapshot)
    phase("stop")
    phase("stop")
    phase("start", refused="restore.sh data")
    phase("tidy", refused="restore.sh start")
    phase("data", "/nowhere.db", refused="there is no /nowhere.db")
    (root / "damaged.db").write_bytes(snapshot[:-1] + bytes([snapshot[-1] ^ 1]))
    phase("data", "/damaged.db", refused="sha256")
    assert (data / "member").stat().st_ino == present
    phase("data")
    assert [each.stat().st_ino for each in data.glob("replaced-*")] == [present]
    phase("start")
    phase("tidy")
    assert [each.name for each in data.iterdir()] == ["member"]
    assert sorted((root / "etc/kubernetes/manifests").iterdir()) == manifests


def test_the_script_restores_the_cluster_and_slipway_stops(lab):
    root = lab.root("cp-1")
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
    _restore(root, lab.home.state / "etcd", copy)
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
