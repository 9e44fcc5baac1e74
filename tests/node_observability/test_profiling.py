"""NodeObservabilityMachineConfig from end to end, beside the simulated Machine Config Operator."""

from pathlib import Path

import pytest
import yaml

from slipway_operator.activities.node_observability.models import (
    CONFIG_NAME,
    FINALIZER,
    MACHINE_CONFIG,
    NODE_LABEL,
    POOL,
    POOL_NAME,
    PROFILING,
    ROLE,
    Pool,
    PoolNode,
    machine_config,
    pool,
)
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import condition_of, dig, name_of
from slipway_operator.core.status import is_settled, summary_of
from slipway_operator.lab.simulators.machine_config import DAEMON
from slipway_operator.worker.install import crds
from tests.support import UPSTREAM, apply_upstream_crds, stays, upstream, wait_until
from tests.support.histories import save_history
from tests.support.upstream import install_crd

KIND = PROFILING.name
EXAMPLES = Path(__file__).parents[2] / "examples" / "node-observability"
INFRA = "node-role.kubernetes.io/infra"
DROP_IN = "etc/systemd/system/crio.service.d/10-mco-profile-unix-socket.conf"


@pytest.fixture
def openshift(make_lab):
    def make(*, upstream_crds=False, built_in=False, **fleet):
        """Nodes move only where the operator does not turn profiling on by itself."""
        lab = make_lab(control_planes=1, agents="none", **fleet)
        if not built_in:
            lab.fault("no-crio-drop-in")
        if upstream_crds:
            for folder in ("node-observability", "machine-config"):
                apply_upstream_crds(lab, folder)
        else:
            for crd in filter(None, yaml.safe_load_all((EXAMPLES / "lab" / "machine-config-crds.yaml").read_text())):
                install_crd(lab, crd)
        wait_until(lambda: all(PoolNode.of(node).current for node in lab.list("Node")))
        return lab

    return make


def create(lab, name, selector):
    spec = {"nodeSelector": selector, "debug": {"enableCrioProfiling": True}}
    return lab.apply(PROFILING.new(name) | {"spec": spec})


def create_infra_pool(lab):
    spec = {"nodeSelector": {"matchLabels": {INFRA: ""}}, "machineConfigSelector": {"matchLabels": {ROLE: "worker"}}}
    lab.apply(POOL.new("infra") | {"spec": spec})


def switch(lab, name, on):
    lab.patch(KIND, name, {"spec": {"debug": {"enableCrioProfiling": on}}})


def label(lab, node, labels):
    lab.patch("Node", node, {"metadata": {"labels": labels}})


def reaches(lab, name, reason, saying="", *, settled=False):
    """Waits until Ready has that reason for the current spec, and the summary those words."""

    def check():
        obj = lab.get(KIND, name)
        ready = condition_of(obj, "Ready")
        summary = summary_of(obj)
        current = ready["observedGeneration"] == obj["metadata"]["generation"] and summary.message == ready["message"]
        said = saying in f"{summary.message}\nWaiting for {summary.waiting_for}"
        return current and ready["reason"] == reason and said and is_settled(obj) == settled and obj

    return wait_until(check, f"{name} to be {reason} and say {saying!r}")


def conditions(obj):
    return {each["type"]: (each["status"], each["reason"]) for each in obj["status"]["conditions"]}


def events(lab, name, type_):
    found = lab.list("Event", fields=f"involvedObject.name={name},reason=ConfigUpdate,type={type_}")
    assert all(event["source"]["component"] == "node-observability-operator" for event in found)
    return sorted(event["message"] for event in found)


def profiling(lab):
    """The machines that have the drop-in on disk."""
    return [name for name in map(name_of, lab.list("Node")) if (lab.root(name) / DROP_IN).exists()]


def labelled(lab):
    return [name_of(node) for node in lab.list("Node", labels=NODE_LABEL)]


def leftovers(lab):
    names = map(name_of, lab.list("MachineConfig") + lab.list("MachineConfigPool"))
    return [name for name in names if POOL_NAME in name] + labelled(lab)


