"""Releases, soaks, stops and tokens by their rules alone, with seeded mixtures of all that can happen to a fleet."""

import random
from datetime import timedelta

import pytest

from slipway_operator.activities.fleet import releases, soak, tokens
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterState, ClusterStatus, FleetTemplate, Member
from slipway_operator.activities.fleet.plan import handing_on, resource_name
from slipway_operator.activities.fleet.promotion import (
    CANCEL,
    TO_SOAK,
    UNDER_WAY,
    ClusterTask,
    Promotion,
    answered,
    given_up,
    moved,
    recall_of,
    replaced,
    unreachable,
)
from slipway_operator.activities.fleet.status import closing_summary, summary_in
from slipway_operator.activities.kubeadm.models import OPERATION, Upgrade
from slipway_operator.activities.kubeadm.upgrade import open_minors
from slipway_operator.core.health import NodeBaseline
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import annotate, merged
from slipway_operator.core.status import Phase, user_annotations
from slipway_operator.core.versions import Version
from tests.fleet.test_rules import NOW, fleet, prod, promotion


def template(version, **options):
    return FleetTemplate(kind="Operation", spec={"upgrade": {"kubernetesVersion": version}}, options=options)


@pytest.mark.parametrize("seed", range(40))
def test_every_cluster_crosses_each_minor_at_one_patch_whatever_the_mirror_says(seed):
    rng = random.Random(seed)
    source = template(rng.choice(["v1.36", "1.36", "v1.36.1"]))
    running = {name: Version(1, rng.randint(32, 35), 0) for name in "abcde"}
    chosen = []

    def path(name):
        spec, via = releases.pinned(source, chosen, running[name])
        upgrade = Upgrade.model_validate(spec["upgrade"])
        named = via.split(",") if via else []
        assert all(running[name].minor < Version.parse(each).minor < 36 for each in named)
        latest = [f"v1.{minor}.{rng.randint(1, 9)}" for minor in open_minors(upgrade, running[name], named)]
        return releases.joined([*named, upgrade.kubernetes_version], latest)

    checks = {name: path(name) for name in running}
    checked = {}
    for _ in range(25):
        if checks:
            planned = checks.pop(name := rng.choice(sorted(checks)))
            chosen = releases.joined(chosen, planned)
            if releases.disagree(chosen, planned):
                checks[name] = path(name)
            else:
                checked[name] = planned
    assert checked == {name: path(name) for name in running}
    assert all(planned == chosen[-len(planned) :] for planned in checked.values())


def test_the_templates_own_via_stays_and_other_changes_are_left_alone():
    chosen = ["v1.34.2", "v1.35.7", "v1.36.1"]
    assert releases.pinned(template("v1.36", via="v1.34.2"), chosen, Version(1, 33, 0))[1] == "v1.34.2,v1.35.7"
    reboot = FleetTemplate(kind="NodeRollout", spec={"reboot": "Always"})
    assert releases.pinned(reboot, [], None) == (reboot.spec, "")


