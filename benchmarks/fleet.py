"""python -m benchmarks.fleet [MEMBERS]: what a hub and `list --fleet` cost, also when some members do not answer.

Each member is a real API server and etcd, and takes about 300 MB.
"""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks.harness import await_true, cpu_seconds, describe_machine, running_lab, verdict
from slipway_operator.activities.maintenance.decisions import is_ready
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

_SETTLING, _IDLING = 10, 60
_EMPTY = Fleet(workers=0, pace=0)
_TRIES = 3
_PATIENCE = 5
"""How long `list --fleet` waits for a first answer."""


def idle_cost(hub: Lab) -> tuple[float, float]:
    """The worker's resident megabytes, and its share of one core."""
    time.sleep(_SETTLING)
    before = cpu_seconds(hub, "worker")
    time.sleep(_IDLING)
    status = Path(f"/proc/{hub.processes.pid('worker')}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024, (cpu_seconds(hub, "worker") - before) / _IDLING


def add_member(hub: Lab, name: str, stack: ExitStack) -> Lab:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-benchmark-")))
    member = Lab.up(folder, _EMPTY, worker=False, temporal=False, detached=False)
    stack.callback(member.down)
    for process in ("kube-controller-manager", "kube-scheduler", "machines"):  # An idle member needs none of these.
        member.kill(process)
    if (added := hub.slipway("fleet", "add", name, "--kubeconfig", member.kubeconfig, "--no-own-worker")).exit_code:
        raise SystemExit(added.output)
    member.apply(MAINTENANCE_POLICY.new("cluster") | {"spec": {"kubernetesVersion": member.fleet.version}})
    await_served(member)
    return member


def await_served(member: Lab) -> None:
    await_true("the hub to serve a policy", lambda: is_ready(member.get(MAINTENANCE_POLICY.name, "cluster")))


@contextmanager
def silenced(members: Sequence[Lab]) -> Iterator[None]:
    """A stopped API server accepts connections and never answers, which is worse than a refusal."""
    pids = [pid for member in members if (pid := member.processes.pid("kube-apiserver"))]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def seconds(work: Callable[[], object], tries: int = _TRIES) -> float:
    def once() -> float:
        began = time.monotonic()
        work()
        return time.monotonic() - began

    return median(once() for _ in range(tries))


def list_fleet(hub: Lab, members: int, silent: int) -> None:
    states = [row["state"] for row in json.loads(hub.slipway("list", "--fleet", "-o", "json").stdout)]
    if states != ["Unreachable"] * silent + ["Idle"] * (members + 1 - silent):
        raise SystemExit(f"list --fleet gave {states}")


def edit_policy(member: Lab) -> None:
    limit = member.get(MAINTENANCE_POLICY.name, "cluster")["metadata"]["generation"] + 3
    member.patch(MAINTENANCE_POLICY.name, "cluster", {"spec": {"historyLimit": limit}})
    await_served(member)


def main() -> None:
    describe_machine()
    size = int(sys.argv[1]) if sys.argv[1:] else 50
    silent = max(1, size // 10)
    with running_lab(_EMPTY) as hub, ExitStack() as stack:
        alone = idle_cost(hub)
        members = [add_member(hub, f"m{number}", stack) for number in range(size)]
        together = idle_cost(hub)
        in_turn = seconds(lambda: [member.slipway("list") for member in members], tries=1)
        listing = seconds(lambda: list_fleet(hub, size, 0))
        editing = seconds(lambda: edit_policy(members[-1]), tries=9)
        with silenced(members[:silent]):
            time.sleep(_IDLING)  # By then the hub has given their connections up, and keeps trying.
            listing_despite = seconds(lambda: list_fleet(hub, size, silent))
            editing_despite = seconds(lambda: edit_policy(members[-1]), tries=9)
    memory, cpu = ((after - before) / size for before, after in zip(alone, together, strict=True))
    print(f"A worker with no members: {alone[0]:.0f} MB, {alone[1]:.2%} of a core")
    print(f"With {size} idle members: {together[0]:.0f} MB, {together[1]:.2%} of a core ({cpu:.2%} for each)")
    print(f"slipway list in each member in turn: {in_turn:.1f} s")
    print(f"From a policy's edit to Ready, when all answer: {editing:.2f} s")
    met = [
        verdict("memory for each idle member", memory, alone[0] / 10, " MB"),
        verdict("list --fleet", listing, in_turn / 10, " s"),
        verdict(f"list --fleet with {silent} silent", listing_despite, listing + _PATIENCE + 1, " s"),
        verdict(f"a policy's edit with {silent} silent", editing_despite, 2 * editing, " s"),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
