"""Finds the settings on this node that the coming releases refuse."""

from collections.abc import Iterator, Mapping

from agent import kubelet, kubelet_unit
from agent.host import Host
from resources.kubeadm import removals, settings
from resources.kubeadm.actions import Preflight
from resources.kubeadm.findings import Finding
from resources.kubeadm.settings import KUBELET, Setting
from resources.versions import Version


def check_settings(action: Preflight, host: Host, flags: Mapping[str, list[str]]) -> list[Finding]:
    """`flags` are the kubelet's, by file. The patches may come from a folder that only this node can see."""
    hops = list(map(Version.parse, action.versions))
    patched = [
        each for each in settings.in_patches(action.patches) if action.control_plane or each.component == KUBELET
    ]
    found = removals.check_settings(patched, hops, action.images)
    return found + removals.check_settings(_of_kubelet(action.node, host, flags), hops, action.images, node=action.node)


def _of_kubelet(node: str, host: Host, flags: Mapping[str, list[str]]) -> Iterator[Setting]:
    for file, words in flags.items():
        yield from settings.in_words(KUBELET, f"{file} on {node}", words)
    given = settings.flags_in(word for words in flags.values() for word in words)
    # kubeadm writes its own file anew, from the ConfigMap and the patches, before the new kubelet starts.
    files = [file for file in given.get("--config", [])[-1:] if host.path(file) != host.path(kubelet.CONFIG)]
    for folder in filter(None, given.get("--config-dir", [])[-1:]):
        root = host.path(folder)
        files += [f"{folder.rstrip('/')}/{each.relative_to(root)}" for each in sorted(root.rglob("*.conf"))]
    for file in files:
        yield from settings.in_file(KUBELET, f"{file} on {node}", kubelet_unit.read(host, file))
