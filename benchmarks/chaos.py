"""python -m benchmarks.chaos [--faults N] [--seed N] [API ...]: keeps each API at work under seeded faults."""

import argparse
import sys
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, islice
from random import Random

from benchmarks.faults import FAULTS, WORKER_ENV
from benchmarks.harness import describe_machine, running_lab
from benchmarks.rounds import Broken, Round
from benchmarks.rules import breaches
from benchmarks.scenarios import SCENARIOS, Scenario
from slipway_operator.core.text import count

_FAULTS_IN_A_ROUND = 5
_MOST_IDLE_ROUNDS = 8
_LABS_AT_ONCE = 3


@dataclass
class Tally:
    struck: Counter[str] = field(default_factory=Counter)
    rounds: int = 0
    problem: str = ""


def run(scenario: Scenario, faults: Sequence[str], chance: Random) -> Tally:
    """Plays rounds until every fault has hit something. One that misses is tried again in a later round."""
    tally, ahead, idle_rounds = Tally(), deque(faults), 0
    while (ahead or scenario.inherited) and not tally.problem:
        current, before = Round(scenario), tally.struck.total()
        tally.rounds += 1
        try:
            for share, name in _draw(ahead, chance):
                if _strike(current, name, share, chance):
                    print(f"{time.strftime('%X')} {type(scenario).__name__}, round {tally.rounds}: {name}", flush=True)
                    tally.struck[name] += 1
                else:
                    ahead.append(name)
            current.create()
            current.finish()
            idle_rounds = 0 if tally.struck.total() > before else idle_rounds + 1
            if idle_rounds > _MOST_IDLE_ROUNDS:
                raise Broken(f"these faults find nothing to hit: {sorted(set(ahead))}")
        except Broken as error:
            tally.problem = "\n".join(dict.fromkeys([*str(error).splitlines(), *breaches(current.evidence())]))
            print(current.evidence().story(), flush=True)
    return tally


def _draw(ahead: deque[str], chance: Random) -> list[tuple[float, str]]:
    """A round's faults in their order, each with the share of the work that is to be done before it strikes."""
    names: list[str] = []
    for name in list(ahead):
        when = FAULTS[name].when
        taken = name in names or (when in ("before", "last") and when in (FAULTS[each].when for each in names))
        if not taken and len(names) < _FAULTS_IN_A_ROUND:
            names.append(name)
            ahead.remove(name)
    names.sort(key=lambda name: ("before", "early", "any", "last").index(FAULTS[name].when))
    shares = sorted(chance.uniform(0, 0.9) for _ in names)
    return [(share * (FAULTS[name].when in ("any", "last")), name) for share, name in zip(shares, names, strict=True)]


def _strike(current: Round, name: str, share: float, chance: Random) -> bool:
    def has_come_so_far() -> bool:
        summary = current.summary()
        return summary.done >= int(share * summary.total)

    if FAULTS[name].when != "before":
        current.create()
        current.await_progress()
        current.until("its next node", has_come_so_far)
        time.sleep(chance.uniform(0, 0.5) * bool(share))
        if current.advance():
            return False
    return FAULTS[name].strike(current, chance)


def _run_api(seed: int, only: Sequence[str], api: str, total: int) -> Tally:
    scenario, chance = SCENARIOS[api], Random(f"{seed} {api}")
    kinds = [name for name in only or FAULTS if FAULTS[name].applies(scenario)]
    chance.shuffle(kinds)
    faults = list(islice(cycle(kinds), total))
    chance.shuffle(faults)
    if not faults:
        return Tally()
    with running_lab(scenario.fleet, worker=False, audit=True) as lab:
        lab.start_worker(WORKER_ENV)
        tally = run(scenario(lab), faults, chance)
        if tally.problem:
            print(f"BROKEN {api}: {tally.problem}\n{lab.logs(last=30)}", flush=True)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", action="append", choices=FAULTS, metavar="FAULT", help="draw only from those named")
    parser.add_argument("apis", nargs="*", metavar="API", help=", ".join(SCENARIOS))
    arguments = parser.parse_args()
    if unknown := set(arguments.apis) - set(SCENARIOS):
        parser.error(f"there is no API {min(unknown)}. Choose from: {', '.join(SCENARIOS)}")
    describe_machine()
    apis, began = arguments.apis or list(SCENARIOS), time.monotonic()
    shares = sum(SCENARIOS[api].share for api in apis)
    totals = [-(-arguments.faults * SCENARIOS[api].share // shares) for api in apis]
    with ProcessPoolExecutor(_LABS_AT_ONCE) as pool:
        tallies = list(pool.map(partial(_run_api, arguments.seed, arguments.only), apis, totals))
    for api, tally in zip(apis, tallies, strict=True):
        print(f"{api}: {tally.struck.total()} faults in {count(tally.rounds, 'round')}. {tally.problem or 'All held.'}")
    struck = sum((tally.struck for tally in tallies), Counter[str]())
    print(f"{struck.total()} faults in {time.monotonic() - began:.0f} s: {dict(struck)}")
    sys.exit(any(tally.problem for tally in tallies))


if __name__ == "__main__":
    main()
