"""Whether a node needs a reboot, from the files that a real one has and from the real dnf."""

import shutil
import time

import pytest

from slipway_operator.agent.actions.reboot import Need, need_of
from slipway_operator.agent.host import Finished, Host
from tests.kubeadm.scratch_node import ScratchNode, why_no_scratch_node

LONG_AGO = -3600
JUST_NOW = 3600
DEBIAN = "6.1.0-9-amd64"
RED_HAT = "5.14.0-427.el9.x86_64"


def boot(host, running, installed, when):
    """A test cannot date a file's install, so it dates the boot: before all files, or after them."""
    host.write("/proc/sys/kernel/osrelease", f"{running}\n".encode())
    host.write("/proc/stat", f"cpu 1 2\nbtime {int(time.time()) + when}\nprocesses 3\n".encode())
    for kernel in installed:
        host.write(f"/boot/vmlinuz-{kernel}", b"")


@pytest.mark.parametrize(
    ("running", "installed", "booted", "cause", "doubt"),
    [
        (DEBIAN, [DEBIAN, "6.1.0-8-amd64"], JUST_NOW, "", ""),
        (DEBIAN, [DEBIAN, "6.1.0-10-amd64"], LONG_AGO, "6.1.0-10-amd64 was installed after", ""),
        (DEBIAN, [DEBIAN], LONG_AGO, f"{DEBIAN} was installed after", ""),  # Rebuilt under the same name.
        (DEBIAN, [DEBIAN, "6.1.0-10-amd64"], JUST_NOW, "", "6.1.0-10-amd64 was there before the last boot"),
        (DEBIAN, ["6.1.0-8-amd64"], LONG_AGO, "", "no kernel in /boot"),
        (DEBIAN, [], JUST_NOW, "", "no kernel in /boot"),
        (RED_HAT, ["0-rescue-99", "5.14.0-427.13.1.el9_4.x86_64"], LONG_AGO, "427.13.1.el9_4.x86_64 was installed", ""),
    ],
)
async def test_with_no_marker_the_kernels_answer(tmp_path, running, installed, booted, cause, doubt):
    host = Host(tmp_path, None)
    boot(host, running, installed, booted)
    need = await need_of(host)
    assert (cause in need.cause, doubt in need.doubt) == (True, True), need
    assert (bool(need.cause), bool(need.doubt)) == (bool(cause), bool(doubt)), need


async def test_yum_is_asked_through_its_own_program(tmp_path):
    async def execute(argv):
        assert argv[-2:] == ["/usr/bin/needs-restarting", "-r"]
        return Finished(1, "Reboot is required to ensure that your system benefits from these updates.")

    host = Host(tmp_path, execute)
    host.write("/usr/bin/needs-restarting", b"")
    assert (await need_of(host)).cause == "needs-restarting says so"


@pytest.mark.e2e
async def test_the_real_dnf_is_believed_only_when_it_answers(tmp_path):
    """dnf exits with 1 both for yes and for a plugin that it lacks."""
    if why := why_no_scratch_node() or ("" if shutil.which("dnf") else "dnf is not installed"):
        pytest.skip(why)
    node = ScratchNode(tmp_path)
    try:
        boot(node.host, RED_HAT, [RED_HAT], JUST_NOW)
        node.host.path("/proc/1").mkdir()
        node.host.write("/etc/dnf/dnf.conf", b"[main]\n")
        node.host.write("/etc/dnf/vars/releasever", b"9\n")
        has_plugin = node._run(["dnf", "needs-restarting", "--help"]).output.count("--reboothint")
        if has_plugin:
            assert await need_of(node.host) == Need()
        node.host.write("/etc/dnf/dnf.conf", b"[main]\nplugins=0\n")
        for plugin in node.host.path("/usr/lib").glob("*/dnf5/plugins/needs_restarting*"):
            plugin.unlink()
        need = await need_of(node.host)
        assert (need.cause, "Install dnf-plugins-core" in need.doubt) == ("", True), need
    finally:
        node.close()
