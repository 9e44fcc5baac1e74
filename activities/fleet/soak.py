"""What a soak holds against a cluster's nodes."""

from collections.abc import Collection, Iterator

from slipway_operator.core.health import problems_of
from slipway_operator.core.model import Json
from slipway_operator.core.objects import condition_of, dig, is_deleting, is_true, name_of

_SCALING_DOWN = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


def ailments(node: Json) -> list[str]:
    """By its conditions. Taints are left out, since over days people and other rollouts add some on purpose."""
    problems = [f"has the {each}" for each in problems_of({"status": node.get("status", {})})]
    return [f"{name_of(node)} {each}" for each in [*([] if is_true(node, "Ready") else ["is not Ready"]), *problems]]


def last_change(node: Json) -> str:
    """By the cluster's own clocks, which the hub's is never compared with."""
    return str(max(node["metadata"]["creationTimestamp"], condition_of(node, "Ready").get("lastTransitionTime") or ""))


def is_judged(node: Json, soak_from: str) -> bool:
    """A node that an autoscaler is adding or removing says nothing about the change."""
    leaving = is_deleting(node) or any(each["key"] in _SCALING_DOWN for each in dig(node, "spec", "taints", default=[]))
    return not leaving and node["metadata"]["creationTimestamp"] <= soak_from


def faults(node: Json, before: Collection[str], soak_from: str) -> Iterator[str]:
    if not is_judged(node, soak_from):
        return
    yield from (ailment for ailment in ailments(node) if ailment not in before)
    was_ready = f"{name_of(node)} is not Ready" not in before
    if was_ready and is_true(node, "Ready") and last_change(node) > soak_from:
        yield f"{name_of(node)} was not Ready for a while, until {last_change(node)}"
