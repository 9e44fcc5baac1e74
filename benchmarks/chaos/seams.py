"""Faults of mixed rounds: trouble with a node, a plan or a mirror at the moment when two features meet."""

import base64
import gzip
import time
from random import Random

from benchmarks.chaos.evidence import GRACE, HOOK
from benchmarks.chaos.mishaps import injected
from benchmarks.chaos.mixtures import CANARY, DEGRADED, GPU, SOAK, Fleets, claimed_by, echo
from benchmarks.chaos.person import Resource
from benchmarks.chaos.rounds import FLEET, Round
from benchmarks.chaos.whims import halt, mixture, policies
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.kinds import CONFIG_MAP, POD
from slipway_operator.core.objects import dig, name_of
from slipway_operator.lab.settings import NAMESPACE

_TIME_TO_NAME = 60


def look_for(current: Round, resource: Resource, words: str) -> None:
    """Reads the status until it names the cause of a wait. The rules judge whether it has."""
    deadline = time.time() + _TIME_TO_NAME

    def is_named() -> bool:
        time.sleep(0.5)
        text = current.person.read_status(resource).lower()
        return all(word in text for word in words.lower().split()) or time.time() > deadline

    current.note("looks for", about=resource, detail=words)
    current.go_on(f"the status to say {words}", is_named)


def await_the_gate(current: Round, chance: Random, work: str) -> Resource:
    """Starts a rollout, and leaves it at its gate with its plan read."""
    resource = mixture(current).start(current, chance, work, gated=True)
    resource.approves_from = float("inf")
    current.go_on("its gate", lambda: resource.summary.questions and current.person.read_plan(resource))
    return resource


def _a_worker_to_reboot(current: Round, chance: Random) -> str:
    resource = mixture(current).start(current, chance, "reboot", gated=True)
    return max(act.node for act in current.person.notes if act.what == "expects" and act.owner == resource.uid)


def lose_the_gpus(current: Round, chance: Random) -> bool:
    node = _a_worker_to_reboot(current, chance)
    with injected(current, "lost-devices", node) as struck:
        if struck and (holder := current.holder_of(node)) and not holder.controls.stop:
            look_for(current, holder, f"{node} {GPU}")
    return struck


def never_come_back(current: Round, chance: Random) -> bool:
    """The person cancels the rollout, and gives each override that its status advises until it has ended."""
    node = _a_worker_to_reboot(current, chance)
    with injected(current, "stuck-boot", node) as struck:
        if not (struck and (holder := current.holder_of(node))):
            return False
        look_for(current, holder, f"{node} is not ready")
        current.person.excuses += bool(holder.parent)
        halt(current, holder, "cancel")

        def has_ended() -> bool:
            time.sleep(0.5)
            if not (ended := holder.is_gone or holder.summary.finished) and (
                words := current.person.advice(holder, "set")
            ):
                current.note("overrode", node, holder)
                current.person.type(holder.lab, *words)
            return ended

        current.go_on("the cancellation to end", has_ended)
    return True


def canary_down_unwatched(current: Round, chance: Random) -> bool:
    """For longer than the soak, while no worker runs. In a fleet the canary is the member."""
    scenario = mixture(current)
    fleets = [each for each in current.own if each.kind == FLEET]
    resource = fleets[0] if fleets else scenario.start(current, chance, "canary")
    lab = scenario.labs[0]

    def soaks() -> bool:
        states = [each.get("state") for each in dig(resource.obj, "status", "clusters", default=[])]
        return "Soaking" in states or "to soak" in resource.summary.waiting_for

    current.until("the soak", lambda: soaks() or resource not in current.at_work)
    if not (soaks() and scenario.stop_worker(current)):
        return False
    lab.fault("kubelet-down", CANARY)
    time.sleep(SOAK)
    lab.clear_faults("kubelet-down")
    scenario.start_worker(current)
    return True


