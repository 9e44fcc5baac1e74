"""A NodeUpgrade that stands alone, and the ways in which its pod can go wrong."""

from slipway_operator.core.objects import is_deleting
from tests.eks_anywhere.fleet import IMAGE, NEW, NS, OLD, Fleet, conditions, machine_spec, ready_for_workers
from tests.support import stays, wait_until
from tests.support.histories import save_history
from tests.support.rollouts import cordoned, kubelets, locks

POD = "worker-1-node-upgrader"


def test_each_mishap_fails_visibly_and_nothing_runs_again_unasked(make_lab):
    lab = ready_for_workers(make_lab(workers=1, pace=0.02))
    fleet = Fleet(lab)
    fleet.put(fleet.capi, "Machine", "m-absent", spec=machine_spec(fleet.api, OLD, "m-absent"))
    fleet.upgrade_node("absent", ready_timeout="1s").until("Failed", "Machine m-absent has had no node for over 1s")
    upgrade = fleet.upgrade_node("worker-1", {"kubernetesVersion": "1.34"}, agent_timeout="1s")
    upgrade.until("Failed", "spec.kubernetesVersion: '1.34' is not a version")
    assert conditions(upgrade.get()) == {"Ready": "Failed"}

    lab.delete("ConfigMap", "in-place-upgrade", NS)
    upgrade.patch({"spec": {"kubernetesVersion": NEW}})
    upgrade.until(saying=f"names no upgrader image under the key {NEW}")
    fleet.put("v1", "ConfigMap", "in-place-upgrade", data={NEW: "images.lab.invalid/upgrader:typo"})
    upgrade.until("Failed", "timed out after 1s, waiting for components-copier to start")
    wait_until(lambda: not fleet.pods())

    fleet.put("v1", "ConfigMap", "in-place-upgrade", data={NEW: IMAGE})
    lab.fault("hang", "worker-1", "upgrade cni-plugins")
    upgrade.set(agent_timeout=None)
    upgrade.answer("retry")
    wait_until(lambda: conditions(upgrade.get())["CNIPluginsUpgraded"] == "Running")
    lab.delete("Pod", POD, NS)
    upgrade.until("Failed", f"pod {POD} was deleted before it ended")
    stays(lambda: not fleet.pods(), seconds=0.5)

    lab.fault("hang", "worker-1", "kubeadm upgrade node")
    upgrade.answer("retry")
    wait_until(lambda: conditions(upgrade.get())["KubeadmUpgraded"] == "Running")
    lab.stop_worker()
    lab.start_worker()
    upgrade.set(command_timeout="1s")
    upgrade.until("Failed", "waiting for kubeadm-upgrader to end. The pod was not stopped")
    assert not is_deleting(fleet.pods()[POD])
    assert (upgrade.status["completed"], fleet.held(), cordoned(lab)) == (False, {"worker-1"}, {"worker-1"})

    upgrade.set(command_timeout=None, ready_timeout="1s")
    upgrade.answer("retry")
    lab.fault("never-ready", "worker-1")
    lab.clear_faults("hang")
    upgrade.until("Failed", "waiting for the node to be Ready again")

    upgrade.set(ready_timeout=None)
    lab.clear_faults()
    upgrade.answer("retry")
    upgrade.until("Succeeded")
    assert fleet.steps("worker-1") == ["containerd", "cni-plugins", "cni-plugins", "node", "kubelet-kubectl", "status"]
    done = upgrade.get()
    assert (done["status"]["completed"], list(conditions(done).values())) == (True, [True] * 8)
    assert done["status"]["observedGeneration"] == done["metadata"]["generation"]
    assert done["metadata"]["finalizers"] == ["nodeupgrades.anywhere.eks.amazonaws.com/finalizer"]
    assert (kubelets(lab)["worker-1"], fleet.versions()["worker-1"]) == ("v1.34.3", OLD)
    assert (fleet.held(), cordoned(lab), locks(lab)) == (set(), set(), set())
    save_history(lab, upgrade.workflow_id, "eks-anywhere-node")

    upgrade.delete()
    upgrade.until_gone()
    wait_until(lambda: not fleet.pods())
