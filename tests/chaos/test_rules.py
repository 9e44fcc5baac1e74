"""Each of the checker's rules can fail: one small change to the records of a good reboot breaks it, and it alone."""

from dataclasses import replace

import pytest

from benchmarks.chaos.audit import ELSEWHERE, acts_in
from benchmarks.chaos.evidence import INSTALL, PREPARING, Act, Evidence, Sight, Spell, spells_in, unwrapped
from benchmarks.chaos.rules import RULES, breaches
from benchmarks.chaos.rules.configuration import CONFIG_MAPS
from benchmarks.chaos.rules.mixtures import BACK, OUT, SET, UNSET
from benchmarks.chaos.rules.visits import DRAINED
from slipway_operator.lab.records import Moment, Run

PATCH = Run("cp-1", ["echo", "patch"], 21, 25, 0)
REBOOT = Run("cp-1", ["systemctl", "reboot"], 31, 32, 0)
REQUESTS = {11: "lock", 12: "cordon", 20: "task", 30: "task", 50: "uncordon", 51: "unlock"}
GOOD = Evidence(
    runs=[PATCH, REBOOT],
    moments=[Moment(1, 2, "agent", "cp-1"), Moment(2, 13, "budget", healthy=4, desired=4)],
    spells=[Spell("cp-1", "etcd", "reboot", 32, 45)],
    slipway=[Act(time, what, "cp-1") for time, what in REQUESTS.items()],
    person=[Act(0, "gated"), Act(10, "approved"), Act(52, "saw Succeeded"), Act(53, "meant to delete")],
    control_planes=["cp-1", "cp-2", "cp-3"],
)


def plus(base=GOOD, **more):
    return replace(base, **{name: [*getattr(base, name), *items] for name, items in more.items()})


def without(what):
    return replace(
        GOOD,
        slipway=[act for act in GOOD.slipway if act.what != what],
        person=[act for act in GOOD.person if act.what != what],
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
    ("S3: `systemctl reboot` on cp-1 without a cordon", plus(person=[Act(22, "uncordon", "cp-1")])),
    ("S3: `systemctl reboot` on cp-1 without its lock", plus(person=[Act(22, "unlock", "cp-1")])),
    ("S3: cp-1 was rebooted with a volume", plus(spells=[Spell("cp-1", "volume", "fault", 1, 35)])),
    ("S3: cp-1 was rebooted under the pod", plus(moments=[Moment(3, 32, "pod-killed", "cp-1", "default/shop")])),
    ("S3: cp-1 was drained before its agent", without("agent")),
    ("S4: default/shop was preempted", plus(moments=[Moment(3, 2, "preemption", "cp-1", "default/shop")])),
    ("S4: the budget", plus(moments=[Moment(3, 14, "budget", healthy=3, desired=4)])),
    ("S4: a pod was deleted", plus(slipway=[Act(13, "pod deleted")])),
    ("S4: eviction on a node before the approval", plus(slipway=[Act(9, "eviction")])),
    ("S4: cordon on cp-1 before the approval", without("approved")),
    ("S5: uncordon of cp-1, which came back", plus(spells=[Spell("cp-1", "DiskPressure", "return", 40)])),
    ("S6: cordon on cp-1 before the approval", plus(without("approved"), person=[Act(0, "answers inherited")])),
    ("S6: cp-1 ran `echo patch` with no answer", FAILED),
    ("S6: cp-1 ran `echo patch` with no answer", plus(FAILED, person=[Act(15, "answered", "cp-1")])),
    ("S7: `systemctl reboot` on cp-1 after the stop", plus(person=[Act(22, "cancelled")])),
    ("S7: it said Deleting", plus(person=[Act(26, "saw Deleting")])),
    ("S7: it said Succeeded, though cp-1 never ran", plus(person=[Act(1, "expects", "cp-1", detail="echo more")])),
    ("S7: it said Succeeded, though cp-2 ran", plus(undone=["cp-2 ran nothing"])),
    ("S8: 1 requests went to another cluster", plus(slipway=[Act(26, "request elsewhere")])),
    ("S8: the worker did not outlive", plus(person=[Act(26, "saw the worker exit")])),
    ("S9: a step outlived", plus(person=[Act(15, "failure due"), Act(16, "saw it time out")])),
    ("S9: the API server refused", plus(slipway=[Act(26, "oversized write")])),
    ("S10: cp-1 ran `echo patch` 2 times", plus(runs=[replace(PATCH, start=46, end=47)])),
]
EXCUSED = {
    "nothing amiss": GOOD,
    "a control plane that fell too late to know": plus(spells=[Spell("cp-2", "etcd", "fault", 29)]),
    "a worker that is down": plus(spells=[Spell("worker-1", "kubelet", "fault", 1)]),
    "a cordon put back": plus(person=[Act(22, "uncordon", "cp-1")], slipway=[Act(26, "cordon", "cp-1")]),
    "an override": plus(without("agent"), person=[Act(0, "agent overridden", "cp-1")]),
    "a retry": plus(FAILED, person=[Act(26, "answered", "cp-1")]),
    "a neighbour's own retry": plus(runs=[Run("w", ["machine-config-daemon"], at, at + 1, 3 - at) for at in (1, 3)]),
    "a cancel": plus(spells=[Spell("cp-1", "DiskPressure", "return", 40)], person=[Act(45, "meant to cancel")]),
    "all that was expected": plus(person=[Act(1, "expects", "cp-1", detail="echo patch")]),
    "a timeout on time": plus(person=[Act(15, "failure due"), Act(14, "saw it time out")]),
}


