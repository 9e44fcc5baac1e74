"""From preflight's finding to the end of the upgrade, and what a later reconfiguration makes of adopted patches."""

import asyncio
import json
from uuid import uuid4

import yaml

from slipway_operator.activities.kubeadm.adopted import ADOPTED_FOLDER
from slipway_operator.activities.reconfigure.actions import ApplyConfiguration, CheckConfiguration, Differences
from slipway_operator.activities.reconfigure.edits import AdoptEdits, FindEdits, Survey, with_offers
from slipway_operator.agent import handlers
from slipway_operator.core.node_task import NodeTaskSpec
from tests.agent.test_reconfiguration import Node
from tests.support.rollouts import upgrade

SECRET = "only-on-its-node"
SCHEDULER, KUBELET = "etc/kubernetes/manifests/kube-scheduler.yaml", "var/lib/kubelet/config.yaml"


def flags(lab, node):
    return yaml.safe_load((lab.root(node) / SCHEDULER).read_text())["spec"]["containers"][0]["command"][1:]


def add_flags(lab, node, *words):
    file = lab.root(node) / SCHEDULER
    pod = yaml.safe_load(file.read_text())
    pod["spec"]["containers"][0]["command"] += words
    file.write_text(yaml.safe_dump(pod))


def config_map(lab, name):
    (text,) = lab.get("ConfigMap", name, "kube-system")["data"].values()
    return yaml.safe_load(text)


def said(result, exit_code=0):
    assert result.exit_code == exit_code, result.output
    return " ".join(result.output.split())


def test_one_command_cures_the_finding_and_later_work_keeps_the_edits(make_lab, tmp_path):
    lab = make_lab(control_planes=2, workers=1, version="v1.34.1")
    for node in ("cp-1", "cp-2"):
        add_flags(lab, node, "--profiling=false", f"--client-secret={SECRET}")
    add_flags(lab, "cp-2", "--v=5")
    for node in ("cp-1", "cp-2", "worker-1"):
        with (lab.root(node) / KUBELET).open("a") as file:
            file.write("podPidsLimit: 4096\n" + "maxPods: 250\n" * (node == "worker-1"))
    lab.kubectl("set", "resources", "deployment/coredns", "-n", "kube-system", "--limits=memory=1Gi")
    config = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: UpgradeConfiguration\n"
    lab.kubectl("create", "configmap", "ours", "-n", "slipway-system", f"--from-literal=upgrade.yaml={config}")
    up = upgrade(lab, kubeadm_config="ours")
    assert "run: slipway reconfigure --adopt-edits" in up.until("Failed").message

    result = said(lab.slipway("reconfigure", "--adopt-edits"))
    for line in (
        "In the ConfigMap kube-system/kubeadm-config: kube-scheduler/--profiling.",
        "In the ConfigMap kube-system/kubelet-config: kubelet/podPidsLimit.",
        f"In {ADOPTED_FOLDER} on cp-1: kube-scheduler/--client-secret.",
        f"In {ADOPTED_FOLDER} on cp-2: kube-scheduler/--client-secret, kube-scheduler/--v.",
        f"In {ADOPTED_FOLDER} on worker-1: kubelet/maxPods.",
        "Kept in coredns: containers/coredns/resources.",
    ):
        assert line in result
    assert config_map(lab, "kubeadm-config")["scheduler"] == {"extraArgs": [{"name": "profiling", "value": "false"}]}
    assert "maxPods" not in config_map(lab, "kubelet-config")
    assert (lab.ledger(), lab.timeline("cordon")) == ([], [])

    assert lab.slipway("retry", "operation/up").exit_code == 0
    up.until("Succeeded")
    assert flags(lab, "cp-1") == ["--profiling=false", f"--client-secret={SECRET}"]
    assert flags(lab, "cp-2") == [*flags(lab, "cp-1"), "--v=5"]
    limits = {node: yaml.safe_load((lab.root(node) / KUBELET).read_text()) for node in ("cp-1", "worker-1")}
    assert [(each.get("maxPods"), each["podPidsLimit"]) for each in limits.values()] == [(None, 4096), (250, 4096)]

    file = tmp_path / "louder.yaml"
    file.write_text("kind: ClusterConfiguration\nscheduler: {extraArgs: [{name: v, value: '2'}]}")
    refused = said(lab.slipway("reconfigure", "-f", str(file), "--name", "louder", "--wait"), 1)
    assert "--drop-edits cp-2/kube-scheduler/--v" in refused
    said(lab.slipway("cancel", "reconfiguration/louder", "--wait"))
    said(lab.slipway("reconfigure", "-f", str(file), "--drop-edits", "cp-2/kube-scheduler/--v", "--wait"))
    assert flags(lab, "cp-1") == flags(lab, "cp-2") == ["--profiling=false", "--v=2", f"--client-secret={SECRET}"]
    result = said(lab.slipway("reconfigure", "--adopt-edits", "--check"))
    assert f"In {ADOPTED_FOLDER} on cp-1, cp-2: kube-scheduler/--client-secret." in result
    assert "To become" not in result

    kinds = ("ConfigMap", "Event", "NodeTask", "Operation", "Reconfiguration", "RolloutRecord", "RuntimeTask")
    assert SECRET not in json.dumps([lab.list(kind) for kind in kinds])
    files = [*lab.home.state.glob("logs/*"), *lab.home.state.glob("temporal*")]
    assert [file.name for file in files if SECRET.encode() in file.read_bytes()] == []


