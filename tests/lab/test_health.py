"""The ways in which a simulated node is unwell, as the cluster and the timeline show them."""

import pytest

from slipway_operator.core.objects import dig, is_true, labels_of
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.simulators.static_pods import COMPONENTS
from tests.support import guarded_workload, run_pod, wait_until


def unready(lab, node):
    pods = lab.list("Pod", "kube-system", fields=f"spec.nodeName={node}")
    return {labels_of(pod)["component"] for pod in pods if not is_true(pod, "Ready")}


def taints(lab, node):
    return {taint["key"] for taint in dig(lab.get("Node", node), "spec", "taints", default=[])}


def proxy_answers(lab):
    return lab.answers(f"{lab.home.api_url(proxy=True)}/readyz")


def test_static_pods_go_down_in_a_reboot_or_alone_and_the_api_goes_with_the_quorum(make_lab):
    lab = make_lab(control_planes=3, workers=0, worker=False, proxy=True, pace=0.05)
    lab.fault("stuck-boot", "cp-1")
    lab.fault("static-pod-stuck", "cp-1", "kube-apiserver")
    lab.execute("cp-1", "systemctl", "reboot")
    wait_until(lambda: unready(lab, "cp-1") == set(COMPONENTS))
    assert proxy_answers(lab)

    lab.fault("static-pod-down", "cp-2")
    wait_until(lambda: unready(lab, "cp-2") == {"etcd"})
    assert is_true(lab.get("Node", "cp-2"), "Ready")
    assert not proxy_answers(lab)

    lab.clear_faults("stuck-boot")
    wait_until(lambda: unready(lab, "cp-1") == {"kube-apiserver"})
    assert is_true(lab.get("Node", "cp-1"), "Ready")
    assert proxy_answers(lab)
    lab.clear_faults()
    wait_until(lambda: not unready(lab, "cp-1") | unready(lab, "cp-2"))
    returned = [moment.name for moment in lab.timeline("up", node="cp-1")]
    assert returned == ["kubelet", *COMPONENTS, "kube-apiserver"]
    with pytest.raises(LabError, match="a --step from: etcd"):
        lab.fault("static-pod-down", "cp-1", "ectd")


def test_a_kubelet_counts_its_crashes_and_may_come_back_unwell(make_lab):
    def restarts():
        shown = lab.execute("worker-1", "systemctl", "show", "kubelet", "--property=NRestarts")
        return int(shown.stdout.removeprefix("NRestarts="))

    lab = make_lab(workers=1, worker=False)
    assert restarts() == 0
    lab.fault("never-ready")
    lab.fault("bad-condition", output="KernelDeadlock")
    lab.fault("bad-taint", output="example.com/no-network")
    lab.execute("worker-1", "systemctl", "restart", "kubelet")
    wait_until(lambda: restarts() >= 2)
    lab.clear_faults("never-ready")
    wait_until(lambda: is_true(lab.get("Node", "worker-1"), "Ready"))
    assert is_true(lab.get("Node", "worker-1"), "KernelDeadlock")
    assert "example.com/no-network" in taints(lab, "worker-1")

    lab.clear_faults()
    wait_until(lambda: not is_true(lab.get("Node", "worker-1"), "KernelDeadlock"))
    wait_until(lambda: "example.com/no-network" not in taints(lab, "worker-1"))
    lab.execute("worker-1", "systemctl", "restart", "kubelet")
    assert restarts() == 0


def test_a_full_node_refuses_a_pod_unless_it_is_critical_and_a_reboot_kills_those_that_stay(make_lab):
    lab = make_lab(workers=1, worker=False)
    guarded_workload(lab, replicas=2)
    lab.fault("full-node", "worker-1")
    lab.fault("volume-attached", "worker-1")
    wait_until(lambda: all(fault["struck"] for fault in lab.faults()))
    status = lab.get("Node", "worker-1")["status"]
    assert (status["allocatable"]["pods"], len(status["volumesAttached"])) == ("2", 1)

    spec = {"nodeName": "worker-1", "containers": [{"name": "app", "image": "app:1"}]}
    lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "plain"}, "spec": spec})
    wait_until(lambda: lab.get("Pod", "plain")["status"]["reason"] == "OutOfpods")
    assert lab.timeline("preemption") == []
    run_pod(lab, "critical", "worker-1", spec={"priorityClassName": "system-node-critical"})
    (victim,) = wait_until(lambda: lab.timeline("preemption"))
    assert victim.name.startswith("default/shop")

    lab.execute("worker-1", "systemctl", "reboot")
    assert "default/critical" in [moment.name for moment in wait_until(lambda: lab.timeline("pod-killed"))]
    lab.clear_faults()
    wait_until(lambda: not lab.list("VolumeAttachment") and "volumesInUse" not in lab.get("Node", "worker-1")["status"])
    wait_until(lambda: lab.get("Node", "worker-1")["status"]["allocatable"]["pods"] == "110")
