"""A MaintenancePolicy on a live cluster."""

import json
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import pytest
import urllib3

from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.core.objects import annotations_of, condition_of
from slipway_operator.core.rbac import COMMANDS_POLICY
from slipway_operator.lab.ports import free_port
from tests.support import wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import WORKERS, node_rollout
from tests.support.rollouts import Rollout, agents, assert_nothing_left, custom, kubelets, reasons
from tests.support.waiting import stays


def apply(lab, name="cluster", annotations=None, **spec):
    manifest = MAINTENANCE_POLICY.new(name, annotations=annotations or {}) | {"spec": spec}
    return Rollout(lab, json.loads(lab.kubectl("apply", "-f-", "-ojson", input=json.dumps(manifest)).stdout))


def await_condition(lab, condition, name="mpol/cluster"):
    done = lab.kubectl("wait", name, f"--for=condition={condition}", "--timeout=240s", check=False)
    wait_until(lambda: done.exit_code == 0, f"{name} to be {condition}", timeout=0)


def await_reason(policy, reason):
    def ready():
        obj = policy.get()
        found = condition_of(obj, "Ready")
        return (found["reason"], found["observedGeneration"]) == (reason, obj["metadata"]["generation"]) and found

    return wait_until(ready, f"{policy.name} to be {reason}")


def children(lab):
    found = [annotations_of(each) for kind in ("Operation", "NodeRollout") for each in lab.list(kind)]
    found.sort(key=lambda marks: int(marks["policy.slipway.dev/number"]))
    return [marks["policy.slipway.dev/work"] for marks in found]


def await_children(lab, *works):
    """A policy deletes a child only after its status has the result."""
    wait_until(lambda: tuple(children(lab)) == works, f"the policy's children to be {works}")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "whole", [pytest.param(False, id="short"), pytest.param(True, id="whole", marks=pytest.mark.slow)]
)
def test_a_cluster_is_kept_up_with_kubectl_alone(make_lab, whole):
    """The short form has one bump and one reboot, and kills the worker only in the first."""
    lab = make_lab(workers=1, pace=0.05)

    @contextmanager
    def converges(command, *nodes, kill=whole):
        """Ready is false while the command is held, and true only once it has run on each node."""
        before = len(lab.ledger(command))
        lab.fault("hang", None, command)
        yield
        wait_until(lambda: lab.ledger(command)[before:])
        assert lab.kubectl("wait", "mpol/cluster", "--for=condition=Ready", "--timeout=0", check=False).exit_code
        if kill:
            lab.kill_worker()
            lab.start_worker(wait=False)
        lab.clear_faults()
        await_condition(lab, "Ready")
        assert [run.node for run in lab.ledger(command)[before:]] == list(nodes)

    policy = apply(lab, kubernetesVersion="v1.33.5")
    await_condition(lab, "Ready")
    assert (children(lab), lab.ledger()) == ([], [])

    # First, because an upgrade renews them too.
    with converges("certs renew", "cp-1"):
        apply(lab, kubernetesVersion="v1.33.5", renewCertificatesWithin="120d")
    expiry = datetime.fromisoformat(policy.status["certificates"]["expiry"])
    assert expiry - datetime.now(UTC) > timedelta(days=364)

    for asked, reached in [("v1.33.7", "v1.33.7"), ("v1.34", "v1.34.3")][not whole :]:
        with converges("kubeadm upgrade", "cp-1", "worker-1", kill=True):
            apply(lab, kubernetesVersion=asked)
        assert set(kubelets(lab).values()) == {reached}

    with converges("kubeadm upgrade", "late"):
        lab.add_node("late", version="v1.34.1")
    assert set(kubelets(lab).values()) == {"v1.34.3"}

    apply(lab, kubernetesVersion="v1.34", reboot="IfRequired", checkInterval="5s")
    await_condition(lab, "Ready")
    for node in ["worker-1", "late"][not whole :]:
        with converges("systemctl reboot", node):
            lab.execute(node, "touch", "/run/reboot-required")
        assert not (lab.root(node) / "run/reboot-required").exists()

    await_children(lab, "upgrade", "reboot" if whole else "upgrade", "reboot")
    assert_nothing_left(lab)
    assert "Up to date: 3 nodes at v1.34.3" in lab.slipway("list", "mpol").stdout
    if not whole:
        save_history(lab, policy.workflow_id, "maintenance-policy-converged")


