"""The checks that guard a node: that nothing still runs on it, that its agent does, and that etcd can spare it."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from secrets import randbelow

from slipway_operator.activities.rollout.health import quorum
from slipway_operator.activities.rollout.health.quorum import ControlPlanes
from slipway_operator.activities.rollout.node.agents import Task
from slipway_operator.activities.rollout.node.run import MAY_STILL_RUN, NodeRun, WaitReason
from slipway_operator.activities.rollout.node.tasks import UNCLAIMED, TaskRun, check_idle
from slipway_operator.activities.rollout.plan.warnings import read_control_planes
from slipway_operator.core.etcd import CheckEtcd, Member, ailing
from slipway_operator.core.health import NodeBaseline
from slipway_operator.core.kinds import NODE, POD
from slipway_operator.core.model import Json
from slipway_operator.core.node_task import UNKNOWN_ACTION, NodeTaskSpec, task_status
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL
from slipway_operator.core.objects import digest, is_true
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Outcome
from slipway_operator.kube.waits import Subject

_POLL = 5.0
POLL = 2.0
"""Seconds between two questions to a driver about what it still runs. There is no watch on that."""


async def await_members(run: NodeRun, planes: ControlPlanes, *, returning: bool = False) -> Outcome:
    """Before a control plane is disturbed, all members but its own must be healthy. Afterwards, its own must be.

    A member that is not known to be on a control plane may be this one's or another's, so it counts both times.
    """
    excused = planes.nodes.keys() - {run.node} if returning else {run.node}

    async def observe() -> WaitReason | Outcome:
        members = await _ask(run)
        if isinstance(members, Outcome):
            return members
        unwell = {
            name: why
            for name, why in ailing(members, planes.nodes).items()
            if name not in excused and not await run.overridden("control-plane", name, f"its etcd is unwell ({why})")
        }
        if not unwell:
            return Outcome()
        return WaitReason(
            f"the external etcd to be healthy: {'; '.join(f'{name}: {why}' for name, why in unwell.items())}",
            blocking=not returning,
            advice=f"Repair that. Or, to risk etcd's quorum, run: {run.how_to_override('control-plane', *unwell)}",
        )

    return await run.wait(observe, limit=lambda policy: policy.ready_timeout, poll=_POLL)


async def _ask(run: NodeRun) -> list[Member] | Outcome:
    uid = run.plan.owner.uid
    waits = run.waits
    outcome = UNCLAIMED
    run.unanswered = "the agent to check the external etcd"
    while outcome is UNCLAIMED:
        # Each question is a new task of one step, so that the node's log has one entry for all of them.
        step = f"{uid}-{CheckEtcd.name}-{digest(run.node, 10)}"
        attempt = 1 + randbelow(10**9)
        spec = NodeTaskSpec(node_name=run.node, action=CheckEtcd.name, step=step, attempt=attempt, concurrent=True)
        task = Task(run.agents, spec)
        outcome = await TaskRun(run, task, CheckEtcd().describe(), starts_nothing=True).perform()
    run.unanswered = ""
    run.waits = waits  # Waiting for this answer is no obstacle, and must not make every check start over.
    if not task.status.ended:
        return outcome
    await run.cluster.kube.delete(task.ref)
    if outcome.result == "done":
        return [Member.model_validate(each) for each in outcome.data.get("members", [])]
    # A rollout keeps the agents that it began with, and those of an earlier release cannot ask.
    return [] if outcome.message.startswith(UNKNOWN_ACTION) else [Member(ailment=outcome.message)]


def _readiness(node: Json) -> object:
    return is_true(node, "Ready")


CONTROL_PLANES = (
    Subject(NODE, labels=CONTROL_PLANE_LABEL, mark=_readiness),
    Subject(POD, quorum.NAMESPACE, labels=quorum.PODS),
)


async def await_idle(run: NodeRun) -> Outcome:
    """Wait until nothing of ours runs on the node. It costs nothing where every command was seen to end."""
    if not (run.node_state.busy or run.node_state.attempt > 1) or run.stage.non_disruptive:
        return Outcome()
    owner = run.plan.owner

    async def observe() -> WaitReason | Outcome:
        what = await run.engine.driver(owner).running_on(owner, run.cluster, run.node)
        if not what or await run.read_node() is None or await run.overridden("command", run.node, MAY_STILL_RUN):
            return Outcome()
        return WaitReason(what, True, f"If it never will, run: {run.how_to_override('command', run.node)}")

    outcome = await run.wait(observe, limit=lambda policy: policy.command_timeout, poll=POLL)
    if outcome.result == "done" and run.node in run.plan.agent_nodes:
        outcome = await _ask_journal(run)
    if outcome.result == "done":
        run.set_busy(False)
    return outcome


async def _ask_journal(run: NodeRun) -> Outcome:
    if not run.node_state.busy:  # A record that 0.1.0 wrote does not say whether its node is busy.
        run.set_busy(any(task_status(task).phase == "Running" for task in await run.agents.list_tasks(run.node)))
    while (
        run.node_state.busy and await run.read_node() and not await run.overridden("command", run.node, MAY_STILL_RUN)
    ):
        if (outcome := await check_idle(run)) is not UNCLAIMED:
            return outcome
    return Outcome()


async def await_agent(run: NodeRun) -> Outcome:
    while not await run.overridden("agent", run.node, "its agent is not known to run"):
        if (outcome := await check_idle(run)) is not UNCLAIMED:
            return outcome
    return Outcome()


async def await_quorum(run: NodeRun) -> Outcome:
    if not _is_control_plane(run):
        return Outcome()
    outcome, planes = await _await_planes(run, partial(_ailing_others, run))
    # A node that is drained for lack of room has no agent yet. Its next step asks, and a drain harms no member.
    agentless = f"agent/{run.node}" in run.policy.override and run.stage.steps[run.node_state.step].cordons
    if outcome.result != "done" or not _has_etcd_to_ask(run, planes) or agentless:
        return outcome
    if (outcome := await await_members(run, planes)).result != "done":
        return outcome
    # The agent may have taken long to answer, so the control planes are looked at again.
    return (await _await_planes(run, partial(_ailing_others, run)))[0]


async def other_control_planes(run: NodeRun) -> WaitReason | None:
    """Why this control plane may not be disturbed now, as far as the API server shows."""
    return await _ailing_others(run, await read_control_planes(run.cluster.kube)) if _is_control_plane(run) else None


async def _ailing_others(run: NodeRun, planes: ControlPlanes) -> WaitReason | None:
    planned = (name for name, node in run.plan.nodes.items() if node.control_plane)
    ailing = {name: "has left the cluster" for name in planned if name not in {*planes.nodes, run.node}}
    ailing |= planes.ailing(but=run.node)
    ailing = {
        name: why for name, why in ailing.items() if not await run.overridden("control-plane", name, f"{name} {why}")
    }
    if not ailing:
        return None
    return WaitReason(
        f"the other control planes to be healthy: {', '.join(f'{name} {why}' for name, why in ailing.items())}",
        blocking=True,
        advice=f"Repair that. Or, to risk etcd's quorum, run: {run.how_to_override('control-plane', *ailing)}",
    )


async def own_control_plane(run: NodeRun, before: NodeBaseline | None) -> str:
    """What this node's control plane still lacks."""
    return await _lacking(run, await read_control_planes(run.cluster.kube), before) if _is_control_plane(run) else ""


