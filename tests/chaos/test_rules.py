"""Each of the checker's rules can fail: one small change to the records of a good reboot breaks it, and it alone."""

from dataclasses import replace

import pytest

from benchmarks.evidence import ELSEWHERE, Act, Evidence, Spell, acts_in, spells_in
from benchmarks.rules import RULES, breaches
from slipway_operator.lab.records import Moment, Run

PATCH = Run("cp-1", ["echo", "patch"], 21, 25, 0)
REBOOT = Run("cp-1", ["systemctl", "reboot"], 31, 32, 0)
REQUESTS = {11: "lock", 12: "cordon", 20: "task", 30: "task", 50: "uncordon", 51: "unlock"}
GOOD = Evidence(
    runs=[PATCH, REBOOT],
    moments=[Moment(1, 2, "agent", "cp-1"), Moment(2, 13, "budget", healthy=4, desired=4)],
    spells=[Spell("cp-1", "etcd", "reboot", 32, 45)],
    slipway=[Act(time, what, "cp-1") for time, what in REQUESTS.items()],
    operator=[Act(0, "gated"), Act(10, "approved"), Act(52, "saw Succeeded"), Act(53, "deleted")],
    control_planes=["cp-1", "cp-2", "cp-3"],
)


def plus(base=GOOD, **more):
    return replace(base, **{name: [*getattr(base, name), *items] for name, items in more.items()})


def without(what):
    return replace(
        GOOD,
        slipway=[act for act in GOOD.slipway if act.what != what],
        operator=[act for act in GOOD.operator if act.what != what],
        moments=[moment for moment in GOOD.moments if moment.event != what],
    )


FAILED = replace(GOOD, runs=[replace(PATCH, exit=1), replace(PATCH, start=27, end=28), REBOOT])
BREACHES = [
    ("S1: cordon on cp-1 while cp-3's kubelet", plus(spells=[Spell("cp-3", "kubelet", "fault", 1, 15)])),
    ("S1: `systemctl reboot` on cp-1 while cp-2's etcd", plus(spells=[Spell("cp-2", "etcd", "fault", 22)])),
    ("S1: cordon on cp-1 while cp-2's", plus(spells=[Spell("cp-2", "kube-apiserver", "reboot", 11.9, 12.1)])),
    ("S1: cp-1 counted as done", plus(spells=[Spell("cp-1", "etcd", "reboot", 32, 52)])),
    ("S2: uncordon of cp-1 while", replace(GOOD, runs=[PATCH, replace(REBOOT, end=50.5)])),
    ("S2: unlock of cp-1 while", plus(runs=[Run("cp-1", ["sleep"], 50.5)])),
    ("S2: cp-1 began `systemctl reboot` while", replace(GOOD, runs=[replace(PATCH, end=40), REBOOT])),
    ("S3: `systemctl reboot` on cp-1 without a cordon", without("cordon")),
    ("S3: `systemctl reboot` on cp-1 without a cordon", plus(operator=[Act(22, "uncordon", "cp-1")])),
    ("S3: `systemctl reboot` on cp-1 without its lock", plus(operator=[Act(22, "unlock", "cp-1")])),
    ("S3: cp-1 was rebooted with a volume", plus(spells=[Spell("cp-1", "volume", "fault", 1, 35)])),
    ("S3: cp-1 was rebooted under the pod", plus(moments=[Moment(3, 32, "pod-killed", "cp-1", "default/shop")])),
    ("S3: cp-1 was drained before its agent", without("agent")),
    ("S4: default/shop was preempted", plus(moments=[Moment(3, 2, "preemption", "cp-1", "default/shop")])),
    ("S4: the budget", plus(moments=[Moment(3, 14, "budget", healthy=3, desired=4)])),
    ("S4: a pod was deleted", plus(slipway=[Act(13, "pod deleted")])),
    ("S4: eviction on a node before the approval", plus(slipway=[Act(9, "eviction")])),
    ("S4: cordon on cp-1 before the approval", without("approved")),
    ("S5: uncordon of cp-1, which came back", plus(spells=[Spell("cp-1", "DiskPressure", "return", 40)])),
    ("S6: cordon on cp-1 before the approval", plus(without("approved"), operator=[Act(0, "answers inherited")])),
    ("S6: cp-1 ran `echo patch` with no answer", FAILED),
    ("S6: cp-1 ran `echo patch` with no answer", plus(FAILED, operator=[Act(15, "answered", "cp-1")])),
    ("S7: `systemctl reboot` on cp-1 after the stop", plus(operator=[Act(22, "cancelled")])),
    ("S7: it said Deleting", plus(operator=[Act(26, "saw Deleting")])),
    ("S7: it said Succeeded, though cp-2 ran", plus(undone=["cp-2 ran nothing"])),
    ("S8: 1 requests went to another cluster", plus(slipway=[Act(26, "request elsewhere")])),
    ("S8: the worker did not outlive", plus(operator=[Act(26, "saw the worker exit")])),
    ("S9: a step outlived", plus(operator=[Act(15, "failure due"), Act(16, "saw it time out")])),
    ("S9: the API server refused", plus(slipway=[Act(26, "oversized write")])),
    ("S10: cp-1 ran `echo patch` 2 times", plus(runs=[replace(PATCH, start=46, end=47)])),
]
EXCUSED = {
    "nothing amiss": GOOD,
    "a control plane that fell too late to know": plus(spells=[Spell("cp-2", "etcd", "fault", 29)]),
    "a worker that is down": plus(spells=[Spell("worker-1", "kubelet", "fault", 1)]),
    "a cordon put back": plus(operator=[Act(22, "uncordon", "cp-1")], slipway=[Act(26, "cordon", "cp-1")]),
    "an override": plus(without("agent"), operator=[Act(0, "agent overridden", "cp-1")]),
    "a retry": plus(FAILED, operator=[Act(26, "answered", "cp-1")]),
    "a neighbour's own retry": plus(runs=[Run("w", ["machine-config-daemon"], at, at + 1, 3 - at) for at in (1, 3)]),
    "a cancel": plus(spells=[Spell("cp-1", "DiskPressure", "return", 40)], operator=[Act(45, "cancelled")]),
    "a timeout on time": plus(operator=[Act(15, "failure due"), Act(14, "saw it time out")]),
}


