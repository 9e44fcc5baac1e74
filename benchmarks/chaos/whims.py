"""What the person does at any moment of a mixed round. Each act says whether it changed anything."""

import time
from collections.abc import Callable
from random import Random

from benchmarks.chaos.evidence import GRACE
from benchmarks.chaos.mishaps import TIME_TO_ERR, Strike, injected
from benchmarks.chaos.mixtures import Mixture, Policies, claimed_by, next_version, selecting
from benchmarks.chaos.person import Resource
from benchmarks.chaos.rounds import FLEET, POLICY, ROLLOUTS, WIDTH, Round
from slipway_operator.activities.kubeadm import rolled_back
from slipway_operator.core.controls import Controls
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import annotate, annotations_of, dig, name_of
from slipway_operator.core.status import PREFIX, fingerprint
from slipway_operator.core.versions import Version

_HAND_DOWN = 3
"""Seconds that a hub may take, once it has heard, to pass a pause or a stop on to a member."""


def mixture(current: Round) -> Mixture:
    assert isinstance(current.scenario, Mixture)
    return current.scenario


def policies(current: Round) -> Policies:
    assert isinstance(current.scenario, Policies)
    return current.scenario


def _await_heard(current: Round, resource: Resource) -> float:
    """Returns the time from which it binds. A rollout in a member cannot read the controls of its FleetRollout."""
    if resource.kind != FLEET:
        return time.time()

    def has_heard() -> bool:
        return resource.refresh().is_gone or resource.summary.observed == fingerprint(resource.obj)

    current.wait(f"{resource} to hear", has_heard)
    return time.time() + _HAND_DOWN


def halt(current: Round, resource: Resource, verb: str) -> bool:
    """Types `pause`, `cancel` or `delete`."""
    shows: dict[str, tuple[str, Callable[[Controls], bool]]] = {
        "pause": ("paused", lambda controls: controls.paused),
        "cancel": ("cancelled", lambda controls: controls.cancel),
        "delete": ("deleted", lambda controls: controls.deleting),
    }
    done, holds = shows[verb]
    if holds(resource.controls):
        return False
    current.note(f"meant to {verb}", about=resource)
    if not current.person.steer(resource, verb, shows=holds):
        return False
    since = _await_heard(current, resource)
    current.note(done, about=resource, at=since)
    resource.left_until = since + GRACE + TIME_TO_ERR if verb == "pause" else 0
    return True


def typing(verb: str) -> Strike:
    return lambda current, chance: halt(current, chance.choice(current.at_work), verb)


def set_pacing(current: Round, chance: Random) -> bool:
    if not (rollouts := [each for each in current.at_work if each.kind in ROLLOUTS]):
        return False
    resource = chance.choice(rollouts)
    gates = ",".join(filter(None, (annotations_of(resource.obj).get(f"{PREFIX}gates"), "node")))
    option, value = chance.choice([("max-unavailable", str(WIDTH)), ("gates", gates)])
    if option == "max-unavailable":
        current.note("allows", about=resource, detail=WIDTH)
    before = annotations_of(resource.obj).get(PREFIX + option)
    typed = current.person.type(resource.lab, "set", *resource.argument, f"--{option}", value)
    return not typed.exit_code and value != before


def approve_late(current: Round, chance: Random) -> bool:
    """The other resources go on meanwhile, and the approval is only for this one."""
    resource = mixture(current).start(current, chance, "commands", gated=True)
    resource.approves_from = time.time() + GRACE + TIME_TO_ERR
    current.go_on("its approval", lambda: current.person.has_noted("approved", about=resource))
    return True


def answer_a_failure(verb: str) -> Strike:
    def strike(current: Round, chance: Random) -> bool:
        person = current.person
        resource = mixture(current).start(current, chance, "commands", gated=True)
        person.excuses += 1
        with injected(current, "fail", None, f"echo {name_of(resource.obj)}", lab=resource.lab):
            current.go_on("the failure", lambda: person.failures(resource))
        if verb == "retry":
            return True
        failures = person.failures(resource)
        person.note_answer(resource, verb, failures)
        flags = chance.choice([[], ["--whole-node"]])
        if skipped := person.steer(resource, verb, *flags, shows=lambda controls: controls.answer_to(failures[0])):
            person.remember(verb, failures)
        return skipped

    return strike


