"""Nodes take the steps that need no drain before they have a place in the window."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from random import Random
from types import SimpleNamespace

import pytest

from slipway_operator.activities.rollout.node.drain import needs_proof_of_agent
from slipway_operator.activities.rollout.node.lifecycle import _with_fresh_checks
from slipway_operator.core.controls import Controls
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.plan import Outline, Plan, PlannedNode, Stage, StageOutline, StepOutline, Wave, WaveOutline
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import Decision, NodeProgress, NodeState, Outcome, State
from slipway_operator.core.schedule import AskWorkloads, Done, StartNodes, Wait, WaveRef, WaveState, decide
from slipway_operator.core.steps import ApiStep, AwaitHealthChecks, Drain, OnNode, Uncordon
from slipway_operator.core.workloads import Budget, Line, Load, choose
from slipway_operator.starter.views.plan import plan_lines
from tests.support import wait_until
from tests.support.node_rollouts import WORKERS, node_rollout
from tests.support.rollouts import TARGET, assert_nothing_left, cordoned, kubelets, locks, most_down_at_once, upgrade

NOW = datetime.now(UTC)
STEPS = [
    ApiStep(name="check", title="check"),
    OnNode(title="fetch", action="fetch"),
    Drain(),
    OnNode(title="patch", action="patch"),
    Uncordon(),
]
STAGE = Stage(name="s", steps=STEPS, waves=[], preparing=2)
TIGHT = Budget(allowed=1, capacity=1, pods=3)


def wave(size, policy, *, ahead=1, serial=False, by_workloads=False):
    waves = [WaveOutline(name="workers", size=size, serial=serial)]
    steps = [StepOutline(type="on-node", title="")] * 2
    stage = StageOutline(name="s", steps=steps, waves=waves, ahead=ahead, by_workloads=by_workloads)
    at = WaveRef(Ref(kind=NODE, name="any"), Outline(id="p", stages=[stage]), 0, 0)
    names = [f"n{index:02}" for index in range(size)]
    return WaveState(at, Controls(policy=policy), {name: NodeState(node=name) for name in names})


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_events_prepares_only_what_may_go_next_and_ends(seed):
    for round_ in range(40):
        roll_out(Random(f"{seed}/{round_}"))


def roll_out(chance):
    size, width, budget = chance.randint(1, 15), chance.randint(1, 4), chance.randint(0, 2)
    gates = chance.choice([[], [], ["start"], ["node"]])
    policy = Policy(max_unavailable=width, failure_budget=budget, gates=gates)
    serial, by_workloads = chance.random() < 0.15, chance.random() < 0.7
    state = wave(size, policy, serial=serial, by_workloads=by_workloads)
    budgets = {name: Budget(allowed, chance.choice([allowed, 1]), 3) for name, allowed in (("a", 1), ("b", 0))}
    loads = {name: Load(Counter(chance.sample("ab", chance.choice([0, 0, 1])))) for name in state.nodes}
    approvals, retries, first_starts = [], [], Counter()

    for _ in range(size * 200):
        paused, is_open = chance.random() < 0.1, chance.random() > 0.1
        state.controls = Controls(policy=policy, paused=paused, window_open=is_open, approve=approvals, retry=retries)
        while isinstance(action := decide(state), StartNodes | AskWorkloads):
            if isinstance(action, AskWorkloads):
                state.choice = choose(action.pending, state.placed, action.room, loads, budgets, action.line)
                continue
            new = [name for name, answer in action.nodes.items() if not answer]
            was = {name: state.nodes[name].state for name in new}
            state.started(action)
            first_starts.update((name, name in action.ahead) for name in new)
            if new:
                assert is_open and not paused and len(state.failed) <= (0 if serial else budget)
                assert "start" not in gates or "s/workers@p" in approvals
            if placed := [name for name in new if name not in action.ahead]:
                assert len(state.placed) + len(state.failed) <= (1 if serial else width)
                assert serial or "node" in gates or {was[name] for name in placed} == {State.PREPARED}
            if action.ahead:
                assert not serial and "node" not in gates
                # A node that a budget holds back does not keep another from being prepared for the room that is left.
                free = [name for name in (*state.prepared, *state.preparing) if not loads[name].needs]
                assert len(free if by_workloads else [*state.prepared, *state.preparing]) <= width
        if isinstance(action, Done):
            break
        assert isinstance(action, Wait)
        assert state.in_flight or action.reason, "it never stands still without saying why"
        assert state.in_flight or not action.budgets, "no budget keeps every node from starting"

        if state.in_flight and chance.random() < 0.8:
            node = state.nodes[chance.choice(list(state.in_flight))]
            node = node.but(attempt=node.attempt + (node.state == State.FAILED))
            well = node.but(state=State.PREPARED if node.ahead and chance.random() < 0.9 else State.DONE, ahead=0)
            state.ended(well if chance.random() < 0.85 else node.but(state=State.FAILED))
        elif action.questions:
            question = chance.choice(action.questions)
            (approvals if question.answer == "approve" else retries).append(question.token)

    assert (state.nodes, state.done, max(first_starts.values())) == ({}, size, 1)


def test_a_stage_that_needs_no_window_widens_as_its_nodes_succeed():
    state, widths = wave(60, Policy(), ahead=2), []
    while isinstance(action := decide(state), StartNodes):
        state.started(action)
        widths.append(len(action.ahead))
        for name in action.nodes:
            state.ended(NodeState(node=name, state=State.DONE))
    assert widths == [1, 2, 4, 8, 16, 20, 9]


def test_the_nodes_to_prepare_are_those_that_the_budgets_will_let_go_next():
    on = dict.fromkeys("abc", Load()) | dict.fromkeys("xyz", Load({"db": 1}))
    spent = {"db": TIGHT._replace(allowed=0)}
    assert choose([*"abyz"], [*"cx"], 0, on, spent, Line(most=2)).prepare == [*"ya"]
    held_back = choose([*"yabcz"], ["x"], 1, on, spent, Line(prepared=["y"], most=1))
    assert (held_back.nodes, held_back.prepare) == ([], ["a"])
    next_link = choose([*"ayzb"], [], 1, on, {"db": TIGHT}, Line(prepared=["a"], most=1))
    assert (next_link.nodes, next_link.prepare) == (["a"], ["y"])


def test_a_hook_ends_the_preparation_and_a_wait_for_health_does_not():
    hook = [OnNode(title="hook", action="hook")]
    assert [STAGE.inserting(at, hook).ahead for at in (0, 1, 5)] == [0, 1, 2]
    assert STAGE.but(steps=[*STEPS[:2], AwaitHealthChecks()]).ahead == 3
    assert Stage(name="stored", steps=[AwaitHealthChecks()], waves=[]).ahead == 0


def prepared(check=None, at=NOW):
    progress = NodeProgress(node="n", stage="s", titles=[step.title for step in STEPS], ahead=2).admitted(at)
    progress = progress.after(check or Outcome(), at)
    return (progress if progress.step >= 2 else progress.after(Outcome(), at)).released(at)


def test_checks_that_are_repeated_are_followed_by_no_command_that_has_run():
    assert (prepared().state, prepared().holding, prepared().finished_at) == (State.PREPARED, False, None)
    again = prepared().rewound(checks=1).admitted(NOW)
    assert again.title == "check"
    assert (again.after(Outcome(), NOW).title, again.after(Outcome(), NOW).skipped) == ("drain", [])
    assert again.after(Outcome(result="needless"), NOW).released(NOW).state == State.DONE
    assert prepared().rewound(checks=0).title == "drain"
    spared = prepared(Outcome(spares=[1])).rewound(checks=1).admitted(NOW)
    assert [spared.after(Outcome(spares=each), NOW).title for each in ([], [1])] == ["fetch", "drain"]


@pytest.mark.parametrize(("minutes", "boot", "title"), [(9, "old", "drain"), (11, "old", "check"), (0, "new", "check")])
def test_checks_are_repeated_after_a_long_wait_or_a_change_to_the_node(minutes, boot, title):
    def locking(progress, boot):
        run = SimpleNamespace(stage=STAGE, node_object={"status": {"nodeInfo": {"bootID": boot}}})
        return _with_fresh_checks(run, progress)

    first = locking(NodeProgress(node="n", stage="s", titles=["check"], ahead=1), "old")
    waiting = prepared(at=datetime.now(UTC) - timedelta(minutes=minutes)).but(prepared_on=first.prepared_on)
    assert locking(waiting, boot).title == title
    assert locking(waiting.but(step=len(STEPS)), boot).title == "release"


def test_a_plan_shows_what_runs_ahead_and_which_stage_widens():
    waves = [Wave(name="workers", nodes=["a", "b"])]
    stages = [STAGE.but(waves=waves), STAGE.but(name="t", steps=STEPS[:2], waves=waves)]
    nodes = dict.fromkeys("ab", PlannedNode(uid=""))
    plan = Plan(goal="", nodes=nodes, stages=stages, owner=Ref(kind=NODE, name="any"), signature="", policy=Policy())
    text = "\n".join(plan_lines(plan))
    assert "- fetch (ahead of the node's turn)\n     - drain\n" in text
    assert "(2 nodes, one at a time at first, and more as they succeed): a, b\n     - check\n" in text
    gated = "\n".join(plan_lines(plan.but(policy=Policy(gates="node"))))
    assert "ahead" not in gated and "at first" not in gated


def test_skipping_a_failed_release_after_the_preparation_never_skips_the_drain():
    stuck = prepared().admitted(NOW).but(ahead=2).failed("a command still runs", NOW)
    assert stuck.decided(Decision(verb="skip", attempt=1), NOW).released(NOW).state == State.SKIPPED


@pytest.mark.parametrize(("ago", "asks"), [(0, False), (60, True)])
def test_a_command_proves_that_the_agent_runs_only_if_it_has_just_ended(ago, asks):
    now = datetime.now(UTC)
    placed = prepared(at=now - timedelta(seconds=ago)).admitted(now)
    assert needs_proof_of_agent(STAGE, placed, placed.log) == asks


def test_the_next_worker_is_prepared_in_service_and_a_cancel_and_a_rollback_know_it(make_lab):
    lab = make_lab(workers=3, pace=0, agents="shared")
    lab.fault("hang", "worker-1", "restart kubelet")
    lab.fault("fail", "worker-2", "upgrade node")
    job = upgrade(lab)
    job.until("Failed", "worker-2: kubeadm upgrade node failed")
    lab.clear_faults("fail")
    job.answer("retry")
    job.until("Running", "working on worker-1; next: worker-2.")
    wait_until(lambda: "waiting for its turn" in lab.slipway("status", "up").stdout)
    wait_until(lambda: lab.ledger("restart kubelet", node="worker-1"))
    assert (cordoned(lab), locks(lab)) == ({"worker-1"}, {"slipway-node-worker-1"})
    (row,) = [line for line in lab.slipway("status", "up").stdout.splitlines() if "waiting for its turn" in line]
    assert row.split()[::2][:2] == ["worker-2", "prepared"]

    job.set(cancel="true")
    job.until("Cancelling")
    lab.clear_faults()
    said = job.until("Cancelled").message
    assert f"Left prepared, and in service: worker-2 (install kubeadm {TARGET}, kubeadm upgrade node)." in said
    assert [run.node for run in lab.ledger("upgrade node")] == ["worker-1", "worker-2", "worker-2"]
    assert "worker-2" not in {moment.node for moment in lab.timeline("cordon")}
    assert_nothing_left(lab)
    wait_until(lambda: kubelets(lab)["worker-1"] == TARGET)
    assert "has replaced no kubelet on worker-2" in lab.slipway("rollback", "up", "--node", "worker-2", "--plan").output


def test_a_prepared_node_keeps_no_other_rollout_waiting_and_is_asked_again_once_it_has_changed(make_lab):
    lab = make_lab(workers=2, pace=0, agents="shared")
    for node in lab.fleet.worker_names:
        (lab.root(node) / "run/reboot-required").touch()
    lab.fault("hang", "worker-1", "systemctl reboot")
    job = node_rollout(lab, nodeSelector=WORKERS, reboot="IfRequired")
    job.until("Running", "working on worker-1; next: worker-2.")
    wait_until(lambda: "waiting for its turn" in lab.slipway("status", "job").stdout)
    later = NOW + timedelta(hours=12)
    job.set(window=f"{later:%H:%M}-{later + timedelta(hours=1):%H:%M}")
    job.until("Running", "the maintenance window")
    lab.clear_faults()

    only = {"matchLabels": {"kubernetes.io/hostname": "worker-2"}}
    node_rollout(lab, "other", nodeSelector=only, reboot="Always").until("Succeeded")
    job.set(window=None)
    job.until("Succeeded")
    assert [moment.node for moment in lab.timeline("cordon")] == ["worker-1", "worker-2"]
    assert (len(lab.ledger("systemctl reboot")), most_down_at_once(lab)) == (2, 1)
    assert_nothing_left(lab)
