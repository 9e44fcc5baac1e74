"""Notifications and metrics, from real workers to a webhook on loopback."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import urllib3
import yaml
from temporalio.client import Client

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.notifications import notifications
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.status import Summary
from slipway_operator.lab.blocking import run_blocking
from slipway_operator.lab.ports import free_port
from slipway_operator.worker.settings import Settings
from tests.support import wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import WORKERS, echo, node_rollout

SECRET = "s3cr3t-path"
ALERTS = Path(__file__).parents[2] / "deploy" / "alerts.yaml"


def test_two_workers_tell_each_event_once_and_export_what_the_alerts_ask_for(make_lab, webhook):
    base, metrics = f"http://127.0.0.1:{webhook.server_port}", f"127.0.0.1:{free_port()}"
    env = {
        "SLIPWAY_WEBHOOK_URL": f"{base}/json/{SECRET}",
        "SLIPWAY_SLACK_WEBHOOK_URL": f"{base}/slack/{SECRET}",
        "SLIPWAY_BLOCKED_AFTER": "3s",
        "SLIPWAY_APIS": "node-rollout",
    }
    lab = make_lab(workers=1, worker=False)
    lab.start_worker(env, name="second-worker", wait=False)
    lab.start_worker(env | {"SLIPWAY_METRICS_ADDRESS": metrics})
    wait_until(lambda: "worker started" in lab.logs("second-worker"))

    def told(event):
        return [each for each in webhook.received["json"] if each["event"] == event]

    def exported(name, *labels):
        lines = urllib3.request("GET", f"http://{metrics}/metrics").data.decode().splitlines()
        series = [line for line in lines if re.match(rf"{name}\b", line) and all(label in line for label in labels)]
        return sum(float(line.split()[-1]) for line in series)

    lab.fault("hang", step="patch")
    lab.fault("fail", step="patch", output="disk full")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("patch")], drain=False, policy={"gates": ["start"]})
    wait_until(lambda: told("awaiting-approval"))
    job.answer("approve")
    wait_until(lambda: any("worker-1" in each["waitingFor"] for each in told("blocked")))
    wait_until(lambda: exported("slipway_stalled_seconds", 'kind="NodeRollout"') >= 1)
    lab.clear_faults("hang")
    assert "disk full" in wait_until(lambda: told("failed"))[0]["message"]
    wait_until(lambda: exported("slipway_resources", 'kind="NodeRollout"', 'phase="Failed"') == 1)
    job.answer("retry")
    (done,) = wait_until(lambda: told("done"))
    assert done.items() >= {"kind": "NodeRollout", "name": "job", "done": 1, "workflowId": job.workflow_id}.items()

    assert not webhook.received["slack"]
    webhook.dead = False
    wait_until(lambda: "NodeRollout job is done" in [each["text"] for each in webhook.received["slack"]])
    assert set(Counter(each["id"] for each in webhook.received["json"]).values()) == {1}
    assert (len(told("awaiting-approval")), len(told("failed")), len(told("done"))) == (1, 1, 1)

    async def histories():
        client = await Client.connect(lab.temporal_address)
        ids = [job.workflow_id, f"notify/slack/failed/{told('failed')[0]['id']}", f"notify/json/done/{done['id']}"]
        handles = [client.get_workflow_handle(each) for each in ids]
        found = [event for handle in handles async for event in handle.fetch_history_events()]
        return "".join(map(str, [*found, (await handles[1].describe()).raw_description]))

    logs = lab.logs() + lab.logs("second-worker")
    assert "the slack webhook did not answer" in logs
    for text in (logs, run_blocking(histories()), json.dumps([job.get(), lab.list("Event")])):
        assert SECRET not in text
        assert base.removeprefix("http://") not in text
    save_history(lab, f"notify/json/done/{done['id']}", "notify-sent")

    async def fail_a_workflow_task():
        client = await Client.connect(lab.temporal_address)
        await client.start_workflow("Operation", id="not-served-here", task_queue="slipway")

    lab.kill("second-worker")
    run_blocking(fail_a_workflow_task())
    wait_until(lambda: exported("temporal_workflow_task_execution_failed", 'task_queue="slipway"'), timeout=60)
    wait_until(lambda: exported("slipway_resources", 'phase="Succeeded"') == 1)
    text = urllib3.request("GET", f"http://{metrics}/metrics").data.decode()
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        if rule["alert"] == "SlipwayCertificatesExpireSoon":
            continue  # These workers serve no policies. tests/maintenance reads that metric.
        selectors = re.findall(r"\b((?:slipway|temporal)_\w+)(?:\{(.*?)\})?", rule["expr"])
        assert selectors
        for name, label in selectors:
            assert re.search(rf"^{name}\b.*{label}", text, re.MULTILINE), rule["alert"]


def test_slack_gets_a_nodes_output_as_plain_text():
    summary = Summary(phase="Failed", message="<!channel> *look*", settled=True)
    (failed,) = notifications(Ref(kind=NODE_ROLLOUT, name="job", uid="1"), summary, blocked=False)
    body = failed.body("slack")
    assert body["text"] == "NodeRollout job failed"
    assert body["blocks"][1]["text"] == {"type": "plain_text", "text": "<!channel> *look*"}


def test_a_mistyped_webhook_is_refused_without_being_shown(monkeypatch):
    monkeypatch.setenv("SLIPWAY_WEBHOOK_URL", f"htps:/{SECRET}")
    with pytest.raises(BadInput, match=r"SLIPWAY_WEBHOOK_URL.*starts with https://") as refusal:
        Settings.load()
    assert SECRET not in str(refusal.value)
