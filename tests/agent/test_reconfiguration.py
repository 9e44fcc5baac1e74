"""The agent's two actions of a reconfiguration, on a machine of the lab and with no worker."""

import asyncio
import uuid
from datetime import timedelta

import pytest
import yaml

from slipway_operator.activities.reconfigure.actions import (
    ApplyConfiguration,
    CheckConfiguration,
    Configuration,
    Differences,
)
from slipway_operator.agent import kubelet
from slipway_operator.agent.actions.certificates import read_certificate
from slipway_operator.agent.handlers import perform
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.reconfiguration.redaction import hiding_secrets
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.node_task import NodeTaskSpec
from slipway_operator.core.objects import merged
from slipway_operator.core.trial import COMPONENTS

EVERYTHING = ["etcd", *COMPONENTS, "certificates", "kubelet"]
PKI = "/etc/kubernetes/pki"
SCHEDULER = "/etc/kubernetes/manifests/kube-scheduler.yaml"


class Node:
    def __init__(self, lab):
        async def execute(argv):
            result = await asyncio.to_thread(lab.execute, "cp-1", *argv)
            return Finished(result.exit_code, result.output)

        def stored(name, key):
            found = lab.kubectl(
                "get", "configmap", name, "--namespace=kube-system", f"--output=jsonpath={{.data.{key}}}"
            )
            return yaml.safe_load(found.stdout)

        self.host = Host(lab.root("cp-1"), execute)
        self.old = Configuration(
            cluster=stored("kubeadm-config", "ClusterConfiguration"), kubelet=stored("kubelet-config", "kubelet")
        )

    def perform(self, kind, *, step="", attempt=1, components=EVERYTHING, **parts):
        new = Configuration.model_validate(merged(self.old.wire(), parts))
        action = kind(node="cp-1", control_plane=True, components=components, old=self.old, new=new)
        action = action.but(patience=timedelta(minutes=1)) if kind is ApplyConfiguration else action
        step = step or f"{uuid.uuid4()}-step"
        spec = NodeTaskSpec(node_name="cp-1", action=kind.name, arguments=action.wire(), step=step, attempt=attempt)
        return asyncio.run(perform(self.host, spec))

    def differences(self, **parts):
        status = self.perform(CheckConfiguration, **parts)
        assert status.phase == "Succeeded", status.message
        changes = Differences.model_validate(status.result).changes
        return {name: [each.text + " (by hand)" * each.hand_edit for each in found] for name, found in changes.items()}

    def refusal(self, **parts):
        status = self.perform(CheckConfiguration, **parts)
        assert status.phase == "Failed"
        return status.message

    def files(self):
        folders = (self.host.path(each).rglob("*") for each in ("/etc", "/var/lib/kubelet"))
        return {file: file.read_bytes() for folder in folders for file in folder if file.is_file()}


def flags(**values):
    return {"extraArgs": [{"name": name.replace("_", "-"), "value": value} for name, value in values.items()]}


