"""Hosts for Ansible: a real sshd each, on loopback, whose sessions start in a scratch folder.

The sessions run as the lab's own user, and nothing confines them: a playbook must keep to relative paths.
"""

import getpass
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from slipway_operator.activities.dataplane.host_keys import HOST_KEY_LABEL
from slipway_operator.activities.dataplane.models import PRIVATE_KEY
from slipway_operator.core.kinds import SECRET
from slipway_operator.core.objects import name_of
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.ports import free_port

KEY_SECRET = "lab-ssh-key"
ANSIBLE_WORKER = "ansible-worker"


def find_sshd() -> str | None:
    return shutil.which("sshd", path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"]))


class SshHosts:
    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._folder = lab.home.state / "ssh-hosts"

    def root(self, host: str) -> Path:
        return self._folder / "roots" / host

    def start(self, hosts: Sequence[str]) -> None:
        """Replaces any earlier hosts, and puts the key that opens them into a Secret in the namespace `default`."""
        if not (sshd := find_sshd()):
            raise LabError("The lab's SSH hosts need sshd. On Debian: apt-get install openssh-server")
        if os.geteuid() == 0:
            # As root, sshd insists on this empty folder, which its service would have made.
            Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        processes, folder = self._lab.processes, self._folder
        for name in processes.running("sshd-"):
            processes.stop(name)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        for record in self._lab.list("ConfigMap", "default", labels=HOST_KEY_LABEL):
            self._lab.delete("ConfigMap", name_of(record), "default")
        client_key, client_public = _key_pair()
        (folder / "authorized_keys").write_text(client_public)
        ports = {}
        for host in hosts:
            port = ports[host] = free_port()
            self.root(host).mkdir(parents=True)
            self.replace_key(host)
            (folder / f"{host}.conf").write_text(self._server_config(host, port))
            processes.start(f"sshd-{host}", [sshd, "-D", "-e", "-f", str(folder / f"{host}.conf")])
            processes.wait_ready(f"sshd-{host}", partial(_listens, port))
        (folder / "ssh_config").write_text(self._client_config(ports))
        self._lab.apply(SECRET.new(KEY_SECRET, "default") | {"stringData": {PRIVATE_KEY: client_key}})

    def replace_key(self, host: str) -> str:
        """Returns the host's new public key. sshd reads its key anew for each connection."""
        private, public = _key_pair()
        (self._folder / f"{host}.key").touch(mode=0o600)
        (self._folder / f"{host}.key").write_text(private)
        return public

    def start_worker(self, env: Mapping[str, str] | None = None, *, name: str = ANSIBLE_WORKER) -> None:
        """An Ansible worker whose ssh finds the lab's hosts by name, and refuses every other address."""
        own = {
            "SLIPWAY_QUEUES": "ansible",
            "ANSIBLE_SSH_COMMON_ARGS": shlex.join(["-F", str(self._folder / "ssh_config")]),
            "ANSIBLE_PIPELINING": "True",
            "ANSIBLE_SSH_TRANSFER_METHOD": "piped",
            "ANSIBLE_REMOTE_TEMP": "$HOME/.ansible",
            "ANSIBLE_PYTHON_INTERPRETER": sys.executable,
            "ANSIBLE_HOME": str(self._folder / "ansible"),
        }
        self._lab.start_worker(own | dict(env or {}), name=name)

    def _server_config(self, host: str, port: int) -> str:
        lines = [
            f"ListenAddress 127.0.0.1:{port}",
            f'HostKey "{self._folder / host}.key"',
            f'AuthorizedKeysFile "{self._folder / "authorized_keys"}"',
            f"AllowUsers {getpass.getuser()}",
            "AuthenticationMethods publickey",
            "DisableForwarding yes",
            "PermitUserRC no",
            "StrictModes no",
            "PidFile none",
            f'SetEnv "HOME={self.root(host)}"',
            'ForceCommand cd "$HOME" && exec /bin/sh -c "$SSH_ORIGINAL_COMMAND"',
        ]
        return "\n".join(lines) + "\n"

    def _client_config(self, ports: dict[str, int]) -> str:
        lines = []
        for host, port in ports.items():
            lines += [f"Host {host}", "HostName 127.0.0.1", f"Port {port}", f"HostKeyAlias {host}", "ProxyCommand none"]
        lines += ["Host *", "ProxyCommand false", "IdentitiesOnly yes", "IdentityAgent none"]
        lines += ["KexAlgorithms curve25519-sha256", "UserKnownHostsFile /dev/null"]
        return "\n".join(lines) + "\n"


def _key_pair() -> tuple[str, str]:
    key, encoding = Ed25519PrivateKey.generate(), serialization.Encoding
    private = key.private_bytes(encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    public = key.public_key().public_bytes(encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
    return private.decode(), public.decode() + "\n"


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
