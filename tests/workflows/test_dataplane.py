"""The workflows of a data plane, a Role and a Node."""

import pytest

from slipway_operator.activities.dataplane.deploy_steps import DeployActivities
from slipway_operator.activities.dataplane.launch import ANSIBLE_QUEUE, LaunchActivities
from slipway_operator.activities.dataplane.models import PLANE, PLANE_NODE, ROLE
from slipway_operator.activities.dataplane.plane_steps import PlaneActivities
from slipway_operator.activities.dataplane.setup_steps import SetupActivities
from slipway_operator.activities.dataplane.steps import DEPLOY_FAILED, Observation, Playbook
from slipway_operator.activities.requests import RequestActivities
from slipway_operator.core.status import Phase, Summary

WORKFLOWS = [PLANE.name, ROLE.name, PLANE_NODE.name]
OTHER_QUEUES = [ANSIBLE_QUEUE]
SET_UP = {
    ROLE: [
        SetupActivities.reserve_addresses,
        SetupActivities.register_names,
        SetupActivities.write_inventory,
        SetupActivities.check_input,
        SetupActivities.provision,
        SetupActivities.check_nodes,
    ],
    PLANE_NODE: [SetupActivities.write_inventory, SetupActivities.check_input],
}
role_and_node = pytest.mark.parametrize("kind", SET_UP, ids=["role", "node"])


def seen(phase=Phase.RUNNING, **more):
    return Observation(**{"summary": Summary(phase=phase), "fingerprint": "1"} | more)


def due(script, service, **more):
    return seen(playbook=Playbook(owner=script.owner, service=service, token=f"{service}.1"), **more)


async def passes(script, *steps):
    for step in steps:
        await script.answer(step, seen())


async def concludes(script, phase):
    await script.answer(DeployActivities.conclude, seen(phase))
    assert (await script.answer(RequestActivities.publish)).summary.phase == phase


async def following(script, kind):
    """It adopts a deploy whose playbook runs."""
    await script.start_for(kind)
    await script.answer(DeployActivities.prepare, due(script, "install", launched=True))
    return await script.called(DeployActivities.follow)


async def directing(script):
    """Returns the wait for the Roles."""
    await passes(script, PlaneActivities.prepare, PlaneActivities.sync_children, PlaneActivities.begin)
    assert not (await script.answer(PlaneActivities.direct_roles, seen(outcome="waiting"))).wait
    waiting = await script.called(PlaneActivities.direct_roles)
    assert waiting.argument.wait
    return waiting


@role_and_node
async def test_it_is_set_up_and_then_each_service_is_launched_on_the_ansible_queue_and_followed(script, kind):
    await script.start_for(kind)
    await passes(script, DeployActivities.prepare, *SET_UP[kind])
    await script.answer(DeployActivities.begin, due(script, "install"))
    for service, then in (("install", due(script, "activate")), ("activate", seen())):
        launch = await script.called(LaunchActivities.launch)
        assert (launch.argument.service, launch.info.task_queue) == (service, f"{script.queue}-{ANSIBLE_QUEUE}")
        launch.returns()
        assert (await script.answer(DeployActivities.follow, then)).playbook.service == service
    await passes(script, SetupActivities.hand_to_nova)
    await concludes(script, Phase.SUCCEEDED)
    assert await script.ends() == "COMPLETED"


async def test_a_pause_holds_the_next_service_and_no_edit_is_set_up_in_the_middle_of_a_deploy(script):
    (await following(script, ROLE)).returns(due(script, "activate", phase=Phase.PAUSED))
    await script.answer(RequestActivities.publish)
    assert await script.rests() is None
    await script.change()
    await script.reads_request(fingerprint="2")
    await script.answer(DeployActivities.prepare, due(script, "activate", fingerprint="2"))
    assert (await script.answer(LaunchActivities.launch)).service == "activate"
    await script.called(DeployActivities.follow)


@role_and_node
async def test_a_failed_service_is_summed_up_and_nova_gets_no_host(script, kind):
    (await following(script, kind)).fails("no space left on device", type=DEPLOY_FAILED)
    await concludes(script, Phase.FAILED)
    assert await script.ends() == "COMPLETED"


@role_and_node
async def test_a_cancellation_goes_to_the_resource_and_the_playbook_is_followed_to_its_end(script, kind):
    playbook = await following(script, kind)
    await script.handle.cancel()
    await script.answer(RequestActivities.cancel_resource)
    playbook.returns(seen(Phase.CANCELLED))
    await script.answer(DeployActivities.conclude, seen(outcome="superseded"))
    await script.reads_request()
    await passes(script, DeployActivities.prepare, *SET_UP[kind])
    await script.answer(DeployActivities.begin, seen(Phase.CANCELLED))
    await concludes(script, Phase.CANCELLED)
    assert await script.ends() == "CANCELED"


async def test_a_data_plane_writes_its_children_before_it_directs_them(script):
    await script.start_for(PLANE)
    (await directing(script)).returns(seen(Phase.SUCCEEDED))
    assert (await script.answer(RequestActivities.publish)).summary.phase == "Succeeded"
    assert await script.ends() == "COMPLETED"


async def test_an_edit_calls_a_wait_off_and_starts_over_without_moving_its_deadline(script):
    await script.start_for(PLANE)
    first = await directing(script)
    await script.change()
    await script.reads_request()
    assert first.stopped.is_set()
    second = await directing(script)
    assert second.argument.since == first.argument.since
    second.returns(seen(outcome="gone"))
    assert await script.ends() == "COMPLETED"


async def test_a_data_plane_that_is_refused_says_why_and_begins_no_deploy(script):
    await script.start_for(PLANE)
    await passes(script, PlaneActivities.prepare)
    for _ in ("as a local activity", "as a regular one"):
        (await script.called(PlaneActivities.sync_children)).fails("no such role")
    summary = (await script.answer(RequestActivities.publish)).summary
    assert (summary.phase, summary.message, summary.settled) == ("Failed", "no such role", True)
    assert await script.ends() == "FAILED"


async def test_a_cancelled_data_plane_waits_for_its_roles_to_stop(script):
    await script.start_for(PLANE)
    await directing(script)
    await script.handle.cancel()
    await script.answer(RequestActivities.cancel_resource)
    await script.reads_request()
    (await directing(script)).returns(seen(Phase.CANCELLED))
    await script.answer(RequestActivities.publish)
    assert await script.ends() == "CANCELED"
