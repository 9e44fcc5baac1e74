"""Choosing nodes by their pods and budgets: the pure decision over generated clusters, and one rollout on the lab."""

import json
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.core.health import disrupted_later
from slipway_operator.core.kinds import BUDGET, JOB, STATEFUL_SET
from slipway_operator.core.objects import annotate, name_of, timestamp
from slipway_operator.core.plan import Plan
from slipway_operator.core.workloads import Budget, Load, choose
from slipway_operator.starter.views.plan import plan_lines
from tests.support import wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import WORKERS, echo, node_rollout
from tests.support.rollouts import assert_budgets_kept, assert_nothing_left, cordoned
from tests.support.workloads import ready_pods

TIGHT = Budget(allowed=1, capacity=1, pods=3)
loads = st.builds(
    Load,
    needs=st.dictionaries(st.sampled_from("abcd"), st.integers(1, 2), max_size=2),
    protected=st.sampled_from([False] * 5 + [True]),
    jobs=st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    fleet=st.lists(loads, min_size=1, max_size=15),
    capacities=st.tuples(*[st.integers(0, 2)] * 4),
    width=st.integers(1, 5),
    seed=st.integers(),
)
def test_no_node_starves_and_no_two_are_cordoned_for_one_last_disruption(fleet, capacities, width, seed):
    """Evictions, recoveries and ends come in any order. A budget may stay spent, or be lifted only by a cordon."""
    chance, on = Random(seed), {f"n{index:02}": load for index, load in enumerate(fleet)}
    pods = sum((Counter(load.needs) for load in fleet), Counter())
    budgets = {name: Budget(most, most, pods[name]) for name, most in zip("abcd", capacities, strict=True)}
    pending, in_flight = list(on), []

    while pending:
        choice = choose(pending, in_flight, width - len(in_flight), on, budgets) if len(in_flight) < width else None
        assert in_flight or choice.nodes, "with nothing in flight, some node starts"
        for node in choice.nodes if choice else ():
            for name in on[node].needs:
                rivals = sum(on[other].needs.get(name, 0) for other in in_flight)
                assert not rivals or rivals + on[node].needs[name] <= budgets[name].allowed
                assert not in_flight or budgets[name].allowed or budgets[name].awaits_a_cordon
            free = [n for n in pending if not on[n].protected and all(budgets[b].capacity for b in on[n].needs)]
            assert node in free or not free, "protected nodes come last"
            pending.remove(node)
            in_flight.append(node)
        assert len(in_flight) <= width

        node, name = chance.choice(in_flight), chance.choice("abcd")
        if chance.random() < 0.3:
            budgets[name] = budgets[name]._replace(allowed=budgets[name].capacity)
        elif on[node].needs:
            name = chance.choice(list(on[node].needs))
            budgets[name] = budgets[name]._replace(allowed=max(0, budgets[name].allowed - 1))
            on[node] = on[node]._replace(needs=Counter(on[node].needs) - Counter([name]))
        else:
            in_flight.remove(node)


def test_the_longest_chain_begins_first_and_jobs_get_time():
    on = {"job": Load(jobs=True), "idle": Load()} | dict.fromkeys("ab", Load({"short": 1}))
    on |= dict.fromkeys("xyz", Load({"long": 1}))
    choice = choose(list(on), [], 5, on, {"short": TIGHT, "long": TIGHT})
    assert (choice.nodes, choice.short) == (["x", "a", "idle", "job"], {"long": 1, "short": 1})


def test_budgets_that_wait_for_a_cordon_do_not_make_nodes_go_singly():
    on = {node: Load({node: 1}) for node in "abc"}
    assert choose(list(on), [], 3, on, dict.fromkeys(on, Budget(allowed=0, capacity=0, pods=1))).nodes == list("abc")


