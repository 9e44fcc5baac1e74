"""Today's worker finishes what the real workers of the earlier releases began. Their agents are still on the nodes."""

import json
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
import urllib3
import yaml

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.node_observability.models import PROFILING
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.objects import is_true
from slipway_operator.lab.processes import python_module
from slipway_operator.lab.simulators.machine_config import DAEMON
from slipway_operator.lab.ssh_hosts import KEY_SECRET, SshHosts, find_sshd
from tests.eks_anywhere.fleet import Fleet, ready_for_workers
from tests.gardener.seed import Seed, join_pool, runtime
from tests.support import guarded_workload, wait_until
from tests.support.bare import only_a_kubeconfig, strip
from tests.support.dataplane import Objects, journal, manifest
from tests.support.node_rollouts import echo, node_rollout
from tests.support.rollouts import (
    Rollout,
    assert_budgets_kept,
    assert_nothing_left,
    cordoned,
    kubelets,
    repeats,
    upgrade,
)
from tests.support.upstream import install_crd

pytestmark = pytest.mark.needs_git_history

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "0826cf1", "0.2.0": "db75721"}
PATCH = "v1.33.7"
RESTART = "restart containerd"
SERVICES = {
    "held": "echo begin >> journal; while [ -e hold ]; do sleep 0.1; done; echo end >> journal",
    "next": "echo next >> journal",
}


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    def unpack(release):
        commit, folder = RELEASES[release], tmp_path_factory.getbasetemp() / f"release-{release}"
        if not folder.exists():
            archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
            if archive.returncode:
                pytest.skip(f"needs the commit {commit} in git's history: {archive.stderr.decode().strip()}")
            folder.mkdir()
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        return folder

    return unpack


