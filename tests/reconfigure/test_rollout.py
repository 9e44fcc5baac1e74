"""Reconfigurations in the lab: what restarts, and what the ConfigMaps say however one ends."""

import os
import pty
import shlex
import subprocess
import sys

import pytest
from temporalio.client import Client

from slipway_operator.activities.reconfigure.kube_proxy import is_rolled_out
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBE_PROXY, KUBELET, RECONFIGURATION
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.objects import annotations_of, dig, name_of
from slipway_operator.core.rbac import COMMANDS_POLICY, COMMANDS_ROLE
from slipway_operator.lab.blocking import run_blocking
from slipway_operator.lab.processes import environment
from tests.fleet.test_promotion import add, promote
from tests.node_rollout.test_access import as_account
from tests.support import wait_until
from tests.support.bare import only_a_kubeconfig, strip
from tests.support.node_rollouts import echo
from tests.support.reconfigurations import CANNOT_START, edit, flag, kubelet_file, kubelet_setting, reconfigure, stored
from tests.support.rollouts import TARGET, Rollout, assert_nothing_left, cordoned, upgrade

SECRET = "hunter2-s3cret"
FILE = f"""
apiServer:
  extraArgs: {{event-ttl: 2h}}
  extraEnvs: [{{name: KEY, value: {SECRET}}}]
---
containerLogMaxFiles: 7
"""
NO_SIGNAL = {"evictionHard": {"bogus": "1Mi"}}


def run(lab, *args, exits=0, **options):
    result = lab.slipway(*args, **options)
    assert result.exit_code == exits, result.output
    return result.output


def restarts(lab):
    pods = [(each.node, each.name.partition(":")[0]) for each in lab.timeline("static-pod")]
    return pods + [(each.node, "kubelet") for each in lab.ledger("restart kubelet")]


async def histories(lab, job):
    client = await Client.connect(lab.temporal_address)
    ids = [job.workflow_id, f"{job.workflow_id}/check/cp-1", f"{job.workflow_id}/control-plane/cp-1"]
    return [(await client.get_workflow_handle(each).fetch_history()).events for each in ids]


def test_only_what_differs_restarts_and_a_second_run_changes_nothing(make_lab):
    lab = make_lab(control_planes=2, workers=1, pace=0)
    with kubelet_file(lab, "cp-2").open("a") as file:
        file.write("containerLogMaxFiles: 7\n")
    before = stored(lab, CLUSTER)

    checked = run(lab, "reconfigure", "-f", "-", "--check", input=FILE)
    assert "On cp-2:" in checked and checked.count("kube-apiserver: --event-ttl: (not set) -> 2h") == 2
    assert checked.count("kubelet: containerLogMaxFiles: (not set) -> 7") == 2
    assert (stored(lab, CLUSTER), restarts(lab)) == (before, [])

    told = run(lab, "reconfigure", "-f", "-", "--wait", input=FILE)
    assert told.index("apiServer.extraArgs.event-ttl: (not set) -> 2h") < told.index("created")
    assert [flag(lab, node, "event-ttl") for node in ("cp-1", "cp-2")] == ["2h", "2h"]
    assert stored(lab, CLUSTER)["apiServer"]["extraArgs"] == [{"name": "event-ttl", "value": "2h"}]
    assert stored(lab, KUBELET)["containerLogMaxFiles"] == kubelet_setting(lab, "worker-1", "containerLogMaxFiles") == 7
    kubelets = [(node, "kubelet") for node in ("cp-1", "worker-1")]
    assert restarts(lab) == [("cp-1", "kube-apiserver"), ("cp-2", "kube-apiserver"), *kubelets]
    assert not lab.timeline("cordon")
    assert_nothing_left(lab)

    job = Rollout(lab, lab.get("Reconfiguration", "reconfigure"))
    history = str(run_blocking(histories(lab, job)))
    assert "event-ttl" in history
    seen = [told, checked, history, lab.logs(), job.status, job.summary, lab.list("RolloutRecord"), lab.list("Event")]
    assert SECRET not in str(seen)

    done = restarts(lab), lab.list("ConfigMap", "kube-system")
    reconfigure(lab, spec=job.get()["spec"]).until("Succeeded", "needed no restart")
    assert (restarts(lab), lab.list("ConfigMap", "kube-system")) == done


