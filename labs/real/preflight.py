"""Preflight on files that real kubeadm wrote, some of which a person has edited since, and their adoption."""

import json
import re
import time

from labs.driver.commands import expect
from labs.driver.slipway import slipway
from labs.real.cluster import Cluster
from labs.real.hosts import Host, wait_for
from slipway_operator.activities.kubeadm.adopted import ADOPTED_FOLDER
from slipway_operator.activities.kubeadm.certificates import MANIFESTS
from slipway_operator.activities.kubeadm.findings import CHECKS
from slipway_operator.agent.kubelet import CONFIG
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, name_of

_NAME = "preflight"
_SCHEDULER = f"{MANIFESTS}/kube-scheduler.yaml"
_OWN_FLAG = "--profiling=false"
_SHARED_FLAG = "--v=1"
_OWN_FIELD = "maxPods: 250"
_SHARED_FIELD = "podPidsLimit: 4096"
_COREDNS = ("deployment/coredns", "--namespace=kube-system")
_MEMORY = "333Mi"


def preflight(cluster: Cluster) -> None:
    """It finds the edits that kubeadm would discard, and stops before any change. One command then adopts them."""
    control_plane, node = cluster.control_planes[-1], cluster.hosts[cluster.layout.nodes[-1]]
    _add_flag(control_plane, _OWN_FLAG)
    _add_field(node, _OWN_FIELD)
    for host in cluster.control_planes:
        _add_flag(host, _SHARED_FLAG)
    for host in cluster.hosts.values():
        _add_field(host, _SHARED_FIELD)
    cluster.kubectl("set", "resources", *_COREDNS, f"--limits=memory={_MEMORY}")
    began = time.time()
    slipway(cluster, *cluster.upgrade_command(_NAME), "--wait", exits=1)

    def has_ended_everywhere() -> bool:
        statuses = [task.get("status", {}) for task in cluster.get("runtimetasks")["items"] if _is_of(_NAME, task)]
        return all(status.get("completionTime") or status.get("errorMessage") for status in statuses)

    wait_for("every node's preflight", has_ended_everywhere)
    edits = {"hand-edits/coredns", *(f"hand-edits/{name}/kubelet" for name in cluster.hosts)}
    edits |= {f"hand-edits/{host.name}/kube-scheduler" for host in cluster.control_planes}
    # CoreDNS's new pods may be on the only worker node, and then have nowhere to move.
    expect("findings", findings(cluster, _NAME) - {"capacity/cpu", "capacity/memory"}, edits)

    cluster.wait_until_ready()
    adopting = time.time()
    slipway(cluster, "reconfigure", "--adopt-edits")
    events = [each for host in cluster.hosts.values() for each in host.events(adopting)]
    stopped = {each.subject for each in events if each.what == "container stopping"}
    expect("static pods that adoption restarted", stopped & cluster.static_pods, set())
    patched = {name for name, host in cluster.hosts.items() if host.path(ADOPTED_FOLDER).exists()}
    expect("other nodes with patches", patched - {control_plane.name, node.name}, set())
    config_maps = json.dumps(cluster.get("configmaps", "kubeadm-config", "kubelet-config", "--namespace=kube-system"))
    expect("shared edits in the ConfigMaps", ["name: v" in config_maps, _SHARED_FIELD in config_maps], [True, True])
    slipway(cluster, "cancel", f"operation/{_NAME}", "--wait")
    expect("runs of kubeadm upgrade", cluster.kubeadm_upgrades(began), [])


def _add_flag(host: Host, flag: str) -> None:
    manifest = host.path(_SCHEDULER).read_text()
    host.write(_SCHEDULER, manifest.replace("- kube-scheduler\n", f"- kube-scheduler\n    - {flag}\n"))


def _add_field(host: Host, field: str) -> None:
    host.write(CONFIG, f"{host.path(CONFIG).read_text()}{field}\n")


def edits_in_force(cluster: Cluster) -> list[str]:
    """Which of the edits that `preflight` makes are where."""
    found = ["coredns"] if _MEMORY in json.dumps(cluster.get(*_COREDNS)["spec"]) else []
    for name, host in cluster.hosts.items():
        text = "".join(host.path(file).read_text() for file in (_SCHEDULER, CONFIG) if host.path(file).exists())
        found += [f"{name} {edit}" for edit in (_OWN_FLAG, _SHARED_FLAG, _OWN_FIELD, _SHARED_FIELD) if edit in text]
    return found


def findings(cluster: Cluster, operation: str) -> set[str]:
    """The names in its tasks and its Events, which include warnings and what was accepted."""
    told = [each for each in cluster.get("runtimetasks,events")["items"] if _is_of(operation, each)]
    return set(re.findall(rf"\[((?:{'|'.join(CHECKS)})/[\w./-]+)\]", json.dumps(told)))


def _is_of(operation: str, task_or_event: Json) -> bool:
    return str(dig(task_or_event, "involvedObject", "name") or name_of(task_or_event)).startswith(operation)
