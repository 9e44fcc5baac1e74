"""The bundle, run as a pod runs it: by its loader, with nothing installed."""

import ast
import base64
import io
import json
import os
import re
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from zipfile import ZipFile

import grimp

from slipway_operator.activities.bundles import own_bundle
from slipway_operator.activities.gardener.installer import daemon_set_for
from slipway_operator.activities.kubeadm.actions import Rehearse, RestoreKubelet
from slipway_operator.core.agent_pods import FILE, FOLDER, PYTHON_IMAGE, WRONG_HASH
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.lab.machines.containers import command_of, environment_of

ROOT = Path(__file__).parents[2]
OURS = "slipway_operator"


def run_installer(tmp_path, action, content=None):
    """The init container of a real installer. Its PATH is empty, so it finds no nsenter."""
    bundle = own_bundle()
    pod = daemon_set_for("pool", action, LabelSelector(), PYTHON_IMAGE, bundle)["spec"]["template"]
    (container,) = pod["spec"]["initContainers"]
    stored = base64.b64decode(bundle.config_map("pool", "kube-system")["binaryData"][FILE])
    (tmp_path / FILE).write_bytes(content or stored)
    (tmp_path / "host/etc").mkdir(parents=True, exist_ok=True)
    python, *words = command_of(container, environment_of(pod | {"metadata": {"uid": "pod"}}, container))
    assert [python, *words[:2]] == ["python3", "-I", "-S"]
    words = [word.replace(FOLDER, str(tmp_path)) for word in words]
    argv = [sys.executable, *words, f"--host-root={tmp_path / 'host'}"]
    return subprocess.run(argv, cwd=tmp_path, env={"PATH": str(tmp_path)}, capture_output=True, text=True)


def test_it_performs_an_action_with_no_site_packages_and_exits_1_for_a_failure(tmp_path):
    (tmp_path / "zipfile.py").write_text("raise SystemExit('a file beside the bundle was imported')")
    done = run_installer(tmp_path, Rehearse())
    assert (done.returncode, done.stdout, done.stderr) == (0, "rehearse: done\n", "")
    failed = run_installer(tmp_path, RestoreKubelet(version="v1.33.5", patience=timedelta(seconds=1)))
    assert failed.returncode == 1 and failed.stdout and not failed.stderr


def test_none_of_a_bundle_with_another_hash_is_run(tmp_path):
    other = io.BytesIO()
    with ZipFile(other, "w") as archive:
        archive.writestr(f"{OURS}/agent/importer.py", "print('it ran')")
    refused = run_installer(tmp_path, Rehearse(), other.getvalue())
    assert (refused.returncode, refused.stdout) == (WRONG_HASH, "")
    assert own_bundle().sha256 in refused.stderr


def test_it_holds_all_that_the_agent_imports_and_that_needs_only_the_standard_library():
    archive = ZipFile(io.BytesIO(own_bundle().content))
    files = [name for name in archive.namelist() if name.startswith(OURS)]
    graph = grimp.build_graph(OURS, cache_dir=None)
    held = {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in files}
    agent = graph.find_descendants(f"{OURS}.agent")
    assert agent.union(*map(graph.find_upstream_modules, agent)) <= held

    imported = set()
    for node in (node for name in files for node in ast.walk(ast.parse(archive.read(name)))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else {each.name for each in node.names}
    assert {name.partition(".")[0] for name in imported} - sys.stdlib_module_names == {OURS, "tomlkit", "yaml"}
    assert len(json.dumps(own_bundle().config_map("owner", "namespace"))) < 2**20 / 2  # Half of what a ConfigMap holds.


def test_an_installation_elsewhere_with_other_dates_packs_the_same_bytes(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / OURS, tmp_path / OURS, ignore=ignored, copy_function=shutil.copy)
    code = f"import {OURS}.activities.bundles as b; print(b.__file__, b.own_bundle().sha256)"
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PYTHONHASHSEED": "7", "LC_ALL": "C"}
    printed = subprocess.check_output([sys.executable, "-P", "-c", code], env=env, text=True)
    assert printed.split() == [str(tmp_path / OURS / "activities/bundles.py"), own_bundle().sha256]


def test_the_dockerfile_names_the_same_python():
    assert f"ARG PYTHON_IMAGE={PYTHON_IMAGE}\n" in (ROOT / "Dockerfile").read_text()
    assert re.fullmatch(r"\S+@sha256:[0-9a-f]{64}", PYTHON_IMAGE)
