"""Merging what people write into what the cluster holds."""

import copy
import random

import pytest
import yaml

from slipway_operator.activities.kubeadm.cluster import yaml_of
from slipway_operator.activities.reconfigure.merge import as_list, differences, settings
from slipway_operator.activities.reconfigure.models import CLUSTER, KUBE_PROXY, KUBELET
from slipway_operator.activities.reconfigure.plan import merged_into
from slipway_operator.activities.reconfigure.showing import change_text
from slipway_operator.core.errors import BadInput
from slipway_operator.starter.manifests import parse
from slipway_operator.starter.reconfigure import parts_in

V4, V3 = CLUSTER.api_versions
DELETE = {"$patch": "delete"}
OWN = """
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
fromTheFuture: {a: 1}
certificateValidityPeriod: 8760h0m0s
apiServer:
  certSANs: [old.example.com, 192.0.2.7]
  extraArgs: [{name: a, value: "1"}, {name: twice, value: x}, {name: b, value: "2"}, {name: twice, value: y}]
  extraEnvs: [{name: E, value: e}]
  extraVolumes: [{name: audit, hostPath: /a, mountPath: /b}]
"""


def merge(text, own=OWN, part=CLUSTER):
    return merged_into(yaml.safe_load(own), part, yaml.safe_load(text))[0]


def changes(text, own=OWN, part=CLUSTER):
    return [str(each) for each in differences(yaml.safe_load(own), merge(text, own, part), part.shape)]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("extraArgs: {a: 5, new: true}", ["extraArgs.a: 1 -> 5", "extraArgs.new: (not set) -> true"]),
        ("extraArgs: [{name: twice, value: z}]", ['extraArgs.twice: ["x", "y"] -> z']),
        ("extraArgs: [{name: a, value: '1'}, {name: a, value: '2'}]", ['extraArgs.a: 1 -> ["1", "2"]']),
        ("extraArgs: {a: {$patch: delete}}", ["extraArgs.a: 1 -> (not set)"]),
        ("extraArgs: [{name: a, $patch: delete}, {name: gone, $patch: delete}]", ["extraArgs.a: 1 -> (not set)"]),
        ("extraArgs: {$patch: replace, a: 1, b: 2}", ['extraArgs.twice: ["x", "y"] -> (not set)']),
        ("certSANs: [new.example.com, 192.0.2.7]", ["certSANs.new.example.com: (not set) -> listed"]),
        ("certSANs: [{name: 192.0.2.7, $patch: delete}]", ["certSANs.192.0.2.7: listed -> (not set)"]),
        ("certSANs: [{$patch: replace}, 192.0.2.7]", ["certSANs.old.example.com: listed -> (not set)"]),
        ("extraEnvs: [{name: E, value: hunter2}]", ["extraEnvs.E: (hidden) -> (hidden)"]),
        ("timeoutForControlPlane: 4m0s", []),
        ("{}", []),
    ],
)
def test_what_a_part_changes(given, expected):
    assert changes(f"apiServer:\n  {given}") == [f"apiServer.{each}" for each in expected]


def test_what_is_not_named_stays():
    volume = merge("apiServer: {extraVolumes: [{name: audit, readOnly: true}]}")["apiServer"]["extraVolumes"]
    assert volume == [{"name": "audit", "hostPath": "/a", "mountPath": "/b", "readOnly": True}]
    assert merge("{certificateValidityPeriod: 8760h, dns: {}, scheduler: null}") == yaml.safe_load(OWN)
    assert merge("fromTheFuture: {b: 2}")["fromTheFuture"] == {"a": 1, "b": 2}
    assert merge(f"{{apiVersion: {V3}, $patch: replace}}") == {"apiVersion": V4, "kind": CLUSTER.kind}
    own = "{evictionHard: {memory.available: 1Gi}, clusterDNS: [a, b]}"
    assert merge("{evictionHard: {nodefs.available: 5%}, clusterDNS: [c]}", own, KUBELET) == {
        "evictionHard": {"memory.available": "1Gi", "nodefs.available": "5%"},
        "clusterDNS": ["c"],
    }


