import asyncio

import pytest

from slipway_operator.core.kinds import NODE
from slipway_operator.kube.client import Kube, path_of
from slipway_operator.kube.credentials import from_environment
from slipway_operator.kube.errors import KubeError
from tests.support import wait_until

WATCH = {"watch": "true", "fieldSelector": "metadata.name=cp-1"}


@pytest.fixture
def lab(make_lab):
    return make_lab(worker=False, proxy=True)


@pytest.fixture
async def kube(lab):
    async with Kube(from_environment(str(lab.home.kubeconfig("worker-by-proxy")))) as kube:
        yield kube


async def status_of(request):
    try:
        await request
    except KubeError as error:
        return error.code
    return 200


async def test_errors_strike_only_matching_requests_and_only_so_often(lab, kube):
    lab.fault("api-error", step="worker GET nodes cp-1", status=429, count=2)
    asked = ["worker-1", "cp-1", "cp-1", "cp-1"]
    assert [await status_of(kube.get(NODE, name)) for name in asked] == [200, 429, 429, 200]
    wait_until(lambda: {"worker-1", "cp-1"} <= {entry.get("objectRef", {}).get("name") for entry in lab.audit()})


async def test_a_write_takes_effect_though_its_reply_is_lost(lab, kube):
    lab.fault("api-lost-reply", step="PATCH nodes")
    assert await status_of(kube.patch(NODE, await kube.get(NODE, "cp-1"), {"spec": {"unschedulable": True}})) == 0
    assert lab.get("Node", "cp-1")["spec"]["unschedulable"]


async def test_an_outage_lasts_as_long_as_its_command_and_then_forbids(lab, kube):
    lab.fault("api-outage", step="daemon-reload", forbidden_for=3600)
    lab.fault("hang", step="daemon-reload")
    command = asyncio.create_task(asyncio.to_thread(lab.execute, "cp-1", "systemctl", "daemon-reload"))
    await asyncio.to_thread(wait_until, lab.ledger)
    assert await status_of(kube.get(NODE, "cp-1")) == 0
    lab.clear_faults("hang")
    await command
    assert await status_of(kube.get(NODE, "cp-1")) == 403
    lab.clear_faults()
    assert await status_of(kube.get(NODE, "cp-1")) == 200


async def test_a_watch_expires(lab, kube):
    async with kube.open("GET", path_of(NODE), params=WATCH) as watch:
        assert b"ADDED" in await watch.content.readline()
        lab.fault("api-expire-watches")
        assert b'"code": 410' in await watch.read()


async def test_a_silenced_watch_stays_open_while_new_requests_work(lab, kube):
    async with kube.open("GET", path_of(NODE), params=WATCH) as watch:
        assert b"ADDED" in await watch.content.readline()
        lab.fault("api-silence")
        lab.kubectl("cordon", "cp-1")
        assert (await kube.get(NODE, "cp-1"))["spec"]["unschedulable"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(watch.content.readline(), 1)
