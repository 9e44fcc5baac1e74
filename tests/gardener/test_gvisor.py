"""gVisor from a seed into a Shoot, which is a second cluster."""

import asyncio
import tomllib

import pytest
from temporalio.client import Client

from slipway_operator.activities.bundles import own_bundle
from slipway_operator.activities.gardener.contract import FINALIZER, OPERATION
from slipway_operator.activities.gardener.models import CONTAINER_RUNTIME
from slipway_operator.core.agent_pods import BUNDLE_OF, Bundle, bundle_in
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import finalizers_of, is_true
from tests.gardener.seed import EXAMPLE, NAME, NAMESPACE, Seed, join_pool, runtime
from tests.support import stays, wait_until
from tests.support.histories import save_history

ARGUMENT = (f"containerruntime/{NAME}", "-n", NAMESPACE)
INSTALLERS = "app.kubernetes.io/name=slipway-installer"
CONFIG = "etc/containerd/config.toml"
RESTART = "restart containerd"


@pytest.fixture
def shoot(second_lab):
    shoot = second_lab(control_planes=0, workers=3)
    join_pool(shoot, "worker-1")
    join_pool(shoot, "worker-2")
    return shoot


@pytest.fixture
def seed(make_lab, shoot):
    seed = Seed(make_lab(control_planes=0, workers=0))
    seed.trust(shoot)
    return seed


def handlers(shoot, node):
    config = tomllib.loads((shoot.root(node) / CONFIG).read_text())
    return set(config["plugins"]["io.containerd.cri.v1.runtime"]["containerd"]["runtimes"])


def flags(shoot, node):
    return tomllib.loads((shoot.root(node) / "etc/containerd/runsc.toml").read_text())["runsc_config"]


def restarts(shoot):
    return sorted(run.node for run in shoot.ledger(RESTART))


def installed(shoot):
    daemon_sets = shoot.list("DaemonSet", labels=INSTALLERS)
    pods = shoot.list("Pod", labels=INSTALLERS)
    return {
        (obj["metadata"]["name"], obj["metadata"]["uid"]) for obj in [*daemon_sets, *pods, *shoot.list("RuntimeClass")]
    }


def save(seed, obj, case):
    """Waits for the workflow to end, since an idle object has none, and records it."""
    workflow_id = Ref.to(CONTAINER_RUNTIME, obj).workflow_id

    async def result():
        client = await Client.connect(seed.lab.temporal_address)
        await asyncio.wait_for(client.get_workflow_handle(workflow_id).result(), 120)

    asyncio.run(result())
    save_history(seed.lab, workflow_id, f"gardener-{case}")


def test_reconcile_migrate_restore_and_delete(seed, shoot):
    lab = seed.lab
    shoot.fault("hang", "worker-2", RESTART)
    shoot.apply(Bundle(b"an earlier worker's").config_map(f"slipway-{NAME}", "kube-system"))
    lab.kubectl("apply", "-f", EXAMPLE)

    wait_until(lambda: (seed.summary().done, seed.summary().total) == (1, 2))
    obj = seed.get()
    assert seed.last() == ("Create", "Processing")
    assert obj["status"]["lastOperation"]["progress"] == 50
    assert finalizers_of(obj) == [FINALIZER]
    assert OPERATION not in obj["metadata"]["annotations"]
    assert "gVisor on worker-2" in lab.slipway("status", *ARGUMENT).stdout

    lab.kill_worker()
    shoot.clear_faults()
    lab.start_worker()
    watched = lab.slipway("watch", *ARGUMENT)
    assert (watched.exit_code, "gVisor is on 2 nodes of pool sandboxed" in watched.stdout) == (0, True)
    obj = seed.succeeded("Create")
    assert obj["status"]["lastOperation"]["progress"] == 100
    assert restarts(shoot) == ["worker-1", "worker-2"]
    assert [handlers(shoot, f"worker-{n}") for n in (1, 2, 3)] == [{"runc", "runsc"}, {"runc", "runsc"}, {"runc"}]
    assert flags(shoot, "worker-1") == {"net-raw": "true"}
    assert (shoot.root("worker-1") / "var/bin/containerruntimes/runsc").stat().st_mode & 0o777 == 0o755
    assert shoot.get("RuntimeClass", "gvisor")["handler"] == "runsc"
    assert lab.list("RuntimeClass") == []
    assert {pod["spec"]["preemptionPolicy"] for pod in shoot.list("Pod", "kube-system", labels=INSTALLERS)} == {"Never"}

    kept = {each["metadata"]["name"] for each in shoot.list("ConfigMap", labels=BUNDLE_OF)}
    assert (
        kept == set(map(bundle_in, shoot.list("Pod", labels=INSTALLERS))) == {own_bundle().name_for(f"slipway-{NAME}")}
    )

    save(seed, obj, "reconcile")

    shoot.add_node("later")
    join_pool(shoot, "later")
    wait_until(lambda: is_true(shoot.list("Pod", fields="spec.nodeName=later")[0], "Ready"))
    assert handlers(shoot, "later") == {"runc", "runsc"}
    assert seed.get()["metadata"]["resourceVersion"] == obj["metadata"]["resourceVersion"]

    before = installed(shoot)
    seed.patch(NAME, {"metadata": {"finalizers": [FINALIZER, "example.com/other"]}})
    lab.kubectl("annotate", *ARGUMENT, f"{OPERATION}=migrate")
    obj = seed.succeeded("Migrate")
    assert finalizers_of(obj) == []
    save(seed, obj, "migrate")
    lab.kubectl("delete", *ARGUMENT)

    waiting = seed.create(runtime(operation="wait-for-state"))
    stays(lambda: seed.get() == waiting, seconds=0.5)
    seed.patch(NAME, {"status": {"state": {"kept": "by Gardener"}}}, subresource="status")
    lab.kubectl("annotate", "--overwrite", *ARGUMENT, f"{OPERATION}=restore")
    obj = seed.succeeded("Restore")
    assert (finalizers_of(obj), obj["status"]["state"]) == ([FINALIZER], {"kept": "by Gardener"})
    assert installed(shoot) == before
    assert restarts(shoot) == ["later", "worker-1", "worker-2"]
    save(seed, obj, "restore")

    seed.create(runtime("gvisor-batch", pool="batch"))
    assert "No node matches" in seed.succeeded("Create", "gvisor-batch")["status"]["lastOperation"]["description"]
    lab.kubectl("delete", *ARGUMENT)
    wait_until(lambda: {name for name, _ in installed(shoot)} == {"gvisor", "slipway-gvisor-batch"})
    save(seed, obj, "delete")
    seed.delete("gvisor-batch")
    wait_until(lambda: not lab.list("ContainerRuntime") and not installed(shoot))
    assert not shoot.find("PriorityClass", "slipway-installer") and not shoot.list("ConfigMap", labels=BUNDLE_OF)
    reasons = ("Reconciliation", "Migration", "Restoration", "Deletion")
    assert seed.events() == {("containerruntime", f"ContainerRuntime{reason}", "Normal") for reason in reasons}