def test_the_only_control_plane_survives_a_flag_that_cannot_start(make_lab):
    lab = make_lab(workers=0, pace=0, proxy=True)
    before = stored(lab, CLUSTER)
    job = reconfigure(lab, flags=CANNOT_START)
    job.until("Failed", "old files were put back")
    assert (stored(lab, CLUSTER), flag(lab, "cp-1", "enable-admission-plugins")) == (before, None)

    rival = reconfigure(lab, "rival", kubelet={"maxPods": 200})
    rival.until("Failed", "reconfiguration/change has not ended")
    assert "[configuration/change]" in run(lab, "upgrade", "--to", TARGET, "--plan", exits=1)

    job.answer("skip")
    assert "and no node has it" in job.until("Succeeded").message
    assert stored(lab, CLUSTER) == before
    assert_nothing_left(lab)


def test_an_edit_that_fails_is_taken_out_of_its_config_map(make_lab):
    lab = make_lab(workers=0, pace=0)
    before = stored(lab, KUBELET)
    edit(lab, CLUSTER, apiServer={"extraArgs": [{"name": key, "value": CANNOT_START[key]} for key in CANNOT_START]})
    edit(lab, KUBELET, **NO_SIGNAL)
    job = reconfigure(lab, spec={"drain": False})
    job.until("Failed", "kube-apiserver")
    job.answer("skip")
    job.until("Failed", "the kubelet")
    job.set(cancel="true")
    assert "enable-admission-plugins: NoSuchPlugin -> (not set)" in job.until("Cancelled").message
    assert not dig(stored(lab, CLUSTER), "apiServer", "extraArgs") and stored(lab, KUBELET) == before
    assert_nothing_left(lab)


