"""A cluster's only node is not drained: its pods have nowhere to go, so evicting them would only stop them."""

from collections.abc import Iterable, Sequence

from resources.kinds import DEPLOYMENT, NODE, POD, REPLICA_SET
from resources.model import Json
from resources.objects import controller_of, dig, full_name, labels_of, name_of
from resources.rollout.actions import RunCommand
from resources.rollout.drain import protection_of
from resources.rollout.plan import Plan
from resources.rollout.policy import Policy
from resources.rollout.steps import Drain, KeepPods, OnNode, Step, Uncordon
from resources.text import some

_MOST_NAMED = 100


def may_keep_pods(plan: Plan) -> bool:
    """Ask before hooks are added. A drain stays if a person's own steps, or the agent's pod, may need an empty node."""
    steps = [step for stage in plan.stages for step in stage.steps]
    own = plan.literal or any(isinstance(step, OnNode) and step.action == RunCommand.name for step in steps)
    makes_room = any(f"agent/{node}" in plan.policy.override for node in plan.nodes)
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
        kind, name = DEPLOYMENT.name, name.removesuffix(f"-{revision}")
    return f"{kind} {pod['metadata']['namespace']}/{name}"
