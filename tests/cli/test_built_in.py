"""Commands on a cluster that has no Slipway, with nothing but a kubeconfig."""

import asyncio
import json
import os
import pty
import re
import resource
import shlex
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import urllib3

from slipway_operator.activities.context import Cluster
from slipway_operator.activities.dataplane.models import PLANE, PLANE_NODE, ROLE
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.node_rollout import driver as node_rollout_driver
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.agent_pods import PYTHON_IMAGE
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import CONFIG_MAP, DEPLOYMENT, NAMESPACE, Ref
from slipway_operator.core.objects import annotations_of, labels_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError
from slipway_operator.lab.install import install
from slipway_operator.lab.processes import SLIPWAY, environment
from slipway_operator.starter import built_in
from slipway_operator.starter.resources import served_kinds
from slipway_operator.worker import built_in_health
from slipway_operator.worker import cluster_lease as holds
from slipway_operator.worker.built_in_worker import built_in_apis
from slipway_operator.worker.cluster_lease import CLAIMS, Displaced, FencedKube, Hold, Superseded
from slipway_operator.worker.remit import Remit
from tests.support import stays, wait_until
from tests.support.bare import only_a_kubeconfig, strip, traces
from tests.support.node_rollouts import echo
from tests.support.rollouts import TARGET, Rollout, agents, assert_nothing_left, cordoned, kubelets, locks, repeats

ROOT = Path(__file__).parents[2]
UPGRADE = ("upgrade", "--to", TARGET)
NAME = "upgrade-v1-34-3"


@pytest.fixture
def bare(make_lab, cli, background, tmp_path):
    """`bare(**fleet)` gives the lab, `slipway` in this process, and `slipway` in the background."""

    def make(**fleet):
        lab = make_lab(**{"worker": False, "pace": 0, "workers": 1} | fleet)
        strip(lab)
        env = only_a_kubeconfig(lab, tmp_path / "state")
        return lab, partial(cli(lab), **env), partial(background, lab, **env)

    return make


def processes_using(folder):
    listed = subprocess.run(["ps", "-Aww", "-o", "pid=,args="], capture_output=True, text=True, check=True).stdout
    return [int(line.split()[0]) for line in listed.splitlines() if f"--db-filename={folder}" in line]


def kubeconfig_with(lab, path, *, context="slipway-lab", **user):
    config = json.loads(lab.kubeconfig.read_text())
    config["users"][0]["user"] |= user
    config["contexts"][0]["name"] = config["current-context"] = context
    path.write_text(json.dumps(config))
    return str(path)


def workflows(command):
    ui = re.search(r"Temporal UI, while this command runs: (\S+)", command.output)[1]
    # The UI answers 503 for its first second, until it has reconnected to its server.
    patience = urllib3.Retry(total=10, backoff_factor=0.1, status_forcelist=[503])
    listed = urllib3.request("GET", f"{ui}/api/v1/namespaces/default/workflows", retries=patience).json()["executions"]
    return [(each["type"]["name"], each["status"].rpartition("_")[2]) for each in listed]


