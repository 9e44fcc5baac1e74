import json
import subprocess
import sys

import pytest

from slipway_operator.lab.errors import LabError
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.install import install
from slipway_operator.lab.processes import SLIPWAY, environment, identity
from slipway_operator.lab.settings import Fleet


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path / "a lab")
    yield lab
    lab.down()


def slipway_lab(lab, *args):
    argv = [*SLIPWAY, "lab", *args, "--dir", lab.home.path]
    return subprocess.run(argv, env=environment(), capture_output=True, text=True)


@pytest.mark.slow
def test_up_to_down(lab):
    up = slipway_lab(lab, "up", "--nodes=1", "--node-version=1.32.1", "--pace=0")
    assert up.returncode == 0, up.stderr
    assert "already running" in slipway_lab(lab, "up").stderr

    script = f"{slipway_lab(lab, 'env').stdout} kubectl get nodes && temporal operator search-attribute list"
    shown = subprocess.run(["sh", "-c", script], env=environment(), capture_output=True, text=True, check=True).stdout
    assert shown.count("v1.32.1") == 2
    assert "SlipwayNode" in shown

    assert "Choose one of" in slipway_lab(lab, "fault", "explode").stderr
    assert "no node worker-9" in slipway_lab(lab, "fault", "fail", "--node=worker-9").stderr
    assert slipway_lab(lab, "fault", "fail", "--node=worker-1", "--step=upgrade node", "--exit-code=7").returncode == 0
    lab.execute("worker-1", "/usr/bin/kubeadm", "upgrade", "node")
    run = json.loads(slipway_lab(lab, "ledger").stdout)
    assert run.pop("start") <= run.pop("end")
    assert run == {"node": "worker-1", "argv": ["kubeadm", "upgrade", "node"], "exit": 7}

    pids = [lab.processes.pid(name) for name in lab.processes.running()]
    assert len(pids) == 7
    assert slipway_lab(lab, "down").returncode == 0
    assert [pid for pid in pids if identity(pid)] == []
    assert "No lab is running" in slipway_lab(lab, "env").stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [(["up", "--node-version=latest"], "not a version"), (["up"], "other than a lab"), (["ledger"], "no lab in")],
)
@pytest.mark.e2e
def test_bad_input_changes_nothing(lab, args, message):
    lab.home.path.mkdir()
    (lab.home.path / "notes").touch()
    refused = slipway_lab(lab, *args)
    assert (refused.returncode, message in refused.stderr) == (2, True)
    assert [path.name for path in lab.home.path.iterdir()] == ["notes"]


@pytest.mark.e2e
def test_a_failed_start_says_why_and_leaves_no_process(lab, tmp_path, monkeypatch):
    (tmp_path / "etcd").symlink_to(install() / "etcd")
    for broken in ("kube-apiserver", "temporal"):
        (tmp_path / broken).write_text("#!/bin/sh\necho out of luck; exit 1\n")
        (tmp_path / broken).chmod(0o755)
    monkeypatch.setattr("slipway_operator.lab.handle.install", lambda: tmp_path)
    with pytest.raises(LabError, match=r"kube-apiserver exited .*\nout of luck"):
        Lab.up(lab.home.path, Fleet())
    assert lab.processes.running() == []


def test_down_spares_a_stranger_that_has_taken_a_recorded_pid(lab):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, start_new_session=True) as stranger:
        (lab.home.state / "pids").mkdir(parents=True)
        (lab.home.state / "pids" / "etcd").write_text(f"{stranger.pid} 1")
        lab.down()
        stranger.communicate(b"\n")
    assert stranger.returncode == 0


def test_a_lab_whose_machines_have_died_shows_their_log(lab):
    for folder in ("pids", "logs"):
        (lab.home.state / folder).mkdir(parents=True)
    lab.processes.start("etcd", [sys.executable, "-c", "import signal; signal.pause()"])
    lab.home.log("machines").write_text("OSError: address already in use\n")
    with pytest.raises(LabError, match=r"machines process has ended.*\nOSError: address already in use"):
        lab.require_running()
