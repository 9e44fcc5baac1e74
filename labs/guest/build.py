"""Everything slow, made once: the disks of a cluster just after `kubeadm init` and `kubeadm join`, and the mirror."""

import datetime
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from labs.driver.commands import say
from labs.driver.releases import install_release
from labs.guest import debian, images, kubeadm, packages
from labs.guest.cluster import Cluster
from labs.guest.disk import base_disk
from labs.guest.host import Cache
from labs.guest.kubeadm import NEW_VERSION, OLD_VERSION
from labs.guest.machine import CONTROL_PLANE, NODES, WORKER, Node
from slipway_operator.lab.errors import LabError


@dataclass(frozen=True)
class Built:
    base: Path
    disks: dict[Node, Path]
    mirror: Path
    python: images.Image


def build(cache: Cache, debian_mirror: str | None) -> Built:
    old, new = install_release(OLD_VERSION), install_release(NEW_VERSION)
    root = debian.root_filesystem(cache, debian_mirror)
    base = base_disk(cache, root)
    key = packages.signing_key(cache)
    repositories = {
        version: packages.repository(cache, key, root, programs, version)
        for version, programs in ((OLD_VERSION, old), (NEW_VERSION, new))
    }

    def link_repositories(entry: Path) -> None:
        for version, repository in repositories.items():
            (entry / packages.folder_of(version)).parent.mkdir(parents=True)
            (entry / packages.folder_of(version)).symlink_to(repository)

    mirror = cache.built("mirror", repositories, link_repositories)
    python = images.python_image(cache, root, "localhost/python:guest")
    preloaded = [
        *images.kubernetes_images(cache, root, old, OLD_VERSION, etcd=True),
        *images.kubernetes_images(cache, root, new, NEW_VERSION, etcd=False),
        images.Image(images.WORKLOAD, [images.system_layer(cache, root)]),
        python,
    ]

    def create(entry: Path) -> None:
        cluster = Cluster(cache.folder / "building")
        try:
            cluster.boot(base, dict.fromkeys(NODES, base / "disk.qcow2"))
            cluster.serve(mirror)
            say("Installing Kubernetes' packages")
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda guest: packages.install(guest, key, OLD_VERSION), cluster.guests.values()))
            say("Loading images")
            cluster.load(preloaded)
            _init_and_join(cluster)
            say("Powering off")
            for guest in cluster.guests.values():
                guest.power_off()
                guest.disk.rename(entry / guest.disk.name)
        finally:
            cluster.processes.stop_all()

    # The half of the year is in the recipe because the cluster's certificates expire after a year.
    today = datetime.date.today()
    recipe = (base, repositories[OLD_VERSION], preloaded, kubeadm.init_config(), kubeadm.PATCHES)
    entry = cache.built("cluster", (*recipe, today.year, today.month > 6), create)
    return Built(base, {node: entry / f"{node.name}.qcow2" for node in NODES}, mirror, python)


def _init_and_join(cluster: Cluster) -> None:
    control_plane = cluster.control_plane
    for node, guest in cluster.guests.items():
        guest.write("/etc/cni/net.d/pods.conflist", kubeadm.pod_network(node))
    for name, patch in kubeadm.PATCHES.items():
        control_plane.write(f"{kubeadm.PATCH_FOLDER}/{name}", patch)
    say(f"Running kubeadm init at {OLD_VERSION}")
    control_plane.write("/root/init.yaml", kubeadm.init_config())
    control_plane.run("kubeadm", "init", "--config=/root/init.yaml")
    cluster.write_kubeconfig()
    cluster.wait_until_settled([CONTROL_PLANE])
    _join(cluster)
    cluster.wait_until_settled()


def _join(cluster: Cluster, tries: int = 3) -> None:
    """kubeadm gives up on a patch that takes 10 s, whatever its timeouts, so a failed try is undone for the next."""
    worker = cluster.guests[WORKER]
    say("Running kubeadm join")
    token = cluster.control_plane.run("kubeadm", "token", "create").strip()
    worker.write("/root/join.yaml", kubeadm.join_config(WORKER, token))
    try:
        worker.run("kubeadm", "join", "--config=/root/join.yaml")
    except LabError as error:
        if tries == 1:
            raise
        say(str(error))
        worker.run("kubeadm", "reset", "--force")
        cluster.kubectl("delete", "node", WORKER.name, "--ignore-not-found")
        _join(cluster, tries - 1)
