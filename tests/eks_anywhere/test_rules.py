"""The pure rules: wire formats, refusals, and Cluster API's patches."""

import base64

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.eks_anywhere.cluster_api import (
    SKIP_REMEDIATION,
    ControlPlaneTemplate,
    MachineTemplate,
    hold_remediation,
    release_remediation,
)
from slipway_operator.activities.eks_anywhere.driver import NodeUpgradeDriver
from slipway_operator.activities.eks_anywhere.groups import ControlPlaneDriver, MachineDeploymentDriver
from slipway_operator.activities.eks_anywhere.models import NodeUpgradeSpec, crds
from slipway_operator.activities.eks_anywhere.plan import CONTAINERS, check_versions, upgrader_pod
from slipway_operator.activities.eks_anywhere.status import phase_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.objects import annotate
from slipway_operator.core.versions import Version
from tests.eks_anywhere.fleet import ETCD, NEW, OLD, control_plane_spec, encoded, machines, template
from tests.support import upstream
from tests.support.crds import assert_matches_upstream

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)
KEYS = st.sampled_from(["a", "b", "spec", "files", "path", "name", "apiVersion", "configRef"])
VALUES = st.recursive(
    st.integers(0, 2) | st.just("x"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


def merged(old, patch):
    """RFC 7386."""
    if not isinstance(patch, dict):
        return patch
    result = dict(old) if isinstance(old, dict) else {}
    return {
        k: v for k, v in (result | {k: merged(result.get(k), v) for k, v in patch.items()}).items() if v is not None
    }


@pytest.mark.parametrize("crd", crds(), ids=lambda crd: crd["spec"]["names"]["kind"])
def test_crds_match_upstream(crd):
    plural = crd["spec"]["names"]["plural"]
    assert_matches_upstream(crd, upstream("eks-anywhere", "crds", f"anywhere.eks.amazonaws.com_{plural}.yaml"))


@pytest.mark.parametrize("role", ["first_control_plane", "rest_control_plane", "worker"])
def test_the_pod_is_upstreams_except_that_nothing_restarts_or_evicts_it(role):
    expected = yaml.safe_load(
        upstream("eks-anywhere", "upgrader-pods", f"expected_{role}_upgrader_pod.yaml").read_text()
    )
    for container in (*expected["spec"]["initContainers"], *expected["spec"]["containers"]):
        del container["resources"]
    spec = NodeUpgradeSpec(
        machine={"name": "m"},
        kubernetes_version="v1.28.3-eks-1-28-9",
        etcd_version="v3.5.9-eks-1-28-9",
        first_node_to_be_upgraded=role.startswith("first"),
    )
    pod = upgrader_pod("my-node", container["image"], spec, control_plane=role != "worker", only=CONTAINERS)
    assert pod["metadata"] == expected["metadata"]
    assert pod["spec"] == expected["spec"] | {"restartPolicy": "Never", "tolerations": [{"operator": "Exists"}]}


WAITING = {"state": {"waiting": {}}}
RUNNING = {"state": {"running": {}}}
DONE, CRASHED = ({"state": {"terminated": {"exitCode": code}}} for code in (0, 2))


@pytest.mark.parametrize(
    ("phase", "statuses", "stage"),
    [
        ("Pending", [], "unstarted"),
        ("Pending", [WAITING, WAITING], "unstarted"),
        ("Pending", [RUNNING, WAITING], "busy"),
        ("Pending", [DONE, WAITING], "busy"),
        ("Pending", [CRASHED, WAITING], "failed"),
        ("Pending", [WAITING | {"lastState": CRASHED["state"]}, WAITING], "failed"),
        ("Failed", [], "failed"),
        ("Succeeded", [DONE], "failed"),
        ("Running", [DONE, DONE], "succeeded"),
    ],
)
def test_only_containers_that_all_exited_zero_are_a_success(phase, statuses, stage):
    reported = [status | {"name": name} for name, status in zip("ab", statuses, strict=False)]
    spec = {"initContainers": [{"name": "a"}], "containers": [{"name": "b"}]}
    status = {"phase": phase, "initContainerStatuses": reported[:1], "containerStatuses": reported[1:]}
    assert phase_of({"spec": spec, "status": status}) == stage


def workers(**changes):
    spec = {"machineDeployment": {"name": "md"}, "machineSpecData": encoded(template("v1beta2"))}
    return MachineDeploymentDriver, spec | changes


def control_planes(**changes):
    data = encoded(control_plane_spec("v1beta2") | changes)
    return ControlPlaneDriver, {"controlPlane": {"name": "cp"}, "etcdVersion": ETCD, "controlPlaneSpecData": data}


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        (workers(machineSpecData=""), "spec.machineSpecData: should be base64"),
        (workers(machineSpecData="é"), "spec.machineSpecData: should be base64"),
        (workers(machineSpecData=base64.b64encode(b"version: v1").decode()), "should be base64 of a JSON object"),
        (workers(machineSpecData=encoded([])), "should be base64 of a JSON object"),
        (workers(machineSpecData=encoded(template("v1beta2", OLD))), f"its version should be {NEW}"),
        (workers(machineSpecData=encoded({"version": NEW})), "has no clusterName"),
        (workers(machineSpecData=encoded(template("v1beta2") | {"bootstrap": None})), "has no bootstrap"),
        (workers(machinesRequireUpgrade=machines("aba")), "lists m-a more than once"),
        (workers(machinesRequireUpgrade=[{"kind": "Machine"}]), r"machinesRequireUpgrade\[0\]: needs a name"),
        (workers(kubernetesVersion="latest"), "spec.kubernetesVersion: 'latest' is not a version"),
        (control_planes(kubeadmConfigSpec={"files": []}), "no content for /etc/kubernetes/manifests/kube-vip.yaml"),
        (control_planes(machineTemplate={}), "has no machineTemplate.infrastructureRef.name"),
    ],
)
def test_refusals_name_the_field(case, complaint):
    driver, spec = case
    with pytest.raises(BadInput, match=complaint):
        driver.validate({"spec": {"kubernetesVersion": NEW, "machinesRequireUpgrade": machines("a")} | spec})