@pytest.mark.timeout(600)
def test_with_everything_due_each_node_is_cordoned_once(make_lab):
    lab = make_lab(workers=1, pace=0.05)
    nodes = ["cp-1", "worker-1"]
    lab.call("real_packages")
    updates = {"openssl": "3.0.2-1", "linux-image-amd64": "6.1.40-1"}
    lab.call("publish", packages=updates, security=True)
    lab.call("publish", packages={"curl": "8.0.2-1"})
    spec = {"kubernetesVersion": "v1.34", "renewCertificatesWithin": "120d", "reboot": "IfRequired"}
    policy = apply(lab, **spec, packages=["security"])
    assert "no package updates pending; no reboot required" in await_reason(policy, "UpToDate")["message"]

    assert [each.node for each in lab.timeline("cordon")] == nodes
    assert [run.node for run in lab.ledger("systemctl reboot")] == nodes
    assert set(kubelets(lab).values()) == {"v1.34.3"}
    await_children(lab, "upgrade")
    for node in nodes:
        assert lab.call("installed", node=node).items() >= (updates | {"curl": "8.0.1-1"}).items()
    expiry = datetime.fromisoformat(policy.status["certificates"]["expiry"])
    assert expiry - datetime.now(UTC) > timedelta(days=364)

    # The reboot is taken back while a node installs a kernel, so that node goes back into service without one.
    lab.call("publish", packages={"linux-image-amd64": "6.1.41-1"})
    lab.fault("hang", "worker-1", "apt-get install --yes")
    before = len(lab.ledger("apt-get install --yes"))
    apply(lab, packages=["all"], reboot="IfRequired", nodeSelector=WORKERS)
    wait_until(lambda: lab.ledger("apt-get install --yes")[before:])
    policy.until(saying="Package updates are pending on worker-1: curl, linux-image-")
    assert policy.status["packages"]["required"] == ["worker-1"]
    assert "Package updates are pending on worker-1" in lab.slipway("status", "cluster").stdout
    apply(lab, packages=["all"], nodeSelector=WORKERS)
    lab.clear_faults()
    assert "so reboot worker-1 yourself" in await_reason(policy, "UpToDate")["message"]
    assert (len(lab.ledger("systemctl reboot")), len(lab.timeline("cordon"))) == (2, 3)
    assert_nothing_left(lab)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_broken_mirror_stops_no_upgrade_and_a_runtime_that_went_back_is_left_alone(make_lab):
    lab = make_lab(workers=1, pace=0.05)
    lab.call("real_packages")
    lab.call("publish", packages={"containerd": "2.1.4-1"}, flaw="crashes")
    lab.execute("worker-1", "touch", "/run/reboot-required")
    lab.fault("fail", None, "apt-get update", count=0, probe=True, output="the mirror is down")
    policy = apply(lab, kubernetesVersion="v1.33.7", packages=["containerd"], reboot="IfRequired")
    wait_until(lambda: "packages" in policy.status and not policy.status.get("active"))
    assert "the mirror is down" in await_reason(policy, "RolloutFailed")["message"]
    assert (set(kubelets(lab).values()), len(lab.timeline("cordon"))) == ({"v1.33.7"}, 2)
    assert [run.node for run in lab.ledger("systemctl reboot")] == ["worker-1"]

    lab.clear_faults()
    apply(lab, packages=["containerd"], nodeSelector=WORKERS, policy={"readyTimeout": "20s"})
    policy.until(saying="Nothing else starts until")
    (failed,) = lab.list("NodeRollout")
    Rollout(lab, failed).answer("skip-node")
    message = await_reason(policy, "InstallFailed")["message"]
    assert "could not be installed on worker-1" in message and "was put back" in message
    assert lab.call("installed", node="worker-1")["containerd"] == "1.7.24-1"


