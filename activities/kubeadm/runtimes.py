"""What a release asks of a node's container runtime and of its SELinux, judged by what the Node reports."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

CSI_DRIVER = Kind(api_version="storage.k8s.io/v1", name="CSIDriver", plural="csidrivers", namespaced=False)
SELINUX_MOUNT = 37
"""The minor that turns that feature gate on."""
_WITHOUT_SELINUX = ("Debian", "Ubuntu")


class _Need(NamedTuple):
    runtime: str
    least: Version
    warns_from: int
    fails_from: int


_NEEDS = (
    _Need("containerd", Version(1, 6, 0), 26, 26),  # The kubelet speaks only version 1 of the CRI.
    # The kubelet asks the runtime for its cgroup driver. Upstream plans to drop the fallback in v1.38.
    _Need("containerd", Version(2, 0, 0), 35, 38),
    _Need("cri-o", Version(1, 28, 0), 35, 38),
)


def check_runtimes(nodes: Mapping[str, Json], hops: Sequence[Version]) -> list[Finding]:
    """`nodes` has the nodeInfo of each, by its name."""
    found = []
    for need in _NEEDS:
        old = []
        for name, info in nodes.items():
            runtime, _, text = info.get("containerRuntimeVersion", "").partition("://")
            if runtime == need.runtime and (version := Version.find(text)) and version < need.least:
                old.append(f"{name} ({version})")
        if not old or hops[-1].minor < need.warns_from:
            continue
        blocking = hops[-1].minor >= need.fails_from
        text = (
            f"{need.runtime} is older than {need.least} on {some(old)}, and kubelets from v1.{need.fails_from} "
            f"do not support that. Upgrade it there {'first' if blocking else f'before v1.{need.fails_from}'}."
        )
        found.append(Finding(check="runtime", subject=need.runtime, text=text, blocking=blocking))
    return found


def may_meet_selinux_mount(nodes: Mapping[str, Json], hops: Sequence[Version]) -> list[str]:
    """A Node does not say whether SELinux is on, so this goes by its distribution."""
    return [
        name
        for name, info in nodes.items()
        if (running := Version.find(info.get("kubeletVersion", "")))
        and running.minor < SELINUX_MOUNT <= hops[-1].minor
        and not info.get("osImage", "").startswith(_WITHOUT_SELINUX)
    ]


def warn_of_selinux_mount(nodes: Sequence[str], drivers: Sequence[str]) -> Finding:
    text = (
        f"v1.{SELINUX_MOUNT} mounts the volumes of {some(drivers)} with one SELinux label. If SELinux is on for "
        f"{some(nodes)}, pods with different labels can no longer share such a volume there. Find them first with "
        "kube-controller-manager's selinux-warning-controller, and give them seLinuxChangePolicy: Recursive."
    )
    return Finding(check="release", subject="SELinuxMount", text=text, blocking=False)