def test_one_command_upgrades_through_kill_9_and_a_database_that_is_rolled_back(bare, tmp_path):
    lab, slipway, start = bare(workers=2)
    state = tmp_path / "state"
    unasked = slipway(*UPGRADE, code=2)
    assert "kubeadm upgrade apply v1.34.3" in unasked.stdout
    for words in ("Cluster slipway-lab", "operations.operator.kubeadm.x-k8s.io", "slipway-system", "add --yes"):
        assert words in unasked.stderr
    nobody = kubeconfig_with(lab, tmp_path / "nobody", **{"as": "nobody"})
    assert "you lack the rights" in slipway(*UPGRADE, "--yes", code=2, KUBECONFIG=nobody).stderr
    offline = {"SLIPWAY_CONDA_CHANNEL": (tmp_path / "no-channel").as_uri(), "SLIPWAY_CACHE_DIR": tmp_path / "cache"}
    refusal = slipway(*UPGRADE, "--yes", code=2, SLIPWAY_TEMPORAL_BINARY="", **offline).stderr
    assert "The download of Temporal failed" in refusal
    assert (traces(lab), lab.ledger(probes=True)) == ([], [])

    lab.fault("hang", "worker-1", "upgrade node")
    lab.fault("fail", "worker-2", "upgrade node", output="no space left on device")
    first = start(*UPGRADE, "--yes")
    first.until_it_says("upgrade-worker")
    wait_until(lambda: lab.ledger("upgrade node", node="worker-1"))
    assert ("MaintainNode", "COMPLETED") in workflows(first)
    alias = kubeconfig_with(lab, tmp_path / "alias", context="alias")
    for elsewhere in ({"KUBECONFIG": alias}, {"XDG_STATE_HOME": tmp_path / "other-machine"}):
        refusal = slipway("reboot", "--yes", code=2, **elsewhere).stderr
        assert f"Another slipway command is working on this cluster: process {first.process.pid}@" in refusal
    assert processes_using(state)
    first.process.kill()
    wait_until(lambda: not processes_using(state), timeout=10)
    assert "Work is unfinished: operation/upgrade-v1-34-3 (Running)" in slipway("uninstall", "--yes", code=2).stderr
    (folder,) = (state / "slipway").iterdir()
    backup = shutil.copytree(folder, tmp_path / "backup")

    lab.clear_faults("hang")
    again = start(*UPGRADE, KUBECONFIG=alias)
    assert again.exit_code() == 1, again.output
    assert "no space left on device" in again.output
    assert (len(locks(lab)), agents(lab), processes_using(state)) == (1, [], [])

    # This database believes that worker-1 is still in the middle of its upgrade.
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)
    retry = start("retry", NAME)
    assert retry.exit_code() == 0, retry.output
    assert set(kubelets(lab).values()) == {TARGET}
    assert [(node, times) for (node, _), times in repeats(lab).items()] == [("worker-2", 2)]
    assert len(lab.timeline("cordon", node="worker-1")) == 1
    assert_nothing_left(lab)