def test_the_check_tells_each_difference_and_refuses_what_cannot_work(make_lab):
    node = Node(lab := make_lab(workers=0, worker=False))
    host = node.host
    assert node.differences() == {}
    host.update(SCHEDULER, host.read(SCHEDULER).replace(b"- kube-scheduler\n", b"- kube-scheduler\n    - --v=4\n"))
    before = node.files()
    api_server = flags(event_ttl="2h") | {"certSANs": ["::0:1"], "extraEnvs": [{"name": "A", "value": "hunter2"}]}
    assert node.differences(cluster={"apiServer": api_server}, kubelet={"eventRecordQPS": 0}) == {
        "kube-apiserver": ["--event-ttl: (not set) -> 2h", "the variable A: (not set) -> (hidden)"],
        "kube-scheduler": ["--v: 4 -> (not set) (by hand)"],
        "certificates": ["apiserver: gains ::1"],
        "kubelet": ["eventRecordQPS: (not set) -> 0"],
    }
    assert node.differences(components=["kubelet"]) == {}

    volume = {"name": "audit", "hostPath": "/etc/audit", "mountPath": "/audit"}
    policy = flags(audit_policy_file="/audit/policy.yaml")
    for api_server, named in (
        (flags(no_such_flag="1"), "unknown flag: --no-such-flag"),
        (flags(feature_gates="NoSuchGate=true"), "feature gate: NoSuchGate"),
        ({"certSANs": ["a_!", "b_!"]}, 'Invalid value: "a_!"'),
        ({"certSans": []}, 'unknown field "apiServer.certSans"'),
        (policy, "extraVolumes"),
        (policy | {"extraVolumes": [volume]}, "/etc/audit/policy.yaml"),
        ({"extraVolumes": [volume | {"pathType": "File"}]}, "the file /etc/audit"),
    ):
        assert named in node.refusal(cluster={"apiServer": api_server}, components=["kube-apiserver"])
    of_kubelet = {"components": ["kubelet"]}
    assert "maxPods" in node.refusal(kubelet={"maxPods": -1}, **of_kubelet)
    assert "maxPod" in node.refusal(patches={"kubeletconfiguration.yaml": "maxPod: 1"}, **of_kubelet)
    proxy = {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mod": "ipvs"}
    assert '"mod"' in node.refusal(proxy=proxy, components=[])
    patch = '[{"op": "add", "path": "/a/b/c", "value": "hunter2"}]'
    assert "hunter2" not in node.refusal(patches={"etcd+json.json": patch}, components=["etcd"])
    assert (node.files(), lab.ledger()) == (before, [])

    host.write("/etc/default/kubelet", b"KUBELET_EXTRA_ARGS=--max-pods=50")
    (warning,) = node.perform(CheckConfiguration, kubelet={"maxPods": 200}, **of_kubelet).result["warnings"]
    assert "--max-pods in /etc/default/kubelet" in warning
    host.write("/etc/default/kubelet", b"KUBELET_EXTRA_ARGS=--config=/etc/kubelet.yaml")
    assert "/etc/kubelet.yaml" in node.refusal(kubelet={"maxPods": 200}, **of_kubelet)
    host.path(f"{PKI}/ca.key").unlink()
    assert "external CA" in node.refusal(
        cluster={"apiServer": {"certSANs": ["a.example"]}}, components=["certificates"]
    )


def test_every_file_goes_back_if_one_component_fails_and_a_retry_works(make_lab):
    node = Node(lab := make_lab(workers=0, worker=False))
    host = node.host
    kept = kubelet.Kept(host, "/usr/bin", "v1.33.5")
    kept.save("an upgrade")
    lasting = {"certificateValidityPeriod": "1000h"}
    node.old = node.old.but(cluster=node.old.cluster | lasting)
    before = node.files()
    old = read_certificate(host, f"{PKI}/apiserver.crt")
    step = f"{uuid.uuid4()}-apply"
    names = {"certSANs": ["api.example"]}

    def restarted():
        return [each.name.partition(":")[0] for each in lab.timeline("static-pod")]

    broken = {"apiServer": names | flags(enable_admission_plugins="NoSuchPlugin"), "scheduler": flags(v="2")}
    failed = node.perform(ApplyConfiguration, step=step, cluster=broken)
    assert "kube-apiserver did not come up" in failed.message and failed.message.endswith("are in use")
    assert "NoSuchPlugin" in failed.output
    assert (node.files(), restarted()) == (before, ["kube-apiserver"] * 2)

    static = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0"}
    failed = node.perform(ApplyConfiguration, step=step, attempt=2, kubelet=static | {"evictionHard": {"bogus": "1Mi"}})
    assert "the kubelet did not come up" in failed.message and failed.message.endswith("are in use")
    assert "bogus" in failed.output and node.files() == before

    wanted = {"step": step, "attempt": 3, "cluster": {"apiServer": names}, "kubelet": static}
    done = node.perform(ApplyConfiguration, **wanted)
    assert (done.phase, list(done.result["restarted"])) == ("Succeeded", ["kube-apiserver"])
    assert node.perform(ApplyConfiguration, **wanted).result == done.result
    assert (restarted(), len(lab.ledger("restart kubelet"))) == (["kube-apiserver"] * 3, 3)
    new = read_certificate(host, f"{PKI}/apiserver.crt")
    assert new.names == old.names | {"api.example"} and new.expires >= old.expires
    assert node.differences(cluster=wanted["cluster"], kubelet=static) == {}
    assert yaml.safe_load(host.read(kept.copy_of(kubelet.CONFIG))).items() >= static.items()


def test_a_failure_quotes_no_value_that_may_be_secret(tmp_path):
    section = flags(client_secret="hunter2", event_ttl="1h30m") | {"extraEnvs": [{"name": "A", "value": "swordfish"}]}
    patches = {"etcd.yaml": "spec: {containers: [{args: ['--proxy=https://me:sesame@proxy']}]}"}
    action = CheckConfiguration(new=Configuration(cluster={"apiServer": section}, patches=patches))
    said = "hunter2 swordfish https://me:sesame@proxy 1h30m"
    with pytest.raises(ActionFailed) as failure, hiding_secrets(action, Host(tmp_path, None)):
        raise ActionFailed(said, output=said)
    assert {str(failure.value), failure.value.output} == {"(hidden) (hidden) (hidden) 1h30m"}
