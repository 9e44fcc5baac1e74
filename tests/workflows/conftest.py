"""A Temporal server and nothing else. It suggests continue-as-new after a few hundred events."""

import asyncio
import subprocess

import pytest
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter

from slipway_operator.lab.install import install
from slipway_operator.lab.ports import free_port
from slipway_operator.worker.built_in_temporal import PACKAGE
from tests.workflows.script import Script


@pytest.fixture(scope="session")
def _temporal_address():
    port = free_port()
    tuning = (
        "limit.historyCount.suggestContinueAsNew=250",
        "history.transferProcessorMaxPollRPS=1000",
        'history.timerProcessorMaxTimeShift="10ms"',
        "system.enableActivityEagerExecution=true",
    )
    argv = [install([PACKAGE]) / "temporal", "server", "start-dev", "--disable-config-file", "--headless"]
    argv += ["--ip=127.0.0.1", f"--port={port}", f"--http-port={free_port()}", f"--metrics-port={free_port()}"]
    argv += [f"--dynamic-config-value={each}" for each in tuning]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        yield f"127.0.0.1:{port}"
        server.kill()


@pytest.fixture
async def client(_temporal_address):
    async with asyncio.timeout(60):
        while True:
            try:
                client = await Client.connect(_temporal_address, data_converter=pydantic_data_converter)
                await client.count_workflows()
                return client
            except RuntimeError:
                await asyncio.sleep(0.1)


@pytest.fixture
async def script(client, request):
    """Runs the workflows that the test's module names in WORKFLOWS, and serves any queues in its OTHER_QUEUES."""
    async with Script(client, request.module.WORKFLOWS).serving(*getattr(request.module, "OTHER_QUEUES", ())) as script:
        yield script