def alter_the_plan(current: Round, chance: Random) -> bool:
    """The ConfigMap is immutable, so it is replaced. The worker is restarted, and has only that to go by."""
    resource = await_the_gate(current, chance, "commands")
    lab = resource.lab
    stored = lab.get(CONFIG_MAP.name, f"slipway-plan-{resource.uid}", NAMESPACE)
    ((key, packed),) = stored["binaryData"].items()
    plan = gzip.decompress(base64.b64decode(packed))
    altered = plan.replace(b'["echo","patch-', b'["echo","altered-')
    mixture(current).stop_worker(current)
    lab.delete(CONFIG_MAP.name, name_of(stored), NAMESPACE)
    stored["binaryData"][key] = base64.b64encode(gzip.compress(altered)).decode()
    del stored["metadata"]["resourceVersion"]
    lab.request("POST", f"/api/v1/namespaces/{NAMESPACE}/configmaps", stored)
    current.note("lost the plan", about=resource)
    resource.beyond_repair = True
    resource.approves_from = 0
    mixture(current).start_worker(current)
    return altered != plan


def add_a_hook_late(current: Round, chance: Random) -> bool:
    """Between the reading of a plan and its approval. Rollouts that are planned later get it."""
    resource = await_the_gate(current, chance, chance.choice(["reboot", "commands"]))
    resource.lab.apply(NODE_HOOK.new("late") | {"spec": {"before": echo(f"{HOOK}late")}})
    current.afterwards.callback(resource.lab.delete, NODE_HOOK.name, "late")
    resource.approves_from = 0
    return True


def degrade_the_storage(current: Round, chance: Random) -> bool:
    def label(value: str | None) -> None:
        for lab in current.scenario.labs:
            lab.patch("Node", "cp-1", {"metadata": {"labels": {DEGRADED: value}}})

    mixture(current).guard(current, chance, with_a_check=True)
    label("true")
    current.note("degraded", at=time.time() - GRACE)
    resource = mixture(current).start(current, chance, "commands")
    mixture(current).keep_busy(current, chance)
    look_for(current, resource, "HealthCheck storage")
    current.note("mended")
    label(None)
    return True


def block_a_drain(current: Round, chance: Random) -> bool:
    """The policy must give the node back, name the pod, and reboot the node once the pod has gone."""
    scenario = policies(current)
    lab = current.lab
    node = scenario.ask_for_a_reboot(chance.choice(lab.fleet.worker_names))
    spec = {"nodeName": node, "containers": [{"name": "job", "image": "job:1"}]}
    lab.apply(POD.new("long-job", "default", annotations={"karpenter.sh/do-not-disrupt": "true"}) | {"spec": spec})
    current.note("blocked a drain", node)
    earlier = len(lab.timeline("uncordon", node=node))
    scenario.lead(current, chance, options={"drainTimeout": "3s"})
    (policy,) = [each for each in scenario.policies(current) if node in claimed_by(each)]
    other = [each for each in lab.fleet.worker_names if each != node]
    scenario.start(current, chance, "commands", nodes=other)
    with current.leaving([policy]):
        current.go_on("the node to be given back", lambda: lab.timeline("uncordon", node=node)[earlier:])
        look_for(current, policy, "long-job")
        lab.delete(POD.name, "long-job")
    for each in scenario.policies(current):
        scenario.edit(current, each, {"policy": None})
    return True


def release_a_patch(current: Round, _: Random) -> bool:
    """Once the member's upgrade has begun, and before the hub's has."""
    scenario = current.scenario
    assert isinstance(scenario, Fleets)
    (promotion,) = [each for each in current.own if each.kind == FLEET]

    def has_begun(index: int) -> bool:
        return any(run.start > current.began for run in scenario.labs[index].ledger("upgrade apply"))

    current.until("the member's upgrade", lambda: has_begun(0) or promotion not in current.at_work)
    if hits := promotion in current.at_work and not has_begun(1):
        scenario.release_a_patch()
    return hits
