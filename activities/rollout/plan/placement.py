"""The scheduler's rules: where a pod may run, what other pods leave it, and so whether an evicted one finds a node."""

import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from kubernetes.utils import parse_quantity

from slipway_operator.core.drain import tolerates_cordon
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_down
from slipway_operator.core.objects import controller_of, dig, labels_of, name_of
from slipway_operator.core.selectors import LabelSelector

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_HOST_PORT = "host port "


def may_run_on(pod: Json, node: Json, volumes: Sequence[Json]) -> bool:
    return not objection(pod, node, volumes)


def objection(pod: Json, node: Json, volumes: Sequence[Json]) -> str:
    if not tolerates_taints(pod, node):
        return "taints"
    if not is_selected(pod, node):
        return "node selector or affinity"
    if not all(_allows(dig(volume, "spec", "nodeAffinity", "required"), node) for volume in volumes):
        return "a volume's node affinity"
    return ""


def tolerates_taints(pod: Json, node: Json) -> bool:
    taints = [taint for taint in dig(node, "spec", "taints", default=[]) if taint["effect"] != "PreferNoSchedule"]
    return all(any(_tolerates(each, taint) for each in pod["spec"].get("tolerations", [])) for taint in taints)


def is_selected(pod: Json, node: Json) -> bool:
    labelled = pod["spec"].get("nodeSelector", {}).items() <= labels_of(node).items()
    return labelled and _allows(dig(pod, "spec", "affinity", "nodeAffinity", REQUIRED), node)


def _allows(affinity: Json | None, node: Json) -> bool:
    return not affinity or any(_selects(term, node) for term in affinity["nodeSelectorTerms"])


def _selects(term: Json, node: Json) -> bool:
    checks = [(each, labels_of(node).get(each["key"])) for each in term.get("matchExpressions", [])]
    checks += [(each, name_of(node)) for each in term.get("matchFields", [])]
    return bool(checks) and all(_holds(each["operator"], each.get("values", []), value) for each, value in checks)


def _holds(operator: str, values: list[str], value: str | None) -> bool:
    if operator in ("Gt", "Lt"):
        try:
            difference = int(value or "") - int(values[0])
        except ValueError:
            return False
        return difference > 0 if operator == "Gt" else difference < 0
    found = value in values if operator in ("In", "NotIn") else value is not None
    return found == (operator in ("In", "Exists"))


def _tolerates(toleration: Json, taint: Json) -> bool:
    fits = all(toleration.get(field) in (None, "", taint[field]) for field in ("key", "effect"))
    return fits and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))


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
    spec = pod["spec"]
    running = Counter[str]()
    starting = Counter[str]()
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
    return round(float(parse_quantity(text)) * (1000 if resource == "cpu" else 1))


_selector = lru_cache(maxsize=4096)(LabelSelector.model_validate_json)


Census = Mapping[Term, Counter[str]]
"""For each term, how many of its pods each node has."""


def terms_of(pod: Json) -> list[Term]:
    """Those of which `place` needs a census."""
    return [*shunned_by(pod), *(term for term, _ in spread_of(pod))]


class Replacements:
    """Those of one budget's pods, while the `closed` nodes are cordoned.

    The other pods that leave are not placed, so there is never less room here than the drain will really find.
    """

    def __init__(self, nodes: OrderedDict[str, Json], closed: Collection[str], occupancy: Occupancy) -> None:
        self._nodes = nodes
        self._closed = closed
        self._occupancy = occupancy
        self._placed = Occupancy()
        self._moves: list[tuple[Json, str, str]] = []
        self.stranded = 0
        self.reasons: set[str] = set()

    def place(self, pod: Json, volumes: Sequence[Json], census: Census) -> None:
        if controller_of(pod) and tolerates_cordon(pod):
            return  # Its replacement may return to the same node, where the drain leaves it.
        node, reasons = self._find(pod, volumes, census) if controller_of(pod) else ("", {"no controller"})
        identity = {"metadata": {"namespace": pod["metadata"]["namespace"], "labels": labels_of(pod)}}
        self._moves.append((identity, pod["spec"]["nodeName"], node))
        if node:
            self._placed.add(pod, node)
            # A node that takes one pod tends to take the next, which saves most searches of a large cluster.
            self._nodes.move_to_end(node, last=False)
        else:
            self.stranded += 1
            self.reasons |= reasons

    def _find(self, pod: Json, volumes: Sequence[Json], census: Census) -> tuple[str, set[str]]:
        """The first node that takes the pod, or else what the nodes hold against it."""
        needs = needs_of(pod)
        barred = self._barred(pod, census)
        reasons = set()
        for name, node in self._nodes.items():
            if self._is_open(name):
                bars = (values.get(labels_of(node).get(key)) for key, values in barred.items())
                reason = objection(pod, node, volumes) or next(filter(None, bars), "") or self._lack(pod, needs, name)
                if not reason:
                    return name, set()
                reasons.add(reason)
        return "", reasons or {"no other schedulable node"}

    def _is_open(self, node: str) -> bool:
        return node not in self._closed and not is_down(self._nodes[node])

    def _lack(self, pod: Json, needs: Counter[str], node: str) -> str:
        for resource, need in needs.items():
            taken = self._occupancy.taken(node, resource, pod) + self._placed.taken(node, resource, pod)
            if taken + need > offered(self._nodes[node], resource):
                return f"no free {resource}"
        return ""

    def _barred(self, pod: Json, census: Census) -> dict[str, dict[str | None, str]]:
        """By node label, the values that other pods rule out for this one, each with the reason."""
        barred: defaultdict[str, dict[str | None, str]] = defaultdict(dict)
        shunned = [*self._occupancy.shunning(pod), *self._placed.shunning(pod)]
        shunned += [(term.topology, node) for term in shunned_by(pod) for node in self._hosts(term, census)]
        for key, node in shunned:
            if node not in self._closed and key in (labels := labels_of(self._nodes.get(node, {}))):
                barred[key][labels[key]] = "pod anti-affinity"
        for term, rule in spread_of(pod):
            barred[term.topology] |= dict.fromkeys([None, *self._crowded(pod, term, rule, census)], "topology spread")
        return barred

    def _hosts(self, term: Term, census: Census) -> Counter[str]:
        """The census, after the moves so far."""
        moves = [(start, end) for pod, start, end in self._moves if term.selects(pod)]
        return census[term] - Counter(start for start, _ in moves) + Counter(end for _, end in moves if end)

    def _crowded(self, pod: Json, term: Term, rule: Json, census: Census) -> list[str]:
        """The domains that this pod would put too far ahead of the emptiest, which may be a cordoned node's."""
        itself = int(term.selects(pod))
        hosts = self._hosts(term, census)
        domains = Counter[str]()
        hosts[pod["spec"]["nodeName"]] -= itself
        for name, node in self._nodes.items():
            if rule.get("nodeTaintsPolicy") == "Honor" and not (self._is_open(name) and tolerates_taints(pod, node)):
                continue
            domain = labels_of(node).get(term.topology)
            if domain is not None and (rule.get("nodeAffinityPolicy") == "Ignore" or is_selected(pod, node)):
                domains[domain] += hosts[name]
        fewest = min(domains.values()) if len(domains) >= rule.get("minDomains", 1) else 0
        return [domain for domain, pods in domains.items() if pods + itself - fewest > rule["maxSkew"]]
