"""What a plan will cost the workloads as they stand: its drains, the pods that move, block or lose their work."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime

from slipway_operator.activities.rollout.plan.placement import Occupancy
from slipway_operator.core.model import Json
from slipway_operator.core.objects import full_name, is_deleting, is_true, labels_of
from slipway_operator.core.plan import Forecast, Plan
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.text import count, some
from slipway_operator.core.workloads import Budget, Eviction, Evictions

_MOST_LISTED = 100
_MOST_WARNED = 5


class Forecaster:
    """It takes the pods one at a time, since a large cluster's would not fit into memory together."""

    def __init__(self, plan: Plan, budgets: Mapping[str, Budget], now: datetime) -> None:
        self._budgets = budgets
        self._evictions = Evictions(plan.policy, budgets, now)
        self._drains = Counter(node for stage in plan.stages for node in stage.nodes * stage.drain_count)
        self._pods = self._moves = 0
        self._blocking: list[str] = []
        self._awaited: list[str] = []
        self._jobs: set[str] = set()
        self._plan = plan
        self._spending: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._endless: list[str] = []
        self.occupancy = Occupancy()

    def add(self, pod: Json) -> None:
        node = pod["spec"]["nodeName"]
        if self._budgets and not is_deleting(pod):
            self.occupancy.add(pod, node)
        if node not in self._drains or (eviction := self._evictions.of(pod)) is None:
            return
        if budget := self._spent(pod, eviction):
            self._spending[node][budget] += 1
        if obstacle := self._obstacle(pod, eviction):
            leaves_by_itself = eviction.verdict.action == "wait" or self._is_left_to_finish(pod, eviction)
            (self._awaited if leaves_by_itself else self._blocking).append(f"{full_name(pod)} on {node} {obstacle}")
        if eviction.verdict.action == "evict":
            self._pods += 1
            self._moves += self._drains[node]
            self._jobs |= {eviction.job} - {""}

    def suspects(self) -> Iterator[tuple[set[str], list[str]]]:
        """Nodes that will be cordoned together, and the budgets that empty them only if replacements come up."""
        stages = self._plan.stages
        ends = (end for end, stage in enumerate(stages, 1) if stage.leaves_drained)
        together = [self._plan.but(stages=stages[:end]).left_cordoned() for end in ends]
        alone = sorted(self._spending.keys() - set().union(*together))
        for closed in (*({node} for node in alone), *together):
            if len(self._endless) >= _MOST_LISTED:  # Each one takes a search of every node.
                return
            spent = Counter[str]()
            for node in closed:
                spent.update(self._spending[node])
            if budgets := sorted(name for name, pods in spent.items() if pods > self._budgets[name].allowed):
                yield closed, budgets

    def budget_spent_by(self, pod: Json) -> str:
        eviction = self._evictions.of(pod)
        return self._spent(pod, eviction) if eviction else ""

    def judge(self, closed: Collection[str], budget: str, stranded: int, reasons: Collection[str]) -> None:
        """As many pods as the budget allows may stay pending, since they come back after the uncordon."""
        if stranded > (allowed := self._budgets[budget].allowed):
            self._endless.append(
                f"{some(closed)}: PodDisruptionBudget {budget} allows {count(allowed, 'disruption')}, "
                f"but {stranded} of its pods there can be replaced nowhere else ({some(reasons)})"
            )

    def forecast(self) -> Forecast:
        return Forecast(
            drains=self._drains.total(),
            nodes=len(self._drains),
            pods=self._pods,
            moves=self._moves,
            blocking=sorted([*self._blocking, *self._awaited])[:_MOST_LISTED],
            jobs=sorted(self._jobs)[:_MOST_LISTED],
            endless=sorted(self._endless)[:_MOST_LISTED],
        )

    def blockers(self) -> list[str]:
        endless = _listing(
            "These drains can never finish. Give the pods another node to run on, or relax the budget:", self._endless
        )
        return [*endless, *_listing(f"{count(len(self._blocking), 'pod')} will block a drain:", self._blocking)]

    def risks(self) -> list[str]:
        awaited = _listing(f"Drains will wait for {count(len(self._awaited), 'pod')} to end:", self._awaited)
        jobs = (
            f"Drains will kill running pods of {count(len(self._jobs), 'Job')}: {some(self._jobs)}. "
            "To let them finish, select their pods with --wait-for-pods."
        )
        return [*awaited, *([jobs] if self._jobs else [])]

    def _is_left_to_finish(self, pod: Json, eviction: Eviction) -> bool:
        chosen = self._plan.policy.wait_for_pods
        is_chosen = chosen and LabelSelector.parse(chosen).matches(labels_of(pod))
        return bool(is_chosen or eviction.job) and eviction.verdict.action == "refuse"

    def _spent(self, pod: Json, eviction: Eviction) -> str:
        """The budget that the pod's eviction takes a disruption from. One that has none left is named as blocking."""
        left_to_finish = eviction.job and eviction.verdict.action == "refuse"
        if left_to_finish or len(eviction.budgets) != 1 or not is_true(pod, "Ready"):
            return ""
        return eviction.budgets[0] if self._budgets[eviction.budgets[0]].allowed else ""

    def _obstacle(self, pod: Json, eviction: Eviction) -> str:
        if eviction.verdict.reason or not eviction.budgets:
            return eviction.verdict.reason
        if len(eviction.budgets) > 1:
            return f"is covered by several PodDisruptionBudgets ({', '.join(eviction.budgets)}). Keep one"
        budget = self._budgets[eviction.budgets[0]]
        held = f"is held by PodDisruptionBudget {eviction.budgets[0]}"
        if budget.allowed or not is_true(pod, "Ready"):
            return ""
        if budget.capacity:
            return f"{held} until more of its pods are healthy"
        return f"{held}, which allows no disruption. Unless its operator lifts it after the cordon, relax it"


def _listing(heading: str, entries: Collection[str]) -> list[str]:
    """One warning, or none if there are no entries."""
    lines = [f"  {line}." for line in sorted(entries)[:_MOST_WARNED]]
    rest = len(entries) - len(lines)
    lines += [f"  and {rest} more. `-o json` lists up to {_MOST_LISTED}."] if rest else []
    return ["\n".join([heading, *lines])] if entries else []
