"""What an agent does for a Reconfiguration."""

from datetime import timedelta
from typing import ClassVar

from slipway_operator.activities.kubeadm.actions import WithBinaries
from slipway_operator.activities.kubeadm.findings import Finding
from slipway_operator.core.model import Json, Model
from slipway_operator.core.text import Duration

CERTIFICATES = "certificates"
"""A node's components are this, the kubelet, and the static pods by the names of their manifests."""


class Configuration(Model):
    """All that kubeadm renders a node's files from."""

    cluster: Json = {}
    kubelet: Json = {}
    proxy: Json = {}
    """No node holds kube-proxy's configuration, but kubeadm can judge it."""
    patches: dict[str, str] = {}


class Change(Model):
    setting: str
    """A flag, a top-level field of the kubelet's, a name in a certificate, or another part of a pod."""
    text: str
    """For people. It holds no value that may be secret."""
    hand_edit: bool = False
    """The node's value would be lost, and the old configuration does not hold it either."""


class Differences(Model):
    """What a Reconfiguration comes to on one node."""

    changes: dict[str, list[Change]] = {}
    """By component. One that would not change is absent."""
    warnings: list[str] = []
    adopted: dict[str, list[str]] = {}
    """By component, a line for each adopted patch that is dropped, or that overrides a new value."""
    findings: list[Finding] = []


class OnConfiguration(WithBinaries):
    """The worker fills in the configurations for each attempt. They are never stored in a plan."""

    components: list[str] = []
    """Only these are looked at, and only if the node has them."""
    node: str = ""
    control_plane: bool = False
    old: Configuration = Configuration()
    new: Configuration = Configuration()
    from_a_file: bool = False
    """Otherwise the ConfigMaps are being enforced, if the two configurations are the same."""
    drop_edits: list[str] = []
    """The agent adds the node's adopted patches to both configurations, but leaves these out of the new one."""
    asked: list[list[str]] = []
    """What the request names, even if the ConfigMaps say it already: a component, a setting, and keys within that."""


class CheckConfiguration(OnConfiguration):
    """Has the node's own binaries judge the new configuration, and gives Differences. It changes nothing."""

    name: ClassVar[str] = "check-configuration"

    def describe(self) -> str:
        return "check the new configuration"


class ApplyConfiguration(OnConfiguration):
    """Restarts those of the components whose files change. If one does not come back, all get their old files again.

    Its result holds `restarted`, as a renewal's does.
    """

    name: ClassVar[str] = "apply-configuration"

    patience: Duration = timedelta(minutes=5)
    """How long each component may take to come back."""

    def describe(self) -> str:
        return f"reconfigure {', '.join(self.components)}"
