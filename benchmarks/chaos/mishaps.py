"""Faults in the rollout's own affairs: people who meddle, nodes that are unwell, and calls and commands that misbehave.

Each says whether it hit anything. Most hold a command in mid-run, so that what they do falls inside a step.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from random import Random

from benchmarks.chaos.audit import NODE_LOCK
from benchmarks.chaos.evidence import GRACE
from benchmarks.chaos.rounds import Round
from benchmarks.harness import await_true
from slipway_operator.core.kinds import DEPLOYMENT
from slipway_operator.core.nodes import is_cordoned
from slipway_operator.core.objects import OWNER_UID, dig, name_of
from slipway_operator.core.status import Phase
from slipway_operator.lab.admin import Rejected
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.settings import NAMESPACE

Strike = Callable[[Round, Random], bool]
TIME_TO_ERR = 2.5
"""Seconds for which Slipway is given the chance to do the wrong thing."""
_TIMEOUT, _LATENESS = 3, 15


@contextmanager
def injected(
    current: Round, kind: str, node: str | None = None, step: str = "", *, lab: Lab | None = None, **details: object
) -> Iterator[bool]:
    """Lets the round go on until the fault strikes. Yields whether it did, and clears it afterwards."""
    lab = lab or current.lab
    lab.fault(kind, node, step, **details)
    try:
        yield current.until(f"{kind} to strike", lambda: any(f["struck"] for f in lab.faults() if f["kind"] == kind))
    finally:
        lab.clear_faults(kind)


@contextmanager
def _under_a_command(current: Round) -> Iterator[str]:
    """Yields the node whose command is held, or nothing if no command was left to run."""
    with injected(current, "hang", None, current.scenario.command) as struck:
        running = [run.node for run in current.lab.ledger(current.scenario.command) if run.end is None]
        yield running[0] if struck and running else ""


def _time_out(current: Round) -> None:
    current.person.excuses += 2
    current.set(command_timeout=f"{_TIMEOUT}s")
    current.wait("the command to time out", current.failures)


def cancel(current: Round, _: Random) -> bool:
    if struck := bool(current.at_work):
        current.cancel()
    return struck


def delete(current: Round, _: Random) -> bool:
    if struck := bool(current.at_work):
        current.delete(current.subject)
    return struck


def apply_again(current: Round, chance: Random) -> bool:
    """As from an export: the next resource has this one's name, and the answers that this one was given."""
    if current.until("an answer to inherit", lambda: current.person.answers):
        current.scenario.inherited = current.person.answers
    return delete(current, chance)


def stop_under_a_command(stop: Strike) -> Strike:
    def strike(current: Round, chance: Random) -> bool:
        with _under_a_command(current) as node:
            if node:
                if current.scenario.has_agents and chance.random() < 0.5:
                    _time_out(current)
                stop(current, chance)
                time.sleep(TIME_TO_ERR)
        return bool(node)

    return strike


def skip_under_a_command(current: Round, chance: Random) -> bool:
    with _under_a_command(current) as node:
        if node:
            _time_out(current)
            current.answer(chance.choice(["skip", "skip-node"]), current.failures())
            time.sleep(TIME_TO_ERR)
    return bool(node) and cancel(current, chance)


def cancel_in_temporal(current: Round, _: Random) -> bool:
    """It counts as cancelled once the worker has had the time to hear of it."""
    with _under_a_command(current) as node:
        request = ("temporal", "workflow", "cancel", "--workflow-id", current.subject.refresh().summary.workflow_id)
        if node:
            current.note("meant to cancel")
        if not node or current.lab.run(*request).exit_code:
            return False
        with suppress(TimeoutError):
            await_true("the worker to hear", lambda: current.subject.refresh().summary.phase == Phase.CANCELLING, 30)
        current.note("cancelled")
    return True


def remove(kind: str, *, restart: Strike | None = None) -> Strike:
    """Deletes the resource's objects of one kind: those of the node that runs a command, if they are a node's."""

    def strike(current: Round, chance: Random) -> bool:
        lab, name = current.lab, kind or current.scenario.record_kind
        with _under_a_command(current) as node:
            found = lab.list(name, labels=f"{OWNER_UID}={current.subject.uid}") if node else []
            chosen = [obj for obj in found if dig(obj, "spec", "nodeName", default=node) == node]
            if name == "Lease":
                chosen = [obj for obj in chosen if name_of(obj) == NODE_LOCK + node]
            for obj in chosen:
                with suppress(Rejected):
                    lab.delete(name, name_of(obj), NAMESPACE)
            if chosen:
                current.note("unlock" if name == "Lease" else f"{name} deleted", node)
                current.person.excuses += 2
                current.subject.beyond_repair |= name == "ConfigMap"
                restart(current, chance) if restart else time.sleep(GRACE)
        return bool(chosen)

    return strike


