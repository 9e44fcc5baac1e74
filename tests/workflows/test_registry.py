"""A new workflow comes with tests that need no cluster."""

import importlib
from pathlib import Path

from tests.workflows.script import REGISTERED


def test_every_registered_workflow_has_tests_with_stand_ins():
    files = Path(__file__).parent.glob("test_*.py")
    modules = [importlib.import_module(f"tests.workflows.{file.stem}") for file in files]
    assert {name for module in modules for name in getattr(module, "WORKFLOWS", ())} == set(REGISTERED)
