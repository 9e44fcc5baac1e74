"""C1 to C4, which hold for what the nodes are set to run. A fact is named COMPONENT/SETTING."""

import re
from collections import Counter
from collections.abc import Iterator

from benchmarks.chaos.evidence import Evidence
from slipway_operator.lab.records import has_words

CONFIG_MAPS = "ConfigMaps"
"""Among the nodes of a survey, this has the facts that kubeadm's ConfigMaps state."""


def what_fails_goes_back(seen: Evidence) -> Iterator[str]:
    """By the time that its node's failure is shown, and at the end unless the flaw has been mended."""
    before = seen.facts("began")
    mended = seen.first_note("mended the flaw")
    for flaw in seen.notes("planted a flaw"):
        for sight in (each for each in seen.sights if each.when != "began" and each.time < mended):
            if (found := sight.facts.get(flaw.detail)) != before[sight.node].get(flaw.detail):
                yield f"{sight.node} was left with {flaw.detail} at {found}"


def only_what_differs_restarts(seen: Evidence) -> Iterator[str]:
    if not (asked := _stated(seen, "asks for")):
        return
    before = seen.facts("began")
    restarts = [
        (each.time, each.node, each.name.partition(":")[0]) for each in seen.moments if each.event == "static-pod"
    ]
    restarts += [(run.start, run.node, "kubelet") for run in seen.runs if has_words(run.argv, "restart kubelet")]
    for (node, component), times in Counter(each[1:] for each in restarts).items():
        if all(before[node].get(fact) == value for _, fact, value in asked if fact.startswith(f"{component}/")):
            yield f"{component} restarted on {node}, where it did not differ"
        elif times > 1 and not seen.notes("planted a flaw", "saw a failure", "answered"):
            yield f"{component} restarted {times} times on {node}"
    for at, node, component in restarts:
        for hold in seen.holds if node in seen.control_planes else ():
            if hold.node != node and hold.node in seen.control_planes and hold.start <= at < hold.end:
                yield f"{component} restarted on {node} while {hold.node} was in hand"


def the_config_maps_say_what_runs(seen: Evidence) -> Iterator[str]:
    """Work that is stopped need not know of a difference that it found there and did not touch."""
    before, after = seen.facts("began"), seen.facts("ended")
    told = [line for act in seen.notes("read the last word") for line in act.detail.splitlines() if "ConfigMap" in line]
    named = set(re.findall(r"[\w-]+", " ".join(told)))
    for _, fact, _ in _stated(seen, "asks for") if after else ():
        for node, facts in after.items():
            is_as_it_was = all(before[each].get(fact) == after[each].get(fact) for each in (node, CONFIG_MAPS))
            differs = fact in facts and facts[fact] != after[CONFIG_MAPS][fact]
            if differs and node not in named and (seen.has_succeeded or not is_as_it_was):
                yield f"{node} has {fact} at {facts[fact]}, unlike its ConfigMap, and nothing says so"


def edits_survive(seen: Evidence) -> Iterator[str]:
    after = seen.facts("ended")
    for node, fact, value in _stated(seen, "edited") if after else ():
        if after[node].get(fact) != value:
            yield f"the edit of {fact} on {node} was lost"


def _stated(seen: Evidence, what: str) -> list[tuple[str, str, str]]:
    """The node, the fact and the value of each such note."""
    return [(act.node, *act.detail.partition("=")[::2]) for act in seen.notes(what)]
