"""The Temporal UI and the report, as Chromium renders them."""

import re
import shlex
from urllib.parse import quote

import pytest

from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.core.markdown import as_markdown
from slipway_operator.core.status import explanation
from tests.support import wait_until
from tests.support.browser import chromium
from tests.support.node_rollouts import WORKERS, node_rollout
from tests.support.rollouts import TARGET, Rollout, upgrade
from tests.support.workloads import guarded_workload

COMMAND = ["echo", "install", "--yes", "it's", '"quoted" `twice`', "1/2", "(c)...", "$HOME/$USER", "<b>a  b</b>"]
_DETAILS = "document.querySelector('iframe[id*=current-details]')?.contentDocument"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as started:
        yield started


class Ui:
    def __init__(self, browser, lab):
        self._browser, self._lab = browser, lab

    def open(self, workflow_id, tab):
        """As a link to the workflow does, it goes to the latest run."""
        browser = self._browser
        browser.open(f"{self._lab.temporal_ui}/namespaces/default/workflows/{quote(workflow_id, safe='')}")
        link = f"document.querySelector('a[href*=\"/{tab}\"][role=tab]')"
        wait_until(lambda: browser.evaluate(f"!!{link}"))
        browser.evaluate(f"{link}.click()")

    def page(self, workflow_id):
        """The text of the workflow's current details, with its white space as it would be copied."""
        self.open(workflow_id, "user-metadata")
        return wait_until(lambda: self._browser.evaluate(f"{_DETAILS}?.querySelector('main')?.innerText.trim()"))

    def each(self, selector, what="innerText"):
        return self._browser.evaluate(f"[...{_DETAILS}.querySelectorAll('{selector}')].map(each => each.{what})")

    def rows(self):
        """The labels in the timeline that is open. The workflow's own row has none."""
        labels = "[...document.querySelectorAll('svg g[role=button]')].map(each => each.textContent.trim())"
        return wait_until(lambda: [*filter(None, self._browser.evaluate(labels))])

    def click(self, label):
        choices = "[...document.querySelectorAll('button, [role=menuitem]')]"
        found = f"{choices}.find(each => each.innerText.trim().split('\\n')[0] == '{label}')"
        wait_until(lambda: self._browser.evaluate(f"!!{found}"))
        self._browser.evaluate(f"{found}.click()")


def words(text):
    """Only an apostrophe in prose may be curled, and commands have blocks of their own."""
    return re.sub("[\u2018\u2019]", "'", text).replace("`", "").split()


def says_what_status_does(ui, rollout):
    """Returns the page. It is told a moment after the resource is."""

    def agrees():
        page, summary = ui.page(rollout.workflow_id), rollout.summary
        said = " ".join(words("\n".join(explanation(summary))))
        return summary.phase in page.splitlines()[0] and said in " ".join(words(page)) and page

    return wait_until(agrees, timeout=20)


