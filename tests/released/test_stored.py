"""Each file in `stored` holds objects as a released worker left them, and the digests that it computed.

The files at its top are from 0.1.0. Each later release has a folder.
"""

import base64
import gzip
import json
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from slipway_operator.activities.dataplane import leases, runs
from slipway_operator.activities.fleet.models import Member, is_member
from slipway_operator.activities.fleet.promotion import ClusterTask, FleetStep, Promotion, mirrored
from slipway_operator.activities.kubeadm.worker_steps import PERFORMERS
from slipway_operator.activities.maintenance.children import Child, live_options, steering
from slipway_operator.activities.maintenance.models import Intent, PolicyStatus, Work, memory_of
from slipway_operator.activities.rollout.engine import is_edited, signature_of
from slipway_operator.activities.rollout.hooks.commands import OpenHook, OpenHooks
from slipway_operator.activities.rollout.plan.store import plan_ref, unpack
from slipway_operator.agent import journal
from slipway_operator.agent.handlers import ACTIONS
from slipway_operator.agent.host import STATE, Host
from slipway_operator.agent.work import Work as AgentWork
from slipway_operator.core.controls import Controls
from slipway_operator.core.decisions import DECISIONS, log_of, review
from slipway_operator.core.kinds import Ref
from slipway_operator.core.node_task import NodeTaskSpec, task_status
from slipway_operator.core.objects import annotations_of, changes, name_of
from slipway_operator.core.plan import Outline
from slipway_operator.core.policy import Policy
from slipway_operator.core.progress import State, progress_of
from slipway_operator.core.schedule import WaveRef, failure_token
from slipway_operator.core.status import PROGRESS, STATUS, fingerprint, summary_of
from slipway_operator.worker.cluster_lease import CLAIMS, all_claims
from slipway_operator.worker.registry import all_apis, served_by

FOLDER = Path(__file__).with_name("stored")
SAMPLES = {str(file.relative_to(FOLDER))[:-5]: json.loads(file.read_text()) for file in sorted(FOLDER.rglob("*.json"))}
HOME = SimpleNamespace(namespace="slipway-system", kube=None)
"""All of a worker's context that reading a stored object needs."""


def samples_with(key):
    chosen = {name: sample for name, sample in SAMPLES.items() if sample.get(key)}
    assert chosen
    return pytest.mark.parametrize("stored", chosen.values(), ids=list(chosen))


def served(resource):
    return next(each for each in served_by(all_apis()) if each.kind.name == resource["kind"])


def ref_to(resource):
    return Ref.to(served(resource).kind, resource)


def plan_of(stored):
    return unpack(stored["plan"])


def tokens_asked(resource, answer):
    return {question.token for question in summary_of(resource).questions if question.answer == answer}


def only_as_in(written, read):
    """What was read, without the fields that have been added since it was written."""
    if isinstance(written, dict) and isinstance(read, dict):
        return {key: only_as_in(written[key], read[key]) for key in written if key in read}
    if isinstance(written, list) and isinstance(read, list):
        return [only_as_in(*pair) for pair in zip(written, read, strict=True)]
    return read


def assert_whole(written, model):
    written = json.loads(written) if isinstance(written, str) else written
    assert only_as_in(written, model.model_dump(mode="json")) == written


def assert_summary_is_whole_and_current(resource):
    assert_whole(annotations_of(resource)[STATUS], summary_of(resource))
    assert fingerprint(resource) == summary_of(resource).observed


def assert_log_is_whole_and_has_seen_everything(resource, policy):
    """An answer that the log no longer knew would be refused, and taken off the resource."""
    assert_whole(annotations_of(resource)[DECISIONS], log_of(resource))
    assert review(log_of(resource), resource, Controls.of(resource), policy, datetime.now(UTC)).news == []


@samples_with("plan")
def test_a_plan_is_found_opens_whole_and_has_the_same_id(stored):
    assert plan_ref(HOME.namespace, ref_to(stored["resource"])).name == name_of(stored["plan"])
    plan = plan_of(stored)
    assert_whole(gzip.decompress(base64.b64decode(stored["plan"]["binaryData"]["plan.json.gz"])).decode(), plan)
    assert plan.id == stored["planId"]


@samples_with("plan")
def test_the_agent_knows_every_action_of_a_plan(stored):
    steps = [step for stage in plan_of(stored).stages for step in stage.steps if step.type == "on-node"]
    for step in steps:
        action = ACTIONS[step.action]
        assert action.model_validate(step.arguments).wire().items() <= step.arguments.items()


@samples_with("plan")
def test_the_worker_knows_every_kubeadm_step_of_a_plan(stored):
    steps = [step for stage in plan_of(stored).stages for step in stage.steps if step.type == "api"]
    for step in steps if stored["resource"]["kind"] == "Operation" else ():
        arguments, _ = PERFORMERS[step.name]
        assert_whole(step.arguments, arguments.model_validate(step.arguments))


@samples_with("plan")
def test_a_resource_does_not_read_as_edited(stored):
    resource = stored["resource"]
    driver = served(resource).rollout(HOME)
    assert signature_of(driver, resource) == stored["signature"]
    assert not is_edited(driver, resource, plan_of(stored))


@samples_with("plan")
def test_statuses_records_and_tasks_open_whole(stored):
    assert stored["records"]
    assert_summary_is_whole_and_current(stored["resource"])
    for record in stored["records"]:
        assert_whole(annotations_of(record)[PROGRESS], progress_of(record))
    for task in stored["tasks"]:
        assert_whole(task["spec"], NodeTaskSpec.model_validate(task["spec"]))
        assert_whole(task.get("status", {}), task_status(task))


