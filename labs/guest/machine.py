"""A qemu guest whose only ways out are forwards to the host's loopback."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from labs.driver.commands import run, wait_for
from labs.guest import relay
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.ports import free_port
from slipway_operator.lab.processes import Processes
from slipway_operator.lab.settings import Home

# Addresses inside qemu's own network, which `restrict=on` cuts off from the host's.
FORWARDED_ADDRESS = "10.0.2.15"
MIRROR_ADDRESS = "10.0.2.100"
QEMU = ("qemu-system-x86_64", "-nodefaults", "-display", "none")


@dataclass(frozen=True)
class Node:
    name: str
    number: int
    cpus: int

    @property
    def address(self) -> str:
        return f"192.0.2.{self.number}"

    @property
    def mac(self) -> str:
        return f"52:54:00:00:01:{self.number:02x}"


CONTROL_PLANE = Node("control-plane", 10, cpus=2)
WORKER = Node("worker", 11, cpus=1)
NODES = (CONTROL_PLANE, WORKER)
FORWARDED_MAC = "52:54:00:00:00:01"


_SSH_CONFIG = """\
HostName 127.0.0.1
Port {port}
User root
IdentityFile "{key}"
IdentitiesOnly yes
BatchMode yes
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
ConnectTimeout 120
"""


@dataclass(frozen=True)
class Forwards:
    """Loopback ports of the host. The cable between the guests is a pair of UDP ports."""

    api: int
    mirror: int
    cable: int
    peer_cable: int


def acceleration() -> list[str]:
    """KVM only on request: some nested hosts create the VM and then cannot run it."""
    if os.environ.get("SLIPWAY_GUEST_KVM") == "1":
        return ["-accel", "kvm", "-cpu", "host"]
    # An old model on purpose: emulated AVX and byte-wise string moves are slower than the code they replace.
    return ["-accel", "tcg,thread=multi", "-cpu", "Nehalem"]


class Guest:
    """A machine whose state is in a lab directory, so that a later command finds it running."""

    def __init__(self, node: Node, home: Home) -> None:
        self.node = node
        self.processes = Processes(home)
        self.disk = home.state / f"{node.name}.qcow2"
        self.ssh_config = home.state / f"{node.name}.ssh"

    def start(self, base: Path, backing: Path, ports: Forwards) -> None:
        """Boot a new disk over `backing`, with the kernel and the ssh key in `base`."""
        run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", backing, self.disk)
        ssh_port = free_port()
        self.ssh_config.write_text(_SSH_CONFIG.format(port=ssh_port, key=base / "key"))
        to_mirror = shlex.join([sys.executable, "-I", relay.__file__, str(ports.mirror)])
        network = [
            "user,id=host,restrict=on,ipv6=off",
            f"hostfwd=tcp:127.0.0.1:{ssh_port}-{FORWARDED_ADDRESS}:22",
            f"hostfwd=tcp:127.0.0.1:{ports.api}-{FORWARDED_ADDRESS}:6443",
            f"guestfwd=tcp:{MIRROR_ADDRESS}:80-cmd:{to_mirror}",
        ]
        command_line = f"root=/dev/vda rw console=ttyS0 quiet mitigations=off systemd.hostname={self.node.name}"
        argv = [
            *(*QEMU, *acceleration(), "-smp", str(self.node.cpus), "-m", "3072"),
            *("-kernel", str(base / "vmlinuz"), "-initrd", str(base / "initrd"), "-append", command_line),
            *("-drive", f"file={self.disk},if=virtio,cache=unsafe", "-device", "virtio-rng-pci", "-serial", "stdio"),
            *("-netdev", ",".join(network), "-device", f"virtio-net-pci,netdev=host,romfile=,mac={FORWARDED_MAC}"),
            *("-netdev", f"socket,id=peer,localaddr=127.0.0.1:{ports.cable},udp=127.0.0.1:{ports.peer_cable}"),
            *("-device", f"virtio-net-pci,netdev=peer,romfile=,mac={self.node.mac}"),
        ]
        self.processes.start(self._process, argv)

    @property
    def _process(self) -> str:
        return f"qemu-{self.node.name}"

    @property
    def running(self) -> bool:
        return self.processes.pid(self._process) is not None

    def run(self, *argv: str, stdin: str | Path = "") -> str:
        return run("ssh", "-F", self.ssh_config, self.node.name, shlex.join(argv), stdin=stdin, timeout=3600)

    def write(self, path: str, text: str, mode: str = "600") -> None:
        self.run("install", "-D", "-m", mode, "/dev/stdin", path, stdin=text)

    def wait_until_booted(self) -> None:
        wait_for(f"{self.node.name} to boot", lambda: not self.running or self.run("ctr", "version"))
        if not self.running:
            raise LabError(f"qemu ended. Its log ends:\n{self.processes.log(self._process, last=15)}")

    def power_off(self) -> None:
        self.run("systemd-run", "--on-active=1", "systemctl", "poweroff")
        wait_for(f"{self.node.name} to power off", lambda: not self.running)
