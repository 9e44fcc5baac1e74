"""apply, plan and the shortcuts against a real API server. No worker runs, so nothing else writes."""

import json
import socket
from pathlib import Path

import pytest
import yaml

from slipway_operator.activities.dataplane.models import PLANE
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.core.objects import annotations_of, name_of
from slipway_operator.core.status import Phase, Summary, user_annotations

GARDENER = Path(__file__).parents[2] / "examples" / "gardener" / "gvisor.yaml"


def upgrade(name, to="1.34.3", **spec):
    return OPERATION.new(name) | {"spec": {"upgrade": {"kubernetesVersion": to}, **spec}}


@pytest.fixture
def file_of(tmp_path):
    def write(*documents):
        (tmp_path / "work.yaml").write_text(yaml.safe_dump_all(documents))
        return tmp_path / "work.yaml"

    return write


@pytest.fixture
def dead_address():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_one_bad_document_keeps_all_of_them_from_being_written(make_lab, cli, file_of, dead_address, tmp_path):
    lab = make_lab(worker=False, agents="none")
    slipway, good = cli(lab), [CONFIG_MAP.new("notes", "default"), upgrade("good")]
    nowhere = {"nodeSelector": {"matchLabels": {"no": "such"}}, "template": {"spec": {"commands": [{"pass": {}}]}}}
    for bad, words in [
        (upgrade("bad", pasued=True), "spec.pasued: unknown field. Did you mean paused?"),
        (upgrade("bad", "1.32.0"), "would be a downgrade"),
        (OPERATION.new("bad") | {"spec": {"custom": {"workflow": [{"spec": nowhere}]}}}, "no node"),
        (upgrade("Not_A_Name"), "the cluster refuses operation/Not_A_Name"),
        (upgrade("good"), "operation/good is also in"),
        (upgrade("bad") | {"kind": "Operaton"}, "Did you mean Operation?"),
        (CONFIG_MAP.new("bad", "default") | {"dta": {}}, "dta"),
        (CONFIG_MAP.new("bad", "absent"), 'namespaces "absent" not found'),
    ]:
        refusal = slipway("apply", "-f", file_of(*good, bad), code=2).stderr
        assert "work.yaml, document 3: " in refusal
        assert words in refusal
    assert "None of these documents" in slipway("apply", "-f", file_of(good[0]), code=2).stderr
    assert "--soak: 'soon' is not a duration" in slipway("apply", "-f", file_of(*good), "--soak", "soon", code=2).stderr
    assert "Did you mean worker-1?" in slipway("upgrade", "--to", "1.34.3", "--exclude", "wrker-1", code=2).stderr
    assert "Did you mean apiserver?" in slipway("renew-certs", "api-server", code=2).stderr
    assert "Cannot reach Temporal" in slipway("renew-certs", code=2, TEMPORAL_ADDRESS=dead_address).stderr
    assert (lab.list("Operation"), lab.find("ConfigMap", "notes"), lab.ledger()) == ([], None, [])

    config = json.loads(lab.kubeconfig.read_text())
    config["clusters"].append({"name": "down", "cluster": {"server": f"https://{dead_address}"}})
    config["contexts"].append({"name": "down", "context": config["contexts"][0]["context"] | {"cluster": "down"}})
    (tmp_path / "two").write_text(json.dumps(config))
    assert "No resources" in slipway("list", KUBECONFIG=tmp_path / "two", TEMPORAL_ADDRESS=dead_address).stderr
    refusal = slipway("--context", "down", "list", "--kubeconfig", tmp_path / "two", code=2).stderr
    assert f"cannot reach the API server at https://{dead_address}" in refusal
    findings = slipway(
        "doctor", "--context=down", "--temporal-address", dead_address, code=1, KUBECONFIG=tmp_path / "two"
    )
    assert [line.split()[1] for line in findings.stdout.splitlines() if line.startswith("failed")] == [
        "cluster",
        "Temporal",
    ]