def only(*nodes):
    return {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": list(nodes)}]}


def said(lab, word):
    return [run.node for run in lab.ledger(f"echo {word}")]


def temporal(lab, *args):
    done = lab.run("temporal", *args, "--output=json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if done.stdout.startswith(("{", "[")) else None


def die_while_migrating(lab, env):
    lab.home.log("dying").write_text("")
    lab.start_worker(env, name="dying", wait=False)
    while "migrated a workflow" not in lab.logs("dying"):  # wait_until would be too late.
        assert lab.processes.pid("dying") and "worker started" not in lab.logs("dying").partition("migrated")[0]
        time.sleep(0.002)
    lab.kill("dying")


def assert_nothing_repeated_or_paused(*labs):
    for lab in labs:
        assert repeats(lab) == {}
        assert not lab.list("Event", fields="reason=Adopted")


def begin_deploy(lab, released):
    """A role is in the first of its two playbooks, and stays there until its host's file `hold` is removed."""
    hosts = SshHosts(lab)
    hosts.start(["compute-0"])
    (hosts.root("compute-0") / "hold").touch()
    for name, command in SERVICES.items():
        play = [{"hosts": "all", "gather_facts": False, "tasks": [{"name": name, "raw": command}]}]
        lab.apply(manifest("service", name, play=yaml.safe_dump(play)))
    template = {"ansibleSSHPrivateKeySecret": KEY_SECRET}
    lab.apply(manifest("role", "compute", services=list(SERVICES), nodeTemplate=template))
    lab.apply(manifest("node", "compute-0", role="compute"))
    hosts.start_worker(released, name="released-ansible")
    Objects(lab).deploy("role/compute")
    return hosts


def begin_profiling(lab, node):
    lab.fault("no-crio-drop-in")
    crds = ROOT / "examples/node-observability/lab/machine-config-crds.yaml"
    for crd in filter(None, yaml.safe_load_all(crds.read_text())):
        install_crd(lab, crd)
    wait_until(lambda: is_true(lab.get("MachineConfigPool", "worker"), "Updated"))
    lab.fault("hang", node, DAEMON)
    spec = {"nodeSelector": {"kubernetes.io/hostname": node}, "debug": {"enableCrioProfiling": True}}
    return Rollout(lab, lab.apply(PROFILING.new("profiling") | {"spec": spec}))


@pytest.mark.skipif(not find_sshd(), reason="needs sshd, from the package openssh-server")
@pytest.mark.parametrize("release", RELEASES)
def test_every_api_goes_on_through_a_kill_in_the_migration(make_lab, second_lab, checkout, webhook, release):
    """One cluster has Slipway's own kinds and profiling. The other is EKS Anywhere's workload and Gardener's Shoot."""
    lab = make_lab(control_planes=2, workers=5, pace=0.02, worker=False)
    other = ready_for_workers(second_lab(workers=3, pace=0.02))
    base = f"http://127.0.0.1:{webhook.server_port}"
    env = {"SLIPWAY_WEBHOOK_URL": f"{base}/json/", "SLIPWAY_SLACK_WEBHOOK_URL": f"{base}/slack/"}
    released = env | lab.env_of(checkout(release))
    other.env_of(checkout(release))
    lab.start_worker(released, name="released", wait=False)
    guarded_workload(lab, replicas=2)
    wide = {"maxUnavailable": 7}

    profiling = begin_profiling(lab, "worker-5")
    hosts = begin_deploy(lab, released)
    eks = Fleet(lab, other)
    other.fault("hang", "worker-1", "kubeadm upgrade node")
    machines = eks.upgrade_workers(["worker-1"])

    def rollout(name, *nodes, drain=False, **policy):
        return node_rollout(lab, name, nodeSelector=only(*nodes), steps=[echo(name)], drain=drain, policy=wide | policy)

    soaking = rollout("soaking", "worker-2", "worker-3", canary=1, soak="1h")
    gated = rollout("gated", "worker-3", gates=["start"])
    cancelled = rollout("cancelled", "worker-3", gates=["start"])
    lab.fault("fail", "worker-4", "echo gone")
    gone = rollout("gone", "worker-4", drain=True)
    soaking.until("Running", "to soak")
    gone.until("Failed")
    lab.fault("hang", "cp-2", "upgrade node")
    up = upgrade(lab, PATCH, exclude="worker-2,worker-3,worker-4,worker-5", max_unavailable=7)
    wait_until(lambda: lab.ledger("upgrade apply"))
    seed = Seed(lab)  # Last, since it waits for a node for only two minutes.
    seed.trust(other)
    for name, node in (("kept", "worker-2"), ("cancelled", "worker-3")):
        join_pool(other, node, name)
        other.fault("hang", node, RESTART)
        seed.create(runtime(name, pool=name))

    def told(format, words):
        return [each for each in webhook.received[format] if words in json.dumps(each)]

    wait_until(lambda: lab.ledger("upgrade node") and lab.ledger(DAEMON) and journal(hosts, "compute-0"))
    wait_until(lambda: other.ledger("kubeadm upgrade node") and len(other.ledger(RESTART)) == 2)
    wait_until(lambda: told("json", gated.uid))
    assert lab.processes.running("agents-"), "the released agents have a process of their own"
    lab.kill("released")
    lab.kill("released-ansible")

    # From here on, only the old workflows know of these three.
    temporal(lab, "workflow", "cancel", "--workflow-id", cancelled.workflow_id)
    temporal(lab, "workflow", "cancel", "--workflow-id", seed.summary("cancelled").workflow_id)
    gone.patch({"metadata": {"finalizers": None}})
    gone.delete()
    assert "worker-4" in cordoned(lab)

    die_while_migrating(lab, env)
    assert not webhook.received["slack"]
    webhook.dead = False
    lab.start_worker(env, name="second-worker", wait=False)
    lab.start_worker(env)
    hosts.start_worker()
    cancelled.until("Cancelled")
    wait_until(lambda: seed.last("cancelled") == ("Create", "Aborted") and "worker-4" not in cordoned(lab))
    wait_until(lambda: told("slack", "NodeRollout gated awaits approval"))
    assert [run.end for run in lab.ledger("upgrade node")] == [None]

    lab.clear_faults("hang")
    other.clear_faults()
    (hosts.root("compute-0") / "hold").unlink()
    up.until("Succeeded")
    machines.until("Succeeded")
    profiling.until("Succeeded", "profiling is on for 1 node")
    seed.succeeded("Create", "kept")
    Objects(lab).settled("role/compute", "Succeeded")
    assert (said(lab, "soaking"), said(lab, "gated")) == (["worker-2"], [])
    soaking.set(soak="1s")
    soaking.until("Succeeded")
    gated.answer("approve")
    gated.until("Succeeded")

    assert [run.node for run in lab.ledger("kubeadm upgrade")] == ["cp-1", "cp-2", "worker-1"]
    assert (kubelets(lab)["worker-1"], kubelets(other)["worker-1"]) == (PATCH, "v1.34.3")
    assert journal(hosts, "compute-0") == ["begin", "end", "next"]
    assert (said(lab, "soaking"), said(lab, "cancelled")) == (["worker-2", "worker-3"], [])
    assert len([each for each in told("json", gated.uid) if each["event"] == "awaiting-approval"]) == 1
    assert len(told("slack", "NodeRollout gated awaits approval")) == 1
    assert_nothing_repeated_or_paused(lab, other)
    assert_budgets_kept(lab)
    wait_until(lambda: not lab.list("Lease", "slipway-system"))
    assert_nothing_left(lab)
    namespace = temporal(lab, "operator", "namespace", "describe", "--namespace=default")
    assert namespace["config"]["workflowExecutionRetentionTtl"] == "86400s", "this Temporal is not the worker's own"


def test_a_policy_a_fleet_and_hooks_that_run_once_go_on_from_0_2_0(make_lab, second_lab, checkout):
    hub = make_lab(workers=0, pace=0.02, worker=False)
    member = second_lab(workers=1, pace=0.02)
    released = hub.env_of(checkout("0.2.0"))
    member.env_of(checkout("0.2.0"))
    hub.start_worker(released, name="released", wait=False)
    enrol = ("fleet", "add", "prod", "--kubeconfig", member.kubeconfig, "--no-own-worker")
    enrolled = hub.run(*python_module("starter", released), *enrol, env=released)
    assert enrolled.exit_code == 0, enrolled.output

    for lab, where in ((hub, {}), (member, {"job": {"image": "tools:1"}})):
        sides = {side: [echo(side) | where] for side in ("before", "after")}
        lab.apply(NODE_HOOK.new("all") | {"spec": sides | {"once": True}})
    hub.fault("hang", step="echo before")
    member.fault("hang", "worker-1", "echo patch")
    policy = Rollout(hub, hub.apply(MAINTENANCE_POLICY.new("cluster") | {"spec": {"kubernetesVersion": PATCH}}))
    template = {"kind": "NodeRollout", "spec": {"drain": False, "steps": [echo("patch")]}}
    stage = {"name": "prod", "clusters": ["prod"], "soak": "1h"}
    fleet = Rollout(hub, hub.apply(FLEET_ROLLOUT.new("change") | {"spec": {"template": template, "stages": [stage]}}))
    wait_until(lambda: said(hub, "before") and "worker-1" in said(member, "patch"))
    hub.kill("released")

    die_while_migrating(hub, {})
    hub.start_worker()
    hub.clear_faults()
    member.clear_faults()
    # The roles that 0.2.0 gave the hub cannot keep the record of a hook. The rollout says so, and waits.
    (in_member,) = (Rollout(member, each) for each in member.list("NodeRollout"))
    in_member.until(saying='cannot patch resource "configmaps"')
    assert hub.slipway(*enrol).exit_code == 0
    fleet.until("Running", "the soak of prod")
    fleet.patch({"spec": {"stages": [stage | {"soak": "1s"}]}})
    fleet.until("Succeeded")
    policy.until(saying="Up to date")

    assert (kubelets(hub), len(hub.list("Operation"))) == ({"cp-1": PATCH}, 1)
    assert [run.argv[1] for run in hub.ledger("echo")] == ["before", "after"]
    assert [run.argv[1] for run in member.ledger("echo")] == ["before", "patch", "patch", "after"]
    assert_nothing_repeated_or_paused(hub, member)
    assert_nothing_left(hub)
    assert_nothing_left(member)


def test_a_command_goes_on_from_the_state_folder_and_the_lease_that_0_2_0_left(make_lab, checkout, tmp_path):
    lab = make_lab(workers=1, pace=0.02, worker=False)
    strip(lab)
    env = lab.env() | only_a_kubeconfig(lab, tmp_path)

    def command(name, env):
        lab.home.log(name).write_text("")
        lab.processes.start(name, [*python_module("starter", env), "upgrade", "--to", PATCH, "--yes"], env)

    lab.fault("hang", "worker-1", "upgrade node")
    command("released", env | lab.env_of(checkout("0.2.0")))
    wait_until(lambda: lab.ledger("upgrade node"))
    assert lab.processes.stop("released", signal.SIGINT) == 130
    queue, _ = lab.get("Lease", "slipway-workers", "kube-system")["metadata"]["annotations"][
        "slipway.dev/database"
    ].split()

    command("today", env)
    ui = wait_until(lambda: re.search(r"Temporal UI, while this command runs: (\S+)", lab.logs("today")))[1]

    def shown(path=""):
        return urllib3.request("GET", f"{ui}/api/v1/namespaces/default{path}").json()

    def runs():
        listed = shown("/workflows")["executions"]
        return {(each["type"]["name"], each["status"].rpartition("_")[2], each["taskQueue"]) for each in listed}

    wait_until(lambda: {("Operation", "TERMINATED", queue), ("MaintainNode", "COMPLETED", queue)} <= runs())
    # 0.2.0 served every resource on its queue, and today's command serves only its own, so it takes another.
    assert wait_until(lambda: {each[2] for each in runs() if each[:2] == ("Operation", "RUNNING")}) != {queue}
    assert shown()["config"]["workflowExecutionRetentionTtl"] == f"{90 * 86400}s"
    lab.clear_faults()
    wait_until(lambda: not lab.processes.pid("today"))
    assert lab.processes.stop("today") == 0, lab.logs("today")
    assert set(kubelets(lab).values()) == {PATCH}
    assert_nothing_repeated_or_paused(lab)
    assert_nothing_left(lab)