def test_only_the_plan_that_was_shown_is_frozen(bare, monkeypatch, tmp_path):
    lab, slipway, _ = bare()
    spec = {"drain": False, "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "worker-1"}}}
    check = {"target": {"apiVersion": "v1", "resource": "namespaces", "name": "default"}, "expression": "1 < 2"}

    def apply(name, hook, *flags, code=0, verb="apply", **env):
        documents = [
            NODE_ROLLOUT.new(name) | {"spec": spec | {"steps": [echo(name)]}},
            NODE_HOOK.new("guard") | {"spec": {"before": [echo(hook)]}},
            HEALTH_CHECK.new("sane") | {"spec": check},
        ]
        (tmp_path / "work.yaml").write_text(json.dumps(documents))
        return slipway(verb, "-f", tmp_path / "work.yaml", *flags, code=code, **env).stdout

    assert "No resources" in slipway("list").stderr
    shown = apply("work", "first", verb="plan")
    assert f"as root: {shlex.join(echo('first')['command'])}" in shown and "1 < 2" in shown
    assert traces(lab) == []
    slipway("crds", "--install", "--apis", "node-rollout")
    lab.apply(NODE_HOOK.new("guard") | {"spec": {"before": [echo("old")], "after": [echo("theirs")]}})

    def add_a_hook_meanwhile(*_, **__):
        lab.apply(NODE_HOOK.new("late") | {"spec": {"before": [echo("late")]}})

    with monkeypatch.context() as patch:
        patch.setattr(built_in, "confirm", add_a_hook_meanwhile)
        assert "was confirmed, but planning now gives" in apply("work", "second", code=1)
    assert lab.ledger() == []
    assert "hook late" in apply("work", "second", code=2), "it asks again"
    shown = apply("work", "second", "--yes", SLIPWAY_DEFAULT_OPTIONS="canary=1")
    assert f"Plan {json.loads(slipway('plan', 'work', '-o', 'json').stdout)['id']}:" in shown
    assert [len(lab.ledger(word)) for word in ("old", "second", "late", "theirs")] == [0, 1, 1, 1]

    # The command installs the admission policy, so only another name can make it missing.
    with monkeypatch.context() as patch:
        patch.setattr(node_rollout_driver, "COMMANDS_POLICY", "absent")
        assert "absent is missing" in apply("unchecked", "second", "--yes", code=1)
    assert not lab.ledger("unchecked")
    apply("unchecked", "second")
    assert len(lab.ledger("unchecked")) == 1


def test_a_command_ends_when_it_cannot_go_on_and_moves_only_what_it_is_asked_to(bare, monkeypatch, tmp_path):
    lab, slipway, start = bare(workers=2)
    lab.fault("stuck-boot", "worker-1")

    def fill_the_disk():
        wait_until(lambda: lab.ledger("systemctl reboot"))
        for pid in processes_using(tmp_path):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, 1))

    monkeypatch.setattr(built_in_health, "_BETWEEN_WRITES", 0.2)
    with ThreadPoolExecutor() as pool:
        pool.submit(fill_the_disk)
        last_words = slipway("reboot", "-l", "!node-role.kubernetes.io/control-plane", "--yes", code=2).stderr
    assert "cannot write to its database" in last_words and "Still cordoned: worker-1." in last_words
    assert not holds.holder_of(lab.get("Lease", CLAIMS.name, CLAIMS.namespace))

    lab.clear_faults()
    lab.apply(NODE_ROLLOUT.new("unasked") | {"spec": {"reboot": "Always"}})
    other = start("reboot", "--name", "other", "--gates", "start", "--yes")
    other.until_it_says("slipway approve")
    assert "noderollout/reboot is unfinished (Running, with worker-1 cordoned)" in other.output
    assert "No command is working on it now" in slipway("status", "reboot").stderr
    stays(lambda: cordoned(lab) == {"worker-1"} and len(lab.ledger("systemctl reboot")) == 1, seconds=2)

    assert f"in the hands of process {other.process.pid}@" in slipway("watch", "reboot").stderr
    assert [run.node for run in lab.ledger("systemctl reboot")] == ["worker-1", "worker-2"]
    assert annotations_of(lab.get("NodeRollout", "unasked")) == {}

    standing_by = start("watch", "other")
    standing_by.until_it_says("in the hands of")
    lab.delete("Lease", CLAIMS.name, CLAIMS.namespace)
    for command in (other, standing_by):
        assert command.exit_code() == 2 and "installs and changes nothing more" in command.output
    assert not lab.find("Lease", CLAIMS.name, CLAIMS.namespace)


