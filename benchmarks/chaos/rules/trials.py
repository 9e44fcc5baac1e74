"""T1 to T3, which hold for a control plane on trial. A fact is a component's manifest."""

from collections.abc import Iterator

from benchmarks.chaos.evidence import Act, Evidence
from slipway_operator.lab.records import has_words

EMULATES = "--emulated-version="


def only_an_answer_commits(seen: Evidence) -> Iterator[str]:
    """An answer from before a failure does not count after it."""
    for order in _commits(seen)[:1] if seen.notes("expects a trial") else ():
        asked = [act.time for act in seen.notes("was asked to commit") if act.time < order.time]
        if not asked or not any(asked[-1] < act.time < order.time for act in seen.notes("approved")):
            yield f"{order.what} on {order.node} committed the trial with no approval"


def new_binaries_emulate_until_the_commit(seen: Evidence) -> Iterator[str]:
    """And work that ends on trial says so."""
    for trial in () if _commits(seen) else seen.notes("expects a trial"):
        for node, facts in seen.facts("ended").items():
            for component, manifest in facts.items():
                if f":{trial.detail}\n" in manifest and EMULATES not in manifest:
                    yield f"{node}'s {component} runs {trial.detail} without emulation, and without a commit"
                elif EMULATES in manifest and not any(
                    "on trial" in act.detail for act in seen.notes("read the status")
                ):
                    yield f"{node} was left on trial, and nothing says so"


def the_way_back_leaves_no_trace(seen: Evidence) -> Iterator[str]:
    before = seen.facts("before the trial")
    for node, facts in seen.facts("ended").items() if seen.notes("saw it go back") else ():
        if changed := [name for name in facts if facts[name] != before[node][name]]:
            yield f"{node}'s {changed[0]} is not as it was before the trial"


def _commits(seen: Evidence) -> list[Act]:
    return [
        order for run, order in seen.orders if has_words(run.argv, "kubeadm upgrade") and "--dry-run" not in run.argv
    ]