def machine_set(api, **spec):
    return {"apiVersion": f"cluster.x-k8s.io/{api}", "spec": {"template": {"spec": template(api, OLD, "old") | spec}}}


def test_v1beta1_data_is_converted_for_a_cluster_that_stores_v1beta2():
    data = template("v1beta1") | {"nodeDrainTimeout": "1h0m30s", "nodeDeletionTimeout": "0s"}
    before = machine_set("v1beta2", minReadySeconds=5, failureDomain="rack-1")
    after = merged(before, MachineTemplate.decode(encoded(data), NEW).patch(before))
    deletion = {"nodeDrainTimeoutSeconds": 3630, "nodeDeletionTimeoutSeconds": 0}
    assert after["spec"]["template"]["spec"] == template("v1beta2") | {"minReadySeconds": 5, "deletion": deletion}
    with pytest.raises(BadInput, match="is in v1beta2, but this cluster stores v1beta1"):
        MachineTemplate(template("v1beta2")).patch(machine_set("v1beta1"))


@SEEDED
@given(st.sampled_from(["bootstrap", "infrastructureRef", "nodeDrainTimeout", "deletion"]), VALUES)
def test_odd_machine_data_gives_a_patch_or_a_refusal(field, value):
    try:
        data = encoded(template("v1beta1") | {"nodeDeletionTimeout": "1s", field: value})
        patch = MachineTemplate.decode(data, NEW).patch(machine_set("v1beta2"))
    except BadInput as error:
        assert str(error).startswith("spec.machineSpecData: ")
    else:
        assert patch["spec"]["template"]["spec"]["version"] == NEW


@SEEDED
@given(st.sampled_from(["clusterConfiguration", "files", "initConfiguration"]), VALUES)
def test_odd_control_plane_data_gives_a_patch_or_a_refusal(field, value):
    data = control_plane_spec("v1beta2")
    data["kubeadmConfigSpec"][field] = value
    try:
        patch = ControlPlaneTemplate.decode(encoded(data), NEW).config_patch({})
    except BadInput as error:
        assert str(error).startswith("spec.controlPlaneSpecData: ")
    else:
        assert patch["spec"]["files"]


@pytest.mark.parametrize(("minor", "gated"), [(30, False), (31, True), (35, True), (36, False)])
def test_upstreams_cases_of_the_feature_gates_in_a_kubeadm_config(minor, gated):
    config = {"spec": {"clusterConfiguration": {"featureGates": {"EtcdLearnerMode": True}}}}
    after = merged(config, ControlPlaneTemplate(control_plane_spec("v1beta2", f"v1.{minor}.0")).config_patch(config))
    gates = after["spec"]["clusterConfiguration"].get("featureGates")
    assert gates == ({"ControlPlaneKubeletLocalMode": True} if gated else None)


@pytest.mark.parametrize(("before", "after"), [(None, None), ("", ""), ("mine", "mine"), ("slipway/gone", None)])
def test_a_hold_on_remediation_is_released_only_if_it_is_ours(before, after):
    machine = merged({}, annotate({SKIP_REMEDIATION: before}))
    machine = merged(machine, hold_remediation(machine, "uid"))
    assert SKIP_REMEDIATION in machine["metadata"]["annotations"]
    assert release_remediation(machine, "another") == {}
    assert (
        merged(machine, release_remediation(machine, "uid"))["metadata"]["annotations"].get(SKIP_REMEDIATION) == after
    )


def node(name, version):
    labels = {"node-role.kubernetes.io/control-plane": ""} if name.startswith("cp") else {}
    return {"metadata": {"name": name, "labels": labels}, "status": {"nodeInfo": {"kubeletVersion": version}}}


def test_version_skew():
    servers = dict.fromkeys(["cp-1", "cp-2"], Version(1, 33, 5))
    for name, target, complaint in (
        ("worker", "v1.32.9", "cannot go back a minor"),
        ("worker", "v1.34.0", "newer than the API server on cp-1, cp-2"),
        ("cp-1", "v1.35.0", "Upgrade it to v1.34 first"),
    ):
        with pytest.raises(BadInput, match=complaint):
            check_versions([node(name, "v1.33.5-eks-4f4795d")], servers, Version.parse(target))
    assert check_versions([node("worker", "v1.33.5")], servers, Version(1, 33, 9)) == []
    assert "cp-2 stays older" in check_versions([node("cp-1", "v1.33.5")], servers, Version(1, 34, 0))[0]


def test_what_eks_anywhere_finished_is_left_alone_until_it_is_deleted():
    for driver, status in ((MachineDeploymentDriver, {"ready": True}), (NodeUpgradeDriver, {"completed": True})):
        meta = {"uid": "u", "finalizers": [driver.finalizer]}
        assert driver.needs_work({"metadata": meta})
        assert not driver.needs_work({"metadata": meta, "status": status})
        assert driver.needs_work({"metadata": meta | {"deletionTimestamp": "2026-01-01T00:00:00Z"}, "status": status})