async def test_any_sign_of_a_standing_worker_leaves_the_work_to_it(make_lab, cli, monkeypatch, tmp_path):
    lab = make_lab(worker=False, workers=0, agents="none")
    claim = {"namespaceId": "x", "taskQueue": "q", "namespace": "n", "address": "a", "worker": "1@far"}
    claimed = {"claim.slipway.dev/kubeadm": json.dumps(claim | {"since": "2025-01-01T00:00:00Z"})}
    async with Kube(from_environment(str(lab.kubeconfig))) as kube:
        if await kube.read(CLAIMS):
            await kube.delete(CLAIMS)
        assert await built_in_apis(kube) == [], "CRDs and an account are no worker"
        pod = {"serviceAccountName": "slipway-worker", "containers": [{"name": "worker", "image": "slipway:1"}]}
        template = {"metadata": {"labels": {"a": "b"}}, "spec": pod}
        spec = {"replicas": 0, "selector": {"matchLabels": {"a": "b"}}, "template": template}
        lab.apply(DEPLOYMENT.new("slipway", "slipway-system") | {"spec": spec})
        assert await built_in_apis(kube) is None
        lab.delete("ServiceAccount", "slipway-worker", "slipway-system")
        assert await built_in_apis(kube) == []
        for name, value in (("TEMPORAL_ADDRESS", "t:1"), ("TEMPORAL_PROFILE", "p"), ("SLIPWAY_BUILT_IN", "false")):
            with monkeypatch.context() as patch:
                patch.setenv(name, value)
                assert await built_in_apis(kube) is None

        # A holder that stops renewing, as a laptop does in its sleep, writes nothing, and then finds its successor.
        monkeypatch.setattr(holds, "_GOOD_FOR", 1)
        monkeypatch.setattr(holds, "_LAPSES_AFTER", 1)
        monkeypatch.setattr(holds, "_BETWEEN_RENEWALS", 3)
        asleep, successor = (Hold(kube, tmp_path / name, insists=False) for name in ("one", "two"))
        with pytest.RaisesGroup(Displaced):
            async with asleep.held(["kubeadm"]), FencedKube(kube, asleep) as fenced:
                await fenced.create(CONFIG_MAP, CONFIG_MAP.new("in-time", "default"))
                assert await built_in_apis(kube) == ["kubeadm"]
                assert await successor.rival(print) == ""
                async with successor.held(["kubeadm"]):
                    with pytest.raises(KubeError, match="cannot renew"):
                        await fenced.create(CONFIG_MAP, CONFIG_MAP.new("too-late", "default"))
                    await asyncio.sleep(10)
        assert not lab.find("ConfigMap", "too-late")

        monkeypatch.setattr(holds, "_BETWEEN_RENEWALS", 0.1)
        with pytest.RaisesGroup(Superseded):
            async with successor.held(["kubeadm"]):
                await kube.edit(CLAIMS, lambda _: {"metadata": {"annotations": claimed}})
                await asyncio.sleep(10)
        assert await built_in_apis(kube) is None
        monkeypatch.setenv("SLIPWAY_BUILT_IN", "true")
        assert await built_in_apis(kube) == ["kubeadm"]


async def test_a_remit_covers_what_belongs_to_a_named_resource_and_nothing_beside_or_above_it(make_lab):
    lab = make_lab(worker=False, workers=0, agents="none")

    def create(kind, name, spec, **metadata):
        return Ref.to(kind, lab.apply(kind.new(name, "default", **metadata) | {"spec": spec}))

    policy = create(MAINTENANCE_POLICY, "keep", {})
    child = create(NODE_ROLLOUT, "child", {"reboot": "Always"}, ownerReferences=[policy.as_owner()])
    stranger = create(NODE_ROLLOUT, "stranger", {"reboot": "Always"})
    plane = create(PLANE, "plane", {})
    role = create(ROLE, "role", {}, ownerReferences=[plane.as_owner()])
    node = create(PLANE_NODE, "node", {"role": "role"})
    everyone = [policy, child, stranger, plane, role, node]
    async with Kube(from_environment(str(lab.kubeconfig))) as kube:
        for covered in ([policy, child], [child], [plane, role, node], [role, node]):
            remit = Remit(Cluster(kube), served_kinds(), covered[:1])
            assert [ref for ref in everyone if await remit.covers(ref)] == covered


