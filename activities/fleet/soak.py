"""What a soak holds against a cluster's nodes."""

from collections.abc import Collection, Iterator

from slipway_operator.activities.context import NotYet
from slipway_operator.activities.fleet.models import ClusterStatus
from slipway_operator.activities.rollout.health.health_checks import judge
from slipway_operator.core.commands import NODE_NAME
from slipway_operator.core.health import problems_of
from slipway_operator.core.health_checks import HEALTH_CHECK, checks_for
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import condition_of, dig, is_deleting, is_true, labels_of, name_of
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube

_SCALING_DOWN = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
_MOST_REMEMBERED = 50


def ailments(node: Json) -> list[str]:
    """What the node's conditions say is wrong. Taints do not count, since over days some are added on purpose."""
    problems = [f"has the {each}" for each in problems_of({"status": node.get("status", {})})]
    return [f"{name_of(node)} {each}" for each in [*([] if is_true(node, "Ready") else ["is not Ready"]), *problems]]


def last_change(node: Json) -> str:
    """When the node joined or its readiness last changed. Such times are never compared with the hub's clock."""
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


async def problems_now(kube: Kube) -> list[str]:
    return [ailment async for node in kube.each(NODE) for ailment in ailments(node)][:_MOST_REMEMBERED]


async def latest_change(kube: Kube) -> str:
    return max([last_change(node) async for node in kube.each(NODE)], default="0")


async def fault_in(kube: Kube, cluster: ClusterStatus, overrides: list[str]) -> str:
    """What the soak holds against the cluster now, or nothing."""
    found: list[str] = []
    labels = {}
    async for node in kube.each(NODE):
        found += faults(node, cluster.problems_before, cluster.soak_from)
        if is_judged(node, cluster.soak_from):
            labels[name_of(node)] = labels_of(node)
    if found:
        return f"{some(found)}."
    for check in checks_for(await kube.list_if_served(HEALTH_CHECK), labels):
        nodes = sorted(node for node in check.only_on or labels if not check.is_overridden(node, overrides))
        by_node = "nodeName" in check.spec.expression or NODE_NAME in check.spec.target.describe()
        for name in nodes if by_node else nodes[:1]:
            if finding := await judge(kube, check.spec, name):
                if finding.forbidden:  # A server that is starting says the same.
                    raise NotYet(f"HealthCheck {check.name}: {finding.what}. {finding.fix}")
                return f"HealthCheck {check.name} does not hold: {finding.what}."
    return ""
