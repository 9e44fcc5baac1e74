"""FleetRollouts over real clusters. The hub's own cluster doubles as the member that has a worker of its own."""

import base64
import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml
from temporalio.client import Client

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.objects import is_true, name_of
from slipway_operator.lab.blocking import run_blocking
from tests.support import stays, wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import echo
from tests.support.rollouts import TARGET, Rollout, agents, assert_nothing_left, kubelets, repeats

HOME = "slipway-system"
EXAMPLE = Path(__file__).parents[2] / "examples/fleet/promotion.yaml"
SOAKED = "v1.34.2"
UPGRADE = {"kind": "Operation", "spec": {"upgrade": {"kubernetesVersion": TARGET}}}
PATCH = {"kind": "NodeRollout", "spec": {"drain": False, "steps": [echo("one"), echo("two")]}}


@pytest.fixture
def third_lab(_fresh_lab):
    return lambda **fleet: _fresh_lab("third-lab", fleet, temporal=False, worker=False)


def run(hub, *args, exits=0, **options):
    result = hub.slipway(*args, **options)
    assert result.exit_code == exits, result.output
    return result.output


def add(hub, name, lab, *flags):
    return run(hub, "fleet", "add", name, "--kubeconfig", lab.kubeconfig, *flags)


def promote(hub, template, *stages, name="change"):
    return Rollout(hub, hub.apply(FLEET_ROLLOUT.new(name) | {"spec": {"template": template, "stages": list(stages)}}))


def entry(fleet, name):
    return next(each for each in fleet.status["clusters"] if each["name"] == name)


def edit_status(fleet, *edits):
    fleet.lab.kubectl(
        "patch", "fleetrollout", fleet.name, "--subresource=status", "--type=json", "-p", json.dumps(edits)
    )


def token_of(hub, member):
    kubeconfig = json.loads(base64.b64decode(hub.get("Secret", f"slipway-member-{member}", HOME)["data"]["kubeconfig"]))
    return kubeconfig["users"][0]["user"]["token"]


def may(lab, token, *what):
    return lab.kubectl("--token", token, "auth", "can-i", *what, check=False).stdout.strip() == "yes"


def is_untouched(lab):
    return not lab.timeline("cordon", "kubelet", "api-server") and not lab.ledger("upgrade") and not lab.ledger("echo")


def everything_in_temporal(hub, uid=""):
    """Each workflow's task queue by its id, and the text of every history with its payloads decoded.

    Earlier tests have used the same Temporal, so `uid` keeps it to one resource's workflows.
    """

    async def fetch():
        client = await Client.connect(hub.temporal_address)
        runs = [each async for each in client.list_workflows() if uid in each.id]
        handles = [client.get_workflow_handle(each.id, run_id=each.run_id) for each in runs]
        return {each.id: each.task_queue for each in runs}, [(await h.fetch_history()).to_json() for h in handles]

    queues, histories = run_blocking(fetch())
    payloads = re.findall(r'"data": "([^"]*)"', "\n".join(histories))
    return queues, "\n".join([*histories, *(base64.b64decode(each).decode("latin-1") for each in payloads)])


def details_of(hub, workflow_id):
    async def fetch():
        client = await Client.connect(hub.temporal_address)
        answer = await client.get_workflow_handle(workflow_id).query("__temporal_workflow_metadata")
        return answer.current_details

    return run_blocking(fetch())


