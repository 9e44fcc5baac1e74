"""The histories of this generation replay. See tests/support/histories.py for recording them."""

import base64
import re
import subprocess

import pytest
from temporalio import workflow

from slipway_operator.activities.rollout.payloads import NodeJob
from slipway_operator.core.errors import BadInput
from slipway_operator.core.progress import NodeState
from slipway_operator.lab.processes import SLIPWAY, environment
from slipway_operator.starter.replay import read_history, replay
from slipway_operator.workflows.node import MaintainNode
from tests.support.histories import HISTORIES

FILES = sorted(HISTORIES.glob("*.json"))


@workflow.defn(name="MaintainNode", sandboxed=False)
class Unchanged(MaintainNode):
    @workflow.run
    async def run(self, job: NodeJob) -> NodeState:
        return await super().run(job)


@workflow.defn(name="MaintainNode", sandboxed=False)
class StepBeforeLock(MaintainNode):
    @workflow.run
    async def run(self, job: NodeJob) -> NodeState:
        await self._perform()
        return await super().run(job)


@pytest.mark.parametrize("seed", ["0", pytest.param("1", marks=pytest.mark.e2e)])
def test_every_history_replays_whatever_the_order_of_sets(seed):
    env = environment({"PYTHONHASHSEED": seed})
    done = subprocess.run([*SLIPWAY, "replay", HISTORIES], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[:2] for line in done.stdout.splitlines()] == [["ok", str(file)] for file in FILES]
    assert "migrated" not in done.stdout, "these are of an earlier generation. Record them again"


async def test_a_reordered_workflow_fails_replay():
    history = read_history(HISTORIES / "kubeadm-failure-and-retry.MaintainNode.json")
    assert await replay([history], [Unchanged]) == [None]
    (failure,) = await replay([history], [StepBeforeLock])
    assert isinstance(failure, workflow.NondeterminismError)


@pytest.mark.e2e
def test_the_command_exits_1_for_a_history_that_does_not_fit(tmp_path):
    text = (HISTORIES / "kubeadm-failure-and-retry.json").read_text()
    (tmp_path / "old.json").write_text(text.replace('"name":"plan-or-adopt"', '"name":"renamed"'))
    done = subprocess.run([*SLIPWAY, "replay", tmp_path], env=environment(), capture_output=True, text=True)
    assert done.returncode == 1
    assert re.match(r"FAILED .*old\.json.*renamed", done.stdout)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"events": []}', '{"events": [{"eventId": "1"}]}'])
def test_a_file_that_is_no_history_is_refused(tmp_path, text):
    (tmp_path / "h.json").write_text(text)
    with pytest.raises(BadInput, match="is not a workflow history"):
        read_history(tmp_path / "h.json")


def test_no_history_describes_the_machine_that_recorded_it():
    assert FILES
    for file in FILES:
        text = file.read_text()
        payloads = [base64.b64decode(data).decode("latin-1") for data in re.findall(r'"data":"([^"]*)"', text)]
        telling = r'"identity"|"stackTrace"|\b\d+@[\w.-]+-[0-9a-f]{32}|site-packages|pytest-of-'
        assert not re.search(telling, "\n".join([text, *payloads])), file
