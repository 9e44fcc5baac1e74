"""Drains that would strand pods: those of a cluster's only node, and those of the Temporal that runs the rollout."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from slipway_operator.activities.rollout.plan.placement import may_run_on
from slipway_operator.core.drain import daemon_set_of, protection_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import DEPLOYMENT, NODE, POD, REPLICA_SET
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import RunCommand
from slipway_operator.core.nodes import is_down
from slipway_operator.core.objects import controller_of, dig, full_name, is_true, labels_of, name_of
from slipway_operator.core.plan import CANARY, CONTROL_PLANES, Blueprint, Plan, Stage, Wave
from slipway_operator.core.policy import Policy
from slipway_operator.core.steps import Drain, KeepPods, OnNode, Step, Uncordon
from slipway_operator.core.text import some

_MOST_NAMED = 100
LABEL = "slipway.dev/temporal"
"""On a pod: "true" counts it as part of Slipway's Temporal, and "false" leaves it out, whatever else it says."""
WAVE = "temporal"
SERVERS = (f"app.kubernetes.io/name=temporal,{LABEL}!=false", f"app.kubernetes.io/part-of=temporal,{LABEL}!=false")
DATABASES = (
    f"app.kubernetes.io/name in (postgresql,postgres,mysql,mariadb,cassandra),{LABEL}!=false",
    f"app in (postgresql,postgres,mysql,mariadb,cassandra),{LABEL}!=false",
    f"cnpg.io/podRole=instance,{LABEL}!=false",
)
"""These count only in a namespace that has a server."""


def may_keep_pods(plan: Blueprint, policy: Policy) -> bool:
    """Ask before hooks are added. A drain stays if a person's own steps, or the agent's pod, may need an empty node."""
    steps = [step for stage in plan.stages for step in stage.steps]
    own = plan.literal or any(isinstance(step, OnNode) and step.action == RunCommand.name for step in steps)
    makes_room = any(f"agent/{node}" in policy.override for node in plan.nodes)
    return len(plan.nodes) == 1 and any(step.cordons for step in steps) and not (own or makes_room)


def without_drains(plan: Plan, pods: Sequence[Json]) -> Plan:
    """`pods` are the node's. Each step keeps its place, by which an API finds its own command."""

    def changed(step: Step) -> Step:
        if isinstance(step, Drain):
            return KeepPods()
        return step.but(title="wait for the workloads") if isinstance(step, Uncordon) else step

    stages = [stage.but(steps=list(map(changed, stage.steps))) for stage in plan.stages]
    return plan.but(stages=stages, warnings=[_interruptions(plan, pods), *plan.warnings])


def awaited(pods: Iterable[Json], policy: Policy) -> dict[str, str]:
    """The protected pods that are left to finish, each with the reason. One that always restarts never would."""
    return {
        full_name(pod): reason
        for pod in pods
        if pod["spec"]["restartPolicy"] != "Always" and dig(pod, "status", "phase") not in ("Succeeded", "Failed")
        if (reason := protection_of(pod, policy))
    }


def _interruptions(plan: Plan, pods: Sequence[Json]) -> str:
    ((name, node),) = plan.nodes.items()
    lines = [f"{name} is the cluster's only node, so it is not drained, and its pods stay on it."]
    if node.control_plane:
        lines.append("The API server will be interrupted while it restarts.")
    if workloads := {_workload_of(pod) for pod in pods if labels_of(pod).get("tier") != "control-plane"}:
        lines.append(f"These may be interrupted, whatever their budgets say: {some(workloads, _MOST_NAMED)}.")
    lines += [f"The work waits, since {pod} {reason}." for pod, reason in sorted(awaited(pods, plan.policy).items())]
    return "\n  ".join(lines)


def _workload_of(pod: Json) -> str:
    owner = controller_of(pod)
    kind, name = (owner["kind"], owner["name"]) if owner and owner["kind"] != NODE.name else (POD.name, name_of(pod))
    if kind == REPLICA_SET.name and (revision := labels_of(pod).get("pod-template-hash")):
        kind = DEPLOYMENT.name
        name = name.removesuffix(f"-{revision}")
    return f"{kind} {pod['metadata']['namespace']}/{name}"


def with_carriers_last(stage: Stage, carriers: Collection[str], named_canaries: Collection[str]) -> Stage:
    """Control planes stay ahead of workers, and the first stays first, since an API may have given it a role."""
    if stage.non_disruptive:
        return stage
    workers = [node for wave in stage.waves if wave.name != CONTROL_PLANES for node in wave.nodes]
    others = [node for node in workers if node not in carriers]
    canaries = next((wave.nodes for wave in stage.waves if wave.name == CANARY), [])
    if not named_canaries:
        canaries = others[: len(canaries)] or canaries[:1]
    waves = []
    for wave in stage.waves:
        if wave.name == CONTROL_PLANES:
            nodes = [*wave.nodes[:1], *sorted(wave.nodes[1:], key=lambda node: node in carriers)]
        elif wave.name == CANARY:
            nodes = canaries
        else:
            nodes = [node for node in wave.nodes if node not in carriers and node not in canaries]
        waves.append(wave.but(nodes=nodes))
    waves.append(Wave(name=WAVE, nodes=[n for n in workers if n in carriers and n not in canaries], serial=True))
    return stage.but(waves=[wave for wave in waves if wave.nodes])


def refuse_stranding(
    plan: Plan, pods: Sequence[Json], nodes: Sequence[Json], volumes: Mapping[str, list[Json]]
) -> None:
    """Each drained pod needs a ready twin elsewhere, or another node that takes it. `volumes` are by pod."""
    drained = {node for stage in plan.stages if stage.drains for node in stage.nodes}
    for pod in pods:
        host = pod["spec"]["nodeName"]
        if host not in drained or daemon_set_of(pod):
            continue
        closed = plan.left_cordoned() | {host}
        owner = dig(controller_of(pod), "uid")
        twins = [each for each in pods if owner and dig(controller_of(each), "uid") == owner and is_true(each, "Ready")]
        if any(twin["spec"]["nodeName"] not in closed for twin in twins):
            continue
        open_nodes = (node for node in nodes if name_of(node) not in closed and not is_down(node))
        if owner and any(may_run_on(pod, node, volumes[full_name(pod)]) for node in open_nodes):
            continue
        why = (
            "no other ready node fits its selector, affinity, tolerations and volumes"
            if owner
            else "nothing would recreate it"
        )
        raise BadInput(
            f"Draining {host} would leave Temporal nowhere to run, and the rollout could never go on.\n"
            f"  Pod {full_name(pod)} has no ready replica elsewhere, and {why}.\n"
            f"Add a replica or a node for it, or exclude {host}. "
            f"If Slipway does not depend on that pod, label it {LABEL}=false."
        )
