"""A FleetRollout's rules, with no cluster."""

import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from slipway_operator.activities.fleet import soak
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterState, ClusterStatus, Member
from slipway_operator.activities.fleet.plan import choose_clusters, handing_on, manifest_for, overrides_of
from slipway_operator.activities.fleet.promotion import (
    ClusterTask,
    FleetStep,
    Promotion,
    answers_for,
    is_left_out,
    mirrored,
    unreachable,
    validate,
)
from slipway_operator.activities.fleet.status import closing_summary, summary_in
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.errors import BadInput
from slipway_operator.core.health_checks import HealthCheckSpec, PlannedCheck
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import Phase, Question, Summary

NOW = datetime(2030, 1, 1, tzinfo=UTC)
UPGRADE = {"kind": "Operation", "spec": {"upgrade": {"kubernetesVersion": "v1.34.3"}}}
MEMBERS = [Member(name=name, cluster=name, labels={"env": name[:4]}) for name in ("prod-2", "prod-1", "dev")]
DEV = {"name": "dev", "clusters": ["dev"]}
PROD = {"name": "prod", "clusterSelector": {"matchLabels": {"env": "prod"}}}


def fleet(stages, clusters=(), template=UPGRADE, *, uid="u1", begun=("prod",), **controls):
    annotations = {f"slipway.dev/{name.replace('_', '-')}": value for name, value in controls.items()}
    status = {"clusters": [each.wire() for each in clusters], "begunStages": list(begun)}
    spec = {"template": template, "stages": stages}
    return FLEET_ROLLOUT.new("up", uid=uid, annotations=annotations) | {"spec": spec, "status": status}


def prod(name, state=ClusterState.CHECKED, **fields):
    return ClusterStatus(name=name, stage="prod", state=state, **fields)


def promotion(*clusters, pacing=None, **more):
    return Promotion.of(fleet([PROD | (pacing or {})], clusters, **more))


def starters(*clusters, **more):
    now = promotion(*clusters, **more)
    return [each.name for each in clusters if each.state == ClusterState.CHECKED and now.may_start(each.name)]


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ([{"name": "a", "clusters": ["prod1"]}], "stages[0].clusters: prod1 is not a member of this fleet. Did you"),
        ([PROD, {"name": "b", "clusters": ["prod-2"]}], "stages[1].clusters: prod-2 is already in the stage prod"),
        ([{"name": "a", "clusters": ["dev", "dev"]}], "dev is already in the stage a"),
        ([{"name": "a", "clusterSelector": {"matchLabels": {"env": "qa"}}}], "no member matches env=qa"),
        ([DEV | PROD], "give either clusters or a clusterSelector"),
        ([{"name": "a"}], "give either clusters or a clusterSelector"),
        ([DEV, PROD | {"name": "dev"}], "stages[1].name: an earlier stage is called dev too"),
        ([DEV | {"maxConcurrent": 0}], "would let no cluster start"),
        ([DEV | {"soak": "1 day"}], "spec.stages[0].soak"),
        ([DEV | {"aproval": True}], "Did you mean approval?"),
        ([], "spec.stages"),
    ],
)
def test_bad_stages_are_refused_with_the_field(stages, words):
    with pytest.raises(BadInput) as refusal:
        choose_clusters(validate(fleet(stages), exact=True), MEMBERS)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"kind": "Deployment"}, "spec.template.kind"),
        ({"spec": {"upgrade": {"kubernetesVerison": "v1.34.3"}}}, "spec.template.spec.upgrade.kubernetesVerison"),
        ({"kind": "NodeRollout", "spec": {}}, "spec.template.spec: there is nothing to do"),
        ({"options": {"canry": 1}}, "spec.template.options.canry: unknown annotation. Did you mean canary?"),
        ({"options": {"max-unavailable": 0}}, "spec.template.options.max-unavailable: zero"),
        ({"options": {"approve": "x"}}, "spec.template.options.approve: this is not an option"),
        ({"options": {"window": "Sat 01:00-02:00"}}, "each member keeps its own window"),
        ({"kind": "NodeRollout", "spec": {"reboot": "Always", "policy": {"window": ["Sat"]}}}, "its own window"),
    ],
)
def test_a_bad_template_is_refused_with_the_field(change, words):
    with pytest.raises(BadInput) as refusal:
        validate(fleet([DEV], template=UPGRADE | change))
    assert words in str(refusal.value)