def test_failures_are_reported_undone_and_recovered_from(seed, shoot):
    original = (shoot.root("worker-2") / CONFIG).read_text()
    seed.create(runtime(providerConfig={"configFlags": {"debug": True}}))
    assert seed.error("spec.providerConfig.configFlags.debug")["codes"] == ["ERR_CONFIGURATION_PROBLEM"]
    assert seed.lab.slipway("watch", *ARGUMENT).exit_code == 1
    pool = runtime()["spec"]["workerPool"]
    seed.ask("reconcile", providerConfig=None, workerPool=runtime(pool="no spaces!")["spec"]["workerPool"])
    assert seed.error("spec.workerPool.selector")["codes"] == ["ERR_CONFIGURATION_PROBLEM"]
    assert installed(shoot) == set()

    shoot.fault("fail", "worker-2", RESTART, output="Job for containerd.service failed")
    seed.ask("reconcile", workerPool=pool, providerConfig={"configFlags": {"debug": "false", "platform": "kvm"}})
    error = seed.error("worker-2: `systemctl restart containerd` exited with code 1")
    assert "Job for containerd.service failed" in error["description"]
    assert "codes" not in error
    assert (seed.last(), seed.get()["status"]["lastOperation"]["progress"]) == (("Create", "Error"), 50)
    assert ("containerruntime", "ContainerRuntimeReconciliation", "Warning") in seed.events()

    # The pod tries again by itself, but containerd is not restarted again until someone asks.
    wait_until(lambda: len(shoot.ledger("containerd config dump", node="worker-2", probes=True)) >= 6)
    assert [run.exit for run in shoot.ledger(RESTART, node="worker-2")] == [1, 0]
    assert (shoot.root("worker-2") / CONFIG).read_text() == original
    seed.ask("reconcile")
    obj = seed.succeeded("Create")
    assert "lastError" not in obj["status"]
    assert "ignored: platform=kvm" in obj["status"]["lastOperation"]["description"]
    assert flags(shoot, "worker-2") == {}
    assert restarts(shoot).count("worker-1") == 1
    save(seed, obj, "recovery")

    # The latest spec wins over one that is half rolled out, and a deletion over that.
    shoot.fault("hang", step=RESTART)
    seed.ask("reconcile", providerConfig={"configFlags": {"net-raw": "true"}})
    wait_until(lambda: shoot.faults()[-1]["struck"])
    seed.patch(NAME, {"spec": {"providerConfig": {"configFlags": {"net-raw": None, "panic-signal": "6"}}}})
    wait_until(lambda: shoot.get("DaemonSet", f"slipway-{NAME}", "kube-system")["metadata"]["generation"] == 3)
    shoot.clear_faults()
    seed.succeeded("Reconcile")
    assert flags(shoot, "worker-1") == flags(shoot, "worker-2") == {"panic-signal": "6"}

    shoot.fault("hang", step=RESTART)
    seed.ask("reconcile", providerConfig={"configFlags": {"net-raw": "true"}})
    wait_until(lambda: shoot.faults()[-1]["struck"])
    seed.delete()
    wait_until(lambda: not seed.get() and not installed(shoot))
