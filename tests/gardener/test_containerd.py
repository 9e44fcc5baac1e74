"""The edit of containerd's config: by itself, and as real containerds read it. They only ever print their config."""

import os
import re
import subprocess
import tomllib

import pytest
import tomlkit
from hypothesis import given, settings
from hypothesis import strategies as st

from slipway_operator.agent.containerd import CONFIG, config_with_handler, side_effects, with_runtimes
from slipway_operator.agent.host import Finished, Host
from slipway_operator.agent.work import Work
from slipway_operator.core.errors import BadInput

RUNSC = {
    "runtime_type": "io.containerd.runsc.v1",
    "runtime_path": "/var/bin/containerruntimes/containerd-shim-runsc-v1",
    "options": {"TypeUrl": "io.containerd.runsc.v1.options", "ConfigPath": "/etc/containerd/runsc.toml"},
}
PLUGINS = {2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}
LAYOUTS = {
    "bare": "",
    "no-runtimes": "[CRI] # tuned\nenable_selinux = true",
    "runc": '[CRI.containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2" # ours\n'
    "[CRI.containerd.runtimes.runc.options]\nSystemdCgroup = true\n[metrics]\ngrpc_histogram = true\n",
    "older-runsc-out-of-order": '[CRI.containerd.runtimes.runc]\nruntime_type = "io.containerd.runc.v2"\n'
    '[debug]\nlevel = "warn"\n[CRI.containerd.runtimes.runsc]\nruntime_type = "io.containerd.runsc.v1"\n'
    'pod_annotations = ["dev.gvisor.*"]\n[CRI.cni]\nmax_conf_num = 2\n'
    '[CRI.containerd.runtimes.runsc.options]\nConfigPath = "/old"\n',
    "commented-out": '# [CRI.containerd.runtimes.runsc]\n#   runtime_type = "io.containerd.runsc.v1"\n',
    "inline": '[CRI.containerd]\nruntimes = { runc = { runtime_type = "io.containerd.runc.v2" } }\n',
    "dotted": '[CRI]\ncontainerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"\n',
}


def config(version, layout):
    return f"# Managed by hand.\nversion = {version}\n" + LAYOUTS[layout].replace(
        "CRI", f'plugins."{PLUGINS[version]}"'
    )


def runtimes(document):
    return document["plugins"][PLUGINS[document["version"]]]["containerd"]["runtimes"]


@pytest.mark.parametrize("version", PLUGINS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_edit_keeps_comments_and_is_made_once(version, layout):
    text = config(version, layout)
    edited = with_runtimes(text, {"runsc": RUNSC})
    assert RUNSC.items() <= runtimes(tomllib.loads(edited))["runsc"].items()
    assert re.findall("#.*", edited) == re.findall("#.*", text)
    assert with_runtimes(edited, {"runsc": RUNSC}) == edited


_keys = st.sampled_from(["a", "b.c", "runc", "containerd", "runtimes", "plugins", "x y"])
_tables = st.recursive(
    st.dictionaries(st.sampled_from("kl"), st.integers(0, 9) | st.text('a#["\n', max_size=4)),
    lambda inner: st.dictionaries(_keys, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sampled_from(list(PLUGINS)), _tables, _tables)
def test_nothing_but_the_handler_changes(version, cri, rest):
    before = {"version": version, "plugins": {PLUGINS[version]: cri}, "other": rest}
    after = tomllib.loads(with_runtimes(tomlkit.dumps(before), {"runsc": RUNSC}))
    assert runtimes(after)["runsc"] == RUNSC
    assert side_effects(before, after, "runsc") == []
    assert side_effects(before, after | {"root": "/elsewhere"}, "runsc") == ["root"]


@pytest.mark.parametrize(("text", "words"), [("version = ", "not valid TOML"), ("version = 9", "has version 9")])
def test_a_config_that_is_not_understood_is_refused(text, words):
    with pytest.raises(BadInput, match=words):
        with_runtimes(text, {"runsc": RUNSC})


class RealContainerd:
    def __init__(self, binary, root):
        self.binary = binary
        self.host = Host(root, self._execute)
        self.major = int(re.search(r" v?(\d+)\.\d+", self._run("--version").stdout)[1])

    def _run(self, *args):
        assert args == ("--version",) or args[-2:] in (("config", "dump"), ("config", "default"))
        return subprocess.run([self.binary, *args], capture_output=True, text=True)

    async def _execute(self, argv):
        done = self._run(*(str(self.host.path(word)) if word.startswith("/") else word for word in argv[1:]))
        return Finished(done.returncode, done.stderr + done.stdout)

    def dump(self, text):
        self.host.write(CONFIG, text.encode())
        return tomllib.loads(self._run("--config", str(self.host.path(CONFIG)), "config", "dump").stdout)

    async def edit(self, text):
        if text is not None:
            self.host.write(CONFIG, text.encode())
        return await config_with_handler(Work(self.host, "step", 1), "runsc", RUNSC)


@pytest.fixture(params=os.environ.get("SLIPWAY_TEST_CONTAINERD", "").split(os.pathsep))
def real(request, tmp_path):
    if not request.param:
        pytest.skip("needs a containerd binary in SLIPWAY_TEST_CONTAINERD; see docs/vendors/gardener.md")
    return RealContainerd(request.param, tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.e2e
async def test_a_real_containerd_gains_the_handler_and_keeps_the_rest(real, layout):
    for version in (2, 3) if real.major > 1 else (2,):
        text = config(version, layout)
        before = real.dump(text)
        after = real.dump(await real.edit(text))
        runsc = runtimes(after).pop("runsc")
        runc = runtimes(after).pop("runc")
        assert RUNSC.items() <= runsc.items()
        assert runc["runtime_type"] == "io.containerd.runc.v2"
        assert runc.get("options", {}).get("SystemdCgroup", False) == (layout == "runc")
        assert bool(runsc["pod_annotations"]) == layout.startswith("older")
        runtimes(before).clear()
        assert after == before


@pytest.mark.e2e
async def test_a_node_without_a_config_gets_the_default_and_the_handler(real):
    assert runtimes(real.dump(await real.edit(None))).keys() == {"runc", "runsc"}


@pytest.mark.e2e
async def test_a_handler_that_this_containerd_would_ignore_is_refused(real):
    real.host.write("/etc/containerd/more.toml", config(2, "no-runtimes").encode())
    # 1.x lets an import replace a plugin's whole section, and 2.x does not carry version 1's CRI section over.
    text = 'version = 2\nimports = ["more.toml"]\n' if real.major == 1 else "oom_score = 1\n"
    with pytest.raises(BadInput, match="would ignore the handler"):
        await real.edit(text)
    assert sorted(file.name for file in real.host.path("/etc/containerd").iterdir()) == ["config.toml", "more.toml"]