def test_a_change_reaches_production_only_past_checks_a_soak_and_an_approval(make_lab, second_lab):
    hub = make_lab(workers=0, pace=0.05)
    prod = second_lab(workers=0, pace=0.05)
    assert "Its own worker serves it" in add(hub, "dev", hub)
    assert "The hub serves it" in add(hub, "prod", prod, "--no-own-worker", "--label", "env=prod")
    dev_token = token_of(hub, "dev")
    prod_token = token_of(hub, "prod")
    assert may(prod, prod_token, "patch", "nodes") and not may(prod, prod_token, "get", "secrets", "-n", HOME)
    assert may(hub, dev_token, "create", "operations") and not may(hub, dev_token, "patch", "nodes")

    prod.call("remove_images", node="cp-1", names=["pause"])
    prod.fault("missing-image", step="pause", count=0)
    production = {"name": "production", "clusterSelector": {"matchLabels": {"env": "prod"}}, "approval": True}
    to_a_minor = {"kind": "Operation", "spec": {"upgrade": {"kubernetesVersion": "v1.34"}}}
    fleet = promote(hub, to_a_minor, {"name": "dev", "clusters": ["dev"], "soak": "1h"}, production)
    assert fleet.until("Failed").message.startswith("prod: cp-1: ")
    wait_until(lambda: entry(fleet, "dev")["state"] == "Checked")
    assert is_untouched(hub)
    # As if dev's check had passed before the mirror's latest patch came out. Production's is checked again.
    assert fleet.status["releases"] == entry(fleet, "dev")["releases"] != [SOAKED]
    edit_status(fleet, {"op": "replace", "path": "/status/releases", "value": [SOAKED]})
    prod.clear_faults()
    fleet.answer("retry")

    assert f"The release for every cluster is {SOAKED}" in fleet.until("Running", "the soak of dev").message
    assert entry(fleet, "prod")["plan"].startswith(f"Upgrade to {SOAKED}")
    assert kubelets(hub) == {"cp-1": SOAKED} and not agents(prod)
    stages = fleet.get()["spec"]["stages"]
    hub.set_version("cp-1", kubelet=hub.fleet.version)
    wait_until(lambda: kubelets(hub) == {"cp-1": hub.fleet.version})
    fleet.patch({"spec": {"stages": [stages[0] | {"soak": "2h"}, stages[1]]}})  # Any edit prompts a look.
    fleet.until("Failed", f"cp-1 runs {hub.fleet.version}, and not {SOAKED}")
    hub.set_version("cp-1", kubelet=SOAKED)
    wait_until(lambda: kubelets(hub) == {"cp-1": SOAKED} and is_true(hub.get("Node", "cp-1"), "Ready"))
    fleet.answer("retry")
    wait_until(lambda: entry(fleet, "dev").get("soakFrom") and not entry(fleet, "dev").get("failed"))
    hub.fault("kubelet-down", "cp-1")
    wait_until(lambda: not is_true(hub.get("Node", "cp-1"), "Ready"))
    fleet.patch({"spec": {"stages": [stages[0] | {"soak": "2s"}, stages[1]]}})
    fleet.until("Failed", "dev: its soak failed: cp-1 is not Ready")
    assert is_true(fleet.get(), "Stalled")
    hub.clear_faults()
    wait_until(lambda: is_true(hub.get("Node", "cp-1"), "Ready"))
    assert "will retry dev" in run(hub, "retry", "change")

    fleet.until("Running", "approval of the stage production")
    assert is_untouched(prod)
    # An earlier release of Slipway recorded none, so the hub has to ask dev what it got.
    edit_status(
        fleet, *({"op": "remove", "path": f"/status{at}/releases"} for at in ("", "/clusters/0", "/clusters/1"))
    )
    prod.fault("hang", "cp-1", "upgrade apply")
    fleet.answer("approve")
    wait_until(lambda: prod.ledger("upgrade apply"))
    (operation,) = (Rollout(prod, each) for each in prod.list("Operation"))
    link = f"(/namespaces/default/workflows/{quote(operation.workflow_id, safe='')})"
    wait_until(lambda: link in details_of(hub, f"{fleet.workflow_id}/rollout/prod"))
    hub.kill_worker()
    hub.start_worker(wait=False)
    prod.clear_faults()
    fleet.until("Succeeded", "2 clusters got the change")
    assert kubelets(prod) == {"cp-1": SOAKED} and repeats(hub) == repeats(prod) == {}
    assert operation.summary.phase == "Succeeded"
    assert_nothing_left(prod)

    queues, text = everything_in_temporal(hub)
    assert queues[operation.workflow_id] == "slipway.member.prod" and "slipway.member.dev" not in queues.values()
    assert "upgrade apply" in text
    for secret in (dev_token, prod_token, prod.home.api_url() + '"'):
        assert secret not in text + hub.logs() + json.dumps(fleet.get())
    save_history(hub, fleet.workflow_id, "fleet-promotion")


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_three_clusters_through_a_killed_worker_and_an_outage(make_lab, second_lab, third_lab, tmp_path):
    hub = make_lab(workers=1, pace=0.05)
    east, west = (make(workers=1, pace=0.05) for make in (second_lab, third_lab))
    add(hub, "dev", hub)
    for name, lab in (("east", east), ("west", west)):
        add(hub, name, lab, "--no-own-worker", "--label", "env=prod")
    assert re.search(r"west +the hub +env=prod +2/2 nodes Ready, v1.33.5", run(hub, "fleet", "list"))
    manifest = yaml.safe_load(EXAMPLE.read_text())
    manifest["spec"]["stages"][0]["soak"] = "8s"
    manifest["spec"]["stages"][1]["maxConcurrent"] = 2
    plan = run(hub, "plan", "-f", "-", input=json.dumps(manifest))
    assert "3 clusters in 2 stages" in plan and re.search(rf"west +Upgrade to {TARGET}: 2 nodes", plan)
    assert all(not lab.list("Operation") for lab in (hub, east, west))

    run(hub, "apply", "-f", "-", input=json.dumps(manifest))
    fleet = Rollout(hub, hub.get("FleetRollout", "to-1-34"))
    fleet.until("Running", "the soak of dev", timeout=300)
    hub.kill_worker()
    hub.start_worker(wait=False)
    fleet.until("Running", "approval of the stage production")
    assert is_untouched(east) and is_untouched(west)
    assert "has unfinished work: fleetrollout/to-1-34" in run(hub, "fleet", "remove", "east", exits=2)
    assert re.search(rf"east +Upgrade to {TARGET}: 2 nodes", run(hub, "plan", "to-1-34"))

    for lab in (east, west):
        lab.fault("hang", "cp-1", "upgrade apply")
    run(hub, "approve", "to-1-34")
    wait_until(lambda: east.ledger("upgrade apply") and west.ledger("upgrade apply"))
    east.kill("kube-apiserver")
    hub.kill_worker()
    hub.start_worker(wait=False)
    for lab in (east, west):
        lab.clear_faults()
    fleet.until("Running", "east: unreachable since")
    wait_until(lambda: entry(fleet, "west")["state"] == "Succeeded", timeout=300)
    status = run(hub, "status", "to-1-34")
    assert re.search(r"east +production +Unreachable", status) and "west/worker-1" in status
    east.start("kube-apiserver")
    assert "3 clusters got the change" in run(hub, "watch", "to-1-34")
    for lab in (hub, east, west):
        assert set(kubelets(lab).values()) == {TARGET} and repeats(lab) == {}
        assert_nothing_left(lab)
    run(hub, "report", "to-1-34", "-o", tmp_path / "report.html")
    for words in ("east/worker-1", "approved clusters in production", "ClusterUnreachable"):
        assert words in (tmp_path / "report.html").read_text()

    token = token_of(hub, "east")
    assert "tokens there are revoked" in run(hub, "fleet", "remove", "east")
    wait_until(lambda: not may(east, token, "list", "nodes"))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_failures_windows_and_steering(make_lab, second_lab):
    hub = make_lab(workers=0, pace=0.05)
    prod = second_lab(workers=1, pace=0.05)
    for kind in ("CustomResourceDefinition", "ValidatingAdmissionPolicyBinding", "PriorityClass"):
        for each in prod.list(kind):
            if "slipway" in name_of(each):
                prod.delete(kind, name_of(each))
    prod.delete("ServiceAccount", "slipway-worker", HOME)
    wait_until(lambda: not prod.find("CustomResourceDefinition", "nodetasks.slipway.dev"))
    wait_until(lambda: not [each for each in prod.list("CustomResourceDefinition") if "slipway" in name_of(each)])
    add(hub, "dev", hub)
    assert "The hub serves it" in add(hub, "prod", prod)
    both = {"name": "all", "clusters": ["prod", "dev"]}

    # A failure names cluster, node and command, and stops the clusters that have not started.
    prod.fault("fail", "worker-1", "echo one", output="disk full", count=0)
    fleet = promote(hub, PATCH, both | {"soak": "1h"})
    message = fleet.until("Failed").message
    assert all(words in message for words in ("prod: worker-1: ", "echo one", "disk full", "retry fleetrollout/change"))
    assert "noderollout/" not in message
    stays(lambda: is_untouched(hub))
    run(hub, "retry", "change", "--wait", exits=1)
    assert len(prod.ledger("echo one", node="worker-1")) == 2
    run(hub, "skip", "change", "--cluster", "prod")
    fleet.until("Running", "the soak of all")
    assert len(prod.ledger("echo two")) == 2 and len(hub.ledger("echo")) == 2

    # A new workflow goes on from the status, and the member's own HealthChecks judge its soak.
    hub.wipe_temporal()
    target = {"apiVersion": "v1", "resource": "nodes", "name": "$(NODE_NAME)"}
    check = {"target": target, "expression": "object.metadata.name != 'worker-1'"}
    prod.apply(HEALTH_CHECK.new("storage") | {"spec": check})
    hub.kill_worker()
    hub.start_worker()
    fleet.until("Failed", "prod: its soak failed: HealthCheck storage does not hold")
    prod.delete("HealthCheck", "storage")
    fleet.patch({"spec": {"stages": [both | {"soak": "1s"}]}})
    run(hub, "skip", "change", "--wait")
    assert "Skipped: prod" in fleet.summary.message and len(hub.ledger("echo")) == 2

    # A closed window lets the next cluster go first. Pause and cancel reach the member.
    prod.clear_faults()
    add(hub, "prod", prod, "--window", "Mon 03:00-03:01", "--time-zone", "Pacific/Chatham")
    fleet = promote(hub, PATCH, both, name="again")
    wait_until(lambda: entry(fleet, "dev")["state"] == "Succeeded")
    fleet.until("Running", "prod: waiting for its window, which opens")
    prod.fault("hang", "cp-1", "echo one")
    add(hub, "prod", prod, "--window", "")
    wait_until(lambda: len(prod.ledger("echo one", node="cp-1")) == 2)
    member = Rollout(prod, prod.get("NodeRollout", wait_until(lambda: entry(fleet, "prod")["resource"])))
    run(hub, "pause", "again")
    member.until("Paused")
    prod.clear_faults()
    run(hub, "cancel", "again", "--wait")
    assert member.summary.phase == "Cancelled" and "Stopped part of the way: prod" in fleet.summary.message
    assert len(prod.ledger("echo two")) == 2
    assert_nothing_left(prod)

    # Deleting it stops the member's rollout first.
    fleet = promote(hub, PATCH | {"options": {"gates": "node"}}, {"name": "all", "clusters": ["prod"]}, name="gated")
    fleet.until("Running", "approval of prod")
    fleet.answer("approve")
    wait_until(lambda: len(prod.ledger("echo two")) == 3)
    member = Rollout(prod, prod.get("NodeRollout", entry(fleet, "prod")["resource"]))
    fleet.delete()
    fleet.until_gone()
    assert member.summary.phase == "Cancelled" and len(prod.ledger("echo two")) == 3
