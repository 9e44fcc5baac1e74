"""A MaintenancePolicy's workflow."""

from datetime import timedelta

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.maintenance.situation import PolicyVerdict
from slipway_operator.activities.maintenance.steps import Assessment, PolicyActivities
from slipway_operator.activities.requests import RequestActivities
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import Phase, Summary
from tests.workflows.stand_ins import now

WORKFLOWS = ["MaintenancePolicy"]
CHILD = Ref(kind=OPERATION, name="upgrade-1")


def assessment(action, fingerprint="1", **verdict):
    return Assessment(verdict=PolicyVerdict(action=action, reason="Testing", **verdict), fingerprint=fingerprint)


async def decides(script, action, **verdict):
    """Returns what it reports."""
    await script.answer(PolicyActivities.assess, assessment(action, **verdict))
    return await script.answer(PolicyActivities.report, [])


async def test_it_starts_a_rollout_follows_it_discards_it_and_sleeps_until_the_next_check(script):
    await script.start_for(MAINTENANCE_POLICY)
    manifest = OPERATION.new(CHILD.name)
    await decides(script, "start", manifest=manifest, fingerprint="2")
    started = await script.answer(PolicyActivities.start)
    assert (started.verdict.manifest, started.fingerprint) == (manifest, "2")

    await decides(script, "follow", child=CHILD)
    assert (await script.answer(PolicyActivities.steer)).child == CHILD
    assert await script.rests() == timedelta(minutes=10)
    await script.change()

    await decides(script, "sleep", discard=[CHILD], until=now() + timedelta(hours=1))
    assert (await script.answer(PolicyActivities.discard)).child == CHILD
    assert timedelta(minutes=59) < await script.rests() < timedelta(minutes=61)
    await script.change()

    await script.answer(PolicyActivities.assess, None)
    assert await script.ends() == "COMPLETED"


async def test_an_edit_during_an_assessment_is_not_slept_on(script):
    await script.start_for(MAINTENANCE_POLICY)
    outdated = await script.called(PolicyActivities.assess)
    await script.change()
    outdated.returns(assessment("sleep", until=now() + timedelta(hours=1)))
    await script.answer(PolicyActivities.report, [])
    reported = await decides(script, "stop", fingerprint="2", summary=Summary(settled=True))
    assert reported.verdict.summary.observed == "2"
    assert await script.ends() == "COMPLETED"


async def test_a_refusal_asks_for_a_retry_of_the_request_as_it_is_now(script):
    await script.start_for(MAINTENANCE_POLICY)
    (await script.called(PolicyActivities.assess)).fails("the admission policy is missing")
    await script.reads_request(fingerprint="2")
    summary = (await script.answer(PolicyActivities.report, [])).verdict.summary
    assert (summary.phase, summary.message, summary.settled) == ("Failed", "the admission policy is missing", True)
    assert [question.token for question in summary.questions] == ["Refused@2"]
    assert await script.ends() == "FAILED"


async def test_a_cancellation_goes_to_the_resource_and_the_rollout_in_hand_is_seen_to_its_end(script):
    await script.start_for(MAINTENANCE_POLICY)
    await decides(script, "follow", child=CHILD)
    await script.answer(PolicyActivities.steer)
    await script.rests()
    await script.handle.cancel()
    await script.answer(RequestActivities.cancel_resource)
    await decides(script, "follow", child=CHILD)
    await script.answer(PolicyActivities.steer)
    await script.rests()
    await script.change()
    await decides(script, "stop", summary=Summary(phase=Phase.CANCELLED, settled=True))
    assert await script.ends() == "CANCELED"
