"""What a release would die of."""

import json
import random
import re
import subprocess

import pytest
import yaml

from labs.driver.releases import install_release
from slipway_operator.activities.kubeadm import findings, removals
from slipway_operator.activities.kubeadm.cluster import Images
from slipway_operator.activities.kubeadm.removals import REFUSED, check_releases, check_settings
from slipway_operator.core.versions import Version
from tests.kubeadm.test_real_clusters import configure
from tests.support.rollouts import upgrade


def hops(*minors):
    return [Version(1, minor, 1) for minor in minors]


def check(minors, cluster=None, patches=None):
    found = [*removals.in_cluster_configuration(cluster or {}), *removals.in_patches(patches or {})]
    return check_settings(found, hops(*minors), Images.of(cluster or {}, ""))


def subjects(findings):
    return [each.subject for each in findings]


def pod(*containers):
    return json.dumps({"spec": {"containers": containers}}, indent="\t")


def operations(*triples):
    return yaml.safe_dump([{"op": op, "path": path, "value": value} for op, path, value in triples])


def test_a_gate_that_kubeadm_has_removed_blocks_and_so_does_a_release_beyond_the_rules():
    cluster = {"featureGates": {"EtcdLearnerMode": True, "RootlessControlPlane": True}}
    assert check_releases(hops(32), cluster) == check_releases(hops(37), {"featureGates": ["malformed"]}) == []
    found = check_releases(hops(33, 99), cluster)
    assert [each.name for each in found if each.blocks([])] == ["kubeadm/EtcdLearnerMode", "release/v1.99.1"]
    assert not found[1].blocks(["release/v1.99.1"])


@pytest.mark.parametrize(
    ("section", "flag", "value", "first", "subject"),
    [
        ("apiServer", "cloud-provider", "external", 33, "kube-apiserver/cloud-provider"),
        ("apiServer", "feature-gates", "WatchList=true, APIServerTracing=true", 37, "kube-apiserver/APIServerTracing"),
        ("apiServer", "feature-gates", "kube:APIServerTracing=False", 34, "kube-apiserver/APIServerTracing"),
        ("apiServer", "feature-gates", "GitRepoVolumeDriver=1", 36, "kube-apiserver/GitRepoVolumeDriver"),
        ("apiServer", "disable-admission-plugins", "A,SecurityContextDeny", 30, "kube-apiserver/SecurityContextDeny"),
        ("apiServer", "runtime-config", "api/all=true,autoscaling/v2beta2", 36, "kube-apiserver/autoscaling/v2beta2"),
        ("controllerManager", "concurrent_service_syncs", 5, 37, "kube-controller-manager/concurrent-service-syncs"),
        ("scheduler", "feature-gates", "SidecarContainers=true", 37, "kube-scheduler/SidecarContainers"),
    ],
)
def test_a_setting_blocks_from_the_release_that_refuses_it(section, flag, value, first, subject):
    for extra in ({flag: value}, [{"name": flag, "value": value}]):
        cluster = {section: {"extraArgs": extra}}
        assert check(range(29, first), cluster) == []
        (found,) = check(range(29, 38), cluster)
        assert (found.name, found.blocking) == (f"removed-settings/{subject}", True)
        assert f" v1.{first}.1 " in found.text
        assert f"{section}.extraArgs" in found.text
        assert ("locks" in found.text) == (first in (34, 36) and flag == "feature-gates")


def test_what_the_releases_still_take_draws_no_finding():
    gates = "NodeSwap=false,NodeSwap=true,GitRepoVolumeDriver=false,SELinuxMount=false,wardle:KMSv2=true"
    cluster = {
        "apiServer": {"extraArgs": {"feature-gates": gates, "runtime-config": "batch/v1beta1=false"}},
        "controllerManager": {"extraArgs": {"cloud-provider": "external"}},
        "etcd": {"local": {"extraArgs": {"feature-gates": "InitialCorruptCheck=true", "discovery-srv": "example"}}},
    }
    assert check(range(29, 38), cluster) == []


