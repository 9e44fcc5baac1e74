"""The operations that are stored as custom workflows: a rollback and a certificate report."""

import pytest

from slipway_operator.activities.kubeadm.cluster import ControlPlane
from slipway_operator.activities.kubeadm.models import REPORT_CERTIFICATES, ROLL_BACK, KubeadmOptions, spec_of
from slipway_operator.activities.kubeadm.plan import certificate_report_spec, plan_operation
from slipway_operator.activities.kubeadm.rollback import nodes_asked_for, part_asked_for, rollback_spec
from slipway_operator.activities.kubeadm.steps import KubeadmEnvironment
from slipway_operator.core.errors import BadInput
from slipway_operator.core.versions import Version

OLDER, OLD, NEW = Version(1, 32, 3), Version(1, 33, 5), Version(1, 34, 3)
NODES = [
    {"metadata": {"name": name, "uid": name, "labels": {"kubernetes.io/hostname": host, "pool": name[0]}}}
    for name, host in {"a1": "a1", "a2": "a2", "a3": "a3", "b1": "twin", "b2": "twin"}.items()
]


def test_a_pool_gets_a_group_for_each_version_which_looks_for_the_kubelet_before_it_drains():
    assert nodes_asked_for(NODES, [], "pool=a") == NODES[:3]
    spec = spec_of({"spec": rollback_spec({"a1": OLD, "a2": OLDER, "a3": OLD}, NODES, [NEW])})
    environment = KubeadmEnvironment(KubeadmOptions(purpose=ROLL_BACK), "")
    stages = plan_operation(spec, environment, NODES, ControlPlane({}, NEW)).stages
    assert [(stage.nodes, *(step.title for step in stage.steps[:3])) for stage in stages] == [
        (nodes, f"look for the kept kubelet {version}", "drain", f"put back the kept kubelet {version}")
        for nodes, version in ((["a2"], OLDER), (["a1", "a3"], OLD))
    ]


def test_the_same_command_knows_its_rollback_again_when_some_nodes_are_done():
    def asking(to, **running):
        known = {node["metadata"]["name"]: node for node in NODES}
        status = {name: {"status": {"nodeInfo": {"kubeletVersion": str(now)}}} for name, now in running.items()}
        return {name: (known[name] | status[name], to) for name in running}

    stored = {"spec": rollback_spec({"a1": OLD, "a2": OLD}, NODES, [NEW])}
    assert part_asked_for(stored, asking(OLD, a1=OLD, a2=NEW, a3=OLD)) == {"a1": OLD, "a2": OLD}
    for other in (asking(OLD, a2=NEW), asking(OLDER, a1=OLD, a2=NEW), asking(OLD, a1=OLD, a2=NEW, a3=NEW)):
        assert part_asked_for(stored, other) == {}


def test_a_rollback_is_stored_in_upstreams_spelling():
    (group,) = rollback_spec({"a1": OLD}, NODES, [NEW])["custom"]["workflow"]
    kubelet = {"upgradeKubeletAndKubeactl": {"kubernetesVersion": "v1.33.5", "local": True}}
    assert group["spec"]["template"]["spec"]["commands"] == [{"kubectlDrain": {}}, kubelet, {"kubectlUncordon": {}}]


@pytest.mark.parametrize(
    ("purpose", "action", "non_disruptive"),
    [(REPORT_CERTIFICATES, "read-certificates", True), ("", "check-kubeadm", False)],
)
def test_only_its_purpose_makes_upstreams_preflight_a_certificate_report(purpose, action, non_disruptive):
    spec = certificate_report_spec()
    assert spec["custom"]["workflow"][0]["spec"]["template"]["spec"]["commands"] == [{"preflight": {}}]
    node = {"metadata": {"name": "cp", "uid": "cp", "labels": {"node-role.kubernetes.io/control-plane": ""}}}
    environment = KubeadmEnvironment(KubeadmOptions(purpose=purpose), "")
    (stage,) = plan_operation(spec_of({"spec": spec}), environment, [node, *NODES], ControlPlane({}, NEW)).stages
    assert (stage.nodes, [step.action for step in stage.steps]) == (["cp"], [action])
    assert stage.non_disruptive == non_disruptive


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: nodes_asked_for(NODES, ["a4"], ""), "has no node a4"),
        (lambda: nodes_asked_for(NODES, [], "pool=c"), "no node matches"),
        (lambda: nodes_asked_for(NODES, [], "a b"), "is not a label selector"),
        (lambda: rollback_spec({"b1": OLD}, NODES, [NEW]), "does not single out b1"),
        (lambda: rollback_spec({"a1": Version(1, 30, 0)}, NODES, [NEW]), "skew policy"),
        (lambda: rollback_spec({"a1": NEW}, NODES, [OLD, NEW]), "skew policy"),
    ],
)
def test_what_cannot_work_is_refused(attempt, words):
    with pytest.raises(BadInput, match=words):
        attempt()
