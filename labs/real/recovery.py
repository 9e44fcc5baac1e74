"""An upgrade that goes wrong: kubeadm rolls back, a retry goes on, and then docs/recovery.md undoes it all."""

import re
import textwrap
import time
from datetime import datetime
from pathlib import Path

import yaml

from labs.driver.commands import expect, say
from labs.driver.slipway import slipway, start_worker
from labs.guest.kubeadm import API_VERSION
from labs.real.cluster import Cluster
from labs.real.hosts import Host, wait_for
from labs.real.layout import BROKEN_IMAGES
from labs.real.writer import Writer
from slipway_operator.agent.host import BACKUPS
from slipway_operator.lab.errors import LabError

_RUNBOOK = Path(__file__).parents[2] / "docs/recovery.md"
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

    _restore(cluster)
    restored = time.time()
    expect("the API servers' versions", cluster.api_server_versions(), {cluster.layout.first_version})
    expect("etcd's members", len(cluster.etcd_members()), len(cluster.control_planes))
    _expect_the_snapshots_writes(cluster.control_planes[0], writer, began)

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
    """The restore then meets each kind of control plane: with the snapshot, with only a backup, and with neither."""
    first, second, *_ = cluster.control_planes
    slipway(cluster, "retry", f"operation/{_NAME}")
    wait_for(f"kubeadm on {second.name}", lambda: any("upgrade node" in each.subject for each in second.events(began)))
    say("Stopping the worker")
    cluster.processes.stop("worker")
    expect("exit codes of kubeadm upgrade apply", first.exit_codes("kubeadm upgrade apply", began), [1, 0])
    expect("of kubeadm upgrade node", wait_for("its end", lambda: second.exit_codes("upgrade node", began)), [0])
    cluster.wait_until_ready()
    expect("the API servers' versions", cluster.api_server_versions(), {version, cluster.layout.first_version})


def _restore(cluster: Cluster) -> None:
    say("Restoring etcd with the commands of docs/recovery.md")
    stop, settings, restore, start_from_backup, start_as_it_was, restart_kubelet = runbook_blocks()
    hosts = cluster.control_planes
    for host in hosts:
        _paste(host, stop)
    (snapshot,) = hosts[0].path(BACKUPS).glob("*-before-v*/etcd.db")
    members = ",".join(f"{host.name}=https://{host.address}:2380" for host in hosts)
    own_settings = {}
    for host in hosts:
        backup = next(host.path(BACKUPS).glob("*-before-v*"), host.path(f"{BACKUPS}/copy"))
        backup.mkdir(parents=True, exist_ok=True)
        (backup / snapshot.name).write_bytes(snapshot.read_bytes())
        host.run("install", cluster.layout.old_etcd / "etcdutl", "/usr/bin")
        own = f"BACKUP={BACKUPS}/{backup.name} NAME={host.name} PEER=https://{host.address}:2380 MEMBERS={members}"
        own_settings[host] = f"{settings}\n{own}"
        _paste(host, own_settings[host], restore)
    for host in hosts:
        has_backup = any(host.path(BACKUPS).glob("*/SHA256SUMS"))
        _paste(host, own_settings[host], start_from_backup if has_backup else start_as_it_was)
    wait_for("the API servers", cluster.api_server_versions)
    for host in cluster.hosts.values():
        _paste(host, restart_kubelet)
    cluster.wait_until_ready()


def _expect_the_snapshots_writes(first: Host, writer: Writer, began: float) -> None:
    """It was taken after the time in its folder's name, and before kubeadm first ran."""
    (backup,) = first.path(BACKUPS).glob("*-before-v*")
    earliest = datetime.fromisoformat(backup.name.partition("-")[0]).timestamp()
    latest = next(event.time for event in first.events(began) if "upgrade apply" in event.subject)
    lost = set(writer.lost())
    before = {name in lost for name, when in writer.acknowledged.items() if when < earliest}
    after = {name in lost for name, when in writer.acknowledged.items() if when > latest + _IN_FLIGHT}
    expect("whether writes before the snapshot, and after it, are lost", (before, after), ({False}, {True}))


def runbook_blocks() -> list[str]:
    if not _RUNBOOK.exists():
        raise LabError("The check `recovery` reads docs/recovery.md. Run it from a checkout of Slipway.")
    section = _RUNBOOK.read_text().partition("## Restoring etcd")[2]
    return [textwrap.dedent(block) for block in re.findall(r"```sh\n(.*?) *```", section, re.DOTALL)]


def _paste(host: Host, *blocks: str) -> None:
    host.run("bash", stdin="\n".join(blocks))
