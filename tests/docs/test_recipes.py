"""Each recipe's commands, typed in order, with the result that the recipe promises."""

import json
import os
import re
import subprocess

import pytest

from slipway_operator.core.objects import is_true
from slipway_operator.lab.install import cache_dir, install
from tests.docs.pages import ROOT, blocks, typed_lines, write_launcher
from tests.support import stays, wait_until
from tests.support.bare import only_a_kubeconfig, strip, traces
from tests.support.rollouts import TARGET, Rollout, assert_nothing_left, custom, kubelets

pytestmark = pytest.mark.slow

CYCLE = ("kubectlDrain", "kubeadmUpgradeNode", "kubectlUncordon")
KURED = {
    "apiVersion": "apps/v1",
    "kind": "DaemonSet",
    "metadata": {"name": "kured", "namespace": "kube-system"},
    "spec": {
        "selector": {"matchLabels": {"name": "kured"}},
        "template": {
            "metadata": {"labels": {"name": "kured"}},
            "spec": {"containers": [{"name": "kured", "image": "ghcr.io/kubereboot/kured:1.17.1"}]},
        },
    },
}


def only_try_the_chart(reader):
    """Its pods need a container engine, so the API server only tries the release, and the lab's worker serves."""
    reader.env["PATH"] += f":{install(['kubernetes-helm=4.2.0'])}"
    reader.words["helm upgrade"] = "helm upgrade --dry-run=server --take-ownership"


def open_the_window(lab, policy):
    lab.patch("MaintenancePolicy", policy, {"spec": {"policy": {"window": None}}})


def ask_for_a_reboot(lab, node):
    marker = lab.root(node) / "run/reboot-required"
    marker.parent.mkdir(exist_ok=True)
    marker.touch()


def rebooted(lab):
    return [run.node for run in lab.ledger("systemctl reboot")]


def test_the_readme(read):
    lab, reader = read("README.md", workers=1)
    reader.words["--soak 10m"] = "--soak 1s"
    reader.types("slipway upgrade")
    assert set(kubelets(lab).values()) == {TARGET}
    lab.call("real_packages")
    lab.call("publish", packages={"openssl": "3.0.2-1"}, security=True)
    reader.types("slipway reboot")
    assert {lab.call("installed", node=node)["openssl"] for node in kubelets(lab)} == {"3.0.2-1"}


def test_a_first_upgrade_works_word_for_word_in_an_empty_home(make_lab, tmp_path):
    own = make_lab(workers=0, pace=0, worker=False)
    strip(own)
    write_launcher(tmp_path / "bin")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = f"{tmp_path / 'bin'}:{os.environ['PATH']}"
    env = {"HOME": str(tmp_path), "PATH": path, "SLIPWAY_CACHE_DIR": str(cache_dir())}
    env = own.env() | only_a_kubeconfig(own, tmp_path / "state") | env
    lines = [re.sub(rf"( {TARGET}| uninstall)$", r"\1 --yes", line) for line in typed_lines("first-upgrade.md")]
    script = "\n".join(["trap 'slipway lab down' ERR", *lines])
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("exit 1", "no space left on device", "slipway retry operation/to-1-34", "Succeeded"):
        assert words in done.stdout
    assert (kubelets(own), traces(own)) == ({"cp-1": TARGET}, [])
    assert "cp-1" in (tmp_path / "upgrade.html").read_text()


def test_patch_night(read):
    lab, reader = read("patch-night.md", workers=2)
    lab.call("real_packages")
    lab.call("publish", packages={"openssl": "3.0.2-1"}, security=True)
    assert "Installed 1 package (openssl=3.0.2-1) on 3 nodes" in reader.types("slipway reboot")
    lab.call("publish", packages={"linux-image-amd64": "6.1.40-1"})
    assert "on 2 nodes" in reader.types("slipway approve")
    lab.call("publish", packages={"containerd": "2.1.4-1"})
    assert "containerd://2.1.4" in reader.types("slipway upgrade")
    assert set(rebooted(lab)) == kubelets(lab).keys()

    lab.call("publish", packages={"openssl": "3.0.3-1"}, security=True)
    reader.types("slipway status")
    open_the_window(lab, "cluster")
    wait_until(lambda: {lab.call("installed", node=node)["openssl"] for node in kubelets(lab)} == {"3.0.3-1"})


