"""python -m benchmarks.chaos [--faults N] [--seed N] [SCENARIO ...]: keeps Slipway at work under seeded faults."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.run import SCENARIOS, is_mixed, run_alone, share_of
from benchmarks.harness import describe_machine
from slipway_operator.core.text import count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="for all the scenarios that run")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", action="append", choices=FAULTS, metavar="FAULT", help="draw only from those named")
    parser.add_argument("--labs", type=int, default=4, help="how many scenarios run at once")
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"there is no scenario {min(unknown)}. Choose from: {', '.join(SCENARIOS)}")
    describe_machine()
    names = arguments.scenarios or list(SCENARIOS)
    began = time.monotonic()
    totals = [share_of(name, names, arguments.faults) for name in names]
    with ProcessPoolExecutor(arguments.labs) as pool:
        tallies = list(pool.map(partial(run_alone, arguments.seed, arguments.only or []), names, totals))
    for name, tally in zip(names, tallies, strict=True):
        extent = f"{tally.struck.total()} faults in {count(tally.rounds, 'round')} and {tally.seconds:.0f} s"
        print(f"{name}: {extent}. {tally.problem or 'All held.'}")
    struck = sum((tally.struck for tally in tallies), Counter[str]())
    mixed = sum(tally.struck.total() for name, tally in zip(names, tallies, strict=True) if is_mixed(name))
    print(
        f"{struck.total()} faults, {mixed} of them in mixed rounds, in {time.monotonic() - began:.0f} s: {dict(struck)}"
    )
    sys.exit(any(tally.problem for tally in tallies))


if __name__ == "__main__":
    main()
