"""Imports from the bundle in memory, so that what runs is exactly what was checked. The pod's loader executes this."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from zipfile import ZipFile


class _Importer:
    def __init__(self, bundle: ZipFile) -> None:
        self._bundle = bundle
        self._files = {
            file.removesuffix(".py").removesuffix("/__init__").replace("/", "."): file for file in bundle.namelist()
        }

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not (file := self._files.get(name)):
            return None
        return ModuleSpec(name, self, origin=file, is_package=file.endswith("/__init__.py"))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self.get_source(module.__name__), f"bundle/{self._files[module.__name__]}", "exec"), vars(module))

    def get_source(self, name: str) -> str:
        """Python also calls this to show source lines in a traceback."""
        return self._bundle.read(self._files[name]).decode()


def start(bundle: ZipFile, arguments: list[str]) -> None:
    sys.meta_path.insert(0, _Importer(bundle))
    sys.exit(import_module("slipway_operator.agent.main").main(arguments))
