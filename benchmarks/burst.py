"""python -m benchmarks.burst [COUNT]: many resources created at once, with two workers to share them."""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import cpu_seconds, describe_machine, peak_memory, running_lab, start_operation, verdict
from slipway_operator.core.objects import dig
from slipway_operator.lab.settings import Fleet

_PATIENCE = 1800


def main() -> None:
    describe_machine()
    size = int(sys.argv[1]) if sys.argv[1:] else 1000
    # Dry runs, because real ones would only queue for the one node's lock.
    spec = {"executionMode": "DryRun", "renewCertificates": {}}
    with running_lab(Fleet(workers=0, pace=0)) as lab:
        lab.start_worker(name="second")
        began = time.monotonic()
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: start_operation(lab, f"burst-{number}", spec), range(size)))
        phases: Counter[str] = Counter()
        while phases["Succeeded"] + phases["Failed"] < size and time.monotonic() < began + _PATIENCE:
            time.sleep(3)
            phases = Counter(dig(each, "status", "phase") for each in lab.list("Operation"))
        print(f"{size} operations in {time.monotonic() - began:.0f} s: {dict(phases)}")
        met = [verdict("operations that did not succeed", size - phases["Succeeded"], 0)]
        spent = {name: cpu_seconds(lab, name) for name in ("worker", "second")}
        met.append(
            verdict("the busier worker's share of their CPU time", max(spent.values()) / sum(spent.values()), 0.67)
        )
        met += [verdict(f"{name}'s memory", peak_memory(lab, name), 300, " MB") for name in spent]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