def test_clusters_go_in_the_listed_order_or_by_name_and_never_under_two_names():
    spec = validate(fleet([DEV, PROD]))
    assert [each.name for each in choose_clusters(spec, MEMBERS)] == ["dev", "prod-1", "prod-2"]
    with pytest.raises(BadInput, match="dev, prod-3 are one cluster"):
        choose_clusters(spec, [*MEMBERS, MEMBERS[0].but(name="prod-3", cluster="dev")])


def test_a_cluster_that_cannot_start_gives_way_but_one_that_went_silent_keeps_its_place():
    assert starters(prod("a"), prod("b")) == ["a"]
    assert starters(unreachable(prod("a"), "refused", NOW), prod("b"), prod("c")) == ["a", "b"]
    assert starters(prod("a", window_closed=True), prod("b", ClusterState.RUNNING), prod("c")) == []
    silent = unreachable(prod("a", ClusterState.RUNNING), "refused", NOW)
    assert starters(silent, prod("b")) == []
    assert starters(silent, prod("b"), prod("c"), pacing={"maxConcurrent": 2}) == ["b"]


def test_nothing_starts_over_the_budget_in_a_pause_after_a_stop_or_with_a_bad_spec():
    broken = prod("a", ClusterState.RUNNING, failed=True)
    assert starters(broken, prod("b"), pacing={"maxConcurrent": 2}) == []
    assert starters(broken, prod("b"), pacing={"failureBudget": "50%"}) == ["b"]
    for hold in ({"paused": "true"}, {"cancel": "true"}, {"pacing": {"soak": "soon"}}, {"pasued": "true"}):
        assert starters(prod("a"), **hold) == []


@pytest.mark.parametrize("seed", range(25))
def test_no_order_of_events_starts_a_cluster_before_its_time(seed):
    rng = random.Random(seed)
    stages = [{"name": f"s{n}", "clusters": [f"c{n}{m}" for m in range(rng.randint(1, 3))]} for n in range(3)]
    stages = [stage | {"maxConcurrent": rng.randint(1, 2)} for stage in stages]
    widths = {stage["name"]: stage["maxConcurrent"] for stage in stages}
    clusters = [ClusterStatus(name=name, stage=stage["name"]) for stage in stages for name in stage["clusters"]]
    order = [
        ClusterState.PENDING,
        ClusterState.CHECKING,
        ClusterState.CHECKED,
        ClusterState.RUNNING,
        ClusterState.APPLIED,
        ClusterState.SUCCEEDED,
    ]
    begun = []
    while step := (now := Promotion.of(fleet(stages, clusters, begun=begun))).step:
        if step.task == ClusterTask.APPROVAL:
            begun.append(step.stage)
            continue
        able = [each for each in clusters if each.state == ClusterState.CHECKED and now.may_start(each.name)]
        cluster = rng.choice([*able, *(each for each in now.unfinished(step) if each.state != ClusterState.CHECKED)])
        clusters[clusters.index(cluster)] = cluster.but(state=order[order.index(cluster.state) + 1])
        if cluster.state == ClusterState.CHECKED:
            assert cluster.stage in begun and all(order.index(each.state) >= 2 for each in clusters)
            assert all(each.state == ClusterState.SUCCEEDED for each in clusters if each.stage < cluster.stage)
            assert sum(each.state == ClusterState.RUNNING for each in clusters) <= widths[cluster.stage]
    assert closing_summary(now).phase == Phase.SUCCEEDED and now.status.clusters[-1].state == ClusterState.SUCCEEDED


def test_an_approval_holds_for_one_stage_of_one_resource():
    waiting = {"pacing": {"approval": True}, "begun": ()}
    before = promotion(prod("a"), **waiting)
    (question,) = summary_in(before, before.step).questions
    assert not before.may_begin("prod") and not before.may_start("a")
    assert promotion(prod("a"), approve=question.token, **waiting).may_begin("prod")
    assert not promotion(prod("a"), approve=question.token, uid="u2", **waiting).may_begin("prod")
    assert not promotion(prod("a"), retry=question.token, **waiting).may_begin("prod")


def member_resource(*tokens, node="worker-1"):
    questions = [Question(answer="retry", token=token, node=node) for token in tokens]
    message = "worker-1: it broke.\nFix the cause, then run: slipway retry operation/up-1"
    message += "\nOr, to give up, run: slipway cancel operation/up-1"
    summary = Summary(phase=Phase.FAILED, message=message, questions=questions, workflow_id="operation/-/up-1/m1")
    return OPERATION.new("up-1", uid="m1", annotations=summary.patch()["metadata"]["annotations"])