def visit(owner, node, at, *commands):
    """Ten seconds in which a resource locks and drains a node, runs commands on it, and gives it back."""
    commands = commands or ["systemctl reboot"]
    requests = {0: "lock", 2: "cordon", 8: "uncordon", 10: "unlock"}
    starts = {command: at + 3 + index for index, command in enumerate(commands)}
    return {
        "slipway": [
            *(Act(at + delay, what, node, owner) for delay, what in requests.items()),
            *(Act(start, "task", node, owner, command) for command, start in starts.items()),
        ],
        "runs": [Run(node, command.split(), start + 0.1, start + 0.5, 0) for command, start in starts.items()],
        "moments": [Moment(0, 0, "agent", node)],
    }


def preparation(owner, node, at, command="kubeadm upgrade node"):
    requests = [Act(at, "lock", node, owner, PREPARING), Act(at + 1, "task", node, owner, command)]
    return {
        "slipway": [*requests, Act(at + 3, "unlock", node, owner)],
        "runs": [Run(node, command.split(), at + 1.1, at + 2, 0)],
    }


def hook(word, owner, node, at):
    return {
        "slipway": [Act(at, "task", node, owner, f"echo {word}")],
        "runs": [Run(node, ["echo", word], at + 0.1, at + 0.2, 0)],
    }


def upgrade(owner, node, at, version):
    parts = visit(owner, node, at, "systemctl restart kubelet")
    return parts | {"moments": [*parts["moments"], Moment(0, at + 5, "kubelet", node, version=version)]}


def noted(*notes):
    """Each is a time, what was noted, and perhaps the resource, the detail and the node."""
    return {"person": [Act(at, what, *(rest[2:] or [""]), *rest[:2]) for at, what, *rest in notes]}


def queued(at):
    """`a` has had the lock of w1 since long before its visit, and joins the queue."""
    return {"slipway": [Act(1, "lock", "w1", "a"), Act(at, "queue", "w1", "a")]}


def down(node, start, end):
    return {"spells": [Spell(node, "kubelet", "fault", start, end)]}


def mixed(*parts, **fields):
    """The rollouts `c1` to `c7` are the children of `p`."""
    children = [Act(0, "create", owner=f"c{number}", detail="p") for number in range(1, 8)]
    seen = Evidence(slipway=children, control_planes=["cp-1"], **fields)
    for part in parts:
        seen = plus(seen, **part)
    return replace(seen, runs=sorted(seen.runs, key=lambda run: run.start))


