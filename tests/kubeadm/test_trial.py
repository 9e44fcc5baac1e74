"""A control plane on trial, its commit and its way back, in the simulated lab."""

import json

import pytest
import yaml

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.kubeadm.rolled_back import MARK
from slipway_operator.activities.kubeadm.trial import COMMITTING
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.reconfigure.models import CLUSTER
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.core.objects import annotations_of, is_true
from slipway_operator.core.trial import COMPONENTS
from tests.support import stays, wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import node_rollout
from tests.support.reconfigurations import edit, flag, reconfigure, stored
from tests.support.rollouts import TARGET, Rollout, agents, assert_nothing_left, kubelets, operation, repeats, upgrade

pytestmark = pytest.mark.e2e

OLD = "v1.33.5"
ASKS = f"approval of the commit to {TARGET}"
NOTICE = f"The control plane is on trial: {TARGET} emulates v1.33"


def run(lab, *args, exits=0):
    result = lab.slipway(*args)
    assert result.exit_code == exits, result.output
    return " ".join(result.output.split())


def manifests(lab):
    folders = {node: lab.root(node) / "etc/kubernetes/manifests" for node in lab.fleet.control_plane_names}
    return {(node, file.stem): file.read_text() for node, folder in folders.items() for file in folder.glob("*.yaml")}


def emulating(lab):
    return {key for key, text in manifests(lab).items() if "--emulated-version=" in text}


def every_component(lab):
    return {(node, name) for node in lab.fleet.control_plane_names for name in COMPONENTS}


def kubeadms(lab):
    nodes = lab.fleet.control_plane_names
    return {lab.execute(node, "kubeadm", "version", "-o", "short").output.strip() for node in nodes}


def all_else(lab):
    addons = [each["spec"] for kind in ("DaemonSet", "Deployment") for each in lab.list(kind, "kube-system")]
    return stored(lab, CLUSTER), addons, kubelets(lab), kubeadms(lab)


def take_back(lab, *args):
    run(lab, "rollback", *args, "--control-plane", "--yes", "--wait")


def test_a_trial_that_turns_unhealthy_goes_back_and_the_next_one_is_committed(make_lab):
    lab = make_lab(control_planes=2, workers=1, pace=0.05)
    file = lab.root("cp-1") / "etc/kubernetes/manifests/kube-scheduler.yaml"
    file.write_text(f"# Mine\n{file.read_text()}")
    before, rest = manifests(lab), all_else(lab)
    first = upgrade(lab, name="first", reversible="true")
    (question,) = first.until(saying=ASKS).questions
    assert (emulating(lab), all_else(lab)) == (every_component(lab), rest)
    wait_until(lambda: not agents(lab))
    assert "operation/first" in run(lab, "upgrade", "--to", TARGET, "--name", "other", "--plan", exits=2)

    lab.fault("static-pod-down", "cp-2", "kube-scheduler")
    first.until("Failed", "kube-scheduler there is not ready")
    assert "slipway rollback operation/first --control-plane --cancel" in run(lab, "status", "first")
    first.set(approve=question.token)
    lab.clear_faults()
    first.answer("retry")
    first.until(saying=ASKS)
    stays(lambda: not lab.ledger("kubeadm upgrade") and first.summary.questions)

    assert "Add --cancel" in run(lab, "rollback", "first", "--control-plane", "--yes", exits=2)
    take_back(lab, "first", "--cancel")
    first.until("Cancelled")
    assert (manifests(lab), all_else(lab)) == (before, rest)
    assert NOTICE not in run(lab, "status", "first")

    up = upgrade(lab, reversible="true")
    up.until(saying=ASKS)
    lab.fault("hang", "cp-1", "upgrade apply")
    run(lab, "approve", "up")
    wait_until(lambda: lab.ledger("upgrade apply"))
    refusal = run(lab, "rollback", "up", "--control-plane", "--cancel", "--yes", exits=2)
    assert f"kubeadm has begun to commit {TARGET} on cp-1" in refusal
    lab.fault("hang", "cp-2", "upgrade node")
    lab.clear_faults("hang", "cp-1")
    wait_until(lambda: lab.ledger("upgrade node"))
    assert all_else(lab)[1] == rest[1], "the addons wait for the last API server"
    refusal = run(lab, "rollback", "up", "--control-plane", "--cancel", "--yes", exits=2)
    assert f"cannot go back to {OLD}, because the upgrade is committed: {TARGET} runs without emulation" in refusal
    assert "Its commit has begun" in run(lab, "status", "up")
    lab.clear_faults()
    up.until("Succeeded")
    assert (emulating(lab), set(kubelets(lab).values()), repeats(lab)) == (set(), {TARGET}, {})
    assert all(TARGET in json.dumps(each) for each in all_else(lab)[1] if "kube-proxy" in json.dumps(each))
    assert "the upgrade is committed" in run(lab, "rollback", "up", "--control-plane", "--yes", exits=2)
    assert not any(COMMITTING in annotations_of(node) for node in lab.list("Node"))
    assert_nothing_left(lab)
    save_history(lab, up.workflow_id, "kubeadm-trial")


