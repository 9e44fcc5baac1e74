"""Foresees whether the scheduler will find a node for the replacement of each pod that a drain evicts."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence

from resources.model import Json
from resources.nodes import is_down
from resources.objects import controller_of, labels_of
from resources.rollout.drain import tolerates_cordon
from resources.rollout.occupancy import Occupancy, Term, needs_of, offered, shunned_by, spread_of
from resources.rollout.placement import is_selected, objection, tolerates_taints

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
        self._nodes, self._closed, self._occupancy = nodes, closed, occupancy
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
        needs, barred, reasons = needs_of(pod), self._barred(pod, census), set()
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
        itself, hosts, domains = int(term.selects(pod)), self._hosts(term, census), Counter[str]()
        hosts[pod["spec"]["nodeName"]] -= itself
        for name, node in self._nodes.items():
            if rule.get("nodeTaintsPolicy") == "Honor" and not (self._is_open(name) and tolerates_taints(pod, node)):
                continue
            domain = labels_of(node).get(term.topology)
            if domain is not None and (rule.get("nodeAffinityPolicy") == "Ignore" or is_selected(pod, node)):
                domains[domain] += hosts[name]
        fewest = min(domains.values()) if len(domains) >= rule.get("minDomains", 1) else 0
        return [domain for domain, pods in domains.items() if pods + itself - fewest > rule["maxSkew"]]
