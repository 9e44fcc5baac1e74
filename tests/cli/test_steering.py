"""Rollouts steered and followed with nothing but the command."""

import json
import re
import signal
from html.parser import HTMLParser

import pytest
import yaml

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.core.status import user_annotations
from tests.support import wait_until
from tests.support.rollouts import TARGET, Rollout, assert_nothing_left, custom, kubelets

MARKUP = "<b id=from-node>disk</b> & [red]full[/red]"
NAME = "upgrade-v1-34-3"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_an_upgrade_fails_is_retried_and_leaves_a_record(make_lab, cli, tmp_path):
    lab = make_lab(workers=2)
    slipway = cli(lab)
    lab.fault("fail", "worker-1", "upgrade node", output=f"\x1b[2J{MARKUP}")
    failed = slipway("upgrade", "--to", "1.34.3", "--wait", code=1).stdout
    assert MARKUP in failed
    assert "\x1b" not in failed
    assert f"slipway retry operation/{NAME}" in failed
    status = json.loads(slipway("status", NAME, "-o", "json").stdout)
    assert (status["phase"], status["nodes"][-1]["node"], status["nodes"][-1]["state"]) == (
        "Failed",
        "worker-1",
        "failed",
    )
    assert "worker-1: kubeadm upgrade node failed" in slipway("list").stdout
    assert "nothing to approve: it is Failed" in slipway("approve", NAME, code=2).stderr
    assert "Choose from worker-1" in slipway("retry", NAME, "--node", "worker-2", code=2).stderr

    # The summary still says Failed when the wait begins.
    retried = slipway("retry", NAME, "--wait").stdout
    assert "Failed" not in retried
    assert "kubeadm upgrade node" in retried
    assert set(kubelets(lab).values()) == {TARGET}
    assert [run.exit for run in lab.ledger("upgrade node", node="worker-1")] == [1, 0]

    logs = json.loads(slipway("logs", NAME, "--node", "worker-1", "-o", "json").stdout)
    assert {entry["node"] for entry in logs} == {"worker-1"}
    tries = [
        (each["title"], each["attempt"], each["result"]) for each in logs if each["attempt"] > 1 or each["exitCode"]
    ]
    assert tries == [("kubeadm upgrade node", 1, "failed"), ("kubeadm upgrade node", 2, "done")]
    assert f"    {MARKUP}\n" in slipway("logs", NAME).stdout
    assert "Did you mean worker-1?" in slipway("logs", NAME, "--node", "wrker-1", code=2).stderr

    slipway("report", NAME, "-o", tmp_path / "ticket.html")
    page = Page((tmp_path / "ticket.html").read_text())
    assert MARKUP in page.text
    for words in ("Succeeded, 3 nodes in ", "Afterwards: done (attempt 2", "retried worker-1 in ", "by slipway"):
        assert words in page.text
    assert slipway("plan", NAME).stdout.strip() in page.text
    assert not [attributes for _, attributes in page.tags if attributes.keys() & {"id", "src", "href"}]
    assert [tag for tag, _ in page.tags].count("details") == 3
    assert [attributes.get("class") for tag, attributes in page.tags if tag == "i"].count("failed") == 1

    replayed = slipway("replay", status["workflowId"]).stdout.splitlines()
    assert len(replayed) > 4
    assert all(line.startswith("ok") for line in replayed)
    assert "is not a file" in slipway("replay", "operation/-/none/1", code=2).stderr

    assert "has ended (Succeeded)" in slipway("pause", NAME, code=2).stderr
    edited = OPERATION.new(NAME) | {"spec": {"upgrade": {"kubernetesVersion": "v1.34.4"}}}
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(edited))
    assert "already has its plan" in slipway("apply", "-f", tmp_path / "edited.yaml", code=2).stderr
    again = slipway("upgrade", "--to", TARGET, "--wait").stdout
    assert f"operation/{NAME}-2 created" in again
    assert "nothing to do" in again


