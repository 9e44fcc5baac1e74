"""Two clusters on one task queue, and two Temporals on one cluster, are refused. What is legitimate goes on."""

import asyncio
import json
from datetime import timedelta

import pytest

from slipway_operator.core.errors import BadInput
from slipway_operator.worker import cluster_lease, task_queue
from slipway_operator.worker.cluster_lease import Pairing
from slipway_operator.worker.connections import connect_temporal, open_context
from slipway_operator.worker.settings import Settings
from slipway_operator.worker.task_queue import Identity, cluster_id
from tests.support import wait_until
from tests.support.rollouts import custom


def doctor(lab, **env):
    findings = json.loads(lab.slipway("doctor", "-o", "json", env=env).stdout)
    return next(finding for finding in findings if finding["check"] == "pairing")


@pytest.fixture
async def start(monkeypatch):
    """`await start(lab, **settings)` does what a worker does before it polls, and returns its hold."""
    monkeypatch.setattr(cluster_lease, "_TIME_TO_OBJECT", timedelta(seconds=2))
    monkeypatch.setattr(cluster_lease, "_BETWEEN_LOOKS", 0.2)
    contexts, holds = [], []

    async def worker(lab, apis=("kubeadm",), **given):
        own = {"kubeconfig": str(lab.home.kubeconfig("worker")), "temporal_address": lab.temporal_address}
        settings = Settings.load(**own | given)
        contexts.append(context := open_context(settings))
        me = Identity.of_this_process(await cluster_id(context.kube))
        paired = Pairing(context.home, await connect_temporal(settings), settings, me, apis)
        await paired.establish()
        holds.append(asyncio.create_task(paired.hold()))
        return holds[-1]

    yield worker
    for hold in holds:
        hold.cancel()
    for context in contexts:
        await context.close()


async def test_a_second_temporal_or_a_second_cluster_is_refused_and_named(make_lab, second_lab, start, monkeypatch):
    lab, other = make_lab(workers=1), second_lab(control_planes=0, workers=0)
    lab.run("temporal", "operator", "namespace", "create", "--namespace", "rival")
    wait_until(lambda: lab.run("temporal", "workflow", "count", "--namespace", "rival").exit_code == 0)
    refused = lab.slipway("worker", env={"TEMPORAL_NAMESPACE": "rival"})
    claim = f"task queue slipway in namespace default at {lab.temporal_address}"
    assert (refused.exit_code, "worker started" in refused.stderr) == (2, False)
    assert claim in refused.stderr and "stop all of its workers" in refused.stderr
    assert claim in doctor(lab, TEMPORAL_NAMESPACE="rival")["detail"]

    shared = {"temporal_address": lab.temporal_address}
    custom(lab, "pass", gates="start").until(saying="approval")
    with pytest.raises(BadInput, match=r"(?s)slipway serves another cluster.*its own --task-queue"):
        await start(other, **shared)
    assert doctor(lab, KUBECONFIG=str(other.kubeconfig))["result"] == "failed"
    monkeypatch.setattr(task_queue, "_POLLER_ALIVE", timedelta(0))
    wait_until(
        lambda: "operation/-/" in lab.run("temporal", "workflow", "list", "-q", "ExecutionStatus='Running'").stdout
    )
    with pytest.raises(BadInput, match=r"running workflows of another cluster .*operation/-/"):
        await start(other, **shared)
    assert not (await start(other, task_queue="other", **shared)).done()
    assert lab.processes.pid("worker")


async def test_replicas_other_apis_a_lost_database_and_a_move_all_go_on(make_lab, start):
    def claims():
        found = lab.get("Lease", "slipway-workers", "kube-system")["metadata"]["annotations"]
        return {key.rpartition("/")[2]: json.loads(claim) for key, claim in found.items()}

    lab = make_lab(control_planes=0, workers=0, worker=False)
    replicas = [
        await start(lab),
        await start(lab, temporal_address=lab.temporal_address.replace("127.0.0.1", "localhost")),
    ]
    others = [await start(lab, ["gardener"], task_queue="seed"), await start(lab, [], task_queue="only-ansible")]
    before = claims()["kubeadm"]["namespaceId"]
    await asyncio.to_thread(lab.wipe_temporal)
    await asyncio.to_thread(wait_until, lambda: before not in json.dumps(claims()))
    replicas.append(await start(lab))
    with pytest.raises(BadInput, match="kubeadm API belongs to another Temporal or task queue"):
        await start(lab, task_queue="new")
    assert not any(hold.done() for hold in replicas + others)

    for hold in replicas:
        hold.cancel()
    assert not (await start(lab, task_queue="new")).done()
    assert {api: claim["taskQueue"] for api, claim in claims().items()} == {"kubeadm": "new", "gardener": "seed"}


async def test_a_worker_that_may_not_claim_still_starts(make_lab, start, tmp_path):
    lab = make_lab(control_planes=0, workers=0, worker=False)
    config = json.loads(lab.kubeconfig.read_text())
    config["users"][0]["user"]["as"] = "someone-without-roles"
    (tmp_path / "config").write_text(json.dumps(config))
    hold = await start(lab, kubeconfig=str(tmp_path / "config"))
    await asyncio.sleep(0.5)
    assert not hold.done() and not lab.find("Lease", "slipway-workers", "kube-system")