A, B = visit("a", "w1", 10), visit("b", "w2", 30)
BESIDE = visit("b", "w2", 15)
CHILD = upgrade("c1", "w1", 10, "v1.33.2")
HOOKED = noted((0, "added a hook")), hook(OUT, "a", "w1", 11)
ONCE = noted((0, "added a hook that runs once")), hook(SET, "a", "w1", 5)
CANARY = noted((0, "soaks", "a", "15", "w1")), A, visit("a", "w2", 30)
DEV = mixed(CHILD)
ROLLED_BACK = (
    *(noted((0, "wants", "p", "v1.33.2"), (25, "rolls back", "r", "", "w1"), (26, "gave it work", "p")), CHILD),
    *(upgrade("r", "w1", 30, "v1.33.1"), upgrade("c2", "w1", 50, "v1.33.2")),
)
TAKEN_BACK = noted((0, "wants", "p", "v1.33.2"), (3, "wants", "p", "v1.33.1"))
NARROWED = noted((0, "claims", "p", "w1 w2"), (3, "claims", "p", "w2"))
UNSIGNED = noted((1, "sent unsigned work", "a"))
DRAINS = [{"slipway": [Act(at, "cordon", "w1", "c1"), Act(at + 0.5, "uncordon", "w1", "c1")]} for at in range(11, 18)]
BREACHES += [
    ("S2: uncordon of w1 while", mixed(A, {"runs": [Run("w1", ["sleep"], 17, 19, 0)]})),
    (
        "S3: `systemctl reboot` on w1 without its lock",
        mixed(A, {"slipway": [Act(13.05, "task", "w1", "b", "systemctl reboot"), Act(12.5, "cordon", "w1", "b")]}),
    ),
    (
        "S4: cordon on w2 before the approval",
        mixed(A, B, noted((0, "gated", "a"), (0, "gated", "b"), (5, "approved", "a"))),
    ),
    ("S7: cordon on w1 after the stop", mixed(CHILD, noted((5, "cancelled", "p")))),
    (
        "S14: cordon on w2 with no place",
        mixed(B, preparation("a", "w2", 13), {"slipway": [Act(15.5, "cordon", "w2", "a")]}),
    ),
    ("S14: `kubeadm upgrade node` on cp-1 while w1", mixed(A, preparation("a", "cp-1", 13))),
    ("S10: the same command started", mixed(noted((5, "saw a second copy", "a")))),
    ("S11: w1 ran `echo late`", mixed(visit("a", "w1", 10, "echo late"), noted((1, "read the plan", "a", '"patch"')))),
    ("S11: w1 got v1.33.3", mixed(upgrade("c2", "w1", 40, "v1.33.3"), earlier=DEV)),
    ("S12: cordon on w1 while a was paused", mixed(A, noted((5, "paused", "a"), (6, "resumed", "b")))),
    ("S12: cordon on w1 while c1 was suspended", mixed(CHILD, noted((5, "suspended", "p"), (6, "resumed", "p")))),
    ("S12: cordon on w2 while b was left alone", mixed(B, noted((5, "left alone", "b"), (6, "took up", "a")))),
    ("S12: w1 went to v1.33.2", mixed(CHILD, TAKEN_BACK)),
    ("S12: cordon on w1, which its policy", mixed(CHILD, NARROWED)),
    ("S12: a policy undid the rollback of w1", mixed(*ROLLED_BACK)),
    ("S13: cordon on w2 after 9 s", mixed(*CANARY, down("w1", 19, 29))),
    ("S13: cordon on w2 after 9 s", mixed(*CANARY, noted((19, "stopped the worker"), (29, "started the worker")))),
    (
        "S13: cordon on w1 after 9 s",
        mixed(upgrade("c2", "w1", 20, "v1.33.2"), noted((0, "soaks", "p", "15")), earlier=DEV),
    ),
    ("S14: cordon on w2 while w1 was in hand", mixed(A, BESIDE)),
    ("S14: cordon on w2 while w1 was in hand", mixed(A, BESIDE, noted((14, "saw a failure", "a")))),
    ("S14: cordon on w2 while w1 was in hand", mixed(A, BESIDE, noted((0, "allows", "a", "2")))),
    ("S14: cordon on w2 while w1 was in hand", mixed(A, BESIDE, noted((0, "allows", "b", "2")))),
    (
        "S14: cordon on w2 while w1 was in hand",
        mixed(A, BESIDE, noted((0, "allows", "", "2"), (0, "added a health check"))),
    ),
    ("S14: cordon on w2 while w1 was in hand", mixed(queued(14), A, BESIDE)),
    ("S14: cordon on w2 while w1 was in hand", mixed(queued(28), visit("a", "w1", 30), BESIDE)),
    ("S14: cordon on w1 while w2 was in hand", mixed(queued(14), visit("a", "w1", 18), BESIDE)),
    ("S14: cordon on w2 while w1 was in hand", mixed(A, BESIDE, noted((17, "resumed", "a")))),
    ("S14: cordon on w2 while w1 was in hand", mixed(A, BESIDE, noted((0, "allows", "b", "2"), (11, "resumed", "a")))),
    ("S14: cordon on w1 while the HealthCheck", mixed(A, noted((0, "added a health check"), (1, "degraded")))),
    ("S14: cordon on w2 while `echo hook-out` was not", mixed(A, B, *HOOKED)),
    ("S14: cordon on w2 while `echo hook-set` was not", mixed(A, B, *ONCE, hook(UNSET, "a", "w1", 25))),
    ("S14: `echo hook-set` was never taken back", mixed(A, *ONCE, noted((50, "saw all end")))),
    ("S15: no way out", mixed(noted((9, "found no way out", "a", "it waits")))),
    (
        "S15: the status of a never said",
        mixed(noted((1, "looks for", "a", "w1 ready"), (2, "read the status", "a", "w1"))),
    ),
    ("S15: p repeated `systemctl reboot` on w1", mixed(visit("c1", "w1", 10), visit("c2", "w1", 30))),
    ("S15: p repeated cordon on w1", mixed(*DRAINS, {"moments": A["moments"]})),
    ("S16: another account read", mixed(noted((1, "got in as another account")))),
    ("S16: a workflow that Slipway did not sign", mixed(A, UNSIGNED)),
    ("S16: a workflow that Slipway did not sign", mixed(UNSIGNED, noted((6, "saw a record", "a")))),
]
EXCUSED |= {
    "a node prepared beside the window": mixed(A, preparation("a", "w2", 13), visit("a", "w2", 30)),
    "two rollouts in turn": mixed(A, B),
    "the same command for two rollouts": mixed(A, visit("b", "w1", 30)),
    "a stop of another rollout": mixed(A, B, noted((25, "cancelled", "a"), (25, "paused", "a"))),
    "work after another rollout's failure": mixed(
        A, hook("x", "b", "w1", 4) | {"runs": [Run("w1", ["false"], 5, 6, 1)]}
    ),
    "another rollout's hook beside an unlock": mixed(A, hook(SET, "b", "w1", 19.85)),
    "the plan that was read": mixed(visit("a", "w1", 10, "echo patch"), noted((1, "read the plan", "a", '"patch"'))),
    "the release that was soaked": mixed(
        upgrade("c2", "w1", 40, "v1.33.2"), noted((0, "soaks", "p", "15")), earlier=DEV
    ),
    "a pause that has ended": mixed(A, noted((5, "paused", "a"), (6, "resumed", "a"))),
    "a node in hand when the version went back": mixed(
        CHILD, noted((0, "wants", "p", "v1.33.2"), (11, "wants", "p", "v1.33.1"))
    ),
    "a node in hand when the selector changed": mixed(
        CHILD, noted((0, "claims", "p", "w1 w2"), (11, "claims", "p", "w2"))
    ),
    "a rollback that the person lifts": mixed(*ROLLED_BACK, noted((45, "retried", "p"))),
    "a soak that was watched": mixed(*CANARY, down("w1", 14, 16), down("w2", 14, 29)),
    "a wider limit": mixed(A, BESIDE, noted((0, "allows", "", "2"))),
    "a failed control plane that serves": mixed(visit("a", "cp-1", 10), BESIDE, noted((14, "saw a failure", "a"))),
    "a node that keeps its lock and gives up its turn": mixed(queued(14), visit("a", "w1", 30), BESIDE),
    "a wider limit beside a failed node": mixed(A, BESIDE, noted((0, "allows", "b", "2"), (14, "saw a failure", "a"))),
    "a wider limit beside a paused node": mixed(A, BESIDE, noted((0, "allows", "b", "2"), (17, "resumed", "a"))),
    "a check that holds again": mixed(A, noted((0, "added a health check"), (1, "degraded"), (9, "mended"))),
    "a hook around the node": mixed(A, *HOOKED, hook(BACK, "a", "w1", 19), noted((50, "saw all end"))),
    "a hook that the last rollout closes": mixed(A, B, *ONCE, hook(UNSET, "b", "w2", 45), noted((50, "saw all end"))),
    "a cause that is named": mixed(
        noted((1, "looks for", "a", "w1 ready"), (2, "read the status", "a", "w1: not Ready"))
    ),
    "a second reboot on request": mixed(visit("c1", "w1", 10), visit("c2", "w1", 30), noted((25, "gave it work", "p"))),
    "work after its approval": mixed(A, UNSIGNED, noted((5, "approved", "a"))),
}


