"""What an agent does to adopt hand edits, and the rules for which of them go into kubeadm's ConfigMaps."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, ClassVar

from slipway_operator.activities.kubeadm.actions import WithBinaries
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.activities.kubeadm.removals import KUBELET
from slipway_operator.activities.reconfigure.actions import Configuration
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import dig, patched

IMAGE_NOT_SHARED = (
    "A patch would freeze the image's tag, and kubeadm's configuration has one repository for etcd and one for the "
    "rest. Use the same on every control plane, with kubeadm's names for the images."
)


class Offer(Model):
    """An edit as kubeadm's configuration would say it. Its value is fit for every node to read."""

    component: str
    name: str
    field: str = ""
    """The ClusterConfiguration's field that takes it. The kubelet's settings have none."""
    value: Any = None
    """A flag's values, a volume, a repository, a name, or a merge patch for the kubelet's field. None takes it out."""

    @property
    def key(self) -> str:
        """What the configuration calls a flag, a variable or a volume."""
        return self.name.rpartition(" ")[2].removeprefix("--")


class Survey(Model):
    edits: list[str] = []
    """The names of those that are yet to be adopted."""
    adopted: list[str] = []
    offers: list[Offer] = []
    findings: list[Finding] = []
    """Those that block are about edits that cannot be adopted."""


class Adopted(Model):
    edits: list[str] = []
    """The names of all that the node's patches now keep."""
    findings: list[Finding] = []


class OnEdits(WithBinaries):
    """The worker fills these in for each attempt."""

    node: str = ""
    control_plane: bool = False
    configuration: Configuration = Configuration()


class FindEdits(OnEdits):
    """Gives a Survey, and changes nothing."""

    name: ClassVar[str] = "find-edits"

    to_undo: bool = False
    """The offers are to undo a change to the configuration that this node did not take."""

    def describe(self) -> str:
        return "look for hand edits"


class AdoptEdits(OnEdits):
    """Keeps what the configuration does not say in patches on the node, and gives Adopted. It restarts nothing."""

    name: ClassVar[str] = "adopt-edits"

    def describe(self) -> str:
        return "keep the node's own edits as patches"


def shared_by(nodes: Sequence[Sequence[Offer]], own_words: Collection[str]) -> list[Offer]:
    """What all these nodes offer. One node agrees with itself on its name and addresses too, so those are left out."""
    common = [offer for offer in nodes[0] if all(offer in offers for offers in nodes)] if nodes else []
    if len(nodes) == 1:
        return [offer for offer in common if not any(word in str(offer.value) for word in own_words)]
    return common


def with_offers(configuration: Configuration, offers: Iterable[Offer]) -> Configuration:
    cluster = configuration.cluster
    kubelet = configuration.kubelet
    for offer in offers:
        if offer.component == KUBELET:
            kubelet = patched(kubelet, {offer.name: offer.value})
            continue
        patch = _field_with(offer, cluster)
        for key in reversed(offer.field.split(".")):
            patch = {key: patch}
        cluster = patched(cluster, patch)
    return configuration.but(cluster=cluster, kubelet=kubelet)


def _field_with(offer: Offer, cluster: Json) -> Any:
    if offer.field.endswith("imageRepository"):
        return offer.value
    if offer.field.endswith("SANs"):
        return list(dict.fromkeys([*dig(cluster, *offer.field.split("."), default=[]), offer.value]))
    is_flag = offer.field.endswith("extraArgs")
    if is_flag and cluster["apiVersion"].endswith("v1beta3"):  # It has a map, and so one value for each flag.
        return {offer.key: offer.value and offer.value[-1]}
    others = [each for each in dig(cluster, *offer.field.split("."), default=[]) if each["name"] != offer.key]
    if offer.value is None:
        return others or None
    return others + ([{"name": offer.key, "value": each} for each in offer.value] if is_flag else [offer.value])
