"""Two guests, and the host's processes that belong to them, in a lab directory."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from labs.driver.cluster import KubeadmCluster
from labs.driver.commands import say, wait_for
from labs.guest.images import Image, write_archive
from labs.guest.kubeadm import STATIC_PODS
from labs.guest.machine import CONTROL_PLANE, NODES, WORKER, Forwards, Guest, Node
from slipway_operator.lab.install import install
from slipway_operator.lab.ports import free_port
from slipway_operator.lab.settings import Ports


class Cluster(KubeadmCluster):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.guests = {node: Guest(node, self.home) for node in NODES}
        self.control_plane = self.guests[CONTROL_PLANE]

    def boot(self, base: Path, disks: Mapping[Node, Path]) -> None:
        """Discard what the directory held, and boot fresh copies of the disks."""
        self.processes.stop_all()
        shutil.rmtree(self.home.path, ignore_errors=True)
        ports = Ports.free()
        self.lay_out(install(), ports)
        one, other = free_port(), free_port()
        forwards = {
            CONTROL_PLANE: Forwards(ports.api, ports.machines, one, other),
            WORKER: Forwards(free_port(), ports.machines, other, one),
        }
        say("Booting the guests")
        for node, guest in self.guests.items():
            guest.start(base, disks[node], forwards[node])
        for guest in self.guests.values():
            guest.wait_until_booted()

    def serve(self, mirror: Path) -> None:
        self.processes.stop("mirror")
        server = [sys.executable, "-m", "http.server", "--bind", self.mirror_address, "--directory", str(mirror)]
        self.processes.start("mirror", [*server, str(self.home.settings.ports.machines)])

    def note(self, milestone: str) -> None:
        """Remembered until the next boot, so that a run on kept guests goes on from there."""
        (self.home.state / f"{milestone}.done").touch()

    def is_new(self, milestone: str) -> bool:
        return not (self.home.state / f"{milestone}.done").exists()

    def admin_conf(self) -> str:
        return self.control_plane.run("cat", "/etc/kubernetes/admin.conf")

    def load(self, images: Sequence[Image]) -> None:
        def load_into(guest: Guest) -> None:
            archive = self.home.state / f"{guest.node.name}.images.tar"
            needed = [image for image in images if guest is self.control_plane or not image.control_plane_only]
            write_archive(needed, archive, guest.run("ctr", "-n", "k8s.io", "content", "ls", "-q").split())
            guest.run("ctr", "-n", "k8s.io", "images", "import", "-", stdin=archive)
            archive.unlink()

        with ThreadPoolExecutor() as pool:
            list(pool.map(load_into, self.guests.values()))

    def wait_until_settled(self, joined: Sequence[Node] = NODES) -> None:
        """Wait for the nodes and system pods. A status may date from before the boot, so containerd is asked too."""

        def settled() -> bool:
            pods = self.get("pods", "--namespace=kube-system")["items"]
            containers = [status for pod in pods for status in pod["status"].get("containerStatuses", [{}])]
            if len(pods) != len(STATIC_PODS) + len(joined) or not all(each.get("ready") for each in containers):
                return False
            tasks = "".join(guest.run("ctr", "-n", "k8s.io", "tasks", "ls", "-q") for guest in self.guests.values())
            return all(each["containerID"].removeprefix("containerd://") in tasks for each in containers)

        wait_for("the control plane and kube-proxy", settled)
        names = [node.name for node in joined]
        wait_for("Ready nodes", lambda: self.kubectl("wait", "nodes", *names, "--for=condition=Ready"))