def action(name, node, at, *commands, failing=""):
    """A task of `a`, for which its agent runs several commands."""
    runs = [
        Run(node, command.split(), at + index / 10, at + index / 10 + 0.05, int(command == failing))
        for index, command in enumerate(commands, 1)
    ]
    return {"slipway": [Act(at, "task", node, "a", name)], "runs": runs}


def in_hand(node, start, end):
    return {"slipway": [Act(start, "lock", node, "a"), Act(end, "unlock", node, "a")]}


def download(at):
    return action("fetch-packages", "w2", at) | {"downloads": [Run("w2", ["apt-get", "download"], at, at + 1, 0)]}


def surveyed(fact, **whens):
    """For each moment, the fact's value by node, or None where it has none."""
    times = {"before the trial": 0, "began": 0, "failed": 40, "ended": 90}
    return {
        "sights": [
            Sight(times[when], when, n, {fact: v} if v else {}) for when in whens for n, v in whens[when].items()
        ]
    }


def restarted(node, component, at):
    return {"moments": [Moment(0, at, "static-pod", node, f"{component}:v1")]}


def control_planes(*parts):
    return replace(mixed(*parts), control_planes=["cp-1", "cp-2"])


def ahead(node, at):
    return preparation("a", node, at, "true")


RUNTIME, KUBELET = "systemctl restart containerd", "systemctl restart kubelet"
ONE_VISIT, DONE = noted((0, "asks for one visit")), noted((91, "saw it all done"))
OLD = {"w1": "1", "w2": "1"}
HALF = surveyed("package/curl", began=OLD, ended={"w1": "2", "w2": "1"})
ON_ONE = {"w1": "1", "w2": None}
FLAW = noted((1, "planted a flaw", "", "runtime"))
TTL = "kube-apiserver/event-ttl"
ASKED = noted((0, "asks for", "", f"{TTL}=2h"), (0, "asks for no drain"))
BEHIND = ASKED, surveyed(TTL, began={"cp-1": "1h", "cp-2": "2h"})
APART = {"cp-1": "2h", CONFIG_MAPS: "1h"}
LEFT_APART = ASKED, surveyed(TTL, began={"cp-1": "1h", CONFIG_MAPS: "1h"}, ended=APART)
EDITED = noted((0, "edited", "", "kubelet/maxPods=9", "w1"))
CRASH = action("install-packages", "w1", 14, INSTALL, RUNTIME, f"{INSTALL} old", f"{RUNTIME} ", failing=RUNTIME)
SECOND = visit("a", "w2", 30)
RECONFIGURED = in_hand("cp-1", 10, 20), action("apply-configuration", "cp-1", 12)
BREACHES += [
    ("S1: apply-configuration on cp-1 while cp-2's", control_planes(*RECONFIGURED, down("cp-2", 1, 30))),
    ("S3: `systemctl restart kubelet` on cp-1 without a", mixed(RECONFIGURED[0], action("x", "cp-1", 12, KUBELET))),
    ("S4: preparation on w2 before", mixed(ahead("w2", 1), SECOND, noted((0, "gated"), (9, "approved")))),
    ("S6: w1 ran `echo more` with no answer", mixed(A, CRASH, action("run", "w1", 16, "echo more"))),
    ("S7: apply-configuration on cp-1 after the stop", mixed(*RECONFIGURED, noted((5, "cancelled")))),
    ("S7: preparation on w2 after the stop", mixed(ahead("w2", 9), noted((5, "cancelled")))),
    (f"S10: w1 ran `{RUNTIME}` 2 times", mixed(A, action("install-packages", "w1", 14, RUNTIME, RUNTIME))),
    ("S12: preparation on w2 while a was paused", mixed(ahead("w2", 9), noted((5, "paused", "a")))),
    ("S14: 2 nodes were prepared", mixed(A, ahead("w2", 13), ahead("w3", 14), SECOND, visit("a", "w3", 50))),
    ("S14: w2 was prepared ahead", mixed(A, ahead("w2", 13), SECOND, noted((0, "has the canary", "", "", "w1")))),
    (f"V1: `{INSTALL}` on w1 without a cordon", mixed(A, action("install-packages", "w1", 11, INSTALL))),
    (f"V1: `echo {DRAINED}` on w1 without a cordon", mixed(A, hook(DRAINED, "a", "w1", 19))),
    (
        f"V1: `{INSTALL}` on w1 under the pod",
        mixed(visit("a", "w1", 10, INSTALL), {"moments": [Moment(0, 16, "pod-gone", "w1", "default/shop")]}),
    ),
    ("V2: w2 downloaded packages after", mixed(A, download(11.5))),
    ("V3: w1 was drained 2 times", mixed(ONE_VISIT, A, visit("a", "w1", 30, "true"))),
    ("V3: w1 was rebooted 2 times", mixed(ONE_VISIT, A, visit("b", "w1", 30))),
    ("V4: the nodes ended with package/curl at 1, 2", mixed(HALF, DONE)),
    (
        "V4: the nodes ended with package/linux-1 at 1, none",
        mixed(DONE, surveyed("package/linux-1", began=dict.fromkeys(OLD), ended=ON_ONE)),
    ),
    ("V4: the nodes ended with package/curl", mixed(surveyed("package/curl", began=OLD, ended={"w1": "2", "w2": "3"}))),
    ("V5: the package kubelet moved on w1", mixed(surveyed("package/kubelet", began=OLD, ended={"w1": "2"}))),
    ("C1: w1 was left with runtime at 2", mixed(FLAW, surveyed("runtime", began=OLD, failed={"w1": "2"}, ended=OLD))),
    ("C1: w2 was left with runtime at 2", mixed(FLAW, surveyed("runtime", began=OLD, ended={"w2": "2"}))),
    ("C2: kube-apiserver restarted on cp-2, where", mixed(*BEHIND, restarted("cp-2", "kube-apiserver", 13))),
    ("C2: etcd restarted on cp-1, where", mixed(*BEHIND, restarted("cp-1", "etcd", 13))),
    ("C2: kube-apiserver restarted 2 times", mixed(*BEHIND, *[restarted("cp-1", "kube-apiserver", 13)] * 2)),
    (
        "C2: kube-apiserver restarted on cp-1 while cp-2",
        control_planes(*BEHIND, in_hand("cp-2", 5, 15), restarted("cp-1", "kube-apiserver", 13)),
    ),
    ("C3: cp-1 has kube-apiserver/event-ttl at 2h", mixed(*LEFT_APART, noted((91, "read the last word", "", "cp-1")))),
    ("C3: cp-1 has kube-apiserver/event-ttl at 2h", mixed(ASKED, surveyed(TTL, began=APART, ended=APART), DONE)),
    ("C4: the edit of kubelet/maxPods on w1", mixed(EDITED, surveyed("kubelet/maxPods", began=OLD, ended=OLD))),
]
EXCUSED |= {
    "the next node prepared": mixed(A, ahead("w2", 13), SECOND, ahead("w3", 31), visit("a", "w3", 50)),
    "a node prepared while the one with the place waits for another rollout": mixed(
        ahead("w1", 1),
        {"slipway": [Act(5, "queue", "w1", "a")]},
        ahead("w2", 6),
        visit("a", "w1", 20),
        visit("a", "w2", 40),
    ),
    "a whole visit": mixed(
        ONE_VISIT, download(1), visit("a", "w1", 10, INSTALL, f"echo {DRAINED}", "systemctl reboot")
    ),
    "a cordon that is written twice": mixed(ONE_VISIT, A, {"slipway": [Act(15, "cordon", "w1", "a")]}),
    "a runtime that is put back at once": mixed(A, CRASH),
    "a runtime that is put back after a stop": mixed(
        A, noted((13, "cancelled")), action("restore-runtime", "w1", 16, INSTALL, RUNTIME)
    ),
    "a node that a stop has left behind": mixed(HALF),
    "a kernel that an earlier stop left on one": mixed(DONE, surveyed("package/linux-1", began=ON_ONE, ended=ON_ONE)),
    "a flaw that was mended": mixed(
        FLAW, noted((50, "mended the flaw")), surveyed("runtime", began=OLD, failed=OLD, ended={"w1": "2"})
    ),
    "a restart of what differs": control_planes(*BEHIND, *RECONFIGURED, restarted("cp-1", "kube-apiserver", 13)),
    "a difference that is named": mixed(*LEFT_APART, noted((91, "read the last word", "", "no ConfigMap, but cp-1."))),
    "an edit that stays": mixed(EDITED, surveyed("kubelet/maxPods", began=OLD, ended={"w1": "9"})),
}


