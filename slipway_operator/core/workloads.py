"""Which nodes to drain next, by the pods on them and the disruptions that their budgets have left. It is pure."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Self

from slipway_operator.core.drain import Verdict, daemon_set_of, judge
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import controller_of, dig, is_true, labels_of
from slipway_operator.core.policy import Policy
from slipway_operator.core.selectors import LabelSelector


class Budget(NamedTuple):
    """A PodDisruptionBudget."""

    allowed: int
    """Disruptions, now."""
    capacity: int
    """Disruptions while all its pods are healthy."""
    pods: int
    selector: LabelSelector | None = None

    @classmethod
    def of(cls, budget: Json) -> Self:
        allowed, pods, desired = (
            dig(budget, "status", field, default=0)
            for field in ("disruptionsAllowed", "expectedPods", "desiredHealthy")
        )
        selector = dig(budget, "spec", "selector")
        parsed = None if selector is None else LabelSelector.model_validate(selector)
        return cls(allowed, max(allowed, pods - desired), pods, parsed)

    @property
    def awaits_a_cordon(self) -> bool:
        """It pins a single pod. Longhorn and CloudNativePG lift such a budget once they see its node cordoned."""
        return self.capacity == 0 and self.pods == 1


class Eviction(NamedTuple):
    """What a drain would meet in one pod."""

    verdict: Verdict
    budgets: list[str]
    job: str
    """The Job that would lose a running pod."""


class Evictions:
    """Foresees evictions under one policy and one set of budgets, which go by namespace/name."""

    def __init__(self, policy: Policy, budgets: Mapping[str, Budget], now: datetime) -> None:
        self._policy = policy
        self._now = now
        self._selectors: defaultdict[str, dict[str, LabelSelector]] = defaultdict(dict)
        for name, budget in budgets.items():
            if budget.selector:
                self._selectors[name.partition("/")[0]][name] = budget.selector

    def of(self, pod: Json) -> Eviction | None:
        """None for a pod that stays, has ended or is leaving already."""
        verdict = judge(pod, self._policy, {daemon_set_of(pod)} - {""}, self._now)
        if verdict.action in ("leave", "wait") or dig(pod, "status", "phase") in ("Succeeded", "Failed"):
            return None
        namespace = pod["metadata"]["namespace"]
        labels = labels_of(pod)
        controller = controller_of(pod) or {}
        budgets = sorted(name for name, selector in self._selectors[namespace].items() if selector.matches(labels))
        return Eviction(
            verdict, budgets, f"{namespace}/{controller['name']}" if controller.get("kind") == "Job" else ""
        )


class Load(NamedTuple):
    """What stands between one node and the end of its drain."""

    needs: Mapping[str, int] = {}
    """The disruptions that it takes from each budget."""
    protected: bool = False
    """It has a pod that the drain must leave to finish, or to a person."""
    jobs: bool = False

    def adding(self, pod: Json, eviction: Eviction) -> "Load":
        return Load(
            Counter(self.needs) + Counter(eviction.budgets if is_true(pod, "Ready") else ()),
            self.protected or eviction.verdict.action == "refuse" or len(eviction.budgets) > 1,
            self.jobs or bool(eviction.job),
        )


class Line(Model):
    """The nodes that are ahead of their place in the window, in a wave that prepares its nodes."""

    prepared: list[str] = []
    preparing: list[str] = []
    most: int
    """How many there should be."""

    @property
    def nodes(self) -> list[str]:
        return [*self.prepared, *self.preparing]


class Choice(Model):
    nodes: list[str] = []
    prepare: list[str] = []
    """Those to prepare, since they are likely to go next."""
    short: dict[str, int] = {}
    """If room is left: the budgets that keep other nodes from taking it, each with what it allows now."""
    reluctant: bool = False
    """Only nodes whose drains will have to wait are left."""


def choose(
    pending: Sequence[str],
    in_flight: Collection[str],
    room: int,
    loads: Mapping[str, Load],
    budgets: Mapping[str, Budget],
    line: Line | None = None,
) -> Choice:
    """Up to `room` of the pending nodes. With none in flight there is always one, so no node waits for ever.

    With a `line`, whose nodes are among the pending ones, a node that is not prepared is chosen for that first.
    """

    def needs(node: str) -> dict[str, int]:
        return {name: count for name, count in loads[node].needs.items() if name in budgets}

    def goes_last(node: str) -> bool:
        return loads[node].protected or any(budgets[name].capacity == 0 for name in needs(node))

    left = _total(map(needs, pending))

    def chain(node: str) -> float:
        """How many evictions must still follow one another, in the node's tightest budget."""
        return max([1.0, *(left[name] / max(1, budgets[name].capacity) for name in needs(node))])

    def among(nodes: Collection[str]) -> dict[str, dict[str, int]]:
        return {node: needs(node) for node in ranked if node in nodes}

    side_by_side = room + len(in_flight) > 1
    willing = [node for node in pending if not goes_last(node)]
    ranked = sorted(willing or pending, key=lambda node: (loads[node].jobs, -chain(node) * side_by_side))
    ready = set(line.prepared if line else pending)
    now = _Allowance(budgets, _total(map(needs, in_flight)))
    chosen = now.grant(among(ready), room)
    chosen += now.grant(among({*pending} - ready), room - len(chosen))
    short = {name: budgets[name].allowed for name in sorted(now.short)} if len(chosen) < room else {}
    # Its drain then says what it waits for, has a deadline, and lets a budget relax that waits for a cordon.
    forced = [] if chosen or in_flight else ranked[:1]
    chosen += forced
    choice = Choice(nodes=[n for n in chosen if n in ready], short=short, reluctant=bool(forced) or not willing)
    if line is None:
        return choice
    # By the time that the next nodes go, those in flight have given their disruptions back.
    waiting = {*line.nodes, *chosen} - {*choice.nodes}
    restored = {name: budget._replace(allowed=budget.capacity) for name, budget in budgets.items()}
    others = among({*pending} - waiting - ready)
    following = _Allowance(restored, _total(map(needs, waiting))).grant(others, line.most - len(waiting))
    return choice.but(prepare=[node for node in (*chosen, *following) if node not in line.nodes])


class _Allowance:
    """Hands out the disruptions that budgets have left beyond those that are claimed."""

    def __init__(self, budgets: Mapping[str, Budget], claimed: Counter[str]) -> None:
        self._budgets = budgets
        self._claimed = claimed
        self.short: set[str] = set()
        """The budgets for want of which a node was passed over."""

    def grant(self, needs: Mapping[str, Mapping[str, int]], most: int) -> list[str]:
        """The first nodes whose needs can be met."""
        granted: list[str] = []
        for node, its_needs in needs.items():
            if len(granted) >= most:
                break
            if lacking := {name for name, need in its_needs.items() if self._is_short(name, need)}:
                self.short |= lacking
            else:
                granted.append(node)
                self._claimed.update(its_needs)
        return granted

    def _is_short(self, name: str, need: int) -> bool:
        """A node that needs more than a budget ever allows at once may have it to itself."""
        budget = self._budgets[name]
        alone = not self._claimed[name] and (budget.allowed > 0 or budget.awaits_a_cordon)
        return not alone and self._claimed[name] + need > budget.allowed


def _total(needs: Iterable[Mapping[str, int]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for each in needs:
        total.update(each)
    return total
