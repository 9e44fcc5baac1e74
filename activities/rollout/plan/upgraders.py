"""Finds the other programs that drain, reboot or upgrade nodes. None of them takes Slipway's locks."""

from collections.abc import Collection

from slipway_operator.core.model import Json
from slipway_operator.core.objects import controller_of, labels_of
from slipway_operator.core.text import some

_BY_IMAGE = {
    "kured": "kured",
    "system-upgrade-controller": "Rancher's system-upgrade-controller",
    "flatcar-linux-update-operator": "Flatcar's update operator",
    "bottlerocket-update-operator": "Bottlerocket's update operator",
    "kubeadm-operator": "the kubeadm operator",
    "draino": "draino",
}
"""By the last part of the image's name, which a mirror keeps."""


def upgrader_in(pod: Json) -> str:
    """Such as "kured (kube-system/kured)", with the workload to remove. Empty for any other pod."""
    for container in pod["spec"].get("containers", []):
        image = container.get("image", "").partition("@")[0].rpartition("/")[2].partition(":")[0]
        if program := _BY_IMAGE.get(image):
            workload = (controller_of(pod) or pod["metadata"])["name"]
            workload = workload.removesuffix(f"-{labels_of(pod).get('pod-template-hash')}")
            return f"{program} ({pod['metadata']['namespace']}/{workload})"
    return ""


def upgrader_warnings(found: Collection[str]) -> list[str]:
    advice = "It shares no lock with Slipway, so each may take a node down at once. Stop it first."
    return [f"Another upgrader is at work: {some(found)}. {advice}"] if found else []
