import pytest

from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.core.objects import is_deleting, is_true, labels_of, name_of
from slipway_operator.lab.admin import Rejected
from tests.support import apply_upstream_crds, guarded_workload, ready_pods, run_pod, stays, upstream, wait_until

API_SERVER = ("Pod", "kube-apiserver-cp-1", "kube-system")


def container_id(lab):
    return lab.get(*API_SERVER)["status"]["containerStatuses"][0]["containerID"]


def test_nodes_look_like_a_kubeadm_cluster(make_lab):
    lab = make_lab(control_planes=3, workers=10, version="1.30.2", worker=False)
    nodes = lab.list("Node")
    assert [name_of(node) for node in nodes][2:5] == ["cp-3", "worker-01", "worker-02"]
    assert {node["status"]["nodeInfo"]["kubeletVersion"] for node in nodes} == {"v1.30.2"}
    assert all(is_true(node, "Ready") for node in nodes)
    assert [len(node["spec"].get("taints", [])) for node in nodes] == [1] * 3 + [0] * 10
    assert len({labels_of(node)["topology.kubernetes.io/zone"] for node in nodes}) == 3
    assert sum(is_true(pod, "Ready") for pod in lab.list("Pod", labels="tier=control-plane")) == 12
    boot_id = (lab.root("cp-1") / "proc/sys/kernel/random/boot_id").read_text().strip()
    assert boot_id == nodes[0]["status"]["nodeInfo"]["bootID"]
    wait_until(lambda: len(lab.list("Lease", "kube-node-lease")) == 13)


def test_kubectl_drains_a_node_within_its_budget(make_lab):
    lab = make_lab(worker=False)
    guarded_workload(lab, replicas=2)
    hosts = [pod["spec"]["nodeName"] for pod in ready_pods(lab)]

    lab.kubectl("drain", hosts[0])
    wait_until(lambda: [pod["spec"]["nodeName"] != hosts[0] for pod in ready_pods(lab)] == [True, True])
    lab.kubectl("uncordon", hosts[0])

    expected = ["cordon", *["eviction"] * hosts.count(hosts[0]), "uncordon"]
    wait_until(lambda: [moment.event for moment in lab.timeline("cordon", "eviction", "uncordon")] == expected)
    cordon = lab.timeline("cordon")[0]
    assert min(moment.healthy for moment in lab.timeline("budget") if moment.revision > cordon.revision) == 1


def test_annotations_steer_a_pod(make_lab):
    lab = make_lab(worker=False)
    annotations = {"lab.slipway.dev/unready": "true", "lab.slipway.dev/termination-seconds": "3600"}
    pod = run_pod(lab, "slow", "worker-1", annotations=annotations, spec={"terminationGracePeriodSeconds": 3600})
    assert (pod["status"]["phase"], is_true(pod, "Ready")) == ("Running", False)
    assert lab.kubectl("logs", "slow").stdout == ""

    lab.patch("Pod", "slow", {"metadata": {"annotations": {"lab.slipway.dev/unready": None}}})
    wait_until(lambda: is_true(lab.get("Pod", "slow"), "Ready"))
    lab.delete("Pod", "slow")
    stays(lambda: is_deleting(lab.get("Pod", "slow")), seconds=0.5)


def test_only_the_manifest_restarts_a_static_pod(make_lab):
    lab = make_lab(worker=False)
    uid, first = lab.get(*API_SERVER)["metadata"]["uid"], container_id(lab)

    lab.delete(*API_SERVER)
    wait_until(lambda: lab.get(*API_SERVER)["metadata"]["uid"] != uid)
    assert wait_until(lambda: container_id(lab)) == first

    manifest = lab.root("cp-1") / "etc/kubernetes/manifests/kube-apiserver.yaml"
    aside = manifest.rename(manifest.parent.parent / manifest.name)
    wait_until(lambda: lab.find(*API_SERVER) is None)
    aside.rename(manifest)
    assert wait_until(lambda: container_id(lab)) != first


def test_a_reset_leaves_nothing_of_the_last_test(make_lab):
    lab = make_lab(workers=3, worker=False)
    guarded_workload(lab)
    lab.apply(CONFIG_MAP.new("held", "default", finalizers=["example.com/forever"]))
    lab.delete("ClusterRole", "view")
    lab.fault("fail")
    assert lab.execute("cp-1", "systemctl", "daemon-reload").exit_code == 1
    lab.kubectl("cordon", "worker-1")
    lab.run("temporal", "workflow", "start", "--type=Left", "--task-queue=nobody", "--workflow-id=left")
    wait_until(lambda: "left" in lab.run("temporal", "workflow", "list").stdout)

    lab = make_lab(workers=1, worker=False)

    assert [(name_of(node), node["spec"].get("unschedulable")) for node in lab.list("Node")] == [
        ("cp-1", None),
        ("worker-1", None),
    ]
    assert lab.list("Pod", "default") == lab.ledger() == lab.faults() == lab.timeline("cordon") == []
    assert lab.get("ClusterRole", "view")
    with pytest.raises(Rejected, match="not found"):
        lab.get("ConfigMap", "held")
    assert "TERMINATED" in lab.run("temporal", "workflow", "describe", "--workflow-id=left", "--output=json").stdout


@pytest.mark.slow
def test_the_machines_outlast_the_api_server(make_lab):
    lab = make_lab(worker=False)
    lab.kill("kube-apiserver")
    assert lab.kubectl("get", "nodes", check=False).exit_code == 1
    lab.start("kube-apiserver")
    assert is_true(run_pod(lab, "after", "worker-1"), "Ready")


@pytest.mark.slow
def test_temporal_keeps_its_workflows_through_a_kill_but_not_a_wipe(make_lab):
    lab = make_lab(worker=False)
    start = ("--type=Kept", "--task-queue=nobody", "--workflow-id=kept", '--search-attribute=SlipwayNode="cp-1"')
    assert lab.run("temporal", "workflow", "start", *start).exit_code == 0
    lab.kill("temporal")
    lab.start("temporal")
    assert lab.run("temporal", "workflow", "describe", "--workflow-id=kept").exit_code == 0
    lab.wipe_temporal()
    assert "not found" in lab.run("temporal", "workflow", "describe", "--workflow-id=kept").output


def test_a_reset_undoes_upstreams_crds(make_lab):
    def crds():
        return {name_of(crd): crd["spec"] for crd in lab.list("CustomResourceDefinition")}

    for _ in range(2):
        lab = make_lab(worker=False)
        own = crds()
        apply_upstream_crds(lab, "kubeadm")
        assert crds() != own
        lab.apply(min(upstream("kubeadm", "samples").glob("*operation*")))
        assert len(lab.list("Operation")) == 1
        make_lab(worker=False)
        assert crds() == own


@pytest.mark.slow
def test_a_second_lab_is_another_cluster(make_lab, second_lab):
    lab, other = make_lab(workers=1, worker=False), second_lab(workers=3)
    assert (len(lab.list("Node")), len(other.list("Node"))) == (2, 4)
    assert other.get("ServiceAccount", "slipway-agent", "slipway-system")
    assert "temporal" not in other.processes.running()