def test_plan_shows_what_apply_then_asks_for(make_lab, cli, file_of):
    lab = make_lab(workers=4, worker=False, agents="none")
    slipway, file = cli(lab), file_of(upgrade("up"))
    flags = ("--canary", "1", "--max-unavailable", "50%", "--window", "Sat 01:00-05:00")
    text = slipway("plan", "-f", file, *flags).stdout
    plan = json.loads(slipway("plan", "-f", file, *flags, "-o", "json").stdout)
    for words in (
        f"Plan {plan['id']}: 5 nodes",
        "canary (1 node): worker-1\n",
        "workers (3 nodes, up to 2 at a time): worker-2, worker-3, worker-4\n",
        "- kubeadm upgrade apply v1.34.3 --yes\n",
        "  max-unavailable: 50%\n  window: Sat 01:00-05:00\n",
    ):
        assert words in text
    assert f"Plan {plan['id']}" in slipway("upgrade", "--to", "1.34.3", "--plan", *flags).stdout
    assert lab.list("Operation") == []

    assert "operation/up created" in slipway("apply", "-f", file, *flags).stdout
    assert annotations_of(lab.get("Operation", "up"))["slipway.dev/max-unavailable"] == "50%"
    assert "operation/up unchanged" in slipway("apply", "-f", file, *flags).stdout
    assert "operation/up configured" in slipway("apply", "-f", file).stdout
    assert "No worker has picked up operation/up yet" in slipway("status", "operations/up").stdout
    assert "Did you mean up?" in slipway("status", "upp", code=2).stderr

    named = f"Cluster slipway-lab ({lab.home.api_url()}), context slipway-lab\n"
    for args in (("plan", "-f", file, "-o", "json"), ("apply", "-f", file), ("pause", "up"), ("reboot", "--plan")):
        assert slipway(*args).stderr.startswith(named)
    assert slipway("status", "up").stderr == ""

    shortcut = ("upgrade", "--to", "1.34.3", "--local", "--kube-proxy-last", "--dry-run", "--binary-dir", "/opt/bin")
    slipway(*shortcut, "--gates", "start")
    made = lab.get("Operation", "upgrade-v1-34-3-dry-run")
    wanted = {"kubernetesVersion": "v1.34.3", "local": True, "upgradeKubeProxyAtLast": True}
    assert made["spec"] == {"upgrade": wanted, "executionMode": "DryRun"}
    assert annotations_of(made) == {"slipway.dev/binary-dir": "/opt/bin", "slipway.dev/gates": "start"}
    assert "under way with other options" in slipway(*shortcut, code=2).stderr
    assert lab.get("Operation", name_of(made)) == made

    # The same request is followed under whatever name it has, with the pacing that has been set since.
    reboot = ("reboot", "--max-unavailable", "2")
    slipway(*reboot, "--name", "kernel")
    slipway("set", "kernel", "--max-unavailable", "3")
    for again in (reboot, (*reboot, "--name", "kernel")):
        assert "noderollout/kernel keeps max-unavailable=3" in slipway(*again).stderr
    assert annotations_of(lab.get("NodeRollout", "kernel")) == {"slipway.dev/max-unavailable": "3"}
    nameless = NODE_ROLLOUT.new("") | {"metadata": {"generateName": "night-"}, "spec": {"reboot": "IfRequired"}}
    assert slipway("apply", "-f", file_of(nameless, nameless)).stdout.count(" created") == 2
    ended = lab.list("NodeRollout")[-1]
    summary = Summary(phase=Phase.SUCCEEDED, finished=True, workflow_id=ended["metadata"]["uid"])
    lab.apply(NODE_ROLLOUT.new(name_of(ended), **summary.patch()["metadata"]))
    assert slipway("apply", "-f", file_of(nameless, nameless)).stdout.count(" unchanged") == 2
    assert len(lab.list("NodeRollout")) == 3


def test_a_file_may_bring_its_namespace_and_a_kind_that_is_no_rollout_says_what_does_not_apply(make_lab, cli):
    lab = make_lab(worker=False, agents="none")
    slipway, name = cli(lab), ("gvisor-sandboxed", "-n", "shoot--dev--shop")
    assert "--canary does not apply" in slipway("apply", "-f", GARDENER, "--canary", "1", code=2).stderr
    assert "but -n says other" in slipway("apply", "-f", GARDENER, "-n", "other", code=2).stderr
    assert "it has no plan" in slipway("plan", "-f", GARDENER).stdout
    assert slipway("apply", "-f", GARDENER).stdout.count(" created\n") == 3

    (listed,) = json.loads(slipway("list", "-o", "json").stdout)
    assert (listed["kind"], listed["namespace"], listed["current"]) == ("ContainerRuntime", name[2], False)
    assert json.loads(slipway("list", "-n", "default", "-o", "json").stdout) == []
    assert f"Did you mean containerruntime/{' '.join(name)}?" in slipway("status", name[0], code=2).stderr
    for command in ("pause", "resume", "cancel", "skip"):
        assert f"{command} does not apply to the kind ContainerRuntime" in slipway(command, *name, code=2).stderr
    assert "nothing to retry" in slipway("retry", *name, code=2).stderr

    lab.apply(PLANE.new("edpm", "default") | {"spec": {}})
    for command, key, value in (
        ("pause", "paused", "true"),
        ("resume", "paused", "false"),
        ("cancel", "cancel", "true"),
    ):
        slipway(command, "osdp/edpm")
        assert user_annotations(lab.get(PLANE.name, "edpm"))[key] == value
    assert "which takes pause, resume, cancel and retry" in slipway("skip", "edpm", code=2).stderr

    completed = slipway(_SLIPWAY_COMPLETE="complete_bash", COMP_WORDS="slipway status gv", COMP_CWORD=2)
    assert completed.stdout.split() == [name[0]]
