"""What an installer does on a Shoot's node."""

from typing import ClassVar

from slipway_operator.core.node_task import Action

HANDLER = "runsc"


class InstallGVisor(Action):
    name: ClassVar[str] = "install-gvisor"

    release_url: str
    """Holds a folder for each architecture, with the binaries and their .sha512 files."""
    binary_path: str
    flags: dict[str, str] = {}
    replace_inherited: bool = False
    """Also on a node where upstream's extension has installed gVisor."""

    def describe(self) -> str:
        return "install gVisor"