def test_an_operations_page_follows_it_through_every_hold_to_its_end(make_lab, browser, tmp_path):
    lab = make_lab(workers=4, pace=0)
    ui = Ui(browser, lab)
    lab.fault("fail", "worker-2", "install", output="E: no space left", count=2)
    steps = [{"name": "install the security updates", "command": COMMAND}]
    job = node_rollout(lab, nodeSelector=WORKERS, steps=steps)

    stage = f"{job.workflow_id}/{job.until('Failed').stage_name}"
    says_what_status_does(ui, job)
    pasted = [line for block in ui.each("pre") for line in block.splitlines()]
    assert COMMAND in [shlex.split(line) for line in pasted] and "slipway retry noderollout/job" in pasted
    assert ui.each("a", "pathname") == [f"/namespaces/default/workflows/{quote(stage, safe='')}"]
    closed = ui.page(f"{stage}/worker-2")
    assert "worker-2: failed" in closed and "retry" not in closed and shlex.split(ui.each("pre")[0]) == COMMAND

    job.answer("retry")
    job.until("Failed")
    job.set(window="Mon 00:00-00:01")
    job.answer("retry")
    job.until("Running", "2 of 4 nodes done")
    assert not job.until("Running", "the maintenance window").seconds_left
    page = says_what_status_does(ui, job)
    assert "2 of 4 nodes" in page and "slipway set noderollout/job --window ''" in ui.each("pre")[0]

    remaining = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["worker-3", "worker-4"]}
    only_there = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [{"matchExpressions": [remaining]}]}
    }
    guarded_workload(lab, "db", replicas=2, min_available=2, pod={"affinity": {"nodeAffinity": only_there}})
    lab.kubectl("cordon", "worker-3", "worker-4")
    job.set(window=None)
    held = job.until("Running", "held by PodDisruptionBudget default/db")
    page = says_what_status_does(ui, job)
    assert "working on worker-3" in page and "slipway cancel noderollout/job" in page
    assert held.blocked and "left" not in lab.slipway("status", "job").stdout.splitlines()[0]

    job.set(cancel="true")
    assert "Still cordoned, since someone else cordoned it: worker-3." in job.until("Cancelled").message
    wait_until(lambda: ui.page(job.workflow_id).startswith("Cancelled"))
    for workflow_id in (job.workflow_id, stage, f"{stage}/worker-1", f"{stage}/worker-3"):
        assert not re.search("running|retry", ui.page(workflow_id), re.IGNORECASE)

    lab.slipway("report", "job", "-o", tmp_path / "report.html")
    browser.open((tmp_path / "report.html").as_uri(), width=360)
    report = " ".join(browser.evaluate("document.body.innerText").split())
    assert re.search(r"Cancelled midway worker-3 in \S+ Not done: drain, .* Never reached \S+ worker-4 ", report)
    widths = "[...document.querySelectorAll('details[open] li > span:first-of-type')].map(each => each.offsetWidth)"
    assert min(browser.evaluate(widths)) > 250 and browser.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_cancel_that_waits_a_policy_and_a_finished_stage_read_as_they_are(make_lab, browser):
    lab = make_lab(workers=1, pace=0)
    ui = Ui(browser, lab)
    (lab.root("worker-1") / "run").mkdir(exist_ok=True)
    (lab.root("worker-1") / "run/reboot-required").touch()
    policy = Rollout(lab, lab.apply(MAINTENANCE_POLICY.new("cluster") | {"spec": {"reboot": "IfRequired"}}))
    wait_until(lambda: lab.ledger("systemctl reboot") and policy.summary.phase == "Succeeded")
    (reboot,) = wait_until(lambda: len(found := lab.list("NodeRollout")) == 1 and found)
    page = wait_until(lambda: "Next check: 20" in (text := ui.page(policy.workflow_id)) and text)
    assert "Keeps: nodes rebooted when they ask" in page
    for which in ("last", "next"):
        assert policy.status[f"{which}CheckTime"].replace("T", " ") in page
    assert quote(Rollout(lab, reboot).workflow_id, safe="") in ui.each("a", "pathname")[0]

    lab.fault("hang", step="linger")
    job = node_rollout(lab, nodeSelector=WORKERS, drain=False, steps=[{"name": "a", "command": ["echo", "linger"]}])
    wait_until(lambda: lab.ledger("linger"))
    stage = f"{job.workflow_id}/{job.summary.stage_name}"
    job.set(cancel="true")
    job.until("Cancelling", "--override command/worker-1")
    says_what_status_does(ui, job)
    lab.clear_faults()
    job.until("Cancelled")

    job = node_rollout(lab, "again", nodeSelector=WORKERS, drain=False, steps=[{"name": "a", "command": ["echo"]}])
    job.until("Succeeded")
    stage = f"{job.workflow_id}/{stage.rpartition('/')[2]}"
    assert ui.page(stage).startswith("Done") and "Running" not in browser.evaluate("document.body.innerText")
    ui.open(stage, "timeline")
    assert "worker-1" in ui.rows()
    for label in ("Filter", "None", "Child Workflow"):
        ui.click(label)
    wait_until(lambda: ui.rows() == ["worker-1"], timeout=20)


@pytest.mark.slow
def test_nodes_are_most_of_the_timeline_of_an_upgrades_workers(make_lab, browser):
    """As on real nodes, a drain outlasts the next node's preparation, and no node takes less than ten seconds."""
    lab = make_lab(workers=10, pace=0.5)
    slow_to_start = {"metadata": {"annotations": {"lab.slipway.dev/startup-seconds": "10"}}}
    guarded_workload(lab, replicas=30, min_available=0)
    lab.patch("Deployment", "shop", {"spec": {"template": slow_to_start}}, "default")
    lab.kubectl("rollout", "status", "deployment/shop")
    job = upgrade(lab)
    job.until("Succeeded", timeout=300)
    ui = Ui(browser, lab)
    ui.open(f"{job.workflow_id}/{TARGET}-04-upgrade-worker", "timeline")
    of_nodes = [row for row in ui.rows() if re.fullmatch(r"(prepare )?worker-\d+", row)]
    assert len(of_nodes) == 20 > len(ui.rows()) / 2


def test_nothing_that_a_node_prints_is_changed_or_read_as_markup(make_lab, browser):
    text = """Try --force -- or ---, "this one" and 'that' 3/4 (c) (tm) a...b $x$ 5" <i>y</i> &amp; *b* [z](/a)"""
    markdown = as_markdown("Failed", text, {})
    browser.open(f"{make_lab(workers=0, worker=False).temporal_ui}/render?content={quote(markdown)}")
    assert browser.evaluate("document.querySelector('p + p').innerText") == text
    assert not browser.evaluate("document.querySelectorAll('main a, main i, main em, main sup').length")
