"""Preflight on files that real kubeadm wrote, some of which a person has edited since."""

import json
import re
import time

from labs.driver.commands import expect
from labs.driver.slipway import slipway
from labs.real.cluster import Cluster
from labs.real.hosts import wait_for
from slipway_operator.activities.kubeadm.certificates import MANIFESTS
from slipway_operator.activities.kubeadm.findings import CHECKS
from slipway_operator.agent.kubelet import CONFIG
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, name_of

_NAME = "preflight"
_SCHEDULER = f"{MANIFESTS}/kube-scheduler.yaml"


def preflight(cluster: Cluster) -> None:
    """It finds two edits that kubeadm would discard, and stops before any change."""
    control_plane, node = cluster.control_planes[-1], cluster.hosts[cluster.layout.nodes[-1]]
    manifest, config = control_plane.path(_SCHEDULER).read_text(), node.path(CONFIG).read_text()
    control_plane.write(
        _SCHEDULER, manifest.replace("- kube-scheduler\n", "- kube-scheduler\n    - --profiling=false\n")
    )
    node.write(CONFIG, f"{config}maxPods: 250\n")
    began = time.time()
    slipway(cluster, *cluster.upgrade_command(_NAME), "--wait", exits=1)

    def has_ended_everywhere() -> bool:
        statuses = [task.get("status", {}) for task in cluster.get("runtimetasks")["items"] if _is_of(_NAME, task)]
        return all(status.get("completionTime") or status.get("errorMessage") for status in statuses)

    wait_for("every node's preflight", has_ended_everywhere)
    edits = {f"hand-edits/{control_plane.name}/kube-scheduler", f"hand-edits/{node.name}/kubelet"}
    expect("findings", findings(cluster, _NAME), edits)
    slipway(cluster, "cancel", f"operation/{_NAME}", "--wait")
    expect("runs of kubeadm upgrade", cluster.kubeadm_upgrades(began), [])
    control_plane.write(_SCHEDULER, manifest)
    node.write(CONFIG, config)


def findings(cluster: Cluster, operation: str) -> set[str]:
    """The names in its tasks and its Events, which include warnings and what was accepted."""
    told = [each for each in cluster.get("runtimetasks,events")["items"] if _is_of(operation, each)]
    return set(re.findall(rf"\[((?:{'|'.join(CHECKS)})/[\w./-]+)\]", json.dumps(told)))


def _is_of(operation: str, task_or_event: Json) -> bool:
    return str(dig(task_or_event, "involvedObject", "name") or name_of(task_or_event)).startswith(operation)