def workflow_id(obj):
    return Ref.to(PROFILING, obj).workflow_id


def test_the_sample_is_enabled_disabled_and_deleted_with_the_worker_killed_in_each_phase(openshift, tmp_path):
    lab = openshift(workers=1, upstream_crds=UPSTREAM.is_dir())
    lab.add_node("worker-a")
    wait_until(lambda: PoolNode.of(lab.get("Node", "worker-a")).current)

    def crash_during(request):
        lab.fault("hang", "worker-a", DAEMON)
        request()
        obj = reaches(lab, "sample", "Progressing", "worker-a (updating)")
        assert lab.find("MachineConfigPool", POOL_NAME) and lab.find("MachineConfig", CONFIG_NAME)
        lab.kill_worker()
        lab.clear_faults()
        lab.start_worker()
        return obj

    if UPSTREAM.is_dir():
        sample = next(upstream("node-observability", "samples").glob("*.yaml"))
    else:
        sample = tmp_path / "sample.yaml"
        example = (EXAMPLES / "profiling.yaml").read_text()
        sample.write_text(example.replace("name: profiling", "name: sample").replace("worker-1", "worker-a"))
    during = crash_during(lambda: lab.kubectl("apply", "-f", sample))
    assert conditions(during) == {"DebugEnabled": ("True", "Enabled"), "Ready": ("False", "Progressing")}
    watched = lab.slipway("watch", "nodeobservabilitymachineconfig/sample")
    assert (watched.exit_code, "CRI-O profiling is on for 1 node: worker-a." in watched.output) == (0, True)
    enabled = reaches(lab, "sample", "Ready", settled=True)
    assert conditions(enabled) == {"DebugEnabled": ("True", "Enabled"), "Ready": ("True", "Ready")}
    assert enabled["metadata"]["finalizers"] == [FINALIZER]
    assert profiling(lab) == labelled(lab) == ["worker-a"]
    assert (lab.root("worker-a") / DROP_IN).read_text() == '[Service]\nEnvironment="ENABLE_PROFILE_UNIX_SOCKET=true"'
    for made in (lab.get("MachineConfig", CONFIG_NAME), lab.get("MachineConfigPool", POOL_NAME)):
        assert made["metadata"]["labels"][ROLE] == "nodeobservability"
        assert made["metadata"]["ownerReferences"][0]["uid"] == enabled["metadata"]["uid"]
    save_history(lab, workflow_id(enabled), "node-observability-enable")

    crash_during(lambda: switch(lab, "sample", False))
    disabled = reaches(lab, "sample", "Disabled", settled=True)
    assert conditions(disabled) == {"DebugEnabled": ("False", "Disabled"), "Ready": ("False", "Disabled")}
    assert profiling(lab) == labelled(lab) == []
    wait_until(lambda: not lab.get("MachineConfigPool", POOL_NAME)["spec"]["paused"])
    assert "CRI-O profiling is off on every node." in lab.slipway("status", "nobmc/sample").output
    assert events(lab, "sample", "Normal") == [
        "CRI-O profiling is off on every node.",
        "CRI-O profiling is on for 1 node: worker-a.",
    ]

    switch(lab, "sample", True)
    reaches(lab, "sample", "Ready", settled=True)
    # In the foreground, the garbage collector goes for what the resource owns without waiting for the finalizer.
    crash_during(lambda: lab.kubectl("delete", "-f", sample, "--wait=false", "--cascade=foreground"))
    wait_until(lambda: not lab.find(KIND, "sample") and not leftovers(lab))
    assert profiling(lab) == []
    assert [(run.node, run.exit) for run in lab.ledger(DAEMON)] == [("worker-a", 0)] * 4
    assert events(lab, "sample", "Warning") == []
    save_history(lab, workflow_id(enabled), "node-observability-delete")


def set_workers(lab, **spec):
    lab.patch("MachineConfigPool", "worker", {"spec": spec})