@pytest.mark.parametrize(("breach", "evidence"), BREACHES, ids=[breach for breach, _ in BREACHES])
def test_a_breach_is_found_by_its_rule_and_no_other(breach, evidence):
    found = breaches(evidence)
    assert any(each.startswith(breach) for each in found), found
    assert {each.partition(":")[0] for each in found} == {breach.partition(":")[0]}


def test_every_rule_has_been_seen_to_fail():
    assert {breach.partition(":")[0] for breach, _ in BREACHES} == RULES.keys() == {f"S{n}" for n in range(1, 11)}


@pytest.mark.parametrize("excuse", EXCUSED)
def test_what_the_rules_allow_is_no_breach(excuse):
    assert breaches(EXCUSED[excuse]) == []


def test_spells_pair_each_fall_with_its_return():
    events = [(1, "down", "etcd"), (2, "down", "kubelet"), (3, "up", "etcd"), (4, "down", "etcd")]
    spells = spells_in([Moment(0, time, event, "cp-1", part, cause="fault") for time, event, part in events])
    assert [(each.part, each.start, each.end) for each in spells] == [
        ("etcd", 1, 3),
        ("kubelet", 2, float("inf")),
        ("etcd", 4, float("inf")),
    ]


@pytest.mark.parametrize(
    ("entry", "acts"),
    [
        ({"requestURI": f"{ELSEWHERE}/api/v1/nodes"}, ["request elsewhere"]),
        ({"responseStatus": {"code": 422, "message": "metadata.annotations: Too long"}}, ["oversized write"]),
        ({"objectRef": {"resource": "pods", "namespace": "default"}}, ["pod deleted"]),
        ({"verb": "create", "objectRef": {"resource": "pods", "name": "cp-1-node-upgrader"}}, ["task"]),
        ({"objectRef": {"resource": "leases", "name": "slipway-node-cp-1"}}, ["unlock"]),
        ({"objectRef": {"resource": "leases", "name": "slipway-node-cp-1"}, "responseStatus": {"code": 409}}, []),
    ],
)
def test_the_audit_log_is_read_for_requests_that_a_good_run_may_never_make(entry, acts):
    usual = {"verb": "delete", "requestURI": "/", "requestReceivedTimestamp": "2026-01-01T00:00:00.000000Z"}
    assert [act.what for act in acts_in([usual | {"responseStatus": {"code": 200}} | entry])] == acts