class World:
    """A hub and its members, moved on by the rules as the activities apply them."""

    def __init__(self, rng):
        self.rng = rng
        names = [[f"c{n}{m}" for m in range(rng.randint(1, 3))] for n in range(3)]
        self.stages = [
            {"name": f"s{n}", "clusters": own, "approval": rng.random() < 0.5, "failureBudget": rng.randint(0, 1)}
            for n, own in enumerate(names)
        ]
        self.clusters = [
            ClusterStatus(name=name, stage=f"s{n}", cluster=name) for n, own in enumerate(names) for name in own
        ]
        self.ids = {each.name: each.name for each in self.clusters}
        self.consented = dict(self.ids)
        self.begun = []
        self.controls = {}
        self.away = set()
        self.rollouts = {}
        self.time = NOW

    @property
    def now(self):
        return Promotion.of(fleet(self.stages, self.clusters, begun=self.begun, **self.controls))

    def happen(self):
        rng = self.rng
        name = rng.choice(sorted(self.ids))
        (event,) = rng.choices(["away", "swap", "pause", "cancel", "nothing"], [8, 2, 4, 0.7, 85])
        if event == "away":
            self.away ^= {name}
        elif event == "swap":
            self.ids[name] += "+"
            self.rollouts.pop(name, None)
        elif event == "pause":
            self.controls["paused"] = rng.choice(["true", "false"])
        elif event == "cancel":
            self.controls["cancel"] = "true"

    def answer(self, now, verbs):
        for question in summary_in(now, now.step).questions:
            verb = "approve" if question.answer == "approve" else self.rng.choice(verbs)
            self.controls[verb] = f"{self.controls.get(verb, '')},{question.token}"

    def go_on(self):
        now = self.now
        self.time += timedelta(minutes=1)
        if now.step.task == ClusterTask.APPROVAL:
            self.begun += [now.step.stage] if now.may_begin(now.step.stage) else []
            return
        for name in [each.name for each in now.unfinished(now.step)]:
            cluster = (now := self.now).cluster(name)
            self.clusters[self.clusters.index(cluster)] = self.visit(now, cluster)

    def visit(self, now, me):
        stopping = now.stop or me.leaving
        if after := answered(now, me):
            if me.failed:
                self.consented[me.name] = me.cluster
            return after
        if me.failed and not stopping:
            return me
        if me.name in self.away:
            away = unreachable(me, "refused", self.time)
            return given_up(me) if stopping and away.outage.lasting else away
        if self.ids[me.name] != me.cluster:
            return replaced(now, me, self.ids[me.name])
        if stopping:
            self.rollouts.pop(me.name, None)
            return moved(me, ClusterState.SKIPPED if me.leaving else ClusterState.CANCELLED)
        if me.state == ClusterState.CHECKED and not now.may_start(me.name):
            return me.but(outage=None)
        assert self.ids[me.name] == self.consented[me.name], "a person has agreed to each cluster that is worked on"
        if me.state in UNDER_WAY and me.name not in self.rollouts:
            own = resource_name(now.ref, me.attempt, check=me.state == ClusterState.CHECKING)
            self.rollouts[me.name] = OPERATION.new(own, uid=f"{me.name}/{own}")
            return me.but(outage=None)
        self.rollouts.pop(me.name, None)
        if me.state == ClusterState.CHECKED:
            assert not now.controls.paused and me.stage in self.begun
            earlier = {each.state for each in self.clusters if each.stage < me.stage}
            assert earlier <= {ClusterState.SUCCEEDED, ClusterState.SKIPPED}
        return moved(me, list(ClusterState)[list(ClusterState).index(me.state) + 1])


@pytest.mark.parametrize("seed", range(60))
def test_no_mixture_leaves_work_that_nobody_wants_or_a_wait_with_no_way_out(seed):
    world = World(random.Random(seed))
    for turn in range(250):
        if (now := world.now).step is None:
            break
        if turn < 40:
            world.happen()
        else:  # Members that are away stay away, and a person does only what the status offers.
            world.controls["paused"] = "false"
        if (now := world.now).step is None:
            break
        if turn >= 40 or world.rng.random() < 0.3:
            world.answer(now, ["retry", "skip_cluster"] if turn < 40 else ["skip_cluster"])
        world.go_on()
        now = world.now
        for name, resource in world.rollouts.items():
            wanted = not now.stop and now.cluster(name).state in UNDER_WAY and not now.cluster(name).leaving
            patch = recall_of(now, name, resource)
            assert (patch == CANCEL) != wanted
            assert not wanted or ("paused" in user_annotations(merged(resource, patch))) == now.controls.paused
    assert now.step is None
    closing = closing_summary(now)
    assert closing.phase == Phase.SUCCEEDED or now.stop
    for name in world.rollouts:
        assert now.cluster(name).abandoned and name in closing.message.partition("Out of reach")[2]


@pytest.mark.parametrize("state", TO_SOAK)
def test_another_cluster_under_the_name_inherits_none_of_the_soak(state):
    soaking = prod("a", state, cluster="old", soaked_seconds=3599, soak_from="T1", resource="up-1", uid="m1")
    other = replaced(promotion(soaking), soaking, "new")
    assert other.failed and "another cluster" in other.message
    again = answered(promotion(other, retry=other.questions[0].token), other)
    assert (again.soaked_seconds, again.soak_from, again.as_found, again.failed) == (0, "", True, False)
    assert answered(promotion(other, skip=other.questions[0].token), other).state == ClusterState.SKIPPED


