"""A control plane's certificates, and `kubeadm certs`. The files are well-formed, but nothing trusts them.

After the action `real_certificates`, the real kubeadm issues and renews those in the machine's certificates folder.
"""

import asyncio
import base64
import ipaddress
import json
import shutil
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from slipway_operator.activities.kubeadm.certificates import validity_hours
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.machines.flags import parse_flags
from slipway_operator.lab.machines.machine import Call, Exit, Machine
from slipway_operator.lab.machines.registry import Registry
from slipway_operator.lab.machines.world import World

ORDER = 0
FOLDER = "/etc/kubernetes/pki"
_KUBECONFIGS = ("admin.conf", "controller-manager.conf", "scheduler.conf", "super-admin.conf")
_FILES = {
    **{name: f"/etc/kubernetes/{name}" for name in _KUBECONFIGS},
    **{f"etcd-{name}": f"{FOLDER}/etcd/{name}.crt" for name in ("healthcheck-client", "peer", "server")},
    **{
        name: f"{FOLDER}/{name}.crt"
        for name in ("apiserver", "apiserver-etcd-client", "apiserver-kubelet-client", "front-proxy-client")
    },
}
NAMES = sorted(_FILES)
_SANS = {
    "apiserver": ("apiServer", "certSANs"),
    "etcd-server": ("etcd", "local", "serverCertSANs"),
    "etcd-peer": ("etcd", "local", "peerCertSANs"),
}
_KEY = ec.generate_private_key(ec.SECP256R1())
_KEY_FILE = _KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)


def register(registry: Registry) -> None:
    registry.files.append(_write_files)
    registry.actions["real_certificates"] = real_certificates


def _write_files(machine: Machine) -> None:
    if machine.control_plane:
        kubeadm_init(machine, "all", {"certificatesDir": FOLDER})
        renew(machine, NAMES, days=100)
        for stem in ("ca", "etcd/ca", "front-proxy-ca"):
            machine.write(f"{FOLDER}/{stem}.crt", issue(stem, days=3000))
            machine.write(f"{FOLDER}/{stem}.key", _KEY_FILE, 0o600)


def kubeadm_init(machine: Machine, which: str, cluster: Json) -> None:
    """`kubeadm init phase certs`, for those that have names in them. It leaves a certificate that is there."""
    for name in _SANS if which == "all" else [which]:
        file = cluster["certificatesDir"] + _FILES[name].removeprefix(FOLDER)
        if not machine.path(file).exists():
            names = {machine.name, *dig(cluster, *_SANS[name], default=[])}
            extension = x509.SubjectAlternativeName(map(_general_name, sorted(names)))
            machine.write(file, issue(name, days=validity_hours(cluster) / 24, extensions=[extension]))
            machine.write(f"{file.removesuffix('.crt')}.key", _KEY_FILE, 0o600)


def _general_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


async def real_certificates(world: World, node: str) -> None:
    machine = world.machine(node)
    shutil.rmtree(machine.path(FOLDER))
    await _real_kubeadm(machine, "init", "phase", "certs", "all", days=100)
    machine.state["real-certificates"] = True


async def _real_kubeadm(machine: Machine, *words: str, days: int) -> str:
    """Every path that it is given is in the machine's root. Never pass `renew all`, which ignores them."""
    head = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
    node = {"name": machine.name, "criSocket": f"unix://{machine.path('/run/containerd/containerd.sock')}"}
    # kubeadm refuses a loopback address. It only writes this one into the certificates.
    init = {"kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": "192.0.2.10"}}
    cluster = {
        "kind": "ClusterConfiguration",
        "kubernetesVersion": "v1.34.3",
        "certificatesDir": str(machine.path(FOLDER)),
        "encryptionAlgorithm": "ECDSA-P256",
        "certificateValidityPeriod": f"{days * 24}h",
    }
    machine.write(
        "/run/lab/kubeadm.yaml", yaml.safe_dump_all([head | init | {"nodeRegistration": node}, head | cluster])
    )
    process = await asyncio.create_subprocess_exec(
        machine.world.home.settings.programs / "kubeadm",
        *words,
        f"--config={machine.path('/run/lab/kubeadm.yaml')}",
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output = (await process.communicate())[0].decode()
    if process.returncode:
        raise LabError(f"kubeadm {' '.join(words)} failed:\n{output}")
    return output


def issue(name: str, *, days: float, extensions: Iterable[x509.ExtensionType] = ()) -> bytes:
    subject, now = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.now(UTC)
    builder = x509.CertificateBuilder(
        subject, subject, _KEY.public_key(), x509.random_serial_number(), now, now + timedelta(days=days)
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(_KEY, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def renew(machine: Machine, names: Iterable[str], *, days: int = 365) -> None:
    for name in names:
        content = issue(name, days=days, extensions=_extensions(machine, name))
        if name in _KUBECONFIGS:
            user = {"name": name, "user": {"client-certificate-data": base64.b64encode(content).decode()}}
            content = json.dumps({"apiVersion": "v1", "kind": "Config", "users": [user]}).encode()
        machine.write(_FILES[name], content)


def _extensions(machine: Machine, name: str) -> list[x509.ExtensionType]:
    """A renewal keeps a certificate's names, whatever the configuration says."""
    try:
        return [
            each.value for each in x509.load_pem_x509_certificate(machine.path(_FILES[name]).read_bytes()).extensions
        ]
    except (OSError, ValueError):
        return []


async def kubeadm_certs(call: Call, args: Sequence[str]) -> None:
    flags = parse_flags(args, options=["--cert-dir", "--config", "--kubeconfig", "--v", "-v"])
    present = [name for name in NAMES if call.machine.path(_FILES[name]).exists()]
    match flags.words:
        case ["renew", which] if which in ("all", *NAMES):
            await call.world.pause(0.5)
            for name in NAMES if which == "all" else [which]:
                if call.machine.state.get("real-certificates") and name not in _KUBECONFIGS:
                    nowhere = f"--kubeconfig={call.machine.path('/run/lab/no-kubeconfig')}"
                    call.print(await _real_kubeadm(call.machine, "certs", "renew", name, nowhere, days=365))
                    continue
                renew(call.machine, {name} & set(present))
                call.print(f"certificate {name} renewed" if name in present else f"MISSING! certificate {name}")
        case _:
            raise Exit(f'error: invalid subcommand "{" ".join(flags.words)}" for "kubeadm certs"')
