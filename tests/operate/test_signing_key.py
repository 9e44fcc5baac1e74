import asyncio
import json

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.requests import Start
from slipway_operator.core.kinds import Ref
from slipway_operator.kube.client import Kube
from slipway_operator.kube.credentials import from_environment
from slipway_operator.lab.blocking import run_blocking
from slipway_operator.lab.settings import NAMESPACE
from slipway_operator.worker.signing.key import KEY_SECRET, StoredKey
from tests.support import wait_until
from tests.support.node_rollouts import echo, node_rollout


def test_workers_share_one_key_and_work_outlives_its_loss_and_an_unsigned_start(make_lab):
    async def start_together_and_lose_the_secret():
        async with Kube(from_environment(str(lab.home.kubeconfig("worker")), None)) as kube:
            keys = [StoredKey(kube, NAMESPACE) for _ in range(4)]
            await asyncio.gather(*(key.refresh() for key in keys))
            lab.delete("Secret", KEY_SECRET, NAMESPACE)
            keys.append(StoredKey(kube, NAMESPACE))
            for key in keys:
                await key.refresh()
            return {key.secret for key in keys}

    lab = make_lab(workers=1, pace=0, worker=False)
    assert len(run_blocking(start_together_and_lose_the_secret())) == 1
    lab.start_worker()
    job = node_rollout(lab, "job", steps=[echo("once")], drain=False, policy={"gates": ["start"]})
    job.until(saying="approv")

    forged = Start(owner=Ref(kind=NODE_ROLLOUT, name="other", uid=job.uid)).model_dump_json()
    start = ("--type=NodeRollout", "--task-queue=slipway", "--workflow-id=forged", f"--input={forged}")
    assert lab.run("temporal", "workflow", "start", *start).exit_code == 0
    wait_until(lambda: "TERMINATED" in lab.run("temporal", "workflow", "describe", "-w", "forged", "-o", "json").stdout)
    history = json.loads(lab.run("temporal", "workflow", "show", "--workflow-id=forged", "--output=json").stdout)
    assert not [each for each in history["events"] if each["eventType"].endswith("TASK_COMPLETED")]

    lab.kill_worker()
    lab.delete("Secret", KEY_SECRET, NAMESPACE)
    lab.start_worker()
    job.answer("approve")
    job.until("Succeeded")
    assert "migrated a workflow" in lab.logs()
    assert len(lab.ledger("echo once", node="worker-1")) == 1
