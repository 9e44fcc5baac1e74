"""A short seeded slice of the chaos run, and proof that its checker can fail."""

import shutil
from random import Random

import pytest

from benchmarks import chaos
from benchmarks.evidence import Evidence
from benchmarks.faults import WORKER_ENV
from benchmarks.rules import breaches
from benchmarks.scenarios import SCENARIOS
from slipway_operator.agent.host import STATE
from tests.support import wait_until
from tests.support.rollouts import custom

pytestmark = pytest.mark.e2e

SLICES = {
    "kubeadm": ["409", "reply lost", "agents killed", "watches expired", "workflow terminated", "deleted"],
    "eks-anywhere": ["500", "reply lost"],
    "node-rollout": ["429", "cancelled"],
    "maintenance-policy": ["worker killed", "reply lost", "workflow terminated", "Temporal's database lost"],
    "node-observability": ["workflow terminated", "watches expired"],
    "gardener": ["workflow terminated", "watches expired"],
}


@pytest.mark.parametrize(
    "api", [pytest.param(api, marks=() if api == "kubeadm" else pytest.mark.slow) for api in SLICES]
)
def test_every_invariant_holds_under_faults(make_lab, api):
    smaller = {"pace": 0.05} | ({"control_planes": 1} if api == "kubeadm" else {})
    lab = make_lab(**SCENARIOS[api].fleet.model_dump() | smaller, worker_env=WORKER_ENV)
    tally = chaos.run(SCENARIOS[api](lab), SLICES[api], Random(1))
    assert (tally.problem, sorted(tally.struck.elements())) == ("", sorted(SLICES[api]))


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
