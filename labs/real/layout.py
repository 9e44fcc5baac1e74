"""What a real-kubeadm lab is made of, and where things are inside it."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

RELEASES = ("v1.31.4", "v1.32.3", "v1.33.4", "v1.34.3")
"""One of each minor that conda-forge has."""
TARGET = RELEASES[-1]
SUBNET = "198.51.100"
"""Reserved for documentation, so that it is nobody's."""
HUB = f"{SUBNET}.1"
API_PORT = 6443
ETCD_PORT = 2379
MIRROR_PORT = 8080

# These exist only in the lab's sandboxes.
HOME = Path("/lab")
LAYOUT = HOME / "layout.json"
LOGS = HOME / "state/logs"

# And these only on its nodes.
CONTROL_SOCKET = "/run/lab/control.sock"
CRI_SOCKET = "/run/containerd/containerd.sock"
ETCD_PROGRAM, ETCD_ENVIRONMENT = "/usr/local/bin/etcd", "/etc/etcd.env"
KUBELET_CONFIG_IN_USE = "/run/lab/kubelet-config.yaml"
BROKEN_IMAGES = "/run/lab/broken-images"
"""While this file lists an image, no container of it can be created."""


class Layout(BaseModel):
    control_planes: list[str]
    workers: list[str]
    releases: dict[str, Path]
    """Each release's programs, from the one that the cluster starts at."""
    external_etcd: bool = False
    old_etcd: Path
    new_etcd: Path
    tools: Path
    """Temporal and kubectl."""
    bwrap: Path
    visible: list[Path]
    """What the sandboxes see of the machine besides /usr: Python, Slipway and the programs above."""

    @classmethod
    def read(cls) -> Self:
        return cls.model_validate_json(LAYOUT.read_bytes())

    @property
    def nodes(self) -> list[str]:
        return [*self.control_planes, *self.workers]

    @property
    def first_version(self) -> str:
        return next(iter(self.releases))

    def address(self, node: str) -> str:
        return f"{SUBNET}.{11 + self.nodes.index(node)}"
