"""Workflow code runs in Temporal's sandbox."""

import importlib
import sys

import pytest
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import Replayer

import slipway_operator
from slipway_operator import workflows
from slipway_operator.starter.replay import read_history
from slipway_operator.worker.temporal import sandbox
from tests.support.histories import HISTORIES

LATE = """
from datetime import datetime

from temporalio import workflow


@workflow.defn(name="Notify")
class Late:
    @workflow.run
    async def run(self, delivery: dict) -> None:
        datetime.now()
"""


async def test_a_call_to_the_clock_in_the_workflows_package_is_caught(tmp_path, monkeypatch):
    # A second folder of the same package, so that the sandbox treats the module as it does the real ones.
    package = tmp_path / "slipway_operator" / "workflows"
    package.mkdir(parents=True)
    (package.parent / "__init__.py").write_text(f"__path__.extend({list(slipway_operator.__path__)!r})")
    (package / "__init__.py").write_text(f"__path__.extend({list(workflows.__path__)!r})")
    (package / "late.py").write_text(LATE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(workflows, "__path__", [*workflows.__path__, str(package)])
    late = importlib.import_module("slipway_operator.workflows.late").Late
    replayer = Replayer(
        workflows=[late], workflow_runner=sandbox(), data_converter=pydantic_data_converter, debug_mode=True
    )
    try:
        with pytest.raises(RuntimeError, match=r"Cannot access datetime\.datetime\.now"):
            await replayer.replay_workflow(read_history(HISTORIES / "notify-sent.json"))
    finally:
        del sys.modules["slipway_operator.workflows.late"]
