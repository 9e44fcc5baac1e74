"""Draws a scenario's faults from the seed, and plays rounds until each has struck."""

import shlex
import time
import traceback
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle, islice
from random import Random

from benchmarks.chaos import configuration, mixtures, scenarios, terminal, trials, visits
from benchmarks.chaos.built_in import BuiltIn
from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.person import Broken
from benchmarks.chaos.rounds import WORKER_ENV, Round, Scenario
from benchmarks.harness import running_lab

SCENARIOS: dict[str, type[Scenario]] = {
    "mixed-built-in": BuiltIn,
    "trial": trials.Trials,
    "upgrade-visit": visits.Upgrade,
    "security-updates": visits.SecurityUpdates,
    "reconfiguration": configuration.Reconfigurations,
    "node-rollout": scenarios.NodeRollout,
    "mixed-policies": mixtures.Policies,
    "mixed-rollouts": mixtures.Rollouts,
    "kubeadm": scenarios.Kubeadm,
    "mixed-fleet": mixtures.Fleets,
    "one-control-plane": configuration.OneControlPlane,
    "adoption": configuration.Adoption,
    "policy-visit": visits.Upkeep,
    "eks-anywhere": scenarios.EksAnywhere,
    "dataplane": scenarios.DataPlane,
    "node-observability": scenarios.NodeObservability,
    "maintenance-policy": scenarios.MaintenancePolicy,
    "gardener": scenarios.Gardener,
}
"""The longest come first, so that no lab is left to run alone at the end."""
_MOST_IDLE_ROUNDS = 8
_ORDER = ("before", "early", "any", "last")


@dataclass
class Tally:
    struck: Counter[str] = field(default_factory=Counter)
    rounds: int = 0
    seconds: float = 0
    problem: str = ""


def is_mixed(name: str) -> bool:
    return issubclass(SCENARIOS[name], mixtures.Mixture)


def share_of(name: str, among: Sequence[str], faults: int) -> int:
    return -(-faults * SCENARIOS[name].share // sum(SCENARIOS[each].share for each in among))


def _first_takers(seed: int) -> dict[str, str]:
    """The seed gives each kind one scenario that draws it first, so that a whole run has every kind."""
    chance = Random(f"{seed} takers")
    room = {name: scenario.share for name, scenario in SCENARIOS.items()}
    takers = {kind: [name for name in SCENARIOS if fault.applies(SCENARIOS[name])] for kind, fault in FAULTS.items()}
    first = {}
    for kind in sorted(filter(takers.get, takers), key=lambda kind: len(takers[kind])):
        (first[kind],) = chance.choices(takers[kind], [room[name] for name in takers[kind]])
        room[first[kind]] -= 1
    return first


def faults_for(name: str, total: int, only: Sequence[str], seed: int) -> list[str]:
    first = _first_takers(seed)
    chance = Random(f"{seed} faults of {name}")
    kinds = [kind for kind in only or FAULTS if FAULTS[kind].applies(SCENARIOS[name])]
    chance.shuffle(kinds)
    faults = list(islice(cycle(sorted(kinds, key=lambda kind: first[kind] != name)), total))
    chance.shuffle(faults)
    return faults


def run_alone(seed: int, only: Sequence[str], name: str, total: int) -> Tally:
    """In a lab of its own."""
    began = time.monotonic()
    if not (faults := faults_for(name, total, only, seed)):
        return Tally()
    is_served = SCENARIOS[name].has_standing_worker
    with running_lab(SCENARIOS[name].fleet, worker=False, temporal=is_served, audit=True) as lab:
        if is_served:
            lab.start_worker(WORKER_ENV)
        with closing(SCENARIOS[name](lab)) as scenario:
            tally = run(scenario, faults, Random(f"{seed} {name}"))
        if tally.problem:
            again = shlex.join(
                ["--seed", str(seed), "--faults", str(total), *(f"--only={each}" for each in only), name]
            )
            print(f"{lab.logs(last=30)}\nBROKEN {name}: {tally.problem}")
            print(f"To run it again: python -m benchmarks.chaos {again}", flush=True)
    tally.seconds = time.monotonic() - began
    return tally


def run(scenario: Scenario, faults: Sequence[str], chance: Random) -> Tally:
    """Plays rounds until every fault has hit something. One that misses is tried again in a later round."""
    terminal.warm_up()
    tally = Tally()
    ahead = deque(faults)
    idle_rounds = 0
    while (ahead or scenario.inherited) and not tally.problem:
        current = Round(scenario)
        before = tally.struck.total()
        tally.rounds += 1
        try:
            for share, name in _draw(ahead, scenario.faults_in_a_round, idle_rounds, chance):
                if hit := _strike(current, name, share, chance):
                    tally.struck[name] += 1
                else:
                    ahead.append(name)
                outcome = name if hit else f"({name} missed)"
                print(f"{time.strftime('%X')} {type(scenario).__name__}, round {tally.rounds}: {outcome}", flush=True)
            if not current.own:
                scenario.keep_busy(current, chance)
            current.finish()
            idle_rounds = 0 if tally.struck.total() > before else idle_rounds + 1
            if idle_rounds > _MOST_IDLE_ROUNDS:
                raise Broken(f"these faults find nothing to hit: {sorted(set(ahead))}")
        except Exception as error:  # Whatever ends a round, its story must be told before the lab goes.
            cause = str(error) if isinstance(error, Broken) else traceback.format_exc()
            tally.problem = "\n".join([*(each for each in current.breaches() if each not in cause), cause])
            print(current.story(), flush=True)
    return tally


def _draw(ahead: deque[str], most: int, idle_rounds: int, chance: Random) -> list[tuple[float, str]]:
    """A round's faults in their order, each with the share of the work that is to be done before it strikes.

    Where all nodes finish together, only a small share is reached in time. So each round without a hit halves them.
    """
    names: list[str] = []
    for name in list(ahead):
        when = FAULTS[name].when
        taken = name in names or (when in ("before", "last") and when in (FAULTS[each].when for each in names))
        if not taken and len(names) < most:
            names.append(name)
            ahead.remove(name)
    names.sort(key=lambda name: _ORDER.index(FAULTS[name].when))
    shares = sorted(chance.uniform(0, 0.8 / 2**idle_rounds) for _ in names)
    return [(share * (FAULTS[name].when in ("any", "last")), name) for share, name in zip(shares, names, strict=True)]


def _strike(current: Round, name: str, share: float, chance: Random) -> bool:
    """A mixed round is given more work whenever it runs short, so its faults wait for no share of it."""

    def has_come_so_far() -> bool:
        summary = current.subject.summary
        return isinstance(current.scenario, mixtures.Mixture) or summary.done >= int(share * summary.total)

    # What a fault draws depends on the moment, and must not change the draws of those after it.
    own = Random(chance.random())
    if FAULTS[name].when != "before":
        current.scenario.keep_busy(current, own)
        current.await_progress()
        current.until("its next node", has_come_so_far)
        time.sleep(own.uniform(0, 0.5) * bool(share))
        current.look()
        current.scenario.keep_busy(current, own)
        if not current.at_work:
            return False
    current.note("fault", detail=name)
    return FAULTS[name].strike(current, own)