def test_a_trial_that_is_left_is_named_outlives_other_work_and_is_undone_or_finished(make_lab):
    lab = make_lab(workers=0, pace=0.05)
    first = upgrade(lab, name="first", reversible="true")
    first.until(saying=ASKS)
    operation(lab, "renew", {"renewCertificates": {}}).until("Succeeded")
    node_rollout(lab, reboot="Always").until("Succeeded")
    (lab.root("cp-1") / "var/lib/slipway/trial/kube-apiserver.flags").write_text("--etcd-servers\n--event-ttl")
    too_new = reconfigure(lab, "too-new", flags={"only-in-the-new-release": "1"})
    too_new.until("Failed", f"could not go back to {OLD}, which has no --only-in-the-new-release")
    run(lab, "cancel", "too-new", "--wait")
    reconfigure(lab, flags={"event-ttl": "2h"}).until("Succeeded")
    assert first.until(saying=ASKS).phase != "Failed"
    assert (emulating(lab), flag(lab, "cp-1", "event-ttl")) == (every_component(lab), "2h")
    by_hand = (lab.root("cp-1") / "var/lib/slipway/trial/kube-apiserver.yaml").read_text()
    certificate = (lab.root("cp-1") / "etc/kubernetes/pki/apiserver.crt").read_text()

    first.set(cancel="true")
    first.until("Cancelled", "It left cp-1 on trial")
    first.delete()
    plans = ["reboot"], ["renew-certs"], ["upgrade", "--to", TARGET]
    for command in (["status", "renew"], ["doctor"], *([*words, "--plan"] for words in plans)):
        assert NOTICE in " ".join(lab.slipway(*command).output.split()), command

    upgrade(lab, OLD, name="stay").until("Succeeded")
    assert (emulating(lab), manifests(lab)["cp-1", "kube-apiserver"]) == (set(), by_hand)
    assert flag(lab, "cp-1", "event-ttl") == "2h"
    assert (lab.root("cp-1") / "etc/kubernetes/pki/apiserver.crt").read_text() == certificate

    second = upgrade(lab, name="second", reversible="true")
    second.until(saying=ASKS)
    run(lab, "cancel", "second", "--wait")
    assert "hand-edits" not in upgrade(lab).until("Succeeded").message
    assert (emulating(lab), kubelets(lab), flag(lab, "cp-1", "event-ttl")) == (set(), {"cp-1": TARGET}, "2h")


def test_each_minor_has_its_trial_which_commits_by_itself_only_while_the_checks_hold(make_lab):
    lab = make_lab(workers=0, version="v1.32.3", pace=0.05)
    lab.apply(CONFIG_MAP.new("well", "default"))
    target = {"apiVersion": "v1", "resource": "configmaps", "namespace": "default", "name": "well"}
    lab.kubectl("create", "rolebinding", "well", "--clusterrole=admin", "--group=system:serviceaccounts")
    lab.apply(HEALTH_CHECK.new("well") | {"spec": {"target": target, "expression": "!has(object.data)"}})
    up = upgrade(lab, via=OLD, trial="2s")
    up.until(saying="the control planes to settle")
    up.set(paused="true")
    wait_until(lambda: up.summary.waiting_for == "resume")
    lab.patch("ConfigMap", "well", {"data": {"not": "well"}})
    up.until("Failed", "HealthCheck well")
    up.set(paused=None)
    up.answer("skip")
    up.until(saying="the control planes to settle")
    assert not lab.ledger("kubeadm upgrade")
    lab.patch("ConfigMap", "well", {"data": None})
    wait_until(lambda: "--emulated-version=1.33" in manifests(lab)["cp-1", "kube-scheduler"])
    assert kubelets(lab) == {"cp-1": OLD}
    up.until("Succeeded")
    assert kubelets(lab) == {"cp-1": TARGET}


