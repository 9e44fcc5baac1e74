"""A policy's pure decisions, played against a small model of a cluster."""

from datetime import timedelta

import pytest

from slipway_operator.activities.kubeadm.actions import KubeadmUpgrade, RenewCertificate
from slipway_operator.activities.maintenance.children import steering
from slipway_operator.activities.maintenance.models import Intent, Work
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.objects import annotate, annotations_of
from slipway_operator.core.status import Phase
from slipway_operator.core.versions import Version
from tests.support.policy_world import World, patch

OLD, NEW = "v1.33.5", "v1.34.3"
EVERYTHING = {"reboot": "IfRequired", "renewCertificatesWithin": "120d"}


def kubelets(world):
    return [world.kubelet(node) for node in ("cp", "a", "b")]


@pytest.mark.parametrize(
    ("version", "reason", "cause"),
    [
        (NEW, "RolloutFailed", "a: preflight failed"),
        ("v1.99.0", "RolloutFailed", "too far"),
        ("v1.43", "Refused", "cannot tell the latest patch"),
        ("v1.32.1", "Refused", "downgrade"),
    ],
)
def test_trouble_with_the_version_stops_no_other_work(version, reason, cause):
    world = World(kubernetesVersion=version, **EVERYTHING)
    world.ailments.add(("a", "preflight"))
    world.sentinels.add("a")
    rebooting = world.settle(until=lambda: world.done["a", "drain"])
    assert (rebooting.reason, cause in rebooting.summary.message.splitlines()[0]) == ("Rebooting", True)
    shown = world.checks_pass(6)
    assert (shown.reason, shown.summary.phase, cause in shown.summary.message) == (reason, Phase.FAILED, True)
    assert (world.done["a", "reboot"], world.done["cp", RenewCertificate.name], len(world.runs)) == (1, 1, 2)


def test_mending_what_blocked_an_upgrade_is_enough():
    world = World(kubernetesVersion=NEW)
    world.ailments.add(("a", "preflight"))
    world.settle()
    world.ailments.clear()
    assert world.settle().reason == "RolloutFailed"
    assert (world.checks_pass(1).reason, kubelets(world), len(world.runs)) == ("UpToDate", [NEW] * 3, 1)


def test_a_node_that_cannot_be_checked_or_always_asks_for_a_reboot_holds_up_no_other():
    world = World(reboot="IfRequired")
    world.ailments |= {("cp", "agent"), ("a", "sticky")}
    world.sentinels.add("a")
    world.checks_pass(2)
    world.sentinels.add("b")
    message = world.checks_pass(2).summary.message
    assert (world.done["a", "reboot"], world.done["b", "reboot"]) == (1, 1)
    assert "still required on a" in message and "cp: check-reboot failed" in message


@pytest.mark.parametrize("node", ["cp", "a"])
@pytest.mark.parametrize("spec", [{"reboot": "IfRequired"}, {"kubernetesVersion": NEW}, {"kubernetesVersion": "v1.35"}])
def test_a_drain_that_times_out_is_tried_three_times_and_the_other_nodes_go_on(spec, node):
    world = World(**spec)
    world.sentinels |= {node, "b"}
    world.ailments.add((node, "budget"))
    shown = world.settle()
    assert (shown.summary.phase, world.done[node, "drain"], world.holder(node)) == (Phase.FAILED, 1, None)
    assert f"shop/db-{node}" in shown.summary.message.splitlines()[0] and "is tried again" in shown.summary.message
    assert world.done["b", "uncordon"] or (spec, node) == ({"kubernetesVersion": "v1.35"}, "cp")  # It must go first.
    assert [each.reason for each in world.events if f"shop/db-{node}" in each.message] == ["DrainFailed"]
    shown = world.checks_pass(6)
    assert (shown.reason, shown.summary.phase, world.done[node, "drain"]) == ("DrainFailed", Phase.FAILED, 3)
    assert f"shop/db-{node}" in shown.summary.message.splitlines()[0] and "cordoned" not in shown.summary.message
    world.ailments.clear()
    world.retry()
    assert world.settle().reason == "UpToDate"


def test_no_node_goes_ahead_of_a_canary_that_cannot_be_drained():
    world = World(kubernetesVersion=NEW, policy={"canaryNodes": ["b"]})
    world.ailments.add(("b", "budget"))
    world.checks_pass(5)
    assert (kubelets(world), world.done["b", "drain"]) == ([NEW, OLD, OLD], 3)


