"""What preflight finds, and the checks that need only the API server's objects."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from slipway_operator.activities.kubeadm.rules import most_minors_behind
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model
from slipway_operator.core.nodes import is_control_plane, kubelet_version
from slipway_operator.core.objects import dig, full_name, is_true, name_of
from slipway_operator.core.packages import ALL
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

CHECKS = (
    *(
        "addons",
        "adopted-edits",
        "backup",
        "budgets",
        "capacity",
        "certificates",
        "cgroups",
        "configuration",
        "disk",
        "etcd",
        "etcd-version",
    ),
    *("hand-edits", "images", "install", "kubeadm", "kubelet-flags", "manifests", "readiness", "release"),
    *("removed-apis", "removed-settings", "runtime", "skew"),
)
CSI_DRIVER = Kind(api_version="storage.k8s.io/v1", name="CSIDriver", plural="csidrivers", namespaced=False)
SELINUX_MOUNT = 37
"""The minor that turns the feature gate SELinuxMount on."""
_WITHOUT_SELINUX = ("Debian", "Ubuntu")


class Finding(Model):
    check: str
    subject: str
    text: str
    """What is wrong, and the fix."""
    blocking: bool = True

    @property
    def name(self) -> str:
        return f"{self.check}/{self.subject}"

    def blocks(self, ignored: Collection[str]) -> bool:
        return self.blocking and not is_ignored(self.name, ignored)

    def __str__(self) -> str:
        return f"[{self.name}] {self.text}"


def is_ignored(name: str, ignored: Collection[str]) -> bool:
    """A name also accepts those below it, as hand-edits/cp-1 does hand-edits/cp-1/etcd."""
    return any(f"{name}/".startswith(f"{each}/") for each in ignored)


def check_nodes(nodes: Iterable[Json], version: Version) -> list[Finding]:
    """A node may have joined, or been left behind, since the plan was made."""
    found = []
    for node in nodes:
        name = name_of(node)
        running = kubelet_version(node)
        if running and version.minor - running.minor > most_minors_behind(version):
            text = f"The kubelet on {name} is {running}, too old for {version}. Upgrade or remove that node first."
            found.append(Finding(check="skew", subject=name, text=text))
        if is_control_plane(node) and not is_true(node, "Ready"):
            text = f"The control plane {name} is not Ready. Repair or remove it first."
            found.append(Finding(check="readiness", subject=name, text=text))
    return found


def check_removed_apis(metric_lines: Iterable[str], target: Version) -> list[Finding]:
    found = {}
    for line in metric_lines:
        labels = dict(re.findall(r'(\w+)="([^"]*)"', line))
        removed = Version.find(f"{labels.get('removed_release')}.0")
        if removed and removed <= target:
            api = ".".join(filter(None, (labels["resource"], labels["version"], labels["group"])))
            text = (
                f"A client has requested {api}, which v{labels['removed_release']} removes. Find it in the audit log "
                "by the annotation k8s.io/removed-release, and update it. An API server forgets this when it restarts."
            )
            found[api] = Finding(check="removed-apis", subject=api, text=text)
    return list(found.values())


def check_budgets(budgets: Iterable[Json]) -> list[Finding]:
    """Only a warning: some operators hold such a budget on purpose, and relax it when a node is cordoned."""
    return [
        Finding(
            check="budgets",
            subject=full_name(budget),
            text=f"PodDisruptionBudget {full_name(budget)} needs all its {pods} pods, so it never allows an eviction. "
            "Add a replica or relax the budget.",
            blocking=False,
        )
        for budget in budgets
        if 0 < (pods := dig(budget, "status", "expectedPods", default=0)) <= budget["status"].get("desiredHealthy", 0)
    ]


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


def check_runtimes(nodes: Mapping[str, Json], hops: Sequence[Version], packages: Sequence[str] = ()) -> list[Finding]:
    """`nodes` has the nodeInfo of each, by its name. `packages` are asked for, but not downloaded yet."""
    found = []
    for need in _NEEDS:
        old = []
        for name, info in nodes.items():
            runtime, _, text = info.get("containerRuntimeVersion", "").partition("://")
            if runtime == need.runtime and (version := Version.find(text)) and version < need.least:
                old.append(f"{name} ({version})")
        if not old or hops[-1].minor < need.warns_from:
            continue
        may_be_cured = any(word == ALL or word.startswith(need.runtime) for word in packages)
        blocking = hops[-1].minor >= need.fails_from and not may_be_cured
        cure = (
            "Preflight checks that the packages of this upgrade replace it"
            if may_be_cured
            else f"Upgrade it there {'first' if blocking else f'before v1.{need.fails_from}'}, "
            "or in the kubelet's drain, by naming a package of that version with --packages"
        )
        text = (
            f"{need.runtime} is older than {need.least} on {some(old)}, and kubelets from v1.{need.fails_from} "
            f"do not support that. {cure}."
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