def test_replacing_kured(read):
    lab, reader = read("replacing-kured.md", workers=1)
    lab.apply(KURED)
    ask_for_a_reboot(lab, "worker-1")
    only_try_the_chart(reader)
    assert "kube-system/kured" in reader.types("slipway plan")
    reader.types("kubectl apply")
    open_the_window(lab, "reboots")
    reader.types("kubectl -n kube-system delete")
    stays(lambda: not lab.list("NodeRollout"))
    reader.types("slipway status")
    wait_until(lambda: is_true(lab.get("MaintenancePolicy", "reboots"), "Ready"))
    assert rebooted(lab) == ["worker-1"]


@pytest.mark.parametrize("has_registry", [True, False])
def test_an_offline_site(read, tmp_path, has_registry):
    lab, reader = read("offline-site.md", workers=1, worker=False)
    strip(lab)
    reader.env |= only_a_kubeconfig(lab, tmp_path / "state")
    reader.words |= {
        "/usr/local/bin/temporal": reader.env.pop("SLIPWAY_TEMPORAL_BINARY"),
        "https://mirror.example/release": lab.home.release_url,
        "slipway upgrade": "slipway upgrade --yes",
    }
    (reader.folder / "ca.crt").write_text((lab.home.pki / "ca.crt").read_text())
    (reader.folder / "upgrade.yaml").write_text(blocks("offline-site.md", "yaml")[0])
    with_registry, without = (line for line in reader.ahead if line.startswith("slipway upgrade"))
    reader.ahead.remove(without if has_registry else with_registry)

    listed = reader.types("slipway mirror")
    assert f"kube-apiserver:{TARGET}" in listed and "python:3.13.7-slim-trixie" in listed
    assert "mirror.example/python" in reader.types("slipway upgrade")
    assert set(kubelets(lab).values()) == {TARGET}
    if has_registry:
        reader.types("kubectl -n slipway-system create configmap upgrade")


def test_a_fleet(read, second_lab):
    """The hub's own cluster is dev."""
    hub, reader = read("fleet.md")
    east = second_lab(workers=1, pace=0)
    ask_for_a_reboot(east, "worker-1")
    contexts = []
    for name, lab in (("dev", hub), ("east", east)):
        config = json.loads(lab.kubectl("config", "view", "--raw", "--flatten", "--minify", "-o", "json").stdout)
        config["clusters"][0]["name"] = config["users"][0]["name"] = config["current-context"] = name
        config["contexts"] = [{"name": name, "context": {"cluster": name, "user": name}}]
        contexts.append(reader.folder / f"{name}.json")
        contexts[-1].write_text(json.dumps(config))
    reader.env["KUBECONFIG"] = ":".join(map(str, contexts))
    only_try_the_chart(reader)

    reader.types("kubectl --context east apply")
    east.patch("MaintenancePolicy", "cluster", {"spec": {"packages": None, "policy": {"window": None}}})
    wait_until(lambda: rebooted(east) and is_true(east.get("MaintenancePolicy", "cluster"), "Ready"))
    assert re.search(rf"^east +{east.fleet.version} ", reader.types("slipway list --fleet"), re.MULTILINE)

    reader.types("slipway apply")
    shorter = [{"op": "replace", "path": "/spec/stages/0/soak", "value": "1s"}]
    hub.kubectl("patch", "fleetrollout", "to-1-34", "--type=json", "-p", json.dumps(shorter))
    reader.types("kubectl wait")
    assert (set(kubelets(hub).values()), set(kubelets(east).values())) == ({TARGET}, {east.fleet.version})
    reader.types("slipway approve")
    assert set(kubelets(east).values()) == {TARGET}


def test_being_paged(read):
    lab, reader = read("being-paged.md", workers=1)

    def paged_for(name, fault):
        before = len(lab.ledger("upgrade node"))
        lab.fault(fault, "worker-1", "upgrade node", output="disk full")
        job = custom(lab, *CYCLE, name=name)
        reader.words |= {"NAME": job.name, "NODE": "worker-1", "UID": job.uid}
        wait_until(lambda: len(lab.ledger("upgrade node")) > before)
        return job

    paged_for("failed", "fail").until("Failed")
    assert "slipway retry operation/failed" in reader.types("slipway status")
    assert "disk full" in reader.types("slipway logs")
    assert "Succeeded" in reader.types("slipway retry")

    paged_for("silent", "hang")
    lab.fault("kubelet-down", "worker-1")
    reader.types("slipway watch", exits=1)
    assert "worker-1" in reader.types("slipway skip")
    Rollout(lab, lab.get("Operation", "silent")).until("Succeeded")
    lab.clear_faults()

    job = paged_for("abandoned", "hang")
    lab.kill_worker()
    job.delete()
    reader.types("kubectl patch")
    job.until_gone()
    assert_nothing_left(lab)
