"""Debian's containerd 1.7 and 2, only unpacked, read configurations. Neither starts a daemon."""

import shutil
import subprocess
from pathlib import Path

import pytest

from labs.driver.debian import unpack
from slipway_operator.agent.containerd_versions import Reading, objections
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.runtime import Runtime, as_reported
from slipway_operator.agent.work import ActionFailed

CRI = 'plugins."io.containerd.grpc.v1.cri"'
RUNC = f'[{CRI}.containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"\n'
USUAL = f"""
[{CRI}]
sandbox_image = "mirror.example/pause:3.9"
max_concurrent_downloads = 7
[{CRI}.cni]
bin_dir = "/opt/plugins"
[{CRI}.containerd]
discard_unpacked_layers = true
{RUNC}
[{CRI}.containerd.runtimes.runc.options]
SystemdCgroup = true
[{CRI}.containerd.runtimes.runsc]
runtime_type = "io.containerd.runsc.v1"
pod_annotations = ["dev.gvisor.*"]
[{CRI}.containerd.runtimes.runsc.options]
TypeUrl = "io.containerd.runsc.v1.options"
ConfigPath = "/etc/containerd/runsc.toml"
[{CRI}.registry.mirrors."docker.io"]
endpoint = ["https://mirror.example"]
[{CRI}.registry.configs."mirror.example".auth]
password = "hush"
"""
REFUSED = {
    "runtimes.runc.runtime_type is io.containerd.runc.v1": RUNC.replace("v2", "v1"),
    "io.containerd.runsc.v1 for gVisor": f"""{RUNC}[{CRI}.containerd.runtimes.runsc]
runtime_type = "io.containerd.runtime.v1.linux"
runtime_engine = "/usr/bin/runsc"
""",
    "use a runtime named untrusted": f"""{USUAL}[{CRI}.containerd.untrusted_workload_runtime]
runtime_type = "io.containerd.runsc.v1"
""",
    "snapshotter is aufs": f'[{CRI}.containerd]\nsnapshotter = "aufs"\n{RUNC}',
    "ignore snapshotter .*a runtimes table": f'[{CRI}.containerd]\nsnapshotter = "zfs"\n',
    "mirror.example.tls.ca_file": f'{USUAL}[{CRI}.registry.configs."mirror.example".tls]\nca_file = "/ca.crt"\n',
    "ignore no_pivot": f"[{CRI}.containerd]\nno_pivot = true\n",
}


async def execute(argv):
    done = subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return Finished(done.returncode, done.stdout)


class Real:
    def __init__(self, folder):
        self.config = folder / "config.toml"
        self.host = Host(Path("/"), execute)
        self.one, self.two = (unpack(["containerd"], suite=suite) / "containerd" for suite in ("trixie", "sid"))

    async def judge(self, text, *, back=False):
        if text is not None:
            self.config.write_text(text)
        programs = (self.two, self.one) if back else (self.one, self.two)
        old, new = (Runtime(unit="containerd", program=str(each), config=str(self.config)) for each in programs)
        return await new.check_successor(self.host, await old.read(self.host))


@pytest.fixture
def real(tmp_path):
    if not shutil.which("apt-get"):
        pytest.skip("containerd comes from Debian")
    return Real(tmp_path)


@pytest.mark.e2e
async def test_usual_configurations_pass(real):
    default = (await execute([real.one, "config", "default"])).output
    for text in (None, f"version = 2\n{USUAL}", default.replace("Cgroup = false", "Cgroup = true")):
        assert (await real.judge(text)).version.startswith("2.")


@pytest.mark.e2e
@pytest.mark.parametrize("objection", REFUSED)
async def test_what_containerd_2_refuses_or_drops_is_named(real, objection):
    with pytest.raises(ActionFailed, match=objection) as failure:
        await real.judge(f"version = 2\n{REFUSED[objection]}")
    assert "hush" not in str(failure.value)


@pytest.mark.e2e
async def test_imports_count_and_so_do_the_first_format_and_the_way_down(real):
    with pytest.raises(ActionFailed, match="only from a file with version = 2"):
        await real.judge(USUAL.replace(CRI, "plugins.cri"))
    real.config.with_name("more.toml").write_text(f"version = 2\n{RUNC.replace('v2', 'v1')}")
    with pytest.raises(ActionFailed, match="which it no longer has"):
        await real.judge('version = 2\nimports = ["more.toml"]\n')
    with pytest.raises(ActionFailed):
        await real.judge('version = 3\n[plugins."io.containerd.cri.v1.images"]\nsnapshotter = "zfs"\n', back=True)


def test_a_default_that_clashes_with_the_nodes_mirrors_is_named():
    """containerd 2.2.0 gives config_path a default, and its CRI plugin then fails."""
    mirrors = {"mirrors": {"docker.io": {"endpoint": ["https://mirror.example"]}}}
    old = Reading(version="1.7.24", dump={"plugins": {"io.containerd.grpc.v1.cri": {"registry": mirrors}}})
    images = {"registry": mirrors | {"config_path": "/etc/containerd/certs.d"}}
    (objection,) = objections(old, Reading(version="2.2.0", dump={"plugins": {"io.containerd.cri.v1.images": images}}))
    assert "registry.mirrors beside registry.config_path" in objection


@pytest.mark.parametrize(
    ("printed", "reported"),
    [
        ("containerd github.com/containerd/containerd 1.7.24~ds1 1.7.24~ds1-6+deb13u1", "1.7.24"),
        ("containerd github.com/containerd/containerd/v2 2.1.9+unknown ", "2.1.9+unknown"),
        ("containerd containerd.io v2.1.4 75cb2b7193e4e490e9fbdc236c0e811ccaba3376", "2.1.4"),
        ("containerd github.com/containerd/containerd 1.7.2-0ubuntu1~22.04.1 ", "1.7.2"),
        ("crio version 1.33.2\n   GitCommit: unknown", "1.33.2"),
    ],
)
def test_a_version_is_spelt_as_the_kubelet_reports_it(printed, reported):
    assert as_reported(printed) == reported
