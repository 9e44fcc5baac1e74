"""What the benchmarks share: a lab that goes away afterwards, an Operation, and figures beside their targets."""

import os
import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL
from slipway_operator.core.status import Phase, summary_of
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.servers import servers
from slipway_operator.lab.settings import Fleet


@contextmanager
def running_lab(
    fleet: Fleet, *, audit: bool = False, worker: bool = True, tuned: bool = True, temporal: bool = True
) -> Iterator[Lab]:
    # An install has bytecode. Without it, Temporal's sandbox would compile the workflows anew for every node.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory(prefix="slipway-benchmark-") as folder:
        lab = Lab.up(Path(folder), fleet, audit=audit, worker=False, temporal=temporal, detached=False)
        try:
            if not tuned:
                _restart_temporal_with_its_defaults(lab)
            if worker:
                lab.start_worker()
            yield lab
        finally:
            lab.down()


def _restart_temporal_with_its_defaults(lab: Lab) -> None:
    server = servers(lab.home)["temporal"]
    lab.kill("temporal")
    lab.processes.start("temporal", [word for word in server.argv if "--dynamic-config-value=" not in word], server.env)
    lab.processes.wait_ready("temporal", lambda: lab.answers(server.ready_url or ""))


def describe_machine() -> None:
    load = os.getloadavg()[0]
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, load {load:.1f}")


def start_operation(lab: Lab, name: str, spec: Json, **options: object) -> Json:
    annotations = {f"slipway.dev/{key.replace('_', '-')}": str(value) for key, value in options.items()}
    return lab.apply(OPERATION.new(name, annotations=annotations) | {"spec": spec})


def cycle(lab: Lab, nodes: list[str]) -> Json:
    """A custom workflow that drains each node, runs one command on it and uncordons it."""
    named: Json = {"key": "kubernetes.io/hostname", "operator": "In", "values": nodes}
    workers = {"key": CONTROL_PLANE_LABEL, "operator": "DoesNotExist"}
    selector = {"matchExpressions": [workers if nodes == lab.fleet.worker_names else named]}
    commands: list[Json] = [{"kubectlDrain": {}}, {"kubeadmUpgradeNode": {}}, {"kubectlUncordon": {}}]
    return {
        "custom": {"workflow": [{"spec": {"nodeSelector": selector, "template": {"spec": {"commands": commands}}}}]}
    }


def await_true(what: str, check: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not check():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.1)


def await_success(lab: Lab, name: str, *, kind: str = OPERATION.name, every: float = 0.5) -> None:
    while (summary := summary_of(lab.get(kind, name))).phase != Phase.SUCCEEDED:
        if summary.phase == Phase.FAILED:
            raise SystemExit(f"{name} failed: {summary.message}")
        time.sleep(every)


def peak_memory(lab: Lab, process: str = "worker") -> float:
    status = Path(f"/proc/{lab.processes.pid(process)}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def cpu_seconds(lab: Lab, process: str) -> float:
    fields = Path(f"/proc/{lab.processes.pid(process)}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def cpu_profile(lab: Lab, nodes: int) -> Iterator[None]:
    before = {name: cpu_seconds(lab, name) for name in lab.processes.running()}
    yield
    spent = {name: cpu_seconds(lab, name) - before.get(name, 0) for name in lab.processes.running()}
    print("CPU per node:", ", ".join(f"{name} {1000 * cpu / nodes:.0f} ms" for name, cpu in spent.items()))


def verdict(what: str, value: float, limit: float, unit: str = "") -> bool:
    met = value <= limit
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:.4g}{unit}, target at most {limit:.4g}{unit}", flush=True)
    return met
