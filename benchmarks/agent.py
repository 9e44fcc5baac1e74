"""python -m benchmarks.agent --against CHECKOUT: the bundle's start time and memory beside that checkout's agent."""

import argparse
import asyncio
import sys
import time
from contextlib import aclosing
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.harness import cpu_seconds, describe_machine, peak_memory, running_lab, verdict
from slipway_operator.activities.bundles import own_bundle
from slipway_operator.core.agent_pods import FILE
from slipway_operator.core.node_task import NODE_TASK, NodeTaskSpec, new_task, task_status, tasks_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.watch import watch_objects
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.machines.containers import project_account
from slipway_operator.lab.processes import python_module
from slipway_operator.lab.settings import NAMESPACE, Fleet

_NODE = "worker-1"


class Start(NamedTuple):
    seconds: float
    cpu: float
    memory: float


async def start_once(lab: Lab, owner: str, command: list[str], env: dict[str, str]) -> Start:
    """From the start of the process until a watch sees that it has performed a task that was waiting for it."""
    argv = [*command, "--node", _NODE, "--owner", owner, "--namespace", NAMESPACE, "--host-root", str(lab.root(_NODE))]
    async with Kube(from_environment(str(lab.kubeconfig))) as kube:
        spec = NodeTaskSpec(node_name=_NODE, action="rehearse", step=owner)
        await kube.create(NODE_TASK, new_task(spec, owner, NAMESPACE))
        changes = watch_objects(kube, NODE_TASK, NAMESPACE, labels=tasks_of(owner, _NODE))
        began = time.monotonic()
        lab.processes.start(owner, argv, env)
        try:
            async with asyncio.timeout(120), aclosing(changes):
                async for _, task in changes:
                    if task_status(task).phase == "Succeeded":
                        break
            return Start(time.monotonic() - began, cpu_seconds(lab, owner), peak_memory(lab, owner))
        except TimeoutError:
            raise SystemExit(f"{owner} did not perform its task. Its log ends:\n{lab.logs(owner, last=15)}") from None
        finally:
            lab.processes.stop(owner)


def compare(lab: Lab, checkout: Path, python: str, rounds: int) -> bool:
    bundle, volume = own_bundle(), lab.home.state / "volume"
    project_account(volume, NAMESPACE, lab.home.settings.admin_token, lab.home.pki / "ca.crt")
    (volume / FILE).write_bytes(bundle.content)
    print(f"the bundle has {len(bundle.content) / 1024:.0f} KiB")
    ways = {
        "checkout": (
            [python, *python_module("starter", lab.env_of(checkout))[1:], "agent"],
            {"KUBECONFIG": str(lab.kubeconfig), "PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""},
        ),
        "bundle": (
            [python, *bundle.command(str(volume / FILE))[1:], f"--service-account={volume}"],
            {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(lab.home.settings.ports.api)},
        ),
    }
    starts: dict[str, list[Start]] = {name: [] for name in ways}
    for number in range(rounds + 1):
        for name, (command, env) in ways.items():
            starts[name].append(asyncio.run(start_once(lab, f"{name}-{number}", command, env)))
    # The first round only fills the caches, and gives the checkout its bytecode.
    middle = {name: Start(*map(median, zip(*each[1:], strict=True))) for name, each in starts.items()}
    for name, each in middle.items():
        print(f"{name}: {1000 * each.seconds:.0f} ms, {1000 * each.cpu:.0f} ms of CPU, {each.memory:.1f} MiB")
    ours, theirs = middle["bundle"], middle["checkout"]
    fast = verdict("start", 1000 * ours.seconds, 1000 * theirs.seconds / 3, " ms")
    return verdict("peak memory", ours.memory, theirs.memory / 2, " MiB") and fast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, required=True, metavar="CHECKOUT", help="one that has a .venv")
    parser.add_argument("--rounds", type=int, default=9, help="how often each starts")
    arguments = parser.parse_args()
    checkout = arguments.against.absolute()
    if not (python := checkout / ".venv/bin/python").exists():
        parser.error(f"--against: there is no {python}. Install that checkout's libraries there.")
    if arguments.rounds < 1:
        parser.error("--rounds: give at least 1")
    describe_machine()
    with running_lab(Fleet(control_planes=0, workers=1, agents="none"), worker=False) as lab:
        sys.exit(not compare(lab, checkout, str(python), arguments.rounds))


if __name__ == "__main__":
    main()
