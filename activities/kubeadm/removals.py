"""Reads the cluster's settings, to find those that the coming releases refuse."""

from collections.abc import Collection, Sequence

from kube.client import Kube
from resources.kubeadm import removals
from resources.kubeadm.commands import KubeadmEnvironment
from resources.kubeadm.findings import Finding
from resources.versions import Version


async def check_releases(
    kube: Kube, environment: KubeadmEnvironment, hops: Sequence[Version], nodes: Collection[str]
) -> list[Finding]:
    return removals.check_releases(hops, environment.cluster)
