"""The installer with a real runsc, which only ever parses its flags and prints its version."""

import hashlib
import os
import subprocess
import tomllib
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from slipway_operator.activities.gardener.actions import InstallGVisor
from slipway_operator.activities.gardener.installer import runsc_flags
from slipway_operator.activities.gardener.models import spec_of
from slipway_operator.agent.actions import gvisor
from slipway_operator.agent.containerd import CONFIG
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.main import perform_once
from tests.gardener.seed import runtime

RUNSC = os.environ.get("SLIPWAY_TEST_RUNSC", "")
pytestmark = [
    pytest.mark.e2e,
    pytest.mark.skipif(not RUNSC, reason="needs a runsc binary in SLIPWAY_TEST_RUNSC; see docs/vendors/gardener.md"),
]


@pytest.fixture
async def install(tmp_path, monkeypatch):
    """Into a scratch root, from a mirror on loopback. The files are written, and containerd's restart is left out."""

    async def download(request):
        content = Path(RUNSC).read_bytes() if request.match_info["name"] == "runsc" else b"shim"
        return web.Response(body=hashlib.sha512(content).hexdigest().encode() if request.match_info["sum"] else content)

    async def execute(argv):
        if argv[0] in ("uname", "containerd"):
            return Finished(0, "x86_64" if argv[0] == "uname" else host.path(argv[2]).read_text())
        assert argv[-1] == "--version" and all(word.startswith("--") for word in argv[1:])
        done = subprocess.run([host.path(argv[0]), *argv[1:]], capture_output=True, text=True)
        return Finished(done.returncode, done.stdout + done.stderr)

    async def write(_work, files):
        for path, text in files.items():
            host.write(path, text.encode())

    async def run(flags):
        action = InstallGVisor(release_url=str(mirror.make_url("")), binary_path="/opt/runtimes", flags=flags)
        return await perform_once(host, action.name, action.wire(), "pod")

    host = Host(tmp_path, execute)
    app = web.Application()
    host.write(CONFIG, b"version = 2\n")
    host.write("/proc/sys/kernel/random/boot_id", b"1")
    monkeypatch.setattr(gvisor, "reconfigure", write)
    app.router.add_get(r"/x86_64/{name:[\w-]+}{sum:(\.sha512)?}", download)
    async with TestServer(app) as mirror:
        yield run


async def test_a_real_runsc_is_installed_and_takes_the_flags(install, tmp_path):
    given = {"net-raw": "true", "debug": "true", "nvproxy": "false", "panic-signal": "0123"}
    flags = runsc_flags(spec_of(runtime(providerConfig={"configFlags": given})))
    assert await install(flags) == (0, "install-gvisor: done")
    assert tomllib.loads((tmp_path / "etc/containerd/runsc.toml").read_text())["runsc_config"] == flags
    assert sorted(os.listdir(tmp_path / "opt/runtimes")) == ["containerd-shim-runsc-v1", "runsc"]
    printed = subprocess.run([tmp_path / "opt/runtimes/runsc", "--version"], capture_output=True, text=True)
    assert printed.stdout.startswith("runsc version ")


async def test_a_flag_that_this_runsc_does_not_know_changes_nothing(install, tmp_path):
    code, report = await install({"of-a-later-release": "true"})
    assert (code, "flag provided but not defined: -of-a-later-release" in report) == (1, True)
    assert (os.listdir(tmp_path / "opt/runtimes"), os.listdir(tmp_path / "etc/containerd")) == ([], ["config.toml"])