def test_a_node_waits_for_its_own_evicted_pods_and_not_for_those_of_later_drains():
    drained = datetime(2026, 1, 1, tzinfo=UTC)

    def pod(name, created, **metadata):
        times = {key: timestamp(drained + timedelta(seconds=at)) for key, at in metadata.items()}
        times["creationTimestamp"] = timestamp(drained + timedelta(seconds=created))
        return {"metadata": {"namespace": "n", "name": name, "deletionGracePeriodSeconds": 30, **times}}

    ours = [pod("replacement", -1), pod("own", 5), pod("left-earlier", -99, deletionTimestamp=25)]
    later = [pod("starting", 3), pod("leaving", -99, deletionTimestamp=33)]
    assert disrupted_later(ours, "StatefulSet", drained, ["n/own"]) == 0
    assert [disrupted_later(later, kind, drained, []) for kind in ("StatefulSet", "Deployment")] == [2, 1]


def test_a_rollout_goes_by_the_workloads_and_its_plan_names_what_blocks_and_dies(make_lab):
    """worker-1 has a pod that must not be evicted, worker-2 a Job, and the next three share one tight budget."""
    lab = make_lab(workers=5, agents="shared")

    def template(app, annotations=None, **spec):
        metadata = {"labels": {"app": app}, "annotations": annotations or {}}
        return {"metadata": metadata, "spec": {"containers": [{"name": "c", "image": "c:1"}], **spec}}

    for app, node, marks in (("keep", "worker-1", {"karpenter.sh/do-not-disrupt": "true"}), ("batch", "worker-2", {})):
        pod = template(app, marks, restartPolicy="Never", nodeSelector={"kubernetes.io/hostname": node})
        lab.apply(JOB.new(app, "default") | {"spec": {"template": pod, "backoffLimit": 0}})
    selector = {"matchLabels": {"app": "db"}}
    apart = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    pod = template("db", {"lab.slipway.dev/startup-seconds": "1"}, affinity=affinity)
    wait_until(lambda: ready_pods(lab, "keep") and ready_pods(lab, "batch"))
    lab.kubectl("cordon", "worker-1", "worker-2")
    spec = {"replicas": 3, "selector": selector, "template": pod, "podManagementPolicy": "Parallel"}
    lab.apply(STATEFUL_SET.new("db", "default") | {"spec": spec})
    lab.apply(BUDGET.new("db", "default") | {"spec": {"maxUnavailable": 1, "selector": selector}})
    wait_until(lambda: lab.get("PodDisruptionBudget", "db")["status"]["disruptionsAllowed"])
    lab.kubectl("uncordon", "worker-1", "worker-2")
    wait_until(lambda: len(lab.timeline("uncordon")) == 2)

    shown = lab.slipway("reboot", "-l", "!node-role.kubernetes.io/control-plane", "--plan", "-o", "json").stdout
    assert json.loads(shown)["forecast"]["jobs"] == ["default/batch"]
    plan = "\n".join(plan_lines(Plan.model_validate_json(shown)))
    assert "5 drains of 5 nodes, and about 4 moves of 4 pods\n" in plan
    assert "on worker-1 is protected by karpenter.sh/do-not-disrupt=true" in plan and "1 Job: default/batch." in plan

    lab.fault("hang", "worker-3", "echo one")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("one")], policy={"maxUnavailable": 3})
    summary = job.until("Running", "worker-1: waiting for 1 pod to leave")
    assert "worker-3" in cordoned(lab) and (summary.blocked, summary.seconds_left) == (True, 0)
    (kept,) = ready_pods(lab, "keep")
    lab.patch("Pod", name_of(kept), annotate({"lab.slipway.dev/phase": "Succeeded"}))
    lab.clear_faults()
    job.until("Succeeded")

    cordons = lab.timeline("cordon")[2:]
    assert (cordons[0].node, cordons[-1].node) == ("worker-3", "worker-1")
    evictions = [each for each in lab.timeline("eviction") if "/db-" in each.name]
    for before, after in pairwise(evictions):
        cordon = next(each for each in cordons if each.node == after.node)
        assert before.node == after.node or cordon.revision > before.revision
    assert_budgets_kept(lab)
    assert_nothing_left(lab)
    save_history(lab, job.workflow_id, "rollout-by-workloads")
