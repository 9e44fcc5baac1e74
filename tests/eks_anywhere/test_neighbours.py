"""Beside the rest of EKS Anywhere: what its controllers leave, the callers that stay, and its upgrader's habits."""

import json

import pytest

from slipway_operator.activities.eks_anywhere.cluster_api import REVISION
from slipway_operator.activities.eks_anywhere.models import (
    CONTROL_PLANE_UPGRADE,
    NODE_UPGRADE,
    NodeUpgradeSpec,
    finalizer_of,
)
from slipway_operator.activities.eks_anywhere.plan import upgrader_pod
from slipway_operator.activities.eks_anywhere.pods import COPY
from slipway_operator.core.kinds import CONFIG_MAP, DEPLOYMENT
from slipway_operator.core.objects import annotate, annotations_of, name_of
from slipway_operator.lab.simulators.eks_callers import CONTROL_PLANE, CONTROL_PLANES, HEALTH_CHECK, PAUSED, WORKERS
from tests.eks_anywhere.fleet import (
    ETCD,
    IMAGE,
    NEW,
    NS,
    Fleet,
    control_plane_spec,
    encoded,
    machines,
    ready_for_workers,
    template,
)
from tests.support import guarded_workload, stays, wait_until
from tests.support.dataplane import stand_in_crd
from tests.support.rollouts import Rollout, cordoned, kubelets, locks
from tests.support.upstream import install_crd

EVERY_STEP = ["containerd", "cni-plugins", "node", "kubelet-kubectl", "status"]


@pytest.mark.parametrize("crds", ["stand-in", "upstream's"])
def test_taking_over_touches_nothing_that_is_done(make_lab, crds):
    lab = ready_for_workers(make_lab(workers=2, pace=0.02, worker=False))
    fleet = Fleet(lab, crds=crds)

    def leave(kind, name, spec, status):
        meta = {"finalizers": [finalizer_of(kind)]}
        fleet.put(kind.api_version, kind.name, name, meta, spec=spec | {"kubernetesVersion": NEW})
        lab.patch(kind.name, name, {"status": status}, NS, subresource="status")

    # EKS Anywhere's controllers have finished the control plane and worker-1.
    spec = {"controlPlane": {"name": "prod"}, "machinesRequireUpgrade": machines(["cp-1"]), "etcdVersion": ETCD}
    spec["controlPlaneSpecData"] = encoded(control_plane_spec("v1beta2"))
    leave(CONTROL_PLANE_UPGRADE, "prod-cp-upgrade", spec, {"ready": True, "upgraded": 1})
    for node in ("cp-1", "worker-1"):
        leave(NODE_UPGRADE, f"m-{node}-node-upgrader", {"machine": machines([node])[0]}, {"completed": True})
        lab.patch(fleet.kind("Machine"), f"m-{node}", {"spec": {"version": NEW}}, NS)
        lab.set_version(node, kubelet="v1.34.3")
        spec = NodeUpgradeSpec(machine={"name": node}, kubernetes_version=NEW)
        lab.apply(upgrader_pod(node, IMAGE, spec, control_plane=False, only=[]))
    wait_until(lambda: [pod["status"]["phase"] for pod in fleet.pods().values()] == ["Succeeded"] * 2)

    def left():
        found = [*lab.list("ControlPlaneUpgrade"), *lab.list("NodeUpgrade"), *fleet.pods().values()]
        return [each for each in found + lab.list(fleet.kind("Machine")) if "worker-2" not in name_of(each)]

    before = left()
    lab.start_worker()

    # Upstream's own cases of a MachineDeployment, and of a MachineSet, that is not there.
    upgrade = fleet.upgrade_workers(deployment="absent")
    upgrade.until("Failed", "there is no MachineDeployment eksa-system/absent")
    lab.patch(fleet.kind("MachineDeployment"), "md-0", annotate({REVISION: "9"}), NS)
    fleet.upgrade_workers().until("Failed", "has no MachineSet of revision 9")
    assert (lab.ledger("upgrader"), lab.timeline("cordon")) == ([], [])
    lab.patch(fleet.kind("MachineDeployment"), "md-0", annotate({REVISION: "2"}), NS)
    upgrade.answer("retry")

    upgrade.until("Succeeded")
    assert upgrade.status == {"upgraded": 2, "requireUpgrade": 0, "ready": True}
    assert left() == before
    assert (
        {run.node for run in lab.ledger("upgrader")} == {each.node for each in lab.timeline("cordon")} == {"worker-2"}
    )

    # Its callers delete what is ready, and with that goes what upstream's controller made for it.
    lab.delete("ControlPlaneUpgrade", "prod-cp-upgrade", NS)
    lab.delete("NodeUpgrade", "m-worker-2-node-upgrader", NS)
    upgrade.delete()
    wait_until(lambda: left() == before[-2:] and not fleet.pods())


