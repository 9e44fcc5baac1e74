"""Packages, and one visit for all that is due, played against a small model of a cluster."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest

from slipway_operator.activities.kubeadm.actions import RenewCertificate
from slipway_operator.activities.maintenance.children import Child, planned_digest
from slipway_operator.activities.maintenance.models import Intent, Memory, Work
from slipway_operator.activities.maintenance.results import after_change, after_check
from slipway_operator.activities.maintenance.situation import Situation
from slipway_operator.activities.maintenance.standing import Standing
from slipway_operator.activities.rollout.visit.models import INSTALLED, PENDING
from slipway_operator.core.errors import BadInput
from slipway_operator.core.objects import annotate
from slipway_operator.core.status import Phase, Summary
from tests.support.policy_world import World, patch

OLD, NEW = "v1.33.5", "v1.34.3"
NODES = ("cp", "a", "b")
CARE = {"packages": ["security"], "reboot": "IfRequired"}
POOL = {"matchLabels": {"pool": "batch"}}


def times(world, step, nodes=NODES):
    return [world.done[node, step] for node in nodes]


def outdated(world):
    return [node for node in world.nodes if world.pending(node)]


def patch_night(**spec):
    world = World(**CARE | spec)
    world.publish("openssl", "kernel")
    return world


def skip_the_failed_node(world):
    (run,) = world.open_runs
    run.set("skip-node", run.summary.questions[0].token)


@pytest.mark.parametrize("version", [None, NEW, "v1.35"])
@pytest.mark.parametrize("at_a_window", [False, True])
def test_with_everything_due_each_worker_is_drained_once_and_rebooted_once(version, at_a_window):
    world = World(**CARE, renewCertificatesWithin="30d", policy={"window": ["Mon 00:00-05:00"]})
    if at_a_window:
        world.settle()
        world.now += timedelta(days=7)
    world.edit(kubernetesVersion=version, renewCertificatesWithin="120d")
    world.publish("openssl", "kernel")
    world.sentinels.add("a")
    shown = world.settle()
    assert (shown.reason, outdated(world), world.sentinels) == ("UpToDate", [], set())
    assert (times(world, "drain", "ab"), times(world, "boot")) == ([1, 1], [1, 1, 1])
    assert world.done["cp", "drain"] == (2 if version == "v1.35" else 1)
    assert world.done["cp", RenewCertificate.name] == 1
    assert "no package updates pending (kept back: held-one)" in shown.summary.message


def test_a_policy_can_ask_for_a_drain_at_every_minor():
    world = patch_night(kubernetesVersion="v1.35")
    patch(world.policies["cluster"], annotate({"slipway.dev/drain-once": "false"}))
    world.settle()
    assert (times(world, "drain"), times(world, "boot")) == ([2, 2, 2], [1, 1, 1])


def test_a_node_at_the_version_is_drained_only_if_it_is_the_policys_and_has_something_due():
    world = World(kubernetesVersion=NEW)
    world.settle()
    world.done.clear()
    for name, version, pool in [("late", OLD, "batch"), ("fresh", NEW, "batch"), ("spared", NEW, "batch")]:
        world.join(name, version, pool=pool)
    world.nodes["a"]["metadata"]["labels"]["pool"] = "batch"
    world.publish("kernel")
    world.installed["fresh"] = dict(world.offered)
    world.edit(**CARE, nodeSelector=POOL, policy={"exclude": ["spared"]})
    assert world.settle().reason == "UpToDate"
    assert times(world, "drain", ["late", "a", "fresh"]) == [1, 1, 0]
    assert not {node for node, _ in world.done} & {"cp", "b", "spared"}


def test_a_pool_keeps_its_packages_for_the_upgrade_while_another_policy_upgrades_the_control_planes():
    world = patch_night(kubernetesVersion=NEW, policy={"exclude": ["a", "b"]})
    world.create("pool", kubernetesVersion=NEW, **CARE, policy={"exclude": ["cp"]})
    world.settle()
    assert (times(world, "drain"), outdated(world), world.kubelet("b")) == ([1, 1, 1], [], NEW)

    world.ailments.add(("cp", "preflight"))
    world.publish("openssl")
    for name in world.policies:
        world.edit(name, kubernetesVersion="v1.35")
    world.checks_pass(1)
    assert (outdated(world), world.kubelet("b")) == ([], NEW)


def test_without_reboots_packages_are_installed_and_the_status_names_the_nodes():
    world = patch_night(reboot="Never")
    world.installed["cp"] = dict(world.offered)
    shown = world.settle(until=lambda: world.done["a", "drain"])
    assert "Package updates are pending on a, b: kernel, openssl." in shown.summary.message
    assert (shown.reason, world.policies["cluster"]["status"]["packages"]["required"]) == ("Updating", ["a", "b"])
    shown = world.checks_pass(2)
    assert (shown.reason, times(world, "drain"), times(world, "reboot")) == ("UpToDate", [0, 1, 1], [0, 0, 0])
    assert "reboot a, b yourself" in shown.summary.message


def test_daily_updates_with_their_reboots_never_stall_and_take_one_check_an_hour():
    world = World(**CARE)
    for _ in range(6):
        world.publish("kernel")
        shown = world.checks_pass(2)
    assert (shown.reason, times(world, "drain"), times(world, "boot")) == ("UpToDate", [6] * 3, [6] * 3)
    assert (world.started.count(Work.CHECK_PACKAGES), world.started.count(Work.CHECK_REBOOTS)) == (12, 0)


@pytest.mark.parametrize(
    ("ailment", "policy", "interval"),
    [
        ("mirror", {}, "1h"),
        ("download", {}, "5s"),
        ("mirror", {"canary": 1}, "5s"),
        ("download", {"canaryNodes": ["b"]}, "1h"),
    ],
)
def test_a_broken_mirror_stops_no_upgrade_renewal_or_reboot(ailment, policy, interval):
    world = patch_night(kubernetesVersion=NEW, renewCertificatesWithin="120d", policy=policy, checkInterval=interval)
    world.ailments |= {(node, ailment) for node in NODES}
    world.sentinels.add("a")
    world.settle(until=lambda: world.done["cp", RenewCertificate.name] and not world.open_runs)
    assert ({*map(world.kubelet, NODES)}, times(world, "drain"), world.sentinels) == ({NEW}, [1, 1, 1], set())
    world.sentinels.add("b")
    world.now += timedelta(hours=1)
    world.settle(until=lambda: not world.sentinels and not world.open_runs)
    assert not world.sentinels and "the mirror is down" in world.shown["cluster"].summary.message
    assert not [run for run in world.runs if "-packages-" in run.ref.name and run.summary.phase == Phase.SUCCEEDED]
    world.ailments.clear()
    world.edit(checkInterval="1h")
    assert (world.checks_pass(2).reason, outdated(world)) == ("UpToDate", [])


def test_a_mirror_that_fails_many_nodes_is_given_up_on_early_and_tried_again_by_itself():
    world = patch_night(kubernetesVersion=NEW)
    for number in range(24):
        world.join(f"n{number:02}")
    world.ailments |= {(node, "mirror") for node in world.nodes}
    shown = world.settle()
    assert ({*map(world.kubelet, world.nodes)}, max(times(world, "drain", world.nodes))) == ({NEW}, 1)
    assert sum(times(world, "fetch-packages", world.nodes)) == sum(times(world, "check-packages", world.nodes)) == 20
    assert len(shown.memory.troubles) <= 2
    world.ailments.clear()
    assert (world.checks_pass(1).reason, outdated(world)) == ("UpToDate", [])


@pytest.mark.parametrize("version", [NEW, "v1.99.0", "v1.32.1"])
def test_a_blocked_upgrade_stops_no_security_updates(version):
    world = patch_night(kubernetesVersion=version)
    world.ailments.add(("a", "preflight"))
    world.settle()
    world.publish("openssl")
    shown = world.checks_pass(2)
    assert (shown.summary.phase, outdated(world), times(world, "drain")) == (Phase.FAILED, [], [2, 2, 2])
    assert shown.summary.message.startswith("Upgrade: ")


@pytest.mark.parametrize("ailment", ["mirror", "download", "agent", "budget"])
@pytest.mark.parametrize("version", [None, NEW])
def test_a_node_in_trouble_holds_back_no_other_and_costs_them_no_second_drain(version, ailment):
    world = patch_night(kubernetesVersion=version)
    world.ailments.add(("a", ailment))
    world.checks_pass(5)
    assert (times(world, "drain", ["cp", "b"]), world.pending("b"), world.sentinels - {"a"}) == ([1, 1], {}, set())
    assert world.done["a", "drain"] == (3 if ailment == "budget" else int(bool(version)))


@pytest.mark.parametrize(("policy", "left"), [({}, ["b"]), ({"canaryNodes": ["b"]}, ["cp", "a", "b", "late"])])
def test_a_node_that_is_down_is_left_out_of_a_visit_but_no_packages_go_ahead_of_a_canary(policy, left):
    world = World(kubernetesVersion=NEW)
    world.settle()
    world.done.clear()
    world.join("late")
    world.publish("openssl")
    world.nodes["b"]["status"]["conditions"][0]["status"] = "Unknown"
    world.edit(**CARE, policy=policy)
    world.checks_pass(2)
    assert (world.kubelet("late"), world.done["late", "drain"], outdated(world)) == (NEW, 1, left)
    assert "b" not in {node for node, _ in world.done}


def test_a_node_that_would_not_drain_gets_everything_in_its_next_drain():
    world = patch_night(kubernetesVersion=NEW)
    world.ailments.add(("a", "budget"))
    assert world.settle().summary.message.startswith("Upgrade, packages: a: drain failed")
    world.ailments.clear()
    assert (world.checks_pass(2).reason, times(world, "uncordon")) == ("UpToDate", [1, 1, 1])


@pytest.mark.parametrize("ailment", ["download", "budget"])
@pytest.mark.parametrize("version", [None, NEW])
def test_no_worker_gets_packages_that_its_canary_could_not(version, ailment):
    world = patch_night(kubernetesVersion=version, policy={"canaryNodes": ["b"]})
    world.ailments.add(("b", ailment))
    world.sentinels.add("a")
    world.checks_pass(5)
    assert world.installed["a"] == {}


@pytest.mark.parametrize("edit", [{"packages": None}, {"packages": ["curl"]}, {"reboot": "Never"}])
@pytest.mark.parametrize("version", [None, NEW])
def test_an_edit_that_takes_work_back_finishes_the_node_in_hand_and_ends_the_rollout(version, edit):
    world = patch_night(kubernetesVersion=version)
    world.settle(until=lambda: world.installed["a"])
    (run,) = world.open_runs
    world.edit(**edit)
    assert "It first finishes a." in world.think().summary.message
    world.settle(until=lambda: run.summary.finished)
    assert (run.summary.phase, times(world, "uncordon", "ab"), world.installed["b"]) == (Phase.CANCELLED, [1, 0], {})
    assert (world.settle().reason, world.kubelet("b")) == ("UpToDate", version or OLD)
    assert times(world, "boot", "ab") == ["reboot" not in edit, edit == {"packages": ["curl"]}]


def test_packages_that_are_asked_for_before_an_upgrade_has_disturbed_a_node_join_it():
    world = patch_night(kubernetesVersion=NEW, packages=[])
    world.settle(until=lambda: world.done["a", "preflight"])
    world.edit(packages=["all"])
    assert (world.settle().reason, times(world, "drain"), outdated(world)) == ("UpToDate", [1, 1, 1], [])


@pytest.mark.parametrize("stop", ["cancel", "delete"])
def test_stopping_a_rollout_stops_all_that_it_was_to_do(stop):
    world = patch_night(kubernetesVersion=NEW)
    world.sentinels.add("a")
    world.think()
    world.think()
    world.runs[0].set("cancel", "true") if stop == "cancel" else world.runs.clear()
    shown = world.checks_pass(3)
    assert (times(world, "drain"), len(shown.summary.questions)) == ([0, 0, 0], 1)
    assert shown.summary.message.startswith("Upgrade, packages, reboot: ")
    world.retry()
    assert (world.settle().reason, times(world, "drain")) == ("UpToDate", [1, 1, 1])


def test_a_cancelled_upgrade_that_had_nothing_else_to_do_stops_no_later_updates():
    world = World(kubernetesVersion=NEW, **CARE)
    world.think()
    world.runs[0].set("cancel", "true")
    world.settle()
    world.publish("kernel")
    assert (world.checks_pass(1).reason, times(world, "boot"), world.kubelet("a")) == ("RolloutCancelled", [1] * 3, OLD)


def test_a_node_that_was_rolled_back_gets_its_packages_and_keeps_its_kubelet():
    world = World(kubernetesVersion=NEW, **CARE)
    world.settle()
    world.roll_back("a")
    world.join("late")
    world.publish("kernel")
    assert (world.checks_pass(2).reason, outdated(world), world.kubelet("a")) == ("RolledBack", [], OLD)
    assert world.started.count(Work.UPGRADE) == 2


def test_a_runtime_that_went_back_is_not_tried_again_and_the_node_is_still_upgraded():
    world = World(**CARE)
    world.publish("containerd")
    world.ailments.add(("a", "runtime"))
    assert (world.checks_pass(2).reason, bool(world.holder("a"))) == ("RolloutFailed", True)
    skip_the_failed_node(world)
    shown = world.settle()
    assert (shown.reason, "the old runtime was put back" in shown.summary.message) == ("InstallFailed", True)

    world.done.clear()
    world.publish("openssl")
    world.edit(kubernetesVersion=NEW)
    world.checks_pass(3)
    assert (times(world, "drain"), times(world, "install-packages")) == ([1, 1, 1], [1, 0, 1])
    assert world.kubelet("a") == NEW
    world.ailments.clear()
    world.retry()
    assert (world.settle().reason, outdated(world)) == ("UpToDate", [])


def test_an_update_that_never_stays_is_not_due_for_ever_and_holds_back_no_later_one():
    world = World(**CARE)
    world.publish("openssl")
    world.ailments.add(("a", "undoes"))
    shown = world.checks_pass(5)
    assert (shown.reason, times(world, "drain"), "pending again: openssl" in shown.summary.message) == (
        "StillPending",
        [1, 1, 1],
        True,
    )
    assert [each.reason for each in world.events].count("StillPending") == 1
    world.publish("kernel")
    assert (world.checks_pass(4).reason, times(world, "drain"), times(world, "boot")) == (
        "StillPending",
        [2] * 3,
        [1] * 3,
    )
    world.ailments.clear()
    world.retry()
    assert (world.settle().reason, outdated(world)) == ("UpToDate", [])


def test_the_status_stays_small_and_still_ends_a_loop_at_5000_nodes():
    world = World(**CARE)
    for number in range(5000):
        world.join(f"ip-10-{number:04}.eu-central-1.compute.internal")
    note = {"count": 300, "changes": [f"package-{each}=1.2.3-4" for each in range(10)], "digest": "same"}
    names = set(world.nodes)
    at = Situation(world.think().child, 1, world.now, world.intent(), nodes=list(world.nodes.values()))
    check = Child(at.policy, Work.CHECK_PACKAGES, 1, 1, at.now, Summary())
    rollout = replace(check, work=Work.PACKAGES, extras=[Work.REBOOT])
    asked = Standing(reports={name: {PENDING: note, "rebootRequired": True} for name in names}, finished=names)
    done = Standing(reports={name: {PENDING: note, INSTALLED: note, "bootId": "new"} for name in names}, finished=names)

    found = after_check(replace(at, standing=asked), check, Memory())
    assert all(map(found.packages.may_require, names)) and "and 4998 other nodes" in found.packages.in_words
    after = after_change(replace(at, standing=done), rollout, found, has_succeeded=True)
    assert not any(map(after.packages.may_require, names))
    again = after_check(replace(at, standing=asked), check, after)
    assert (again.packages.required, [each.reason for each in again.troubles]) == ([], ["StillPending"])
    assert max(len(json.dumps(each.wire())) for each in (found, after, again)) < 25_000


@pytest.mark.parametrize(
    ("policy", "advice"),
    [
        ({"spec": {"packages": ["kubelet"]}}, "spec.packages: kubelet belongs to Kubernetes"),
        (annotate({"slipway.dev/packages": "all"}) | {"spec": {}}, "slipway.dev/packages: .* set spec.packages"),
        (annotate({"slipway.dev/reboot": "always"}) | {"spec": CARE}, "slipway.dev/reboot: .* set spec.reboot"),
        (annotate({"slipway.dev/package-pins": "x"}) | {"spec": CARE}, "package-pins: this belongs to a single"),
    ],
)
def test_a_mistake_is_named(policy, advice):
    with pytest.raises(BadInput, match=advice):
        Intent.of(policy, {}, exact=True)


def test_a_rollout_from_before_policies_had_packages_is_as_planned():
    intent = Intent.of({"spec": {"kubernetesVersion": NEW, "reboot": "IfRequired"}}, {})
    assert [planned_digest(work, intent) for work in (Work.UPGRADE, Work.REBOOT)] == ["8fcc4580", "030a15e4"]
