"""Real releases of Kubernetes, and a mirror of them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from slipway_operator.lab.install import install
from slipway_operator.lab.machines.binaries import RELEASED


def install_release(version: str) -> Path:
    """Returns the folder that holds its programs. The server's package brings the node's along."""
    return install([f"kubernetes-{part}={version.removeprefix('v')}" for part in ("server", "client")])


def lay_out_mirror(mirror: Path, releases: Mapping[str, Path]) -> None:
    for version, programs in releases.items():
        folder = mirror / version / "bin/linux/amd64"
        folder.mkdir(parents=True)
        (mirror / f"stable-{version.removeprefix('v').rpartition('.')[0]}.txt").write_text(version)
        for name in RELEASED:
            (folder / name).symlink_to(programs / name)
            (folder / f"{name}.sha256").write_text(hashlib.sha256((programs / name).read_bytes()).hexdigest())