def add_worker_config(lab, name, drop_in, contents, version="3.2.0"):
    """Waits until the operator has given the worker pool a new target, or has refused to."""

    def rendering():
        workers = Pool(lab.get("MachineConfigPool", "worker"))
        return workers.target, workers.render_failure

    before = rendering()
    units = [{"name": "crio.service", "dropins": [{"name": drop_in, "contents": contents}]}]
    config = {"ignition": {"version": version}, "systemd": {"units": units}}
    lab.apply(MACHINE_CONFIG.new(name, labels={ROLE: "worker"}) | {"spec": {"config": config}})
    wait_until(lambda: rendering() != before)


def test_a_deletion_outwaits_a_sync_that_has_already_chosen_a_node(openshift):
    lab = openshift(workers=1)
    wait_until(lambda: lab.get("MachineConfigPool", "worker")["status"]["readyMachineCount"])
    lab.fault("late-pool-status", count=0)  # The new pool then counts no node, whenever its first sync began.
    lab.fault("stuck-pool-sync", None, POOL_NAME)
    create(lab, "a", {})
    wait_until(lambda: "UpdateInProgress" in str(dig(lab.get("Node", "worker-1"), "spec", "taints")))
    lab.delete(KIND, "a")
    wait_until(lambda: not (obj := lab.find(KIND, "a")) or "finish its sync" in summary_of(obj).waiting_for)
    assert {POOL_NAME, CONFIG_NAME} <= set(leftovers(lab))
    lab.clear_faults()
    wait_until(lambda: not lab.find(KIND, "a"))
    assert ([run.exit for run in lab.ledger(DAEMON)], profiling(lab)) == ([0, 0], [])


def test_a_cordoned_worker_is_named_while_it_blocks_the_pool_and_is_not_waited_for(openshift):
    lab = openshift(workers=2)
    create(lab, "a", {"kubernetes.io/hostname": "worker-1"})
    reaches(lab, "a", "Ready", settled=True)
    lab.patch("Node", "worker-2", {"spec": {"unschedulable": True}})
    lab.delete(KIND, "a")
    reaches(lab, "a", "Progressing", "kubectl uncordon worker-2\nWaiting for worker-2 (cordoned)")
    set_workers(lab, maxUnavailable=2)
    wait_until(lambda: not lab.find(KIND, "a"))
    assert (profiling(lab), lab.get("Node", "worker-2")["spec"]["unschedulable"]) == ([], True)


def test_a_setting_that_waits_in_a_paused_pool_is_not_ready(openshift):
    lab = openshift(workers=1)
    set_workers(lab, paused=True)
    add_worker_config(lab, "50-profiling", Path(DROP_IN).name, "ENABLE_PROFILE_UNIX_SOCKET=true")
    create(lab, "a", {})
    wait_until(lambda: summary_of(lab.get(KIND, "a")).phase in ("Paused", "Succeeded"))
    assert "worker is paused, which holds up worker-1" in summary_of(lab.get(KIND, "a")).message
    set_workers(lab, paused=False)
    reaches(lab, "a", "Ready", "No node was moved", settled=True)
    assert (profiling(lab), leftovers(lab)) == (["worker-1"], [])


def test_what_a_paused_worker_pool_holds_back_reaches_no_node(openshift):
    lab = openshift(workers=1)
    held = (lab.root("worker-1") / DROP_IN).with_name("held.conf")
    set_workers(lab, paused=True)
    add_worker_config(lab, "50-held", held.name, "first")
    create(lab, "a", {})
    wait_until(lambda: summary_of(lab.get(KIND, "a")).phase == "Paused" or held.exists())
    assert not held.exists()
    reaches(lab, "a", "Progressing", "worker is paused, which holds up worker-1")
    set_workers(lab, paused=False)
    reaches(lab, "a", "Ready", settled=True)

    def ours():
        return Pool(lab.get("MachineConfigPool", POOL_NAME))

    set_workers(lab, paused=True)
    wait_until(lambda: ours().paused)
    add_worker_config(lab, "50-held", held.name, "second")
    wait_until(lambda: ours().target != PoolNode.of(lab.get("Node", "worker-1")).current and ours().is_observed)
    reaches(lab, "a", "Ready", settled=True)
    lab.delete(KIND, "a")
    reaches(lab, "a", "Progressing", "worker is paused, which holds up worker-1")
    add_worker_config(lab, "60-broken", "broken.conf", "", version="9.0.0")
    reaches(lab, "a", "Failed", "worker cannot render its config: 60-broken")
    assert (held.read_text(), len(lab.ledger(DAEMON))) == ("first", 1)
    set_workers(lab, paused=False)
    wait_until(lambda: not lab.find(KIND, "a"))
    assert (held.read_text(), profiling(lab)) == ("second", [])


