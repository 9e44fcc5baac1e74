"""MachineDeploymentUpgrade."""

import re

import pytest

from slipway_operator.activities.eks_anywhere.cluster_api import SKIP_REMEDIATION
from slipway_operator.activities.eks_anywhere.models import NodeUpgradeSpec
from slipway_operator.activities.eks_anywhere.plan import CONTAINERS, upgrader_pod
from slipway_operator.core.objects import annotate, annotations_of, is_deleting, name_of
from tests.eks_anywhere.fleet import (
    IMAGE,
    NEW,
    NS,
    OLD,
    Fleet,
    conditions,
    encoded,
    machines,
    ready_for_workers,
    template,
)
from tests.support import guarded_workload, stays, wait_until
from tests.support.histories import save_history
from tests.support.rollouts import assert_budgets_kept, cordoned, kubelets, locks, most_down_at_once

EVERY_STEP = ["containerd", "cni-plugins", "node", "kubelet-kubectl", "status"]
ALL_TRUE = dict.fromkeys(["Ready", "UpgraderPodCreated", *CONTAINERS.values()], True)


def test_ten_machines_in_another_cluster(make_lab, second_lab):
    workload = ready_for_workers(second_lab(workers=10, pace=0.02))
    workload.delete("CustomResourceDefinition", "nodetasks.slipway.dev")
    workload.delete("Namespace", "slipway-system")
    lab = make_lab(control_planes=0, workers=0)
    fleet = Fleet(lab, workload)
    guarded_workload(workload, replicas=4)
    lab.patch("Machine", "m-worker-04", annotate({SKIP_REMEDIATION: "disk swap"}), NS)
    wait_until(lambda: workload.find("Namespace", "slipway-system") is None)
    order = fleet.workers[::-1]
    for node in order[2:6]:
        workload.fault("hang", node, "upgrade cni-plugins")

    upgrade = fleet.upgrade_workers(order)

    wait_until(lambda: conditions(fleet.node_upgrade(order[2]))["CNIPluginsUpgraded"] == "Running")
    wait_until(lambda: upgrade.status == {"upgraded": 2, "requireUpgrade": 8, "ready": False})
    assert upgrade.get()["metadata"]["finalizers"] == ["machinedeploymentupgrades.anywhere.eks.amazonaws.com/finalizer"]
    assert len(lab.list("NodeUpgrade")) == 3
    assert {node for node, version in fleet.versions().items() if version == NEW} == set(order[:2])
    assert (fleet.held(), cordoned(workload)) == ({order[2], "worker-04"}, {order[2]})
    assert fleet.get("MachineSet", "md-0-current")["spec"]["template"]["spec"]["version"] == OLD

    workload.clear_faults(node=order[2])
    wait_until(lambda: cordoned(workload) == {order[3]})
    assert most_down_at_once(workload) == 1
    upgrade.set(max_unavailable="30%")
    wait_until(lambda: len(cordoned(workload)) == 3)
    workload.clear_faults()
    upgrade.until("Succeeded", "Updated machineset/md-0-current")

    assert upgrade.status == {"upgraded": 10, "requireUpgrade": 0, "ready": True}
    assert fleet.get("MachineSet", "md-0-current")["spec"]["template"]["spec"] == template("v1beta2")
    assert fleet.get("MachineSet", "md-0-before")["spec"]["template"]["spec"]["version"] == OLD
    assert fleet.versions() == dict.fromkeys(order, NEW) | {"cp-1": OLD}
    assert set(kubelets(workload).values()) == {"v1.34.3"}
    for node in order:
        child = fleet.node_upgrade(node)
        assert child["spec"] == {"machine": machines([node])[0], "kubernetesVersion": NEW}
        assert (child["status"]["completed"], conditions(child)) == (True, ALL_TRUE)
        assert fleet.steps(node) == EVERY_STEP
    assert {pod["spec"]["containers"][0]["image"] for pod in fleet.pods().values()} == {IMAGE}
    assert [moment.node for moment in workload.timeline("cordon")][:4] == order[:4]
    assert most_down_at_once(workload) == 3
    assert_budgets_kept(workload)
    assert (cordoned(workload), locks(workload), fleet.held()) == (set(), set(), {"worker-04"})
    assert annotations_of(fleet.get("Machine", "m-worker-04"))[SKIP_REMEDIATION] == "disk swap"
    moments = [(each.event, each.node) for each in workload.timeline("cordon", "kubelet", "uncordon")]
    story = [(event, node) for node in order[:2] for event in ("cordon", "kubelet", "uncordon")]
    assert [moment for moment in moments if moment[1] in order][:6] == story
    assert "nodeupgrade/eksa-system/m-worker-10" not in lab.run("temporal", "workflow", "list").stdout

    # One node follows another on an event: the workflow waits out no timer between the two.
    history = lab.run("temporal", "workflow", "show", "-w", f"{upgrade.workflow_id}/upgrade", "-o", "json").stdout
    hand_offs = re.findall(r"TYPE_CHILD_\w+_COMPLETED(.*?)TYPE_START_CHILD_\w+_INITIATED", history, re.DOTALL)
    assert [bool(re.search("TIMER_STARTED.*TIMER_FIRED", each, re.DOTALL)) for each in hand_offs[:3]] == [False] * 3
    save_history(lab, upgrade.workflow_id, "eks-anywhere-workers")

    upgrade.delete()
    upgrade.until_gone()
    assert lab.list("NodeUpgrade") == []
    assert all(map(is_deleting, fleet.pods().values()))


