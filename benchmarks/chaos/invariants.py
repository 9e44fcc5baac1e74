"""What must hold after any run beside the safety rules, judged from the lab's records and the cluster alone."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from slipway_operator.core.nodes import is_cordoned
from slipway_operator.core.objects import annotations_of, dig, labels_of, name_of, timestamp
from slipway_operator.core.versions import Version
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.records import Moment


def broken_limits(moments: Sequence[Moment], width: int) -> list[str]:
    down: set[str] = set()
    problems = []
    for moment in moments:
        if moment.event in ("cordon", "uncordon"):
            down = down | {moment.node} if moment.event == "cordon" else down - {moment.node}
            if len(down) > width or sum(node.startswith("cp-") for node in down) > 1:
                problems.append(f"too many nodes were down at once: {sorted(down)}")
    return problems


def broken_order(moments: Sequence[Moment], control_planes: Sequence[str], first: str) -> list[str]:
    servers = dict.fromkeys(control_planes, Version.parse(first))
    problems = []
    for moment in moments:
        if moment.event == "api-server":
            servers[moment.node] = Version.parse(moment.version)
        elif moment.event == "kubelet" and Version.parse(moment.version) > min(servers.values()):
            problems.append(f"{moment.node}'s kubelet reached {moment.version} before every API server had")
    return problems


def failed_workflows(lab: Lab, since: float) -> list[str]:
    """Adoption hides a workflow that failed, at the price of a pause that nobody asked for."""
    query = f"ExecutionStatus='Failed' AND StartTime>'{timestamp(datetime.fromtimestamp(since, UTC))}'"
    listed = lab.run("temporal", "workflow", "list", "--query", query, "--output", "json")
    return [f"the workflow {each['execution']['workflowId']} failed" for each in json.loads(listed.stdout)]


def leftovers(lab: Lab) -> list[str]:
    problems = [
        f"{kind} {name_of(obj)} is left"
        for kind in ("Lease", "DaemonSet", "NodeTask")
        for obj in lab.list(kind, "slipway-system")
    ]
    for node in lab.list("Node"):
        keys = [
            *labels_of(node),
            *annotations_of(node),
            *(taint["key"] for taint in dig(node, "spec", "taints", default=[])),
        ]
        ours = [key for key in keys if "slipway.dev/" in key and not key.startswith("lab.")]
        problems += [f"{name_of(node)} keeps {key}" for key in ours]
        problems += [f"{name_of(node)} is cordoned"] if is_cordoned(node) else []
    return problems