@pytest.mark.slow
def test_trouble_in_the_pools_is_reported_and_outlasted(openshift):
    lab = openshift(workers=3)
    for node in ("worker-1", "worker-2"):
        label(lab, node, {"profile": "yes"})
    lab.fault("fail", "worker-2", DAEMON, output="no space left on device", count=0)
    create(lab, "first", {"profile": "yes"})
    failed = reaches(lab, "first", "Failed", "worker-2 is degraded in pool nodeobservability: no space left on device")
    assert (summary_of(failed).phase, summary_of(failed).done, summary_of(failed).total) == ("Failed", 1, 2)
    wait_until(lambda: "no space left on device" in "".join(events(lab, "first", "Warning")))
    lab.clear_faults()
    reaches(lab, "first", "Ready", settled=True)
    save_history(lab, workflow_id(failed), "node-observability-degraded")

    # A node that matches later joins. The pool says Updated all along, of the two nodes that it had.
    lab.fault("late-pool-status", count=0)
    lab.patch(KIND, "first", {"metadata": {"annotations": {"slipway.dev/stall-timeout": "1s"}}})
    reaches(lab, "first", "Ready", settled=True)
    label(lab, "worker-3", {"profile": "yes"})
    reaches(lab, "first", "Failed", "No progress for 1s while waiting for the status of pool nodeobservability")
    assert condition_of(lab.get("MachineConfigPool", POOL_NAME), "Updated")["status"] == "True"
    lab.patch(KIND, "first", {"metadata": {"annotations": {"slipway.dev/stall-timeout": None}}})
    lab.clear_faults()
    reaches(lab, "first", "Ready", "3 nodes", settled=True)

    lab.patch("MachineConfigPool", "worker", {"spec": {"paused": True}})
    lab.patch(KIND, "first", {"spec": {"nodeSelector": {"kubernetes.io/hostname": "worker-1"}}})
    paused = reaches(lab, "first", "Progressing", "worker is paused, which holds up worker-2, worker-3")
    assert (summary_of(paused).phase, labelled(lab)) == ("Paused", ["worker-1"])
    lab.patch("MachineConfigPool", "worker", {"spec": {"paused": False}})
    reaches(lab, "first", "Ready", settled=True)
    assert profiling(lab) == ["worker-1"]

    lab.fault("hang", "worker-1", DAEMON)
    switch(lab, "first", False)
    reaches(lab, "first", "Progressing", "worker-1 (updating)")
    switch(lab, "first", True)
    reaches(lab, "first", "Progressing", "Enabling CRI-O profiling: 0 of 1 node done")
    lab.clear_faults()
    reaches(lab, "first", "Ready", settled=True)
    assert profiling(lab) == ["worker-1"]

    # At rest, a change that alters nothing for the resource causes no write.
    def writes():
        return [each["requestURI"] for each in lab.audit() if each["verb"] not in ("get", "list", "watch")]

    wait_until(lambda: len(events(lab, "first", "Normal")) == 5)
    before = writes()
    label(lab, "worker-1", {"rack": "7"})
    stays(lambda: writes() == before, seconds=1)

    # In two custom pools, the node would be managed by neither.
    create_infra_pool(lab)
    label(lab, "worker-1", {INFRA: ""})
    taken = reaches(lab, "first", "Invalid", "matches no node of pool worker.\nLeft out, in pool infra", settled=True)
    assert (conditions(taken)["DebugEnabled"], profiling(lab)) == (("False", "Invalid"), [])

    lab.patch(KIND, "first", {"spec": {"nodeSelector": {"kubernetes.io/hostname": "worker-9"}}})
    reaches(lab, "first", "Invalid", "kubernetes.io/hostname=worker-9,profile=yes matches no node.", settled=True)


