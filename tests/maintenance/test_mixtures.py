"""S12 and S15 for two policies among people, other rollouts and failures. The world checks S12 at every step."""

from datetime import timedelta
from random import Random

import pytest

from slipway_operator.activities.kubeadm.rolled_back import MARK
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.objects import annotate
from slipway_operator.core.status import Phase
from slipway_operator.core.versions import Version
from tests.support.policy_world import World, child_of, patch

POOL = {"matchLabels": {"pool": "batch"}}
REST = {"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["batch"]}]}
EDITS = {
    "kubernetesVersion": [None, "v1.33.5", "v1.33", "v1.34.1", "v1.34", "v1.34", "v1.35", "v1.99.0"],
    "reboot": ["Never", "IfRequired", "IfRequired"],
    "packages": [None, ["security"], ["security"], ["all", "curl"]],
    "suspend": [True, False, False, False],
    "policy": [{}, {}, {"exclude": ["a"]}, {"canaryNodes": ["b"]}, {"window": ["00:00-12:00"]}, {"timeZone": "?"}],
}
AILMENTS = ["budget", "budget", "preflight", "agent", "kubelet", "sticky", "reverts"]
AILMENTS += ["mirror", "download", "runtime", "undoes"]
PACKAGES = ["openssl", "kernel", "containerd"]


def someone_acts(world, chance):
    name = chance.choice(list(world.policies))
    node = chance.choice(sorted(world.nodes))
    run = chance.choice(world.open_runs or [None])
    match chance.randrange(17):
        case 0 | 1 | 2:
            world.edit(name, **{key: chance.choice(EDITS[key]) for key in chance.sample(list(EDITS), 2)})
        case 3:
            world.edit(renewCertificatesWithin=chance.choice([None, "30d", "120d"]))
        case 4 if node != "cp":
            world.nodes[node]["metadata"]["labels"]["pool"] = chance.choice(["batch", "web"])
        case 5:
            world.sentinels.add(node)
        case 6:
            world.ailments ^= {(node, chance.choice(AILMENTS))}
        case 7:
            world.now += timedelta(hours=chance.choice([1, 2, 500]))
        case 8 if world.kubelet(node) != "v1.33.5":
            world.roll_back(node)
        case 9:
            world.add(NODE_ROLLOUT.new(f"manual-{world.now:%j%H%M%S}") | {"spec": {"reboot": "Always"}})
        case 10 if run:
            run.set(*chance.choice([("cancel", "true"), ("paused", "true"), ("paused", None)]))
        case 11:
            gone = chance.choice(world.runs or [None])
            world.runs = [each for each in world.runs if each is not gone]
        case 12:
            world.retry(name)
        case 13:
            world.create(name, **world.policies[name]["spec"])
        case 14 if len(world.nodes) < 6:
            world.join(f"n{len(world.nodes)}", pool=chance.choice(["batch", "web"]))
        case 15 | 16:
            world.publish(chance.choice(PACKAGES))


def end_what_needs_a_person(world):
    for run in world.open_runs:
        run.set("paused", None)
        if not child_of(run.obj) or run.summary.phase == Phase.FAILED:
            run.set("cancel", "true")
    world.settle()


@pytest.mark.parametrize("seed", range(8))
def test_whatever_happens_policies_do_only_what_is_asked_and_come_to_rest(seed):
    chance = Random(seed)
    duties = {"kubernetesVersion": "v1.34", "packages": ["security"], "reboot": "IfRequired"}
    world = World(**duties, renewCertificatesWithin="120d", nodeSelector=REST)
    world.create("batch", **duties, nodeSelector=POOL)
    world.join("c", pool="batch")
    for _ in range(200):
        # A policy often lags behind its rollout, as it does when the worker has just come back.
        if chance.random() < 0.6:
            world.think(chance.choice(list(world.policies)), lost=chance.random() < 0.1)
        for run in world.open_runs * 2:
            if not run.summary.finished:
                world.tick(run, chance.choice)
        if chance.random() < 0.2:
            someone_acts(world, chance)
        assert len([run for run in world.runs if child_of(run.obj)]) <= 2 * (3 + 2)

    world.ailments = {each for each in world.ailments if each[1] not in ("kubelet", "runtime")}
    world.edit(**duties, renewCertificatesWithin="30d", suspend=False, policy={})
    world.edit("batch", **duties, suspend=False, policy={})
    for _ in range(3):
        end_what_needs_a_person(world)
    world.checks_pass(7)
    disruptions = {key: times for key, times in world.done.items() if key[1] in ("drain", "boot", "install-packages")}
    world.checks_pass(2)
    assert disruptions.items() <= world.done.items()
    assert not world.open_runs
    for shown in world.shown.values():
        assert shown.reason == "UpToDate" or shown.memory.troubles or shown.memory.obstacles
        assert not shown.memory.troubles or "slipway retry" in shown.summary.message

    world.ailments.clear()
    world.rolled_back.clear()
    for node in world.nodes.values():
        patch(node, annotate({MARK: None}))
    target = "v1.35.1" if world.components >= Version(1, 35, 0) else "v1.34.3"
    for name in world.policies:
        world.edit(name, kubernetesVersion=target)
        world.retry(name)
    world.publish("kernel")
    world.done.clear()
    world.checks_pass(2)
    assert not any(map(world.pending, world.nodes))
    assert {world.done[node, step] for node in world.nodes.keys() - {"cp"} for step in ("drain", "boot")} == {1}
    assert [each.reason for each in world.shown.values()] == ["UpToDate"] * 2
    assert ({world.kubelet(node) for node in world.nodes}, world.sentinels) == ({target}, set())
    assert world.expiry > world.now + timedelta(days=30)


@pytest.mark.parametrize("seed", range(8))
def test_whatever_is_due_each_worker_that_needs_it_is_visited_once(seed):
    chance = Random(seed)
    care = {"packages": ["all"], "reboot": "IfRequired"}
    world = World(**care, nodeSelector=REST, policy={"canaryNodes": chance.choice([[], ["b"]])})
    world.create("batch", **care, nodeSelector=POOL, policy={"canary": chance.randrange(2)})
    world.join("c", pool="batch")
    for version in chance.choice([["v1.33.5", "v1.34"], ["v1.35"], ["v1.34.1", "v1.34.1"], ["v1.33.5", "v1.35"]]):
        running = sorted({world.kubelet(node) for node in world.nodes})
        world.join(f"n{len(world.nodes)}", chance.choice(["v1.33.5", *running]), pool=chance.choice(["batch", "web"]))
        world.publish(*chance.sample(PACKAGES, chance.randrange(3)))
        world.installed[chance.choice(sorted(world.nodes))] |= world.offered
        world.sentinels |= {*chance.sample(sorted(world.nodes), 2)}
        world.now += timedelta(hours=chance.choice([1, 200]))
        world.edit(kubernetesVersion=version, renewCertificatesWithin=chance.choice([None, "120d"]))
        world.edit("batch", kubernetesVersion=version)
        before = {node: world.kubelet(node) for node in world.nodes.keys() - {"cp"}}
        pending = {node: world.pending(node) for node in before}
        reboots = world.sentinels | {node for node in before if "kernel" in pending[node]}
        world.done.clear()
        world.settle()
        assert [each.reason for each in world.shown.values()] == ["UpToDate"] * 2
        for node, kubelet in before.items():
            is_due = bool(world.kubelet(node) != kubelet or pending[node] or node in reboots)
            assert (world.done[node, "drain"], world.done[node, "boot"]) == (is_due, node in reboots), node
