"""What a Reconfiguration plans, and what it refuses before any node is asked."""

import pytest
import yaml

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.reconfigure import rules
from slipway_operator.activities.reconfigure.actions import CheckConfiguration, Configuration
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBE_PROXY, KUBELET, Intent, options_of, spec_of
from slipway_operator.activities.reconfigure.plan import Planner, Situation, Stored
from slipway_operator.core.errors import BadInput
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL
from slipway_operator.core.trial import COMPONENTS
from slipway_operator.core.versions import Version

RUNNING = Version.parse("v1.33.5")
DEFAULT_ISSUER = "kubernetes.default.svc.cluster.local"
OWN = {
    CLUSTER: """
        apiVersion: kubeadm.k8s.io/v1beta4
        kubernetesVersion: v1.33.5
        controlPlaneEndpoint: api.example.com:6443
        caCertificateValidityPeriod: 87600h0m0s
        networking: {serviceSubnet: 10.96.0.0/12, podSubnet: 10.244.0.0/16, dnsDomain: cluster.local}
        etcd: {local: {dataDir: /var/lib/etcd}}
        apiServer: {extraArgs: [{name: encryption-provider-config, value: /etc/e.yaml}]}""",
    KUBELET: "{cgroupDriver: systemd, shutdownGracePeriod: 0s, podPidsLimit: 100, evictionSoft: {a: b}}",
    KUBE_PROXY: "{clusterCIDR: 10.244.0.0/16, mode: ''}",
}


def node(name):
    labels = {CONTROL_PLANE_LABEL: ""} if name.startswith("cp") else {}
    status = {"capacity": {"pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "uid": name, "labels": labels}, "status": status}


def plan(spec="{}", *, second=RUNNING, edited=False, stale=False, own=OWN):
    owner = {"metadata": {}, "spec": yaml.safe_load(spec)}
    pods = {name: dict.fromkeys(COMPONENTS, (at, True)) for name, at in (("cp-1", RUNNING), ("cp-2", second))}
    wanted = {CLUSTER, *(spec_of(owner).parts or [KUBELET]), *([KUBE_PROXY] if stale else [])}
    situation = Situation(
        stored={part: Stored(yaml.safe_load(text), edited) for part, text in own.items() if part in wanted},
        nodes=list(map(node, ("cp-1", "cp-2", "w-1", "w-2"))),
        control_plane=ControlPlane(pods, RUNNING, {"cp-1": (RUNNING, True)}),
        proxy_is_stale=stale,
    )
    return Planner(spec_of(owner), options_of(owner), situation).plan()


def stages(blueprint):
    return {stage.name: stage.nodes for stage in blueprint.stages}


def test_a_file_reaches_only_what_it_names():
    planned = plan("clusterConfiguration: {scheduler: {extraArgs: {v: 2}}, apiServer: {certSANs: [a]}}")
    masters = ["cp-1", "cp-2"]
    assert stages(planned) == {"check": masters, "control-plane": masters, "save-kubeadm-config": ["cp-1"]}
    assert planned.stages[1].waves[0].serial
    assert Intent.of(planned).components == ["certificates", "kube-scheduler"]
    assert planned.detail["differences"]["kube-scheduler, on 2 nodes (cp-1, cp-2)"] == [
        "scheduler.extraArgs.v: (not set) -> 2"
    ]
    assert list(stages(plan("kubeProxyConfiguration: {mode: nftables}"))) == ["check", "kube-proxy"]
    assert list(stages(plan("kubeProxyConfiguration: {mode: ''}"))) == []
    assert list(stages(plan("kubeletConfiguration: {podPidsLimit: 100}"))) == ["check", "kubelet"]
    assert list(stages(plan())) == ["check", "control-plane", "kubelet"]
    assert list(stages(plan(stale=True))) == ["check", "control-plane", "kubelet", "kube-proxy"]
    assert list(stages(plan("{checkOnly: true, kubeletConfiguration: {maxPods: 5}}"))) == ["check"]


def test_nothing_is_written_ahead_of_the_first_approval_and_no_node_is_changed_unchecked():
    planned = plan("clusterConfiguration: {certificateValidityPeriod: 1h}")
    assert [stage.non_disruptive for stage in planned.stages] == [True, False, True]
    assert any("restarts nothing" in each for each in planned.warnings)


@pytest.mark.parametrize(
    ("spec", "drains"),
    [
        ("kubeletConfiguration: {containerLogMaxSize: 5Mi}", False),
        ("kubeletConfiguration: {maxPods: 200}", False),
        ("kubeletConfiguration: {podPidsLimit: 100}", False),
        ("kubeletConfiguration: {maxPods: 50}", True),
        ("kubeletConfiguration: {podPidsLimit: {$patch: delete}}", True),
        ("kubeletConfiguration: {cpuManagerPolicy: static}", True),
        ("{kubeletConfiguration: {maxPods: 50}, drain: false}", False),
        ("drain: true", True),
    ],
)
def test_a_node_is_drained_only_for_a_setting_that_needs_it(spec, drains):
    assert any(stage.drains for stage in plan(spec).stages) == drains


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("networking: {serviceSubnet: 10.0.0.0/8}", "networking.serviceSubnet"),
        ("networking: {$patch: delete}", "networking.podSubnet"),
        ("networking: {dnsDomain: k8s}", "networking.dnsDomain"),
        ("controlPlaneEndpoint: other:6443", "controlPlaneEndpoint"),
        ("kubernetesVersion: v1.34.3", "kubernetesVersion"),
        ("certificatesDir: /pki", "certificatesDir"),
        ("imageRepository: mirror.example", "imageRepository"),
        ("dns: {imageTag: v1}", "dns.imageTag"),
        ("proxy: {disabled: true}", "proxy.disabled"),
        ("featureGates: {RootlessControlPlane: false}", "featureGates.RootlessControlPlane"),
        ("etcd: {local: {dataDir: /data}}", "etcd.local.dataDir"),
        ("etcd: {external: {endpoints: [a]}}", "etcd.external.endpoints"),
        ("etcd: {local: {extraArgs: {data-dir: /data}}}", "etcd.local.extraArgs.data-dir"),
        ("etcd: {local: {extraEnvs: [{name: ETCD_WAL_DIR, value: /w}]}}", "etcd.local.extraEnvs.ETCD_WAL_DIR"),
        ("apiServer: {extraArgs: {service_cluster_ip_range: a}}", "apiServer.extraArgs.service_cluster_ip_range"),
        ("apiServer: {extraArgs: {etcd-prefix: ''}}", "apiServer.extraArgs.etcd-prefix"),
        ("apiServer: {extraArgs: {service-account-issuer: a}}", "apiServer.extraArgs.service-account-issuer"),
        ("apiServer: {extraArgs: {$patch: replace}}", "apiServer.extraArgs.encryption-provider-config"),
        ("controllerManager: {extraArgs: {cluster-cidr: a}}", "controllerManager.extraArgs.cluster-cidr"),
    ],
)
def test_what_cannot_change_safely_is_refused_by_name(given, name):
    with pytest.raises(BadInput, match=f"clusterConfiguration.{name} cannot be changed: "):
        plan(f"clusterConfiguration: {{{given}}}")


