"""Seeded workloads for the disruption benchmark, and the shortest rollout that each allows."""

from dataclasses import dataclass
from random import Random
from typing import Self

from benchmarks.harness import await_true
from slipway_operator.core.kinds import BUDGET, DEPLOYMENT, STATEFUL_SET
from slipway_operator.core.model import Json
from slipway_operator.core.objects import is_true, labels_of, name_of
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.machines.pods import STARTUP_SECONDS, TERMINATION_SECONDS

STOP, START, COMMAND = 2.0, 2.0, 4.0
"""Seconds for a pod to stop, for one to become ready, and for a node's command."""
_NODES_PER_SET, _REPLICAS, _DEPLOYMENTS = 15, (3, 6), 5


@dataclass(frozen=True)
class Layout:
    nodes: list[str]
    stateful: dict[str, list[str]]
    """Each set's nodes, which are neighbours by name. Its budget lets one pod go at a time."""
    stateless: dict[str, list[str]]
    """Each Deployment's nodes. Every node has one or two of their pods."""

    @classmethod
    def seeded(cls, seed: int, nodes: list[str]) -> Self:
        chance, stateful = Random(seed), {}
        for number in range(max(1, len(nodes) // _NODES_PER_SET)):
            size = chance.randint(*_REPLICAS)
            first = chance.randint(0, len(nodes) - size)
            stateful[f"db-{number}"] = nodes[first : first + size]
        stateless: dict[str, list[str]] = {f"web-{number}": [] for number in range(_DEPLOYMENTS)}
        for node in nodes:
            for name in chance.sample(sorted(stateless), chance.randint(1, 2)):
                stateless[name].append(node)
        return cls(nodes, stateful, stateless)

    @property
    def pods(self) -> int:
        return sum(map(len, (self.stateful | self.stateless).values()))

    @property
    def work(self) -> float:
        """The seconds for which nodes must be cordoned, if no eviction has to wait."""
        return len(self.nodes) * (STOP + COMMAND)

    def bound(self, width: int, command: float = COMMAND) -> float:
        """No order beats the width, nor the set whose pods must go one after another for longest."""
        rounds = -(-len(self.nodes) // width)
        longest = max(map(len, self.stateful.values()))
        return max(rounds * (STOP + command), (longest - 1) * (STOP + START) + STOP + command)

    def set_up(self, lab: Lab) -> None:
        """The pods are bound by hand, so that each contender meets the same layout. Later ones get the scheduler."""
        for kind in (STATEFUL_SET, DEPLOYMENT, BUDGET):
            for each in lab.list(kind.name, "default"):
                lab.delete(kind.name, name_of(each))
        await_true("the last layout's pods to go", lambda: not lab.list("Pod", "default"))
        lab.kill("kube-scheduler")
        for name, nodes in self.stateful.items():
            spec = _spec(name, len(nodes)) | {"serviceName": name, "podManagementPolicy": "Parallel"}
            lab.apply(STATEFUL_SET.new(name, "default") | {"spec": spec})
            lab.apply(BUDGET.new(name, "default") | {"spec": {"maxUnavailable": 1, "selector": spec["selector"]}})
        for name, nodes in self.stateless.items():
            lab.apply(DEPLOYMENT.new(name, "default") | {"spec": _spec(name, len(nodes))})
        await_true("the pods to be made", lambda: len(lab.list("Pod", "default")) == self.pods)
        places = {name: iter(nodes) for name, nodes in (self.stateful | self.stateless).items()}
        for pod in lab.list("Pod", "default"):
            binding = {"metadata": {"name": name_of(pod)}, "target": {"name": next(places[labels_of(pod)["app"]])}}
            lab.request("POST", f"/api/v1/namespaces/default/pods/{name_of(pod)}/binding", binding)
        lab.start("kube-scheduler")
        await_true("the pods to be ready", lambda: all(is_true(pod, "Ready") for pod in lab.list("Pod", "default")))
        await_true("the budgets", lambda: all(each["status"]["disruptionsAllowed"] for each in lab.list(BUDGET.name)))


def _spec(name: str, replicas: int) -> Json:
    times = {TERMINATION_SECONDS: str(STOP), STARTUP_SECONDS: str(START)}
    template = {
        "metadata": {"labels": {"app": name}, "annotations": times},
        "spec": {"containers": [{"name": "app", "image": "app:1"}]},
    }
    return {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
