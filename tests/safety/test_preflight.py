"""Preflight and staging stop an upgrade before anything changes."""

import hashlib
import http.server
import shutil
import ssl
import threading
from functools import partial

import pytest

from slipway_operator.lab.machines.binaries import RELEASED, binary
from tests.support import guarded_workload, wait_until
from tests.support.rollouts import TARGET, kubelets, upgrade


def assert_untouched(lab):
    assert (lab.ledger(), lab.timeline("cordon")) == ([], [])


def fill_etcd(lab, node):
    """A sparse file: more data than the disk has room for."""
    data = lab.root(node) / "var/lib/etcd/member/snap/db"
    data.parent.mkdir(parents=True, exist_ok=True)
    with data.open("wb") as file:
        file.truncate(shutil.disk_usage(data).free + 10**11)
    return data


def failures(lab, *nodes):
    def messages():
        tasks = [task for task in lab.list("RuntimeTask") if task.get("status", {}).get("phase") == "Failed"]
        found = {task["spec"]["nodeName"]: task["status"]["errorMessage"] for task in tasks}
        return found.keys() == set(nodes) and found

    return wait_until(messages, f"{nodes} to fail", timeout=120)


def test_each_finding_names_its_object_and_only_its_name_overrides_it(make_lab):
    lab = make_lab(control_planes=2, workers=1)
    guarded_workload(lab, replicas=1, min_available=1)
    data = fill_etcd(lab, "cp-2")
    (lab.root("worker-1") / "etc/default").mkdir()
    flags = lab.root("worker-1") / "etc/default/kubelet"
    flags.write_text('KUBELET_EXTRA_ARGS="--container-runtime=remote --v=2 --network-plugin=cni"\n')
    lab.call("remove_images", node="worker-1", names=["pause", "kube-proxy", "etcd"])
    lab.fault("missing-image", step="pause", count=0)
    manifest = lab.root("cp-1") / "etc/kubernetes/manifests/etcd.yaml"
    healthy = manifest.read_text()
    manifest.write_text(healthy.replace("/etcd/cp-1", "/nothing"))

    plan = lab.slipway("upgrade", "--to", TARGET, "--plan").output
    assert f"{lab.home.release_url}/{TARGET}/bin/linux/amd64/kubelet and its .sha256" in plan
    assert f"images.lab.invalid/kube-apiserver:{TARGET}" in plan
    assert "[budgets/default/shop]" in plan
    assert "[etcd/quorum]" in plan
    lab.delete("Deployment", "shop")

    up = upgrade(lab)
    found = failures(lab, "cp-1", "cp-2", "worker-1")
    assert "[etcd/cp-1] etcd does not answer" in found["cp-1"]
    assert "[disk/cp-2] cp-2 needs " in found["cp-2"]
    assert " bytes for /var/lib/slipway, /etc/kubernetes/tmp" in found["cp-2"]
    for flag in ("--container-runtime", "--network-plugin"):
        assert f"The kubelet {TARGET} rejects {flag} in /etc/default/kubelet on worker-1" in found["worker-1"]
    assert "worker-1 lacks images.lab.invalid/pause:3.10.1 (failed to pull" in found["worker-1"]
    assert_untouched(lab)

    manifest.write_text(healthy)
    flags.unlink()
    lab.clear_faults()
    wait_until(lambda: len(up.summary.questions) == 3)
    tokens = {question.node: question.token for question in up.summary.questions}
    up.set(retry=f"{tokens['cp-1']},{tokens['worker-1']}", skip=tokens["cp-2"])
    up.until("Failed", "preflight found disk/cp-2, and was skipped")
    assert lab.ledger(node="cp-2") == []
    up.set(ignore_findings="disk/cp-2")
    up.answer("retry")
    wait_until(lambda: lab.ledger("upgrade node", node="cp-2"))
    data.unlink()


def test_every_minor_is_staged_first_and_the_disk_is_checked_again_before_each(make_lab):
    lab = make_lab(workers=0, version="v1.32.4")
    lab.fault("missing-file", step=f"{TARGET} kubectl")
    up = upgrade(lab, via="v1.33.5")
    assert f"{TARGET}/bin/linux/amd64/kubectl.sha256: HTTP 404" in up.until("Failed").message
    assert_untouched(lab)

    lab.fault("hang", step="upgrade apply")
    up.answer("retry")
    wait_until(lambda: lab.ledger("upgrade apply"))
    data = fill_etcd(lab, "cp-1")
    lab.fault("missing-file", count=0)
    lab.clear_faults("hang")
    assert f"{TARGET}-00-preflight" in up.until("Failed", "[disk/cp-1]").message
    assert kubelets(lab) == {"cp-1": "v1.33.5"}
    data.unlink()
    up.answer("retry")
    up.until("Succeeded")
    backups = sorted(each.name.partition("-")[2] for each in (lab.root("cp-1") / "var/lib/slipway/backups").iterdir())
    assert backups == ["before-etcd-3.5.32-0", "before-v1.33.5", f"before-{TARGET}"]


@pytest.fixture
def mirror(tmp_path):
    """Serves one release over HTTPS, with a certificate from the lab's own CA."""
    folder = tmp_path / TARGET / "bin/linux/amd64"
    folder.mkdir(parents=True)
    for name in RELEASED:
        (folder / name).write_bytes(binary(name, TARGET))
        (folder / f"{name}.sha256").write_text(hashlib.sha256(binary(name, TARGET)).hexdigest())
    server = http.server.HTTPServer(("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path))

    def serve(lab):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(lab.home.pki / "server.crt", lab.home.pki / "server.key")
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        started.append(server)
        return f"https://127.0.0.1:{server.server_port}"

    started = []
    yield serve
    for each in started:
        each.shutdown()
    server.server_close()


def test_an_offline_site_with_a_private_ca_no_registry_and_no_crictl(make_lab, mirror):
    lab = make_lab(workers=0)
    url = mirror(lab)
    config = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: UpgradeConfiguration\napply: {imagePullPolicy: Never}\n"
    for name, text in {"config": config, "ca": (lab.home.pki / "ca.crt").read_text()}.items():
        lab.apply(
            {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {name: text}},
            "slipway-system",
        )
    lab.execute("cp-1", "crictl", "pull", "images.lab.invalid/etcd:3.5.32-0")
    lab.fault("missing-image", count=0)
    lab.fault("fail", step="crictl", probe=True, exit_code=127, count=0)
    lab.call("remove_images", node="cp-1", names=["coredns"])
    untrusting = upgrade(lab, name="untrusting", release_url=url)
    assert "A private CA goes in slipway.dev/release-ca" in untrusting.until("Failed").message
    untrusting.delete()

    up = upgrade(lab, release_url=url, release_ca="ca", kubeadm_config="config")
    assert "lacks images.lab.invalid/coredns:v1.12.1 (imagePullPolicy is Never)" in up.until("Failed").message
    assert_untouched(lab)
    assert len(lab.ledger("pull", probes=True)) == 1  # The one by hand, above.
    lab.clear_faults("missing-image")
    lab.execute("cp-1", "kubeadm", "config", "images", "pull")
    lab.fault("missing-image", count=0)
    up.answer("retry")
    up.until("Succeeded")
    assert lab.ledger("ctr images list", probes=True)