@pytest.mark.slow
def test_refusals_leftovers_and_a_failure_with_v1beta1_stored(make_lab):
    lab = ready_for_workers(make_lab(workers=2, pace=0.02))
    fleet = Fleet(lab, api="v1beta1", crds="upstream's")  # Only these have a schema, which refuses the data below.
    wanted = template("v1beta1") | {"nodeDrainTimeout": "5m0s"}

    for data, complaint in (
        ("not base64!", "spec.machineSpecData: should be base64 of a JSON object"),
        (encoded(wanted | {"failureDomian": "rack-2"}), 'unknown field "spec.template.spec.failureDomian"'),
        (encoded(wanted | {"providerID": 7}), "spec.template.spec.providerID"),
    ):
        upgrade = fleet.upgrade_workers(data=data)
        upgrade.until("Failed", complaint)
    assert upgrade.status == {"upgraded": 0, "requireUpgrade": 2, "ready": False}
    assert (lab.timeline("cordon"), lab.list("NodeUpgrade"), fleet.pods(), fleet.held()) == ([], [], {}, set())

    # What EKS Anywhere's own controller leaves: a completed NodeUpgrade, a pod that succeeded, and one that runs.
    lab.stop_worker()
    spec = {"machine": machines(["worker-1"])[0], "kubernetesVersion": NEW}
    meta = {"finalizers": ["nodeupgrades.anywhere.eks.amazonaws.com/finalizer"]}
    stale = fleet.put("anywhere.eks.amazonaws.com/v1alpha1", "NodeUpgrade", "m-worker-1-node-upgrader", meta, spec=spec)
    lab.patch("NodeUpgrade", name_of(stale), {"status": {"completed": True}}, NS, subresource="status")
    lab.start_worker()
    lab.fault("hang", "worker-2", "upgrade containerd")
    for node, only in (("worker-1", []), ("worker-2", ["containerd-upgrader"])):
        lab.apply(upgrader_pod(node, IMAGE, NodeUpgradeSpec.model_validate(spec), control_plane=False, only=only))
    wait_until(lambda: [pod["status"]["phase"] for pod in fleet.pods().values()] == ["Succeeded", "Running"])
    assert lab.get("NodeUpgrade", name_of(stale), NS)["status"] == {"completed": True}
    lab.fault("fail", "worker-1", "kubeadm upgrade node", output="no space left on device")

    fleet.upgrade_workers(data=encoded(wanted))

    message = upgrade.until("Failed", "worker-1: run the upgrader pod failed").message
    for words in ("kubeadm-upgrader exited with code 1", "no space left on device", "still cordoned", "slipway retry"):
        assert words in message
    child = fleet.node_upgrade("worker-1")
    assert child["metadata"]["uid"] != stale["metadata"]["uid"]
    assert conditions(child) == ALL_TRUE | {
        "Ready": "Failed",
        "KubeadmUpgraded": "Failed",
        "KubeletUpgraded": "Waiting",
        "PostUpgradeCleanupCompleted": "Waiting",
    }
    assert child["status"]["conditions"][0]["severity"] == "Error"
    stays(lambda: fleet.steps("worker-1") == EVERY_STEP[:3] and len(lab.list("NodeUpgrade")) == 1, seconds=0.5)
    assert (fleet.held(), fleet.versions()["worker-1"], upgrade.status["upgraded"]) == ({"worker-1"}, OLD, 0)

    retried = lab.slipway("retry", "machinedeploymentupgrade/md-0-md-upgrade", "-n", NS)
    assert retried.exit_code == 0, retried.output
    upgrade.until(saying="an earlier pod eksa-system/worker-2-node-upgrader to end")
    assert cordoned(lab) == set()
    lab.clear_faults()
    upgrade.until("Succeeded")
    assert fleet.steps("worker-1") == [*EVERY_STEP[:3], *EVERY_STEP[2:]]
    assert fleet.steps("worker-2") == ["containerd", *EVERY_STEP]
    assert upgrade.status == {"upgraded": 2, "requireUpgrade": 0, "ready": True}
    assert fleet.get("MachineSet", "md-0-current")["spec"]["template"]["spec"] == wanted
    assert fleet.get("Machine", "m-worker-2")["spec"]["infrastructureRef"]["namespace"] == NS
    assert (fleet.held(), cordoned(lab)) == (set(), set())
    save_history(lab, upgrade.workflow_id, "eks-anywhere-retry")


