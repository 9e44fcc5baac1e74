"""A policy's pure decisions, played against a small model of a cluster in which anything may happen."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.models import KubeadmOptions
from slipway_operator.activities.kubeadm.models import spec_of as operation_spec
from slipway_operator.activities.maintenance.children import Child, steering
from slipway_operator.activities.maintenance.decisions import Situation, decide_from_children
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY, Intent, Memory, Work
from slipway_operator.activities.maintenance.plan import Survey, decide_from_cluster
from slipway_operator.activities.node_rollout.models import options_of, spec_of
from slipway_operator.activities.node_rollout.plan import plan_rollout
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL, kubelet_version
from slipway_operator.core.objects import annotate, annotations_of, name_of, timestamp
from slipway_operator.core.plan import without_excluded
from slipway_operator.core.policy import window_state
from slipway_operator.core.status import Phase, Summary
from slipway_operator.core.versions import Version

POLICY = Ref(kind=MAINTENANCE_POLICY, name="cluster", uid="uid")
LATEST = {33: Version(1, 33, 7), 34: Version(1, 34, 3), 35: Version(1, 35, 1)}
FOREIGN = {"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["foreign"]}]}


class World:
    def __init__(self, **spec):
        self.now = datetime(2026, 1, 5, tzinfo=UTC)
        self.spec = spec
        self.generation = 1
        self.memory = Memory()
        self.retries = []
        self.children = []
        self.reports = {}
        self.nodes = {}
        self.sentinels = set()
        self.started = []
        self.life = timedelta(days=365)
        self.expiry = self.now + timedelta(days=100)
        self.shown = None
        self.needs_person = False
        self.join("cp", "v1.33.5", **{CONTROL_PLANE_LABEL: ""})
        self.join("worker", "v1.33.5")
        self.now += timedelta(minutes=1)

    def join(self, name, version, **labels):
        labels["kubernetes.io/hostname"] = name
        self.nodes[name] = {
            "metadata": {"name": name, "uid": name, "labels": labels, "creationTimestamp": timestamp(self.now)},
            "status": {"nodeInfo": {"kubeletVersion": version}, "conditions": [{"type": "Ready", "status": "True"}]},
        }

    def edit(self, **spec):
        self.spec |= spec
        self.generation += 1
        self.needs_person = False

    @property
    def intent(self):
        return Intent.of({"spec": self.spec}, {})

    @property
    def open_child(self):
        return next((child for child in self.children if not child.summary.finished), None)

    def think(self):
        """Until the workflow would wait."""
        for _ in range(10):
            intent = self.intent
            asked = self.spec.get("kubernetesVersion", "v1.33")
            known = {"memory": self.memory, "children": self.children, "reports": self.reports}
            controls = Controls(paused=intent.spec.suspend, retry=self.retries)
            at = Situation(POLICY, self.generation, self.now, intent, controls=controls, **known)
            survey = Survey(list(self.nodes.values()), ControlPlane({}, None), LATEST[int(asked.split(".")[1])])
            verdict = decide_from_children(at) or decide_from_cluster(at, intent, survey)
            self.memory = Memory.model_validate(verdict.memory.wire())
            self.children = [child for child in self.children if child.ref not in verdict.discard]
            self.shown = verdict if verdict.summary else self.shown
            if verdict.action == "start":
                self._create(verdict.manifest)
            elif verdict.action != "conclude" and not verdict.discard:
                assert verdict.action != "sleep" or verdict.until > self.now
                return verdict
        pytest.fail("it never waits")

    def _create(self, manifest):
        intent = self.intent
        nodes = list(self.nodes.values())
        assert not (self.open_child or self.needs_person or intent.spec.suspend)
        assert window_state(intent.options.window, "UTC", self.now)[0]
        manifest["metadata"] |= {"uid": name_of(manifest), "creationTimestamp": timestamp(self.now)}
        child = replace(Child.of(manifest), planned=True, summary=Summary(phase=Phase.RUNNING, stage=2))
        if manifest["kind"] == "NodeRollout":
            self.touched = set(plan_rollout(spec_of(manifest, exact=True), options_of(manifest), nodes).nodes)
        else:
            operation_spec(manifest, exact=True)
            self.touched = set(map(name_of, without_excluded(nodes, KubeadmOptions.of(manifest))))
            self.touched &= self.touched if child.version else {"cp"}
        if child.version:
            target = Version.parse(child.version)
            assert f"{target}.".startswith(f"{intent.spec.kubernetes_version}.")
            assert all(kubelet_version(node) <= target for node in nodes)
            self.touched = {name for name in self.touched if kubelet_version(self.nodes[name]) < target}
        assert self.touched
        assert all(intent.claims(self.nodes[name]) for name in self.touched)
        self.children.append(child)
        self.started.append(child.work)

    def end(self, phase=Phase.SUCCEEDED, left_out=()):
        child = self.open_child
        done = self.touched - set(left_out) if phase == Phase.SUCCEEDED else set()
        if child.work == Work.UPGRADE:
            for name in done:
                self.nodes[name]["status"]["nodeInfo"]["kubeletVersion"] = child.version
        self.sentinels -= done if child.work == Work.REBOOT else set()
        self.expiry = self.now + self.life if child.work == Work.RENEW and done else self.expiry
        certificate = {"name": "apiserver", "expires": self.expiry, "serial": "1", "authority": "ca"}
        self.reports = {n: {"rebootRequired": n in self.sentinels, "certificates": [certificate]} for n in done}
        summary = Summary(phase=phase, finished=phase != Phase.FAILED, stage=2, left_out=list(left_out))
        self.children[self.children.index(child)] = replace(child, summary=summary)
        self.needs_person = phase == Phase.CANCELLED
        self.now += timedelta(seconds=1)

    def settle(self):
        for _ in range(20):
            verdict = self.think()
            if not self.open_child:
                return verdict
            self.end()
        pytest.fail("it never settles")


def disturb(world, chance):
    event = chance.choice(
        ["bump", "join", "sentinel", "time", "time", "suspend", "window", "end", "end", "end", "stop"]
    )
    if event == "bump":
        world.edit(kubernetesVersion=chance.choice(["v1.33.5", "v1.33", "v1.34.1", "v1.34", "v1.35"]))
    elif event == "join":
        world.join(f"node-{len(world.nodes)}", "v1.33.1", pool=chance.choice(["ours", "foreign"]))
    elif event == "sentinel":
        world.sentinels.add(chance.choice(sorted(world.nodes)))
    elif event == "time":
        world.now += timedelta(hours=chance.choice([0.1, 2, 1000]))
    elif event == "suspend":
        world.edit(suspend=chance.random() < 0.3)
    elif event == "window":
        world.edit(policy={"window": chance.choice([[], ["00:00-12:00"]]), "canaryNodes": ["worker"]})
    elif event == "end" and world.open_child:
        world.end(left_out=sorted(world.touched)[: chance.random() < 0.2])
    elif world.open_child and chance.random() < 0.7:
        world.end(chance.choice([Phase.FAILED, Phase.CANCELLED]))
    elif world.open_child:
        world.children.remove(world.open_child)
        world.needs_person = True
    elif world.memory.halt:
        world.retries.append(world.memory.halt.token)
        world.needs_person = False


@pytest.mark.parametrize("seed", range(25))
def test_whatever_happens_it_stays_safe_and_then_converges(seed):
    chance = Random(seed)
    world = World(kubernetesVersion="v1.33.5", reboot="IfRequired", renewCertificatesWithin="30d", nodeSelector=FOREIGN)

    def behind():
        own = [node for node in world.nodes.values() if world.intent.claims(node)]
        return [node for node in own if str(kubelet_version(node)) != world.shown.target]

    for _ in range(60):
        world.think()
        assert len([child for child in world.children if child.summary.finished]) <= 3
        assert not [child for child in world.children if child.summary.finished and child.work.is_check]
        if world.shown.summary.phase == Phase.SUCCEEDED:
            assert not (behind() or world.open_child or world.needs_person)
        disturb(world, chance)

    world.think()
    world.edit(kubernetesVersion="v1.35", suspend=False, policy={})
    if world.settle().reason == "StillExpiring":  # The last renewal skipped the control plane.
        world.retries.append(world.memory.halt.token)
    world.now += timedelta(hours=1)
    assert (world.settle().reason, world.shown.target, behind()) == ("UpToDate", "v1.35.1", [])
    assert not [name for name in world.sentinels if world.intent.claims(world.nodes[name])]
    assert world.expiry > world.now + timedelta(days=30)


def test_a_node_that_was_left_out_waits_for_the_next_check_and_a_new_one_does_not():
    world = World(kubernetesVersion="v1.34")
    world.think()
    world.end(left_out=["worker"])
    assert (world.settle().summary.message, len(world.started)) == ("Not at v1.34.3: worker.", 1)
    world.join("late", "v1.33.5")
    assert (world.settle().reason, len(world.started)) == ("UpToDate", 2)


def test_a_margin_longer_than_the_certificates_life_renews_once():
    world = World(renewCertificatesWithin="120d")
    world.life = timedelta(days=110)
    assert world.settle().reason == "StillExpiring"
    assert world.started == [Work.CHECK_CERTIFICATES, Work.RENEW, Work.CHECK_CERTIFICATES]


def test_a_node_that_cannot_tell_is_a_warning_and_is_not_rebooted():
    world = World(reboot="IfRequired")
    world.think()
    world.end()
    world.reports["worker"] = {"rebootDoubt": "it shows no kernel"}
    verdict = world.settle()
    warning = "Cannot tell whether a reboot is required on worker: it shows no kernel."
    assert (verdict.reason, world.started) == ("CannotTell", [Work.CHECK_REBOOTS])
    assert verdict.summary.message.startswith(f"Warning: {warning}")
    assert [(each.warning, each.message) for each in verdict.events] == [(True, warning)]
    world.now += timedelta(hours=1)
    assert world.settle().reason == "UpToDate"


def test_a_pools_policy_waits_for_a_control_plane_that_is_not_its_own():
    world = World(kubernetesVersion="v1.34.3", policy={"exclude": ["cp"]})
    assert "The control plane cp must go first" in world.settle().summary.message
    world.join("cp", "v1.34.3", **{CONTROL_PLANE_LABEL: ""})
    assert (world.settle().reason, world.started) == ("UpToDate", [Work.UPGRADE])


def test_an_empty_pool_is_up_to_date_but_a_mistyped_exclusion_is_refused():
    world = World(reboot="IfRequired", nodeSelector={"matchLabels": {"pool": "empty"}})
    assert world.settle().summary.message == "Up to date: no node matches its selector."
    world.edit(nodeSelector={}, policy={"exclude": ["wroker"]})
    assert ("Did you mean worker?" in world.settle().summary.message, world.started) == (True, [])


def test_only_what_changed_on_the_policy_is_passed_to_its_rollout():
    def steer(child, options, paused=False):
        patch = annotations_of(steering(child, options, Controls(paused=paused, cancel=False)))
        return annotate({key: value for key, value in (annotations_of(child) | patch).items() if value})

    child = steer(annotate({}), {"soak": "1m", "max-unavailable": "2"}, paused=True)
    child = annotate(annotations_of(child) | {"slipway.dev/max-unavailable": "5"})
    child = steer(steer(child, None, paused=True), {"max-unavailable": "2", "window": "Sat 01:00-02:00"})
    options = {key: value for key, value in annotations_of(child).items() if key.startswith("slipway.dev/")}
    assert options == {"slipway.dev/max-unavailable": "5", "slipway.dev/window": "Sat 01:00-02:00"}


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({}, "there is nothing to keep up"),
        ({"reboot": "Always"}, "spec.reboot"),
        ({"kubernetesVersion": "latest"}, "spec.kubernetesVersion"),
        ({"kubernetesVersion": "v1.34.3-rc.1"}, "suffix"),
        ({"reboot": "IfRequired", "checkInterval": "0"}, "spec.checkInterval: is too short"),
        ({"renewCertificatesWithin": "30"}, "Give a unit"),
        ({"reboot": "IfRequired", "suspended": True}, "Did you mean suspend"),
    ],
)
def test_a_mistake_is_named(spec, advice):
    with pytest.raises(BadInput, match=advice):
        Intent.of({"spec": spec}, {}, exact=True)