def test_what_holds_a_policy_back(make_lab):
    lab = make_lab(workers=1, pace=0.05)
    later = datetime.now(UTC) + timedelta(hours=3)
    closed = {"window": [f"{later:%H}:00-{later:%H}:30"]}
    policy = apply(lab, kubernetesVersion="v1.33.4")
    assert "downgrade" in await_reason(policy, "Refused")["message"]

    apply(lab, kubernetesVersion="v1.33.7", reboot="IfRequired", policy=closed)
    await_reason(policy, "WindowClosed")
    rival = apply(lab, "workers", reboot="IfRequired", nodeSelector=WORKERS)
    assert "maintenancepolicy/workers claims worker-1 too" in await_reason(policy, "Refused")["message"]
    assert "maintenancepolicy/cluster claims worker-1 too" in await_reason(rival, "Refused")["message"]
    rival.delete()
    await_reason(policy, "WindowClosed")
    assert (children(lab), agents(lab), lab.ledger(probes=True)) == ([], [], [])

    # A version that the mirror lacks fails in the preflight, so a correction in Git is enough.
    lab.fault("missing-file", None, "v1.33.70", count=0)
    apply(lab, kubernetesVersion="v1.33.70")
    assert "v1.33.70" in await_reason(policy, "RolloutFailed")["message"]
    apply(lab, kubernetesVersion="v1.33.7", policy={"gates": ["start"]})
    await_reason(policy, "AwaitingApproval")
    (waiting,) = lab.list("Operation")
    assert waiting["spec"]["upgrade"] == {"kubernetesVersion": "v1.33.7"}

    apply(lab, kubernetesVersion="v1.33.7", policy={"gates": ["start"]}, suspend=True)
    Rollout(lab, waiting).until("Paused")
    lab.run("temporal", "workflow", "cancel", "--workflow-id", policy.workflow_id)
    await_reason(policy, "Cancelled")
    assert Rollout(lab, waiting).summary.phase == "Cancelled"

    apply(lab, kubernetesVersion="v1.33.7", policy={"gates": ["start"]})
    policy.set(cancel=None)
    await_reason(policy, "AwaitingApproval")
    lab.kubectl("delete", policy.status["active"], "--wait=false")
    await_reason(policy, "RolloutDeleted")
    await_children(lab, "upgrade")
    stays(lambda: children(lab) == ["upgrade"], seconds=1)
    assert lab.slipway("retry", "cluster").exit_code == 0
    await_reason(policy, "AwaitingApproval")
    policy.delete()
    await_children(lab)
    assert lab.ledger("kubeadm upgrade") == []

    lab.delete("ValidatingAdmissionPolicyBinding", COMMANDS_POLICY)
    unchecked = apply(lab, annotations={"slipway.dev/binary-dir": "/opt/bin"}, kubernetesVersion="v1.33.7")
    assert "nothing has checked who may set this" in await_reason(unchecked, "Refused")["message"]
    apply(lab, packages=["curl"])
    assert "nothing has checked who may choose packages" in await_reason(unchecked, "Refused")["message"]
    assert children(lab) == []


def test_a_node_that_still_asks_for_a_reboot_after_one_is_left_alone(make_lab):
    lab = make_lab(workers=1, pace=0.05)
    lab.execute("worker-1", "touch", "/run/reboot-needed")  # The lab's reboot does not remove this one.
    for kernel in (lab.root("cp-1") / "boot").iterdir():
        kernel.unlink()
    policy = apply(lab, reboot="IfRequired")
    assert "still required on worker-1: /run/reboot-needed exists" in await_reason(policy, "StillRequired")["message"]
    assert [run.node for run in lab.ledger("systemctl reboot")] == ["worker-1"]
    assert lab.slipway("retry", "cluster").exit_code == 0
    assert "Cannot tell whether a reboot is required on cp-1" in await_reason(policy, "CannotTell")["message"]


