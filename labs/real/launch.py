"""The only part of the real-kubeadm lab that runs on the machine itself: it installs programs and starts the hub."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from labs.driver.debian import unpack
from labs.driver.releases import install_release
from labs.real import sandbox
from labs.real.layout import RELEASES, Layout
from slipway_operator.core.errors import BadInput
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.install import cache_dir, install
from slipway_operator.lab.settings import Fleet

SOURCE = Path(__file__).parents[2]
_DEBIAN_PACKAGE_OF = {"ip": "iproute2", "nsenter": "util-linux", "openssl": "openssl", "pgrep": "procps"}
_ETCD = ("etcd-server", "etcd-client")


def obstacle() -> str:
    """Why the lab cannot run here, if it cannot."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "The real-kubeadm lab needs Linux on x86-64."
    if os.geteuid() != 0:
        return "The real-kubeadm lab needs root, to make its namespaces."
    if missing := [name for tool, name in _DEBIAN_PACKAGE_OF.items() if not shutil.which(tool, path=sandbox.PATH)]:
        return f"The real-kubeadm lab lacks a program. On Debian, run: apt-get install {' '.join(missing)}"
    if not find_spec("grpc"):
        return "The real-kubeadm lab needs grpcio. Run: pip install grpcio"
    return ""


def prepare(
    first_version: str,
    control_planes: int,
    workers: int,
    debian_mirror: str | None = None,
    *,
    external_etcd: bool = False,
) -> Layout:
    if first_version not in RELEASES:
        raise BadInput(f"--from: the lab has no {first_version}. Choose from: {', '.join(RELEASES)}")
    if reason := obstacle():
        raise LabError(reason)
    fleet = Fleet(control_planes=control_planes, workers=workers)
    return Layout(
        control_planes=fleet.control_plane_names,
        workers=fleet.worker_names,
        releases={version: install_release(version) for version in RELEASES[RELEASES.index(first_version) :]},
        external_etcd=external_etcd,
        old_etcd=unpack(_ETCD, suite="trixie", mirror=debian_mirror),
        new_etcd=unpack(_ETCD, suite="sid", mirror=debian_mirror),
        tools=install(),
        bwrap=install(["bubblewrap=0.11"]) / "bwrap",
        visible=_apart_from_system(Path(sys.prefix), Path(sys.base_prefix), SOURCE, cache_dir() / "programs"),
    )


def new_log_folder() -> Path:
    parent = cache_dir() / "real"
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))


def enter(layout: Layout, logs: Path, argv: Sequence[str]) -> int:
    """Run a command in a new hub, and return its exit code."""
    environment = {"PATH": sandbox.PATH, "USER": "root", "HOME": "/root", "LANG": "C.UTF-8", "PYTHONPATH": str(SOURCE)}
    environment |= {name: os.environ[name] for name in ("TERM", "TZ") if name in os.environ}
    with tempfile.TemporaryFile() as file:
        file.write(layout.model_dump_json().encode())
        file.seek(0)
        hub = sandbox.hub(layout, file.fileno(), logs)
        return subprocess.run([*hub, *argv], env=environment, pass_fds=[file.fileno()]).returncode


def run_cluster(layout: Layout, logs: Path, *words: str) -> int:
    """`words` are `check NAME...` or `shell COMMAND...`."""
    return enter(layout, logs, [sys.executable, "-P", "-m", "labs.real.hub", *words])


def _apart_from_system(*folders: Path) -> list[Path]:
    """A system Python is visible already, and a read-only /usr would hide the overlay of a node."""
    return sorted({folder for folder in folders if folder not in (Path("/"), Path("/usr"), Path("/usr/local"))})
