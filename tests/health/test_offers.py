"""What a node must still offer, and when a drain stops evicting."""

import random

import pytest

from slipway_operator.core.drain import Returns, Verdict
from slipway_operator.core.health import NodeBaseline, decline

DEVICES = ("nvidia.com/gpu", "example.com/nic", "hugepages-2Mi")
SETTINGS = ("pods", "attachable-volumes-aws-ebs", "kubernetes.io/batch-cpu")


def node(capacity, allocatable=None):
    return {"status": {"capacity": capacity, "allocatable": capacity if allocatable is None else allocatable}}


@pytest.mark.parametrize(
    ("resource", "had", "has", "is_worse"),
    [
        ("hugepages-1Gi", "4Gi", "4096Mi", False),
        ("hugepages-1Gi", "64Gi", "63Gi", True),
        ("example.com/kvm", "1k", "999", True),
        ("cpu", "32", "16", True),
        ("memory", "65842112Ki", "65839020Ki", False),
        ("memory", "2Gi", "1728Mi", False),
        ("memory", "64Gi", "56Gi", True),
        ("ephemeral-storage", "900Gi", "40Gi", True),
    ],
)
def test_devices_must_all_return_and_a_kernel_may_take_a_little(resource, had, has, is_worse):
    found = decline(node({resource: has}), NodeBaseline.of(node({resource: had})))
    assert found == [f"{has} of its {had} {resource}"] * is_worse


def test_reservations_do_not_count_and_unhealthy_devices_do():
    capacity = {"cpu": "4", "memory": "8Gi", "nvidia.com/gpu": "4"}
    later = node(capacity, {"cpu": "2", "memory": "4Gi", "nvidia.com/gpu": "3"})
    assert decline(later, NodeBaseline.of(node(capacity))) == ["3 of its 4 nvidia.com/gpu"]


def test_a_baseline_from_an_earlier_release_asks_for_nothing():
    assert decline(node({}), NodeBaseline.model_validate({"problems": []})) == []


@pytest.mark.parametrize("seed", range(50))
def test_exactly_the_devices_that_fell_and_were_not_accepted_are_named(seed):
    rng = random.Random(seed)
    had, has = ({name: str(rng.randrange(4)) for name in DEVICES + SETTINGS if rng.random() < 0.8} for _ in range(2))
    accepted = rng.sample(DEVICES, rng.randrange(2))
    stored = NodeBaseline.model_validate(NodeBaseline.of(node(had)).wire())
    fell = {name for name in DEVICES if int(has.get(name, 0)) < int(had.get(name, 0))}
    assert {words.split()[-1] for words in decline(node(has), stored, accepted)} == fell - set(accepted)


@pytest.mark.parametrize("seed", range(20))
def test_a_drain_evicts_every_pod_that_it_finds_but_not_one_that_keeps_returning(seed):
    def pod(maker, number):
        owner = {"controller": True, "kind": "ReplicaSet", "name": maker, "uid": maker}
        return {
            "metadata": {"namespace": "a", "name": str(number), "uid": f"{maker}{number}", "ownerReferences": [owner]}
        }

    rng = random.Random(seed)
    returns = Returns()
    ordinary = [pod("ordinary", number) for number in range(rng.randrange(1, 30))]
    pinned = [pod("pinned", 0)]
    evictions = 0
    for look in range(1, 100):
        verdicts = [returns.review(each, Verdict("evict")).action for each in (*ordinary, *pinned)]
        assert set(verdicts[:-1]) <= {"evict"}
        if ordinary and rng.random() < 0.5:  # A budget lets them go one at a time.
            returns.note_eviction(ordinary.pop())
        if verdicts[-1] == "evict":
            returns.note_eviction(pinned.pop())
            pinned.append(pod("pinned", look))
            evictions += 1
    assert evictions == 4
