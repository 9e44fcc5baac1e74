"""The scheduler and the planner of waves, over generated fleets and orders of events."""

from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.overview import overview_of
from slipway_operator.core.plan import Outline, StageOutline, WaveOutline, arrange
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import NodeState, State
from slipway_operator.core.schedule import Done, StartNodes, Wait, WaveRef, WaveState, decide

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
ZONE = "topology.kubernetes.io/zone"


@seeded
@given(
    size=st.integers(1, 25),
    limit=st.none() | st.integers(1, 6) | st.sampled_from(["10%", "50%", "100%"]),
    budget=st.integers(0, 3),
    serial=st.booleans(),
    gates=st.lists(st.sampled_from(["start", "node"]), unique=True),
    seed=st.integers(),
)
def test_any_order_of_events_keeps_the_limits_and_ends(size, limit, budget, serial, gates, seed):
    chance = Random(seed)
    wave = WaveOutline(name="workers", size=size, serial=serial)
    at = WaveRef(
        Ref(kind=NODE, name="any"), Outline(id="p", stages=[StageOutline(name="s", steps=[], waves=[wave])]), 0, 0
    )
    policy = Policy(max_unavailable=limit, failure_budget=budget, gates=gates)
    width = 1 if serial or limit is None else limit if isinstance(limit, int) else max(1, int(limit[:-1]) * size // 100)
    state = WaveState(at, Controls(), {f"n{index:02}": NodeState(node=f"n{index:02}") for index in range(size)})
    started, approvals, retries = [], [], []

    for _ in range(size * 100):
        paused, is_open = chance.random() < 0.1, chance.random() > 0.1
        state.controls = Controls(policy=policy, paused=paused, window_open=is_open, approve=approvals, retry=retries)
        while isinstance(action := decide(state), StartNodes):
            state.started(action)
            if fresh := [name for name in action.nodes if name not in started]:
                assert is_open and len(state.failed) <= (0 if serial else budget)
                assert len(state.in_flight) + (len(state.failed) if limit else 0) <= width
                assert "start" not in gates or "s/workers@p" in approvals
                assert "node" not in gates or all(f"s/{name}@p" in approvals for name in fresh)
            assert not paused
            assert all(each.attempt == state.nodes[name].attempt for name, each in action.nodes.items() if each)
            started += fresh
        if isinstance(action, Done):
            break
        assert isinstance(action, Wait)
        assert state.in_flight or action.reason, "it never stands still without saying why"

        if state.in_flight and chance.random() < 0.8:
            node = state.nodes[chance.choice(list(state.in_flight))]
            attempt = node.attempt + (node.state == State.FAILED)
            state.ended(node.but(state=State.DONE if chance.random() < 0.8 else State.FAILED, attempt=attempt))
        elif action.questions:
            question = chance.choice(action.questions)
            (approvals if question.answer == "approve" else retries).append(question.token)

    assert (state.nodes, state.done) == ({}, size)
    assert sorted(started) == [f"n{index:02}" for index in range(size)]
    assert "node" in gates or started == sorted(started)


@seeded
@given(
    fleet=st.lists(st.tuples(st.booleans(), st.sampled_from("abc")), min_size=1, max_size=20),
    canary=st.integers(0, 4) | st.sampled_from(["1%", "50%"]),
    by_zone=st.booleans(),
)
def test_waves_hold_every_node_once_with_control_planes_first(fleet, canary, by_zone):
    nodes = [
        {
            "metadata": {
                "name": f"n{index}",
                "labels": {ZONE: zone} | ({"node-role.kubernetes.io/control-plane": ""} if master else {}),
            }
        }
        for index, (master, zone) in enumerate(fleet)
    ]
    waves = arrange(nodes, Policy(canary=canary, one_zone_at_a_time=by_zone))
    zones = {name_of(node): labels_of(node)[ZONE] for node in nodes}
    masters = [f"n{index}" for index, (master, _) in enumerate(fleet) if master]

    assert sorted(name for wave in waves for name in wave.nodes) == sorted(zones)
    assert not masters or (waves[0].nodes, waves[0].serial) == (masters, True)
    assert any(wave.name == "canary" for wave in waves) == (canary != 0 and len(masters) < len(fleet))
    assert not by_zone or all(len({zones[name] for name in wave.nodes}) == 1 for wave in waves if not wave.serial)


def test_what_holds_a_node_in_flight_is_named_ahead_of_the_budget_that_it_uses():
    stage = StageOutline(name="s", steps=[], waves=[WaveOutline(name="workers", size=2)])
    at = WaveRef(Ref(kind=NODE, name="any"), Outline(id="p", stages=[stage]), 0, 0)
    state = WaveState(at, Controls(), {name: NodeState(node=name) for name in "ab"})
    state.started(StartNodes({"a": None}))
    on_the_budget = Wait("the budget", budgets={"default/shop": 0})
    assert overview_of(state, on_the_budget).summary.waiting_for == "the budget"
    state.in_flight["a"] = "its agent"
    assert overview_of(state, on_the_budget).summary.waiting_for == "a: its agent"
    assert overview_of(state, Wait("resume")).summary.waiting_for == "resume"