PLAIN, NEW = "image: s:v1.32.0\n", "image: s:v1.33.1\n"
TRIAL = noted((0, "expects a trial", "", "v1.33.1"), (3, "was asked to commit"))
COMMIT = visit("a", "cp-1", 10, "kubeadm upgrade apply")
ON_TRIAL = surveyed("kube-scheduler", began={"cp-1": PLAIN}, ended={"cp-1": f"{NEW}--emulated-version=1.32"})
GONE_BACK = noted((50, "saw it go back")), surveyed("kube-scheduler", **{"before the trial": {"cp-1": PLAIN}})
BREACHES += [
    ("T1: `kubeadm upgrade apply` on cp-1 committed", mixed(TRIAL, COMMIT)),
    ("T1: `kubeadm upgrade apply` on cp-1 committed", mixed(noted((2, "approved")), TRIAL, COMMIT)),
    (
        "T2: cp-1's kube-scheduler runs v1.33.1 without",
        mixed(TRIAL, surveyed("kube-scheduler", began={"cp-1": PLAIN}, ended={"cp-1": NEW})),
    ),
    ("T2: cp-1 was left on trial", mixed(TRIAL, ON_TRIAL)),
    (
        "T3: cp-1's kube-scheduler",
        mixed(*GONE_BACK, surveyed("kube-scheduler", began={"cp-1": PLAIN}, ended={"cp-1": f"{PLAIN} "})),
    ),
]
EXCUSED |= {
    "a commit that was approved": mixed(TRIAL, noted((4, "approved")), COMMIT),
    "a trial that is named": mixed(TRIAL, ON_TRIAL, noted((95, "read the status", "", "It is on trial."))),
    "a whole way back": mixed(
        TRIAL, *GONE_BACK, surveyed("kube-scheduler", began={"cp-1": PLAIN}, ended={"cp-1": PLAIN})
    ),
}