def uncordon(current: Round, _: Random) -> bool:
    """A pod then lands on the node."""
    lab, labels = current.lab, {"app": "visitor"}
    with _under_a_command(current) as node:
        if not node or not is_cordoned(lab.get("Node", node)):
            return False
        lab.patch("Node", node, {"spec": {"unschedulable": None}})
        current.note("uncordon", node)
        pod = {
            "nodeSelector": {"kubernetes.io/hostname": node},
            "tolerations": [{"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}],
            "containers": [{"name": "app", "image": "app:1"}],
        }
        spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
        name = f"visitor-{time.time_ns()}"
        lab.apply(DEPLOYMENT.new(name, "default") | {"spec": spec})
        current.afterwards.callback(lab.delete, DEPLOYMENT.name, name)
        time.sleep(GRACE)
    return True


def control_plane_down(current: Round, chance: Random) -> bool:
    """While another is being worked on, and until Slipway has had the time to go on."""
    lab, names = current.lab, current.lab.fleet.control_plane_names
    kind, part = chance.choice(
        [("kubelet-down", ""), ("static-pod-down", "etcd"), ("static-pod-down", "kube-apiserver")]
    )
    with _under_a_command(current) as node:
        if node not in names:
            return False
        lab.fault(kind, chance.choice([name for name in names if name != node]), part)
        time.sleep(GRACE + 0.5)
    time.sleep(TIME_TO_ERR)
    lab.clear_faults(kind)
    return True


def attach_a_volume(current: Round, _: Random) -> bool:
    with _under_a_command(current) as node:
        if not node:
            return False
        current.lab.fault("volume-attached", node)
        time.sleep(GRACE + 0.5)
    time.sleep(TIME_TO_ERR)
    current.lab.clear_faults("volume-attached")
    return True


def come_back_with(*kinds: str) -> Strike:
    def strike(current: Round, chance: Random) -> bool:
        with injected(current, chance.choice(kinds)) as struck:
            time.sleep(TIME_TO_ERR * struck)
        return struck

    return strike


def _fill(current: Round, nodes: list[str]) -> None:
    lab = current.lab
    for node in nodes:
        lab.fault("full-node", node)
        await_true("the node to fill", lambda: lab.faults()[-1]["struck"])
    current.afterwards.callback(lab.clear_faults, "full-node")


def fill_the_nodes(current: Round, chance: Random) -> bool:
    """No worker node has room for an agent, until its turn has come and the person has made some."""
    _fill(current, current.lab.fleet.worker_names)
    current.scenario.keep_busy(current, chance)
    struck = current.until("a full node's turn", lambda: "worker-" in current.subject.refresh().summary.waiting_for)
    time.sleep(TIME_TO_ERR)
    current.lab.clear_faults("full-node")
    return struck


def override_a_full_node(current: Round, chance: Random) -> bool:
    """The node stays full, and the person lets it be drained before it has an agent."""
    node = current.lab.list("Pod", "default", labels="app=shop")[0]["spec"]["nodeName"]
    _fill(current, [node])
    current.note("agent overridden", node)
    current.scenario.keep_busy(current, chance, override=f"agent/{node}")
    return True


def slow_evictions(current: Round, _: Random) -> bool:
    """No eviction is answered, and the drain must fail at its deadline all the same."""
    with injected(current, "api-slow", None, "POST eviction", count=0) as struck:
        if struck:
            current.person.excuses += 2
            current.set(drain_timeout=f"{_TIMEOUT}s")
            current.note("failure due", at=time.time() + _TIMEOUT + _LATENESS)
            current.wait("the drain to time out", current.failures)
            current.note("saw it time out")
            current.set(drain_timeout=None)
    return struck


def talk(current: Round, _: Random) -> bool:
    """Every command from now on."""
    lab = current.lab
    lab.fault("talkative", count=0)
    current.afterwards.callback(lab.clear_faults, "talkative")
    return current.until(
        "a command", lambda: any(each["struck"] for each in lab.faults() if each["kind"] == "talkative")
    )


def answer_stale(current: Round, _: Random) -> bool:
    """A command fails twice, and the answer to its first failure is given again, as a skip too, at its second."""
    lab, command = current.lab, current.scenario.command
    with _under_a_command(current) as node:
        if not node:
            return False
        lab.fault("fail", node, command, count=0)
    current.person.excuses += 2
    current.wait("the first failure", current.failures)
    first = current.failures()
    current.answer("retry", first)
    current.wait("the second failure", current.failures)
    current.set(retry=first[0].token, skip=first[0].token)
    lab.clear_faults("fail")
    time.sleep(TIME_TO_ERR)
    return True
