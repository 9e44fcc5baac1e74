"""The certificates that kubeadm manages, who signs each, and who must restart to use a new one."""

import re
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotations_of, dig, is_true, name_of

MANIFESTS = "/etc/kubernetes/manifests"
DEFAULT_FOLDER = "/etc/kubernetes/pki"
RESTARTED = "slipway.dev/certificates"
"""An annotation in a static pod's manifest, which changes with the certificates."""
DEFAULT_HOURS = 8760


class Leaf(NamedTuple):
    stem: str
    """Its file in the certificates folder. One that is embedded in a kubeconfig has none."""
    authority: str
    reader: str


AUTHORITIES = {"ca": "ca", "etcd-ca": "etcd/ca", "front-proxy-ca": "front-proxy-ca"}
LEAVES = {
    "admin.conf": Leaf("", "ca", ""),
    "apiserver": Leaf("apiserver", "ca", "kube-apiserver"),
    "apiserver-etcd-client": Leaf("apiserver-etcd-client", "etcd-ca", "kube-apiserver"),
    "apiserver-kubelet-client": Leaf("apiserver-kubelet-client", "ca", "kube-apiserver"),
    "controller-manager.conf": Leaf("", "ca", "kube-controller-manager"),
    "etcd-healthcheck-client": Leaf("etcd/healthcheck-client", "etcd-ca", ""),
    "etcd-peer": Leaf("etcd/peer", "etcd-ca", "etcd"),
    "etcd-server": Leaf("etcd/server", "etcd-ca", "etcd"),
    "front-proxy-client": Leaf("front-proxy-client", "front-proxy-ca", "kube-apiserver"),
    "scheduler.conf": Leaf("", "ca", "kube-scheduler"),
    "super-admin.conf": Leaf("", "ca", ""),
}


class Certificate(Model):
    name: str
    expires: datetime
    serial: str
    authority: str
    external: bool = False
    """The authority's key is not on the node, so kubeadm cannot renew it."""

    def outlives(self, moment: datetime) -> bool:
        """Whether it expires later by more than clock skew and kubeadm's backdating can explain."""
        return self.expires > moment + timedelta(days=1)


def validity_hours(cluster: Json) -> int:
    """How long kubeadm makes a certificate last. It stores a duration as Go prints it, as in 8760h0m0s."""
    period = str(cluster.get("certificateValidityPeriod") or f"{DEFAULT_HOURS}h")
    hours = {"h": 1, "m": 1 / 60, "s": 1 / 3600}
    return int(sum(float(amount) * hours[unit] for amount, unit in re.findall(r"(\d+(?:\.\d+)?)([hms])", period)))


def container_ids(pods: Iterable[Json]) -> list[str]:
    statuses = (status for pod in pods for status in dig(pod, "status", "containerStatuses", default=[]))
    return [status["containerID"] for status in statuses if status.get("containerID")]


def restart_obstacle(pods: Iterable[Json], marks: Mapping[str, str], old_containers: Iterable[str]) -> str:
    """A mirror pod can be recreated around a container that never stopped, so only a new container counts."""
    by_component = {name_of(pod).removesuffix(f"-{pod['spec']['nodeName']}"): pod for pod in pods}
    old = set(old_containers)
    for component, mark in sorted(marks.items()):
        pod = by_component.get(component)
        if pod is None or annotations_of(pod).get(RESTARTED) != mark or old & set(container_ids([pod])):
            return f"the kubelet to start a new {component} container"
        if not is_true(pod, "Ready"):
            return f"the new {component} to be ready"
    return ""