@pytest.mark.parametrize(
    ("part", "given", "words"),
    [
        (CLUSTER, "apiserver: {}", "clusterConfiguration.apiserver: unknown field. Did you mean apiServer?"),
        (CLUSTER, "apiServer: {extraVolumes: [{name: v, hostpath: /a}]}", "Did you mean hostPath?"),
        (CLUSTER, "apiServer: {extraVolumes: [{name: v, hostPath: /a}]}", "extraVolumes.v: it has no mountPath"),
        (CLUSTER, "apiServer: {extraEnvs: [{name: E}, {name: E}]}", "extraEnvs.E: this name appears twice"),
        (CLUSTER, "apiServer: {extraArgs: {--v: '2'}}", "without dashes"),
        (CLUSTER, "apiServer: {extraArgs: [--v=2]}", "a mapping with a name"),
        (CLUSTER, "apiServer: {extraArgs: {emulated-version: 1.30}}", "should be text, in quotes"),
        (CLUSTER, "apiServer: {extraArgs: {a: null}}", "$patch: delete"),
        (CLUSTER, "apiServer: {certSANs: []}", "$patch: delete"),
        (CLUSTER, "apiServer: {certSANs: ['a, b']}", "one name or address"),
        (CLUSTER, "apiServer:", "$patch: delete"),
        (CLUSTER, "apiServer: {$patch: remove}", "should be delete or replace"),
        (KUBELET, "maxpods: 3", "Did you mean maxPods?"),
        (KUBELET, "maxPods: '3'", "a whole number"),
        (KUBELET, "authentication: {anonymous: {enable: true}}", "Did you mean enabled?"),
        (KUBE_PROXY, "ipvs: {syncPeriod: 30}", "a duration"),
    ],
)
def test_a_mistake_is_refused_by_name(part, given, words):
    with pytest.raises(BadInput) as refusal:
        merge(given, part=part)
    assert words in str(refusal.value)


def test_a_v1beta3_cluster_keeps_its_form():
    own = f"{{apiVersion: {V3}, apiServer: {{extraArgs: {{a: '1'}}}}}}"
    given = f"{{apiVersion: {V4}, apiServer: {{extraArgs: [{{name: b, value: '2'}}]}}}}"
    assert merge(given, own) == {"apiVersion": V3, "apiServer": {"extraArgs": {"a": "1", "b": "2"}}}
    for beyond in ("extraEnvs: [{name: E, value: e}]", "extraArgs: [{name: b, value: x}, {name: b, value: y}]"):
        with pytest.raises(BadInput, match="v1beta3"):
            merge(f"apiServer: {{{beyond}}}", own)


@pytest.mark.parametrize("seed", range(5))
def test_any_merge_does_what_it_names_and_no_more(seed):
    chance = random.Random(seed)

    def flags(choices):
        return {name: chance.choice(choices) for name in chance.sample("abcdef", chance.randrange(1, 5))}

    def spelt(named, as_mapping):
        return named if as_mapping else as_list(named)

    for _ in range(200):
        is_old = chance.random() < 0.5
        had, asked = flags(["1", "2", ""]), flags(["2", "3", DELETE])
        names, added = chance.sample("pqrs", 2), chance.sample("pqrs", 2)
        own = {"apiVersion": V3 if is_old else V4, "odd": [None, {"x": 1}]}
        own["apiServer"] = {"extraArgs": spelt(had, is_old), "certSANs": names, "odd": 1}
        given = {"apiServer": {"extraArgs": spelt(asked, chance.random() < 0.5), "certSANs": added}}
        untouched = copy.deepcopy((own, given))
        new, _ = merged_into(own, CLUSTER, given)

        wanted = {name: value for name, value in (had | asked).items() if value != DELETE}
        assert new["apiServer"].get("extraArgs") == (spelt(wanted, is_old) or None)
        assert new["apiServer"]["certSANs"] == list(dict.fromkeys(names + added))
        assert (new["apiVersion"], new["odd"], new["apiServer"]["odd"]) == (own["apiVersion"], own["odd"], 1)
        assert (own, given) == untouched
        assert merged_into(new, CLUSTER, given)[0] == new == yaml.safe_load(yaml_of(new))
        named = {path for path, _ in settings(given, CLUSTER.shape)}
        assert {each.path for each in differences(own, new, CLUSTER.shape)} <= named


