"""What Slipway reads from a Node, and the marks that it leaves on one."""

from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, condition_of, dig, is_true, labels_of, merged, name_of
from slipway_operator.core.versions import Version

CORDONED_BY = "slipway.dev/cordoned-by"
AGENT_PREFIX = "agent.slipway.dev/"
CONTROL_PLANE_LABEL = "node-role.kubernetes.io/control-plane"
CONTROL_PLANE_LABELS = (CONTROL_PLANE_LABEL, "node-role.kubernetes.io/master")
_KEEP_NODE = ("cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt")
"""Without these, an autoscaler removes a drained node for being empty."""
_ADDED = "slipway.dev/added-annotations"


def essentials(node: Json, *annotations: str) -> Json:
    """What planning needs of a Node. Thousands of whole ones, with their image lists, would fill the worker."""
    metadata = {key: node["metadata"].get(key) for key in ("name", "uid", "labels", "creationTimestamp")}
    if kept := {key: value for key, value in annotations_of(node).items() if key in annotations}:
        metadata["annotations"] = kept
    ready = [{"type": "Ready", "status": condition_of(node, "Ready").get("status")}]
    info = {key: dig(node, "status", "nodeInfo", key) for key in ("kubeletVersion", "architecture", "osImage")}
    return {"metadata": metadata, "spec": node.get("spec", {}), "status": {"nodeInfo": info, "conditions": ready}}


def is_control_plane(node: Json) -> bool:
    return any(label in labels_of(node) for label in CONTROL_PLANE_LABELS)


def is_cordoned(node: Json) -> bool:
    return bool(dig(node, "spec", "unschedulable"))


def is_held_by(node: Json, owner_uid: str) -> bool:
    """Whether that resource has cordoned the node. Its mark outlasts a person's uncordon."""
    return labels_of(node).get(CORDONED_BY) == owner_uid


def is_down(node: Json) -> bool:
    return is_cordoned(node) or not is_true(node, "Ready")


def outage_of(node: Json) -> str:
    """A sentence for a node that is not Ready. It stays the same for as long as the outage lasts."""
    if is_true(node, "Ready"):
        return ""
    since = condition_of(node, "Ready").get("lastTransitionTime")
    return f"{name_of(node)} is not Ready" + (
        f", since {since.replace('T', ' ').replace('Z', ' UTC')}." if since else "."
    )


def kubelet_version(node: Json) -> Version | None:
    return Version.find(dig(node, "status", "nodeInfo", "kubeletVersion", default=""))


def architecture_of(node: Json) -> str:
    return str(dig(node, "status", "nodeInfo", "architecture", default="amd64"))


def cordon(node: Json, owner_uid: str) -> Json:
    """The cordon and whose it is go in one write, so a lost reply cannot make ours look like someone else's.

    The caller holds the node's lock, so another resource's mark is a leftover, and its cordon becomes ours.
    """
    if is_cordoned(node) and CORDONED_BY not in labels_of(node):
        return {}
    added = [key for key in _KEEP_NODE if key not in annotations_of(node) or key in _added(node)]
    annotations = dict.fromkeys(added, "true") | {_ADDED: ",".join(added) or None}
    return {
        "metadata": {"labels": {CORDONED_BY: owner_uid}, "annotations": annotations},
        "spec": {"unschedulable": True},
    }


def uncordon(node: Json, owner_uid: str) -> Json:
    if not is_held_by(node, owner_uid):
        return {}
    return disown_cordon(node) | {"spec": {"unschedulable": None}}


def back_in_service(node: Json, owner_uid: str) -> Json:
    """The uncordon and the end of the soft taint, in one write."""
    return merged(uncordon(node, owner_uid), set_pending(node, owner_uid, False))


def disown_cordon(node: Json) -> Json:
    """Leave the node cordoned, as if a person had done it."""
    return {"metadata": {"labels": {CORDONED_BY: None}, "annotations": dict.fromkeys([_ADDED, *_added(node)])}}


def _added(node: Json) -> list[str]:
    return [key for key in _KEEP_NODE if key in annotations_of(node).get(_ADDED, "")]


def agent_mark(owner_uid: str) -> str:
    """The key of the label that a resource's DaemonSet of agents selects."""
    return f"{AGENT_PREFIX}{owner_uid}"


def set_agent(owner_uid: str, wanted: bool) -> Json:
    return {"metadata": {"labels": {agent_mark(owner_uid): "" if wanted else None}}}


def pending_mark(owner_uid: str) -> str:
    """The key of the soft taint on nodes still to come, and of the label that finds them again."""
    return f"pending.slipway.dev/{owner_uid}"


def set_pending(node: Json, owner_uid: str, pending: bool) -> Json:
    key = pending_mark(owner_uid)
    if (key in labels_of(node)) == pending:
        return {}
    taints = [taint for taint in dig(node, "spec", "taints", default=[]) if taint["key"] != key]
    taints += [{"key": key, "effect": "PreferNoSchedule"}] if pending else []
    return {"metadata": {"labels": {key: "" if pending else None}}, "spec": {"taints": taints}}
