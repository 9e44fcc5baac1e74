"""What planning and checking an Operation reads from the cluster."""

import asyncio
import re

import yaml

from activities.context import Context
from kube.client import Kube
from resources.errors import BadInput
from resources.kinds import CONFIG_MAP, POD
from resources.kubeadm.cluster import CONTROL_PLANE_PODS, ControlPlane, cluster_configuration
from resources.kubeadm.commands import Site
from resources.kubeadm.options import KubeadmOptions
from resources.objects import dig

_PATCH_FILE = re.compile(r"[a-z-]+[\w.-]*\.(json|yaml)")


async def read_control_plane(kube: Kube) -> ControlPlane:
    pods, config = await asyncio.gather(
        kube.list(POD, "kube-system", labels=CONTROL_PLANE_PODS), kube.get(CONFIG_MAP, "kubeadm-config", "kube-system")
    )
    return ControlPlane.read(pods, config)


async def read_site(context: Context, options: KubeadmOptions) -> Site:
    configs = await _files(context, "kubeadm-config", options.kubeadm_config)
    patches = await _files(context, "kubeadm-patches", options.kubeadm_patches)
    if len(configs) > 1:
        raise BadInput(f"slipway.dev/kubeadm-config: {options.kubeadm_config} has several keys. Keep one.")
    config = next(iter(configs.values()), "").removeprefix("\ufeff")
    if config and not _has_upgrade_configuration(config):
        raise BadInput(f"slipway.dev/kubeadm-config: {options.kubeadm_config} must hold a YAML UpgradeConfiguration.")
    for name in patches:
        if not _PATCH_FILE.fullmatch(name):
            raise BadInput(f"slipway.dev/kubeadm-patches: kubeadm would ignore {name}. Name it like etcd_merge.yaml.")
    # A ConfigMap key cannot hold the + that kubeadm wants before a patch's type.
    patches = {re.sub(r"_(strategic|merge|json)\.(?=\w+$)", r"+\1.", name): text for name, text in patches.items()}
    ca = "\n".join((await _files(context, "release-ca", options.release_ca)).values())
    if ca and ("BEGIN CERTIFICATE" not in ca or "PRIVATE KEY" in ca):
        raise BadInput(f"slipway.dev/release-ca: {options.release_ca} must hold PEM certificates, and no key.")
    cluster = cluster_configuration(await context.kube.get(CONFIG_MAP, "kubeadm-config", "kube-system"))
    return Site(options, options.release_url or context.release_url.rstrip("/"), config, patches, cluster, ca)


async def _files(context: Context, option: str, name: str) -> dict[str, str]:
    if not name:
        return {}
    files: dict[str, str] = dig(await context.kube.get(CONFIG_MAP, name, context.namespace), "data", default={})
    if not files:
        raise BadInput(
            f"slipway.dev/{option}: the ConfigMap {context.namespace}/{name} is missing or empty. Create it."
        )
    return files


def _has_upgrade_configuration(text: str) -> bool:
    try:
        return any(dig(document, "kind") == "UpgradeConfiguration" for document in yaml.safe_load_all(text))
    except yaml.YAMLError:
        return False
