"""python -m benchmarks.fleet [MEMBERS]: what each idle member costs the hub, beside a worker of the member's own."""

import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import await_true, cpu_seconds, describe_machine, running_lab, verdict
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import Fleet

_SETTLING, _IDLING = 10, 60
_EMPTY = Fleet(workers=0, pace=0)


def idle_cost(hub: Lab) -> tuple[float, float]:
    """The worker's resident megabytes, and its share of one core."""
    time.sleep(_SETTLING)
    before = cpu_seconds(hub, "worker")
    time.sleep(_IDLING)
    status = Path(f"/proc/{hub.processes.pid('worker')}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024, (cpu_seconds(hub, "worker") - before) / _IDLING


def main() -> None:
    describe_machine()
    members = int(sys.argv[1]) if sys.argv[1:] else 4
    with running_lab(_EMPTY) as hub, ExitStack() as stack:
        alone = idle_cost(hub)
        for number in range(members):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-benchmark-")))
            member = Lab.up(folder, _EMPTY, worker=False, temporal=False, detached=False)
            stack.callback(member.down)
            added = hub.slipway("fleet", "add", f"m{number}", "--kubeconfig", member.kubeconfig, "--no-own-worker")
            if added.exit_code:
                raise SystemExit(added.output)
            for name in ("kube-controller-manager", "kube-scheduler"):  # An idle member needs only its API server.
                member.kill(name)
        await_true("the hub to serve them all", lambda: hub.logs().count('"serving a member"') >= members)
        together = idle_cost(hub)
    memory, cpu = ((after - before) / members for before, after in zip(alone, together, strict=True))
    print(f"A worker with no members: {alone[0]:.0f} MB, {alone[1]:.2%} of a core")
    print(f"With {members} idle members: {together[0]:.0f} MB, {together[1]:.2%} of a core ({cpu:.2%} for each)")
    sys.exit(not verdict("memory for each idle member", memory, alone[0] / 10, " MB"))


if __name__ == "__main__":
    main()