def test_a_node_that_failed_after_it_was_changed_waits_for_a_person_whatever_is_edited():
    world = World(kubernetesVersion=NEW, reboot="IfRequired")
    world.ailments.add(("a", "kubelet"))
    world.settle()
    world.edit(kubernetesVersion=None)
    assert (world.checks_pass(2).reason, bool(world.holder("a"))) == ("RolloutFailed", True)


@pytest.mark.parametrize(
    "edit", [{"kubernetesVersion": OLD}, {"kubernetesVersion": None}, {"policy": {"exclude": ["b"]}}]
)
def test_when_the_goal_is_taken_back_the_node_in_hand_is_finished_and_no_other_starts(edit):
    world = World(kubernetesVersion=NEW)
    world.settle(until=lambda: world.kubelet("a") == NEW)
    world.edit(**edit)
    assert "It first finishes a." in world.think().summary.message
    world.settle()
    assert (kubelets(world), world.done["a", "uncordon"], world.open_runs) == ([NEW, NEW, OLD], 1, [])


def test_a_rollout_does_not_run_ahead_of_an_edit_that_its_policy_has_not_seen():
    world = World(kubernetesVersion=NEW)
    world.settle(until=lambda: world.done["cp", "back-up"])
    world.edit(kubernetesVersion=OLD)
    while world.tick(world.runs[0]):
        pass
    assert (world.settle().reason, world.done["cp", KubeadmUpgrade.name], world.runs) == ("UpToDate", 0, [])


def test_an_edit_to_a_frozen_option_replaces_a_rollout_only_until_it_has_disturbed_a_node():
    world = World(kubernetesVersion=NEW)
    world.settle(until=lambda: world.done["a", "preflight"])
    patch(world.policies["cluster"], annotate({"slipway.dev/canary-nodes": "b"}))
    world.settle(until=lambda: world.kubelet("b") == NEW)
    assert (world.kubelet("a"), len(world.started)) == (OLD, 2)
    world.edit(policy={"oneZoneAtATime": True})
    assert "applies to the next" in world.think().summary.message
    assert (world.settle().reason, len(world.started)) == ("UpToDate", 2)


def test_a_policy_that_is_held_says_how_to_go_on():
    world = World(reboot="IfRequired", suspend=True)
    assert world.settle().summary.message.endswith("remove spec.suspend")
    world.edit(suspend=None)
    patch(world.policies["cluster"], annotate({"slipway.dev/paused": "true"}))
    assert world.settle().summary.message.endswith("slipway resume maintenancepolicy/cluster")


def test_a_rollout_that_a_person_paused_is_not_replaced_by_one_that_runs():
    world = World(kubernetesVersion=NEW)
    world.think()
    world.runs[0].set("paused", "true")
    world.edit(policy={"canary": 1})
    assert ("slipway resume" in world.settle().summary.message, len(world.started)) == (True, 1)


def test_a_cancelled_upgrade_stays_cancelled_while_other_work_goes_on():
    world = World(kubernetesVersion=NEW)
    world.think()
    world.runs[0].set("cancel", "true")
    world.settle()
    world.sentinels.add("a")
    world.edit(reboot="IfRequired")
    assert (world.checks_pass(2).reason, kubelets(world), world.sentinels) == ("RolloutCancelled", [OLD] * 3, set())


def test_a_halt_that_was_stored_holds_until_it_is_retried():
    world = World(kubernetesVersion=NEW, reboot="IfRequired")
    halt = {"reason": "RolloutDeleted", "message": "It was deleted.", "generation": 1, "token": "RolloutDeleted@1"}
    world.policies["cluster"]["status"] = {"halt": halt}
    shown = world.checks_pass(2)
    assert (world.started, [each.token for each in shown.summary.questions]) == ([], [halt["token"]])
    world.retry()
    assert world.settle().reason == "UpToDate"


@pytest.mark.parametrize("word", ["retry", "version"])
def test_a_rollback_holds_until_a_person_says_otherwise(word):
    world = World(kubernetesVersion="v1.34", reboot="IfRequired")
    world.settle()
    rollback = world.roll_back("a")
    world.settle()
    world.runs.remove(rollback)
    world.create("cluster", kubernetesVersion="v1.34", reboot="IfRequired")
    world.sentinels.add("a")
    world.latest[34] = Version(1, 34, 4)
    shown = world.checks_pass(2)
    assert (shown.reason, kubelets(world), world.sentinels) == ("RolledBack", ["v1.34.4", OLD, "v1.34.4"], set())
    world.retry() if word == "retry" else world.edit(kubernetesVersion="v1.34.4")
    assert (world.settle().reason, world.kubelet("a")) == ("UpToDate", "v1.34.4")


