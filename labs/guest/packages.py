"""Kubernetes as .deb packages, in a signed repository for each minor, laid out as pkgs.k8s.io is."""

import hashlib
import shutil
import tempfile
from collections.abc import Mapping
from email.utils import formatdate
from pathlib import Path
from typing import NamedTuple

from labs.driver.commands import run
from labs.guest.host import Cache
from labs.guest.kubeadm import NODE_PROGRAMS
from labs.guest.machine import MIRROR_ADDRESS, Guest

REVISION = "1.1"
SOURCE_LIST = "/etc/apt/sources.list.d/kubernetes.list"
KEYRING = "/etc/apt/keyrings/kubernetes-apt-keyring.asc"
CNI_FOLDER = "/opt/cni/bin"
KUBELET_UNIT = """\
[Unit]
After=containerd.service
StartLimitIntervalSec=0
[Service]
ExecStart=/usr/bin/kubelet
Restart=always
RestartSec=10
[Install]
WantedBy=multi-user.target
"""
KUBEADM_DROP_IN = """\
[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=
ExecStart=/usr/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \\
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
"""


class Package(NamedTuple):
    name: str
    version: str
    files: Mapping[str, Path | str]
    depends: str = "libc6"


def _packages(debian: Path, programs: Path, version: str) -> list[Package]:
    number = version.removeprefix("v")
    kubeadm, kubelet, kubectl = ({f"/usr/bin/{name}": programs / name} for name in ("kubeadm", "kubelet", "kubectl"))
    service = {
        "/usr/lib/systemd/system/kubelet.service": KUBELET_UNIT,
        "/etc/default/kubelet": "KUBELET_EXTRA_ARGS=\n",
        "/DEBIAN/conffiles": "/etc/default/kubelet\n",
        "/DEBIAN/postinst": "#!/bin/sh\nsystemctl daemon-reload\nsystemctl try-restart kubelet\n",
    }
    drop_in = {"/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf": KUBEADM_DROP_IN}
    plugins = {f"{CNI_FOLDER}/{name}": debian / "usr/lib/cni" / name for name in ("ptp", "host-local", "loopback")}
    return [
        Package("kubeadm", number, {**kubeadm, **drop_in}),
        Package("kubelet", number, {**kubelet, **service}, "iptables, kubernetes-cni, mount, util-linux, libc6"),
        Package("kubectl", number, kubectl),
        Package("kubernetes-cni", "1.1.1", plugins),
    ]


def folder_of(version: str) -> str:
    return f"core:/stable:/{version.rpartition('.')[0]}/deb"


def source_entry(version: str) -> str:
    return f"deb [signed-by={KEYRING}] http://{MIRROR_ADDRESS}/{folder_of(version)}/ /\n"


def _gpg(home: str, *argv: str | Path) -> str:
    try:
        return run("gpg", "--batch", "--homedir", home, *argv)
    finally:
        run("gpgconf", "--homedir", home, "--kill", "gpg-agent")


def signing_key(cache: Cache) -> Path:
    """A folder with `public.asc` and `secret.asc`."""
    recipe = ("--passphrase=", "--quick-generate-key", "Guest packages", "rsa2048", "sign", "never")

    def generate(entry: Path) -> None:
        with tempfile.TemporaryDirectory() as home:
            _gpg(home, *recipe)
            (entry / "public.asc").write_text(_gpg(home, "--armor", "--export"))
            (entry / "secret.asc").write_text(_gpg(home, "--armor", "--export-secret-keys"))

    return cache.built("key", recipe, generate)


def repository(cache: Cache, key: Path, debian: Path, programs: Path, version: str) -> Path:
    packages = _packages(debian, programs, version)

    def build(entry: Path) -> None:
        (entry / "amd64").mkdir()
        index = "\n".join(_build(package, entry) for package in packages).encode()
        (entry / "Packages").write_bytes(index)
        checksum = f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} Packages\n"
        (entry / "Release").write_text(f"Date: {formatdate(usegmt=True)}\n{checksum}")
        with tempfile.TemporaryDirectory() as home:
            _gpg(home, "--import", key / "secret.asc")
            _gpg(home, "--clearsign", "--output", entry / "InRelease", entry / "Release")

    return cache.built(f"repository-{version}", (packages, (key / "public.asc").read_text()), build)


def _build(package: Package, repository: Path) -> str:
    """Returns the package's paragraph of the index."""
    version, tree = f"{package.version}-{REVISION}", repository / "tree"
    fields = {"Package": package.name, "Version": version, "Architecture": "amd64", "Depends": package.depends}
    control = "".join(f"{name}: {value}\n" for name, value in fields.items()) + "Maintainer: -\nDescription: -\n"
    for name, content in {**package.files, "/DEBIAN/control": control}.items():
        file = tree / name.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copy(content, file)
        else:
            file.write_text(content)
            file.chmod(0o755 if content.startswith("#!") else 0o644)
    deb = repository / f"amd64/{package.name}_{version}_amd64.deb"
    run("dpkg-deb", "-Znone", "--root-owner-group", "--build", tree, deb)  # Unpacking xz is slow to emulate.
    shutil.rmtree(tree)
    digest = hashlib.sha256(deb.read_bytes()).hexdigest()
    return f"{control}Filename: {deb.relative_to(repository)}\nSize: {deb.stat().st_size}\nSHA256: {digest}\n"


def install(guest: Guest, key: Path, version: str) -> None:
    """As Kubernetes' manual has it."""
    guest.write(KEYRING, (key / "public.asc").read_text(), mode="644")
    guest.write(SOURCE_LIST, source_entry(version), mode="644")
    guest.run("apt-get", "update", "--error-on=any")
    guest.run("apt-get", "install", "--yes", *NODE_PROGRAMS)
    guest.run("apt-mark", "hold", *NODE_PROGRAMS)
    guest.run("systemctl", "enable", "kubelet")


def downgrade_kubelet(guest: Guest, version: str) -> None:
    guest.write(SOURCE_LIST, source_entry(version), mode="644")
    guest.run("apt-get", "update", "--error-on=any")
    allowing = ("--yes", "--reinstall", "--allow-downgrades", "--allow-change-held-packages")
    guest.run("apt-get", "install", *allowing, f"kubelet={version.removeprefix('v')}-{REVISION}")
    guest.run("apt-mark", "hold", "kubelet")


def installed(guest: Guest) -> dict[str, str]:
    """For each of the three programs, what dpkg says of its package, such as `hold installed 1.33.4-1.1`."""
    shown = "--showformat=${Package}=${db:Status-Want} ${db:Status-Status} ${Version}\n"
    return dict(line.split("=") for line in guest.run("dpkg-query", "--show", shown, *NODE_PROGRAMS).splitlines())
