"""What a snapshot means, without a cluster."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.activities.node_observability.models import (
    CONFIG_NAME,
    FINALIZER,
    INHERITED,
    POOL_NAME,
    PROFILING,
    Pool,
    PoolNode,
    crd,
    pausing,
    pool_of,
    validate,
)
from slipway_operator.activities.node_observability.plan import Goal, Snapshot
from slipway_operator.activities.node_observability.status import Reason, assess
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import OWNER_UID
from tests.support import upstream
from tests.support.crds import assert_matches_upstream

OURS = "rendered-nodeobservability-1a"
WORKERS = "rendered-worker-2b"
NOW = datetime(2030, 1, 1, tzinfo=UTC)


def resource(name="a", *, on=True, created="2030", **metadata):
    head = PROFILING.new(name, uid=f"uid-{name}", generation=1, creationTimestamp=created, **metadata)
    return head | {"spec": {"nodeSelector": {}, "debug": {"enableCrioProfiling": on}}}


def node(name, *roles, current=OURS, desired=None, state="Done", **more):
    labels = {f"node-role.kubernetes.io/{role}": "" for role in roles}
    return PoolNode(name, labels, current, desired or current, state, **more)


def pool(name, size=0, *, source=CONFIG_NAME, maker="uid-a", spec=(), **status):
    config = {"name": OURS if name == POOL_NAME else f"rendered-{name}-2b", "source": [{"name": source}]}
    counts = dict.fromkeys(("machineCount", "updatedMachineCount", "readyMachineCount"), size)
    done = {"observedGeneration": 2, "configuration": config, "conditions": [{"type": "Updated", "status": "True"}]}
    selector = {"matchLabels": {f"node-role.kubernetes.io/{name}": ""}}
    return Pool(
        {
            "metadata": {"name": name, "generation": 2, "labels": {OWNER_UID: maker} if maker else {}},
            "spec": {"configuration": config, "nodeSelector": selector, **dict(spec)},
            "status": counts | done | status,
        }
    )


def snapshot(owner, nodes, *pools, others=()):
    by_name = {each.name: each for each in (pool("worker"), *pools)}
    configs = {OURS: {}} | ({CONFIG_NAME: by_name[POOL_NAME].obj} if POOL_NAME in by_name else {})
    return Snapshot(Ref.to(PROFILING, owner), [owner, *others], nodes, by_name, configs)


PROFILED = node("n", "worker", POOL_NAME)
PAUSED = {"paused": True}


def test_the_crd_matches_upstream():
    assert_matches_upstream(crd(), next(upstream("node-observability", "crds").glob("*.yaml")))


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"spec": {}}, "spec.nodeSelector: this field is required"),
        ({"metadata": {"annotations": {"slipway.dev/stall-timeout": "soon"}}}, "stall-timeout: 'soon' is not a dur"),
        ({"metadata": {"annotations": {"slipway.dev/stall-timeot": "1m"}}}, "Did you mean slipway.dev/stall-timeout"),
    ],
)
def test_bad_input_names_the_field_and_never_blocks_a_deletion(change, advice):
    bad = resource()
    bad |= change | {"metadata": bad["metadata"] | change.get("metadata", {})}
    with pytest.raises(BadInput, match=advice):
        validate(bad)
    assert advice in assess(snapshot(bad, [])).message
    bad["metadata"]["deletionTimestamp"] = "2031"
    assert assess(snapshot(bad, [])).reason == Reason.DISABLED


def test_a_refused_edit_does_not_claim_that_profiling_is_off():
    owner = resource()
    owner |= assess(snapshot(owner, [PROFILED], pool(POOL_NAME, 1))).status_patch(owner, NOW)
    owner["metadata"]["annotations"] = {"slipway.dev/stall-timeout": "soon"}
    conditions = assess(snapshot(owner, [PROFILED], pool(POOL_NAME, 1))).status_patch(owner, NOW)["status"][
        "conditions"
    ]
    assert {each["type"]: each["reason"] for each in conditions} == {"DebugEnabled": "Enabled", "Ready": "Invalid"}


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        (["worker"], "worker"),
        (["worker", "infra"], "infra"),
        (["worker", "master", "infra"], "master"),
        (["worker", "infra", "gpu"], ""),
        ([], ""),
    ],
)
def test_a_node_belongs_to_one_pool_at_most(roles, expected):
    selects_nothing = Pool({"metadata": {"name": "empty"}, "spec": {"nodeSelector": {}}})
    assert pool_of(node("n", *roles), [*map(pool, ("worker", "master", "infra", "gpu")), selects_nothing]) == expected


@pytest.mark.parametrize(
    ("member", "ours"),
    [
        (PROFILED, pool(POOL_NAME, 0)),
        (PROFILED, pool(POOL_NAME, 1, observedGeneration=1)),
        (PROFILED, pool(POOL_NAME, 1, readyMachineCount=0)),
        (PROFILED, pool(POOL_NAME, 1, degradedMachineCount=1)),
        (PROFILED, pool(POOL_NAME, 1, configuration={"name": "rendered-nodeobservability-00"})),
        (PROFILED, pool(POOL_NAME, 1, conditions=[])),
        (PROFILED, pool(POOL_NAME, 1, source="00-worker")),
        (node("n", "worker", POOL_NAME, current=WORKERS), pool(POOL_NAME, 1)),
        (node("n", "worker", POOL_NAME, desired=WORKERS), pool(POOL_NAME, 1)),
        (node("n", "worker", POOL_NAME, state="Working"), pool(POOL_NAME, 1)),
        (node("n", "worker", POOL_NAME, ready=False), pool(POOL_NAME, 1)),
    ],
)
def test_one_stale_fact_is_enough_not_to_be_ready(member, ours):
    assert assess(snapshot(resource(), [PROFILED], pool(POOL_NAME, 1))).reason == Reason.READY
    assert assess(snapshot(resource(), [member], ours)).reason == Reason.PROGRESSING


def test_a_pool_that_cannot_render_says_why():
    conditions = [{"type": "RenderDegraded", "status": "True", "message": "bad Ignition"}]
    report = assess(snapshot(resource(), [PROFILED], pool(POOL_NAME, 1, conditions=conditions)))
    assert report.reason == Reason.FAILED
    assert report.problems == ["MachineConfigPool nodeobservability cannot render its config: bad Ignition"]


@pytest.mark.parametrize("owner", [resource(on=False), resource(deletionTimestamp="2031")])
def test_an_empty_pool_counts_only_once_the_operator_has_seen_it_paused(owner):
    back = [node("n", "worker", current=WORKERS)]
    unpaused = snapshot(owner, back, pool(POOL_NAME))
    assert (assess(unpaused).final, unpaused.pause_patch) == (False, pausing(True))
    assert not assess(snapshot(owner, back, pool(POOL_NAME, spec=PAUSED, observedGeneration=1))).final
    assert assess(snapshot(owner, back, pool(POOL_NAME, spec=PAUSED))).reason == Reason.DISABLED
    turned = [node("n", "worker", current=WORKERS, state="Working")]
    assert assess(snapshot(owner, turned, pool(POOL_NAME, spec=PAUSED))).waiting_for == "n (updating)"


@pytest.mark.parametrize("trouble", [{"hindrance": "cordoned"}, {"hindrance": "DiskPressure"}, {"ready": False}])
def test_an_unavailable_worker_is_named_only_while_it_keeps_a_node_from_coming_back(trouble):
    def waits_for(*nodes, most=1):
        other = node("other", "worker", current=WORKERS, **trouble)
        pools = pool("worker", spec={"maxUnavailable": most}), pool(POOL_NAME, spec=PAUSED)
        return assess(snapshot(resource(on=False), [other, *nodes], *pools)).waiting_for

    leaving = node("n", "worker")
    assert waits_for(leaving).startswith("other (")
    assert waits_for(leaving, most="50%").startswith("other (")
    assert waits_for(leaving, most=2) == waits_for(leaving, most="100%") == "n"
    assert waits_for() == ""


def test_a_cordon_on_a_node_that_profiles_changes_nothing():
    ours = pool(POOL_NAME, 1, readyMachineCount=0, conditions=[])
    assert assess(snapshot(resource(), [replace(PROFILED, hindrance="cordoned")], ours)).reason == Reason.READY


@pytest.mark.parametrize("spec", [{"nodeSelector": {}, "debug": {"enableCrioProfiling": True}}, {}])
def test_the_pool_follows_the_workers_pause_even_while_the_spec_is_refused_and_keeps_a_persons_pause(spec):
    def patch(ours, **workers):
        return snapshot(resource() | {"spec": spec}, [PROFILED], ours, pool("worker", spec=workers)).pause_patch

    ours = pool(POOL_NAME, 1, spec=PAUSED)
    assert patch(pool(POOL_NAME, 1), paused=True) == pausing(True)
    assert patch(pool(POOL_NAME, 1, maker=""), paused=True) == patch(ours, paused=True) == patch(ours) == {}
    ours.obj["metadata"] |= pausing(True)["metadata"]
    assert (patch(ours, paused=True), patch(ours)) == ({}, pausing(False))


def test_the_names_belong_to_whoever_made_the_pool_and_else_to_the_first():
    old = resource("b", created="2029")
    new = resource("a")
    assert (snapshot(old, [], others=[new]).goal, snapshot(new, [], others=[old]).goal) == (Goal.ENABLE, Goal.REFUSE)
    assert snapshot(new, [], pool(POOL_NAME), others=[old]).goal == Goal.ENABLE
    assert snapshot(resource(finalizers=[FINALIZER]), [], others=[old]).goal == Goal.ENABLE
    leaving = snapshot(resource("b", deletionTimestamp="2031"), [PROFILED], pool(POOL_NAME), others=[new])
    assert (leaving.goal, leaving.mislabelled) == (Goal.LEAVE, [])


def test_a_pool_is_adopted_from_a_resource_that_is_gone_but_never_from_a_person():
    assert snapshot(resource(), [PROFILED], pool(POOL_NAME, maker="uid-gone")).needs_pool
    assert "will not take it over" in snapshot(resource(), [PROFILED], pool(POOL_NAME, maker="")).refusal
    assert snapshot(resource(deletionTimestamp="2031"), [], pool(POOL_NAME, maker="")).goal == Goal.LEAVE


@pytest.mark.parametrize(
    ("condition", "updated", "degraded", "done"),
    [
        ("Updating", 2, 0, False),
        ("Degraded", 2, 1, False),
        ("random-condition", 2, 1, False),
        ("Updated", 2, 0, False),
        ("Updated", 3, 0, True),
    ],
)
def test_the_pools_of_upstreams_own_tests(condition, updated, degraded, done):
    counts = {"updatedMachineCount": updated, "readyMachineCount": updated, "degradedMachineCount": degraded}
    awaited = pool(POOL_NAME, 3, conditions=[{"type": condition, "status": "True"}], **counts)
    seen = snapshot(resource(), [node(name, "worker", POOL_NAME) for name in "abc"], awaited)
    assert assess(seen).reason == (Reason.READY if done else Reason.PROGRESSING)


def test_a_pool_that_is_missing_is_made_and_not_reported_ready():
    seen = snapshot(resource(), [PROFILED])
    assert (seen.needs_pool, assess(seen).reason) == (True, Reason.PROGRESSING)


def test_nothing_is_made_or_labelled_where_openshift_has_profiling_on():
    seen = replace(snapshot(resource(), [node("n", "worker", current=WORKERS)]), built_in=True)
    assert (seen.has_work, assess(seen).waiting_for) == (False, "n")
    assert assess(replace(seen, with_setting=frozenset([WORKERS]))).reason == Reason.READY


def test_upstreams_labels_stay_until_the_spec_changes():
    nodes = [PROFILED, node("m", "master", POOL_NAME, current="rendered-master-2b")]
    owner = resource() | {"status": {"conditions": [{"type": "Ready", "reason": "Ready"}]}}
    owner["spec"]["nodeSelector"] = {"matches": "nothing"}

    def seen():
        return snapshot(owner, nodes, pool(POOL_NAME, 1), pool("master"))

    assert (seen().mislabelled, seen().inherited, assess(seen()).reason) == ([], "1", Reason.READY)
    owner["metadata"]["labels"] = {INHERITED: "1"}
    owner |= assess(seen()).status_patch(owner, NOW)
    assert seen().mislabelled == []
    owner["metadata"]["generation"] = 2
    assert seen().mislabelled == ["m", "n"]


configs = st.sampled_from([OURS, WORKERS, "rendered-nodeobservability-00", "rendered-nodeobservability-x-1a"])
states = st.tuples(
    st.sets(st.sampled_from(["worker", "infra", "master"])), configs, configs, st.sampled_from(["Done", "Degraded"])
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(states, max_size=3), st.integers(0, 3), st.booleans())
def test_deletion_never_goes_ahead_while_a_node_names_a_config_of_the_pool(drawn, workers, seen_back):
    nodes = [node(f"n{i}", *roles, current=c, desired=d, state=s) for i, (roles, c, d, s) in enumerate(drawn)]
    owner = resource(deletionTimestamp="2031")
    owner["status"] = {"conditions": [{"type": "Ready", "reason": "Disabled"}] if seen_back else []}
    pools = pool("worker", workers), pool("infra"), pool("master"), pool(POOL_NAME, spec=PAUSED)
    report = assess(snapshot(owner, nodes, *pools))
    in_use = any({each.current, each.desired} & {OURS, "rendered-nodeobservability-00"} for each in nodes)
    assert report.final == (not in_use)
    assert report == assess(snapshot(owner, nodes[::-1], *pools))
    assert report.status_patch(owner | report.status_patch(owner, NOW), NOW + timedelta(hours=1)) == {}
