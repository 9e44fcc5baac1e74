"""The plan names the drains that a budget will stop for good. The lab's scheduler says which those are."""

import json
import re

from slipway_operator.activities.rollout.plan.placement import needs_of
from slipway_operator.core.kinds import BUDGET, DEPLOYMENT, POD
from slipway_operator.core.objects import condition_of, is_deleting, name_of
from slipway_operator.lab.admin import Rejected
from tests.support import wait_until
from tests.support.rollouts import custom

HOST, REQUIRED = "kubernetes.io/hostname", "requiredDuringSchedulingIgnoredDuringExecution"
VOLUME = """
{apiVersion: v1, kind: PersistentVolume, metadata: {name: near}, spec: {
  capacity: {storage: 1Gi}, accessModes: [ReadWriteMany], claimRef: {namespace: default, name: near}, local: {path: /n},
  nodeAffinity: {required: {nodeSelectorTerms: [matchExpressions: [{key: first, operator: Exists}]]}}}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: near, annotations: {pv.kubernetes.io/bind-completed: y}},
 spec: {volumeName: near, accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}}
---
{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: urgent}, value: 10}
"""


def container(**fields):
    return {"containers": [{"name": "c", "image": "c:1", **fields}]}


def asking(**requests):
    return container(resources={"requests": requests})


def shunning(app):
    return {"affinity": {"podAntiAffinity": {REQUIRED: [{"labelSelector": of(app), "topologyKey": HOST}]}}}


def of(app):
    return {"matchLabels": {"app": app}}


def spread(app, **rule):
    rule |= {"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": of(app)}
    return {"topologySpreadConstraints": [rule]}


def deploy(lab, name, replicas, pod, app=None):
    labels = {"app": app or name, "name": name}
    template = {"metadata": {"labels": labels}, "spec": container() | pod}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    lab.apply(DEPLOYMENT.new(name, "default") | {"spec": spec})


def named(plan):
    return dict(re.search(r"Budget default/(\S+) .* \((.*)\)", line).groups() for line in plan["forecast"]["endless"])


def test_the_plan_names_exactly_the_budgets_that_stop_a_real_drain(make_lab):
    """Each budget has two pods on worker-1 and lets one go, except that `covered` lets both."""
    lab = make_lab(workers=2, pace=0)
    lab.kubectl("label", "node", "worker-1", "first=yes")
    lab.apply(VOLUME)
    lab.kubectl("cordon", "worker-2")
    first = {"nodeSelector": {"first": "yes"}}
    ports = [{"containerPort": port, "hostPort": port} for port in (80, 81)]
    workloads = {
        "free": {},
        "covered": first,
        "selected": first,
        "tolerant": first | {"tolerations": [{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]},
        "volume": {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "near"}}]},
        "shunning": shunning("neighbour"),
        "shunned": {},
        "large": asking(memory="20Gi"),
        "half-fits": asking(cpu="4"),
        "preempting": asking(**{"ephemeral-storage": "10Gi"}) | {"priorityClassName": "urgent"},
        "spread": spread("spread", nodeTaintsPolicy="Honor"),
    }
    for name, pod in workloads.items():
        deploy(lab, name, 2, pod)
    for index, port in enumerate(ports):
        deploy(lab, f"port-{index}", 1, container(ports=[port]), app="ports")
    budgets = dict.fromkeys([*workloads, "ports"], 1) | {"covered": 2}
    for name, most in budgets.items():
        lab.apply(BUDGET.new(name, "default") | {"spec": {"maxUnavailable": most, "selector": of(name)}})
    wait_until(lambda: [each["status"]["currentHealthy"] for each in lab.list(BUDGET.name)] == [2] * len(budgets))
    neighbour = container(ports=ports, resources={"requests": {"memory": "50Gi", "cpu": "10500m"}})
    filler = asking(**{"ephemeral-storage": "95Gi"})
    for name, pod in {"neighbour": neighbour | shunning("shunned"), "filler": filler}.items():
        lab.apply(POD.new(name, "default", labels={"app": name}) | {"spec": pod | {"nodeName": "worker-2"}})

    def plan(*flags):
        return json.loads(lab.slipway("reboot", "-l", "first", "--plan", "-o", "json", *flags).stdout)

    lab.kubectl("uncordon", "worker-2")
    wait_until(lambda: not lab.get("Node", "worker-2")["spec"].get("taints"))
    made = plan()
    assert named(made) == {
        "selected": "node selector or affinity, taints",
        "volume": "a volume's node affinity, taints",
        "shunning": "pod anti-affinity, taints",
        "shunned": "pod anti-affinity, taints",
        "large": "no free memory, taints",
        "ports": "no free host port 80/TCP, no free host port 81/TCP, taints",
    }
    assert "can never finish" in made["warnings"][0]

    def held():
        """Evicts what it may, and answers once the rest waits only for pods that the scheduler has refused."""
        pods = [pod for pod in lab.list("Pod", "default") if not is_deleting(pod)]
        left = [pod for pod in pods if pod["metadata"]["uid"] in drained]
        refused = {app(pod) for pod in pods if condition_of(pod, "PodScheduled").get("reason") == "Unschedulable"}
        stay = {app(pod) for pod in left if not evict(lab, pod)}
        return len(stay) == len(left) == len(named(made)) and stay <= refused and stay

    drained = {pod["metadata"]["uid"] for pod in lab.list("Pod", "default", fields="spec.nodeName=worker-1")}
    lab.kubectl("cordon", "worker-1")
    assert wait_until(held) == named(made).keys()


def app(pod):
    return pod["metadata"]["labels"]["app"]


def evict(lab, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name_of(pod)}}
    try:
        return lab.request("POST", f"/api/v1/namespaces/default/pods/{name_of(pod)}/eviction", eviction)
    except Rejected:
        return False


def test_a_hard_spread_and_nodes_that_stay_drained_leave_no_room(make_lab):
    lab = make_lab(control_planes=0, workers=2, pace=0)
    deploy(lab, "spread", 4, spread("spread"))
    deploy(lab, "free", 2, {})
    for name in ("spread", "free"):
        lab.apply(BUDGET.new(name, "default") | {"spec": {"maxUnavailable": 1, "selector": of(name)}})
    wait_until(lambda: [each["status"]["currentHealthy"] for each in lab.list(BUDGET.name)] == [2, 4])

    assert named(json.loads(lab.slipway("reboot", "--plan", "-o", "json").stdout)) == {"spread": "topology spread"}
    custom(lab, "kubectlDrain", gates="start").until(saying="approval")
    stored = json.loads(lab.slipway("plan", "job", "-o", "json").stdout)
    assert named(stored) == dict.fromkeys(("free", "spread"), "no other schedulable node")

    lab.kubectl("cordon", "worker-1")
    pod, _ = lab.list("Pod", "default", labels="app=spread", fields="spec.nodeName=worker-1")
    assert evict(lab, pod)
    wait_until(lambda: any("topology spread" in str(each["status"]) for each in lab.list("Pod", "default")))


def test_a_pod_needs_its_sidecars_and_overhead_but_its_init_containers_only_if_they_are_larger():
    def cpu(amount, **fields):
        return {"resources": {"requests": {"cpu": amount}}, **fields}

    spec = {"containers": [cpu("1"), cpu("250m")], "overhead": {"cpu": "10m"}}
    for init, need in (("500m", 1360), ("2", 2110)):
        inits = [cpu("100m", restartPolicy="Always"), cpu(init)]
        assert needs_of({"spec": spec | {"initContainers": inits}}) == {"cpu": need, "pods": 1}
