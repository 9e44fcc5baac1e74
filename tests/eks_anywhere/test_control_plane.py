"""ControlPlaneUpgrade."""

import json

import pytest

from slipway_operator.activities.eks_anywhere.cluster_api import CLONED_FROM, CLUSTER_CONFIGURATION, KUBE_VIP_PATH
from slipway_operator.core.objects import annotations_of
from tests.eks_anywhere.fleet import ETCD, KUBE_VIP, NEW, NS, OLD, Fleet, conditions, control_plane_spec
from tests.support import guarded_workload
from tests.support.histories import save_history
from tests.support.rollouts import cordoned, kubelets, locks, most_down_at_once


def test_every_api_server_is_upgraded_before_any_kubelet(make_lab):
    lab = make_lab(control_planes=3, workers=1, pace=0.02)
    fleet = Fleet(lab)
    fleet.add_providers()
    fleet.put("v1", "ConfigMap", "kube-vip-in-place-upgrade", data={"kube-vip.yaml": "left by an earlier upgrade"})
    fleet.upgrade_workers().until("Failed", "newer than the API server on cp-1, cp-2, cp-3")
    order = ["cp-2", "cp-1", "cp-3"]

    upgrade = fleet.upgrade_control_planes(order)

    upgrade.until("Succeeded")
    assert upgrade.status == {"upgraded": 3, "requireUpgrade": 0, "ready": True}
    kubeadm = lab.ledger("upgrader upgrade node")
    assert [(run.node, run.argv[3:]) for run in kubeadm] == [
        ("cp-2", ["--type", "FirstCP", "--k8sVersion", NEW, "--etcdVersion", ETCD]),
        ("cp-1", ["--type", "RestCP", "--k8sVersion", NEW]),
        ("cp-3", ["--type", "RestCP", "--k8sVersion", NEW]),
    ]
    assert kubeadm[-1].end < lab.ledger("upgrade kubelet-kubectl")[0].start
    assert ([moment.node for moment in lab.timeline("cordon")], most_down_at_once(lab)) == (order, 1)
    assert kubelets(lab) == dict.fromkeys(order, "v1.34.3") | {"worker-1": "v1.33.5"}
    assert fleet.versions() == dict.fromkeys(order, NEW) | {"worker-1": OLD}
    wanted = control_plane_spec("v1beta2")["kubeadmConfigSpec"]
    gated = wanted["clusterConfiguration"] | {"featureGates": {"ControlPlaneKubeletLocalMode": True}}
    for node in order:
        child = fleet.node_upgrade(node)
        way_in = "initConfiguration" if node == "cp-1" else "joinConfiguration"
        assert child["spec"].get("firstNodeToBeUpgraded", False) == (node == "cp-2")
        assert list(conditions(child).values()) == [True] * 8
        assert sorted(fleet.steps(node)) == ["cni-plugins", "containerd", "kubelet-kubectl", "node", "status"]
        assert (lab.root(node) / KUBE_VIP_PATH[1:]).read_text() == KUBE_VIP
        noted = annotations_of(fleet.get("Machine", f"m-{node}"))[CLUSTER_CONFIGURATION]
        assert json.loads(noted) == wanted["clusterConfiguration"]
        config = lab.get("KubeadmConfig", f"m-{node}", NS)["spec"]
        assert config == {"clusterConfiguration": gated, "files": wanted["files"], way_in: wanted[way_in]}
        assert annotations_of(lab.get("TinkerbellMachine", f"m-{node}", NS))[CLONED_FROM] == "cp-template-2"
    assert lab.find("ConfigMap", "kube-vip-in-place-upgrade", NS) is None
    assert (cordoned(lab), locks(lab), fleet.held()) == (set(), set(), set())
    save_history(lab, upgrade.workflow_id, "eks-anywhere-control-planes")

    upgrade.delete()
    upgrade.until_gone()
    assert lab.list("NodeUpgrade") == []

    again = fleet.upgrade_control_planes(order)
    again.until("Succeeded")
    assert (again.status["upgraded"], again.status["ready"], lab.ledger("upgrader upgrade node")) == (3, True, kubeadm)


@pytest.mark.parametrize("crds", ["stand-in", "upstream's"])
def test_a_cluster_of_one_node_is_not_drained_with_v1beta1_stored(make_lab, crds):
    lab = make_lab(control_planes=1, workers=0, pace=0.02)
    fleet = Fleet(lab, api="v1beta1", crds=crds)
    guarded_workload(lab, replicas=1, min_available=1, pod={"tolerations": [{"operator": "Exists"}]})
    fleet.upgrade_node("cp-1").until("Failed", "kube-vip-in-place-upgrade. Create it, or use a ControlPlaneUpgrade")
    upgrade = fleet.upgrade_control_planes(["cp-1"])
    upgrade.until("Failed", "this cluster has no KubeadmConfig")

    # Upstream's own cases of a Machine that lacks its KubeadmConfig, its infrastructure machine, or the reference.
    fleet.add_providers()
    for kind in ("KubeadmConfig", "TinkerbellMachine"):
        lab.delete(kind, "m-cp-1", NS)
        upgrade.answer("retry")
        upgrade.until("Failed", f"Machine m-cp-1 has lost its {kind.lower()}/m-cp-1")
        fleet.add_providers()
    bootstrap = fleet.get("Machine", "m-cp-1")["spec"]["bootstrap"]
    lab.patch(fleet.kind("Machine"), "m-cp-1", {"spec": {"bootstrap": {"configRef": None}}}, NS)
    upgrade.answer("retry")
    upgrade.until("Failed", "spec.bootstrap.configRef is not set")
    lab.patch(fleet.kind("Machine"), "m-cp-1", {"spec": {"bootstrap": bootstrap}}, NS)
    upgrade.answer("retry")

    upgrade.until("Succeeded")
    assert fleet.steps("cp-1") == ["containerd", "cni-plugins", "node", "kubelet-kubectl", "status"]
    assert (lab.timeline("cordon", "eviction"), fleet.versions(), upgrade.status["ready"]) == ([], {"cp-1": NEW}, True)
    wanted = control_plane_spec("v1beta1")["kubeadmConfigSpec"]
    del wanted["joinConfiguration"]
    assert lab.get("KubeadmConfig.v1beta1.bootstrap.cluster.x-k8s.io", "m-cp-1", NS)["spec"] == wanted
