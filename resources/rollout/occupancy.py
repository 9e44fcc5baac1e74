"""What the pods on each node take from others: its room, its host ports, and the company that they refuse."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from resources.model import Json
from resources.objects import dig, labels_of
from resources.quantities import quantity
from resources.rollout.placement import REQUIRED
from resources.selectors import LabelSelector

_HOST_PORT = "host port "


class Term(NamedTuple):
    """Some pods, and the node label whose values divide the cluster for a rule about them."""

    namespace: str
    """Empty for all."""
    selector_json: str
    topology: str

    @property
    def selector(self) -> LabelSelector:
        return _selector(self.selector_json)

    def selects(self, pod: Json) -> bool:
        return self.namespace in ("", pod["metadata"]["namespace"]) and self.selector.matches(labels_of(pod))


class Occupancy:
    """It keeps sums and no pods, so it grows only with the number of nodes and of workloads."""

    def __init__(self) -> None:
        self._taken: defaultdict[str, defaultdict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._shunning: defaultdict[Term, set[str]] = defaultdict(set)

    def add(self, pod: Json, node: str) -> None:
        self._taken[node][pod["spec"].get("priority", 0)].update(needs_of(pod))
        for term in shunned_by(pod):
            self._shunning[term].add(node)

    def taken(self, node: str, resource: str, pod: Json) -> int:
        """By those pods that this one may not preempt."""
        spec = pod["spec"]
        return sum(
            amounts[resource]
            for priority, amounts in self._taken.get(node, {}).items()
            if priority >= spec.get("priority", 0) or spec.get("preemptionPolicy") == "Never"
        )

    def shunning(self, pod: Json) -> Iterator[tuple[str, str]]:
        """The topology key and the node of each pod whose anti-affinity keeps this one away."""
        return ((term.topology, node) for term, nodes in self._shunning.items() if term.selects(pod) for node in nodes)


def needs_of(pod: Json) -> Counter[str]:
    """A host port counts as a resource of which each node has one."""
    spec, running, starting = pod["spec"], Counter[str](), Counter[str]()
    inits = spec.get("initContainers", [])
    for index, container in enumerate([*inits, *spec["containers"]]):
        requests = _amounts(dig(container, "resources", "requests"))
        if index < len(inits) and container.get("restartPolicy") != "Always":
            starting |= running + requests
            continue
        running.update(requests)
        for port in container.get("ports", []):
            if port.get("hostPort"):
                address = f"{port.get('hostIP', '')}:{port['hostPort']}".removeprefix("0.0.0.0").removeprefix(":")
                running[f"{_HOST_PORT}{address}/{port['protocol']}"] = 1
    whole = running | starting | _amounts(dig(spec, "resources", "requests"))
    return whole + _amounts(spec.get("overhead")) + Counter(pods=1)


def offered(node: Json, resource: str) -> int:
    given = "1" if resource.startswith(_HOST_PORT) else dig(node, "status", "allocatable", resource, default="0")
    return _amount(resource, given)


def shunned_by(pod: Json) -> list[Term]:
    """Its required anti-affinity. Planning may not list namespaces, so those chosen by their labels are left out."""
    terms = []
    for term in dig(pod, "spec", "affinity", "podAntiAffinity", REQUIRED, default=[]):
        own = [] if "namespaceSelector" in term else [pod["metadata"]["namespace"]]
        namespaces = [""] if term.get("namespaceSelector") == {} else term.get("namespaces") or own
        if "labelSelector" in term:
            terms += [Term(each, json.dumps(term["labelSelector"]), term["topologyKey"]) for each in namespaces]
    return terms


def spread_of(pod: Json) -> list[tuple[Term, Json]]:
    """The topology spread constraints that the scheduler may not break, each with the pods that it counts."""
    found = []
    for rule in pod["spec"].get("topologySpreadConstraints", []):
        if rule["whenUnsatisfiable"] == "DoNotSchedule" and "labelSelector" in rule:
            alike = {key: value for key, value in labels_of(pod).items() if key in rule.get("matchLabelKeys", [])}
            selector = rule["labelSelector"] | {"matchLabels": rule["labelSelector"].get("matchLabels", {}) | alike}
            found.append((Term(pod["metadata"]["namespace"], json.dumps(selector), rule["topologyKey"]), rule))
    return found


def _amounts(quantities: Json | None) -> Counter[str]:
    return Counter({name: _amount(name, text) for name, text in (quantities or {}).items()})


@lru_cache(maxsize=4096)
def _amount(resource: str, text: str) -> int:
    """CPU in thousandths, and anything else in whole units."""
    return round(quantity(text) * (1000 if resource == "cpu" else 1))


_selector = lru_cache(maxsize=4096)(LabelSelector.model_validate_json)