def test_approve_pause_pacing_skip_and_cancel(make_lab, cli):
    lab = make_lab(workers=4)
    slipway = cli(lab)
    old_tokens = ",".join(f"old-{number}" for number in range(500))
    job = custom(lab, "fail", "pass", spec={"executionMode": "Controlled"}, approve=old_tokens)
    job.until("Running", "approval of worker-1")

    assert "--max-unavailable: zero" in slipway("set", "job", "--max-unavailable", "0", code=2).stderr
    slipway("set", "job", "--max-unavailable", "3", "--drain-force")
    wait_until(lambda: len(job.summary.questions) == 3)
    assert "up to 3 at a time" in slipway("plan", "job").stdout
    slipway("pause", "job")
    job.until("Paused")
    slipway("resume", "job")
    wait_until(lambda: job.summary.questions)

    def states():
        return {row["node"]: row for row in json.loads(slipway("status", "job", "-o", "json").stdout)["nodes"]}

    assert "approved: worker-2" in slipway("approve", "job", "--node", "worker-2", "--wait", code=1).stdout
    assert states().keys() == {"worker-2"}
    # Answers to questions that were never asked are taken off the resource.
    assert [token.partition("@")[0] for token in user_annotations(job.get())["approve"].split(",")] == [
        "01-custom/worker-2"
    ]
    slipway("skip", "job")
    wait_until(lambda: states()["worker-2"]["state"] == "done")

    slipway("set", "job", "--max-unavailable", "")
    wait_until(lambda: [question.node for question in job.summary.questions] == ["worker-1"])
    slipway("approve", "job", "--wait", code=1)
    slipway("skip", "job", "--whole-node")
    wait_until(lambda: states()["worker-1"]["state"] == "skipped")

    assert "Cancelled" in slipway("cancel", "job", "--wait").stdout
    last = slipway("watch", "job", "-o", "json", code=1).stdout.splitlines()[-1]
    assert json.loads(last)["phase"] == "Cancelled"
    told = slipway("logs", "job").stdout
    for words in ("paused", "resumed", "set max-unavailable=3", "approved worker-2", "left out worker-1", "cancelled"):
        assert re.search(rf"Z  {words}.*, by slipway \(lab-admin\)", told), told
    assert_nothing_left(lab)


@pytest.mark.slow
def test_a_wait_outlasts_an_absent_worker_and_an_api_outage(make_lab, background):
    lab = make_lab(workers=1, worker=False)
    waiting = background(lab, "renew-certs", "apiserver", "--wait")
    waiting.until_it_says("operation/renew-certs created")
    custom(lab, "pass", name="doomed")
    doomed, impatient = background(lab, "watch", "doomed"), background(lab, "watch", "renew-certs")
    for each, name in ((waiting, "renew-certs"), (doomed, "doomed"), (impatient, "renew-certs")):
        each.until_it_says(f"No worker has picked up operation/{name} yet")

    impatient.process.send_signal(signal.SIGINT)
    assert (impatient.exit_code(), "operation/renew-certs goes on without you" in impatient.output) == (130, True)
    lab.delete("Operation", "doomed")
    assert (doomed.exit_code(), "operation/doomed was deleted" in doomed.output) == (1, True)

    lab.kill("kube-apiserver")
    waiting.until_it_says("Lost sight of operation/renew-certs")
    lab.start("kube-apiserver")
    lab.start_worker()
    assert waiting.exit_code() == 0, waiting.output
    assert Rollout(lab, lab.get("Operation", "renew-certs")).summary.phase == "Succeeded"
    assert len(lab.ledger("certs renew apiserver")) == 1


def test_ctrl_c_names_the_resource_and_the_node_that_stays_cordoned(make_lab, background):
    lab = make_lab(workers=1)
    lab.fault("hang", "worker-1", "upgrade node")
    custom(lab, "kubectlDrain", "kubeadmUpgradeNode", "kubectlUncordon")
    watching = background(lab, "watch", "job")
    watching.until_it_says("kubeadm upgrade node")
    watching.process.send_signal(signal.SIGINT)
    assert watching.exit_code() == 130
    assert "operation/job goes on without you.\nStill cordoned: worker-1.\n" in watching.output
