"""A cluster as its administrator reaches it, and the processes beside it, in a lab directory."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import yaml

from labs.driver.commands import run, wait_for
from slipway_operator.core.kinds import CONFIG_MAP
from slipway_operator.lab.processes import Processes
from slipway_operator.lab.settings import NAMESPACE, Home, Ports, Settings


class KubeadmCluster(ABC):
    agent_image: str
    release_url: str
    """Where the nodes find the release mirror."""
    mirror_address = "127.0.0.1"
    """Where it listens."""

    def __init__(self, path: Path) -> None:
        self.home = Home(path)
        self.processes = Processes(self.home)

    @abstractmethod
    def admin_conf(self) -> str:
        """What kubeadm wrote on the first control plane."""

    def lay_out(self, programs: Path, ports: Ports) -> None:
        for folder in ("kubeconfigs", "logs", "pids"):
            (self.home.state / folder).mkdir(parents=True, exist_ok=True)
        settings = Settings(programs=programs, ports=ports, admin_token="", temporal=True, audit=False, owner_pid=None)
        self.home.settings_file.write_text(settings.model_dump_json())

    def write_kubeconfig(self, user: str = "admin", token: str = "") -> None:
        """kubeadm's admin.conf, pointed at loopback. A token takes the place of its certificate."""
        config = yaml.safe_load(self.admin_conf())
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

    def config_map(self, name: str, data: dict[str, str]) -> str:
        self.apply(CONFIG_MAP.new(name, NAMESPACE) | {"data": data})
        return name
