"""python -m benchmarks.chaos [--faults N] [--seed N] [API ...]: keeps each API at work under seeded faults."""

import argparse
import sys
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from random import Random

from benchmarks.faults import FAULTS, WORKER_ENV
from benchmarks.harness import describe_machine, running_lab
from benchmarks.rounds import Broken, Round
from benchmarks.scenarios import SCENARIOS, Scenario
from resources.text import count

AGENTS_KILLED, RECREATED, CANCELLED = "agents killed", "deleted and recreated", "cancelled"
_MOST_MISSES = 10


@dataclass
class Tally:
    struck: Counter[str] = field(default_factory=Counter)
    rounds: int = 0
    problem: str = ""


def kinds_of_fault(scenario: type[Scenario]) -> list[str]:
    return [*FAULTS, RECREATED, *[AGENTS_KILLED] * scenario.has_agents, *[CANCELLED] * scenario.is_one_shot]


def run(scenario: Scenario, faults: Sequence[str], chance: Random) -> Tally:
    """Strikes only while a resource exists, and starts another round whenever one ends. A miss is tried again."""
    tally, ahead, current = Tally(rounds=1), deque(faults), Round(scenario, 1)
    misses = 0
    try:
        while ahead:
            time.sleep(chance.uniform(0, 1))
            if current.advance():
                tally.rounds += 1
                current = Round(scenario, tally.rounds)
                time.sleep(chance.uniform(0, 1))
            name = ahead.popleft()
            own = {AGENTS_KILLED: scenario.kill_agents, RECREATED: current.recreate, CANCELLED: current.cancel}
            if own[name]() if name in own else FAULTS[name](scenario.lab, chance):
                print(f"{type(scenario).__name__}, round {tally.rounds}: {name}", flush=True)
                tally.struck[name] += 1
                current.await_progress()
                misses = 0
                continue
            ahead.append(name)
            if (misses := misses + 1) % _MOST_MISSES == 0:
                current.finish()  # Nothing to hit may mean that it is stuck.
        current.finish()
    except Broken as error:
        tally.problem = str(error)
    return tally


def _run_api(total: int, seed: int, api: str) -> Tally:
    chance, kinds = Random(f"{seed} {api}"), kinds_of_fault(SCENARIOS[api])
    chance.shuffle(kinds)
    faults = [kinds[index % len(kinds)] for index in range(total)]
    chance.shuffle(faults)
    with running_lab(SCENARIOS[api].fleet, worker=False) as lab:
        lab.start_worker(WORKER_ENV)
        tally = run(SCENARIOS[api](lab), faults, chance)
        if tally.problem:
            print(f"BROKEN {api}: {tally.problem}\n{lab.logs(last=30)}", flush=True)
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=204)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("apis", nargs="*", metavar="API", help=", ".join(SCENARIOS))
    arguments = parser.parse_args()
    if unknown := set(arguments.apis) - set(SCENARIOS):
        parser.error(f"there is no API {min(unknown)}. Choose from: {', '.join(SCENARIOS)}")
    describe_machine()
    apis, began = arguments.apis or list(SCENARIOS), time.monotonic()
    with ProcessPoolExecutor(len(apis)) as pool:
        tallies = list(pool.map(partial(_run_api, -(-arguments.faults // len(apis)), arguments.seed), apis))
    for api, tally in zip(apis, tallies, strict=True):
        print(f"{api}: {tally.struck.total()} faults in {count(tally.rounds, 'round')}. {tally.problem or 'All held.'}")
    struck = sum((tally.struck for tally in tallies), Counter[str]())
    print(f"{struck.total()} faults in {time.monotonic() - began:.0f} s: {dict(struck)}")
    sys.exit(any(tally.problem for tally in tallies))


if __name__ == "__main__":
    main()
