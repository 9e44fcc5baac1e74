import pytest

from slipway_operator.activities.kubeadm.addon_edits import adopting
from slipway_operator.activities.kubeadm.addons import Addon
from slipway_operator.activities.reconfigure.actions import Configuration
from slipway_operator.activities.reconfigure.edits import Offer, shared_by, with_offers
from slipway_operator.activities.reconfigure.models import spec_of
from slipway_operator.agent import adopted
from slipway_operator.agent.work import ActionFailed
from slipway_operator.core.errors import BadInput
from slipway_operator.core.objects import patched
from slipway_operator.core.secrecy import may_be_secret
from slipway_operator.core.versions import Version


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("--initial-cluster-token", ["abc"], True),
        ("--auth-token", ["jwt,priv-key=/k"], True),
        ("--webhook", ["https://me:pw@example.com"], True),
        ("--webhook", ["https://example.com/?t=1"], True),
        ("--webhook", ["https://example.com/hooks/T0a1B2c3D4e5F6g7H8"], True),
        ("--anything", ["$(TOKEN)"], True),
        ("--pin-password", ["1234"], True),
        ("staticPodURLHeader", {"X-Anything": ["abc"]}, True),
        ("--token-auth-file", ["/etc/kubernetes/tokens.csv"], False),
        ("--service-account-max-token-expiration", ["24h"], False),
        ("--oidc-issuer-url", ["https://login.example.com/realms/prod"], False),
        ("--tls-cipher-suites", ["TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"], False),
        ("--feature-gates", ["ExternalToken=true"], False),
        ("evictionHard", {"memory.available": "5%"}, False),
    ],
)
def test_which_values_stay_on_their_node(name, value, is_secret):
    assert may_be_secret(name, value) == is_secret


def flag(name, *values):
    return Offer(component="etcd", name=f"--{name}", field="etcd.local.extraArgs", value=list(values) or None)


def test_only_what_every_node_offers_is_shared_and_never_a_lone_nodes_address():
    common, metrics = flag("a", "1"), flag("listen-metrics-urls", "http://192.0.2.7:2381")
    assert shared_by([[common, flag("b", "1")], [flag("b", "2"), common]], []) == [common]
    assert shared_by([[common], []], []) == []
    assert shared_by([[common, metrics]], ["cp-1", "192.0.2.7"]) == [common]


def test_flags_go_into_the_map_of_a_v1beta3_configuration():
    old = {"apiVersion": "kubeadm.k8s.io/v1beta3", "etcd": {"local": {"extraArgs": {"a": "0", "b": "0", "c": "0"}}}}
    new = with_offers(Configuration(cluster=old), [flag("a", "1"), flag("b")])
    assert new.cluster["etcd"] == {"local": {"extraArgs": {"a": "1", "c": "0"}}}


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"adoptEdits": True, "kubeletConfiguration": {"maxPods": 9}}, "spec.adoptEdits"),
        ({"dropEdits": ["cp-1"]}, "spec.dropEdits"),
        ({"dropEdits": ["cp-1/apiserver/--v"]}, "spec.dropEdits"),
        ({"dropEdits": [""]}, "spec.dropEdits"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused(spec, field):
    with pytest.raises(BadInput, match=field):
        spec_of({"spec": spec})


def test_patches_that_an_editor_saved_are_read_and_a_damaged_one_is_not_quoted():
    documents = [adopted.Document("kubelet", adopted.MERGE, name, None, {name: "y"}) for name in "ab"]
    ((name, text),) = adopted.files_of(documents).items()
    assert adopted.documents_in({name: "---\n# Ours\n" + text.replace("\n", " \r\n")}) == documents
    with pytest.raises(ActionFailed, match="Delete that file") as caught:
        adopted.documents_in({name: text + '{"hunter2'})
    assert "hunter2" not in str(caught.value)


def addon(name, workload):
    return Addon(name, workload, has_config_map=True, settings={}, skipped=False)


def test_an_addons_edits_are_adopted_unless_they_may_be_secret_or_kubeadm_takes_no_patch():
    container = {"name": "coredns", "image": "coredns:v9", "env": [{"name": "A", "value": "hunter2"}]}
    pod = {"tolerations": [{"key": "edge"}], "containers": [container]}
    fields = {"f:tolerations": {}, "f:containers": {'k:{"name":"coredns"}': {"f:image": {}, "f:env": {}}}}
    written = [{"manager": "kubectl-edit", "fieldsV1": {"f:spec": {"f:template": {"f:spec": fields}}}}]
    workload = {"metadata": {"managedFields": written}, "spec": {"template": {"spec": pod}}}
    assert addon("kube-proxy", workload).adoptable == []
    (refusal,) = addon("coredns", workload).refuse_adoption()
    assert "reset env in" in refusal.text

    coredns = addon("coredns", patched(workload, adopting(addon("coredns", workload).adoptable)))
    (patch,) = coredns.adopted_patches.values()
    assert "edge" in patch and "hunter2" not in patch and "v9" not in patch
    for minor, lost in ((30, "env, tolerations"), (31, "env")):
        (finding,) = coredns.check([Version(1, minor, 1)], {})
        assert f"reset {lost} in" in finding.text
