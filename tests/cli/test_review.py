"""A plan as it is reviewed: its verdict, its exit code, a policy's plan, and what an offline site must mirror."""

import hashlib
import json
import random
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from math import ceil
from pathlib import Path

import pytest
import yaml

from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.plan.upgraders import upgrader_in
from slipway_operator.core.agent_pods import PYTHON_IMAGE
from slipway_operator.core.commands import Command
from slipway_operator.core.kinds import DAEMON_SET, Ref
from slipway_operator.core.plan import Plan, PlannedNode, Stage, Wave
from slipway_operator.core.policy import Policy
from slipway_operator.core.status import summary_of
from slipway_operator.core.steps import Drain, HealthGate, Uncordon
from slipway_operator.core.text import as_typed, first_sentence, gist
from slipway_operator.lab.install import install
from slipway_operator.starter.mirror import Needs
from slipway_operator.starter.views.plan import plan_lines
from slipway_operator.starter.views.verdict import Verdict
from tests.support import wait_until
from tests.support.rollouts import TARGET
from tests.support.workloads import guarded_workload

KURED = DAEMON_SET.new("kured", "kube-system") | {
    "spec": {
        "selector": {"matchLabels": {"name": "kured"}},
        "template": {
            "metadata": {"labels": {"name": "kured"}},
            "spec": {"containers": [{"name": "kured", "image": "mirror.example/kubereboot/kured:1.17.1"}]},
        },
    }
}


def plan_with(commands, *, workers=2, **fields):
    nodes = [f"worker-{number}" for number in range(workers)]
    steps = [Drain(), *(Command(name="step", command=each).step() for each in commands), HealthGate(), Uncordon()]
    stage = Stage(name="nodes", steps=steps, waves=[Wave(name="workers", nodes=nodes)])
    planned = dict.fromkeys(nodes, PlannedNode(uid=""))
    owner = Ref(kind=NODE_ROLLOUT, name="job")
    return Plan(goal="Patch", nodes=planned, stages=[stage], owner=owner, signature="", **{"policy": Policy()} | fields)


def saved(tmp_path, *documents):
    file = tmp_path / "change.yaml"
    file.write_text(yaml.safe_dump_all(documents, allow_unicode=True), encoding="utf-8")
    return file


@pytest.mark.parametrize("seed", range(30))
def test_the_verdict_fits_one_screen_and_the_plan_leaves_nothing_out(seed):
    dice = random.Random(seed)

    def texts(word):
        return [f"{word} {n} {'x' * dice.choice((5, 90, 3000))}. Fix it." for n in range(dice.choice((0, 1, 40)))]

    commands = [["echo", each] for each in texts("command")]
    blockers, risks = texts("Blocker"), texts("Risk")
    lines = plan_lines(plan_with(commands).warned(risks, blockers=blockers))
    screen = lines[: lines.index("1. nodes")]
    assert sum(max(1, ceil(len(line) / 80)) for line in screen) <= 24
    headings = {"Changes": True, "Runs": commands, "Blocks": True, "At risk": risks, "Drains": True, "Duration": True}
    assert [line[:10].strip() for line in screen[3:] if line[:10].strip()] == [h for h, has in headings.items() if has]
    assert ("Blocks    nothing" in "\n".join(screen)) == (not blockers)
    for text in (*blockers, *risks, *map(as_typed, commands)):
        assert any(line.endswith(text) for line in lines[len(screen) :])


def test_the_duration_follows_the_nodes_and_the_pace():
    def seconds(workers, **policy):
        return Verdict.of(plan_with([["true"]], workers=workers, policy=Policy(**policy))).seconds

    assert (seconds(1), seconds(12), seconds(12, max_unavailable=5)) == (150, 1800, 450)


