"""An upgrade that goes wrong: kubeadm rolls back, a retry goes on, and then the backups' scripts undo it all."""

import time
from datetime import datetime

import yaml

from labs.driver.commands import expect, say
from labs.driver.slipway import slipway, start_worker
from labs.guest.kubeadm import API_VERSION
from labs.real.cluster import Cluster
from labs.real.hosts import Host, wait_for
from labs.real.layout import BROKEN_IMAGES
from labs.real.writer import Writer
from slipway_operator.agent.host import BACKUPS
from slipway_operator.agent.restore_script import SCRIPT
from slipway_operator.lab.errors import LabError

_NAME = "recovery"
_IN_FLIGHT = 30
"""The longest that a write can wait for its answer."""
_IMPATIENT = {"apiVersion": API_VERSION, "kind": "UpgradeConfiguration", "timeouts": {"upgradeManifests": "45s"}}


def recovery(cluster: Cluster) -> None:
    """It leaves the cluster at the version where it found it."""
    if len(cluster.control_planes) < 3 or cluster.api_server_versions() != {cluster.layout.first_version}:
        raise LabError("The check `recovery` needs three control planes, and must come before `upgrade`.")
    _, version, *_ = cluster.layout.releases
    began = time.time()
    with Writer(cluster) as writer:
        _meet_the_rollback(cluster, version, began)
        _retry_as_far_as_the_second_control_plane(cluster, version, began)
    expect(f"writes lost, of {len(writer.acknowledged)} acknowledged", writer.lost(), [])

    _restore(cluster, version)
    restored = time.time()
    expect("the API servers' versions", cluster.api_server_versions(), {cluster.layout.first_version})
    expect("etcd's members", len(cluster.etcd_members()), len(cluster.control_planes))
    _expect_the_snapshots_writes(cluster.control_planes[0], writer, version, began)

    start_worker(cluster)
    wait_for("Slipway to notice", lambda: "etcd was restored" in cluster.kubectl("get", f"operation/{_NAME}", "-ojson"))
    slipway(cluster, "cancel", f"operation/{_NAME}", "--wait")
    expect("runs of kubeadm upgrade since the restore", cluster.kubeadm_upgrades(restored), [])


def _meet_the_rollback(cluster: Cluster, version: str, began: float) -> None:
    """The scheduler is the last that kubeadm replaces, so it has the API server and the controller manager to undo."""
    first = cluster.control_planes[0]
    first.write(BROKEN_IMAGES, f"registry.k8s.io/kube-scheduler:{version}")
    config = cluster.config_map("impatient", {"config.yaml": yaml.safe_dump(_IMPATIENT)})
    slipway(cluster, *cluster.upgrade_command(_NAME), "--kubeadm-config", config, "--wait", exits=1)
    expect("exit codes of kubeadm upgrade apply", first.exit_codes("kubeadm upgrade apply", began), [1])
    status = cluster.kubectl("get", f"operation/{_NAME}", "--output=jsonpath={.status.errorMessage}")
    expect("the Operation gives kubeadm's reason", "recover everything into the earlier state" in status, True)

    def api_servers_started() -> list[str]:
        ready = (event for event in first.events(began) if event.what == "container ready")
        return [event.detail.rpartition(":")[2] for event in ready if event.subject == "kube-apiserver"]

    wait_for("the old API server", lambda: api_servers_started()[-1:] == [cluster.layout.first_version])
    expect("the API servers that ran", api_servers_started(), [version, cluster.layout.first_version])
    cluster.wait_until_ready()
    first.path(BROKEN_IMAGES).unlink()


def _retry_as_far_as_the_second_control_plane(cluster: Cluster, version: str, began: float) -> None:
    """The restore then meets each kind of control plane: the first upgraded, a later one, and an untouched one."""
    first, second, *_ = cluster.control_planes
    slipway(cluster, "retry", f"operation/{_NAME}")
    wait_for(f"kubeadm on {second.name}", lambda: any("upgrade node" in each.subject for each in second.events(began)))
    say("Stopping the worker")
    cluster.processes.stop("worker")
    expect("exit codes of kubeadm upgrade apply", first.exit_codes("kubeadm upgrade apply", began), [1, 0])
    expect("of kubeadm upgrade node", wait_for("its end", lambda: second.exit_codes("upgrade node", began)), [0])
    cluster.wait_until_ready()
    expect("the API servers' versions", cluster.api_server_versions(), {version, cluster.layout.first_version})


def _restore(cluster: Cluster, version: str) -> None:
    """No node has etcd's tools but in its backup, unless etcd is external."""
    say("Restoring with the scripts in the backups")
    hosts = cluster.control_planes
    (snapshot,) = hosts[0].path(BACKUPS).glob(f"*-before-{version}/etcd.db")
    folder = f"{BACKUPS}/{snapshot.parent.name}"
    for host in hosts[1:]:
        host.path(f"{folder}/etcd.db").write_bytes(snapshot.read_bytes())
    for phase in ("stop", "data", "start"):
        for host in hosts:
            say(f"{host.name}: {host.run('sh', f'{folder}/{SCRIPT}', phase).splitlines()[-1]}")
    wait_for("the API servers", cluster.api_server_versions)
    for name in cluster.layout.workers:
        cluster.hosts[name].run("systemctl", "restart", "kubelet")
    cluster.wait_until_ready()
    for host in hosts:
        host.run("sh", f"{folder}/{SCRIPT}", "tidy")
        expect(f"in etcd's folder on {host.name}", host.run("ls", "-A", "/var/lib/etcd").split(), ["member"])


def _expect_the_snapshots_writes(first: Host, writer: Writer, version: str, began: float) -> None:
    """It was taken after the time in its folder's name, and before kubeadm first ran."""
    (backup,) = first.path(BACKUPS).glob(f"*-before-{version}")
    earliest = datetime.fromisoformat(backup.name.partition("-")[0]).timestamp()
    latest = next(event.time for event in first.events(began) if "upgrade apply" in event.subject)
    lost = set(writer.lost())
    before = {name in lost for name, when in writer.acknowledged.items() if when < earliest}
    after = {name in lost for name, when in writer.acknowledged.items() if when > latest + _IN_FLIGHT}
    expect("whether writes before the snapshot, and after it, are lost", (before, after), ({False}, {True}))