@pytest.mark.parametrize(
    ("flag", "minors", "local", "blocks"),
    [
        ("enable-v2", [33], {}, []),
        ("enable-v2", [34], {}, [True]),
        ("experimental-initial-corrupt-check", [34], {}, [True]),
        ("experimental-compaction-batch-limit", [34, 35, 36], {}, []),
        ("experimental-compaction-batch-limit", [34, 35, 36, 37], {}, [False]),
        ("experimental-compaction-batch-limit", [37], {}, [True]),
        ("experimental-compaction-batch-limit", [37], {"imageTag": "3.6.11-0"}, []),
    ],
)
def test_an_etcd_flag_warns_ahead_and_blocks_at_the_hop_that_moves_etcd(flag, minors, local, blocks):
    found = check(minors, {"etcd": {"local": local | {"extraArgs": {flag: "1"}}}})
    assert [(each.subject, each.blocking) for each in found] == [(f"etcd/{flag}", each) for each in blocks]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("kube-scheduler.json", pod({"name": "kube-scheduler", "args": ["--feature-gates", "KMSv2=true"]}), 1),
        ("kube-scheduler0+merge.yaml", "---\n---\n" + pod({"command": ["x", "--feature-gates=KMSv2=true"]}), 1),
        ("kube-scheduler.json", pod({"name": "sidecar", "args": ["--feature-gates=KMSv2=true"]}), 0),
        ("kube-scheduler+json.yaml", operations(("add", "/spec/containers/0/args/-", "--feature-gates=KMSv2=t")), 1),
        ("kube-scheduler+json.yaml", operations(("add", "/spec/containers/1/args/-", "--feature-gates=KMSv2=t")), 0),
        ("kube-scheduler+json.yaml", operations(("test", "/spec/containers/0/args/1", "--feature-gates=KMSv2=t")), 0),
        ("kubeproxydaemonset.yaml", "spec: {template: {spec: {containers: [args: [--feature-gates=KMSv2=t]]}}}", 1),
        ("corednsdeployment.yaml", pod({"args": ["--feature-gates=KMSv2=true"]}), 0),
        ("kubeletconfiguration.yaml", "featureGates: {KMSv2: true}", 1),
        ("kubeletconfiguration.yaml", "featureGates: {KMSv2: null}", 0),
        ("kubeletconfiguration+json.yaml", operations(("replace", "/featureGates/KMSv2", False)), 1),
        ("kubeletconfiguration+json.yaml", operations(("remove", "/featureGates/KMSv2", True)), 0),
    ],
)
def test_a_patch_counts_for_what_it_gives_the_component_itself(name, text, expected):
    found = check([32], patches={name: text})
    assert [f"gate KMSv2 in the kubeadm patch {name}." in each.text for each in found] == [True] * expected


def test_no_configuration_or_patch_crashes_the_check_or_shows_a_value():
    chance = random.Random(1)
    keys = ["spec", "containers", "args", "name", "value", "op", "path", "featureGates", "KMSv2", "cloud-config", 7]
    leaves = [None, True, 3, "", "-", "add", "/", "/featureGates/KMSv2", "secret", "--cloud-config=secret"]

    def anything(depth=5):
        kind, size = chance.randrange(3 if depth else 1), range(chance.randrange(5))
        if kind == 0:
            return chance.choice(leaves)
        return (
            [anything(depth - 1) for _ in size]
            if kind == 1
            else {chance.choice(keys): anything(depth - 1) for _ in size}
        )

    found = []
    for _ in range(150):
        text = json.dumps(anything())
        damaged = text[: chance.randrange(len(text))] + chance.choice(["", "\0", "\n---\n2020-13-45"])
        patches = {"kube-apiserver.json": text, "kubeletconfiguration.json": text, "etcd.yaml": damaged}
        found += check([37], {"apiServer": {"extraArgs": anything(2)}, "scheduler": anything(2)}, patches)
    assert "kube-apiserver/cloud-config" in subjects(found)
    assert "secret" not in str(found)


@pytest.mark.parametrize(
    ("runtime", "last", "blocks"),
    [
        ("containerd://1.7.24", 34, []),
        ("containerd://1.7.24~ds1", 35, [False]),
        ("containerd://1.7.24-k3s1", 37, [False]),
        ("containerd://1.7.24", 38, [True]),
        ("containerd://1.5.9", 26, [True]),
        ("containerd://2.0.0", 38, []),
        ("cri-o://1.27.1", 38, [True]),
        ("cri-o://1.34.1", 38, []),
        ("docker://1.13.1", 38, []),
        ("containerd://Unknown", 38, []),
    ],
)
def test_an_old_runtime_warns_while_it_works_and_then_blocks(runtime, last, blocks):
    found = findings.check_runtimes({"n": {"containerRuntimeVersion": runtime}, "silent": {}}, hops(last - 1, last))
    assert [each.blocking for each in found] == blocks


@pytest.mark.parametrize(
    ("system", "running", "last", "meets"),
    [("Rocky", 35, 37, True), ("Rocky", 35, 36, False), ("Rocky", 37, 37, False), ("Ubuntu 24.04", 36, 37, False)],
)
def test_selinux_mount_concerns_nodes_that_may_have_selinux_and_cross_1_37(system, running, last, meets):
    nodes = {"n": {"osImage": system, "kubeletVersion": f"v1.{running}.0"}}
    assert findings.may_meet_selinux_mount(nodes, hops(last)) == ["n"] * meets


