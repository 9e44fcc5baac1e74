"""A member through its life: its tokens, a hub that returns, and its removal."""

import base64
import json
from datetime import UTC, datetime, timedelta

from temporalio.client import Client, WorkflowExecutionStatus

from slipway_operator.activities.fleet.models import Member
from slipway_operator.core.kinds import SECRET
from slipway_operator.core.objects import annotate, dig
from slipway_operator.lab.blocking import run_blocking
from slipway_operator.worker.cluster_lease import all_claims, standing_claims
from tests.fleet.test_promotion import HOME, add, entry, may, promote, run, token_of
from tests.support import wait_until
from tests.support.node_rollouts import echo
from tests.support.rollouts import Rollout, reasons

RENEWS, EXPIRES = (f"fleet.slipway.dev/token-{what}" for what in ("renews", "expires"))


def member_of(hub, name):
    return Member.of(hub.get("Secret", f"slipway-member-{name}", HOME))


def lifetime_of(token):
    claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    return timedelta(seconds=claims["exp"] - claims["iat"]) if "exp" in claims else None


def store_permanent_token(hub, name, lab):
    """As 0.2.0 did."""
    account = member_of(hub, name).account
    request = SECRET.new(account, HOME, annotations={"kubernetes.io/service-account.name": account})
    lab.apply(request | {"type": "kubernetes.io/service-account-token"})
    token = base64.b64decode(wait_until(lambda: dig(lab.get("Secret", account, HOME), "data", "token"))).decode()
    stored = base64.b64decode(hub.get("Secret", f"slipway-member-{name}", HOME)["data"]["kubeconfig"]).decode()
    data = {"kubeconfig": base64.b64encode(stored.replace(token_of(hub, name), token).encode()).decode()}
    hub.patch("Secret", f"slipway-member-{name}", annotate({RENEWS: None, EXPIRES: None}) | {"data": data}, HOME)
    return token


def has_running_workflow(hub, rollout):
    async def describe():
        client = await Client.connect(hub.temporal_address)
        return await client.get_workflow_handle(rollout.workflow_id).describe()

    return run_blocking(describe()).status == WorkflowExecutionStatus.RUNNING


def begin(hub, prod, name):
    """A promotion whose command hangs on the first of the member's two nodes."""
    prod.fault("hang", "cp-1", f"echo {name}")
    template = {"kind": "NodeRollout", "spec": {"drain": False, "steps": [echo(name)]}}
    fleet = promote(hub, template, {"name": "all", "clusters": ["prod"]}, name=name)
    wait_until(lambda: prod.ledger(f"echo {name}"))
    return fleet, Rollout(prod, prod.get("NodeRollout", wait_until(lambda: entry(fleet, "prod").get("resource"))))


def test_tokens_are_short_a_missed_stop_arrives_first_and_a_removal_leaves_no_hub_behind(make_lab, second_lab):
    hub = make_lab(workers=0, pace=0.02)
    prod = second_lab(workers=1, pace=0.02)
    add(hub, "dev", hub, "--own-worker")
    add(hub, "prod", prod, "--no-own-worker")
    account = member_of(hub, "prod").account
    first = token_of(hub, "prod")
    assert lifetime_of(first) == timedelta(days=7)
    assert not may(prod, first, "create", "serviceaccounts/slipway-agent", "--subresource=token", "-n", HOME)
    fleet, rollout = begin(hub, prod, "first")

    # A token that is due is renewed. A permanent one is replaced, where the account may ask for another.
    hub.patch("Secret", "slipway-member-prod", annotate({RENEWS: "2020-01-01T00:00:00Z"}), HOME)
    store_permanent_token(hub, "dev", hub)
    wait_until(lambda: token_of(hub, "prod") != first and not hub.find("Secret", account, HOME))
    assert lifetime_of(token_of(hub, "dev")) == lifetime_of(token_of(hub, "prod")) == timedelta(days=7)
    assert datetime.fromisoformat(member_of(hub, "prod").token_renews) > datetime.now(UTC) + timedelta(hours=23)

    # The account that 0.2.0 made may not, so that member is named until a person adds it again.
    rules = [rule for rule in prod.get("Role", account, HOME)["rules"] if "serviceaccounts" not in rule["resources"][0]]
    prod.patch("Role", account, {"rules": rules}, HOME)
    wait_until(lambda: not may(prod, first, "delete", f"serviceaccounts/{account}", "-n", HOME))
    permanent = store_permanent_token(hub, "prod", prod)
    wait_until(lambda: reasons(hub, "slipway-member-prod")["PermanentToken"])
    for said in (run(hub, "fleet", "list"), hub.slipway("doctor", "--apis", "fleet").output):
        assert "prod: its token is permanent" in said and "slipway fleet add prod" in said and "dev: its" not in said
    add(hub, "prod", prod)
    assert lifetime_of(token_of(hub, "prod")) and not prod.find("Secret", account, HOME)
    wait_until(lambda: not may(prod, permanent, "list", "nodes"))
    fleet.set(paused="true")
    wait_until(lambda: rollout.summary.phase == "Paused" or "resume" in rollout.summary.waiting_for)
    assert hub.logs().count('"serving a member"') == 1, "the member's worker went on through every new token"
    fleet.set(paused=None)
    wait_until(lambda: "slipway.dev/paused" not in rollout.get()["metadata"]["annotations"])

    # The FleetRollout goes while the hub is down, and with it all that its workflows knew of the member.
    hub.stop_worker()
    prod.clear_faults()
    fleet.patch({"metadata": {"finalizers": None}})
    fleet.delete()
    hub.start_worker()
    rollout.until("Cancelled")
    assert [each.node for each in prod.ledger("echo first")] == ["cp-1"]

    fleet, rollout = begin(hub, prod, "second")
    token = token_of(hub, "prod")
    assert "has unfinished work" in run(hub, "fleet", "remove", "prod", exits=2)
    said = run(hub, "fleet", "remove", "prod", "--force")
    assert f"slipway cancel noderollout/{rollout.name}" in said and "slipway skip fleetrollout/second" in said
    assert not prod.find("ServiceAccount", account, HOME)
    wait_until(lambda: not has_running_workflow(hub, rollout))
    lease = prod.get("Lease", "slipway-workers", "kube-system")
    assert not standing_claims(lease) and "node-rollout" in all_claims(lease)
    fleet.set(cancel="true")
    fleet.until("Cancelled", "Out of reach, and perhaps with a node cordoned: prod")
    assert "revoked" in run(hub, "fleet", "remove", "prod", "--force", "--kubeconfig", prod.kubeconfig)
    assert token not in hub.logs()
    prod.clear_faults()
