"""Reading the manifests of this node's static pods, and changing one value while keeping comments and layout."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import yaml

from slipway_operator.activities.kubeadm.certificates import MANIFESTS
from slipway_operator.activities.kubeadm.cluster import flags_of, mapping_in
from slipway_operator.agent.host import Host
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig

FieldPath = Sequence[str | int]


def with_value(text: str, path: FieldPath, value: str) -> str:
    """Mappings that are missing on the way are made. JSON stays JSON."""
    edited = _spliced(text, path, value)
    wanted = _set(yaml.safe_load(text), path, value)
    # An alias shares its text with another field, and then only a rewrite can change the one without the other.
    return edited if _loaded(edited) == wanted else yaml.safe_dump(wanted, sort_keys=False, width=1 << 20)


def _spliced(text: str, path: FieldPath, value: str) -> str:
    node: Any = yaml.compose(text, yaml.SafeLoader)
    rest = list(path)
    while rest and (child := _child(node, rest[0])):
        node = child
        rest = rest[1:]
    new = json.dumps(_set(None, rest, value))
    if not isinstance(node, yaml.MappingNode) or not node.value:
        start = int(node.start_mark.index)
        end = int(node.end_mark.index)
        return text[:start] + " " * (start == end) + new + text[end:]
    first: yaml.Mark = node.value[0][0].start_mark
    line_end = "\r\n" if "\r\n" in text else "\n"
    gap = ", " if node.flow_style else line_end + " " * first.column
    return text[: first.index] + new[1:-1] + gap + text[first.index :]


def _child(node: Any, key: str | int) -> Any:
    if isinstance(node, yaml.MappingNode):
        return next((value for name, value in node.value if name.value == key), None)
    return node.value[key] if isinstance(node, yaml.SequenceNode) else None


def _set(document: Any, path: FieldPath, value: str) -> Any:
    if not path:
        return value
    key, *rest = path
    if isinstance(key, int):
        return [_set(each, rest, value) if index == key else each for index, each in enumerate(document)]
    return (document or {}) | {key: _set((document or {}).get(key), rest, value)}


def _loaded(text: str) -> object:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None


def manifest_of(component: str) -> str:
    """The file in which kubeadm keeps that component's pod."""
    return f"{MANIFESTS}/{component}.yaml"


def read(host: Host, file: str) -> Json:
    """Empty unless the file holds a pod."""
    path = host.path(file)
    pod = mapping_in(path.read_text(encoding="utf-8", errors="replace")) if path.is_file() else {}
    return pod if dig(pod, "metadata", "name") and dig(pod, "spec", "containers") else {}


def last_flags(pod: Json) -> dict[str, str]:
    """The value that each flag ends up with."""
    return {name: values[-1] for name, values in flags_of(pod).items()} if pod else {}


def read_all(host: Host) -> dict[str, Json]:
    """The pods by file. The kubelet reads every file whose name does not start with a dot, whatever its ending."""
    files = sorted(f"{MANIFESTS}/{each.name}" for each in host.path(MANIFESTS).glob("[!.]*"))
    return {file: pod for file in files if (pod := read(host, file))}


def rivals(host: Host, files: Collection[str]) -> list[str]:
    """A sentence for each other file that defines the pod of one of these. The kubelet runs only one of the two."""
    pods = {file: (pod["metadata"]["name"], pod["metadata"].get("namespace")) for file, pod in read_all(host).items()}
    return [
        f"{other} defines the same pod as {file}, so the kubelet may ignore a change to that file"
        for file in sorted(pods.keys() & files)
        for other in pods
        if other != file and pods[other] == pods[file]
    ]


def edit(host: Host, file: str, field: FieldPath, value: str) -> None:
    """The kubelet replaces a static pod whose manifest changes. Unlike moving the file away, this is one rename."""
    host.update(file, with_value(host.path(file).read_bytes().decode(), field, value).encode())