def test_a_node_keeps_its_own_against_a_new_value_and_a_certificates_name_until_it_is_dropped(make_lab):
    node = Node(lab := make_lab(workers=0, worker=False))
    stock = node.old

    def perform(action):
        spec = NodeTaskSpec(node_name="cp-1", action=action.name, arguments=action.wire(), step=f"{uuid4()}", attempt=1)
        status = asyncio.run(handlers.perform(node.host, spec))
        assert status.phase == "Succeeded", status.message
        return status.result

    def on_configuration(kind, old, new, **more):
        components = ["kube-scheduler", "certificates", "kubelet"]
        return perform(kind(node="cp-1", control_plane=True, components=components, old=old, new=new, **more))

    def check(old, new, **more):
        found = Differences.model_validate(on_configuration(CheckConfiguration, old, new, **more))
        changes = [(each.text, each.hand_edit) for listed in found.changes.values() for each in listed]
        return changes, [each.subject for each in found.findings]

    def with_verbosity(value):
        return stock.but(cluster=stock.cluster | {"scheduler": {"extraArgs": [{"name": "v", "value": value}]}})

    # The node has run a name, a flag and a field that the ConfigMaps never held.
    theirs = with_verbosity("5")
    theirs = theirs.but(cluster=theirs.cluster | {"apiServer": {"certSANs": ["a.example"]}})
    on_configuration(ApplyConfiguration, stock, theirs.but(kubelet=stock.kubelet | {"maxPods": 250}))
    stock = stock.but(kubelet=stock.kubelet | {"maxPods": 100})
    subject = {"node": "cp-1", "control_plane": True, "configuration": stock}
    offered = with_offers(stock, Survey.model_validate(perform(FindEdits(**subject))).offers)
    assert offered.cluster == theirs.cluster
    names = ["certificates/apiserver/a.example", "kube-scheduler/--v", "kubelet/maxPods"]
    assert perform(AdoptEdits(**subject)) == {"edits": names}

    assert check(stock, stock) == ([], [])
    assert check(stock, stock, asked=[["kubelet", "maxPods"]]) == ([], ["cp-1/kubelet/maxPods"])
    louder = with_verbosity("2")
    assert check(stock, louder) == ([], ["cp-1/kube-scheduler/--v"])
    assert on_configuration(ApplyConfiguration, stock, louder) == {"restarted": {}}
    assert check(louder, louder) == ([], [])
    assert flags(lab, "cp-1") == ["--v=5"]
    dropping = ["certificates", "cp-2/kubelet"]
    assert check(louder, louder, drop_edits=dropping) == ([("apiserver: loses a.example", False)], [])

    (lab.root("cp-1") / SCHEDULER).unlink()
    assert perform(AdoptEdits(**subject)) == {"edits": names}
