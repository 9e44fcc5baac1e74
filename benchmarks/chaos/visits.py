"""Scenarios in which real apt updates the nodes' packages, and the faults of mirrors, installations and runtimes."""

from itertools import count
from random import Random
from typing import ClassVar

from benchmarks.chaos import scenarios
from benchmarks.chaos.evidence import DOWNLOAD, INSTALL, Facts
from benchmarks.chaos.mishaps import Strike, injected
from benchmarks.chaos.mixtures import CANARY, echo, nodes_of
from benchmarks.chaos.rounds import POLICY, SMALL, Round
from benchmarks.chaos.rules.visits import DRAINED, OF_KUBERNETES, PACKAGE
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, merged
from slipway_operator.core.status import with_options
from slipway_operator.lab.demo import deploy_shop
from slipway_operator.lab.handle import Lab

_KERNEL = "linux-image-amd64"
_RUNTIME = "runtime"


class Visits(scenarios.Single):
    """Before each round, the mirror gets a new library, runtime and kernel, and new packages of Kubernetes."""

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        self._releases = count(40)
        self._due: dict[str, str] = {}
        self.flaw = ""
        """That of the next release's runtime."""
        lab.call("real_packages")
        lab.call("publish", packages=dict.fromkeys(OF_KUBERNETES, "1.33.0-1"))
        for node in nodes_of(lab):
            lab.execute(node, "apt-get", "update")
            lab.execute(node, *INSTALL.split(), *OF_KUBERNETES)
        lab.apply(NODE_HOOK.new("firmware") | {"spec": {"whileDrained": echo(DRAINED)}})

    def release(self, *, drop_old: bool = False) -> dict[str, str]:
        number = next(self._releases)
        series = {"openssl": "3.0", "containerd": "2.1", _KERNEL: "6.1"} | dict.fromkeys(OF_KUBERNETES, "1.33")
        packages = {name: f"{each}.{number}-1" for name, each in series.items()}
        self.lab.call("publish", packages=packages, security=True, drop_old=drop_old, flaw=self.flaw)
        self.flaw = ""
        return packages

    def mend_the_runtime(self) -> None:
        self.lab.call("publish", packages={"containerd": self._due["containerd"]}, security=True)

    def set_the_scene(self, current: Round) -> None:
        self._due = self.release()
        current.note("asks for one visit")

    def survey(self, node: str) -> Facts:
        versions = {PACKAGE + name: version for name, version in self.lab.call("installed", node=node).items()}
        info = dig(self.lab.get("Node", node), "status", "nodeInfo")
        return versions | {_RUNTIME: info["containerRuntimeVersion"], "kernel": info["kernelVersion"]}

    def unpatched(self, since: float) -> list[str]:
        lacks = []
        for node in nodes_of(self.lab):
            facts = self.survey(node)
            number = int(facts[PACKAGE + _KERNEL].removeprefix("6.1.").removesuffix("-1"))
            wanted = {PACKAGE + "openssl": f"3.0.{number}-1", _RUNTIME: f"containerd://2.1.{number}"}
            wanted["kernel"] = f"6.1.0-{number}-amd64"
            if facts[PACKAGE + _KERNEL] < self._due[_KERNEL] or not wanted.items() <= facts.items():
                lacks.append(f"{node} has {facts}")
            if not any(run.start > since for run in self.lab.ledger(DRAINED, node=node)):
                lacks.append(f"{node} never ran its whileDrained command")
        return lacks


class Upgrade(Visits, scenarios.Kubeadm):
    fleet = scenarios.Kubeadm.fleet.model_copy(update={"workers": 2})
    share = 16
    reboots = True
    command = f"echo {DRAINED}"

    def manifest(self, number: int) -> Json:
        return merged(super().manifest(number), with_options({"packages": "all", "reboot": "if-required"}))

    def undone(self, number: int, since: float) -> list[str]:
        return [*super().undone(number, since), *self.unpatched(since)]


class SecurityUpdates(Visits):
    """One node at a time, so that the worker nodes after the canary are prepared ahead."""

    fleet = SMALL.model_copy(update={"workers": 4, "pace": 0.1})
    share = 12
    width: ClassVar[int] = 1
    has_agents = is_rollout = reboots = True
    command = INSTALL
    record_kind = "RolloutRecord"

    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        deploy_shop(lab)

    def set_the_scene(self, current: Round) -> None:
        super().set_the_scene(current)
        current.note("has the canary", CANARY)

    def manifest(self, number: int) -> Json:
        spec = {"packages": ["security"], "reboot": "IfRequired", "policy": {"canaryNodes": [CANARY]}}
        return NODE_ROLLOUT.new("updates") | {"spec": spec}

    def undone(self, number: int, since: float) -> list[str]:
        return self.unpatched(since)


class Upkeep(Visits, scenarios.MaintenancePolicy):
    """An upgrade, packages and a reboot are due together."""

    share = 6

    def manifest(self, number: int) -> Json:
        return merged(super().manifest(number), {"spec": {"packages": ["security"]}})

    def wind_up(self, current: Round) -> None:
        """What a policy has put off waits for its next check."""
        if current.person.has_noted("dropped versions") and current.at_work:
            current.subject.patch({"spec": {"checkInterval": "45s"}})

    def undone(self, number: int, since: float) -> list[str]:
        return [*scenarios.kubelets_not_at(self.lab, f"v1.33.{number}", nodes_of(self.lab)), *self.unpatched(since)]


def _visits(current: Round) -> Visits:
    assert isinstance(current.scenario, Visits)
    return current.scenario


def move_the_mirror(*, drop_old: bool) -> Strike:
    """While the first node downloads, or half of the time that versions are dropped, while it installs."""

    def strike(current: Round, chance: Random) -> bool:
        is_early = not drop_old or chance.random() < 0.5
        current.lab.fault("hang", None, DOWNLOAD if is_early else INSTALL, probe=is_early)
        current.scenario.keep_busy(current, chance)
        if struck := current.until("the first node", lambda: current.lab.faults()[-1]["struck"]):
            current.note("gave it work", about=current.subject)
            current.subject.beyond_repair = drop_old and is_early and current.subject.kind != POLICY
            current.note("dropped versions" if drop_old else "moved the mirror on")
            _visits(current).release(drop_old=drop_old)
        current.lab.clear_faults("hang")
        return struck

    return strike


def fail_an_installation(current: Round, _: Random) -> bool:
    current.person.excuses += 1
    with injected(current, "fail", None, INSTALL, output="E: No space left on device") as struck:
        return struck


def spoil_the_runtime(flaw: str) -> Strike:
    """Other faults strike while it is put back. Then it is mended and tried again, or the person cancels."""

    def strike(current: Round, chance: Random) -> bool:
        scenario, lab = _visits(current), current.lab
        scenario.flaw = flaw
        scenario.keep_busy(current, chance)
        current.person.excuses += 2 * scenario.width
        for fact in (_RUNTIME, f"{PACKAGE}containerd"):
            current.note("planted a flaw", detail=fact)

        def cure() -> None:
            current.set(ready_timeout=None)
            if chance.random() < 0.3:
                current.subject.beyond_repair = True
            else:
                current.note("mended the flaw")
                scenario.mend_the_runtime()

        def has_started() -> bool:
            return any(run.start > current.began for run in lab.ledger("restart containerd"))

        if struck := current.until("the new runtime", has_started):
            current.set(ready_timeout="8s")
            current.once_put_back(cure)
        return struck

    return strike