@pytest.mark.parametrize("seed", range(3))
def test_nonsense_is_merged_or_refused_and_never_crashes(seed):
    chance = random.Random(seed)
    keys = ["apiServer", "etcd", "local", "extraArgs", "extraVolumes", "extraEnvs", "certSANs", "name", "value"]
    keys += ["$patch", "featureGates", "kubernetesVersion", "timeoutForControlPlane", "fromTheFuture"]

    def nonsense(depth):
        leaves = [None, 1, 1.5, True, "", "a", "delete", "replace"]
        if not depth or chance.random() < 0.2:
            return chance.choice(leaves)
        children = {key: nonsense(depth - 1) for key in chance.sample(keys, chance.randrange(3))}
        return children if chance.random() < 0.7 else list(children.values())

    merged = 0
    for _ in range(1500):
        given = {"apiServer": {chance.choice(keys): nonsense(3)}} if chance.random() < 0.7 else {"etcd": nonsense(4)}
        try:
            new, _ = merged_into(yaml.safe_load(OWN), CLUSTER, given)
        except BadInput:
            continue
        merged += 1
        assert "$patch" not in yaml_of(new)
        differences(yaml.safe_load(OWN), new, CLUSTER.shape)
    assert merged > 50


def test_text_stays_text_for_go():
    assert yaml_of({"a": ["n", "1e6", "0o17", "08", "10s"]}) == "a:\n- 'n'\n- '1e6'\n- '0o17'\n- '08'\n- 10s\n"


@pytest.mark.parametrize(
    ("setting", "value", "is_shown"),
    [
        ("--oidc-client-secret", "hunter2", False),
        ("staticPodURLHeader", {"Authorization": ["hunter2"]}, False),
        ("--discovery-proxy", "https://me:hunter2@proxy.example.com", False),
        ("staticPodURL", "https://example.com/pods?sig=hunter2", False),
        ("--token-auth-file", "/etc/hunter2", True),
        ("--audit-log-maxage", "hunter2", True),
    ],
)
def test_what_may_be_secret_is_not_shown(setting, value, is_shown):
    assert ("hunter2" in change_text(setting, None, value)) == is_shown


def parts(text):
    return parts_in(parse([("f.yaml", text.encode())]))


def test_documents_are_known_however_they_are_headed(capsys):
    text = """\ufeffkind: InitConfiguration\r\nbootstrapTokens: [{token: a}]\r\n---\r\nmaxPods: 5\r\n---
apiVersion: kubeproxy.config.k8s.io/v1alpha1\nfeatureGates: {}\n---\n# nothing\n---
{kind: ConfigMap, data: {ClusterConfiguration: "scheduler: {}"}}"""
    assert parts(text) == {
        CLUSTER: {"scheduler": {}},
        KUBELET: {"maxPods": 5},
        KUBE_PROXY: {"apiVersion": KUBE_PROXY.api_versions[0], "featureGates": {}},
    }
    assert "document 1: the InitConfiguration is ignored" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("featureGates: {A: true}", "do not say which"),
        ("kind: KubeletConfig", "Did you mean KubeletConfiguration?"),
        ("kind: Reconfiguration", "slipway apply"),
        ("kind: JoinConfiguration", "nothing to apply"),
        ("maxPods: 1\n---\nmaxPods: 2", "document 2: there is a KubeletConfiguration in f.yaml, document 1 too"),
    ],
)
def test_a_document_that_cannot_be_placed_is_refused(text, words):
    with pytest.raises(BadInput) as refusal:
        parts(text)
    assert words in str(refusal.value)
