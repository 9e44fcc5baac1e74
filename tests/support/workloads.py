"""Pods for drains to meet."""

from slipway_operator.core.kinds import BUDGET, DEPLOYMENT, POD
from slipway_operator.core.objects import dig, is_deleting, is_true
from tests.support.waiting import wait_until

_CONTAINERS = [{"name": "app", "image": "app:1"}]


def guarded_workload(
    lab, name="shop", *, replicas=3, min_available=None, namespace="default", unready=False, pod=None, budget=None
):
    """A Deployment spread over the nodes and its budget, which by default lets one pod go. Returns once it is up.

    `pod` and `budget` add to the specs of the pods and the budget.
    """
    selector = {"matchLabels": {"app": name}}
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    template = {
        "metadata": {"labels": {"app": name}, "annotations": {"lab.slipway.dev/unready": str(unready).lower()}},
        "spec": {"containers": _CONTAINERS, "topologySpreadConstraints": [spread | {"labelSelector": selector}]}
        | (pod or {}),
    }
    minimum = replicas - 1 if min_available is None else min_available
    lab.apply(
        DEPLOYMENT.new(name, namespace) | {"spec": {"replicas": replicas, "selector": selector, "template": template}}
    )
    lab.apply(BUDGET.new(name, namespace) | {"spec": {"minAvailable": minimum, "selector": selector} | (budget or {})})

    def settled():
        running = lab.list("Pod", namespace, labels=f"app={name}", fields="status.phase=Running")
        status = lab.get("PodDisruptionBudget", name, namespace)["status"]
        return len(running) == status["expectedPods"] == replicas and status["currentHealthy"] == (
            0 if unready else replicas
        )

    wait_until(settled, f"workload {name} to start")


def ready_pods(lab, name="shop", namespace="default"):
    pods = lab.list("Pod", namespace, labels=f"app={name}")
    return [pod for pod in pods if is_true(pod, "Ready") and not is_deleting(pod)]


def run_pod(lab, name, node, *, namespace="default", spec=None, **metadata):
    """A pod that no controller manages. Returns it once its kubelet has reported on it."""
    lab.apply(
        POD.new(name, namespace, **metadata) | {"spec": {"nodeName": node, "containers": _CONTAINERS} | (spec or {})}
    )
    wait_until(lambda: dig(lab.get("Pod", name, namespace), "status", "containerStatuses"), f"pod {name} to start")
    return lab.get("Pod", name, namespace)