def test_other_refusals():
    for field, given in ((KUBELET.field, "cgroupDriver: cgroupfs"), (KUBE_PROXY.field, "clusterCIDR: 10.0.0.0/8")):
        with pytest.raises(BadInput, match=f"{field}.{given.partition(':')[0]} cannot be changed"):
            plan(f"{field}: {{{given}}}")
    with pytest.raises(BadInput, match=r"half done, finish it first, with: slipway upgrade --to v1\.34\.3"):
        plan(second=Version.parse("v1.34.3"))
    with pytest.raises(BadInput, match="etcd is external"):
        plan(own=OWN | {CLUSTER: "etcd: {external: {endpoints: [a]}}"})
    with pytest.raises(BadInput, match="clusterCIDR"):
        plan(stale=True, own=OWN | {KUBE_PROXY: "clusterCIDR: 10.0.0.0/8"})


def test_the_file_that_built_the_cluster_changes_nothing():
    whole = yaml.safe_load(OWN[CLUSTER]) | {"kubernetesVersion": "1.33.5", "caCertificateValidityPeriod": "87600h"}
    whole |= {"apiVersion": CLUSTER.api_versions[1], "dns": {}, "proxy": {"disabled": False}}
    whole["apiServer"] |= {"timeoutForControlPlane": "4m0s"}
    spec = {CLUSTER.field: whole, KUBELET.field: {"cgroupDriver": "systemd", "containerRuntimeEndpoint": ""}}
    assert Intent.of(plan(yaml.safe_dump(spec))).components == ["etcd", "kube-apiserver", "kubelet"]
    issuers = [{"name": "service-account-issuer", "value": f"https://{each}"} for each in ("a", DEFAULT_ISSUER)]
    assert plan(yaml.safe_dump({CLUSTER.field: {"apiServer": {"extraArgs": issuers}}})).stages


@pytest.mark.parametrize(
    ("component", "setting", "is_refused"),
    [
        ("kube-apiserver", "--service-cluster-ip-range", True),
        ("kube-apiserver", "--service-account-issuer", True),
        ("kube-apiserver", "the volume k8s-certs", True),
        ("certificates", "api.example.com", True),
        ("certificates", "kubernetes.default.svc.other", True),
        ("kubelet", "cgroupDriver", True),
        ("certificates", "new.example.com", False),
        ("kube-apiserver", "--event-ttl", False),
    ],
)
def test_an_unsafe_edit_of_a_config_map_is_known_by_what_it_would_do(component, setting, is_refused):
    action = CheckConfiguration(new=Configuration(cluster=yaml.safe_load(OWN[CLUSTER])))
    assert bool(rules.why_refused_on_a_node(component, setting, action)) == is_refused


def test_only_a_setting_that_somebody_asked_for_may_replace_a_hand_edit():
    assert Intent.of(plan()).stated == []
    stated = Intent.of(plan(edited=True)).stated
    assert "kubelet/podPidsLimit" in stated and "kubelet/shutdownGracePeriod" not in stated
    assert Intent.of(plan("kubeletConfiguration: {maxPods: 5, evictionSoft: {c: d}}", edited=True)).stated == [
        "kubelet/maxPods"
    ]
