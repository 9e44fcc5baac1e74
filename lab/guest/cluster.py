"""Two guests, and the host's processes that belong to them, in a lab directory."""

import json
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from lab.guest.host import run, say, wait_for
from lab.guest.images import Image, write_archive
from lab.guest.kubeadm import STATIC_PODS
from lab.guest.machine import CONTROL_PLANE, NODES, WORKER, Forwards, Guest, Node, acceleration
from lab.install import install
from lab.ports import free_port
from lab.processes import Processes
from lab.settings import Home, Ports, Settings


class Cluster:
    def __init__(self, path: Path) -> None:
        self.home = Home(path)
        self.processes = Processes(self.home)
        self.guests = {node: Guest(node, self.home) for node in NODES}
        self.control_plane = self.guests[CONTROL_PLANE]

    def boot(self, base: Path, disks: Mapping[Node, Path]) -> None:
        """Discard what the directory held, and boot fresh copies of the disks."""
        self.processes.stop_all()
        shutil.rmtree(self.home.path, ignore_errors=True)
        for folder in ("kubeconfigs", "logs", "pids"):
            (self.home.state / folder).mkdir(parents=True)
        ports = Ports.free()
        settings = Settings(programs=install(), ports=ports, admin_token="", temporal=True, audit=False, owner_pid=None)
        self.home.settings_file.write_text(settings.model_dump_json())
        accelerator = acceleration(base / "vmlinuz")
        one, other = free_port(), free_port()
        forwards = {
            CONTROL_PLANE: Forwards(ports.api, ports.machines, one, other),
            WORKER: Forwards(free_port(), ports.machines, other, one),
        }
        say("Booting the guests")
        for node, guest in self.guests.items():
            guest.start(base, disks[node], accelerator, forwards[node])
        for guest in self.guests.values():
            guest.wait_until_booted()

    def write_kubeconfig(self, user: str = "admin", token: str = "") -> None:
        """kubeadm's admin.conf, pointed at the forward. A token takes the place of its certificate."""
        config = yaml.safe_load(self.control_plane.run("cat", "/etc/kubernetes/admin.conf"))
        config["clusters"][0]["cluster"]["server"] = self.home.api_url()
        if token:
            config["users"][0]["user"] = {"token": token}
        self.home.kubeconfig(user).write_text(json.dumps(config))

    def kubectl(self, *argv: str, stdin: str = "") -> str:
        options = (f"--kubeconfig={self.home.kubeconfig()}", f"--cache-dir={self.home.state / 'kubectl-cache'}")
        return run(self.home.settings.programs / "kubectl", *options, *argv, stdin=stdin, timeout=300)

    def get(self, *argv: str) -> Any:
        return json.loads(wait_for("kubectl get", lambda: self.kubectl("get", *argv, "--output=json")))

    def apply(self, *objects: object) -> None:
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        wait_for("kubectl apply", lambda: self.kubectl("apply", "--server-side", "--validate=false", "-f-", stdin=text))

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
