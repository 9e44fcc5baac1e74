"""Health is judged against how things were before the drain, so a rollout never waits for what was already broken."""

import math
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta

from slipway_operator.core.drain import UNSCHEDULABLE, daemon_set_of
from slipway_operator.core.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import condition_of, dig, full_name, is_deleting, is_true
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

WORKLOAD_KINDS = {kind.name: kind for kind in (DEPLOYMENT, REPLICA_SET, STATEFUL_SET)}
_GOOD_WHEN_TRUE = ("Ready", "Healthy", "IsUp", "IsVoter")


class Workload(Model):
    kind: str
    namespace: str
    name: str
    ready: int


class Baseline(Model):
    daemon_sets: list[str] = []
    """Those with a ready pod on the node, as namespace/name."""
    workloads: list[Workload] = []
    pods: list[str] = []
    """Those that the drain set out to evict."""


class NodeBaseline(Model):
    """The node itself, when it was locked."""

    problems: list[str] = []
    boot_id: str = ""
    containers: dict[str, str] = {}
    """On a control plane: the container ids of its etcd and API server, by component."""


def problems_of(node: Json) -> list[str]:
    """Conditions and taints that keep pods off the node or warn of trouble. Ready and the cordon are judged apart.

    A condition is a problem when True, as pressures and node-problem-detector's are, unless its name says otherwise.
    """
    conditions = [
        f"condition {each['type']}={each['status']}"
        for each in dig(node, "status", "conditions", default=[])
        if each["type"] != "Ready" and each["status"] != str(each["type"].endswith(_GOOD_WHEN_TRUE))
    ]
    taints = [
        f"taint {each['key']}:{each['effect']}"
        for each in dig(node, "spec", "taints", default=[])
        if each["effect"] != "PreferNoSchedule" and each["key"] != UNSCHEDULABLE
    ]
    return sorted([*conditions, *taints])


def ready_daemon_sets(pods: Iterable[Json]) -> set[str]:
    return {daemon_set_of(pod) for pod in pods if is_true(pod, "Ready") and not is_deleting(pod)} - {""}


def node_obstacle(node: Json, version: str, before: NodeBaseline | None) -> str:
    """A restarted kubelet's node reads Ready at the old version for a while, so Ready alone proves nothing."""
    running = kubelet_version(node)
    if version and running != Version.parse(version):
        return f"the kubelet to report {version} (it reports {running})"
    if not is_true(node, "Ready"):
        ready = condition_of(node, "Ready")
        return f"the node to be Ready ({ready.get('message') or ready.get('reason') or 'it has not reported'})"
    new = set(problems_of(node)) - set(before.problems) if before else set()
    return f"the node to be as healthy as before (it now has {some(new)})" if new else ""


def daemon_set_obstacle(missing: Iterable[str]) -> str:
    return f"the pods of DaemonSet {names} to be ready again" if (names := some(missing)) else ""


def ready_replicas(workload: Json) -> int:
    field = "availableReplicas" if "availableReplicas" in workload.get("status", {}) else "readyReplicas"
    return int(dig(workload, "status", field, default=0))


def disrupted_later(pods: Iterable[Json], kind: str, after: datetime, own: Collection[str]) -> int:
    """How many of a workload's pods are down through drains that came after this node's, which evicted `own`."""

    def is_down_since(pod: Json) -> bool:
        meta = pod["metadata"]
        if is_deleting(pod):  # Only a StatefulSet makes no replacement meanwhile, which would be counted instead.
            grace = timedelta(seconds=meta.get("deletionGracePeriodSeconds", 0))
            return kind == STATEFUL_SET.name and datetime.fromisoformat(meta["deletionTimestamp"]) - grace > after
        is_new = datetime.fromisoformat(meta["creationTimestamp"]) > after
        return is_new and not is_true(pod, "Ready") and full_name(pod) not in own

    return sum(map(is_down_since, pods))


def workload_obstacle(before: Workload, now: Json | None, excused: int = 0) -> str:
    """A workload that was deleted or scaled down meanwhile is not waited for."""
    if now is None:
        return ""
    wanted = min(before.ready, dig(now, "spec", "replicas", default=1))
    ready = ready_replicas(now)
    name = f"{before.kind} {before.namespace}/{before.name}"
    return f"{name} to have {wanted} available (it has {ready})" if ready + excused < wanted else ""


def query_obstacle(answer: object) -> str:
    """A Prometheus query passes as an alerting rule fires: by returning something."""
    if dig(answer, "status") != "success":
        return f"the Prometheus query, which fails: {str(dig(answer, 'error', default='not a query result'))[:200]}"
    if dig(answer, "data", "resultType") != "vector":
        return "the Prometheus query to return an instant vector"
    values = [float(sample["value"][1]) for sample in dig(answer, "data", "result", default=[]) if "value" in sample]
    return "" if values and not any(map(math.isnan, values)) else "the Prometheus query, whose result is empty or NaN"