def test_a_soak_needs_some_changed_node_of_each_role_and_each_with_the_change():
    def node(name, uid="u", kubelet="v1.34.2", kernel="6.8"):
        info = {"kubeletVersion": kubelet, "kernelVersion": kernel}
        return {"metadata": {"name": name, "uid": uid}, "status": {"nodeInfo": info}}

    nodes = {name: soak.ChangedNode("u", name == "cp") for name in ("cp", "w1", "w2")}
    change = soak.Change(nodes, Version(1, 34, 2))
    assert change.includes(node("w1")) and not change.includes(node("w1", "new")) and not change.includes(node("w3"))
    assert not soak.absence(change, {"cp", "w2"})
    assert "every worker node" in soak.absence(change, {"cp"}) and "control plane" in soak.absence(change, {"w1"})
    assert soak.absence(soak.Change({}), set())

    def losses(now):
        return list(soak.losses(now, change, ["kernelVersion 6.5"]))

    assert losses(node("w1")) == losses(node("w1", kernel="6.9")) == []
    assert losses(node("w1", kubelet="v1.33.5")) == ["w1 runs v1.33.5, and not v1.34.2"]
    assert losses(node("w1", kubelet="v1.34.3")) == ["w1 runs v1.34.3, and not v1.34.2"]
    assert losses(node("w1", kernel="6.5")) == ["w1 is back on the kernelVersion 6.5"]


def test_a_soak_misses_the_gpus_that_a_node_had_unless_a_person_accepted_that():
    change = soak.Change({"w1": soak.ChangedNode("u", False, NodeBaseline(offers={"nvidia.com/gpu": "4"}))})

    def lost(gpus, *overrides):
        node = {"metadata": {"name": "w1"}, "status": {"allocatable": {"nvidia.com/gpu": gpus}}}
        return list(soak.lost_offers(node, change, overrides))

    assert lost("0") == ["w1 has 0 of its 4 nvidia.com/gpu"]
    assert lost("4") == lost("0", "resource/nvidia.com/gpu") == lost("0", "node/w1") == []


def test_a_rollout_of_a_deleted_fleet_or_an_earlier_attempt_is_cancelled():
    ref = Ref.to(FLEET_ROLLOUT, fleet([]))
    first, second = (OPERATION.new(resource_name(ref, n, check=False), uid=f"m{n}") for n in (1, 2))
    now = promotion(prod("a", ClusterState.RUNNING, attempt=2, uid="m2"))
    assert recall_of(now, "a", second) == recall_of(now, "renamed", second) == {}
    assert recall_of(now, "a", first) == recall_of(None, "a", second) == CANCEL


def test_the_hubs_resume_does_not_end_a_pause_that_a_person_set_in_the_member():
    resource = annotate({"slipway.dev/paused": "true"})
    for paused in (True, False):
        resource = merged(resource, annotate(handing_on(resource, {}, paused=paused)))
    assert user_annotations(resource) == {"paused": "true"}


@pytest.mark.parametrize("granted", [tokens.LIFETIME, timedelta(days=1), timedelta(hours=1)])
def test_a_token_is_renewed_with_most_of_whatever_life_the_server_granted_still_ahead(granted):
    member = tokens.with_token(Member(name="a", account="hub"), NOW + granted, NOW)
    assert not tokens.is_due(member, NOW + granted * 0.1) and tokens.is_due(member, NOW + granted * 0.15)
    troubles = [tokens.trouble_with(member, NOW + granted * share) for share in (0.15, 0.5, 1)]
    assert troubles[0] == "" and "has not renewed" in troubles[1] and "expired" in troubles[2]
    assert tokens.is_due(member.but(token_renews="soon"), NOW)
    assert not tokens.is_due(Member(name="by-hand"), NOW) and not tokens.trouble_with(Member(name="by-hand"), NOW)
