"""A seed that upstream's gVisor extension has served, and gardenlet's requests. One cluster is the Shoot too."""

from slipway_operator.activities.gardener.contract import FINALIZER
from slipway_operator.activities.gardener.installer import runtime_class
from slipway_operator.core.objects import is_true
from tests.gardener.seed import NAME, NAMESPACE, Seed, files_of, join_pool, leave_as_upstream_does, runtime
from tests.support import wait_until

RESTART = "restart containerd"
NODES = ("worker-1", "worker-2", "worker-3")


def test_taking_over_changes_no_node_and_gardenlet_gets_its_answer_despite_a_dead_or_slow_one(make_lab):
    lab = make_lab(control_planes=0, workers=3, worker=False, pace=0.25)
    seed = Seed(lab)
    seed.trust(lab)
    for node in NODES:
        join_pool(lab, node)
        leave_as_upstream_does(lab.root(node), 'net-raw = "true"')
    lab.apply(runtime_class())
    seed.create(runtime(operation=None, finalizers=[FINALIZER]))
    last = {"type": "Reconcile", "state": "Succeeded", "progress": 100, "description": "Done by upstream"}
    status = {"lastOperation": last | {"lastUpdateTime": "2026-01-01T00:00:00Z"}, "observedGeneration": 1}
    seed.patch(NAME, {"status": status}, subresource="status")
    inherited = [files_of(lab.root(node)) for node in NODES]
    lab.fault("kubelet-down", "worker-3")
    wait_until(lambda: not is_true(lab.get("Node", "worker-3"), "Ready"))

    lab.start_worker({"SLIPWAY_GVISOR_WAIT": "3s"})
    assert seed.succeeded("Reconcile")["status"] == status
    assert lab.list("DaemonSet", labels="app.kubernetes.io/name=slipway-installer") == []

    def gardenlet_reconciles():
        assert lab.call("gardenlet-reconcile", namespace=NAMESPACE, name=NAME) == ""
        return seed.get()["status"]["lastOperation"]["description"]

    def installers_done():
        pods = lab.list("Pod", "kube-system", labels="app.kubernetes.io/name=slipway-installer")
        return {pod["spec"]["nodeName"] for pod in pods if is_true(pod, "Ready")}

    assert "Not Ready, so not waited for: worker-3." in gardenlet_reconciles()
    lab.clear_faults()
    wait_until(lambda: installers_done() == set(NODES))
    assert ([files_of(lab.root(node)) for node in NODES], lab.ledger(RESTART)) == (inherited, [])

    lab.add_node("slow")
    lab.fault("hang", "slow", RESTART)
    join_pool(lab, "slow")
    assert "Not done after 3s, and left to the installer: slow." in gardenlet_reconciles()
    lab.clear_faults()
    wait_until(lambda: "slow" in installers_done())
    assert [run.node for run in lab.ledger(RESTART)] == ["slow"]
