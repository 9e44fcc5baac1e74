"""The real kubeadm writes a control plane's manifests in a scratch root, and judges what was changed in them."""

from functools import partial

import pytest
import yaml

from slipway_operator.activities.kubeadm.actions import Preflight
from slipway_operator.activities.kubeadm.certificates import MANIFESTS, RESTARTED
from slipway_operator.activities.kubeadm.cluster import Images
from slipway_operator.activities.kubeadm.removals import is_refused
from slipway_operator.agent.checks.hand_edits import check_hand_edits, tell_edits
from slipway_operator.agent.edits import kubelet_edits, patched_kubelet_fields, pod_edits, requested_for
from slipway_operator.agent.work import Work
from slipway_operator.core.versions import Version
from slipway_operator.lab.install import install
from tests.kubeadm.scratch_node import ScratchNode, why_no_scratch_node

API = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
CLUSTER = API | {
    "kind": "ClusterConfiguration",
    "kubernetesVersion": "v1.34.3",
    "scheduler": {"extraArgs": [{"name": "v", "value": "3"}]},
}


@pytest.fixture
def node(tmp_path):
    if why := why_no_scratch_node():
        pytest.skip(why)
    node = ScratchNode(tmp_path)
    try:
        node.host.write("/usr/bin/kubeadm", install() / "kubeadm", 0o755)
        init = {
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": "192.0.2.7", "bindPort": 7443},
            "nodeRegistration": {"name": "cp", "criSocket": "unix:///run/containerd/containerd.sock"},
        }
        node.host.write("/init.yaml", yaml.safe_dump_all([API | init, CLUSTER]).encode())
        for phase in ("control-plane all", "etcd local"):
            node.run("kubeadm", "init", "phase", *phase.split(), "--config=/init.yaml")
        yield node
    finally:
        node.close()


@pytest.mark.e2e
async def test_exactly_the_edits_are_named_and_their_settings_keep_them(node):
    async def findings(cluster=CLUSTER, patches=None):
        action = Preflight(node="cp", control_plane=True, cluster_config=cluster, patches=patches or {})
        return {each.name: each.text for each in await check_hand_edits(action, Work(node.host, "step", 1))}

    files = {file.stem: file for file in node.host.path(MANIFESTS).iterdir()}
    pods = {name: yaml.safe_load(file.read_text()) for name, file in files.items()}
    api_server, etcd = (pods[name]["spec"]["containers"][0] for name in ("kube-apiserver", "etcd"))
    api_server["command"].append("--audit-log-path=/var/log/audit/log")
    api_server["env"] = [{"name": "HTTPS_PROXY", "value": "http://user:secret@proxy"}]
    api_server["volumeMounts"].append({"name": "audit", "mountPath": "/var/log/audit"})
    pods["kube-apiserver"]["spec"]["volumes"].append({"name": "audit", "hostPath": {"path": "/audit", "type": ""}})
    etcd["resources"]["requests"]["cpu"] = "2"
    manager = pods["kube-controller-manager"]["spec"]["containers"][0]
    manager["command"].remove("--leader-elect=true")
    del manager["livenessProbe"]
    # None of these is an edit that gets lost.
    etcd["command"].append("--initial-cluster-state=existing")
    etcd["image"] = "registry.k8s.io/etcd:3.6.11-0"
    pods["kube-scheduler"]["metadata"]["annotations"] = {RESTARTED: "mark"}
    for name, pod in pods.items():
        files[name].write_text(f"# A comment\n{yaml.safe_dump(pod)}")
    before = {name: file.read_text() for name, file in files.items()}

    found = await findings()
    assert found.keys() == {f"hand-edits/cp/{name}" for name in ("kube-apiserver", "kube-controller-manager", "etcd")}
    assert "edits to --leader-elect, livenessProbe in" in found["hand-edits/cp/kube-controller-manager"]
    names = "--audit-log-path, the variable HTTPS_PROXY, the volume audit"
    assert f"edits to {names} in" in found["hand-edits/cp/kube-apiserver"]
    assert found["hand-edits/cp/etcd"] == (
        "kubeadm will discard the edits to resources in etcd.yaml on cp. "
        "To keep them, run: slipway reconfigure --adopt-edits"
    )
    assert "secret" not in str(found)

    settings = {
        "extraArgs": [{"name": "audit-log-path", "value": "/var/log/audit/log"}],
        "extraEnvs": api_server["env"],
        "extraVolumes": [{"name": "audit", "hostPath": "/audit", "mountPath": "/var/log/audit"}],
    }
    patch = "spec: {containers: [{name: etcd, resources: {requests: {cpu: '2'}}}]}"
    removal = [{"op": "remove", "path": "/spec/containers/0/livenessProbe"}]
    removal += [{"op": "replace", "path": "/spec/containers/0/command", "value": manager["command"]}]
    patches = {"etcd.yaml": patch, "kube-controller-manager+json.yaml": yaml.safe_dump(removal)}
    assert await findings(CLUSTER | {"apiServer": settings}, patches) == {}
    assert {name: file.read_text() for name, file in files.items()} == before
    assert [file for file in node.host.path("/var/lib/slipway").rglob("*") if file.is_file()] == []