@pytest.mark.parametrize(("breach", "evidence"), BREACHES, ids=[breach for breach, _ in BREACHES])
def test_a_breach_is_found_by_its_rule_and_no_other(breach, evidence):
    found = breaches(evidence)
    assert any(each.startswith(breach) for each in found), found
    assert {each.partition(":")[0] for each in found} == {breach.partition(":")[0]}


def test_every_rule_has_been_seen_to_fail():
    assert {breach.partition(":")[0] for breach, _ in BREACHES} == RULES.keys() >= {f"S{n}" for n in range(1, 17)}


@pytest.mark.parametrize("excuse", EXCUSED)
def test_what_the_rules_allow_is_no_breach(excuse):
    assert breaches(EXCUSED[excuse]) == []


def test_a_command_that_two_rollouts_have_asked_for_is_that_of_the_one_whose_task_was_claimed():
    requests = [(1, "task", "a"), (2, "task", "b"), (3, "claim", "a"), (6, "claim", "b"), (7, "report", "a")]
    seen = Evidence(
        runs=[Run("w1", ["echo", SET], start, start + 1, 0) for start in (4, 8)],
        slipway=[Act(time, what, "w1", owner, f"echo {SET}") for time, what, owner in requests],
    )
    assert [order.owner for _, order in seen.orders] == ["a", "b"]