def type_it_again(current: Round, chance: Random) -> bool:
    if not (rollouts := [each for each in current.at_work if each.kind != POLICY and each.work != "rollback"]):
        return False
    resource = chance.choice(rollouts)
    known = set(current.resources)
    mixture(current).make_way(current)
    command = current.person.take_up(
        resource, *resource.typed, until=lambda: "unchanged" in resource.commands[-1].output
    )
    current.look()
    if any(each.uid not in known for each in current.own) and resource in current.at_work:
        current.note("saw a second copy", about=resource)
    return not command.exit_code


def roll_back(current: Round, chance: Random) -> bool:
    """A worker node: with --cancel as soon as it has its new kubelet, or without once the upgrade has ended."""
    scenario = mixture(current)
    lab = current.lab
    began = time.time()

    def upgrades() -> list[Resource]:
        return [each for each in current.resources.values() if dig(each.obj, "spec", "upgrade") and not each.is_gone]

    def upgraded() -> list[str]:
        return [each.node for each in lab.timeline("kubelet") if each.time > began and each.node.startswith("worker")]

    current.go_on(
        "stopped upgrades to end", lambda: all(each.summary.finished for each in upgrades() if each.controls.stop)
    )
    if all(each.summary.finished for each in upgrades()):
        if not isinstance(scenario, Policies):
            scenario.start(current, chance, "upgrade")
        elif not _set_version(current, next_version(lab)):
            return False
    if not (current.until("an upgraded worker node", upgraded) and upgrades()):
        return False
    node = upgraded()[0]
    upgrade = holder if (holder := current.holder_of(node)) in upgrades() and holder else upgrades()[-1]
    if cancels := chance.random() < 0.5:
        current.note("meant to cancel", about=upgrade)
        current.note("took up", about=upgrade)
    else:
        current.go_on("the upgrade to end", lambda: upgrade.is_gone or upgrade.summary.finished)
    rollback = scenario.launch(current, lab, "rollback", str(upgrade), "--node", node, "--yes", *["--cancel"] * cancels)
    if not rollback:
        return False
    rollback.work = "rollback"
    if cancels:
        current.note("cancelled", about=upgrade)
    current.note("rolls back", node, rollback)
    current.note("expects", node, rollback, "restart kubelet")
    current.afterwards.callback(lab.patch, "Node", node, annotate({rolled_back.MARK: None}))
    if found := [each for each in current.own if each.kind == POLICY]:
        # A retry tells a policy to upgrade the node again, so first it has the chance to do that unasked.
        with current.leaving(found):
            current.go_on("the rollback to end", lambda: rollback.summary.finished)
            current.linger(2 * TIME_TO_ERR)
    return True


def _set_version(current: Round, version: Version) -> bool:
    found = [
        each for each in policies(current).policies(current) if each.obj["spec"]["kubernetesVersion"] != str(version)
    ]
    for policy in found:
        policies(current).edit(current, policy, {"kubernetesVersion": str(version)})
    return bool(found)


def _suspend(current: Round, policy: Resource) -> None:
    def lift() -> None:
        current.note("unsuspended", about=policy)
        if not policy.refresh().is_gone:
            policy.patch({"spec": {"suspend": False}})

    policies(current).edit(current, policy, {"suspend": True})
    current.note("suspended", about=policy)
    current.later(GRACE + TIME_TO_ERR, lift)


def suspend(current: Round, chance: Random) -> bool:
    found = [each for each in current.at_work if each.kind == POLICY and not each.controls.paused]
    if found:
        _suspend(current, chance.choice(found))
    return bool(found)


def take_the_version_back(current: Round, chance: Random) -> bool:
    """While its upgrade exists, and half of the time while the policy is suspended too."""

    def upgrading() -> bool:
        return any(
            dig(each.obj, "spec", "upgrade") and not each.summary.finished for each in current.resources.values()
        )

    running = min(version for node in current.lab.list("Node") if (version := kubelet_version(node)))
    if not upgrading():
        _set_version(current, next_version(current.lab))
    if not (policies(current).policies(current) and current.until("the policy's upgrade", upgrading)):
        return False
    for policy in policies(current).policies(current) if chance.random() < 0.5 else ():
        if not policy.controls.paused:
            _suspend(current, policy)
    with current.leaving(policies(current).policies(current)):
        struck = _set_version(current, running)
        current.linger(GRACE + TIME_TO_ERR)
    return struck


def narrow_the_selector(current: Round, chance: Random) -> bool:
    found = [each for each in current.at_work if each.kind == POLICY and len(claimed_by(each)) > 1]
    for policy in found[:1]:
        nodes = claimed_by(policy)
        nodes.remove(chance.choice(nodes[1:]))
        current.note("claims", about=policy, detail=" ".join(nodes))
        policies(current).edit(current, policy, {"nodeSelector": selecting(nodes)})
    return bool(found)