def test_a_retry_of_something_else_undoes_no_rollback():
    world = World(kubernetesVersion=NEW, reboot="IfRequired")
    world.ailments.add(("b", "sticky"))
    world.sentinels.add("b")
    world.settle()
    world.roll_back("a")
    world.settle()
    world.retry()
    assert (world.settle().reason, world.kubelet("a")) == ("RolledBack", OLD)


@pytest.mark.parametrize(
    ("spec", "step"),
    [
        ({"kubernetesVersion": NEW}, ("a", "drain")),
        ({"reboot": "IfRequired"}, ("a", "reboot")),
        ({"renewCertificatesWithin": "364d23h30m"}, ("cp", RenewCertificate.name)),
    ],
)
def test_work_that_succeeds_and_keeps_coming_back_stalls(spec, step):
    world = World(**spec)
    world.ailments.add(("a", "reverts"))
    for _ in range(8):
        world.sentinels.add("a")
        shown = world.checks_pass(1)
    assert (shown.reason, world.done[step]) == ("Repeating", 3)


def test_a_node_that_was_left_out_waits_for_the_next_check_and_a_new_one_does_not():
    world = World(kubernetesVersion="v1.34")
    world.ailments.add(("a", "kubelet"))
    world.settle()
    world.runs[0].set("skip-node", world.runs[0].summary.questions[0].token)
    world.ailments.clear()
    assert (world.settle().summary.message, len(world.started)) == ("Not at v1.34.3: a.", 1)
    world.join("late")
    assert (world.settle().reason, len(world.started)) == ("UpToDate", 2)


def test_a_margin_longer_than_the_certificates_life_renews_once():
    world = World(renewCertificatesWithin="120d")
    world.life = timedelta(days=110)
    assert world.settle().reason == "StillExpiring"
    assert world.started == [Work.CHECK_CERTIFICATES, Work.RENEW, Work.CHECK_CERTIFICATES]
    assert (world.checks_pass(2).reason, world.started.count(Work.RENEW)) == ("StillExpiring", 1)


def test_a_node_that_cannot_tell_is_a_warning_and_is_not_rebooted():
    world = World(reboot="IfRequired")
    world.doubts["a"] = "it shows no kernel"
    verdict = world.settle()
    warning = "Cannot tell whether a reboot is required on a: it shows no kernel."
    assert (verdict.reason, world.started) == ("CannotTell", [Work.CHECK_REBOOTS])
    assert verdict.summary.message.startswith(f"Warning: {warning}")
    assert [(each.warning, each.message) for each in verdict.events] == [(True, warning)]
    world.doubts.clear()
    assert world.checks_pass(1).reason == "UpToDate"


def test_a_pools_policy_waits_for_a_control_plane_that_is_not_its_own_and_gives_it_no_work():
    world = World(kubernetesVersion=NEW, reboot="IfRequired", policy={"exclude": ["cp"]})
    world.sentinels.add("a")
    assert ("The control plane cp must go first" in world.settle().summary.message, world.sentinels) == (True, set())
    world.set_kubelet("cp", NEW)
    world.components = Version.parse(NEW)  # kubeadm-config lags, so an upgrade of every node would run `apply`.
    assert (world.settle().reason, world.started.count(Work.UPGRADE)) == ("UpToDate", 1)
    assert not [step for node, step in world.done if node == "cp"]


def test_an_empty_pool_is_up_to_date_but_a_mistyped_exclusion_is_refused():
    world = World(reboot="IfRequired", nodeSelector={"matchLabels": {"pool": "empty"}})
    assert world.settle().summary.message == "Up to date: no node matches its selector."
    world.edit(nodeSelector={}, policy={"exclude": ["cpp"]})
    assert ("Did you mean cp?" in world.settle().summary.message, world.started) == (True, [])


def test_an_upgrades_own_options_reach_no_other_work():
    policy = annotate({"slipway.dev/kubeadm-patches": "missing", "slipway.dev/binary-dir": "/opt"})
    intent = Intent.of(policy | {"spec": EVERYTHING}, {})
    assert [intent.options_for(work) for work in (Work.RENEW, Work.REBOOT)] == [{"binary-dir": "/opt"}, {}]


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
