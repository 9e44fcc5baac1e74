"""The installer on one simulated machine: as its pod starts it, with bad downloads, and dying at every step."""

import asyncio
import itertools
import shlex
import sys
from dataclasses import dataclass, field

import pytest

from slipway_operator.activities.bundles import own_bundle
from slipway_operator.activities.gardener.actions import InstallGVisor
from slipway_operator.activities.gardener.installer import containerd_nodes, daemon_set_for
from slipway_operator.agent.containerd import CONFIG
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.main import perform_once
from slipway_operator.core.agent_pods import FILE, FOLDER
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.lab.machines import nsenter
from slipway_operator.lab.processes import SLIPWAY
from tests.gardener.seed import files_of, leave_as_upstream_does
from tests.support import wait_until

RESTART = "restart containerd"


class Killed(BaseException):
    pass


@dataclass(frozen=True)
class DyingHost(Host):
    """Dies after so many writes and programs."""

    life: list = field(default_factory=list)

    def spend(self):
        if self.life and self.life.pop() == "last":
            raise Killed

    def write(self, *args):
        super().write(*args)
        self.spend()


@pytest.fixture
def lab(second_lab):
    return second_lab(control_planes=0, workers=1)


def action(lab, **flags):
    return InstallGVisor(release_url=f"{lab.home.machines_url}/gvisor", binary_path="/opt/runtimes", flags=flags)


async def install(lab, *, step="pod", dies_after=None, replace=False, **flags):
    async def execute(argv):
        done = await asyncio.to_thread(lab.execute, "worker-1", *argv)
        host.spend()
        return Finished(done.exit_code, done.stdout)

    host = DyingHost(lab.root("worker-1"), execute, [] if dies_after is None else ["last", *range(dies_after)])
    return await perform_once(
        host, InstallGVisor.name, action(lab, **flags).but(replace_inherited=replace).wire(), step
    )


def read(lab, path):
    return (lab.root("worker-1") / path.lstrip("/")).read_text()


@pytest.mark.parametrize("bundled", [True, False])
def test_the_pods_own_command_line_installs_gvisor(lab, tmp_path, bundled):
    shim = [sys.executable, "-I", "-S", nsenter.__file__, str(lab.home.settings.ports.machines), "worker-1"]
    (tmp_path / "nsenter").write_text(f'#!/bin/sh\nexec {shlex.join(shim)} "$@"\n')
    (tmp_path / "nsenter").chmod(0o755)
    (tmp_path / FILE).write_bytes(own_bundle().content)
    bundle, program = (own_bundle(), [sys.executable]) if bundled else (None, SLIPWAY)
    daemon_set = daemon_set_for("slipway-a", action(lab), containerd_nodes(LabelSelector()), "image", bundle)
    (container,) = daemon_set["spec"]["template"]["spec"]["initContainers"]
    argv = [word.replace("$(POD_UID)", "1234") for word in container["command"][1:] + container["args"]]
    argv = [word.replace(f"{FOLDER}/{FILE}", str(tmp_path / FILE)) for word in argv]
    done = lab.run(*program, *argv, "--host-root", lab.root("worker-1"), env={"PATH": str(tmp_path)})
    assert (done.exit_code, done.output) == (0, "install-gvisor: done\n")
    assert "/opt/runtimes/containerd-shim-runsc-v1" in read(lab, CONFIG)


@pytest.mark.parametrize(("fault", "words"), [("bad-checksum", "checksum"), ("missing-file", "HTTP 404")])
async def test_a_bad_download_changes_nothing(lab, fault, words):
    original = read(lab, CONFIG)
    lab.fault(fault, step="containerd-shim-runsc-v1")
    exit_code, report = await install(lab)
    assert (exit_code, words in report) == (1, True)
    assert read(lab, CONFIG) == original
    assert not (lab.root("worker-1") / "opt/runtimes").exists()
    assert (await install(lab)).exit_code == 0


@pytest.mark.parametrize("restart_fails", [False, True])
async def test_containerd_restarts_once_for_a_change_wherever_the_installer_dies(lab, restart_fails):
    await install(lab)
    for life in itertools.count():
        options = read(lab, "/etc/containerd/runsc.toml")
        earlier = len(lab.ledger(RESTART))
        wanted = {"step": f"pod-{life}", "panic-signal": str(life)}
        if restart_fails:
            lab.fault("fail", step=RESTART)
        try:
            await install(lab, dies_after=life, **wanted)
            break
        except Killed:
            assert (await install(lab, **wanted)).exit_code == restart_fails
        assert [run.exit for run in lab.ledger(RESTART)[earlier:]] == ([1, 0] if restart_fails else [0])
        now = read(lab, "/etc/containerd/runsc.toml")
        assert now == options if restart_fails else f'panic-signal = "{life}"' in now
    assert life > 8


async def test_a_new_pod_waits_for_the_restart_that_a_deleted_one_began_and_does_not_repeat_it(lab):
    lab.fault("slow", step=RESTART, seconds=2)
    deleted = asyncio.create_task(install(lab, step="deleted-pod"))
    await asyncio.to_thread(wait_until, lambda: lab.ledger(RESTART))
    deleted.cancel()
    await asyncio.gather(deleted, return_exceptions=True)
    assert (await install(lab, step="new-pod")).exit_code == 0
    assert [run.exit for run in lab.ledger(RESTART)] == [0]


async def test_a_containerd_that_stays_down_is_reported_and_a_new_pod_finishes_the_change(lab):
    original = read(lab, CONFIG)
    lab.fault("fail", step=RESTART, count=2)
    for _ in range(2):
        assert "even with its previous config" in (await install(lab)).output
    assert (read(lab, CONFIG), len(lab.ledger(RESTART))) == (original, 2)
    assert (await install(lab, step="new-pod")).exit_code == 0
    assert "runsc" in read(lab, CONFIG)


async def test_upstreams_installation_stays_until_a_flag_changes_or_someone_asks_to_replace_it(lab):
    root = lab.root("worker-1")
    leave_as_upstream_does(root, 'net-raw = "false"\n  nvproxy = "true"', "opt/runtimes")
    inherited = files_of(root)
    assert (await install(lab, nvproxy="true")).exit_code == 0
    assert (files_of(root), lab.ledger(RESTART)) == (inherited, [])

    assert (await install(lab, step="other-flags", debug="true")).exit_code == 0
    assert {path for path, file in files_of(root).items() if file != inherited[path]} == {"etc/containerd/runsc.toml"}
    assert read(lab, "/etc/containerd/runsc.toml") == '[runsc_config]\ndebug = "true"\n'

    assert (await install(lab, step="replace", replace=True, debug="true")).exit_code == 0
    assert "v0.1.0" in read(lab, "/opt/runtimes/runsc") and "runtime_path" in read(lab, CONFIG)
    assert len(lab.ledger(RESTART)) == 2
