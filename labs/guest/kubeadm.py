"""What kubeadm is told, to fit a cluster with no registry on emulated processors."""

import json
from typing import Any

import yaml

from labs.guest.machine import CONTROL_PLANE, Node

OLD_VERSION = "v1.33.4"
NEW_VERSION = "v1.34.3"
STATIC_PODS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
NODE_PROGRAMS = ("kubeadm", "kubelet", "kubectl")
API_VERSION = "kubeadm.k8s.io/v1beta4"
PATCH_FOLDER = "/root/patches"
PATIENT_PROBE = {"failureThreshold": 120}
TIMEOUTS = dict.fromkeys(
    ("controlPlaneComponentHealthCheck", "kubeletHealthCheck", "kubernetesAPICall", "tlsBootstrap", "upgradeManifests"),
    "20m",
)


def _probes(name: str) -> dict[str, object]:
    """The kubelet would restart a component that is merely slow, and open a TLS connection to it every second."""
    readiness = {} if name == "kube-controller-manager" else {"readinessProbe": {"periodSeconds": 10}}  # It has none.
    return {"startupProbe": PATIENT_PROBE, "livenessProbe": PATIENT_PROBE, **readiness}


PATCHES = {
    f"{name}.json": json.dumps({"spec": {"containers": [{"name": name, **_probes(name)}]}}) for name in STATIC_PODS
}

# Debian has no etcd 3.6 to upgrade to.
UPGRADE_CONFIG = yaml.safe_dump(
    {
        "apiVersion": API_VERSION,
        "kind": "UpgradeConfiguration",
        "apply": {"etcdUpgrade": False, "imagePullPolicy": "Never"},
        "node": {"etcdUpgrade": False, "imagePullPolicy": "Never"},
        "timeouts": TIMEOUTS,
    }
)
# There is no CoreDNS, and an emulated node cannot always run a Job in kubeadm's fixed 15 s.
IGNORED_PREFLIGHT_ERRORS = ("CoreDNSUnsupportedPlugins", "CoreDNSMigration", "CreateJob")


def _arguments(values: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "value": value} for name, value in values.items()]


def _registration(node: Node) -> dict[str, Any]:
    return {"imagePullPolicy": "Never", "taints": [], "kubeletExtraArgs": _arguments({"node-ip": node.address})}


def init_config() -> str:
    alone = {"leader-elect": "false"}
    return yaml.safe_dump_all(
        [
            {
                "apiVersion": API_VERSION,
                "kind": "InitConfiguration",
                "localAPIEndpoint": {"advertiseAddress": CONTROL_PLANE.address},
                "nodeRegistration": _registration(CONTROL_PLANE),
                "patches": {"directory": PATCH_FOLDER},
                "timeouts": TIMEOUTS,
            },
            {
                "apiVersion": API_VERSION,
                "kind": "ClusterConfiguration",
                "kubernetesVersion": OLD_VERSION,
                "encryptionAlgorithm": "ECDSA-P256",
                "dns": {"disabled": True},
                "apiServer": {"certSANs": ["127.0.0.1"]},
                "controllerManager": {"extraArgs": _arguments({**alone, "node-monitor-grace-period": "5m"})},
                "scheduler": {"extraArgs": _arguments(alone)},
            },
            {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "nftables"},
            {
                "apiVersion": "kubelet.config.k8s.io/v1beta1",
                "kind": "KubeletConfiguration",
                "runtimeRequestTimeout": "10m",
            },
        ]
    )


def join_config(node: Node, token: str) -> str:
    discovery = {"apiServerEndpoint": f"{CONTROL_PLANE.address}:6443", "token": token, "unsafeSkipCAVerification": True}
    return yaml.safe_dump(
        {
            "apiVersion": API_VERSION,
            "kind": "JoinConfiguration",
            "discovery": {"bootstrapToken": discovery},
            "nodeRegistration": _registration(node),
            "timeouts": TIMEOUTS,
        }
    )


def pod_network(node: Node) -> str:
    """Addresses for the node's own pods. Pods on different nodes cannot reach each other."""
    addresses = {"type": "host-local", "subnet": f"10.244.{node.number}.0/24", "dataDir": "/run/cni-addresses"}
    return json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": addresses}]})
