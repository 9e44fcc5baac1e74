"""The faults that a chaos run draws from. Each says whether it hit anything, once the lab's servers answer again."""

import json
import time
from collections.abc import Callable
from random import Random

from benchmarks.harness import await_true
from lab.handle import Lab

WORKER_ENV = {"SLIPWAY_RESYNC": "2"}
"""A lost workflow is found by the resync, and a minute for each would make the run slow."""

Strike = Callable[[Lab, Random], bool]
_WRITES = ("worker PATCH", "worker POST", "worker DELETE", "worker PATCH nodes", "worker PATCH status", "agent PATCH")


def _restart(name: str) -> Strike:
    def strike(lab: Lab, chance: Random) -> bool:
        lab.kill(name)
        time.sleep(chance.uniform(0, 1))
        lab.start_worker(WORKER_ENV) if name == "worker" else lab.start(name)
        return True

    return strike


def _by_proxy(kind: str, *steps: str, **details: object) -> Strike:
    def strike(lab: Lab, chance: Random) -> bool:
        lab.fault(kind, None, chance.choice(steps), count=chance.randint(1, 4), **details)
        try:
            await_true("a request to strike", lambda: lab.faults()[-1]["struck"], 3)
        except TimeoutError:
            lab.clear_faults(kind)
            return False
        return True

    return strike


def _terminate(lab: Lab, chance: Random) -> bool:
    listed = lab.run("temporal", "workflow", "list", "--query", "ExecutionStatus='Running'", "--output", "json")
    running = sorted(each["execution"]["workflowId"] for each in json.loads(listed.stdout or "[]"))
    terminate = ("temporal", "workflow", "terminate", "--workflow-id")
    return bool(running) and lab.run(*terminate, chance.choice(running)).exit_code == 0


def _wipe(lab: Lab, _: Random) -> bool:
    lab.wipe_temporal()
    return True


FAULTS: dict[str, Strike] = {
    "worker killed": _restart("worker"),
    "Temporal killed": _restart("temporal"),
    "API server killed": _restart("kube-apiserver"),
    "watches expired": _by_proxy("api-expire-watches", "WATCH"),
    "watches silenced": _by_proxy("api-silence", "WATCH"),
    "409": _by_proxy("api-error", *_WRITES, status=409),
    "429": _by_proxy("api-error", *_WRITES, "worker GET", "agent GET", status=429),
    "500": _by_proxy("api-error", *_WRITES, "worker GET", "agent GET", status=500),
    "reply lost": _by_proxy("api-lost-reply", *_WRITES),
    "workflow terminated": _terminate,
    "Temporal's database lost": _wipe,
}
