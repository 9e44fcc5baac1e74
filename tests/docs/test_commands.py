"""The reference's commands, typed in order. `pages.NOT_TYPED` says which are left out, and why."""

import re
from pathlib import Path

import pytest

from slipway_operator.core.objects import is_true
from slipway_operator.lab.install import install
from slipway_operator.lab.ssh_hosts import SshHosts, find_sshd
from tests.docs.pages import PAGES, ROOT, typed_lines, write_launcher
from tests.support import wait_until
from tests.support.reconfigurations import flag, kubelet_setting
from tests.support.rollouts import TARGET, Rollout, assert_nothing_left, custom, kubelets, most_down_at_once, upgrade

NAME = "upgrade-v1-34-3"
CYCLE = ("kubectlDrain", "kubeadmUpgradeNode", "kubectlUncordon")


def test_every_page_that_has_commands_is_read_here():
    tests = Path(__file__).read_text() + Path(__file__).with_name("test_recipes.py").read_text()
    read_here = set(re.findall(r'"([\w/-]+\.md)"', tests))
    assert {page for page in PAGES if typed_lines(page)} == read_here


@pytest.mark.slow
def test_the_command(read):
    lab, reader = read("reference/cli.md", workers=2)
    example = (ROOT / "examples/kubeadm/upgrade.yaml").read_text()
    (reader.folder / "upgrade.yaml").write_text(example.replace("to-1-34", NAME))
    reader.types("slipway report")
    assert "worker-2" in (reader.folder / "change-1234.html").read_text()

    lab.delete("Operation", NAME)
    wait_until(lambda: not lab.find("Operation", NAME))
    lab.fault("fail", "worker-1", "upgrade node", count=0)
    job = custom(lab, *CYCLE, name=NAME, gates="node")
    reader.words["UID"] = job.uid
    reader.types("slipway resume")
    job.until("Running", "approval of worker-1")
    reader.types("slipway approve")
    job.until("Failed")
    reader.types("slipway retry", exits=1)
    reader.types("slipway cancel")
    assert_nothing_left(lab)
    reader.types("slipway replay")

    write_launcher(reader.folder / "bin", "kubectl-slipway")
    assert "Cancelled" in lab.kubectl("slipway", "status", NAME, env=reader.env).stdout


@pytest.mark.slow
def test_rollout_options(read):
    lab, reader = read("reference/rollouts.md")
    lab.fault("hang", "cp-1", "upgrade apply")
    assert "max-unavailable=20%" in reader.types("slipway set")


def test_kubeadm(read):
    lab, reader = read("reference/kubeadm.md")
    reader.types("slipway renew-certs")
    assert kubelets(lab) == {"cp-1": TARGET} and lab.ledger("certs renew")


def test_certificates(read):
    lab, reader = read("reference/certificates.md")
    assert "apiserver" in reader.types("slipway certs")
    reader.types("slipway renew-certs")
    assert lab.ledger("certs renew")


@pytest.mark.slow
def test_preflight(read):
    lab, reader = read("reference/preflight.md")
    lab.fault("missing-file", None, "kubeadm")
    blocked = upgrade(lab)
    blocked.until("Failed")
    reader.words["NAME"] = blocked.name
    reader.types("slipway retry")
    blocked.until("Succeeded")


def test_the_plan(read):
    _, reader = read("reference/plan.md", worker=False)
    assert "Binaries" in reader.types("slipway mirror")
    assert "/pause:3.10.1\n" in reader.types("slipway mirror")


@pytest.mark.slow
def test_recovery(read):
    lab, reader = read("reference/recovery.md", workers=1)
    upgrade(lab).until("Succeeded")
    reader.words |= {"NAME": "up", "worker-3": "worker-1"}
    reader.types("slipway rollback")
    assert kubelets(lab) == {"cp-1": TARGET, "worker-1": lab.fleet.version}


@pytest.mark.slow
def test_a_trial(read):
    lab, reader = read("reference/trial.md")
    for name, then in (("first", "slipway rollback"), ("second", "slipway approve")):
        reader.types("slipway upgrade")
        Rollout(lab, lab.get("Operation", name)).until(saying="approval of the commit")
        reader.types(then)
    assert kubelets(lab) == {"cp-1": TARGET}


@pytest.mark.slow
def test_steps_and_reboots(read):
    lab, reader = read("reference/node-rollout.md", workers=2)
    assert "worker-1" in reader.types("kubectl get rolloutrecords")
    reader.types("kubectl create clusterrolebinding")
    wait_until(lambda: is_true(lab.get("NodeRollout", "check-disks"), "Complete"))