async def _lacking(run: NodeRun, planes: ControlPlanes, before: NodeBaseline | None) -> str:
    why = planes.ailment(run.node, before) if run.node in planes.nodes else ""
    if not why or await run.overridden("control-plane", run.node, f"{run.node} {why}"):
        return ""
    return f"its control plane to be healthy (it {why})"


async def await_own_control_plane(run: NodeRun, before: NodeBaseline | None) -> Outcome:
    async def obstacle(planes: ControlPlanes) -> WaitReason | None:
        return WaitReason(lacking) if (lacking := await _lacking(run, planes, before)) else None

    if not _is_control_plane(run):
        return Outcome()
    outcome, planes = await _await_planes(run, obstacle)
    given_up = {f"command/{run.node}", f"control-plane/{run.node}"} & {*run.policy.override}
    if outcome.result != "done" or not _has_etcd_to_ask(run, planes) or given_up:
        return outcome
    return await await_members(run, planes, returning=True)


async def _await_planes(
    run: NodeRun, obstacle: Callable[[ControlPlanes], Awaitable[WaitReason | None]]
) -> tuple[Outcome, ControlPlanes]:
    """Also gives the control planes as they were last seen."""
    planes = ControlPlanes({}, {})

    async def observe() -> WaitReason | Outcome:
        nonlocal planes
        planes = await read_control_planes(run.cluster.kube)
        return await obstacle(planes) or Outcome()

    outcome = await run.wait(observe, *CONTROL_PLANES, limit=_ready_timeout)
    return outcome, planes


def _has_etcd_to_ask(run: NodeRun, planes: ControlPlanes) -> bool:
    return planes.has_external_etcd and run.node in run.plan.agent_nodes


def _is_control_plane(run: NodeRun) -> bool:
    return run.plan.nodes[run.node].control_plane and not run.stage.non_disruptive


def _ready_timeout(policy: Policy) -> timedelta:
    return policy.ready_timeout
