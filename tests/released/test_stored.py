"""Each file in `stored` holds a rollout's objects as a released worker left them, and the digests that it computed."""

import base64
import gzip
import json
from pathlib import Path
from unittest import mock

import pytest

from slipway_operator.activities.kubeadm.worker_steps import PERFORMERS
from slipway_operator.activities.rollout.engine import read_plan, signature_of
from slipway_operator.agent.handlers import ACTIONS
from slipway_operator.core.kinds import Ref
from slipway_operator.core.node_task import NodeTaskSpec, task_status
from slipway_operator.core.objects import annotations_of
from slipway_operator.core.progress import progress_of
from slipway_operator.core.status import PROGRESS, STATUS, fingerprint, summary_of
from slipway_operator.worker.registry import all_apis, served_by


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda file: file.stem)
def stored(request):
    return json.loads(request.param.read_text())


def served(resource):
    return next(each for each in served_by(all_apis()) if each.kind.name == resource["kind"])


async def plan_of(stored):
    context = mock.Mock(namespace="slipway-system", kube=mock.Mock(read=mock.AsyncMock(return_value=stored["plan"])))
    plan = await read_plan(context, Ref.to(served(stored["resource"]).kind, stored["resource"]))
    assert context.kube.read.call_args.args[0].name == stored["plan"]["metadata"]["name"]
    return plan


def only_as_in(written, read):
    """What was read, without the fields that have been added since it was written."""
    if isinstance(written, dict) and isinstance(read, dict):
        return {key: only_as_in(written[key], read[key]) for key in written if key in read}
    if isinstance(written, list) and isinstance(read, list):
        return [only_as_in(*pair) for pair in zip(written, read, strict=True)]
    return read


def assert_whole(written, model):
    assert only_as_in(written, model.model_dump(mode="json")) == written


async def test_a_plan_opens_whole_and_has_the_same_id(stored):
    plan = await plan_of(stored)
    assert_whole(json.loads(gzip.decompress(base64.b64decode(stored["plan"]["binaryData"]["plan.json.gz"]))), plan)
    assert plan.id == stored["planId"]


async def test_the_agent_knows_every_action_of_a_plan(stored):
    steps = [step for stage in (await plan_of(stored)).stages for step in stage.steps if step.type == "on-node"]
    for step in steps:
        action = ACTIONS[step.action]
        assert action.model_validate(step.arguments).wire().items() <= step.arguments.items()


async def test_the_worker_knows_every_kubeadm_step_of_a_plan(stored):
    steps = [step for stage in (await plan_of(stored)).stages for step in stage.steps if step.type == "api"]
    for step in steps if stored["resource"]["kind"] == "Operation" else ():
        arguments, _ = PERFORMERS[step.name]
        assert_whole(step.arguments, arguments.model_validate(step.arguments))


def test_a_resource_does_not_read_as_edited(stored):
    resource = stored["resource"]
    assert signature_of(served(resource).rollout(mock.Mock()), resource) == stored["signature"]
    assert fingerprint(resource) == summary_of(resource).observed


def test_statuses_records_and_tasks_open_whole(stored):
    assert stored["records"]
    assert_whole(json.loads(annotations_of(stored["resource"])[STATUS]), summary_of(stored["resource"]))
    for record in stored["records"]:
        assert_whole(json.loads(annotations_of(record)[PROGRESS]), progress_of(record))
    for task in stored["tasks"]:
        assert_whole(task["spec"], NodeTaskSpec.model_validate(task["spec"]))
        assert_whole(task["status"], task_status(task))
