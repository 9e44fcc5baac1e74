"""Expressions, the examples and the shape of a HealthCheck, without a cluster."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from slipway_operator.activities.rollout.health.health_checks import TOO_COSTLY, faults_of
from slipway_operator.activities.rollout.node.lifecycle import _is_undisturbed
from slipway_operator.core.errors import BadInput
from slipway_operator.core.health_checks import HEALTH_CHECK, MOST_CHECKS, READER_LABEL, checks_for
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.objects import digest
from slipway_operator.core.plan import Plan, Stage
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import NodeProgress
from slipway_operator.core.steps import ApiStep, Drain, OnNode

ROOT = Path(__file__).parents[2]
FALSE = "is false"


def example(name):
    check, role = yaml.safe_load_all((ROOT / "examples/health-checks" / f"{name}.yaml").read_text())
    (planned,) = checks_for([check], {"n": {}})
    target = planned.spec.target
    verb = "get" if target.name else "list"
    assert role["rules"] == [{"apiGroups": [target.kind.group], "resources": [target.resource], "verbs": [verb]}]
    assert role["metadata"]["labels"] == {READER_LABEL: "true"}
    return planned.spec.expression


async def assert_verdicts(expression, *cases):
    assert await faults_of(expression, [obj for obj, _ in cases]) == [fault for _, fault in cases]


async def test_rook_ceph():
    def cluster(health, age=40, **details):
        checked = f"{datetime.now(UTC) - timedelta(seconds=age):%Y-%m-%dT%H:%M:%SZ}"
        ceph = {"health": health, "lastChecked": checked, "capacity": {"bytesTotal": 3 * 2**40}}
        return {
            "status": {"phase": "Ready", "state": "Created", "ceph": ceph | ({"details": details} if details else {})}
        }

    def warning(message):
        return {"severity": "HEALTH_WARN", "message": message}

    noout = warning("noout flag(s) set")
    await assert_verdicts(
        example("rook-ceph"),
        (cluster("HEALTH_WARN", OSDMAP_FLAGS=noout), ""),
        (cluster("HEALTH_WARN", OSDMAP_FLAGS=warning("pauserd,pausewr,noout flag(s) set")), FALSE),
        (cluster("HEALTH_OK"), ""),
        (cluster("HEALTH_WARN", OSDMAP_FLAGS=noout, OSD_DOWN=warning("1 osds down")), FALSE),
        (cluster("HEALTH_ERR"), FALSE),
        (cluster("HEALTH_OK", age=600), FALSE),
        ({"status": {"phase": "Progressing", "state": "Creating"}}, "finds no field ceph"),
    )


async def test_longhorn():
    def volume(state, robustness):
        status = {"state": state, "robustness": robustness, "actualSize": 2**33, "conditions": None}
        return {"spec": {"size": "10737418240", "numberOfReplicas": 3}, "status": status}

    await assert_verdicts(
        example("longhorn"),
        (volume("attached", "healthy"), ""),
        (volume("detached", "unknown"), ""),
        (volume("attached", "degraded"), FALSE),
        (volume("attached", "unknown"), FALSE),
        (volume("attaching", "unknown"), FALSE),
        (volume("detached", "faulted"), FALSE),
        (volume("", ""), FALSE),
    )


async def test_cloudnative_pg():
    def cluster(phase="Cluster in healthy state", ready=3, target="db-1"):
        status = {"phase": phase, "instances": 3, "currentPrimary": "db-1", "targetPrimary": target}
        return {"spec": {"instances": 3}, "status": status | ({"readyInstances": ready} if ready else {})}

    await assert_verdicts(
        example("cloudnative-pg"),
        (cluster(), ""),
        (cluster(ready=2), FALSE),
        (cluster(ready=0), FALSE),
        (cluster(target="db-2"), FALSE),
        (cluster("Applying configuration"), FALSE),
        ({"spec": {"instances": 3}}, "finds no field status"),
    )


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("object.status ==", "1:17: Syntax error"),
        ("self.status.ready", "undeclared reference to 'self"),
        ("size(nodeName)", "gives int, and should give true or false"),
        ("(" * 100 + "true" + ")" * 100, "recursion limit"),
    ],
)
async def test_an_expression_that_can_never_hold_is_refused(expression, words):
    with pytest.raises(BadInput, match=words):
        await faults_of(expression, [])


@pytest.mark.parametrize(
    "expression", ["object.word", "object[object.word]", "int(object.word) > 0", "''.matches(object.word + '(')"]
)
async def test_what_is_not_true_blocks_and_never_quotes_the_object(expression):
    faults = await faults_of(expression, [{"word": "private"}, {"word": "private", "huge": 2**70}])
    assert all(faults)
    assert "private" not in "".join(faults)


async def test_a_costly_expression_is_stopped_and_the_next_one_is_answered():
    numbers = [{"all": list(range(200))}]
    assert await faults_of("object.all.all(a, object.all.all(b, true))", numbers) == ["takes too many iterations"]
    growing = "[nodeName]" + ".map(s, s + s + s + s + s + s + s + s)" * 12 + "[0].matches('x$')"
    assert await faults_of(growing, [{}], "worker-1") == [TOO_COSTLY]
    assert await faults_of("nodeName == 'worker-1'", [{}], "worker-1") == [""]


def check(name="c", *, expression="true", nodes=None, **target):
    spec = {"target": {"apiVersion": "v1", "resource": "pods"} | target, "expression": expression}
    return HEALTH_CHECK.new(name) | {"spec": spec | {"nodeSelector": {"matchLabels": nodes or {}}}}


@pytest.mark.parametrize(
    ("checks", "words"),
    [
        ([check(resource="secrets")], "healthcheck/c: spec.target: a HealthCheck may not read Secrets"),
        ([check(resource="Pod")], "spec.target.resource"),
        ([check(resource="pods/log")], "spec.target.resource"),
        ([check(apiVersion="v1/secrets/..")], "spec.target.apiVersion"),
        ([check(namespace="..")], "spec.target.namespace"),
        ([check(expression="true || " * 600 + "true")], "spec.expression: String should have at most 4096"),
        ([check(str(number)) for number in range(MOST_CHECKS + 1)], "the limit is 20"),
    ],
)
def test_a_bad_check_is_refused_by_its_field(checks, words):
    with pytest.raises(BadInput, match=words):
        checks_for(checks, {"n": {}})


def test_a_check_guards_only_the_nodes_that_it_selects():
    checks = [check("all"), check("none", nodes={"disk": "tape"}), check("some", nodes={"disk": "ssd"})]
    planned = checks_for(checks, {"a": {"disk": "ssd"}, "b": {}})
    assert [(each.name, each.guards("a"), each.guards("b")) for each in planned] == [
        ("all", True, True),
        ("some", True, False),
    ]


def test_an_approval_does_not_hold_for_a_plan_with_other_checks():
    plan = Plan(goal="", nodes={}, stages=[], owner=Ref(kind=NODE, name="n"), signature="s", policy=Policy())
    others = [plan.but(health_checks=checks_for([check(expression=text)], {"n": {}})) for text in ("true", "false")]
    assert plan.id == digest(["s", []], 8)
    assert len({each.id for each in (plan, *others)}) == 3


@pytest.mark.parametrize(
    ("standing", "checked"),
    [
        ({"holding": False}, True),
        ({"state": "paused", "step": 1}, True),
        ({"state": "paused", "step": 2}, False),
        ({"state": "running", "step": 1}, False),
        ({"state": "waiting", "step": 1, "attempt": 2}, False),
    ],
)
def test_a_node_is_checked_again_after_a_pause_unless_it_is_half_done(standing, checked):
    steps = [ApiStep(name="look", title="look"), Drain(), OnNode(title="patch", action="run-command")]
    progress = NodeProgress(node="n", stage="s", titles=[], **{"holding": True} | standing)
    assert _is_undisturbed(Stage(name="s", steps=steps, waves=[]), progress) == checked
