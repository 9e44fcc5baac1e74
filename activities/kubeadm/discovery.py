"""What planning and checking an Operation reads from the cluster and from the release mirror."""

import asyncio
import re
import ssl
from collections.abc import Sequence

import aiohttp
import yaml

from slipway_operator.activities.context import Context
from slipway_operator.activities.kubeadm.actions import trusting
from slipway_operator.activities.kubeadm.addons import WORKLOADS, Addon
from slipway_operator.activities.kubeadm.cluster import (
    STATIC_PODS,
    ControlPlane,
    cluster_configuration,
    mapping_in,
    upgrade_configuration,
)
from slipway_operator.activities.kubeadm.models import KubeadmOptions
from slipway_operator.activities.kubeadm.steps import KubeadmEnvironment
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import CONFIG_MAP, NODE, POD
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import CONTROL_PLANE_LABEL
from slipway_operator.core.objects import annotations_of, dig
from slipway_operator.core.status import PREFIX, user_annotations
from slipway_operator.core.versions import Version, suffix_of
from slipway_operator.kube.client import Kube

_CORRECTABLE = {
    PREFIX + name.replace("_", "-") for name in (*KubeadmOptions.ONCE_PLANNED, "package_repository", "etcd_tag")
}
_PATCH_FILE = re.compile(r"[a-z-]+[\w.-]*\.(json|yaml)")
_PATIENCE = aiohttp.ClientTimeout(total=10)
_LONGEST_ANSWER = 100


async def read_control_plane(kube: Kube) -> ControlPlane:
    pods, config = await asyncio.gather(
        kube.list(POD, "kube-system", labels=STATIC_PODS), kube.get(CONFIG_MAP, "kubeadm-config", "kube-system")
    )
    return ControlPlane.read(pods, config)


async def read_masters(kube: Kube) -> list[Json]:
    """The control planes' Nodes, with only their metadata."""
    return [node async for node in kube.each(NODE, labels=CONTROL_PLANE_LABEL, metadata_only=True)]


async def read_environment(context: Context, options: KubeadmOptions) -> KubeadmEnvironment:
    config, patches = await read_kubeadm_files(context, options)
    release_url, ca = await read_mirror(context, options)
    cluster = await read_cluster_configuration(context.kube)
    addons = await read_addons(context.kube, cluster, config)
    return KubeadmEnvironment(options, release_url, config, patches, cluster, ca, addons)


async def read_mirror(context: Context, options: KubeadmOptions) -> tuple[str, str]:
    """The release mirror's URL, and the certificates of its CA."""
    ca = "\n".join((await _files(context, "release-ca", options.release_ca)).values())
    if ca and not _is_a_ca(ca):
        raise BadInput(f"slipway.dev/release-ca: {options.release_ca} must hold PEM certificates, and no key.")
    return options.release_url or context.release_url.rstrip("/"), ca


async def read_cluster_configuration(kube: Kube) -> Json:
    return cluster_configuration(await kube.get(CONFIG_MAP, "kubeadm-config", "kube-system"))


async def read_kubelet_configuration(kube: Kube) -> Json:
    return mapping_in(dig(await kube.get(CONFIG_MAP, "kubelet-config", "kube-system"), "data", "kubelet", default=""))


async def read_addons(kube: Kube, cluster: Json, config: str) -> list[Addon]:
    async def read(name: str) -> Addon:
        workload, config_map = await asyncio.gather(
            kube.get(WORKLOADS[name], name, "kube-system"), kube.get(CONFIG_MAP, name, "kube-system")
        )
        return Addon.read(name, workload, config_map, cluster, config)

    return await asyncio.gather(*map(read, WORKLOADS))


def correctable_options(operation: Json) -> KubeadmOptions:
    """The options that each attempt reads afresh. The others are left out, so that a mistake in one fails no step."""
    given = {key: value for key, value in annotations_of(operation).items() if key in _CORRECTABLE}
    return KubeadmOptions.of({"metadata": {"annotations": given}})


