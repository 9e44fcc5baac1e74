"""etcd in trouble: a member that does not come back from its patch, and an external etcd with a member down."""

import json
import time

from labs.driver.commands import expect
from labs.driver.slipway import slipway
from labs.real.cluster import Cluster
from labs.real.layout import BROKEN_IMAGES, RELEASES
from labs.real.preflight import findings
from labs.real.writer import Writer
from slipway_operator.agent.etcd import MANIFEST
from slipway_operator.agent.host import BACKUPS
from slipway_operator.lab.errors import LabError

PATCH = "registry.k8s.io/etcd:3.5.32-0"


def etcd_revert(cluster: Cluster) -> None:
    """With one control plane, the API server is away until the agent has put the old member back."""
    if cluster.layout.external_etcd or cluster.api_server_versions() != {RELEASES[-2]}:
        raise LabError(f"The check `etcd-revert` needs --from {RELEASES[-2]}, and must come before `upgrade`.")
    first, members, began = cluster.control_planes[0], cluster.etcd_members(), time.time()
    manifest = first.path(MANIFEST).read_text()
    first.write(BROKEN_IMAGES, PATCH)
    with Writer(cluster) as writer:
        slipway(cluster, *cluster.upgrade_command("revert"), "--ready-timeout", "30s", "--wait", exits=1)
    expect("the failure says so", "The old manifest was put back" in _failure(cluster, "revert"), True)
    expect("etcd's manifest is as it was", first.path(MANIFEST).read_text() == manifest, True)
    expect("etcd's members and their versions", cluster.etcd_members(), members)
    expect(f"writes lost, of {len(writer.acknowledged)} acknowledged", writer.lost(), [])
    expect("runs of kubeadm upgrade", cluster.kubeadm_upgrades(began), [])
    slipway(cluster, "cancel", "operation/revert", "--wait")
    first.path(BROKEN_IMAGES).unlink()
    cluster.wait_until_ready()


def external_quorum(cluster: Cluster) -> None:
    """With one member stopped, an upgrade stops in preflight, and no rollout touches another control plane."""
    if not cluster.layout.external_etcd or len(cluster.control_planes) < 3:
        raise LabError("The check `external-quorum` needs --external-etcd and three control planes.")
    first, *_, last = cluster.control_planes
    began = time.time()
    last.run("systemctl", "stop", "etcd")
    slipway(cluster, *cluster.upgrade_command("degraded"), "--wait", exits=1)
    expect("preflight names etcd", any(name.startswith("etcd/") for name in findings(cluster, "degraded")), True)
    slipway(cluster, "cancel", "operation/degraded", "--wait")
    slipway(cluster, "renew-certs", "--name", "held", "--ready-timeout", "15s", "--wait", exits=1)
    expect("the member's node is named", f"etcd to be healthy: {last.name}: " in _failure(cluster, "held"), True)
    expect(
        "runs of kubeadm", [code for host in cluster.control_planes for code in host.exit_codes("kubeadm", began)], []
    )
    last.run("systemctl", "start", "etcd")
    slipway(cluster, "cancel", "operation/held", "--wait")
    expect("backups", list(first.path(BACKUPS).glob("*")), [])


def expect_snapshot(cluster: Cluster, before: str) -> None:
    """etcd's own tool can read the newest one of that name."""
    first = cluster.control_planes[0]
    folder = max(first.path(BACKUPS).glob(f"*-before-{before}")).name
    status = first.run(
        cluster.layout.new_etcd / "etcdutl", "snapshot", "status", "-wjson", f"{BACKUPS}/{folder}/etcd.db"
    )
    expect(f"the snapshot before {before} holds keys", json.loads(status)["totalKey"] > 0, True)


def _failure(cluster: Cluster, operation: str) -> str:
    return str(cluster.get(f"operation/{operation}")["status"]["errorMessage"])
