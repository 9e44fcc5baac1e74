"""Reads from the API server's audit log what Slipway did, and for which resource."""

from collections.abc import Sequence
from datetime import datetime

from benchmarks.chaos.evidence import PREPARING, Act
from slipway_operator.activities.fleet.plan import FLEET_UID_LABEL
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import CHECK_IDLE
from slipway_operator.core.nodes import CORDONED_BY
from slipway_operator.core.objects import OWNER_UID, controller_of, dig, labels_of
from slipway_operator.core.turns import Claim

ELSEWHERE = "/another-cluster"
"""A path on the lab's API server that serves nothing. It stands for another cluster, whose requests are on record."""
NODE_LOCK = "slipway-node-"
_UPGRADER = "-node-upgrader"


def parent_of(obj: Json) -> str:
    """The uid of the policy or the fleet that made a rollout."""
    return str(dig(controller_of(obj), "uid", default=labels_of(obj).get(FLEET_UID_LABEL, "")))


def acts_in(audit: Sequence[Json]) -> list[Act]:
    """A request that does not name its resource is taken to be for the one that has the node's lock."""
    acts = []
    holders: dict[str, str] = {}
    tasks: dict[str, Act] = {}
    for entry in sorted(audit, key=lambda entry: entry["requestReceivedTimestamp"]):
        if act := _act_of(entry, tasks):
            if act.what == "lock" and (entry["responseStatus"]["code"] < 300 or act.node not in holders):
                holders[act.node] = act.owner
            acts.append(act._replace(owner=act.owner or holders.get(act.node, "")))
            if act.what == "unlock":
                holders.pop(act.node, None)
    return acts


def _act_of(entry: Json, tasks: dict[str, Act]) -> Act | None:
    at = datetime.fromisoformat(entry["requestReceivedTimestamp"]).timestamp()
    code = dig(entry, "responseStatus", "code", default=0)
    if entry["requestURI"].startswith(ELSEWHERE):
        return Act(at, "request elsewhere")
    if code == 413 or "Too long" in dig(entry, "responseStatus", "message", default=""):
        return Act(at, "oversized write")
    # A write whose client went away may have taken effect. That counts only in Slipway's favour.
    done = code < 300
    perhaps = done or code == 504
    target = entry.get("objectRef", {})
    name = target.get("name", "")
    body = entry.get("requestObject")
    spec = dig(body, "spec", default={})
    labels = dig(body, "metadata", "labels", default={})
    match entry["verb"], target.get("resource"), target.get("subresource"):
        case "patch", "nodes", None if perhaps and spec.get("unschedulable"):
            return Act(at, "cordon", name, labels.get(CORDONED_BY, ""))
        case "patch", "nodes", None if done and "unschedulable" in spec:
            return Act(at, "uncordon", name)
        case "create", "leases", None if perhaps and name.startswith(NODE_LOCK):
            claim = dig(body, "metadata", "annotations", "slipway.dev/claim")
            kind = PREPARING if claim and Claim.model_validate_json(claim).preparing else ""
            return Act(at, "lock", name.removeprefix(NODE_LOCK), spec.get("holderIdentity", ""), kind)
        case "create", "leases", None if perhaps and name.startswith("slipway-queue-"):
            return Act(at, "queue", dig(body, "metadata", "annotations", "slipway.dev/node"), spec["holderIdentity"])
        case "delete", "leases", None if done and name.startswith(NODE_LOCK):
            return Act(at, "unlock", name.removeprefix(NODE_LOCK))
        case "create", "nodetasks", None if perhaps and spec.get("action", CHECK_IDLE) != CHECK_IDLE:
            what = " ".join(dig(spec, "arguments", "argv", default=[spec["action"]]))
            tasks[name] = Act(
                at, "look" if spec.get("concurrent") else "task", spec["nodeName"], labels[OWNER_UID], what
            )
            return tasks[name]
        case "patch", "nodetasks", "status" if perhaps and name in tasks and tasks[name].what == "task":
            phase = dig(body, "status", "phase")
            return tasks[name]._replace(time=at, what="claim" if phase == "Running" else "report") if phase else None
        case "create", "operations" | "noderollouts", None if done:
            made = entry["responseObject"]
            return Act(at, "create", owner=made["metadata"]["uid"], detail=parent_of(made))
        case "create", "pods", None if done and name.endswith(_UPGRADER):
            return Act(at, "task", name.removesuffix(_UPGRADER))
        case "create", "pods", "eviction" if done:
            return Act(at, "eviction")
        case "delete", "pods", None if done and target["namespace"] == "default":
            return Act(at, "pod deleted")
    return None