@pytest.mark.parametrize("in_full", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_later_failure_leaves_one_command_that_mends_it(make_lab, in_full):
    """In full, the control plane's change comes first and stays, and the worker is down at the cancellation."""
    lab = make_lab(workers=1, pace=0)
    before = stored(lab, KUBELET)
    lab.fault("fail", "worker-1", "restart kubelet")
    job = reconfigure(lab, flags={"event-ttl": "2h"} if in_full else None, kubelet={"maxPods": 50})
    job.until("Failed", "worker-1")
    assert [kubelet_setting(lab, node, "maxPods") for node in ("cp-1", "worker-1")] == [50, None]
    assert ("2h" in str(stored(lab, CLUSTER)), cordoned(lab)) == (in_full, {"worker-1"})

    if in_full:
        lab.kill_worker()
    job.set(cancel="true")
    if in_full:
        lab.start_worker()
    message = job.until("Cancelled").message
    assert "kubelet-config, but it is on cp-1." in message and stored(lab, KUBELET) == before

    again = reconfigure(lab, "again", kubelet={"maxPods": 50}, gates="start")
    again.until("Running", "approval")
    again.set(cancel="true")
    assert "kubelet-config, but it is on cp-1." in again.until("Cancelled").message
    run(lab, *shlex.split(message.rpartition(": slipway ")[2]), "--yes", "--wait")
    assert (kubelet_setting(lab, "cp-1", "maxPods"), bool(flag(lab, "cp-1", "event-ttl"))) == (None, in_full)
    assert_nothing_left(lab)


def test_a_node_whose_change_was_not_seen_to_end_may_have_it(make_lab):
    lab = make_lab(workers=0, pace=0)
    before = stored(lab, KUBELET)
    lab.fault("hang", "cp-1", "restart kubelet")
    job = reconfigure(lab, kubelet={"containerLogMaxFiles": 7})
    wait_until(lambda: lab.ledger("restart kubelet"))
    job.set(command_timeout="1s")
    job.until("Failed", "timed out")
    job.set(command_timeout=None)
    lab.clear_faults()
    job.answer("skip-node")
    assert "kubelet-config, but it may be on cp-1." in job.until("Succeeded").message
    assert (stored(lab, KUBELET), kubelet_setting(lab, "cp-1", "containerLogMaxFiles")) == (before, 7)


def test_one_that_has_lost_its_plan_still_names_the_nodes_that_it_reached(make_lab):
    lab = make_lab(workers=1, pace=0)
    lab.fault("fail", "worker-1", "restart kubelet")
    job = reconfigure(lab, kubelet={"containerLogMaxFiles": 7})
    job.until("Failed", "worker-1")
    lab.kill_worker()
    lab.delete("ConfigMap", f"slipway-plan-{job.uid}", "slipway-system")
    job.set(cancel="true")
    lab.start_worker()
    assert "cp-1, worker-1 may differ from the ConfigMap" in job.until("Cancelled").message
    assert_nothing_left(lab)


def test_an_upgrade_does_not_give_a_node_the_value_that_failed_there(make_lab):
    lab = make_lab(workers=1, pace=0)
    lab.fault("fail", "worker-1", "restart kubelet")
    job = reconfigure(lab, kubelet={"containerLogMaxFiles": 7})
    job.until("Failed", "worker-1")
    job.answer("skip-node")
    assert "kubelet-config, but not on worker-1." in job.until("Succeeded").message
    assert stored(lab, KUBELET)["containerLogMaxFiles"] == 7

    blocked = upgrade(lab)
    blocked.until("Failed", "[configuration/kubelet-config] worker-1 did not come back")
    assert "operation/up has not ended" in run(lab, "reconfigure", "--yes", exits=2)
    blocked.set(cancel="true")
    blocked.until("Cancelled")
    reconfigure(lab, "again").until("Succeeded")
    assert kubelet_setting(lab, "worker-1", "containerLogMaxFiles") == 7
    assert_nothing_left(lab)


def test_nobodys_edit_is_lost(make_lab):
    lab = make_lab(workers=1, pace=0)
    with kubelet_file(lab, "worker-1").open("a") as file:
        file.write("registryBurst: 20\n")
    job = reconfigure(lab, kubelet={"containerLogMaxFiles": 7})
    message = job.until("Failed", "[hand-edits/worker-1/kubelet]").message
    assert "registryBurst" in message and "--adopt-edits" in message and not restarts(lab)
    job.answer("skip")
    job.until("Failed", "look for a difference failed")
    job.answer("skip")
    job.until("Failed", "no node is changed unchecked")
    assert kubelet_setting(lab, "worker-1", "registryBurst") == 20

    edit(lab, KUBELET, eventBurst=9)
    theirs = stored(lab, KUBELET)
    job.answer("skip-node")
    job.until("Failed", "has been edited since the plan was made")
    job.delete()
    job.until_gone()
    assert stored(lab, KUBELET) == theirs


def test_with_no_file_a_person_sees_the_differences_first(make_lab, tmp_path):
    lab = make_lab(workers=0, pace=0)
    assert "add --check" in run(lab, "reconfigure", exits=2)
    assert "$patch: delete" in run(lab, "reconfigure", "-f", "-", input="healthzPort:", exits=2)
    edit(lab, KUBELET, cgroupDriver="cgroupfs", podPidsLimit=100)
    unsafe = reconfigure(lab, "unsafe")
    assert "podPidsLimit needs a drain" in unsafe.until("Failed", "cgroupDriver of kubelet cannot be changed").message
    unsafe.delete()
    unsafe.until_gone()

    edit(lab, KUBELET, cgroupDriver=kubelet_setting(lab, "cp-1", "cgroupDriver"), podPidsLimit=None, eventBurst=9)
    answer_at_a_terminal(lab, lab.env(), tmp_path, ["Apply this? [y/N]"])
    assert kubelet_setting(lab, "cp-1", "eventBurst") == 9


@pytest.mark.slow
def test_a_cluster_without_a_worker_is_asked_twice(make_lab, tmp_path):
    lab = make_lab(workers=0, pace=0, worker=False)
    strip(lab)
    edit(lab, KUBELET, eventBurst=9)
    env = lab.env() | only_a_kubeconfig(lab, tmp_path)
    answer_at_a_terminal(lab, env, tmp_path, ["Go ahead? [y/N]", "Apply this? [y/N]"])
    assert kubelet_setting(lab, "cp-1", "eventBurst") == 9


def answer_at_a_terminal(lab, env, folder, questions):
    log = folder / "log"
    keyboard, terminal = pty.openpty()
    with log.open("w") as file:
        argv = [sys.executable, "-m", "slipway_operator.starter", "reconfigure"]
        command = subprocess.Popen(argv, env=environment(env), stdin=terminal, stdout=file, stderr=file)
    try:
        for question in questions:
            wait_until(lambda question=question: question in log.read_text() or command.poll() is not None)
            assert question in log.read_text() and not restarts(lab), log.read_text()
            os.write(keyboard, b"y\n")
        assert command.wait(timeout=120) == 0, log.read_text()
    finally:
        command.kill()
    assert "kubelet: eventBurst: (not set) -> 9" in log.read_text().partition(questions[-1])[0]


def daemon_set(lab):
    return lab.get("DaemonSet", "kube-proxy", "kube-system")


def proxies(lab):
    """The names of kube-proxy's pods, once there is one on each node."""
    lab.kubectl("label", "nodes", "--all", "--overwrite", "lab.slipway.dev/kube-proxy=true")
    everywhere = {"spec": {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}}
    lab.patch("DaemonSet", "kube-proxy", everywhere, "kube-system")
    wait_until(lambda: is_rolled_out(found := daemon_set(lab)) and dig(found, "status", "numberReady") == 2)
    return set(map(name_of, lab.list("Pod", "kube-system", labels="k8s-app=kube-proxy")))


def test_a_kube_proxy_that_cannot_start_reaches_one_node_and_is_taken_back(make_lab):
    lab = make_lab(workers=1, pace=0)
    lab.apply(NODE_HOOK.new("lb") | {"spec": {"before": [echo("out")]}})
    reconfigure(lab, "good", proxy={"mode": "nftables"}).until("Succeeded", "kube-proxy was reconfigured")
    reconfigure(lab, "again", proxy={"mode": "nftables"}).until("Succeeded", "nothing to do")
    assert not lab.ledger("echo")

    first, spec = proxies(lab), daemon_set(lab)["spec"]
    reconfigure(lab, "bad", proxy={"mode": "userspace"}).until("Failed", "The old configuration is back")
    assert (stored(lab, KUBE_PROXY)["mode"], len(first & proxies(lab))) == ("nftables", 1)
    assert daemon_set(lab)["spec"] == spec and "minReadySeconds" not in spec


@pytest.mark.slow
def test_kube_proxy_through_a_deletion_a_dead_worker_and_an_edit_that_fails(make_lab):
    lab = make_lab(workers=1, pace=0)
    proxies(lab)
    before, spec = stored(lab, KUBE_PROXY), daemon_set(lab)["spec"]
    taken_back = reconfigure(lab, "taken-back", proxy={"mode": "nftables"})
    wait_until(lambda: daemon_set(lab)["spec"]["template"] != spec["template"])
    taken_back.delete(propagation="Foreground")
    taken_back.until_gone()
    assert (stored(lab, KUBE_PROXY), daemon_set(lab)["spec"]) == (before, spec)

    job = reconfigure(lab, proxy={"mode": "nftables"})
    wait_until(lambda: daemon_set(lab)["spec"]["template"] != spec["template"])
    lab.kill_worker()
    lab.start_worker()
    job.until("Succeeded")
    assert all("nftables" in lab.kubectl("logs", "-nkube-system", pod).stdout for pod in proxies(lab))
    assert "slipway" not in str(annotations_of(daemon_set(lab)))

    edit(lab, KUBE_PROXY, mode="userspace")
    edited = reconfigure(lab, "edited")
    edited.until("Failed", "correct the ConfigMap kube-system/kube-proxy yourself")
    edited.set(cancel="true")
    edited.until("Cancelled")
    assert "[configuration/kube-proxy]" in run(lab, "upgrade", "--to", TARGET, "--plan", exits=1)


def test_a_fleet_reconfigures_a_member_only_after_its_approval(make_lab, second_lab):
    hub, member = make_lab(workers=0, pace=0), second_lab(workers=0, pace=0)
    add(hub, "dev", member)
    template = {"kind": RECONFIGURATION.name, "spec": {KUBE_PROXY.field: {"mode": "nftables"}}}
    fleet = promote(hub, template, {"name": "dev", "clusters": ["dev"], "approval": True})
    fleet.until("Running", "approval")
    assert "mode" not in stored(member, KUBE_PROXY)
    fleet.answer("approve")
    fleet.until("Succeeded")
    assert stored(member, KUBE_PROXY)["mode"] == "nftables"


def test_it_takes_the_right_to_run_commands(make_lab):
    lab = make_lab(workers=0, pace=0)
    lab.kubectl("create", "serviceaccount", "on-call")
    lab.kubectl("create", "clusterrole", "on-call", "--verb=create,get,patch", "--resource=reconfigurations")
    lab.kubectl("create", "clusterrolebinding", "on-call", "--clusterrole=on-call", "--serviceaccount=default:on-call")
    refusal = as_account(lab, "on-call", "default")
    reconfigure(lab, kubelet={"maxPods": 200}, paused="true")
    path = f"{RECONFIGURATION.api_version}/{RECONFIGURATION.plural}"
    steering = {"metadata": {"annotations": {"slipway.dev/cancel": "true"}}, "spec": {"policy": {"canary": 1}}}
    wait_until(lambda: not refusal("PATCH", f"{path}/change", steering))
    for request in (
        ("POST", path, RECONFIGURATION.new("new")),
        ("PATCH", f"{path}/change", {"spec": {"kubeletConfiguration": {"maxPods": 201}}}),
        ("PATCH", f"{path}/change", {"spec": {"kubeletConfiguration": None}}),
        ("PATCH", f"{path}/change", {"metadata": {"annotations": {"slipway.dev/binary-dir": "/tmp"}}}),
    ):
        assert COMMANDS_ROLE in refusal(*request), request

    lab.delete("ValidatingAdmissionPolicyBinding", COMMANDS_POLICY)
    reconfigure(lab, "unchecked").until("Failed", f"{COMMANDS_POLICY} is missing")