def test_deletion_keeps_the_config_while_nodes_use_it_and_then_makes_way_for_a_second_resource(openshift):
    lab = openshift(workers=3)
    create_infra_pool(lab)
    label(lab, "worker-3", {INFRA: ""})
    lab.fault("hang", "worker-2", DAEMON)
    first = create(lab, "first", {})
    reaches(
        lab, "first", "Progressing", "1 of 2 nodes done.\nLeft out, in pool infra: worker-3.\nLeft out, in pool mas"
    )

    for name in ("second", "third"):
        create(lab, name, {"kubernetes.io/hostname": "worker-2"})
        refused = reaches(lab, name, "Invalid", f"only one {KIND}, and first came first", settled=True)
        assert "finalizers" not in refused["metadata"]
    lab.delete(KIND, "third")
    assert labelled(lab) == ["worker-1", "worker-2"]

    # Half updated: worker-1 runs the pool's config, and worker-2 is on its way there.
    rendered = lab.get("MachineConfig", lab.get("MachineConfigPool", POOL_NAME)["spec"]["configuration"]["name"])
    lab.fault("hang", "worker-1", DAEMON)
    lab.delete(KIND, "first")
    reaches(lab, "first", "Progressing", "goes once no node uses its config")
    stays(lambda: {POOL_NAME, CONFIG_NAME, name_of(rendered)} <= set(leftovers(lab)), seconds=1)
    assert labelled(lab) == []

    lab.delete("MachineConfigPool", POOL_NAME)
    lab.kubectl("delete", "machineconfig", name_of(rendered), "--ignore-not-found")
    lab.clear_faults()
    gone = f"{name_of(rendered)} is gone, but is the current or desired config of worker-1, worker-2."
    reaches(lab, "first", "Failed", gone)
    lab.apply(rendered | {"metadata": {"name": name_of(rendered)}})

    wait_until(lambda: not lab.find(KIND, "first"))
    reaches(lab, "second", "Ready", settled=True)
    assert profiling(lab) == ["worker-2"]
    save_history(lab, workflow_id(first), "node-observability-vanished-config")

    # Taking the finalizer off by force does not stop the cleanup.
    lab.fault("hang", "worker-2", DAEMON)
    lab.delete(KIND, "second")
    reaches(lab, "second", "Progressing", "worker-2 (updating)")
    lab.patch(KIND, "second", {"metadata": {"finalizers": None}})
    lab.clear_faults()
    wait_until(lambda: leftovers(lab) == [name_of(rendered)] and not profiling(lab))


@pytest.mark.slow
def test_a_cluster_that_lacks_some_crds_runs_the_other_apis_and_picks_a_crd_up_when_it_appears(make_lab):
    lab = make_lab(control_planes=1, workers=1, worker=False)
    absent = {name_of(crd): crd for crd in crds() if not crd["spec"]["group"].endswith(("x-k8s.io", "slipway.dev"))}
    for name in absent:
        lab.delete("CustomResourceDefinition", name)
    wait_until(lambda: not any(lab.find("CustomResourceDefinition", name) for name in absent))
    lab.start_worker()
    worker = lab.processes.pid("worker")

    head = {"apiVersion": "operator.kubeadm.x-k8s.io/v1alpha1", "kind": "Operation", "metadata": {"name": "renew"}}
    lab.apply(head | {"spec": {"renewCertificates": {"commands": ["apiserver"]}}})
    wait_until(lambda: summary_of(lab.get("Operation", "renew")).phase == "Succeeded")
    assert [run.exit for run in lab.ledger("certs renew apiserver")] == [0]

    install_crd(lab, absent[PROFILING.qualified])
    lab.apply(EXAMPLES / "profiling.yaml")
    waiting = reaches(lab, "profiling", "Progressing", "needs OpenShift's Machine Config Operator")
    assert "finalizers" not in waiting["metadata"]

    lab.fault("no-crio-drop-in")
    lab.apply(EXAMPLES / "lab" / "machine-config-crds.yaml")
    reaches(lab, "profiling", "Ready", settled=True)
    assert (profiling(lab), lab.processes.pid("worker")) == (["worker-1"], worker)