@pytest.mark.slow
def test_steering_takes_effect_with_no_worker_and_uninstall_leaves_nothing(bare, tmp_path):
    lab, slipway, start = bare()
    first = start(*UPGRADE, "--gates", "stage", "--yes")
    first.until_it_says("slipway approve")
    assert f"in the hands of process {first.process.pid}@" in slipway("approve", NAME).stderr
    job = Rollout(lab, lab.get("Operation", NAME))
    job.until(saying=f"approval of control-planes in {TARGET}-01-upgrade-apply")
    first.process.send_signal(signal.SIGINT)
    assert (first.exit_code(), processes_using(tmp_path)) == (130, [])
    assert "To go on, run the same command again" in first.output and "without you" not in first.output
    assert "No command is working on it now" in slipway("status", NAME).stderr
    assert "none runs now" in slipway("doctor").stdout

    watching = start("watch", NAME)
    watching.until_it_says("slipway approve")
    assert [each for each in workflows(watching) if each[0] == "Operation"] == [("Operation", "RUNNING")]
    watching.process.kill()
    slipway("pause", NAME)
    slipway("set", NAME, "--gates", "")
    assert "Succeeded" in slipway("resume", NAME, XDG_STATE_HOME=tmp_path / "other-machine").stdout
    assert (set(kubelets(lab).values()), repeats(lab)) == ({TARGET}, {})

    assert "apiserver" in {each["name"] for each in json.loads(slipway("certs", "-o", "json").stdout)}
    slipway("renew-certs", "--yes")
    slipway("rollback", NAME, "--node", "worker-1", "--yes")
    assert lab.ledger("certs renew") and kubelets(lab)["worker-1"] == lab.fleet.version
    assert "noderollouts.slipway.dev" in slipway("apply", "-f", ROOT / "examples/node-rollout/reboot.yaml", "-y").stderr

    lab.fault("fail", "worker-1", "upgrade node", count=0)
    for name, ending in (("one", ("cancel",)), ("two", ("delete",)), ("three", ("skip", "--whole-node"))):
        slipway(*UPGRADE, "--name", name, "--yes", code=1)
        assert locks(lab)
        slipway(ending[0], name, *ending[1:])
        assert_nothing_left(lab)
    assert not lab.find("Operation", "two")

    assert "add --yes" in slipway("uninstall", code=2).stderr
    slipway("uninstall", "--yes")
    assert (traces(lab), list((tmp_path / "state/slipway").iterdir())) == ([], [])
    assert list((lab.root("cp-1") / "var/lib/slipway").rglob("*backup*"))


@pytest.mark.slow
def test_it_asks_downloads_outlasts_the_api_server_and_leaves_what_is_not_its_own(bare, tmp_path):
    lab, slipway, _ = bare()
    lab.apply(NAMESPACE.new("slipway-system"))
    slipway("crds", "--install", "--apis", "kubeadm")
    for name in ("nodetasks", "nodehooks", "healthchecks"):
        lab.delete("CustomResourceDefinition", f"{name}.slipway.dev")
    wait_until(lambda: "nodetasks.slipway.dev" not in traces(lab))
    theirs = traces(lab)
    lab.fault("hang", "cp-1", "upgrade apply")

    env = lab.env() | only_a_kubeconfig(lab, tmp_path) | {"SLIPWAY_TEMPORAL_BINARY": "", "PYTHONPROFILEIMPORTTIME": "1"}
    keyboard, terminal = pty.openpty()
    with (tmp_path / "log").open("w") as log:
        command = subprocess.Popen([*SLIPWAY, *UPGRADE], env=environment(env), stdin=terminal, stdout=log, stderr=log)
    try:
        wait_until(lambda: "Go ahead? [y/N]" in (tmp_path / "log").read_text())
        assert traces(lab) == theirs
        os.write(keyboard, b"y\n")
        wait_until(lambda: lab.ledger("upgrade apply"), timeout=240)
        lab.kill("kube-apiserver")
        stays(lambda: command.poll() is None, seconds=35)
        lab.start("kube-apiserver")
        lab.clear_faults()
        assert command.wait(timeout=180) == 0
    finally:
        command.kill()
    assert (set(kubelets(lab).values()), repeats(lab)) == ({TARGET}, {})
    assert not re.search(r"\| +lab\b", (tmp_path / "log").read_text())
    assert labels_of(lab.get("Namespace", "slipway-system"))["pod-security.kubernetes.io/enforce"] == "privileged"
    slipway("uninstall", "--yes")
    assert traces(lab) == theirs and lab.get("Operation", NAME)


