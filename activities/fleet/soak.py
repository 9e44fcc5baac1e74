"""What a soak holds against a cluster's nodes. It passes only on the nodes that got the change, while they have it."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet.models import ClusterStatus
from slipway_operator.activities.fleet.plan import RECORD_KINDS
from slipway_operator.activities.kubeadm.discovery import read_control_plane
from slipway_operator.activities.rollout.health.health_checks import judge
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.core.controls import overrides_of
from slipway_operator.core.health import NodeBaseline, problems_of, shortfalls
from slipway_operator.core.health_checks import HEALTH_CHECK, checks_for
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_control_plane, kubelet_version
from slipway_operator.core.objects import condition_of, dig, is_deleting, is_true, labels_of, name_of
from slipway_operator.core.progress import State
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version
from slipway_operator.kube.client import Kube

_SCALING_DOWN = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
_MOST_REMEMBERED = 50
_SOFTWARE = ("kubeletVersion", "containerRuntimeVersion", "kernelVersion", "osImage")


class ChangedNode(NamedTuple):
    uid: str
    control_plane: bool
    before: NodeBaseline | None = None


class Change(NamedTuple):
    """What a member's rollout did. With no nodes, the cluster had it already, and all of its nodes stand for it."""

    nodes: dict[str, ChangedNode]
    kubelet: Version | None = None
    overrides: Sequence[str] = ()
    """Those on the rollout, where a person may have accepted a node that offers less."""

    def includes(self, node: Json) -> bool:
        changed = self.nodes.get(name_of(node))
        return changed.uid == node["metadata"]["uid"] if changed else not self.nodes


class Verdict(NamedTuple):
    fault: str = ""
    gone: bool = False
    """The fault is that nothing which was changed is left to watch."""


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


def software_of(node: Json) -> set[str]:
    return {f"{field} {value}" for field in _SOFTWARE if (value := dig(node, "status", "nodeInfo", field))}


def losses(node: Json, change: Change, old_software: Collection[str]) -> Iterator[str]:
    """How a node that got the change no longer has it."""
    name = name_of(node)
    running = kubelet_version(node)
    if change.kubelet and running != change.kubelet and (change.nodes or is_control_plane(node)):
        yield f"{name} runs {running}, and not {change.kubelet}"
    else:
        yield from (f"{name} is back on the {each}" for each in sorted(software_of(node).intersection(old_software)))


def lost_offers(node: Json, change: Change, overrides: Sequence[str]) -> Iterator[str]:
    name = name_of(node)
    accepted = {*change.overrides, *overrides}
    if (changed := change.nodes.get(name)) and changed.before and f"node/{name}" not in accepted:
        lost = shortfalls(node, changed.before.offers)
        yield from (f"{name} has {words}" for what, words in lost.items() if f"resource/{what}" not in accepted)


def absence(change: Change, watched: Collection[str]) -> str:
    """Autoscalers may take some nodes. But control planes say nothing about workers, nor workers about them."""
    for role, control_plane in (("control plane", True), ("worker node", False)):
        changed = {name for name, node in change.nodes.items() if node.control_plane == control_plane}
        if changed and changed.isdisjoint(watched):
            return f"every {role} that got the change has been replaced or is gone: {some(changed)}"
    return "" if watched else "every node that it began with has been replaced or is gone"


async def read_change(context: Context, ref: Ref) -> Change | None:
    """From the rollout's plan and records, since the FleetRollout's status has no room for nodes."""
    if not (plan := await read_plan(context, ref, has_begun=True)):
        return None
    if plan.dry_run:
        return Change({})
    records = [each async for each in progress_of_all(context.kube, RECORD_KINDS[ref.kind], ref)]
    latest_first = [each for _, each in sorted(records, key=lambda record: -int(record[0].partition(".")[0]))]
    before = {each.node: each.before for each in latest_first if each.before}
    changed = {node for stage in plan.stages for node in stage.nodes}
    changed -= {each.node for each in latest_first if each.state == State.SKIPPED}
    nodes = {
        name: ChangedNode(plan.nodes[name].uid, plan.nodes[name].control_plane, before.get(name)) for name in changed
    }
    return Change(nodes, Version.find(plan.detail.get("target", "")), overrides_of(await context.kube.read(ref)))


async def before_the_change(kube: Kube, cluster: ClusterStatus) -> ClusterStatus:
    problems = []
    software = set()
    async for node in kube.each(NODE):
        problems += ailments(node)
        software |= software_of(node)
    return cluster.but(problems_before=problems[:_MOST_REMEMBERED], old_software=sorted(software)[:_MOST_REMEMBERED])


async def after_the_change(kube: Kube, cluster: ClusterStatus, change: Change | None) -> ClusterStatus:
    """Software is old only if the change has taken it off every node that it reached."""
    kept = {each async for node in kube.each(NODE) if not change or change.includes(node) for each in software_of(node)}
    return cluster.but(old_software=[each for each in cluster.old_software if each not in kept])


async def latest_change(kube: Kube) -> str:
    return max([last_change(node) async for node in kube.each(NODE)], default="0")


async def verdict_on(kube: Kube, cluster: ClusterStatus, change: Change | None, overrides: list[str]) -> Verdict:
    """What the soak holds against the cluster now. It reads everything afresh, and relies on no watch."""
    if change is None:
        return Verdict(f"{cluster.resource} was deleted there, and with it the record of what it changed", gone=True)
    found: list[str] = []
    watched = set()
    labels = {}
    async for node in kube.each(NODE):
        found += faults(node, cluster.problems_before, cluster.soak_from)
        if is_judged(node, cluster.soak_from):
            labels[name_of(node)] = labels_of(node)
            if change.includes(node):
                watched.add(name_of(node))
                found += [*losses(node, change, cluster.old_software), *lost_offers(node, change, overrides)]
    found += (await read_control_plane(kube)).behind(change.kubelet) if change.kubelet and not found else []
    if found:
        return Verdict(some(found))
    if missing := absence(change, watched):
        return Verdict(missing, gone=True)
    return Verdict(await _broken_check(kube, labels, overrides))


async def _broken_check(kube: Kube, labels: dict[str, dict[str, str]], overrides: list[str]) -> str:
    for check in checks_for(await kube.list_if_served(HEALTH_CHECK), labels):
        nodes = sorted(node for node in check.only_on or labels if not check.is_overridden(node, overrides))
        for name in nodes if check.spec.names_the_node else nodes[:1]:
            if finding := await judge(kube, check.spec, name):
                if finding.forbidden:  # A server that is starting says the same.
                    raise NotYet(f"HealthCheck {check.name}: {finding.what}. {finding.fix}")
                return f"HealthCheck {check.name} does not hold: {finding.what}"
    return ""
