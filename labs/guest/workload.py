"""Two replicas under a disruption budget. Each notes on its node's disk when it serves, which no outage can hide."""

from collections.abc import Iterable

from labs.driver.commands import wait_for
from labs.guest.cluster import Cluster
from labs.guest.images import WORKLOAD

RECORD = "/var/log/workload"
# The slow start is what a drain that ignored the budget would trip over.
SERVER = f"""\
note() {{ echo "$(date +%s) $1 $HOSTNAME" >> {RECORD}; }}
sleep 20
trap 'note down; exit 0' TERM
note up
httpd -f -p 8080 &
wait
"""


def deploy(cluster: Cluster) -> None:
    labels = {"app": "shop"}
    container = {
        "name": "shop",
        "image": WORKLOAD,
        "command": ["/bin/sh", "-c", SERVER.replace("$", "$$")],
        "startupProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 5, "failureThreshold": 200},
        "volumeMounts": [{"name": "record", "mountPath": RECORD}],
    }
    volume = {"name": "record", "hostPath": {"path": RECORD, "type": "FileOrCreate"}}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": [volume]}}
    metadata, selector = {"name": "shop", "namespace": "default"}, {"matchLabels": labels}
    cluster.apply(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": metadata,
            "spec": {"replicas": 2, "selector": selector, "template": template},
        },
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": metadata,
            "spec": {"minAvailable": 1, "selector": selector},
        },
    )


def wait_until_available(cluster: Cluster) -> None:
    wait_for("both replicas", lambda: cluster.get("deployment/shop")["status"].get("readyReplicas") == 2)


def notes(cluster: Cluster) -> list[str]:
    read = ("sh", "-c", f"touch {RECORD}; cat {RECORD}")
    return [line for guest in cluster.guests.values() for line in guest.run(*read).splitlines()]


def serving_after_each_stop(lines: Iterable[str]) -> list[int]:
    """How many replicas still served each time that one stopped."""
    serving: set[str] = set()
    counts = []
    # Within one second a start comes first: the budget lets a stop follow it at once.
    for _, event, pod in sorted((line.split() for line in lines), key=lambda note: (int(note[0]), note[1] != "up")):
        if event == "up":
            serving.add(pod)
        else:
            serving.discard(pod)
            counts.append(len(serving))
    return counts
