"""A wheel holds one package with everything in it, and runs away from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_is_one_package_and_runs_elsewhere(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [each.name for each in (tmp_path / "site").iterdir() if each.suffix != ".dist-info"] == ["slipway_operator"]

    argv = [sys.executable, "-m", "slipway_operator.starter", "crds"]
    done = subprocess.run(argv, cwd=tmp_path / "site", capture_output=True, text=True)
    assert "operations.operator.kubeadm.x-k8s.io" in done.stdout, done.stderr
