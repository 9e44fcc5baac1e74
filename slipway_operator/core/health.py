"""Health is judged against how things were before the drain, so a rollout never waits for what was already broken."""

import math
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Self

from slipway_operator.core.drain import UNSCHEDULABLE, daemon_set_of
from slipway_operator.core.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import condition_of, dig, full_name, is_deleting, is_true
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

WORKLOAD_KINDS = {kind.name: kind for kind in (DEPLOYMENT, REPLICA_SET, STATEFUL_SET)}
_GOOD_WHEN_TRUE = ("Ready", "Healthy", "IsUp", "IsVoter")
_MAY_SHRINK_BY = {"cpu": 0, "memory": 512 * 2**20, "ephemeral-storage": 0}
"""These move a little with a kernel, so each may fall by a tenth, or by this much if that is more."""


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
    offers: dict[str, str] = {}
    boot_id: str = ""
    containers: dict[str, str] = {}
    """On a control plane: the container ids of its etcd and API server, by component."""

    @classmethod
    def of(cls, node: Json) -> Self:
        return cls(problems=problems_of(node), offers=offers_of(node))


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


def offers_of(node: Json) -> dict[str, str]:
    """What the node has for pods, by resource.

    Devices and huge pages count as far as they are allocatable. CPU, memory and storage count by their capacity, which
    a kubelet's reservations do not move. Limits on pods and volumes are settings, and do not count.
    """
    capacity = dig(node, "status", "capacity", default={})
    allocatable = dig(node, "status", "allocatable", default={})
    counted = {name: amount for name, amount in allocatable.items() if _is_counted_exactly(name) and amount != "0"}
    return counted | {name: capacity[name] for name in _MAY_SHRINK_BY if name in capacity}


def _is_counted_exactly(resource: str) -> bool:
    """Huge pages, and what Kubernetes calls extended resources."""
    return resource.startswith("hugepages-") or ("/" in resource and "kubernetes.io/" not in resource)


def shortfalls(node: Json, before: Mapping[str, str]) -> dict[str, str]:
    """The resources of which the node offers less than `offers_of` once gave, each with words that follow "it has"."""
    offers = offers_of(node)
    amounts = {name: (offers.get(name, "0"), had) for name, had in before.items()}
    return {name: f"{has} of its {had} {name}" for name, (has, had) in amounts.items() if _has_shrunk(name, has, had)}


def _has_shrunk(resource: str, has: str, had: str) -> bool:
    if has == had:
        return False
    # Importing the library with this module would slow down the start of every command.
    from kubernetes.utils import parse_quantity

    before = parse_quantity(had)
    allowed = max(before / 10, _MAY_SHRINK_BY[resource]) if resource in _MAY_SHRINK_BY else 0
    return bool(before - parse_quantity(has) > allowed)


def decline(node: Json, before: NodeBaseline | None, accepted: Collection[str] = ()) -> list[str]:
    """How the node is worse than before, in words that follow "it has". It may offer less of what is `accepted`."""
    if before is None:
        return []
    lost = [words for name, words in shortfalls(node, before.offers).items() if name not in accepted]
    return sorted([*set(problems_of(node)) - set(before.problems), *lost])


def node_obstacle(node: Json, version: str = "") -> str:
    """A restarted kubelet's node reads Ready at the old version for a while, so Ready alone proves nothing."""
    running = kubelet_version(node)
    if version and running != Version.parse(version):
        return f"the kubelet to report {version} (it reports {running})"
    if not is_true(node, "Ready"):
        ready = condition_of(node, "Ready")
        return f"the node to be Ready ({ready.get('message') or ready.get('reason') or 'it has not reported'})"
    return ""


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
