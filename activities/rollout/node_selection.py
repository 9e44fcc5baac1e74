"""Looking at pods and budgets, so that a stage starts the nodes whose drains can proceed."""

import asyncio
import time
from collections.abc import Collection
from datetime import timedelta
from typing import cast

from temporalio import activity

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.rollout.engine import Engine, keep
from slipway_operator.activities.rollout.node.agents import NODE_PRESENCE
from slipway_operator.activities.rollout.node.drain import pods_on
from slipway_operator.activities.rollout.node.run import now
from slipway_operator.activities.rollout.payloads import BudgetsCall, ChoiceCall, ShowCall
from slipway_operator.activities.rollout.plan.endless_drains import LIVE_PODS
from slipway_operator.activities.rollout.status import StatusActivities
from slipway_operator.core.kinds import BUDGET, POD
from slipway_operator.core.overview import milestone
from slipway_operator.core.policy import Policy
from slipway_operator.core.workloads import Budget, Choice, Evictions, Load, choose
from slipway_operator.kube.waits import Subject

BUDGETS = Subject(BUDGET, mark=Budget.of)
_AT_ONCE = 10
_OLD = 60.0
"""Seconds after which a node's pods are read again: when it is chosen, or when the chosen one will have to wait."""
_LONGEST_WAIT = timedelta(minutes=5)


class _Survey:
    """What draining each of a page's nodes would cost, as of when its pods were last read.

    A watch on every pod would be simpler, and would not fit into the worker on a large cluster.
    """

    def __init__(self) -> None:
        self.loads: dict[str, Load] = {}
        self._read_at: dict[str, float] = {}

    def note(self, loads: dict[str, Load]) -> None:
        self.loads |= loads
        self._read_at |= dict.fromkeys(loads, time.monotonic())

    def keep_only(self, nodes: Collection[str]) -> None:
        self.loads = {node: self.loads[node] for node in nodes if node in self.loads}
        self._read_at = {node: self._read_at[node] for node in self.loads}

    def outdated(self, nodes: Collection[str]) -> set[str]:
        return {node for node in nodes if time.monotonic() - self._read_at[node] > _OLD}


class ChoiceActivities:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._surveys: dict[tuple[str, int], _Survey] = {}

    @activity.defn(name="choose-nodes")
    async def choose_nodes(self, call: ChoiceCall) -> Choice:
        choice = await self._choose(call)
        if call.tally and (overview := call.tally.after(choice)):
            rows = [milestone(call.tally.shown, overview)]
            news = ShowCall(owner=call.owner, overview=overview.but(events=[]), rows=rows)
            await StatusActivities(self._engine).show(news)
        return choice

    async def _choose(self, call: ChoiceCall) -> Choice:
        plan = await self._engine.plan_to_work_by(call.owner)
        if plan is None:
            return choose(call.pending, [], call.room, dict.fromkeys(call.pending, Load()), {}, call.line)
        cluster = await self._engine.context.cluster(plan.cluster)
        key = call.owner.uid, call.stage
        survey = self._surveys.get(key) or keep(self._surveys, key, _Survey(), most=16)
        everyone = [*call.pending, *call.in_flight]
        survey.keep_only(everyone)
        loads = survey.loads
        budgets = dict(await _budgets(cluster))
        seen = {node for node in everyone if node not in loads}
        survey.note(await _read_loads(cluster, seen, call.policy, budgets))
        draining = {node for node in call.in_flight if loads[node].needs and call.room}
        checked: set[str] = set()
        while True:
            choice = choose(call.pending, call.in_flight, call.room, loads, budgets, call.line)
            # A budget must not be counted on from old pods. Where there is none, the pods only set the order.
            doubtful = draining | (set(choice.nodes) if budgets else survey.outdated(choice.nodes))
            doubtful |= survey.outdated(call.pending) if choice.reluctant else set()
            survey.note(await _read_loads(cluster, doubtful - seen, call.policy, budgets))
            # An eviction lowers its budget before it touches its pod. Read in this order, none is missed.
            relied_on = {name for node in choice.nodes for name in loads[node].needs} & budgets.keys() - checked
            await asyncio.gather(*(_read_budget(cluster, name, budgets) for name in relied_on))
            if doubtful <= seen and not relied_on:
                return choice
            seen |= doubtful
            checked |= relied_on

    @activity.defn(name="await-budgets")
    async def await_budgets(self, call: BudgetsCall) -> None:
        """Return when one of them allows more than it did or is gone, and in any case after a while."""
        cluster = await self._engine.context.cluster(call.cluster)
        least = dict(call.allowed)

        async def relaxed() -> bool:
            budgets = await _budgets(cluster)
            if any(name not in budgets or budgets[name].allowed > allowed for name, allowed in least.items()):
                return True
            least.update({name: budgets[name].allowed for name in least})
            return False

        await cluster.waits.until(relaxed, BUDGETS, deadline=now() + _LONGEST_WAIT)


async def _budgets(cluster: Cluster) -> dict[str, Budget]:
    return cast(dict[str, Budget], await cluster.waits.marks(BUDGETS))


async def _read_budget(cluster: Cluster, name: str, budgets: dict[str, Budget]) -> None:
    namespace, _, own_name = name.partition("/")
    if found := await cluster.kube.get(BUDGET, own_name, namespace):
        budgets[name] = Budget.of(found)
    else:
        del budgets[name]


async def _read_loads(
    cluster: Cluster, nodes: Collection[str], policy: Policy, budgets: dict[str, Budget]
) -> dict[str, Load]:
    if not nodes:
        return {}
    loads = dict.fromkeys(nodes, Load())
    evictions = Evictions(policy, budgets, now())
    room = asyncio.Semaphore(_AT_ONCE)

    async def read(fields: str) -> None:
        async with room:
            async for pod in cluster.kube.each(POD, fields=fields):
                if (node := pod["spec"]["nodeName"]) in loads and (eviction := evictions.of(pod)):
                    loads[node] = loads[node].adding(pod, eviction)

    much_of_the_cluster = len(nodes) > max(_AT_ONCE, len(await cluster.waits.marks(NODE_PRESENCE)) // 4)
    await asyncio.gather(*map(read, [LIVE_PODS] if much_of_the_cluster else [pods_on(node).fields for node in nodes]))
    return loads