def test_a_command_is_shown_on_one_line_that_a_shell_reads_back_word_for_word():
    words = ["sh", "-c", "a\n\tb 'c' \\n", "\x1b[2K\rhidden", "it's", '"$x" `y`', "é\u202e", ""]
    typed = as_typed(words)
    assert typed.isprintable()
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {typed}"], capture_output=True, env={"LC_ALL": "C.UTF-8"})
    assert echoed.stdout.decode().split("\0")[:-1] == words


def test_one_line_of_a_message_keeps_the_cause_that_follows_its_colon():
    message = "w: drain failed: timed out, waiting for 2 pods to leave:\n  a/db is held. Relax it.\n  a/web too.\nMore."
    assert (
        gist(message) == "w: drain failed: timed out, waiting for 2 pods to leave: a/db is held. Relax it. (and more)"
    )
    assert first_sentence(message).endswith("to leave: a/db is held.")
    output = "`kubeadm` exited with code 1.\n  [preflight] Running\n  error: disk full\n  To see the stack, add --v=5"
    assert gist(output) == "`kubeadm` exited with code 1: error: disk full"
    assert gist("It failed.\n  its output") == "It failed." and gist("") == ""


def test_an_upgrader_is_named_by_the_workload_to_remove():
    def pod(image, **metadata):
        return {"metadata": {"name": "p", "namespace": "ops", **metadata}, "spec": {"containers": [{"image": image}]}}

    made = {"ownerReferences": [{"name": "suc-7d9", "controller": True}], "labels": {"pod-template-hash": "7d9"}}
    assert upgrader_in(pod("hub:5000/rancher/system-upgrade-controller:v1@sha256:0", **made)).endswith("(ops/suc)")
    assert (upgrader_in(pod("kured")), upgrader_in(pod("kured/exporter:1"))) == ("kured (ops/p)", "")


def test_a_plan_shows_what_matters_and_exits_1_only_when_it_will_block(make_lab, cli, tmp_path):
    lab = make_lab(workers=1, version="v1.31.4", worker_env={"SLIPWAY_AGENT_IMAGE": "mirror.example/slipway:1"})
    slipway = cli(lab)
    lab.apply(KURED)
    wait_until(lambda: lab.list("Pod", "kube-system", labels="name=kured", fields="spec.nodeName=worker-1"))
    upgrade = ("upgrade", "--to", TARGET, "--plan")
    shown = slipway(*upgrade).stdout
    screen = shown.partition("\n1. ")[0]
    assert f"Kubernetes v1.31.4 to v1.32.11, then v1.33.7, then {TARGET}" in screen and "6 drains of 2 nodes" in screen
    assert "At risk" in screen and "kured (kube-system/kured)" in screen
    assert shown.count("- drain") == 2 and f"{TARGET}-04-upgrade-worker: as 4\n" in shown
    assert "mirror.example/slipway:1" in shown and PYTHON_IMAGE not in shown

    lab.kubectl("-n", "kube-system", "set", "resources", "deployment", "coredns", "--limits=memory=1Gi")
    assert "Blocks    [hand-edits/" in slipway(*upgrade, code=1).stdout
    assert json.loads(slipway(*upgrade, "-o", "json", code=1).stdout)["verdict"]["blockers"][0].startswith("[hand-")
    upgrade += ("--ignore-findings", "hand-edits")
    slipway(*upgrade)
    lab.fault("missing-file", step="v1.33.7", count=0)
    assert "Blocks    v1.33.7 cannot be had" in slipway(*upgrade, code=1).stdout
    lab.clear_faults()

    guarded_workload(lab, "db", replicas=1, min_available=1)
    step = {"name": "réglage", "command": ["apt-get", "install", "--yes", "containerd.io"]}
    file = saved(tmp_path, NODE_ROLLOUT.new("job") | {"spec": {"steps": [step]}})
    shown = slipway("plan", "-f", file, code=1).stdout
    assert "Runs      as root: apt-get install --yes containerd.io" in shown and "a drain: default/db-" in shown
    assert "will wait for 1 pod" in slipway("plan", "-f", file, "--wait-for-pods", "app=db").stdout
    in_ascii = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert r"- r\xe9glage" in lab.slipway("plan", "-f", file, env=in_ascii).stdout