def ignored_findings(operation: Json | None) -> list[str]:
    """It reads only this annotation, so that a mistake in another option fails no step."""
    listed = user_annotations(operation).get("ignore-findings", "") if operation else ""
    return [name.strip() for name in listed.split(",")]


async def read_kubeadm_files(context: Context, options: KubeadmOptions) -> tuple[str, dict[str, str]]:
    """The UpgradeConfiguration, and the patches by file name."""
    configs = await _files(context, "kubeadm-config", options.kubeadm_config)
    patches = await _files(context, "kubeadm-patches", options.kubeadm_patches)
    if len(configs) > 1:
        raise BadInput(f"slipway.dev/kubeadm-config: {options.kubeadm_config} has several keys. Keep one.")
    config = next(iter(configs.values()), "").removeprefix("\ufeff")
    if config and not _has_upgrade_configuration(config):
        raise BadInput(f"slipway.dev/kubeadm-config: {options.kubeadm_config} must hold a YAML UpgradeConfiguration.")
    for name, text in patches.items():
        if not _is_yaml(text):
            raise BadInput(f"slipway.dev/kubeadm-patches: {name} is not valid YAML or JSON. Correct it.")
        if not _PATCH_FILE.fullmatch(name):
            raise BadInput(f"slipway.dev/kubeadm-patches: kubeadm would ignore {name}. Name it like etcd_merge.yaml.")
    # A ConfigMap key cannot hold the + that kubeadm wants before a patch's type.
    patches = {re.sub(r"_(strategic|merge|json)\.(?=\w+$)", r"+\1.", name): text for name, text in patches.items()}
    return config, patches


async def _files(context: Context, option: str, name: str) -> dict[str, str]:
    if not name:
        return {}
    files: dict[str, str] = dig(await context.kube.get(CONFIG_MAP, name, context.namespace), "data", default={})
    if not files:
        raise BadInput(
            f"slipway.dev/{option}: the ConfigMap {context.namespace}/{name} is missing or empty. Create it."
        )
    return files


def _is_a_ca(text: str) -> bool:
    try:
        return "PRIVATE KEY" not in text and bool(trusting(text))
    except (ssl.SSLError, TypeError):
        return False


def _is_yaml(text: str) -> bool:
    try:
        return all(each is None or isinstance(each, dict | list) for each in yaml.safe_load_all(text))
    except yaml.YAMLError:
        return False


def _has_upgrade_configuration(text: str) -> bool:
    try:
        return bool(upgrade_configuration(text))
    except yaml.YAMLError:
        return False


async def is_released(release_url: str, ca: str, version: Version, architecture: str) -> bool | None:
    """None when the mirror cannot say."""
    url = f"{release_url}/{version}/bin/linux/{architecture}/kubeadm.sha256"
    try:
        async with mirror_session() as session, session.get(url, ssl=trusting(ca)):
            return True
    except aiohttp.ClientResponseError as error:
        return False if error.status == 404 else None
    except (aiohttp.ClientError, OSError):
        return None


def mirror_session(patience: aiohttp.ClientTimeout = _PATIENCE) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=patience, raise_for_status=True, trust_env=True)


async def latest_patches(release_url: str, ca: str, minors: Sequence[int]) -> dict[int, Version]:
    """A minor is left out when the mirror cannot say. Often only the nodes can reach it."""

    async def ask(session: aiohttp.ClientSession, minor: int) -> Version | None:
        try:
            async with session.get(f"{release_url}/stable-1.{minor}.txt", ssl=trusting(ca)) as response:
                text = (await response.content.read(_LONGEST_ANSWER)).decode()
            version = Version.parse(text)
        except (aiohttp.ClientError, OSError, ValueError):
            return None
        return version if version[:2] == (1, minor) and not suffix_of(text) else None

    async with mirror_session() as session:
        answers = await asyncio.gather(*(ask(session, minor) for minor in minors))
    return {version.minor: version for version in answers if version}
