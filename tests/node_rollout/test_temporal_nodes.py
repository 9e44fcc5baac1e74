"""Rollouts in a cluster that has Temporal's pods. The lab's own Temporal stays outside: these only wear its labels."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.rollout.plan.placement import may_run_on
from slipway_operator.activities.rollout.plan.stranded_pods import with_carriers_last
from slipway_operator.core.kinds import NODE
from slipway_operator.core.plan import CANARY, Stage, arrange
from slipway_operator.core.policy import Policy
from tests.support import wait_until
from tests.support.node_rollouts import WORKERS, echo, node_rollout

DATABASE = """
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  claimRef: {namespace: default, name: data}
  local: {path: /mnt/data}
  nodeAffinity:
    required:
      nodeSelectorTerms: [matchExpressions: [{key: disk, operator: Exists}]]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data, annotations: {pv.kubernetes.io/bind-completed: "yes"}}
spec: {volumeName: disk, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
"""


def deploy(lab, name, **pod):
    labels = {"app.kubernetes.io/name": name}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": name, "image": name}], **pod}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    lab.apply({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
    wait_until(lambda: lab.get("Deployment", name)["status"]["readyReplicas"])


def test_a_pinned_database_is_refused_and_one_that_can_move_goes_last(make_lab):
    lab = make_lab(workers=2)
    lab.kubectl("label", "node", "worker-1", "disk=1", "server=1")
    lab.apply(DATABASE)
    deploy(lab, "temporal", nodeSelector={"server": "1"})
    deploy(lab, "postgresql", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}])
    lab.kubectl("label", "node", "worker-2", "server=1")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("patch")], policy={"maxUnavailable": 2})
    assert "Pod default/postgresql-" in job.until("Failed", "Draining worker-1 would leave Temporal nowhere").message
    assert not lab.timeline("cordon")

    lab.kubectl("label", "node", "worker-2", "disk=1")
    job.answer("retry")
    job.until("Succeeded")
    story = [(each.event, each.node) for each in lab.timeline("cordon", "uncordon")]
    assert story[-4:] == [(event, f"worker-{n}") for n in (2, 1) for event in ("cordon", "uncordon")]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.sampled_from("ab")), min_size=1), st.integers(0, 3))
def test_reordering_keeps_every_node_and_the_canary_wave(shapes, canary):
    nodes = [
        NODE.new(f"n{i}", labels={"zone": zone, **({"node-role.kubernetes.io/control-plane": ""} if master else {})})
        for i, (master, _, zone) in enumerate(shapes)
    ]
    carriers = {f"n{i}" for i, (_, carries, _) in enumerate(shapes) if carries}
    policy = Policy(canary=canary, one_zone_at_a_time=True, zone_label="zone")
    before = Stage(name="s", steps=[], waves=arrange(nodes, policy))
    after = with_carriers_last(before, carriers, [])

    assert sorted(after.nodes) == sorted(before.nodes)
    assert any(wave.name == CANARY for wave in after.waves) == any(wave.name == CANARY for wave in before.waves)
    assert all(wave.serial for wave in after.waves if carriers & set(wave.nodes))
    late = [node in carriers for node in after.nodes[sum(master for master, _, _ in shapes) :]]
    assert late == sorted(late)


def requiring(operator, *values):
    terms = [{"matchExpressions": [{"key": "cores", "operator": operator, "values": list(values)}]}]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


@pytest.mark.parametrize(
    ("spec", "fits"),
    [
        ({}, True),
        ({"tolerations": []}, False),
        ({"tolerations": [{"key": "pool", "value": "web"}]}, False),
        ({"tolerations": [{"key": "pool", "value": "db", "effect": "NoSchedule"}]}, True),
        ({"nodeSelector": {"cores": "2"}}, False),
        ({"affinity": requiring("Gt", "4")}, True),
        ({"affinity": requiring("Lt", "4")}, False),
        ({"affinity": requiring("NotIn", "8")}, False),
        ({"affinity": requiring("DoesNotExist")}, False),
    ],
)
def test_where_a_pod_may_run(spec, fits):
    taints = [{"key": "pool", "value": "db", "effect": "NoSchedule"}]
    node = NODE.new("n", labels={"cores": "8"}) | {"spec": {"taints": taints}}
    assert may_run_on({"spec": {"tolerations": [{"operator": "Exists"}]} | spec}, node, []) == fits