def test_a_policys_plan_is_what_it_then_does_and_a_version_that_cannot_be_had_is_refused(make_lab, cli, tmp_path):
    lab = make_lab(workers=0)
    slipway = cli(lab)

    def policy(version, **spec):
        return saved(tmp_path, MAINTENANCE_POLICY.new("cluster") | {"spec": {"kubernetesVersion": version, **spec}})

    slipway("apply", "-f", policy(lab.fleet.version), "--wait")
    assert "would do nothing now" in slipway("plan", "-f", policy(lab.fleet.version)).stdout
    status = slipway("status", "cluster").stdout
    assert (
        f"Kubernetes at {lab.fleet.version}" in status and "Last check:  20" in status and "Next check:  20" in status
    )

    lab.fault("missing-file", step="v1.34.30", count=0)
    assert "spec.kubernetesVersion: v1.34.30 cannot be had" in slipway("plan", "-f", policy("v1.34.30"), code=2).stderr
    assert "would be a downgrade" in slipway("plan", "-f", policy("v1.32.1"), code=2).stderr
    shown = slipway("plan", "-f", policy("v1.34", reboot="IfRequired", suspend=True)).stdout
    assert f"1. Upgrade to {TARGET} and reboot" in shown and "2. Ask the nodes" in shown and "is suspended" in shown
    assert f"kubeadm upgrade apply {TARGET} --yes" in shown and not lab.list("Operation")

    bump = policy("v1.34", policy={"gates": ["start"]})
    planned = json.loads(slipway("plan", "-f", bump, "-o", "json").stdout)["plan"]
    slipway("apply", "-f", bump)
    wait_until(lambda: summary_of(lab.get("Operation", planned["owner"]["name"])).questions)
    assert json.loads(slipway("plan", planned["owner"]["name"], "-o", "json").stdout)["id"] == planned["id"]


def test_the_mirrors_list_has_the_tags_that_real_kubeadm_names(make_lab, cli, tmp_path):
    slipway = cli(make_lab(workers=0, worker=False))
    program = (install([f"kubernetes-server={TARGET[1:]}"]) / "kubeadm").read_bytes()
    for architecture in ("amd64", "arm64"):
        folder = tmp_path / TARGET / "bin/linux" / architecture
        folder.mkdir(parents=True)
        (folder / "kubeadm").write_bytes(program)
        (folder / "kubeadm.sha256").write_text(hashlib.sha256(program).hexdigest())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        mirror = ("mirror", "--to", TARGET, "--release-url", url)
        *images, agent, temporal = slipway(*mirror, "-o", "images").stdout.splitlines()
        listed = slipway(*mirror).stdout
        for checksum in tmp_path.rglob("*.sha256"):
            checksum.write_text("0" * 64)
        refused = slipway(*mirror, code=1)
        server.shutdown()
    components = [f"kube-{name}:{TARGET}" for name in ("apiserver", "controller-manager", "scheduler", "proxy")]
    apart = ["coredns:v1.12.1", "pause:3.10.1", "etcd:3.6.5-0", "etcd:3.5.32-0"]
    assert sorted(image.rpartition("/")[2] for image in images) == sorted([*components, *apart])
    assert agent == PYTHON_IMAGE and temporal in listed and "temporalio-cli=" in listed
    assert f"{url}/{TARGET}/bin/linux/amd64/kubelet.sha256" in listed and "kubectl 1.34.3" in listed
    assert "does not match its .sha256" in refused.stderr and "kube-apiserver" not in refused.stdout


def test_the_mirrors_temporal_is_the_charts():
    values = yaml.safe_load((Path(__file__).parents[2] / "deploy/chart/values.yaml").read_text())
    assert Needs.model_fields["temporal_image"].default == values["temporal"]["server"]["image"]
