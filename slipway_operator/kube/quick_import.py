"""Spares Slipway's own process the parts of `kubernetes` that it does not use.

`kubernetes` and `kubernetes.aio` import all of their subpackages, and so requests, oauthlib and a websocket client.
That would cost every command 0.15 seconds and the worker 9 MB. Here each subpackage loads when it is first named,
so an actuator still finds the whole library.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType


def defer_unused_imports() -> None:
    """Has no effect once the library is imported."""
    if "kubernetes" not in sys.modules:
        top = _defer("kubernetes")
        vars(top)["aio"] = _defer("kubernetes.aio")


def _defer(name: str) -> ModuleType:
    """Puts the package in place without running its `__init__`."""
    spec = find_spec(name)
    assert spec and spec.loader, f"{name} is not installed"
    loader = spec.loader
    package = sys.modules[name] = module_from_spec(spec)

    def load(attribute: str) -> object:
        if find_spec(f"{name}.{attribute}"):
            return import_module(f"{name}.{attribute}")
        del vars(package)["__getattr__"]  # Any other name, such as __version__, needs the real __init__.
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = load
    return package