@pytest.mark.parametrize("crds", ["own", "upstream"])
def test_taking_over_moves_no_node_and_nor_does_enabling_what_openshift_has_on(openshift, crds):
    lab = openshift(workers=3, upstream_crds=crds == "upstream", built_in=True)
    lab.stop_worker()
    # As upstream leaves it after the selector was narrowed: worker-2 still has the label.
    obj = create(lab, "old", {"kubernetes.io/hostname": "worker-1"})
    said = {"status": "True", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    upstreams = [said | {"type": "DebugEnabled", "reason": "Enabled"}, said | {"type": "Ready", "reason": "Ready"}]
    status = {"conditions": upstreams, "lastReconcile": said["lastTransitionTime"]}
    lab.patch(KIND, "old", {"status": status}, subresource="status")
    lab.patch(KIND, "old", {"metadata": {"finalizers": [FINALIZER]}})
    metadata = {"labels": {ROLE: POOL_NAME}, "ownerReferences": [Ref.to(PROFILING, obj).as_owner()]}
    lab.apply(machine_config(metadata))
    lab.apply(pool(metadata))
    for node in ("worker-1", "worker-2"):
        label(lab, node, {NODE_LABEL: ""})
    wait_until(lambda: lab.get("MachineConfigPool", POOL_NAME)["status"]["readyMachineCount"] == 2)

    lab.start_worker()
    taken = reaches(lab, "old", "Ready", "kept until the spec changes: worker-2.", settled=True)
    assert conditions(taken) == {"DebugEnabled": ("True", "Enabled"), "Ready": ("True", "Ready")}
    written = {each["objectRef"]["resource"] for each in lab.audit() if each["verb"] not in ("get", "list", "watch")}
    assert written - {"leases", "events"} == {PROFILING.plural}
    assert (labelled(lab), len(lab.ledger(DAEMON))) == (["worker-1", "worker-2"], 2)

    lab.patch(KIND, "old", {"spec": {"nodeSelector": {"kubernetes.io/hostname": "worker-3"}}})
    enabled = reaches(lab, "old", "Ready", "No node was moved: OpenShift's own config", settled=True)
    assert conditions(enabled)["DebugEnabled"] == ("True", "Enabled")
    switch(lab, "old", False)
    reaches(lab, "old", "Disabled", "OpenShift's own config keeps CRI-O profiling on", settled=True)
    assert (labelled(lab), lab.ledger(DAEMON, node="worker-3")) == ([], [])
    assert profiling(lab) == [name_of(node) for node in lab.list("Node")]


def test_a_request_that_is_cancelled_in_temporal_stays_cancelled_until_it_is_retried(openshift):
    lab = openshift(workers=2)
    label(lab, "worker-1", {"profile": "yes"})
    lab.fault("hang", "worker-1", DAEMON)
    workflow = ("--workflow-id", workflow_id(create(lab, "a", {"profile": "yes"})))
    reaches(lab, "a", "Progressing", "worker-1 (updating)")
    assert lab.run("temporal", "workflow", "cancel", *workflow).exit_code == 0
    lab.clear_faults()  # The wait now ends by itself, before it has heard of the cancellation.
    cancelled = reaches(lab, "a", "Cancelled", "slipway.dev/retry=", settled=True)
    assert summary_of(cancelled).phase == "Cancelled"
    wait_until(lambda: "CANCELED" in lab.run("temporal", "workflow", "describe", *workflow, "-o", "json").stdout)

    label(lab, "worker-2", {"profile": "yes"})
    stays(lambda: lab.get(KIND, "a") == cancelled and labelled(lab) == ["worker-1"])
    lab.patch(KIND, "a", {"metadata": {"annotations": {"slipway.dev/retry": "1"}}})
    reaches(lab, "a", "Ready", "2 nodes", settled=True)