def test_the_callers_get_an_ordinary_upgrade_and_a_second_try_leaves_out_what_is_done(make_lab):
    lab = make_lab(workers=2, pace=0.02, worker_env={"SLIPWAY_DEFAULT_OPTIONS": "drain=false"})
    fleet = Fleet(lab)
    fleet.add_providers()
    for kind in (CONTROL_PLANE, HEALTH_CHECK):
        install_crd(lab, stand_in_crd(kind))
    for name in ("prod-kcp-unhealthy", "md-0-worker-unhealthy"):
        fleet.put(HEALTH_CHECK.api_version, HEALTH_CHECK.name, name)
    guarded_workload(lab, replicas=2, pod={"volumes": [{"name": "scratch", "emptyDir": {}}]})
    lab.call("start_eks_callers")

    def is_asking(caller, name):
        return caller.annotation in annotations_of(lab.get(caller.kind.name, name, NS))

    def paused():
        return [name_of(each) for each in lab.list(HEALTH_CHECK.name) if PAUSED in annotations_of(each)]

    meta = {"annotations": {CONTROL_PLANES.annotation: "true"}}
    fleet.put(CONTROL_PLANE.api_version, CONTROL_PLANE.name, "prod", meta, spec=control_plane_spec("v1beta2"))
    wait_until(lambda: not is_asking(CONTROL_PLANES, "prod"))

    lab.fault("fail", "worker-2", "upgrade containerd")
    asking = annotate({WORKERS.annotation: "true"}) | {"spec": {"template": {"spec": template("v1beta2")}}}
    lab.patch("MachineDeployment", "md-0", asking, NS)
    upgrade = Rollout(lab, wait_until(lambda: lab.find("MachineDeploymentUpgrade", "md-0-md-upgrade", NS)))
    upgrade.until("Failed", "containerd-upgrader exited with code 1")
    upgrade.answer("skip_node")
    upgrade.until("Succeeded", "not ready, since m-worker-2")
    assert paused() == ["md-0-worker-unhealthy"]

    upgrade.delete()

    wait_until(lambda: not is_asking(WORKERS, "md-0"))
    assert (fleet.steps("worker-1"), fleet.steps("worker-2")) == (EVERY_STEP, ["containerd", *EVERY_STEP])
    assert (set(kubelets(lab).values()), set(fleet.versions().values())) == ({"v1.34.3"}, {NEW})
    assert (lab.timeline("eviction"), paused()) == ([], [])

    labels = {"control-plane": "eksa-controller-manager"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "manager", "image": "lab.invalid/none"}]}}
    lab.apply(
        DEPLOYMENT.new("eksa-controller-manager", NS) | {"spec": {"selector": {"matchLabels": labels}, "template": pod}}
    )
    assert "as released it upgrades nodes too" in json.dumps(json.loads(lab.slipway("doctor", "-o", "json").stdout))