def test_an_answer_reaches_only_the_failure_that_it_was_given_to():
    first = member_resource("t1", "t2")
    cluster = prod("a", ClusterState.RUNNING)
    cluster = mirrored(promotion(cluster), cluster, Ref.to(OPERATION, first), first)
    shown = summary_in(promotion(cluster), FleetStep(task=ClusterTask.ROLL_OUT, stage="prod"))
    assert shown.phase == Phase.FAILED and shown.message.startswith("a: worker-1: it broke.\n0 of 1 cluster done")
    token = shown.questions[0].token

    retried = promotion(cluster, retry=token)
    assert answers_for(retried, cluster, first) == {"slipway.dev/retry": "t1,t2"}
    assert answers_for(retried, cluster, member_resource("t3")) == {}
    assert summary_in(retried, retried.step).phase == Phase.RUNNING
    assert answers_for(promotion(cluster, skip=token), cluster, first) == {"slipway.dev/skip": "t1,t2"}
    leaving = promotion(cluster, skip_cluster=token)
    assert is_left_out(leaving, cluster, first) and not answers_for(leaving, cluster, first)


def test_only_a_lasting_outage_is_a_question():
    brief = unreachable(prod("a", ClusterState.RUNNING), "refused", NOW)
    lasting = unreachable(brief, "timed out", NOW + timedelta(minutes=3))
    for cluster, questions in ((brief, 0), (lasting, 1)):
        summary = summary_in(promotion(cluster), FleetStep(task=ClusterTask.ROLL_OUT, stage="prod"))
        assert (summary.phase, len(summary.questions)) == (Phase.RUNNING, questions)
        assert "a: unreachable since Tue 00:00 UTC" in summary.message


def test_only_what_changed_in_the_hub_is_passed_on():
    ref = Ref.to(FLEET_ROLLOUT, fleet([DEV]))
    spec = validate(fleet([DEV]))
    resource = manifest_for(ref, "x", spec.template, {"soak": "1m", "gates": "node"}, check=False)
    changes = handing_on(resource, {"soak": "1m", "window": "Sat 01:00-02:00"}, paused=True)
    assert json.loads(changes.pop("fleet.slipway.dev/options")).keys() == {"soak", "window", "paused"}
    assert changes == {"slipway.dev/gates": None, "slipway.dev/window": "Sat 01:00-02:00", "slipway.dev/paused": "true"}


def test_a_soak_holds_only_new_trouble_on_lasting_nodes_against_the_change():
    def node(ready="True", since="T1", born="T0", pressure="False", taints=()):
        conditions = [{"type": "Ready", "status": ready, "lastTransitionTime": since}]
        conditions.append({"type": "DiskPressure", "status": pressure})
        spec = {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]}
        return {
            "metadata": {"name": "n", "creationTimestamp": born},
            "spec": spec,
            "status": {"conditions": conditions},
        }

    def faults(now, before=None):
        return list(soak.faults(now, soak.ailments(before or node()), "T2"))

    assert faults(node()) == faults(node(taints=["dedicated"])) == []
    assert faults(node("Unknown", "T3")) == ["n is not Ready"]
    assert faults(node(since="T3")) == ["n was not Ready for a while, until T3"]
    assert faults(node(pressure="True")) == ["n has the condition DiskPressure=True"]
    assert faults(node("False"), before=node("False")) == faults(node(since="T3"), before=node("False")) == []
    assert faults(node("False", "T3", born="T3")) == faults(node("False", taints=["karpenter.sh/disrupted"])) == []


def test_the_templates_overrides_waive_a_health_check_for_one_node_or_for_all():
    spec = validate(fleet([DEV]))
    overrides = overrides_of(spec.template.but(options={"override": "health/ceph/worker-1,health/dns"}))
    judged = HealthCheckSpec(target={"apiVersion": "v1", "resource": "pods"}, expression="true")
    waived = {
        (name, node)
        for name in ("ceph", "dns", "other")
        for node in ("worker-1", "worker-2")
        if PlannedCheck(name=name, spec=judged).is_overridden(node, overrides)
    }
    assert waived == {("ceph", "worker-1"), ("dns", "worker-1"), ("dns", "worker-2")}