@pytest.mark.slow
def test_reconfiguring(read):
    lab, reader = read("reference/reconfigure.md", workers=1)
    assert "apiServer.extraArgs.event-ttl: (not set) -> 2h" in reader.types("slipway reconfigure")
    assert "api.example.com" in reader.types("slipway reconfigure")
    reader.types("slipway reconfigure")
    assert flag(lab, "cp-1", "event-ttl") == "2h"
    assert "Nothing differs on 2 nodes" in reader.types("slipway reconfigure --check")
    reader.types("kubectl wait")
    assert (flag(lab, "cp-1", "event-ttl"), kubelet_setting(lab, "worker-1", "maxParallelImagePulls")) == (None, 4)


@pytest.mark.slow
def test_the_lab(read):
    _, reader = read("contributing/lab.md", workers=2)
    assert "disk full" in reader.types("slipway upgrade", exits=1)
    assert '"exit": 1' in reader.types("slipway lab ledger")
    reader.types("slipway lab down")


@pytest.mark.slow
def test_eks_anywhere(read):
    lab, reader = read("vendors/eks-anywhere.md", workers=3)
    assert "Succeeded" in reader.types("slipway status")
    assert set(kubelets(lab).values()) == {TARGET}
    assert lab.get("MachineSet", "demo-md-0-1", "eksa-system")["spec"]["template"]["spec"]["version"].startswith(TARGET)
    canary, *others = lab.timeline("cordon", "uncordon")[2:]
    assert (canary.node, others[0].event, others[0].node) == ("worker-1", "uncordon", "worker-1")
    plan = ("plan", "-f", ROOT / "examples/eks-anywhere/control-plane-upgrade.yaml")
    assert "nothing to do" in lab.slipway(*plan).stdout
    lab.patch("Machine", "demo-cp-1", {"spec": {"version": lab.fleet.version}}, "eksa-system")
    planned = lab.slipway(*plan)
    assert (planned.exit_code, "run the upgrader pod" in planned.stdout) == (0, True), planned.output


@pytest.mark.slow
def test_gardener(read):
    _, reader = read("vendors/gardener.md", workers=1)
    assert "gVisor is on 1 node" in reader.types("slipway watch")


@pytest.mark.slow
def test_node_observability(read):
    lab, reader = read("vendors/node-observability.md", workers=1, pace=0.1)
    assert "profiling is on for 1 node" in reader.types("slipway watch")
    reader.types("slipway lab fault --clear")
    assert lab.list("NodeObservabilityMachineConfig") == []


@pytest.mark.skipif(not find_sshd(), reason="needs sshd, from the package openssh-server")
@pytest.mark.slow
def test_the_data_plane(read):
    lab, reader = read("vendors/dataplane.md")
    reader.words["~/.cache/slipway/lab"] = lab.home.path
    assert 'compute-1: failed in task "Install the packages"' in reader.types("slipway watch", exits=1)
    assert (SshHosts(lab).root("compute-0") / "journal").read_text() == "install\n"


@pytest.mark.slow
def test_install(read):
    """The chart's pods and hook would need a container engine, so Helm only has the API server try the release."""
    lab, reader = read("reference/install.md")
    reader.env["PATH"] += f":{install(['kubernetes-helm=4.2.0', 'docker-compose=5.5.1'])}"
    job = custom(lab, "pass", name="to-1-34", selector={})
    job.until("Succeeded")
    reader.words |= {"/UID": f"/{job.uid}", "helm install": "helm install --dry-run=server --take-ownership"}
    reader.words["helm upgrade"] = "helm upgrade --install --dry-run=server --take-ownership --set temporal.address=t:1"
    reader.types("helm upgrade")
    reader.words["workflow terminate"] = "workflow terminate --yes"
    assert "Started batch" in reader.types("temporal workflow terminate")


@pytest.mark.slow
def test_the_kubeadm_examples_run(make_lab):
    lab = make_lab(workers=2)
    lab.kubectl("apply", "-f", ROOT / "examples/kubeadm/overlapping.yaml")
    for name in ("first", "second"):
        Rollout(lab, lab.get("Operation", name)).until("Succeeded")
    assert most_down_at_once(lab) == 2
    careful = Rollout(lab, lab.apply(ROOT / "examples/kubeadm/careful-upgrade.yaml"))
    careful.until("Running", "soak for 10s")
    careful.set(soak="1s")
    careful.until("Succeeded")
    assert_nothing_left(lab)
