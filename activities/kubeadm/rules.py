"""What changes from one minor of Kubernetes to the next, from its release notes and etcd's upgrade guides."""

from dataclasses import dataclass
from enum import Enum, auto

from slipway_operator.core.versions import Version


class Trait(Enum):
    """Something that holds from one minor on."""

    LONG_SKEW = auto()
    """A kubelet may lag an API server by three minors instead of two."""
    KUBEADM_LONG_SKEW = auto()
    """`kubeadm upgrade` accepts kubelets that lag by three minors instead of one."""
    ADDONS_LAST = auto()
    """The last control plane upgrades the addons, instead of the one that runs `upgrade apply`."""
    V1BETA4 = auto()
    """kubeadm reads its v1beta4 configuration."""
    PATCHES_COREDNS = auto()
    """kubeadm applies patches to CoreDNS's Deployment."""
    PHASES = auto()
    """`kubeadm upgrade` can skip an addon, and run it alone."""
    VERIFIES_SYSTEM = auto()
    """`kubeadm upgrade` checks each node's kernel and cgroups."""
    EMULATES = auto()
    """The control plane can emulate the minor before it."""
    REFUSES_CGROUP_V1 = auto()
    """The kubelet does not start on cgroup v1, unless failCgroupV1 is false."""
    NEEDS_ETCD_3_6 = auto()
    """kubeadm gives etcd the flags of 3.6, whatever its tag."""


class Defect(Enum):
    INSTALLS_DISABLED_ADDONS = auto()
    NEEDS_A_KUBELET_FLAG = auto()
    """`kubeadm upgrade` fails, after it has replaced the control plane, if kubeadm-flags.env holds no flag."""


@dataclass(frozen=True)
class Minor:
    begins: tuple[Trait, ...] = ()
    default_patch: int = 0
    """Where upstream's controller crosses this minor. It serves when the mirror names no latest patch."""
    etcd: Version | None = None
    coredns: Version | None = None
    """None of its kubeadm releases installs an older etcd or CoreDNS than these."""
    removed_gates: tuple[str, ...] = ()
    """kubeadm's own feature gates, which it refuses from here on."""
    cleaned_flags: tuple[str, ...] = ()
    """Kubelet flags that this minor's kubeadm, and no other, takes out of kubeadm-flags.env."""
    defects: tuple[tuple[int, Defect], ...] = ()
    """Each with the patch release that has it."""


MINORS = {
    24: Minor(default_patch=2),
    28: Minor(begins=(Trait.LONG_SKEW, Trait.ADDONS_LAST)),
    29: Minor(begins=(Trait.KUBEADM_LONG_SKEW,)),
    31: Minor(
        begins=(Trait.V1BETA4, Trait.PATCHES_COREDNS),
        coredns=Version(1, 11, 1),
        removed_gates=("UpgradeAddonsBeforeControlPlane",),
    ),
    32: Minor(
        begins=(Trait.PHASES,),
        coredns=Version(1, 11, 3),
        defects=((0, Defect.INSTALLS_DISABLED_ADDONS),),
    ),
    33: Minor(
        begins=(Trait.VERIFIES_SYSTEM, Trait.EMULATES),
        etcd=Version(3, 5, 21),
        coredns=Version(1, 12, 0),
        removed_gates=("EtcdLearnerMode",),
    ),
    34: Minor(etcd=Version(3, 6, 4), coredns=Version(1, 12, 1)),
    35: Minor(
        begins=(Trait.REFUSES_CGROUP_V1,),
        etcd=Version(3, 6, 6),
        coredns=Version(1, 12, 4),
        removed_gates=("WaitForAllControlPlaneComponents",),
        cleaned_flags=("--pod-infra-container-image",),
        defects=((0, Defect.NEEDS_A_KUBELET_FLAG),),
    ),
    36: Minor(
        begins=(Trait.NEEDS_ETCD_3_6,),
        etcd=Version(3, 6, 8),
        coredns=Version(1, 14, 2),
        removed_gates=("ControlPlaneKubeletLocalMode",),
    ),
    37: Minor(
        etcd=Version(3, 7, 0), coredns=Version(1, 14, 6), removed_gates=("NodeLocalCRISocket", "PublicKeysECDSA")
    ),
}
ETCD_BEFORE = {(3, 6): Version(3, 5, 32), (3, 7): Version(3, 6, 11)}
"""What every member must run before it moves to that minor of etcd."""


def rules_of(minor: int) -> Minor:
    return MINORS.get(minor, Minor())


def has(version: Version, trait: Trait) -> bool:
    return any(trait in rules.begins for minor, rules in MINORS.items() if minor <= version.minor)


def suffers(version: Version, defect: Defect) -> bool:
    return (version.patch, defect) in rules_of(version.minor).defects


def most_minors_behind(version: Version) -> int:
    """How far a kubelet may lag an API server."""
    return 3 if has(version, Trait.LONG_SKEW) else 2