def test_a_skipped_machine_keeps_it_from_being_ready_and_a_deleted_one_does_not(make_lab):
    lab = ready_for_workers(make_lab(workers=3, pace=0.02))
    fleet = Fleet(lab)
    lab.fault("fail", "worker-1", "upgrade containerd")
    upgrade = fleet.upgrade_workers(fleet.workers[:2], gates="node")
    upgrade.answer("approve")
    upgrade.until("Failed")
    upgrade.answer("skip_node")
    upgrade.until(saying="slipway approve")
    assert (fleet.held(), cordoned(lab)) == (set(), set())
    lab.delete("Machine", "m-worker-2", NS)
    upgrade.answer("approve")

    upgrade.until("Succeeded", f"not ready, since m-worker-1 did not get {NEW}")
    assert upgrade.status == {"upgraded": 0, "requireUpgrade": 1, "ready": False}
    assert fleet.get("MachineSet", "md-0-current")["spec"]["template"]["spec"]["version"] == OLD
    assert fleet.steps("worker-2") == []
    upgrade.delete()
    upgrade.until_gone()

    # Deletion lets a running pod end, and needs none of the objects that the upgrade was about.
    lab.fault("hang", "worker-3", "upgrade containerd")
    upgrade = fleet.upgrade_workers(["worker-3", "worker-1"])
    wait_until(lambda: conditions(fleet.node_upgrade("worker-3"))["ContainerdUpgraded"] == "Running")
    for kind in ("Machine", "MachineSet", "MachineDeployment"):
        for obj in lab.list(kind):
            lab.delete(kind, name_of(obj), NS)
    upgrade.delete()
    upgrade.until("Deleting")
    stays(lambda: not is_deleting(fleet.pods()["worker-3-node-upgrader"]), seconds=0.5)
    lab.clear_faults()
    upgrade.until_gone()
    assert (fleet.steps("worker-3"), fleet.steps("worker-1")) == (EVERY_STEP, ["containerd"])
    assert (lab.list("NodeUpgrade"), cordoned(lab), locks(lab)) == ([], set(), set())
    wait_until(lambda: not fleet.pods())
    save_history(lab, upgrade.workflow_id, "eks-anywhere-deletion")