@pytest.mark.parametrize(
    ("on_node", "patches", "lost"),
    [
        ({"syncFrequency": "0s", "logging": {"verbosity": 0}, "containerRuntimeEndpoint": "unix:///x"}, {}, ""),
        ({"resolvConf": "/run/systemd/resolve/resolv.conf"}, {}, ""),
        ({"failSwapOn": False, "logging": {"verbosity": 4}}, {}, "failSwapOn, logging"),
        ({"healthzPort": 0, "eventRecordQPS": 0, "readOnlyPort": 0}, {}, "eventRecordQPS, healthzPort"),
        ({"fileCheckFrequency": "1m"}, {}, ""),
        ({"maxPods": 9}, {"kubeletconfiguration+json.json": '[{"op": "add", "path": "/maxPods", "value": 9}]'}, ""),
        ({"maxPods": 9}, {"etcd.yaml": "maxPods: 9"}, "maxPods"),
    ],
)
def test_a_kubelets_configuration_differs_only_where_a_person_changed_it(on_node, patches, lost):
    shared = {"healthzPort": 10248, "fileCheckFrequency": "1m0s"}
    assert ", ".join(each.name for each in kubelet_edits(shared | on_node, shared, patches)) == lost


def test_a_field_that_a_node_lacks_blocks_only_if_kubeadm_always_writes_it():
    shared = {"staticPodPath": "/etc/kubernetes/manifests", "failCgroupV1": False, "syncFrequency": "0s"}
    removed, added = tell_edits("n", kubelet_edits({"kind": "KubeletConfiguration"}, shared, {}))
    assert (removed.blocking, added.blocking) == (True, False)
    assert "edits to staticPodPath in" in removed.text
    assert "set failCgroupV1 in" in added.text


def manager(*flags, volumes=()):
    container = {"image": "registry/kube-controller-manager:v1.35.1", "command": ["kube-controller-manager", *flags]}
    mounted = [{"name": name, "hostPath": {"path": f"/{name}"}} for name in volumes]
    return {"spec": {"containers": [container], "volumes": mounted}}


@pytest.mark.parametrize(
    ("actual", "rendered", "same_kubeadm", "blocking"),
    [
        (manager(volumes=["flexvolume-dir"]), manager(), False, []),
        (manager(volumes=["flexvolume-dir"]), manager(), True, [True]),
        (manager(), manager(volumes=["usr-local-share-ca-certificates"]), True, []),
        (manager(), manager("--a-default=1"), True, [True]),
        (manager(), manager("--a-default=1"), False, [False]),
        (manager(), manager("--profiling=false"), True, [False]),
    ],
)
def test_kubeadms_own_choices_and_new_settings_are_not_edits(actual, rendered, same_kubeadm, blocking):
    name, cluster = "kube-controller-manager", {"controllerManager": {"extraArgs": [{"name": "profiling"}]}}
    found = pod_edits(name, actual, rendered, same_kubeadm=same_kubeadm, requested=requested_for(name, cluster, {}))
    assert [each.blocking for each in tell_edits("n", found)] == blocking


@pytest.mark.parametrize(
    ("before", "after", "blocking"),
    [
        ("--concurrent-service-syncs=2", "--v=1", False),
        ("--feature-gates=SidecarContainers=true,Ours=true", "--feature-gates=Ours=true", False),
        ("--feature-gates=SidecarContainers=true,Ours=true", "--v=1", True),
        ("--v=2", "--v=1", True),
    ],
)
def test_taking_out_what_the_target_refuses_is_not_an_edit(before, after, blocking):
    refusal = partial(is_refused, [Version(1, 37, 0)], Images())
    pods = manager(before), manager(after)
    found = tell_edits("n", pod_edits("kube-controller-manager", *pods, same_kubeadm=False), refusal)
    assert any(each.blocking for each in found) == blocking
    shared = {"maxPods": 9}
    gates = kubelet_edits(shared | {"featureGates": {"SidecarContainers": True}}, shared, {})
    (warning,) = tell_edits("n", gates, refusal)
    assert not warning.blocking


@pytest.mark.parametrize("text", ["{", "just words", "[1, {op: add}]", "[{path: ''}]"])
def test_a_malformed_patch_sets_no_field(text):
    assert not any(patched_kubelet_fields({"kubeletconfiguration.yaml": text}))
