"""What an agent does to reboot a node. Its actions on packages are in `core.packages`."""

from typing import ClassVar

from slipway_operator.core.node_task import REBOOT, Action
from slipway_operator.core.text import Duration

BOOT_ID = "bootId"
REQUIRED = "rebootRequired"
DOUBT = "rebootDoubt"
"""Why a node cannot tell whether it needs a reboot."""
IN_VAIN = "rebootInVain"
"""What still asks for a reboot, straight after one."""


class CheckReboot(Action):
    """Its result holds either REQUIRED or DOUBT."""

    name: ClassVar[str] = "check-reboot"

    def describe(self) -> str:
        return "check whether a reboot is required"


class Reboot(Action):
    """Its result holds the new BOOT_ID, unless no reboot was required. It may hold DOUBT or IN_VAIN."""

    name: ClassVar[str] = REBOOT
    if_required: bool = False
    patience: Duration
    """How long the node may stay up after it has accepted the request."""

    def describe(self) -> str:
        return "reboot if required" if self.if_required else "reboot"
