"""An upgrade to the newest release, and what must hold afterwards."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from labs.driver.commands import expect, say
from labs.driver.slipway import slipway
from labs.real.cluster import Cluster
from labs.real.etcd import PATCH, expect_snapshot
from labs.real.layout import TARGET
from labs.real.preflight import edits_in_force, findings
from labs.real.reconfigure import in_force
from labs.real.writer import writing
from slipway_operator.lab.errors import LabError


def upgrade(cluster: Cluster, *flags: str) -> None:
    """One Operation takes the cluster to the newest release, while a client keeps writing."""
    with upgrading(cluster):
        slipway(cluster, *cluster.upgrade_command("upgrade"), *flags, "--wait")


@contextmanager
def upgrading(cluster: Cluster) -> Iterator[None]:
    """The block must take the cluster to the newest release, with an Operation named upgrade."""
    hops, members, began = len(cluster.layout.releases) - 1, cluster.etcd_members(), time.time()
    configured = in_force(cluster)
    edits = edits_in_force(cluster)
    with writing(cluster):
        yield

    expect("adopted edits", edits_in_force(cluster), edits)
    nowhere_to_move = {"capacity/cpu", "capacity/memory"} if len(cluster.layout.workers) == 1 else set()
    expect("findings on a stock cluster", findings(cluster, "upgrade") - nowhere_to_move, set())
    expect("what a reconfiguration set", in_force(cluster), configured)
    expect("the API servers' versions", cluster.api_server_versions(), {TARGET})
    nodes = cluster.get("nodes")["items"]
    expect("the kubelets' versions", {node["status"]["nodeInfo"]["kubeletVersion"] for node in nodes}, {TARGET})
    expect("cordoned nodes", sum(node["spec"].get("unschedulable", False) for node in nodes), 0)
    first = cluster.control_planes[0]
    wanted = first.run("kubeadm", "config", "images", "list", f"--kubernetes-version={TARGET}").split()
    owners = cluster.get("pods,daemonsets,deployments", "--namespace=kube-system", "--selector=!pod-template-hash")
    specs = [each["spec"].get("template", each)["spec"] for each in owners["items"]]
    expect("outdated images in kube-system", {spec["containers"][0]["image"] for spec in specs} - set(wanted), set())

    upgraded = cluster.etcd_members()
    expect("etcd's members", sorted(upgraded), sorted(members))
    kept = members.items() & upgraded.items()
    expect("the members that kept their version", len(kept), len(members) if cluster.layout.external_etcd else 0)
    say(f"etcd went from {', '.join(set(members.values()))} to {', '.join(set(upgraded.values()))}")
    expect_snapshot(cluster, TARGET)
    if not cluster.layout.external_etcd:
        _expect_the_patch_first(cluster, next(image for image in wanted if "/etcd:" in image), began)
    for host in cluster.control_planes:
        runs = host.exit_codes("kubeadm upgrade apply", began) + host.exit_codes("kubeadm upgrade node", began)
        expect(f"exit codes of kubeadm upgrade on {host.name}", runs, [0] * hops)


def _expect_the_patch_first(cluster: Cluster, last_image: str, began: float) -> None:
    """Every member ran the patch before any went on to the next minor."""
    events = sorted((each for host in cluster.control_planes for each in host.events(began)), key=lambda e: e.time)
    started = [each.detail for each in events if (each.what, each.subject) == ("container ready", "etcd")]
    size = len(cluster.control_planes)
    expect("etcd's last images", started[-2 * size :], [PATCH] * size + [last_image] * size)
    expect_snapshot(cluster, f"etcd-{PATCH.partition(':')[2]}")


def drain_once(cluster: Cluster) -> None:
    """In place of `upgrade`: kubeadm runs on each worker at every minor, and only the last replaces its kubelet."""
    hops, began = len(cluster.layout.releases) - 1, time.time()
    if hops < 2 or not cluster.layout.workers or cluster.api_server_versions() != {cluster.layout.first_version}:
        raise LabError(
            "The check `drain-once` needs a worker and two minors to cross, and takes the place of `upgrade`."
        )
    upgrade(cluster, "--drain-once")
    tasks = cluster.get("runtimetasks")["items"]
    drained = [task["spec"]["nodeName"] for task in tasks if {"kubectlDrain": {}} in task["spec"]["commands"]]
    for name in cluster.layout.workers:
        host = cluster.hosts[name]
        ended = [event for event in host.events(began) if event.what == "command ended"]
        ran = [word for event in ended for word in ("upgrade node", "restart kubelet") if word in event.subject]
        expect(f"what ran on {name}", ran, [*["upgrade node"] * hops, "restart kubelet"])
        expect(f"exit codes of kubeadm upgrade on {name}", host.exit_codes("kubeadm upgrade node", began), [0] * hops)
        expect(f"drains of {name}", drained.count(name), 1)
