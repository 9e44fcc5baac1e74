"""Which pods a drain evicts, leaves or cannot touch, by kubectl's rules, and how to say what is in its way."""

from collections import Counter
from collections.abc import Collection, Iterable
from datetime import datetime
from typing import Literal, NamedTuple

from slipway_operator.core.model import Json
from slipway_operator.core.objects import (
    annotations_of,
    controller_of,
    dig,
    full_name,
    is_deleting,
    is_true,
    labels_of,
    timestamp,
)
from slipway_operator.core.policy import Policy
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import PREFIX
from slipway_operator.core.text import count

_MIRROR = "kubernetes.io/config.mirror"
UNSCHEDULABLE = "node.kubernetes.io/unschedulable"
_DO_NOT_EVICT = {
    "karpenter.sh/do-not-disrupt": "true",
    "karpenter.sh/do-not-evict": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
_SHOWN = 5
_MOST_RETURNS = 3


class Verdict(NamedTuple):
    action: Literal["evict", "leave", "wait", "refuse"]
    reason: str = ""


def judge(pod: Json, policy: Policy, daemon_sets: Collection[str], began: datetime) -> Verdict:
    """`daemon_sets` are those that exist, as namespace/name: the pod of a deleted one is as good as unmanaged."""
    if _MIRROR in annotations_of(pod) or daemon_set_of(pod) in daemon_sets:
        return Verdict("leave")
    if pod["metadata"]["creationTimestamp"] > timestamp(began) and tolerates_cordon(pod):
        # It came because it may, and its replacement would too.
        return Verdict("leave")
    if is_deleting(pod):
        finalizers = ", ".join(dig(pod, "metadata", "finalizers", default=[]))
        return Verdict("wait", "is terminating" + (f", with finalizer {finalizers}" if finalizers else ""))
    if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
        return Verdict("evict")
    if protection := protection_of(pod, policy):
        return Verdict("refuse", protection)
    if (controller_of(pod) is None or daemon_set_of(pod)) and not policy.drain_force:
        return Verdict("refuse", f"has no controller to recreate it. Move it, or set {PREFIX}drain-force=true")
    has_local_data = any("emptyDir" in volume for volume in dig(pod, "spec", "volumes", default=[]))
    if has_local_data and not policy.drain_delete_emptydir_data:
        return Verdict("refuse", f"has emptyDir data. To discard it, set {PREFIX}drain-delete-emptydir-data=true")
    return Verdict("evict")


class Returns:
    """Keeps a drain from evicting without end the pods that a controller binds to the node despite its cordon."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._evicted: set[str] = set()
        self._times: Counter[str] = Counter()

    def review(self, pod: Json, verdict: Verdict) -> Verdict:
        """Call it for every pod on the node before any is evicted."""
        maker = _maker_of(pod)
        if pod["metadata"]["uid"] not in self._seen and maker in self._evicted:
            self._evicted.remove(maker)
            self._times[maker] += 1
        self._seen.add(pod["metadata"]["uid"])
        if verdict.action == "evict" and self._times[maker] > _MOST_RETURNS:
            return Verdict("refuse", "comes back after each eviction. Stop what puts it on this node, and delete it")
        return verdict

    def note_eviction(self, pod: Json) -> None:
        self._evicted.add(_maker_of(pod))


def _maker_of(pod: Json) -> str:
    return str((controller_of(pod) or {}).get("uid") or full_name(pod))


def protection_of(pod: Json, policy: Policy) -> str:
    if policy.wait_for_pods and LabelSelector.parse(policy.wait_for_pods).matches(labels_of(pod)):
        return f"is protected by {PREFIX}wait-for-pods until it finishes"
    if not policy.ignore_do_not_evict and (marks := _DO_NOT_EVICT.items() & annotations_of(pod).items()):
        way = f"To evict it, set {PREFIX}ignore-do-not-evict=true"
        return f"is protected by {'='.join(min(marks))} until it finishes. {way}"
    return ""


def daemon_set_of(pod: Json) -> str:
    controller = controller_of(pod) or {}
    return f"{pod['metadata']['namespace']}/{controller['name']}" if controller.get("kind") == "DaemonSet" else ""


def tolerates_cordon(pod: Json) -> bool:
    return any(
        toleration.get("key", UNSCHEDULABLE) == UNSCHEDULABLE and toleration.get("effect") in (None, "NoSchedule")
        for toleration in dig(pod, "spec", "tolerations", default=[])
    )


def attached_volumes(node: Json, kept: Iterable[Json]) -> set[str]:
    """The node's attached or mounted volumes, other than the PersistentVolumes of pods that stay."""
    attached = [each["name"] for each in dig(node, "status", "volumesAttached", default=[])]
    sources = [source for volume in kept if (source := dig(volume, "spec", "csi"))]
    staying = {f"kubernetes.io/csi/{source['driver']}^{source['volumeHandle']}" for source in sources}
    return {*attached, *dig(node, "status", "volumesInUse", default=[])} - staying


def covering(pod: Json, budgets: Iterable[Json]) -> list[Json]:
    """A budget with no selector covers nothing; one with an empty selector covers its whole namespace."""
    return [
        budget
        for budget in budgets
        if budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
        if (selector := dig(budget, "spec", "selector")) is not None
        if LabelSelector.model_validate(selector).matches(labels_of(pod))
    ]


def held_by(pod: Json, budgets: list[Json]) -> str:
    """Why the budgets that cover a pod refuse its eviction."""
    names = ", ".join(sorted(map(full_name, budgets)))
    if len(budgets) > 1:
        return f"is covered by several PodDisruptionBudgets ({names}), which eviction does not support. Keep one"
    needs, has = (dig(budgets[0], "status", field, default=0) for field in ("desiredHealthy", "currentHealthy"))
    reason = f"is held by PodDisruptionBudget {names} (needs {needs} healthy, has {has})"
    if is_true(pod, "Ready"):
        return reason
    return f"{reason}. The pod is not ready; set the budget's unhealthyPodEvictionPolicy to AlwaysAllow to let it go"


def stuck_budgets(budgets: Iterable[Json]) -> list[str]:
    """Warnings for budgets whose pods are all unready, so that a drain would wait for pods that serve nothing."""
    return [
        f"PodDisruptionBudget {full_name(budget)} covers only unready pods, so it will block the drain of their nodes. "
        "Fix the pods, or set its unhealthyPodEvictionPolicy to AlwaysAllow."
        for budget in budgets
        if dig(budget, "status", "expectedPods") and dig(budget, "status", "desiredHealthy")
        if not dig(budget, "status", "currentHealthy")
        if dig(budget, "spec", "unhealthyPodEvictionPolicy") != "AlwaysAllow"
    ]


def describe_remaining(reasons: dict[str, str]) -> str:
    """The same pods and reasons give the same text, so that a long wait causes no writes."""
    ordered = sorted(reasons.items(), key=lambda item: (item[1].startswith("is terminating"), item))
    lines = [f"  {pod} {reason}." for pod, reason in ordered[:_SHOWN]]
    lines += [f"  and {len(ordered) - _SHOWN} more."] if len(ordered) > _SHOWN else []
    return "\n".join([f"{count(len(reasons), 'pod')} to leave:", *lines])