def run(version, program, *words):
    done = subprocess.run([install_release(version) / program, *words], capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr


def names(field, minors):
    return {name for minor in minors for name in getattr(REFUSED[minor], field).split()}


@pytest.mark.parametrize("version", ["v1.33.4", "v1.34.3"])
@pytest.mark.e2e
def test_the_table_agrees_with_the_real_programs(version):
    minor = Version.parse(version).minor
    past, coming = range(29, minor + 1), range(minor + 1, 38)
    gone = names("gates", past)
    locked = dict.fromkeys(names("locked_on", past) - gone, "false")
    locked |= dict.fromkeys(names("locked_off", past) - gone, "true")

    def refusal(gates):
        return run(version, "kube-scheduler", f"--feature-gates={','.join(map('='.join, gates.items()))}", "--version")

    assert set(re.findall(r"cannot set feature gate (\w+)", refusal(locked))) == locked.keys()
    assert "Kubernetes" in refusal({name: str(value == "false") for name, value in locked.items()})
    for gate in names("gates", [minor]):  # It stops at the first that it does not know.
        assert f"unrecognized feature gate: {gate}" in refusal({gate: "true"})
    for program, field in {
        "kube-apiserver": "api_server_flags",
        "kube-controller-manager": "controller_manager_flags",
    }.items():
        manual = run(version, program, "--help")
        flags = set(re.findall(r"^ +--([\w-]+)", manual, re.MULTILINE))
        assert flags & names(field, REFUSED) == names(field, coming)
        assert not set(re.findall(r"(\w+)=true\|", manual)) & (gone | locked.keys())
        assert not [plugin for plugin in names("plugins", past) if plugin in manual]


@pytest.mark.e2e
def test_the_table_lacks_no_gate_that_v1_34_takes_from_the_help_of_v1_33():
    before, after = (
        set(re.findall(r"(\w+)=true\|", run(each, "kube-scheduler", "--help"))) for each in ("v1.33.4", "v1.34.3")
    )
    # The help also drops a gate that is GA or deprecated, but can still be set either way.
    for gate in before - after - names("gates", [34]) - names("locked_on", [34]) - names("locked_off", [34]):
        for value in ("true", "false"):
            assert "Kubernetes" in run("v1.34.3", "kube-scheduler", f"--feature-gates={gate}={value}", "--version")


def test_the_plan_names_what_1_37_would_die_of_and_preflight_stops_before_any_change(make_lab):
    lab = make_lab(workers=0, version="v1.36.1")
    configure(lab, controllerManager={"extraArgs": [{"name": "concurrent-service-syncs", "value": "8675309"}]})
    gates = "featureGates: {SidecarContainers: true}"
    lab.patch("ConfigMap", "kubelet-config", {"data": {"kubelet": gates}}, "kube-system")
    lab.patch("ConfigMap", "kube-proxy", {"data": {"config.conf": "featureGates: {WinDSR: false}"}}, "kube-system")
    status = json.dumps({"status": {"nodeInfo": {"containerRuntimeVersion": "containerd://1.7.24"}}})
    lab.kubectl("patch", "node", "cp-1", "--subresource=status", "-p", status)
    lab.apply(findings.CSI_DRIVER.new("disks.example") | {"spec": {"seLinuxMount": True}})
    try:
        text = " ".join(lab.slipway("upgrade", "--to", "v1.37.0", "--plan").output.split())
        assert set(re.findall(r"\[((?:removed-settings|runtime|release)/\S+)\]", text)) == {
            "removed-settings/kube-controller-manager/concurrent-service-syncs",
            "removed-settings/kubelet/SidecarContainers",
            "removed-settings/kube-proxy/WinDSR",
            "runtime/containerd",
            "release/SELinuxMount",
        }
        assert text.count("This will block.") == 3
        assert "8675309" not in text

        (lab.root("cp-1") / "etc/default").mkdir(exist_ok=True)
        (lab.root("cp-1") / "etc/default/kubelet").write_text("KUBELET_EXTRA_ARGS=--feature-gates=NodeSwap=false\n")
        up = upgrade(lab, "v1.37.0", ignore_findings="removed-settings/kube-proxy,hand-edits")
        assert set(re.findall(r"\[removed-settings/(\S+)\]", up.until("Failed").message)) == {
            "kube-controller-manager/concurrent-service-syncs",
            "kubelet/SidecarContainers",
            "cp-1/NodeSwap",
        }
        assert (lab.ledger(), lab.timeline("cordon")) == ([], [])
    finally:
        lab.kubectl("delete", "csidriver", "disks.example")
