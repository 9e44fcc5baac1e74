"""A short seeded slice of the chaos run, and proof that its checker can fail."""

import shutil
from random import Random

import pytest

from benchmarks.chaos.evidence import Evidence
from benchmarks.chaos.faults import FAULTS
from benchmarks.chaos.rounds import WORKER_ENV
from benchmarks.chaos.rules import breaches
from benchmarks.chaos.run import SCENARIOS, faults_for, is_mixed, run, share_of
from slipway_operator.agent.host import STATE
from tests.support import wait_until
from tests.support.rollouts import custom

SLICES = {
    "mixed-rollouts": ["409", "reply lost", "agents killed", "watches expired", "workflow terminated", "typed delete"],
    "kubeadm": ["409", "reply lost", "agents killed", "watches expired", "workflow terminated", "deleted"],
    "trial": ["worker killed", "reply lost", "unhealthy trial", "trial taken back"],
    "eks-anywhere": ["500", "reply lost"],
    "node-rollout": ["429", "cancelled"],
    "maintenance-policy": ["worker killed", "reply lost", "workflow terminated", "Temporal's database lost"],
    "node-observability": ["workflow terminated", "watches expired"],
    "gardener": ["workflow terminated", "watches expired"],
    "mixed-policies": ["suspended", "version taken back", "worker killed"],
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "mixed-rollouts" else pytest.mark.slow) for name in SLICES]
)
def test_every_invariant_holds_under_faults(make_lab, name):
    lab = make_lab(**SCENARIOS[name].fleet.model_dump() | {"pace": 0.05}, worker_env=WORKER_ENV)
    scenario = SCENARIOS[name](lab)
    if name == "mixed-rollouts":
        scenario.works = ("upgrade", "reboot")  # So that CI's round always has both, and no soak to sit through.
    tally = run(scenario, SLICES[name], Random(1))
    assert not tally.problem, tally.problem
    assert sorted(tally.struck.elements()) == sorted(SLICES[name])


@pytest.mark.parametrize("seed", range(20))
def test_a_run_of_200_faults_has_every_kind_and_two_in_five_are_in_mixed_rounds(seed):
    drawn = {name: faults_for(name, share_of(name, SCENARIOS, 200), [], seed) for name in SCENARIOS}
    possible = {kind for kind, fault in FAULTS.items() if any(map(fault.applies, SCENARIOS.values()))}
    assert {kind for kinds in drawn.values() for kind in kinds} == possible >= FAULTS.keys() - {"another account"}
    assert sum(map(len, drawn.values())) == 200
    assert sum(len(kinds) for name, kinds in drawn.items() if is_mixed(name)) >= 80


def test_the_checker_notices_the_repeat_that_a_broken_journal_causes(make_lab):
    lab = make_lab(workers=1, proxy=True)
    lab.fault("hang", "worker-1", "upgrade node")
    job = custom(lab, "kubeadmUpgradeNode")
    wait_until(lambda: lab.ledger("upgrade node"))
    lab.fault("api-error", None, "agent PATCH", count=0)
    lab.clear_faults("hang")
    wait_until(lambda: lab.faults()[0]["struck"], "the agent to finish and fail to report")
    shutil.rmtree(lab.root("worker-1") / STATE.lstrip("/"))
    lab.kill_agents()
    lab.clear_faults()
    job.until("Succeeded")
    assert breaches(Evidence(lab.ledger(), is_rollout=False)) == ["S10: worker-1 ran `kubeadm upgrade node` 2 times"]
