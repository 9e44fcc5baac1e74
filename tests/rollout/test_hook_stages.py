"""A hook that runs once is two stages of the plan. These are the rules for their order, gates and counts."""

import pytest

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import Ref
from slipway_operator.core.overview import overview_of
from slipway_operator.core.plan import Outline, Plan
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Decision, NodeState, State
from slipway_operator.core.schedule import StartNodes, Wait, WaveRef, WaveState, decide
from tests.workflows.stand_ins import once_hook, stage

PLAN = Plan(
    goal="Patch",
    nodes={},
    stages=[stage("one", workers=["a"]), stage("two", workers=["a", "b"])],
    once=[
        once_hook("outer", "before", "after", "undo"),
        once_hook("inner", "before", "after", stage=1),
        once_hook("report", "after"),
    ],
    owner=Ref(kind=NODE_ROLLOUT, name="job", uid="1"),
    signature="",
    policy=Policy(),
    format=2,
)
OUTLINE = Outline.of(PLAN)
AFTERS = ["hook-report-after", "hook-inner-after", "hook-outer-after"]
STARTS = StartNodes({"a": None})


def order(begun=None, plan=PLAN):
    return [plan.stage(index).name for index in Outline.of(plan).order(begun)]


def state_of(name, node_state=State.WAITING, **controls):
    index = next(index for index in OUTLINE.order() if OUTLINE.stage(index).name == name)
    nodes = {"a": NodeState(node="a", state=node_state)}
    return WaveState(WaveRef(PLAN.owner, OUTLINE, index, 0), Controls(**controls), nodes)


def test_each_before_comes_just_ahead_of_its_stage_and_the_afters_come_last_in_reverse():
    assert order() == ["hook-outer-before", "one", "hook-inner-before", "two", *AFTERS]


def test_adoption_passes_over_the_before_of_a_stage_that_has_begun():
    assert order(begun=0) == ["one", "hook-inner-before", "two", *AFTERS]
    assert order(begun=1) == ["two", *AFTERS]


def test_a_dry_run_has_no_hook_stages():
    assert order(plan=PLAN.but(dry_run=True)) == ["one", "two"]


def test_a_before_opens_its_hook_with_the_undo_and_the_after_closes_it():
    marks = {each.name: each.steps[0].hook for each in PLAN.hook_stages}
    assert [command["name"] for command in marks["hook-outer-before"].undo] == ["undo"]
    assert (marks["hook-outer-before"].closes, marks["hook-outer-after"].closes) == (False, True)


@pytest.mark.parametrize(
    ("gate", "before", "its_stage"),
    [
        ("start", "hook-outer-before", "one"),
        ("stage", "hook-inner-before", "two"),
        ("node", "hook-inner-before", "two"),
    ],
)
def test_one_approval_opens_both_a_before_and_its_stage(gate, before, its_stage):
    policy = Policy(gates=[gate])
    (question,) = decide(state_of(before, policy=policy)).questions
    assert decide(state_of(its_stage, policy=policy)).questions == [question]
    for name in (before, its_stage):
        assert decide(state_of(name, policy=policy, approve=[question.token])) == STARTS


def test_a_before_waits_for_the_maintenance_window():
    assert decide(state_of("hook-outer-before", window_open=False)) == Wait("the maintenance window")


def test_an_after_waits_for_no_approval_and_no_window():
    policy = Policy(gates=["start", "stage", "node"])
    assert decide(state_of("hook-outer-after", policy=policy, window_open=False)) == STARTS


@pytest.mark.parametrize(
    ("name", "number", "done"), [("hook-outer-before", 1, 0), ("hook-inner-before", 2, 1), ("hook-outer-after", 2, 3)]
)
@pytest.mark.parametrize("ended", [False, True])
def test_a_hook_changes_no_count(name, number, done, ended):
    state = state_of(name)
    state.started(StartNodes({"a": None}))
    if ended:
        state.ended(NodeState(node="a", state=State.DONE))
    overview = overview_of(state, Wait())
    summary = overview.summary
    assert (summary.stage, summary.stages, summary.done, summary.total, summary.nodes) == (number, 2, done, 3, 2)
    assert overview.running == 0


def test_an_override_skips_a_failure_of_that_hook_and_of_nothing_else():
    def decided(name, node_state=State.FAILED):
        return decide(state_of(name, node_state, policy=Policy(override=["hook/outer"])))

    skips = StartNodes({"a": Decision(verb="skip", attempt=1)})
    assert decided("hook-outer-before") == decided("hook-outer-after") == skips
    assert decided("hook-outer-before", State.WAITING) == STARTS
    assert decided("hook-inner-before").halted
    assert decided("one").halted
