"""What the hub refuses: more rights than the author has, edits after the start, and kubeconfigs that reach outside."""

import base64
import json

from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, MEMBER_LABEL, Member
from slipway_operator.core.rbac import CHOOSES_PROGRAMS, COMMANDS_ROLE, FLEET_POLICY
from tests.fleet.test_promotion import HOME, PATCH, UPGRADE, promote
from tests.node_rollout.test_access import as_account
from tests.support import wait_until

PATH = f"{FLEET_ROLLOUT.api_version}/{FLEET_ROLLOUT.plural}"
DEV = {"name": "dev", "clusters": ["dev"]}


def test_a_fleet_rollout_gives_nobody_more_than_they_have(make_lab, tmp_path):
    lab = make_lab(workers=0)
    promote(lab, PATCH, DEV, name="early").until("Failed", "spec.stages[0].clusters: dev is not a member")

    kubeconfig = json.loads(lab.kubeconfig.read_text())
    trace = tmp_path / "ran"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "touch", "args": [str(trace)]}
    kubeconfig["users"][0]["user"] = {"exec": plugin}
    secret = lab.apply(Member(name="dev").secret(HOME, kubeconfig))
    begun = promote(lab, UPGRADE | {"options": {"canary": 1}}, DEV, name="begun")
    begun.until("Running", "it uses exec")
    wait_until(lambda: "not serving a member" in lab.logs())
    assert not trace.exists() and not lab.list("Operation")
    assert base64.b64decode(secret["data"]["kubeconfig"]).decode() not in lab.logs()

    lab.kubectl("create", "secret", "generic", "other", "-n", HOME)
    as_hub = f"--as=system:serviceaccount:{HOME}:slipway-worker"
    relabel = ("label", "secret", "-n", HOME, as_hub, "--dry-run=server", "--overwrite")
    lab.kubectl(*relabel, "slipway-member-dev", "a=b")
    assert "only its members' Secrets" in lab.kubectl(*relabel, "other", f"{MEMBER_LABEL}=true", check=False).output

    lab.kubectl("create", "serviceaccount", "on-call")

    def allow(role, *kinds):
        if kinds:
            lab.kubectl("create", "clusterrole", role, "--verb=create,get,patch", f"--resource={','.join(kinds)}")
        lab.kubectl("create", "clusterrolebinding", role, f"--clusterrole={role}", "--serviceaccount=default:on-call")

    def create(template):
        return "POST", PATH, FLEET_ROLLOUT.new("new") | {"spec": {"template": template, "stages": [DEV]}}

    def edit(name, **spec):
        return "PATCH", f"{PATH}/{name}", {"spec": spec}

    allow("fleets", "fleetrollouts")
    refusal = as_account(lab, "on-call", "default")
    pause = "PATCH", f"{PATH}/early", {"metadata": {"annotations": {"slipway.dev/paused": "true"}}}
    reboot = {"kind": "NodeRollout", "spec": {"reboot": "Always"}}
    wait_until(lambda: not refusal(*pause))
    assert "the verb create on operations" in refusal(*create(UPGRADE))
    assert "the verb create on noderollouts" in refusal(*create(reboot))

    allow("rollouts", "operations", "noderollouts", "reconfigurations")
    wait_until(lambda: not refusal(*create(UPGRADE)) and not refusal(*create(reboot)))
    guarded = [create(PATCH), edit("early", stages=[{"name": "dev", "clusters": ["prod"]}])]
    guarded.append(create({"kind": "Reconfiguration", "spec": {}}))
    guarded += [create(UPGRADE | {"options": {name: "x"}}) for name in CHOOSES_PROGRAMS]
    guarded += [create(UPGRADE | {"options": {"packages": "security,curl"}})]
    guarded += [create({"kind": "NodeRollout", "spec": {"packages": ["curl"]}})]
    assert not refusal(*create(UPGRADE | {"options": {"packages": "security", "reboot": "always"}}))
    assert not refusal(*create({"kind": "NodeRollout", "spec": {"packages": ["all"]}}))
    for request in guarded:
        assert f"bound to the ClusterRole {COMMANDS_ROLE}" in refusal(*request), request
    allow(COMMANDS_ROLE)
    wait_until(lambda: not any(refusal(*request) for request in guarded))

    assert not refusal(*edit("begun", stages=[DEV | {"soak": "1h"}], template={"options": {"max-unavailable": 2}}))
    for change in (
        {"stages": [DEV | {"clusters": ["prod"]}]},
        {"stages": [DEV, {"name": "more", "clusters": ["prod"]}]},
        {"template": {"spec": {"upgrade": {"kubernetesVersion": "v1.35.0"}}}},
        {"template": {"options": {"canary": None}}},
        {"template": {"options": {"packages": "all"}}},
    ):
        assert "it has begun" in refusal(*edit("begun", **change)), change

    lab.delete("ValidatingAdmissionPolicyBinding", FLEET_POLICY)
    promote(lab, UPGRADE, DEV, name="unchecked").until("Failed", f"{FLEET_POLICY} is missing")