def test_a_policy_frees_a_node_that_will_not_drain_and_obeys_what_happened_while_the_worker_was_down(make_lab):
    lab = make_lab(workers=1, pace=0.05)
    lab.kubectl("run", "bare", "--image=example.invalid/bare", '--overrides={"spec":{"nodeName":"worker-1"}}')
    policy = apply(lab, kubernetesVersion="v1.33.7", policy={"drainTimeout": "2s"})
    policy.until(saying="try 1 of 3")
    wait_until(lambda: not policy.status.get("active"))
    policy.until(saying="default/bare")
    assert "DrainFailed" in reasons(lab, policy.name)
    assert_nothing_left(lab)

    lab.kubectl("delete", "pod", "bare", "--force")
    lab.fault("hang", None, "kubeadm upgrade")
    before = len(lab.ledger("kubeadm upgrade"))
    policy.patch({"spec": {"policy": {"drainTimeout": "10m"}}})
    wait_until(lambda: lab.ledger("kubeadm upgrade")[before:])
    lab.kill_worker()
    policy.patch({"spec": {"kubernetesVersion": None}})
    lab.clear_faults()
    lab.start_worker(wait=False)
    policy.until(saying="nothing to keep up")
    wait_until(lambda: not policy.status.get("active"))
    assert kubelets(lab)["worker-1"] == "v1.33.5"
    assert_nothing_left(lab)

    policy.patch({"spec": {"kubernetesVersion": "v1.33.7"}})
    await_reason(policy, "UpToDate")
    assert lab.slipway("rollback", "--to", "v1.33.5", "--node", "worker-1", "--wait").exit_code == 0
    assert "worker-1 was rolled back to v1.33.5" in await_reason(policy, "RolledBack")["message"]


def test_certificate_expiry_is_a_metric(make_lab):
    lab = make_lab(workers=0, worker=False)
    policy = apply(lab, renewCertificatesWithin="30d")
    assert policy.status == {"observedGeneration": -1}
    address = f"127.0.0.1:{free_port()}"
    lab.start_worker({"SLIPWAY_METRICS_ADDRESS": address})
    await_condition(lab, "Ready")

    def days_left():
        lines = urllib3.request("GET", f"http://{address}/metrics").data.decode().splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith("slipway_certificate_expiry_timestamp")]
        return [round((value - time.time()) / 86400) for value in values]

    wait_until(lambda: days_left() == [100])
    await_children(lab)
    assert lab.ledger() == []


def test_an_edit_after_the_end_and_a_node_left_out_show_in_the_status(make_lab):
    lab = make_lab(workers=1, pace=0.05)
    job = custom(lab, "fail")
    await_condition(lab, "Stalled", "operation/job")
    job.answer("skip-node")
    await_condition(lab, "Ready", "operation/job")
    assert (job.status["leftOut"], await_reason(job, "NodesLeftOut")["status"]) == (["worker-1"], "True")

    asking = node_rollout(lab, "asking", reboot="Report", nodeSelector=WORKERS)
    await_condition(lab, "Ready", "nro/asking")
    assert [record["status"]["rebootRequired"] for record in lab.list("RolloutRecord")] == [False]
    asking.patch({"spec": {"policy": {"maxUnavailable": 2}}})
    await_condition(lab, "Ready", "nro/asking")
    asking.patch({"spec": {"reboot": "Always"}})
    job.patch({"spec": {"custom": None, "upgrade": {"kubernetesVersion": "v1.34.3"}}})
    watched = lab.slipway("watch", "asking")
    assert (watched.exit_code, "noderollout/asking: Edited" in watched.stdout) == (1, True), watched.output
    for edited in (asking, job):
        assert await_reason(edited, "Edited")["status"] == "False"
        assert condition_of(edited.get(), "Stalled")["status"] == "True"
        assert edited.status["observedGeneration"] == edited.get()["metadata"]["generation"]
    assert lab.ledger() == []
