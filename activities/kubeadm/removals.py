"""Reads the cluster's settings and its nodes' runtimes, to find what the coming releases refuse."""

from collections.abc import Mapping, Sequence

from activities.kubeadm.reading import read_kubelet_configuration
from kube.client import Kube
from kube.errors import KubeError
from resources.kinds import CONFIG_MAP
from resources.kubeadm import removals, runtimes, settings
from resources.kubeadm.addons import KUBE_PROXY
from resources.kubeadm.commands import KubeadmEnvironment
from resources.kubeadm.findings import Finding
from resources.model import Json
from resources.objects import dig, name_of
from resources.versions import Version


async def check_releases(
    kube: Kube, environment: KubeadmEnvironment, hops: Sequence[Version], reported: Mapping[str, Json]
) -> list[Finding]:
    """`reported` has the nodeInfo of each of the plan's nodes, by its name."""
    return [
        *removals.check_releases(hops, environment.cluster),
        *removals.check_settings(await _read_settings(kube, environment), hops, environment.images),
        *runtimes.check_runtimes(reported, hops),
        *await _check_selinux_mount(kube, reported, hops),
    ]


async def _read_settings(kube: Kube, environment: KubeadmEnvironment) -> list[settings.Setting]:
    found = [*settings.in_cluster_configuration(environment.cluster), *settings.in_patches(environment.patches)]
    kubelet = await read_kubelet_configuration(kube)
    found += settings.in_configuration(settings.KUBELET, "the ConfigMap kube-system/kubelet-config", kubelet)
    if KUBE_PROXY not in environment.images.unused:
        text = dig(await kube.get(CONFIG_MAP, KUBE_PROXY, "kube-system"), "data", "config.conf", default="")
        found += settings.in_file(KUBE_PROXY, "the ConfigMap kube-system/kube-proxy", text)
    return found


async def _check_selinux_mount(kube: Kube, nodes: Mapping[str, Json], hops: Sequence[Version]) -> list[Finding]:
    if not (exposed := runtimes.may_meet_selinux_mount(nodes, hops)):
        return []
    try:
        drivers = [name_of(each) for each in await kube.list(runtimes.CSI_DRIVER) if dig(each, "spec", "seLinuxMount")]
    except KubeError as error:
        if error.code != 403:
            raise
        drivers = ["any CSIDriver that sets seLinuxMount"]  # The last release's role cannot list them.
    return [runtimes.warn_of_selinux_mount(exposed, drivers)] if drivers else []
