"""One test leaves nothing to the next, though both use one lab and one worker."""

import time

from slipway_operator.core.nodes import agent_mark
from tests.support import stays, wait_until
from tests.support.rollouts import agents, custom


def test_an_activity_that_outlives_its_workflow_makes_nothing_after_the_reset(make_lab):
    lab = make_lab(workers=11)
    worker = lab.processes.pid("worker")
    job = custom(lab, "pass", "fail")
    # Agents are placed ten at a time. The reset comes in the rest after the first ten, just behind a heartbeat.
    wait_until(lambda: len(lab.list("Node", labels=agent_mark(job.uid))) >= 10)
    time.sleep(1.1)

    lab = make_lab(workers=0)
    assert lab.processes.pid("worker") == worker
    stays(lambda: agents(lab) == [], seconds=3)
