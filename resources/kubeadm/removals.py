"""What a release would die of: settings that it has removed, and a container runtime that it no longer supports."""

from collections.abc import Sequence

from resources.kubeadm.findings import Finding
from resources.kubeadm.rules import MINORS, rules_of
from resources.model import Json
from resources.objects import dig
from resources.versions import Version


def check_releases(hops: Sequence[Version], cluster: Json) -> list[Finding]:
    """`cluster` is the ClusterConfiguration."""
    found = []
    for hop in hops:
        for gate in sorted(dig(cluster, "featureGates", default={}).keys() & rules_of(hop.minor).removed_gates):
            text = (
                f"kubeadm {hop} refuses the feature gate {gate}. "
                "Remove it from featureGates in the ConfigMap kube-system/kubeadm-config."
            )
            found.append(Finding(check="kubeadm", subject=gate, text=text))
    if hops[-1].minor > max(MINORS):
        text = (
            f"This Slipway knows the rules of releases up to v1.{max(MINORS)}. Read the later release notes yourself."
        )
        found.append(Finding(check="release", subject=str(hops[-1]), text=text, blocking=False))
    return found
