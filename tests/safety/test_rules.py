"""The checks that are pure rules."""

import pytest

from slipway_operator.activities.kubeadm.addons import Addon
from slipway_operator.activities.kubeadm.certificates import RESTARTED, restart_obstacle
from slipway_operator.activities.kubeadm.findings import check_nodes, check_removed_apis
from slipway_operator.activities.kubeadm.preflight import Capacity
from slipway_operator.core.versions import Version

READY = {"conditions": [{"type": "Ready", "status": "True"}]}


@pytest.mark.parametrize(
    ("owner", "cpu", "short"), [("ReplicaSet", "2", 0), ("ReplicaSet", "3", 1), ("DaemonSet", "3", 0)]
)
def test_capacity_counts_only_pods_that_move(owner, cpu, short):
    capacity = Capacity()
    for name, cores in {"a": "4", "b": "2"}.items():
        capacity.add_node({"metadata": {"name": name}, "status": READY | {"allocatable": {"cpu": cores}}})
    spec = {"nodeName": "a", "containers": [{"resources": {"requests": {"cpu": cpu}}}]}
    capacity.add_pod({"metadata": {"ownerReferences": [{"kind": owner, "controller": True}]}, "spec": spec})
    assert [each.name for each in capacity.check({"a", "b"})] == ["capacity/cpu"] * short


def test_skew_and_removed_apis_block_only_from_the_release_that_breaks_them():
    node = {"metadata": {"name": "old"}, "status": {"nodeInfo": {"kubeletVersion": "v1.30.2"}}}
    lines = [
        'metric{group="batch",removed_release="1.34",resource="things",subresource="",version="v1beta1"} 1',
        'metric{group="",removed_release="",resource="endpoints",subresource="",version="v1"} 1',
    ]
    for minor, names in {33: [], 34: ["skew/old", "removed-apis/things.v1beta1.batch"]}.items():
        found = check_nodes([node], Version(1, minor, 0)) + check_removed_apis(lines, Version(1, minor, 0))
        assert [each.name for each in found if each.blocks(["skew/other"])] == names


def test_an_addon_is_unused_without_its_config_map_and_an_old_kubeadm_would_bring_back_a_deleted_one():
    assert Addon.read("kube-proxy", {"spec": {}}, None, {}, "").is_unused
    deleted = Addon.read("kube-proxy", None, {"data": {}}, {}, "")
    found = deleted.check([Version(1, 31, 9), Version(1, 32, 0), Version(1, 33, 0)], {})
    assert [(each.name, each.blocking) for each in found] == [("addons/kube-proxy", True), ("release/v1.32.0", False)]


@pytest.mark.parametrize(
    "status", [{}, {"replicas": 3}, {"updatedReplicas": 1}, {"availableReplicas": 1}, {"observedGeneration": 1}]
)
def test_coredns_has_rolled_out_only_when_every_pod_is_new_and_available(status):
    done = dict.fromkeys(("replicas", "updatedReplicas", "availableReplicas", "observedGeneration"), 2)
    deployment = {"metadata": {"generation": 2}, "spec": {"replicas": 2}, "status": done | status}
    assert Addon.read("coredns", deployment, {"data": {}}, {}, "").is_rolled_out == (not status)


def test_a_recreated_mirror_pod_is_not_a_restart():
    metadata = {"name": "etcd-cp", "annotations": {RESTARTED: "new"}}
    pod = {
        "metadata": metadata,
        "spec": {"nodeName": "cp"},
        "status": READY | {"containerStatuses": [{"containerID": "one"}]},
    }
    assert "new etcd container" in restart_obstacle([pod], {"etcd": "new"}, ["one"])
    assert restart_obstacle([pod], {"etcd": "new"}, ["zero"]) == ""
