"""Slipway on real kubeadm and etcd, and the walls of the lab that holds them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from labs.real import launch
from labs.real.layout import LOGS, RELEASES
from slipway_operator.lab.processes import environment, identity
from tests.support import wait_until

pytestmark = [pytest.mark.e2e, pytest.mark.skipif(bool(launch.obstacle()), reason=launch.obstacle())]


@pytest.mark.timeout(1500)
def test_three_control_planes_are_reconfigured_and_cross_one_minor_and_lose_no_write(tmp_path, capfd):
    layout = launch.prepare(RELEASES[-2], control_planes=3, workers=1)
    exit_code = launch.run_cluster(layout, tmp_path, "check", "reconfigure", "preflight", "upgrade")
    assert exit_code == 0, f"Logs are in {tmp_path}"
    assert "Passed upgrade" in capfd.readouterr().out


@pytest.mark.timeout(1500)
def test_one_control_plane_goes_on_trial_back_and_through_the_commit_and_loses_no_write(tmp_path):
    layout = launch.prepare(RELEASES[-2], control_planes=1, workers=0)
    assert launch.run_cluster(layout, tmp_path, "check", "trial") == 0, f"Logs are in {tmp_path}"


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("control_planes", "external_etcd", "checks"),
    [
        (3, True, ["external-quorum", "upgrade", "renew-certs"]),
        (3, False, ["changes-on-trial", "trial"]),
        (1, False, ["reconfigure", "agent-hangs", "etcd-revert", "upgrade"]),
    ],
)
def test_an_external_etcd_a_whole_trial_and_a_member_that_does_not_come_back(
    tmp_path, control_planes, external_etcd, checks
):
    layout = launch.prepare(RELEASES[-2], control_planes, workers=1, external_etcd=external_etcd)
    assert launch.run_cluster(layout, tmp_path, "check", *checks) == 0, f"Logs are in {tmp_path}"


def test_the_hub_has_only_loopback_and_can_write_only_its_logs(tmp_path):
    look = f"""
import os, sys
assert [line.split()[1] for line in os.popen("ip -oneline link show up")] == ["lo:"]
assert os.popen("ip route").read() == ""
assert not any(os.path.exists(path) for path in ("/etc/passwd", "/run/systemd", "/var/lib", "/sys/fs"))
for path in ("/usr", "/proc/sys/kernel", sys.prefix, {str(launch.SOURCE)!r}):
    assert os.statvfs(path).f_flag & os.ST_RDONLY, path
open("{LOGS}/looked", "w").close()
"""
    layout = launch.prepare(RELEASES[-1], control_planes=1, workers=0)
    assert launch.enter(layout, tmp_path, [sys.executable, "-c", look]) == 0
    assert os.listdir(tmp_path) == ["looked"]


def test_kill_9_of_the_command_ends_every_process_and_leaves_the_machine_as_it_was():
    before = _state_of_the_machine()
    argv = [
        sys.executable,
        "-P",
        "-m",
        "labs",
        "real",
        "shell",
        "--from",
        RELEASES[-1],
        "--control-planes=1",
        "--workers=0",
    ]
    with subprocess.Popen(argv, env=environment(), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as command:
        try:
            wait_until(lambda: "etcd" in _descendants(command.pid).values() or command.poll() is not None, timeout=400)
            started = {pid: identity(pid) for pid in _descendants(command.pid)}
            assert command.poll() is None
        finally:
            command.kill()
    wait_until(lambda: not any(since and identity(pid) == since for pid, since in started.items()))
    assert _state_of_the_machine() == before


def _descendants(ancestor):
    """Names by pid."""
    rows = [
        line.split(None, 2)
        for line in subprocess.check_output(["ps", "-eo", "pid=,ppid=,comm="], text=True).splitlines()
    ]
    found = {ancestor: ""}
    while more := {int(pid): name for pid, parent, name in rows if int(parent) in found and int(pid) not in found}:
        found |= more
    return found


def _state_of_the_machine():
    touched_on_nodes = (
        "/etc/kubernetes",
        "/var/lib/kubelet",
        "/var/lib/etcd",
        "/usr/bin/kubeadm",
        "/usr/bin/systemctl",
    )
    files = {path: Path(path).stat().st_ino for path in touched_on_nodes if Path(path).exists()}
    return files, sorted(os.listdir("/sys/class/net")), Path("/proc/self/mounts").read_text(), os.uname().nodename