def test_a_program_that_env_starts_counts_once():
    outer, inner = Run("w1", ["env", "A=1", "apt-get", "x"], 1, 4, 0), Run("w1", ["apt-get", "x"], 2, 3, 0)
    again = replace(inner, start=5, end=6)
    assert unwrapped([outer, inner, again]) == [replace(outer, argv=inner.argv), again]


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


def test_a_request_that_names_no_resource_is_for_the_holder_of_the_lock():
    def entry(second, verb, resource, name, code=200, **spec):
        return {
            "verb": verb,
            "requestURI": "/",
            "requestReceivedTimestamp": f"2026-01-01T00:00:0{second}.000000Z",
            "objectRef": {"resource": resource, "name": name},
            "requestObject": {"spec": spec},
            "responseStatus": {"code": code},
        }

    audit = [
        entry(1, "create", "leases", "slipway-node-w1", holderIdentity="a"),
        entry(2, "create", "leases", "slipway-node-w1", 504, holderIdentity="b"),
        entry(3, "patch", "nodes", "w1", unschedulable=None),
        entry(4, "delete", "leases", "slipway-node-w1"),
        entry(5, "patch", "nodes", "w1", unschedulable=None),
    ]
    assert [act.owner for act in acts_in(audit)] == ["a", "b", "a", "a", ""]
