"""HealthChecks around real rollouts, with the worker's own rights."""

import json
from itertools import count
from pathlib import Path

import yaml

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import CRD
from slipway_operator.core.progress import progress_of
from tests.support import wait_until
from tests.support.histories import save_history
from tests.support.node_rollouts import WORKERS, echo, node_rollout
from tests.support.rollouts import assert_nothing_left, cordoned, custom, locks, reasons

EXAMPLE = Path(__file__).parents[2] / "examples" / "health-checks" / "longhorn.yaml"


def install_volumes(lab):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": "longhorn.io", "scope": "Namespaced", "names": {"kind": "Volume", "plural": "volumes"}}
    spec["versions"] = [{"name": "v1beta2", "served": True, "storage": True, "schema": schema}]
    lab.apply(CRD.new("volumes.longhorn.io") | {"spec": spec})
    lab.kubectl("create", "namespace", "longhorn-system")


def set_volume(lab, robustness):
    head = {"apiVersion": "longhorn.io/v1beta2", "kind": "Volume", "metadata": {"name": "data"}}
    lab.apply(head | {"status": {"state": "attached", "robustness": robustness}}, "longhorn-system")


def health_check(lab, name, expression, target, **spec):
    lab.apply(HEALTH_CHECK.new(name) | {"spec": {"target": target, "expression": expression, **spec}})


def test_a_check_must_hold_before_a_node_after_its_return_and_through_the_soak(make_lab):
    lab = make_lab(workers=2)
    check, role = yaml.safe_load_all(EXAMPLE.read_text())
    lab.apply(check | {"spec": check["spec"] | {"stableFor": "0s"}})
    lab.apply(NODE_HOOK.new("storage") | {"spec": {"after": [echo("back")]}})
    lab.fault("hang", "worker-1", "patch")
    job = node_rollout(lab, nodeSelector=WORKERS, steps=[echo("patch")], policy={"canary": 1, "soak": "1h"})
    job.until("Running", "the cluster does not serve volumes in longhorn.io/v1beta2")
    lab.delete("HealthCheck", "longhorn")  # The plan has its own copy.

    minutes = count(20)

    def then(saying, phase="Running"):
        job.set(drain_timeout=f"{next(minutes)}m")  # Any edit prompts a look, ahead of the next poll.
        return job.until(phase, saying)

    install_volumes(lab)
    then("the worker may not list volumes.longhorn.io in longhorn-system")
    lab.apply(role)
    then("found no volumes.longhorn.io in longhorn-system")
    set_volume(lab, "degraded")
    blocked = then("the expression is false for volumes.longhorn.io longhorn-system/data")
    assert "degraded" not in blocked.model_dump_json()
    assert (cordoned(lab), locks(lab), lab.ledger()) == (set(), set(), [])

    set_volume(lab, "healthy")
    then("")
    wait_until(lambda: cordoned(lab))
    set_volume(lab, "degraded")
    lab.clear_faults("hang")
    wait_until(lambda: lab.ledger("back"))
    job.until("Running", "HealthCheck longhorn to hold")
    assert not cordoned(lab)
    assert locks(lab)

    set_volume(lab, "healthy")
    then("the canaries to soak")
    set_volume(lab, "degraded")
    failure = then("worker-1: soak failed: the canary needs HealthCheck longhorn to hold", "Failed")
    assert "slipway set noderollout/job --override health/longhorn/worker-1" in failure.message

    job.set(override="health/longhorn/worker-1", soak="1s")
    job.answer("retry")
    job.until("Running", "--override health/longhorn/worker-1,health/longhorn/worker-2")
    assert not lab.ledger(node="worker-2")
    job.set(override="health/longhorn")
    job.until("Succeeded")
    assert reasons(lab, "job").keys() >= {"Blocked", "Overridden", "PlanWarning"}
    assert_nothing_left(lab)
    save_history(lab, job.workflow_id, "health-checks")


def test_checks_are_part_of_the_plan_and_do_not_keep_a_drained_node_from_returning(make_lab):
    lab = make_lab(workers=1)
    manifest = json.dumps(NODE_ROLLOUT.new("job") | {"spec": {"reboot": "Always", "nodeSelector": WORKERS}})
    own_node = {"apiVersion": "v1", "resource": "nodes", "name": "$(NODE_NAME)"}

    health_check(lab, "open", "object.spec ==", own_node)
    node_rollout(lab, "refused", reboot="Always").until("Failed", "healthcheck/open: spec.expression: 1:15: Syntax")
    uncordoned = "object.metadata.name == nodeName && !has(object.spec.unschedulable)"
    health_check(lab, "open", uncordoned, own_node, stableFor="2s")
    shown = lab.slipway("plan", "-f", "-", input=manifest).output
    assert "- uncordon\n     - wait for health checks" in shown
    assert "open: nodes $(NODE_NAME)" in shown
    assert "does not hold" not in shown

    groups = [
        {"spec": {"nodeSelector": WORKERS, "template": {"spec": {"commands": [{command: {}}]}}}}
        for command in ("kubectlDrain", "kubectlUncordon")
    ]
    custom(lab, name="split", spec={"custom": {"workflow": groups}}).until("Succeeded")
    assert [moment.event for moment in lab.timeline("cordon", "uncordon")] == ["cordon", "uncordon"]
    log = [entry for task in lab.list("RuntimeTask") for entry in progress_of(task).log]
    (waited,) = (entry.end - entry.start for entry in log if entry.title == "wait for health checks")
    assert waited.total_seconds() >= 2


def test_an_author_must_be_allowed_to_read_the_target(make_lab):
    lab = make_lab(workers=0)
    lab.kubectl("create", "clusterrole", "author", "--verb=create", "--resource=healthchecks.slipway.dev")
    lab.kubectl("create", "clusterrolebinding", "author", "--clusterrole=author", "--user=author")
    lab.kubectl("create", "role", "web", "--verb=get", "--resource=deployments,configmaps", "--resource-name=web")
    lab.kubectl("create", "rolebinding", "web", "--role=web", "--user=author")

    def refusal(**changes):
        target = {"apiVersion": "apps/v1", "resource": "deployments", "namespace": "default", "name": "web"} | changes
        manifest = json.dumps(HEALTH_CHECK.new("mine") | {"spec": {"target": target, "expression": "true"}})
        argv = ("create", "--as=author", "--dry-run=server", "--validate=false", "-f", "-")
        result = lab.kubectl(*argv, input=manifest, check=False)
        return result.output if result.exit_code else ""

    wait_until(lambda: not refusal() and refusal(name="other"))
    assert not refusal(apiVersion="v1", resource="configmaps")
    for changes in ({"name": ""}, {"name": "$(NODE_NAME)"}, {"namespace": "kube-system"}, {"resource": "daemonsets"}):
        assert "objects that you may not read" in refusal(**changes), changes
