"""What other packages may import from Slipway. docs/vendors/gardener.md shows how to write an actuator with it.

The names load on first use, since every `slipway` command and every workflow run imports this file.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slipway_operator.public import *  # noqa: F403
else:  # A type checker that saw __getattr__ would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "__all__" or name[:1].isupper():
            return getattr(import_module("slipway_operator.public"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