@pytest.mark.slow
def test_a_bad_image_is_named_a_failure_lets_others_finish_and_a_damaged_database_is_set_aside(bare, tmp_path):
    lab, slipway, start = bare(workers=2)
    reboot = ("reboot", "--selector", "!node-role.kubernetes.io/control-plane", "--max-unavailable", "2", "--yes")
    lab.fault("agent-image", step=PYTHON_IMAGE, count=0)
    blocked = start(*reboot)
    blocked.until_it_says("SLIPWAY_PYTHON_IMAGE")
    assert f"{PYTHON_IMAGE} cannot be pulled" in blocked.output
    assert (lab.timeline("cordon"), lab.ledger()) == ([], [])
    blocked.process.send_signal(signal.SIGINT)
    assert blocked.exit_code() == 130
    mirror = {"SLIPWAY_PYTHON_IMAGE": "mirror.example/python:3.13"}
    assert "Succeeded" in slipway(*reboot, **mirror).stdout

    lab.fault("hang", "worker-1", "restart kubelet")
    lab.fault("hang", "worker-2", "upgrade node")
    lab.fault("fail", "worker-2", "restart kubelet")
    failing = start(*UPGRADE, "--max-unavailable", "2", "--yes", **mirror)
    wait_until(lambda: lab.ledger("restart kubelet", node="worker-1"))
    lab.clear_faults("hang", "worker-2")
    failing.until_it_says(f"Staying until operation/{NAME}")
    lab.clear_faults("hang")
    assert (failing.exit_code(), cordoned(lab), kubelets(lab)["worker-1"]) == (1, {"worker-2"}, TARGET)

    for file in tmp_path.glob("state/slipway/*/temporal-*.db*"):
        file.write_text("not a database" * 1000)
    slipway("retry", NAME, **mirror)
    assert set(kubelets(lab).values()) == {TARGET} and list(tmp_path.glob("state/slipway/*/damaged-*"))


@pytest.mark.slow
def test_helm_takes_over_in_the_middle(bare):
    lab, slipway, start = bare()
    lab.fault("hang", "worker-1", "restart kubelet")
    command = start(*UPGRADE, "--yes")
    wait_until(lambda: lab.ledger("restart kubelet", node="worker-1"))

    # Its hook and its pods would need a container engine, so the test runs what they would.
    helm = install(["kubernetes-helm=4.2.0", "docker-compose=5.5.1"]) / "helm"
    values = "--set=image=slipway:1,temporal.address=temporal:7233,replicas=0"
    chart = (ROOT / "deploy/chart", "--namespace=slipway-system", "--create-namespace", "--no-hooks", values)
    installed = lab.run(helm, "install", "slipway", *chart)
    assert installed.exit_code == 0, installed.output
    assert "left alone" not in lab.slipway("crds", "--install").stdout
    lab.start_worker({"KUBECONFIG": str(lab.kubeconfig)})
    command.until_it_says("has taken this cluster over")
    lab.clear_faults()
    assert command.exit_code() == 0, command.output
    assert (set(kubelets(lab).values()), repeats(lab)) == ({TARGET}, {})

    lab.kill_worker()
    assert "To follow it, run" in slipway("renew-certs").stdout
    assert "belongs to a standing worker" in slipway("uninstall", "--yes", code=2).stderr

    assert lab.run(helm, "uninstall", "slipway", "--namespace=slipway-system").exit_code == 0
    assert "Succeeded" in slipway("watch", "renew-certs", SLIPWAY_BUILT_IN="true").stdout


@pytest.mark.slow
def test_a_trial_outlives_a_lost_laptop_and_goes_back_or_on_from_another(bare, tmp_path):
    lab, slipway, start = bare(workers=0)
    for machine, (name, *way_on) in enumerate(
        [("one", "rollback", "--control-plane", "--cancel", "-y"), ("two", "approve")]
    ):
        lost = start(*UPGRADE, "--reversible", "--name", name, "--yes")
        lost.until_it_says("approval of the commit")
        lost.process.kill()
        lost.process.wait()
        elsewhere = {"XDG_STATE_HOME": tmp_path / f"machine-{machine}"}
        assert "The control plane is on trial" in slipway("status", name, **elsewhere).stdout
        assert "Succeeded" in slipway(*way_on, name, **elsewhere).stdout
        assert "The control plane is on trial" not in slipway("status", name, **elsewhere).stdout
    assert (kubelets(lab), repeats(lab)) == ({"cp-1": TARGET}, {})
