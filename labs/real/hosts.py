"""A node as the hub sees it: a sandbox on the hub's bridge, set up as a machine that is ready for kubeadm."""

import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from cryptography import x509

from labs.driver import commands
from labs.driver.commands import T, run
from labs.real import events, sandbox
from labs.real.events import Event
from labs.real.layout import CONTROL_SOCKET, HUB, LOGS, Layout
from labs.real.node import client
from slipway_operator.agent.host import STATE
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.machines.binaries import RELEASED

BRIDGE = "nodes"
_PATIENCE = 600
_FILES = {
    "/etc/hosts": "127.0.0.1 localhost\n",
    "/etc/passwd": "root:x:0:0:root:/root:/bin/sh\n",
    "/etc/group": "root:x:0:\n",
    "/sys/fs/cgroup/cgroup.controllers": "cpuset cpu io memory hugetlb pids\n",
    # Laid out as the Kubernetes project's packages do it.
    "/usr/lib/systemd/system/kubelet.service": "[Service]\nExecStart=/usr/bin/kubelet\nRestart=always\n",
    "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf": """\
[Service]
Environment="KUBELET_KUBECONFIG_ARGS=--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf \
--kubeconfig=/etc/kubernetes/kubelet.conf"
Environment="KUBELET_CONFIG_ARGS=--config=/var/lib/kubelet/config.yaml"
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet $KUBELET_KUBECONFIG_ARGS $KUBELET_CONFIG_ARGS $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
""",
}


def wait_for(what: str, condition: Callable[[], T]) -> T:
    return commands.wait_for(what, condition, within=_PATIENCE, every=0.5)


def script(argv: Sequence[str]) -> str:
    return f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n'


class Host:
    """Starts booting when it is made. `set_up` waits for that."""

    def __init__(self, layout: Layout, name: str) -> None:
        self.layout = layout
        self.name = name
        self.address = layout.address(name)
        self.logs = LOGS / name
        self.logs.mkdir()
        reading, writing = os.pipe()
        argv = [*sandbox.node(layout, name), "--info-fd", str(writing), sys.executable, "-P", "-m", "labs.real.node"]
        with (self.logs / "node.log").open("w") as log:
            self._process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[writing], start_new_session=True
            )
        os.close(writing)
        with open(reading) as info:
            self._pid = int(json.loads(info.read() or "{}").get("child-pid", 0))

    @property
    def entrance(self) -> list[str]:
        """A command that follows these words runs on the node. With none, a shell does."""
        own_environment = ["env", "--unset=KUBECONFIG", f"PATH={sandbox.PATH}"]
        return [
            *own_environment,
            "nsenter",
            f"--target={self._pid}",
            "--mount",
            "--uts",
            "--ipc",
            "--net",
            "--pid",
            "--",
        ]

    def run(self, *argv: str | Path, stdin: str = "") -> str:
        return run(*self.entrance, *argv, stdin=stdin, timeout=_PATIENCE)

    def path(self, on_node: str) -> Path:
        return Path(f"/proc/{self._pid}/root{on_node}")

    def write(self, on_node: str, text: str, mode: int = 0o644) -> None:
        file = self.path(on_node)
        file.parent.mkdir(parents=True, exist_ok=True)
        beside = file.with_name(f".{file.name}.new")
        beside.write_text(text)
        beside.chmod(mode)
        beside.replace(file)

    def set_up(self) -> None:
        wait_for(f"{self.name} to boot", lambda: self._process.poll() is not None or self.path(CONTROL_SOCKET).exists())
        if self._process.poll() is not None:
            raise LabError(f"{self.name} did not boot:\n{(self.logs / 'node.log').read_text()}")
        run("ip", "link", "add", self.name, "type", "veth", "peer", "name", "eth0", "netns", str(self._pid))
        run("ip", "link", "set", self.name, "master", BRIDGE, "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        self.run("ip", "link", "set", "eth0", "up")
        self.run("ip", "route", "add", "default", "via", HUB)  # kubeadm looks for one. It ends at the hub.
        for file, text in _FILES.items():
            self.write(file, text)
        for program in client.PROGRAMS:
            stand_in = script([sys.executable, "-I", "-S", client.__file__, CONTROL_SOCKET, program])
            self.write(f"/usr/bin/{program}", stand_in, 0o755)
        release = self.layout.releases[self.layout.first_version]
        self.run("install", *(release / name for name in RELEASED), "/usr/bin")

    def presented(self, port: int) -> x509.Certificate:
        # TLS 1.3 shows the server's certificate before etcd misses the client's.
        return x509.load_pem_x509_certificate(ssl.get_server_certificate((self.address, port), timeout=60).encode())

    def events(self, since: float = 0) -> list[Event]:
        file = self.logs / events.FILE
        *lines, _unfinished = (file.read_text() if file.exists() else "").split("\n")
        return [event for event in map(Event.model_validate_json, lines) if event.time >= since]

    def exit_codes(self, words: str, since: float = 0) -> list[int]:
        """Of the commands with these words that ran as units, and not as a dry run."""
        ended = (event for event in self.events(since) if event.what == "command ended")
        return [int(event.detail) for event in ended if words in event.subject and "--dry-run" not in event.subject]

    def keep_command_logs(self) -> None:
        if self.path(f"{STATE}/logs").is_dir():
            shutil.copytree(self.path(f"{STATE}/logs"), self.logs / "commands")