def test_an_abandoned_upgrade_leaves_coredns_and_no_stale_kubeadm(make_lab):
    lab = make_lab(control_planes=1, workers=0, pace=0.02)
    fleet = Fleet(lab)
    later = "v1.34.4-eks-1-34-9"
    fleet.add_providers()
    before = lab.apply(
        CONFIG_MAP.new("coredns", "kube-system", labels={"team": "dns"}) | {"data": {"Corefile": ".:53 {}"}}
    )
    lab.fault("fail", "cp-1", "kubeadm upgrade apply")
    upgrade = fleet.upgrade_control_planes(["cp-1"])

    upgrade.until("Failed", "kubeadm-upgrader exited with code 1")

    assert list(lab.root("cp-1").rglob("coredns.yaml")), "the upgrader got as far as deleting it"
    restored = lab.get("ConfigMap", "coredns", "kube-system")
    assert (restored["data"], restored["metadata"]["labels"]) == (before["data"], {"team": "dns"})
    upgrade.delete()
    upgrade.until_gone()
    assert list(lab.root("cp-1").rglob("kubeadm.bk"))

    fleet.put("v1", "ConfigMap", "in-place-upgrade", data={later: IMAGE.replace(NEW, later)})
    fleet.upgrade_control_planes(["cp-1"], later).until("Succeeded")
    assert lab.execute("cp-1", "kubeadm", "version", "-o", "short").stdout.strip() == "v1.34.4"
    assert lab.get("ConfigMap", "coredns", "kube-system")["data"] == restored["data"]
    assert lab.find("ConfigMap", COPY.name, NS) is None


def test_a_node_stays_locked_until_its_kubelet_says_that_the_pod_has_ended(make_lab):
    lab = ready_for_workers(make_lab(workers=1, pace=0.02))
    fleet = Fleet(lab)
    lab.fault("hang", "worker-1", "kubeadm upgrade node")
    upgrade = fleet.upgrade_workers()
    wait_until(lambda: lab.ledger("kubeadm upgrade node"))
    upgrade.set(command_timeout="1s")
    upgrade.until("Failed", "The pod was not stopped")

    # Neither the timeout nor a deletion by force shows that kubeadm has ended.
    lab.execute("worker-1", "systemctl", "stop", "kubelet")
    lab.kubectl("delete", "pod", "worker-1-node-upgrader", "-n", NS, "--force", "--wait=false")
    upgrade.set(cancel="true")
    upgrade.until(saying="pod eksa-system/worker-1-node-upgrader to end")
    stays(lambda: locks(lab) and cordoned(lab) == fleet.held() == {"worker-1"}, seconds=1)

    lab.execute("worker-1", "systemctl", "start", "kubelet")
    upgrade.until("Cancelled")
    assert (locks(lab), fleet.held(), fleet.steps("worker-1")) == (set(), set(), EVERY_STEP[:3])
    wait_until(lambda: not fleet.pods())


def test_a_cancellation_ends_though_the_workload_cluster_is_out_of_reach(make_lab):
    lab = ready_for_workers(make_lab(workers=1, pace=0.02))
    fleet = Fleet(lab)
    lab.fault("hang", "worker-1", "kubeadm upgrade node")
    upgrade = fleet.upgrade_workers()
    wait_until(lambda: lab.ledger("kubeadm upgrade node"))
    lab.stop_worker()
    lab.delete("Secret", "prod-kubeconfig", NS)
    upgrade.set(cancel="true")
    lab.start_worker()

    upgrade.until("Cancelling", "--override cluster/prod")
    upgrade.set(override="cluster/prod")
    said = upgrade.until("Cancelled").message
    assert "may still be there" in said and "were uncordoned" not in said
    upgrade.delete()
    upgrade.until_gone()
    assert (cordoned(lab), fleet.held()) == ({"worker-1"}, set())
    lab.clear_faults()


def test_coredns_comes_back_when_a_control_planes_upgrader_is_given_up_on(make_lab):
    lab = make_lab(control_planes=1, workers=0, pace=0.02)
    fleet = Fleet(lab)
    fleet.add_providers()
    before = lab.apply(CONFIG_MAP.new("coredns", "kube-system") | {"data": {"Corefile": ".:53 {}"}})
    lab.fault("hang", "cp-1", "kubeadm upgrade apply")
    upgrade = fleet.upgrade_control_planes(["cp-1"])
    wait_until(lambda: lab.ledger("kubeadm upgrade apply"))

    upgrade.set(cancel="true")
    upgrade.until("Cancelling")
    stays(lambda: lab.find("ConfigMap", "coredns", "kube-system") is None, seconds=1)
    upgrade.set(override="command/cp-1")

    upgrade.until("Cancelled")
    assert lab.get("ConfigMap", "coredns", "kube-system")["data"] == before["data"]
    assert lab.find("ConfigMap", COPY.name, NS) is None
    lab.clear_faults()
