"""The demo, as a user runs it."""

import subprocess
from dataclasses import asdict

import pytest

from slipway_operator.lab import demo, records
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.processes import SLIPWAY, environment

pytestmark = pytest.mark.e2e


def test_the_demo_survives_its_crash_and_its_verdict_can_fail(tmp_path):
    lab = Lab(tmp_path / "demo")
    # The user's own settings must not reach the lab.
    own = {"KUBECONFIG": str(tmp_path / "none"), "SLIPWAY_CONTEXT": "production"}
    try:
        argv = [*SLIPWAY, "demo", "--keep", "--dir", lab.home.path]
        done = subprocess.run(argv, env=environment(own), capture_output=True, text=True, timeout=580)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "kill -9" in done.stderr
        assert lab.logs("worker").count("worker started") == 2
        assert f"{lab.temporal_ui}/namespaces/default/workflows/operation%2F-%2Fdemo%2F" in done.stdout
        assert "8 of 8 nodes are at v1.34.3" in done.stdout
        assert "each ran exactly once" in done.stdout

        records.append(lab.home.ledger, {"id": -1, **asdict(lab.ledger()[0])})
        records.append(lab.home.timeline, {"revision": 10**9, "time": 0, "event": "budget", "healthy": 3})
        assert [check.holds for check in demo.verdict(lab)] == [True, False, False]
    finally:
        lab.down()
