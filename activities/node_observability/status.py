"""From a snapshot to what the resource says of itself. The same snapshot always gives the same words."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from slipway_operator.activities.node_observability.models import (
    CONFIG_NAME,
    POOL_NAME,
    WORKER,
    Pool,
    PoolNode,
    pool_of,
    spec_of,
)
from slipway_operator.activities.node_observability.plan import Goal, Snapshot
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import changes, is_true, timestamp, with_conditions
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import PREFIX, Event, Phase, Summary, new_condition
from slipway_operator.core.text import count, format_duration, gist, some

_MOST_PROBLEMS = 5
_BUILT_IN = f"OpenShift's own config keeps CRI-O profiling on for every node of pool {WORKER}."


class Reason(StrEnum):
    """The reason of the Ready condition."""

    READY = "Ready"
    DISABLED = "Disabled"
    PROGRESSING = "Progressing"
    FAILED = "Failed"
    INVALID = "Invalid"
    CANCELLED = "Cancelled"


class ProfilingReport(Model):
    goal: Goal
    reason: Reason
    text: str
    generation: int = 0
    problems: list[str] = []
    """What only a person can put right."""
    paused: bool = False
    waiting_for: str = ""
    done: int = 0
    total: int = 0

    @property
    def final(self) -> bool:
        return self.reason not in (Reason.PROGRESSING, Reason.FAILED)

    @property
    def message(self) -> str:
        return "\n".join([*self.problems, self.text])

    def stalled(self, after: timedelta) -> Self:
        problem = (
            f"No progress for {format_duration(after)} while waiting for {self.waiting_for}.\n"
            "Slipway keeps waiting. Look at: kubectl get machineconfigpools,nodes"
        )
        return self.but(reason=Reason.FAILED, problems=[problem])

    def summary(self) -> Summary:
        if self.reason == Reason.CANCELLED:
            phase = Phase.CANCELLED
        elif self.goal == Goal.DELETE:
            phase = Phase.DELETING
        elif self.reason == Reason.PROGRESSING:
            phase = Phase.PAUSED if self.paused else Phase.RUNNING if self.goal.acts else Phase.PENDING
        else:
            phase = Phase.FAILED if self.reason in (Reason.FAILED, Reason.INVALID) else Phase.SUCCEEDED
        return Summary(
            phase=phase,
            message=self.message,
            waiting_for=self.waiting_for,
            done=self.done,
            total=self.total,
            settled=self.final and self.goal != Goal.DELETE,
        )

    def events(self, occasion: str) -> list[Event]:
        warning = bool(self.problems) or self.reason == Reason.INVALID
        source = "node-observability-operator"
        return [
            Event(reason="ConfigUpdate", message=message, warning=warning, source=source, occasion=occasion)
            for message in ([self.text] if self.final else self.problems)
        ]

    def status_patch(self, obj: Json, now: datetime) -> Json:
        """Empty when the conditions already say this."""
        if self.goal == Goal.ENABLE and self.total:
            why = "Enabled"
            text = f"CRI-O profiling is configured for {count(self.total, 'node')}."
        elif self.reason == Reason.READY:
            why = "Enabled"
            text = _BUILT_IN
        elif self.goal in (Goal.DISABLE, Goal.DELETE):
            why = "Disabled"
            text = "This resource configures CRI-O profiling for no node."
        else:
            why = self.reason.value
            text = gist(self.text)
        generation = self.generation or obj["metadata"]["generation"]
        wanted = [
            new_condition("DebugEnabled", why == "Enabled", why, text, generation),
            new_condition("Ready", self.reason == Reason.READY, self.reason.value, self.message, generation),
        ]
        if not self.goal.acts and is_true(obj, "DebugEnabled"):
            del wanted[0]  # A refused edit changes no node, so profiling is still on.
        status = {"conditions": with_conditions(obj, wanted, now)}
        return {"status": status | {"lastReconcile": timestamp(now)}} if changes(obj, {"status": status}) else {}


def cancellation(owner: Ref) -> ProfilingReport:
    text = (
        "Cancelled in Temporal. Slipway changes nothing more, and every label stays as it is.\n"
        "The Machine Config Operator still updates the nodes that have changed pool; pause the pool to hold it.\n"
        f"Pool {POOL_NAME} is no longer paused or resumed with pool {WORKER}.\n"
        f"To go on, edit the spec, or run: kubectl annotate --overwrite {owner} {PREFIX}retry=$(date +%s)"
    )
    return ProfilingReport(goal=Goal.REFUSE, reason=Reason.CANCELLED, text=text)


def assess(snapshot: Snapshot) -> ProfilingReport:
    if snapshot.goal == Goal.REFUSE:
        report = ProfilingReport(goal=snapshot.goal, reason=Reason.INVALID, text=snapshot.refusal)
    elif snapshot.goal == Goal.AWAIT_OPERATOR:
        text = f"This cluster has no MachineConfigPool {WORKER}. Profiling needs OpenShift's Machine Config Operator."
        report = ProfilingReport(
            goal=snapshot.goal, reason=Reason.PROGRESSING, text=text, waiting_for="the operator's pools"
        )
    else:
        report = _enabling(snapshot) if snapshot.goal == Goal.ENABLE else _disabling(snapshot)
    return report.but(generation=snapshot.resource.get("metadata", {}).get("generation", 0))


def _enabling(snapshot: Snapshot) -> ProfilingReport:
    pool = snapshot.pools.get(POOL_NAME)
    members = [node for node in snapshot.nodes if node.name in snapshot.wanted]
    target = pool.target if pool and pool.has_rendered(CONFIG_NAME) else ""
    # A paused pool's nodes may run an earlier config of that pool, which is as good if it has the setting.
    paused = bool(pool and pool.paused)
    good = snapshot.with_setting | {target} if paused else {target}
    behind = [node for node in members if not (node.current in good and node.runs(node.current) and node.ready)]
    is_confirmed = not behind and (paused or not members or (pool and pool.confirms(members)))
    lacking = _lacking(snapshot)
    done = len(members) - len(behind)
    total = len(members) + len(lacking)
    if lacking:
        text = f"Pool {WORKER} is to turn CRI-O profiling on by itself, and has not yet updated {_names(lacking)}."
        report = _in_progress(snapshot, text, behind + lacking + snapshot.leaving, snapshot.pools[WORKER])
    elif snapshot.leaving or not is_confirmed:
        progress = f"Enabling CRI-O profiling: {done} of {count(total, 'node')} done."
        text = progress if members or snapshot.built_in else "spec.nodeSelector matches no node that can profile."
        text += f"\nReleasing {_names(snapshot.leaving)}." if snapshot.leaving else ""
        report = _in_progress(
            snapshot, text + _left_out(snapshot), behind + snapshot.leaving, pool if members else None
        )
    elif members:
        text = f"CRI-O profiling is on for {count(total, 'node')}: {some(snapshot.wanted)}."
        report = ProfilingReport(goal=snapshot.goal, reason=Reason.READY, text=text + _left_out(snapshot))
    elif snapshot.built_in:
        text = f"No node was moved: {_BUILT_IN}{_kept(snapshot)}"
        report = ProfilingReport(goal=snapshot.goal, reason=Reason.READY, text=text)
    else:
        selector = str(LabelSelector(match_labels=spec_of(snapshot.resource).node_selector)) or "{}"
        text = (
            f"spec.nodeSelector {selector} matches no node{f' of pool {WORKER}' if snapshot.selected else ''}."
            f"{_left_out(snapshot)}\nCorrect it or label a node. Profiling starts when one matches."
        )
        report = ProfilingReport(goal=snapshot.goal, reason=Reason.INVALID, text=text)
    return report.but(done=done, total=total)


def _lacking(snapshot: Snapshot) -> list[PoolNode]:
    """Selected nodes that stay in the worker pool for its own setting, and do not run that yet."""
    staying = {name for name, pool in snapshot.selected.items() if pool == WORKER} - snapshot.wanted
    nodes = [node for node in snapshot.nodes if node.name in staying and node not in snapshot.leaving]
    return [node for node in nodes if node.current not in snapshot.with_setting]


def _names(nodes: list[PoolNode]) -> str:
    return some(node.name for node in nodes)


def _left_out(snapshot: Snapshot) -> str:
    if snapshot.built_in:
        return f"\nNo other node is moved: {_BUILT_IN}{_kept(snapshot)}"
    homes = defaultdict(list)
    for name, pool in snapshot.selected.items():
        if pool != WORKER:
            homes[f"in pool {pool}" if pool else "managed by no pool"].append(name)
    return "".join(f"\nLeft out, {where}: {some(names)}." for where, names in sorted(homes.items())) + _kept(snapshot)


def _kept(snapshot: Snapshot) -> str:
    return f"\nLabelled by upstream, and kept until the spec changes: {some(snapshot.kept)}." if snapshot.kept else ""


def _disabling(snapshot: Snapshot) -> ProfilingReport:
    pool = snapshot.pools.get(POOL_NAME)
    text = "Disabling CRI-O profiling."
    if snapshot.goal == Goal.DELETE and pool:
        text += f" MachineConfigPool {POOL_NAME} goes once no node uses its config."
    # Only the nodes that come back matter. The worker pool as a whole may be paused or have a cordoned node for ever.
    if snapshot.returning:
        return _in_progress(snapshot, text, snapshot.returning, snapshot.pools.get(WORKER))
    if pool and snapshot.is_emptying and not pool.is_still:
        waiting_for = f"the Machine Config Operator to finish its sync of pool {POOL_NAME}"
        return ProfilingReport(goal=snapshot.goal, reason=Reason.PROGRESSING, text=text, waiting_for=waiting_for)
    text = (
        f"No node is in pool {POOL_NAME}. {_BUILT_IN}" if snapshot.built_in else "CRI-O profiling is off on every node."
    )
    return ProfilingReport(goal=snapshot.goal, reason=Reason.DISABLED, text=text)


def _in_progress(snapshot: Snapshot, text: str, behind: list[PoolNode], awaited: Pool | None) -> ProfilingReport:
    homes = defaultdict(list)
    for node in behind:
        homes[pool_of(node, snapshot.pools.values())].append(node.name)
    involved = [pool for name, pool in sorted(snapshot.pools.items()) if name in homes or pool is awaited]
    blockers = []
    for pool in involved:
        found, advice = _blockers(pool, snapshot.members(pool.name), homes.get(pool.name, []))
        blockers += found
        text += advice
    concerned = behind + [node for node in blockers if node not in behind]
    failures = [*_vanished(snapshot), *_degraded(snapshot, concerned, involved)]
    if "" in homes:
        failures.append(
            f"No pool manages {some(homes[''])}, so nothing moves it. Give it the role of exactly one pool."
        )
    held: dict[str, list[str]] = defaultdict(list)
    for pool in involved:
        if pool.paused and pool.name in homes:
            held[WORKER if pool.paused_by_slipway else pool.name] += homes[pool.name]
    pauses = [
        f"MachineConfigPool {name} is paused, which holds up {some(names)}.\nTo go on: "
        f"""kubectl patch machineconfigpool {name} --type merge -p '{{"spec":{{"paused":false}}}}'"""
        for name, names in held.items()
    ]
    if len(failures) > _MOST_PROBLEMS:
        failures[_MOST_PROBLEMS:] = [f"And {len(failures) - _MOST_PROBLEMS} more."]
    name = awaited.name if awaited else POOL_NAME
    if awaited and not awaited.target:
        waiting_for = f"pool {name} to render its config"
    elif behind:
        waiting_for = some(_doing(node) for node in blockers or behind)
    else:
        waiting_for = f"the status of pool {name} to agree with its nodes"
    return ProfilingReport(
        goal=snapshot.goal,
        reason=Reason.FAILED if failures else Reason.PROGRESSING,
        text=text,
        problems=failures + pauses,
        paused=bool(pauses),
        waiting_for=waiting_for,
    )


def _blockers(pool: Pool, members: list[PoolNode], behind: list[str]) -> tuple[list[PoolNode], str]:
    """The unavailable nodes that keep the pool from starting on any of those `behind`, and what to do about them."""
    waiting = [node for node in members if node.name in behind]
    if pool.paused or not waiting or any(node.desired == pool.target or node.state == "Working" for node in waiting):
        return [], ""
    unavailable = [node for node in members if not node.available]
    most = pool.max_unavailable(len(members))
    if any(node.available for node in waiting):
        blockers = unavailable if len(unavailable) >= most else []
        rule = (
            f"Pool {pool.name} starts on no node while it has {len(unavailable)} unavailable (maxUnavailable {most})."
        )
    else:
        blockers = waiting
        rule = f"Pool {pool.name} does not start on a node that is unavailable."
    cordoned = sorted(node.name for node in blockers if "cordoned" in node.hindrance and node.state == "Done")
    command = f" To go on: kubectl uncordon {' '.join(cordoned[:_MOST_PROBLEMS])}" if cordoned else ""
    return blockers, f"\n{rule}{command}" if blockers else ""


def _doing(node: PoolNode) -> str:
    why = "updating" if node.state == "Working" else node.hindrance if node.ready else "not Ready"
    return f"{node.name} ({why})" if why else node.name


def _vanished(snapshot: Snapshot) -> Iterator[str]:
    users = defaultdict(list)
    for node in snapshot.nodes:
        for config in node.configs_from(POOL_NAME) - snapshot.configs.keys():
            users[config].append(node.name)
    for config, names in sorted(users.items()):
        yield (
            f"MachineConfig {config} is gone, but is the current or desired config of {some(names)}.\n"
            "Create it again, without owner references. A node that runs it has a copy in "
            "/etc/machine-config-daemon/currentconfig."
        )


def _degraded(snapshot: Snapshot, behind: list[PoolNode], pools: list[Pool]) -> Iterator[str]:
    for pool in pools:
        if pool.render_failure:
            yield f"MachineConfigPool {pool.name} cannot render its config: {pool.render_failure[:300]}"
    for node in sorted(behind, key=lambda node: node.name):
        if node.degraded:
            home = pool_of(node, snapshot.pools.values()) or "none"
            yield f"{node.name} is degraded in pool {home}: {node.reason[:300] or 'no reason given'}"
