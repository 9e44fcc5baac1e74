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
from slipway_operator.core.objects import changes, condition_of, is_true, timestamp, with_conditions
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import PREFIX, Event, Phase, Summary, new_condition
from slipway_operator.core.text import count, first_line, format_duration, some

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
            text = first_line(self.text)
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
    behind = [node for node in members if not (node.runs(target) and node.ready)]
    done = len(members) - len(behind)
    total = len(members)
    if snapshot.leaving or (members and not (target and pool and pool.confirms(members))):
        progress = f"Enabling CRI-O profiling: {done} of {count(total, 'node')} done."
        text = progress if members or snapshot.built_in else "spec.nodeSelector matches no node that can profile."
        text += f"\nReleasing {some(node.name for node in snapshot.leaving)}." if snapshot.leaving else ""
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
    worker = snapshot.pools.get(WORKER)
    text = "Disabling CRI-O profiling."
    if snapshot.goal == Goal.DELETE and pool:
        text += f" MachineConfigPool {POOL_NAME} goes once no node uses its config."
    # Once the nodes have been seen back, later trouble in the worker pool is not this resource's to wait for.
    seen_back = condition_of(snapshot.resource, "Ready").get("reason") == Reason.DISABLED
    members = snapshot.members(WORKER)
    if worker and (snapshot.leaving or (pool and not seen_back)) and not worker.confirms(members):
        behind = [node for node in members if not (node.runs(worker.target) and node.ready)]
        return _in_progress(
            snapshot, text, list({node.name: node for node in snapshot.leaving + behind}.values()), worker
        )
    # While the pool still counts a node, the operator may not have seen its label go, and may yet send it the config.
    if snapshot.leaving or (pool and pool.count("machineCount")):
        return _in_progress(snapshot, text, snapshot.leaving, pool)
    text = (
        f"No node is in pool {POOL_NAME}. {_BUILT_IN}" if snapshot.built_in else "CRI-O profiling is off on every node."
    )
    return ProfilingReport(goal=snapshot.goal, reason=Reason.DISABLED, text=text)


def _in_progress(snapshot: Snapshot, text: str, behind: list[PoolNode], awaited: Pool | None) -> ProfilingReport:
    homes = defaultdict(list)
    for node in behind:
        homes[pool_of(node, snapshot.pools.values())].append(node.name)
    involved = [pool for name, pool in sorted(snapshot.pools.items()) if name in homes or pool is awaited]
    failures = [*_vanished(snapshot), *_degraded(snapshot, behind, involved)]
    if "" in homes:
        failures.append(
            f"No pool manages {some(homes[''])}, so nothing moves it. Give it the role of exactly one pool."
        )
    pauses = [
        f"MachineConfigPool {pool.name} is paused, which holds up {some(homes[pool.name])}.\nTo go on: "
        f"""kubectl patch machineconfigpool {pool.name} --type merge -p '{{"spec":{{"paused":false}}}}'"""
        for pool in involved
        if pool.paused and pool.name in homes
    ]
    if len(failures) > _MOST_PROBLEMS:
        failures[_MOST_PROBLEMS:] = [f"And {len(failures) - _MOST_PROBLEMS} more."]
    name = awaited.name if awaited else POOL_NAME
    if awaited and not awaited.target:
        waiting_for = f"pool {name} to render its config"
    elif behind:
        waiting_for = some(_doing(node) for node in behind)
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


def _doing(node: PoolNode) -> str:
    if node.state == "Working":
        return f"{node.name} (updating)"
    return node.name if node.ready else f"{node.name} (not Ready)"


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
