"""Finds the flags and feature gates in kubeadm's configuration, in its patches, and in the components' own files."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from slipway_operator.activities.kubeadm.cluster import flags_of
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig

FLAG, GATE, PLUGIN, API = "flag", "feature gate", "admission plugin", "API version"
KUBELET = "kubelet"
SECTIONS = {
    "kube-apiserver": "apiServer",
    "kube-controller-manager": "controllerManager",
    "kube-scheduler": "scheduler",
    "etcd": "etcd.local",
}
_PATCH_TARGETS = {name: name for name in SECTIONS} | {
    "kubeletconfiguration": KUBELET,
    "kubeproxydaemonset": "kube-proxy",
}
_SWITCH = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class Setting(NamedTuple):
    """It holds no value but a gate's, since others may be secret."""

    component: str
    place: str
    kind: str
    name: str
    on: bool | None = None


def flags_in(words: Iterable[object]) -> dict[str, list[str]]:
    return flags_of({"spec": {"containers": [{"args": words}]}})


def in_words(component: str, place: str, words: Iterable[object]) -> Iterator[Setting]:
    """A command line's flags, and what those list that hold lists of names."""
    for spelling, values in flags_in(words).items():
        flag = spelling.lstrip("-").replace("_", "-")
        yield Setting(component, place, FLAG, flag)
        items = (item.partition("=") for value in values for item in value.split(","))
        # A later item overrules an earlier one of the same name.
        for name, value in {name.strip().removeprefix("kube:"): value for name, _, value in items if name}.items():
            if flag == "feature-gates":
                yield Setting(component, place, GATE, name, _SWITCH.get(value.strip().lower()))
            elif flag in ("enable-admission-plugins", "disable-admission-plugins", "admission-control"):
                yield Setting(component, place, PLUGIN, name)
            elif flag == "runtime-config":
                yield Setting(component, place, API, "/".join(name.split("/")[:2]))


def in_configuration(component: str, place: str, configuration: object) -> Iterator[Setting]:
    """The gates of a KubeletConfiguration or a KubeProxyConfiguration. In a patch, null takes a gate out."""
    gates = dig(configuration, "featureGates")
    for name, value in gates.items() if isinstance(gates, dict) else ():
        if isinstance(value, bool):
            yield Setting(component, place, GATE, str(name), value)


def in_file(component: str, place: str, text: str) -> Iterator[Setting]:
    """Likewise for a file that holds such a configuration, or patches for one."""
    for addition in _additions(text):
        yield from in_configuration(component, place, addition)


def in_cluster_configuration(cluster: Json) -> Iterator[Setting]:
    for component, section in SECTIONS.items():
        given = dig(cluster, *section.split("."), "extraArgs")
        # v1beta3 has a map, and v1beta4 a list.
        pairs = given.items() if isinstance(given, dict) else [(dig(e, "name"), dig(e, "value")) for e in _list(given)]
        place = f"{section}.extraArgs of the ConfigMap kube-system/kubeadm-config"
        yield from in_words(component, place, [f"--{name}={value}" for name, value in pairs])


def in_patches(patches: Mapping[str, str]) -> Iterator[Setting]:
    for name, text in sorted(patches.items()):
        component = next((each for target, each in _PATCH_TARGETS.items() if name.startswith(target)), "")
        place = f"the kubeadm patch {name}"
        if component == KUBELET:
            yield from in_file(component, place, text)
        elif component:
            words = [word for addition in _additions(text) for word in _words(component, addition)]
            yield from in_words(component, place, words)


def patches_in(text: str) -> list[object]:
    """Empty if the file is not YAML or JSON, which kubeadm has its own words for."""
    try:
        return list(yaml.safe_load_all(text.expandtabs()))  # JSON may be indented with tabs, and YAML may not.
    except (yaml.YAMLError, ValueError):  # The second is for what only looks like a date.
        return []


def _additions(text: str) -> Iterator[object]:
    """What a file's patches put in, each in the shape of a merge patch."""
    for document in patches_in(text):
        if isinstance(document, dict):
            yield document
        for operation in _list(document):
            path, value = str(dig(operation, "path")), dig(operation, "value")
            # kubeadm's container is the first. Any other is a sidecar, with flags of its own.
            if dig(operation, "op") in ("add", "replace") and not re.search("/containers/[1-9]", path):
                for key in reversed(path.split("/")[1:]):
                    value = [value] if key == "-" or key.isdigit() else {key: value}
                yield value


def _words(component: str, addition: object) -> list[object]:
    pod = dig(addition, "spec", "template", default=addition)
    ours = [each for each in _list(dig(pod, "spec", "containers")) if dig(each, "name") in (None, component)]
    return [word for each in ours for field in ("command", "args") for word in _list(dig(each, field))]


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
