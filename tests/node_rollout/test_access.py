"""Who may choose what runs on a node, as the API server enforces it."""

import pytest

from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.node_task import NodeTaskSpec, new_task
from slipway_operator.core.rbac import CHOOSES_PROGRAMS, COMMANDS_POLICY, COMMANDS_ROLE
from slipway_operator.lab.admin import Rejected
from tests.support import wait_until
from tests.support.node_rollouts import echo, node_rollout
from tests.support.workloads import run_pod

HOME = "slipway-system"
MERGE = {"Content-Type": "application/merge-patch+json"}


def as_account(lab, name, namespace, *options):
    """Makes requests with the account's own token, and returns "" or why one was forbidden."""
    token = lab.kubectl("create", "token", name, "-n", namespace, *options).stdout.strip()

    def refusal(method, path, body):
        headers = {"Authorization": f"Bearer {token}"} | (MERGE if method == "PATCH" else {})
        try:
            lab.request(method, f"/apis/{path}?dryRun=All", body, headers)
        except Rejected as error:
            assert error.status == 403, error
            return str(error)
        return ""

    return refusal


def test_choosing_what_runs_on_a_node_is_a_right_of_its_own(make_lab):
    lab = make_lab(workers=0)
    lab.kubectl("create", "serviceaccount", "on-call")
    kinds = "--resource=noderollouts,nodehooks,operations,maintenancepolicies"
    lab.kubectl("create", "clusterrole", "on-call", "--verb=create,get,patch", kinds)
    lab.kubectl("create", "clusterrolebinding", "on-call", "--clusterrole=on-call", "--serviceaccount=default:on-call")
    refusal = as_account(lab, "on-call", "default")
    nowhere = {"matchLabels": {"pool": "none"}}
    node_rollout(lab, "reboot", reboot="Always", nodeSelector=nowhere)
    node_rollout(lab, "patch", steps=[echo("approved")], nodeSelector=nowhere)
    node_rollout(lab, "runtime", packages=["containerd"], nodeSelector=nowhere)

    def create(kind, spec, **annotations):
        notes = {f"slipway.dev/{key.replace('_', '-')}": value for key, value in annotations.items()}
        return "POST", f"{kind.api_version}/{kind.plural}", kind.new("new", annotations=notes) | {"spec": spec}

    def edit(name, patch):
        return "PATCH", f"{NODE_ROLLOUT.api_version}/noderollouts/{name}", patch

    upgrade = {"upgrade": {"kubernetesVersion": "v1.34.3"}}
    everyday = [
        create(NODE_ROLLOUT, {"reboot": "Always"}),
        create(OPERATION, upgrade, canary="1"),
        create(MAINTENANCE_POLICY, {"kubernetesVersion": "v1.34"}, canary="1"),
        edit("patch", {"metadata": {"annotations": {"slipway.dev/paused": "true"}}}),
        edit("patch", {"spec": {"policy": {"maxUnavailable": 2}}}),
        edit("reboot", {"spec": {"nodeSelector": None}}),
        create(NODE_ROLLOUT, {"packages": ["all", "security"]}),
        create(OPERATION, upgrade, packages="security, all,", reboot="always"),
        edit("runtime", {"metadata": {"annotations": {"slipway.dev/cancel": "true"}}}),
    ]
    guarded = [
        create(NODE_ROLLOUT, {"steps": [echo("mine")]}),
        edit("reboot", {"spec": {"steps": [echo("mine")]}}),
        edit("patch", {"spec": {"steps": [echo("mine")]}}),
        edit("patch", {"spec": {"nodeSelector": None}}),
        create(NODE_ROLLOUT, {"packages": ["security", "curl"]}),
        create(NODE_ROLLOUT, {"packages": ["all"]}, package_pins="x"),
        edit("reboot", {"spec": {"packages": ["curl=8.0.1-1"]}}),
        edit("runtime", {"spec": {"nodeSelector": None}}),
        create(OPERATION, upgrade, packages="all,curl"),
        create(OPERATION, upgrade, packages="all", package_pins="x"),
        create(MAINTENANCE_POLICY, {"kubernetesVersion": "v1.34"}, packages="curl"),
        create(NODE_HOOK, {"before": [echo("mine")]}),
        create(OPERATION, upgrade, release_url=lab.home.release_url),
        create(OPERATION, upgrade, binary_dir="/opt/bin"),
        create(OPERATION, upgrade, release_ca="mirror-ca"),
        create(OPERATION, upgrade, backup_copy_dir="/mnt/backups"),
        create(OPERATION, upgrade, package_repository=lab.home.release_url),
        *(create(MAINTENANCE_POLICY, {"kubernetesVersion": "v1.34"}, **{name: "x"}) for name in CHOOSES_PROGRAMS),
    ]
    wait_until(lambda: not refusal(*everyday[0]) and refusal(*guarded[0]))
    assert [refusal(*request) for request in everyday] == [""] * len(everyday)
    for request in guarded:
        assert f"bound to the ClusterRole {COMMANDS_ROLE}" in refusal(*request), request

    lab.kubectl(
        "create", "clusterrolebinding", "trusted", f"--clusterrole={COMMANDS_ROLE}", "--serviceaccount=default:on-call"
    )
    wait_until(lambda: not any(refusal(*request) for request in guarded))


@pytest.mark.parametrize("kind", ["ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"])
def test_steps_do_not_run_where_nothing_checks_who_wrote_them(make_lab, kind):
    lab = make_lab(workers=0)
    lab.delete(kind, COMMANDS_POLICY)
    node_rollout(lab, steps=[echo("unchecked")]).until("Failed", f"the {kind} {COMMANDS_POLICY} is missing")
    assert lab.ledger() == []


def test_packages_are_not_named_under_an_admission_policy_from_before_they_could_be(make_lab):
    lab = make_lab(workers=0)
    policy = lab.get("ValidatingAdmissionPolicy", COMMANDS_POLICY)
    older = [each for each in policy["spec"]["validations"] if "packages" not in each["expression"]]
    lab.patch("ValidatingAdmissionPolicy", COMMANDS_POLICY, {"spec": {"validations": older}})
    node_rollout(lab, packages=["curl"]).until("Failed", f"{COMMANDS_POLICY} is out of date")
    refused = lab.slipway("renew-certs", "--packages", "curl", "--wait")
    assert refused.exit_code == 1
    assert f"slipway.dev/packages: the ValidatingAdmissionPolicy {COMMANDS_POLICY} is out of date" in refused.output
    assert lab.ledger() == []


def test_an_agent_reports_only_on_its_own_nodes_tasks(make_lab):
    lab = make_lab(workers=2)
    run_pod(lab, "agent", "worker-1", namespace=HOME, spec={"serviceAccountName": "slipway-agent"})
    for node in ("worker-1", "worker-2"):
        lab.apply(new_task(NodeTaskSpec(node_name=node, action="check-reboot", step=node), "owner", HOME))
    bound = as_account(lab, "slipway-agent", HOME, "--bound-object-kind=Pod", "--bound-object-name=agent")
    unbound = as_account(lab, "slipway-agent", HOME)

    def report(node):
        path = f"slipway.dev/v1alpha1/namespaces/{HOME}/nodetasks/{node}-1/status"
        return "PATCH", path, {"status": {"phase": "Succeeded"}}

    assert "only the tasks of the node that its pod runs on" in wait_until(lambda: bound(*report("worker-2")))
    assert "only the tasks of the node that its pod runs on" in unbound(*report("worker-1"))
    assert bound(*report("worker-1")) == ""