def test_what_cannot_go_on_trial_is_refused_or_put_back(make_lab):
    lab = make_lab(workers=0, pace=0.05)
    edit(lab, CLUSTER, scheduler={"extraArgs": [{"name": "feature-gates", "value": "FromALaterMinor=true"}]})
    refusal = run(lab, "upgrade", "--to", TARGET, "--reversible", "--plan", exits=2)
    assert "v1.33 has no feature gate FromALaterMinor" in refusal
    edit(lab, CLUSTER, scheduler={})

    before = manifests(lab)
    lab.fault("image-crashes", "cp-1", f"kube-scheduler {TARGET}")
    upgrade(lab, reversible="true", ready_timeout="3s").until("Failed", "put back")
    assert manifests(lab) == before


def test_a_patch_upgrade_is_taken_back_and_can_be_made_again(make_lab):
    lab = make_lab(control_planes=2, workers=0, pace=0.05)
    before, (configuration, *_) = manifests(lab), all_else(lab)
    upgrade(lab, "v1.33.7").until("Succeeded")
    take_back(lab, "up")
    assert all(yaml.safe_load(text) == yaml.safe_load(before[key]) for key, text in manifests(lab).items())
    assert (stored(lab, CLUSTER), kubeadms(lab)) == (configuration, {OLD})
    assert all(MARK in annotations_of(node) for node in lab.list("Node"))
    assert "Nothing is to go back" in run(lab, "rollback", "up", "--control-plane", "--yes", exits=2)
    upgrade(lab, "v1.33.7", name="again").until("Succeeded")
    assert all(":v1.33.7" in manifests(lab)[each] for each in every_component(lab))


def test_a_policy_keeps_away_after_a_rollback_and_undoes_a_trial_that_it_no_longer_wants(make_lab):
    lab = make_lab(workers=0, pace=0.05)
    before = manifests(lab)
    manifest = MAINTENANCE_POLICY.new("cluster", annotations={"slipway.dev/reversible": "true"})
    policy = Rollout(lab, lab.apply(manifest | {"spec": {"kubernetesVersion": TARGET}}))

    def on_trial():
        children = (Rollout(lab, each) for each in lab.list("Operation"))
        return next((each for each in children if ASKS in each.summary.waiting_for), None)

    take_back(lab, wait_until(on_trial).name, "--cancel")
    policy.until(saying="was cancelled")
    policy.answer("retry")
    policy.until(saying=f"cp-1 was rolled back to {OLD}, and stays so")
    stays(lambda: manifests(lab) == before and len(lab.list("Operation")) <= 2)
    policy.answer("retry")
    wait_until(on_trial)

    policy.patch({"spec": {"kubernetesVersion": OLD}})
    wait_until(lambda: manifests(lab) == before and is_true(policy.get(), "Ready"))
    assert not lab.ledger("kubeadm upgrade")


@pytest.mark.slow
def test_a_fleet_asks_for_its_members_commit(make_lab):
    lab = make_lab(workers=0, pace=0.05)
    run(lab, "fleet", "add", "dev", "--kubeconfig", lab.kubeconfig)
    template = {
        "kind": "Operation",
        "options": {"reversible": "true"},
        "spec": {"upgrade": {"kubernetesVersion": TARGET}},
    }
    spec = {"template": template, "stages": [{"name": "dev", "clusters": ["dev"]}]}
    fleet = Rollout(lab, lab.apply(FLEET_ROLLOUT.new("change") | {"spec": spec}))
    wait_until(lambda: fleet.summary.questions)
    assert (emulating(lab), lab.ledger("kubeadm upgrade")) == (every_component(lab), [])
    run(lab, "approve", "fleetrollout/change")
    fleet.until("Succeeded")
    assert (emulating(lab), kubelets(lab)) == (set(), {"cp-1": TARGET})
