"""A cluster's only node keeps its pods through an upgrade, a rollback and a reboot."""

from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import DEPLOYMENT
from slipway_operator.core.objects import annotate, name_of
from tests.support import wait_until
from tests.support.node_rollouts import boot_ids, echo, node_rollout
from tests.support.rollouts import TARGET, assert_nothing_left, custom, kubelets
from tests.support.workloads import guarded_workload, ready_pods, run_pod

ANYWHERE = {"tolerations": [{"key": "node-role.kubernetes.io/control-plane"}]}
DO_NOT_DISRUPT = {"karpenter.sh/do-not-disrupt": "true"}


def test_an_upgrade_and_its_rollback_end_with_every_pod_in_place_and_the_hooks_run(make_lab):
    lab = make_lab(workers=0, pace=0)
    before = kubelets(lab)
    guarded_workload(lab, "resolver", replicas=2, pod=ANYWHERE | {"volumes": [{"name": "cache", "emptyDir": {}}]})
    run_pod(lab, "bare", "cp-1", annotations=DO_NOT_DISRUPT)
    run_pod(lab, "temporal", "cp-1", labels={"app.kubernetes.io/name": "temporal"})
    lab.apply(
        NODE_HOOK.new("lb") | {"spec": {"onlyWhenDraining": True, "before": [echo("out")], "after": [echo("in")]}}
    )
    target = {"apiVersion": "v1", "resource": "nodes", "name": "$(NODE_NAME)"}
    lab.apply(HEALTH_CHECK.new("up") | {"spec": {"target": target, "expression": "true"}})
    pods = {pod["metadata"]["uid"] for pod in lab.list("Pod", "default")}

    upgraded = lab.slipway("upgrade", "--to", TARGET, "--name", "up", "--wait")
    assert upgraded.exit_code == 0, upgraded.output
    assert kubelets(lab) == {"cp-1": TARGET}
    for words in ("only node", "API server will be interrupted", "Deployment default/resolver", "Pod default/bare"):
        assert words in upgraded.stderr
    rolled = lab.slipway("rollback", "up", "--node", "cp-1", "--wait")
    assert rolled.exit_code == 0, rolled.output
    assert kubelets(lab) == before

    story = [run.command for run in lab.ledger() if run.argv[0] == "echo" or "restart kubelet" in run.command]
    assert story == ["echo out", "systemctl restart kubelet", "echo in"] * 2
    assert rolled.stdout.count("wait for health checks")
    assert not lab.timeline("cordon", "eviction")
    assert {pod["metadata"]["uid"] for pod in lab.list("Pod", "default")} == pods
    assert_nothing_left(lab)


def test_a_reboot_lets_a_protected_pod_finish_and_waits_for_the_workloads_but_ones_own_steps_still_drain(make_lab):
    lab = make_lab(workers=0, pace=0)
    guarded_workload(lab, "resolver", replicas=2, pod=ANYWHERE)
    run_pod(lab, "batch", "cp-1", spec={"restartPolicy": "Never"}, annotations=DO_NOT_DISRUPT)
    booted = boot_ids(lab)

    job = node_rollout(lab, reboot="Always")
    job.until("Running", "default/batch is protected")
    assert boot_ids(lab) == booted
    lab.fault("hang", "cp-1", "reboot")
    lab.patch("Pod", "batch", annotate({"lab.slipway.dev/phase": "Succeeded"}))
    wait_until(lambda: lab.ledger("reboot"))
    ailing = name_of(ready_pods(lab, "resolver")[0])
    lab.patch("Pod", ailing, annotate({"lab.slipway.dev/unready": "true"}))
    wait_until(lambda: lab.get(DEPLOYMENT.name, "resolver")["status"]["availableReplicas"] == 1)
    job.set(ready_timeout="3s")
    lab.clear_faults()
    job.until("Failed", "Deployment default/resolver to have 2 available")
    lab.patch("Pod", ailing, annotate({"lab.slipway.dev/unready": "false"}))
    job.set(ready_timeout="5m")
    job.answer("retry")
    job.until("Succeeded")
    assert boot_ids(lab) != booted and not lab.timeline("cordon", "eviction")
    assert_nothing_left(lab)

    node_rollout(lab, "scripted", steps=[echo("wipe")], policy={"gates": ["start"]})
    custom(lab, "kubectlDrain", "kubectlUncordon", name="listed", selector={}, gates="start")

    def warned():
        events = lab.list("Event", fields="reason=PlanWarning")
        return {each["involvedObject"]["name"] for each in events if "can never finish" in each["message"]}

    wait_until(lambda: warned() == {"scripted", "listed"})
