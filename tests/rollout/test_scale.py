"""What keeps a large or an idle Slipway cheap for the API server."""

import time

import pytest

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.nodes import agent_mark, set_agent
from slipway_operator.core.objects import name_of
from slipway_operator.core.plan import MOST_NODES, MOST_STEPS, MOST_WAVES, Plan, PlannedNode, Stage, Wave
from slipway_operator.core.policy import Policy
from slipway_operator.core.steps import Drain
from slipway_operator.worker.registry import all_apis, served_by
from tests.support import wait_until
from tests.support.histories import save_history
from tests.support.rollouts import assert_nothing_left, custom, reasons


def agent_nodes(lab):
    return {pod["spec"].get("nodeName") for pod in lab.list("Pod", "slipway-system")}


@pytest.mark.slow
def test_a_large_rollout_goes_page_by_page_with_agents_only_on_the_page_in_hand(make_lab):
    lab = make_lab(workers=203, pace=0)
    workers = lab.fleet.worker_names
    lab.fault("hang", workers[-1], "upgrade node")
    job = custom(lab, "kubeadmUpgradeNode", max_unavailable=20)
    job.until("Running", "202 of 203 nodes done", timeout=400)
    wait_until(lambda: agent_nodes(lab) == set(workers[200:]))
    lab.clear_faults()
    job.until("Succeeded")
    assert sorted(run.node for run in lab.ledger("upgrade node")) == workers
    assert "Adopted" not in reasons(lab, job.name)
    assert_nothing_left(lab)
    save_history(lab, job.workflow_id, "rollout-second-page")


def test_agents_run_only_on_the_plans_nodes_and_one_that_is_taken_away_comes_back(make_lab):
    lab = make_lab(workers=2)
    lab.fault("hang", "worker-1", "upgrade node")
    job = custom(lab, "kubeadmUpgradeNode")
    wait_until(lambda: lab.ledger("upgrade node") and agent_nodes(lab) == {"worker-1", "worker-2"})
    lab.patch("Node", "worker-1", set_agent(job.uid, False))
    wait_until(lambda: "worker-1" in map(name_of, lab.list("Node", labels=agent_mark(job.uid))))
    lab.clear_faults()
    job.until("Succeeded")
    assert [run.node for run in lab.ledger("upgrade node")] == ["worker-1", "worker-2"]


def test_a_node_that_gets_no_agent_is_labelled_anew_for_the_daemon_set_controller_to_notice(make_lab):
    def patches():
        return [each for each in lab.audit() if (each["verb"], each.get("objectRef", {}).get("name")) == wanted]

    lab, wanted = make_lab(workers=1), ("patch", "worker-1")
    lab.kill("kube-controller-manager")
    job = custom(lab, "kubeadmUpgradeNode", agent_timeout="90s")
    wait_until(lambda: len(patches()) >= 5 and lab.list("Node", labels=agent_mark(job.uid)))
    job.set(agent_timeout="15m")
    lab.start("kube-controller-manager")
    job.until("Succeeded")


def test_a_waiting_operation_and_kinds_that_are_not_installed_cause_only_watches_and_the_resync(make_lab):
    def requests():
        made = [(each["verb"], each.get("objectRef", {}).get("resource")) for each in lab.audit()]
        return [(verb, what) for verb, what in made if verb != "watch" and not (verb == "list" and what in served)]

    def quiet_for(seconds):
        before = requests()
        time.sleep(seconds)
        return requests() == before

    lab, served = make_lab(workers=1), {each.kind.plural for each in served_by(all_apis())}
    assert not lab.find("CustomResourceDefinition", "machineconfigpools.machineconfiguration.openshift.io")
    custom(lab, "kubeadmUpgradeNode", gates="start").until(saying="approval")
    # Longer than the longest pause between a watch's retries.
    wait_until(lambda: quiet_for(6), timeout=60)


@pytest.mark.parametrize(("what", "most"), [("nodes", MOST_NODES), ("waves", MOST_WAVES), ("steps", MOST_STEPS)])
def test_a_plan_just_past_a_limit_is_refused_with_the_limit(what, most):
    def plan(nodes=1, waves=1, steps=1):
        stage = Stage(name="s", steps=[Drain()] * steps, waves=[Wave(name="w", nodes=["0"])] * waves)
        planned = dict.fromkeys(map(str, range(nodes)), PlannedNode(uid="u"))
        owner = Ref(kind=OPERATION, name="big")
        return Plan(goal="", nodes=planned, stages=[stage], owner=owner, signature="", policy=Policy())

    plan(**{what: most}).check_limits()
    with pytest.raises(BadInput, match=f"{most + 1} {what}.*the limit is {most}"):
        plan(**{what: most + 1}).check_limits()
