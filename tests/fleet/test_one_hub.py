"""One hub for every cluster: its members' policies, what it tells of them, and the fleet on one screen."""

import base64
import json
import socket

import urllib3

from slipway_operator.activities.fleet.models import Member
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.lab.ports import free_port
from tests.fleet.test_members import member_of
from tests.fleet.test_promotion import HOME, add, may, run, token_of
from tests.support import wait_until
from tests.support.node_rollouts import echo, node_rollout
from tests.support.rollouts import Rollout
from tests.support.workloads import guarded_workload


def add_silent_member(hub, name, port):
    kubeconfig = json.loads(base64.b64decode(hub.get("Secret", "slipway-member-prod", HOME)["data"]["kubeconfig"]))
    kubeconfig["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{port}"
    hub.apply(Member(name=name).secret(HOME, kubeconfig))


def test_the_hub_serves_a_members_policy_tells_of_it_and_shows_the_stuck_first(make_lab, second_lab, webhook):
    metrics = f"127.0.0.1:{free_port()}"
    env = {"SLIPWAY_WEBHOOK_URL": f"http://127.0.0.1:{webhook.server_port}/json", "SLIPWAY_METRICS_ADDRESS": metrics}
    hub = make_lab(workers=0, pace=0, worker=False)
    prod = second_lab(workers=1, pace=0)
    add(hub, "prod", prod, "--no-own-worker")

    def exported(*words):
        lines = urllib3.request("GET", f"http://{metrics}/metrics").data.decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if all(word in line for word in words))

    # An earlier release gave the hub no right to policies. Its other work goes on.
    account = member_of(hub, "prod").account
    rules = [rule for rule in prod.get("ClusterRole", account)["rules"] if "maintenancepol" not in str(rule)]
    rules.append({"apiGroups": ["slipway.dev"], "resources": ["noderollouts", "noderollouts/status"], "verbs": ["*"]})
    prod.patch("ClusterRole", account, {"rules": rules})
    wait_until(lambda: not may(prod, token_of(hub, "prod"), "list", "maintenancepolicies"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        add_silent_member(hub, "far", silent.getsockname()[1])
        hub.start_worker(env)
        node_rollout(prod, steps=[echo("hello")], drain=False).until("Succeeded")
        assert "cannot reach a workflow" not in hub.logs()
        add(hub, "prod", prod)

        guarded_workload(prod, "db", replicas=1, min_available=1)
        (prod.root("worker-1") / "run").mkdir(exist_ok=True)
        (prod.root("worker-1") / "run/reboot-required").touch()
        spec = {"reboot": "IfRequired", "renewCertificatesWithin": "30d", "policy": {"drainTimeout": "1s"}}
        policy = Rollout(prod, prod.apply(MAINTENANCE_POLICY.new("cluster") | {"spec": spec}))
        wait_until(lambda: policy.summary.phase == "Failed" and not policy.status.get("active"))
        assert "default/db-" in policy.status["conditions"][0]["message"]
        rows = [line.split() for line in run(hub, "list", "--fleet").splitlines()[1:4]]

    assert [row[0] for row in rows] == ["prod", "far", "(hub)"] and "Unreachable" in rows[1]
    expiry = policy.status["certificates"]["expiry"][:10]
    assert (rows[0][1:4], rows[0][5:7]) == ([prod.fleet.version, "2/2", expiry], ["1", "Failed"])
    assert any(word.startswith("default/db-") for word in rows[0])
    wait_until(lambda: ("prod", "MaintenancePolicy") in {(n["member"], n["kind"]) for n in webhook.received["json"]})
    failed = ("slipway_resources", 'member="prod"', 'kind="MaintenancePolicy"', 'phase="Failed"')
    wait_until(lambda: exported(*failed) == 1)

    prod.delete("PodDisruptionBudget", "db", "default")
    run(prod, "retry", "cluster")
    policy.until("Succeeded")
    assert [each.node for each in prod.ledger("systemctl reboot")] == ["worker-1"]
    row = next(
        each for each in json.loads(hub.slipway("list", "--fleet", "-o", "json").stdout) if each["name"] == "prod"
    )
    assert (row["state"], row["pendingReboots"]) == ("Idle", 0)
    assert "Nothing serves its MaintenancePolicies any more: cluster" in run(hub, "fleet", "remove", "prod")
    wait_until(lambda: not exported("slipway_resources", 'member="prod"'))
