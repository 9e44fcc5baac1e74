"""The manifests of this node's static pods."""

from collections.abc import Collection

from slipway_operator.activities.kubeadm.certificates import MANIFESTS, RESTARTED
from slipway_operator.activities.kubeadm.cluster import mapping_in
from slipway_operator.agent.host import Host
from slipway_operator.agent.manifests import Path, with_value
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig


def manifest_of(component: str) -> str:
    """Where kubeadm keeps it."""
    return f"{MANIFESTS}/{component}.yaml"


def read(host: Host, file: str) -> Json:
    """Empty unless the file holds a pod."""
    path = host.path(file)
    pod = mapping_in(path.read_text(encoding="utf-8", errors="replace")) if path.is_file() else {}
    return pod if dig(pod, "metadata", "name") and dig(pod, "spec", "containers") else {}


def read_all(host: Host) -> dict[str, Json]:
    """By file. The kubelet reads every file whose name does not start with a dot, whatever its ending."""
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


def edit(host: Host, file: str, field: Path, value: str) -> None:
    """The kubelet replaces a static pod whose manifest changes. Unlike moving the file away, this is one rename."""
    path = host.path(file)
    text = path.read_bytes().decode()
    if (edited := with_value(text, field, value)) != text:
        host.write(file, edited.encode(), path.stat().st_mode & 0o777)


def restart(host: Host, file: str, mark: str) -> None:
    """Once for each mark."""
    edit(host, file, ("metadata", "annotations", RESTARTED), mark)