@samples_with("plan")
def test_approvals_and_retries_have_the_same_tokens(stored):
    resource = stored["resource"]
    outline = Outline.of(plan_of(stored))
    waves = [
        WaveRef(ref_to(resource), outline, index, number)
        for index, stage in enumerate(outline.stages)
        for number in range(len(stage.waves))
    ]
    approvals = {*stored.get("approved", ()), *tokens_asked(resource, "approve")}
    assert approvals <= {at.approval(at.wave.name) for at in waves}
    failed = [each for each in map(progress_of, stored["records"]) if each.state == State.FAILED]
    assert tokens_asked(resource, "retry") == {failure_token(ref_to(resource), each.stage, each) for each in failed}


@pytest.mark.parametrize("name", ["kubeadm-upgrade", "node-rollout", "eks-anywhere", "maintenance-policy"])
def test_a_decision_log_opens_whole_and_takes_no_decision_for_a_new_one(name):
    stored = SAMPLES[f"0.2.0/{name}"]
    resource = stored["resource"]
    assert log_of(resource).plan == stored["planId"]
    assert_log_is_whole_and_has_seen_everything(resource, served(resource).rollout(HOME).options(resource).policy())


@samples_with("openHooks")
def test_an_open_hook_opens_whole_and_is_found_to_be_closed(stored):
    for config_map in stored["openHooks"]:
        (text,) = config_map["data"].values()
        hook = OpenHook.model_validate_json(text)
        assert_whole(text, hook)
        assert OpenHooks(HOME, ref_to(stored["resource"]))._ref(hook).name == name_of(config_map)


@samples_with("policy")
def test_a_policy_knows_its_child_and_has_nothing_new_to_pass_on(stored):
    policy = stored["policy"]
    assert_summary_is_whole_and_current(policy)
    assert_whole(policy["status"], PolicyStatus.model_validate(policy["status"]))
    child = Child.of(stored["resource"])
    assert (child.work, child.version, child.generation) == (Work.UPGRADE, "v1.34.3", policy["metadata"]["generation"])
    assert child.number == memory_of(policy).concluded + 1
    options = live_options(child.work, Intent.of(policy, {}))
    assert not changes(stored["resource"], steering(stored["resource"], options, Controls.of(policy)))


@samples_with("fleet")
def test_a_fleet_stands_where_it_stood_and_has_the_same_tokens(stored):
    fleet = stored["fleet"]
    promotion = Promotion.of(fleet)
    assert_summary_is_whole_and_current(fleet)
    assert_whole(fleet["status"], promotion.status)
    assert_log_is_whole_and_has_seen_everything(fleet, Policy())
    assert (promotion.problem, promotion.step) == ("", FleetStep(task=ClusterTask.ROLL_OUT, stage="production"))
    assert [promotion.approval("production").token] == stored["approved"]
    (resource,) = stored["inProd"]
    prod = promotion.cluster("prod")
    assert mirrored(promotion, prod.but(questions=[]), ref_to(resource), resource).questions == prod.questions


@samples_with("members")
def test_a_members_secret_describes_the_same_member(stored):
    for secret, member in zip(stored["secrets"], stored["members"], strict=True):
        assert is_member(secret)
        assert_whole(member, Member.of(secret))


@samples_with("plane")
def test_a_data_planes_runs_open_whole_and_have_the_same_tokens(stored):
    plane, failed, running = (stored[name] for name in ("plane", "failedRole", "runningRole"))
    for resource in (plane, failed, running):
        assert_summary_is_whole_and_current(resource)
        assert_whole(annotations_of(resource)["dataplane.slipway.dev/run"], runs.run_of(resource))
        assert not runs.is_wanted(resource)
    for role in (failed, running):
        assert_whole(annotations_of(role)[runs.ORDER], runs.order_of(role))
    assert tokens_asked(failed, "retry") == {runs.run_of(failed).retry_token}

    lease = stored["playbook"]
    playbook = leases.playbook_of(lease)
    assert (playbook.owner, leases.lease_ref(playbook, HOME.namespace).name) == (ref_to(running), name_of(lease))
    assert runs.is_due(running, playbook.token)
    assert leases.report_of(lease).task == "Install the packages"


@samples_with("lease")
def test_the_workers_claims_open_whole(stored):
    lease = stored["lease"]
    assert (CLAIMS.namespace, CLAIMS.name) == (lease["metadata"]["namespace"], name_of(lease))
    claims = all_claims(lease)
    assert claims.keys() <= {api.name for api in all_apis()}
    for key, text in annotations_of(lease).items():
        assert_whole(text, claims[key.removeprefix("claim.slipway.dev/")])


async def test_an_agents_journal_opens_whole_and_what_it_shows_as_done_does_not_run_again(tmp_path):
    files = SAMPLES["0.2.0/agent-journals"]["worker-1"]
    host = Host(tmp_path, execute=None)  # It can run nothing, so a command that is repeated fails the test.
    for name, text in files.items():
        host.write(f"{STATE}/{name}", text.encode())
    host.write("/proc/sys/kernel/random/boot_id", b"a-later-boot")
    units = set()
    for name in (name for name in files if name.startswith("journal/")):
        step = Path(name).stem
        entries = journal.Journal(host, step).entries()
        for line, entry in zip(files[name].splitlines(), entries, strict=True):
            assert_whole(line, entry)
            units.add(entry.unit)
        await AgentWork(host, step, entries[-1].attempt + 1).run(entries[-1].command, entries[-1].argv)
    (shown,) = journal.read(host)
    assert units and {command["unit"] for step in shown["steps"] for command in step["commands"]} == units
