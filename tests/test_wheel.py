"""A wheel holds one package with everything in it, and works beside a user's own modules."""

import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.e2e
ROOT = Path(__file__).parents[1]
LINKED = ("activities", "starter", "worker", "workflows")
USERS_PROGRAM = """
import asyncio
import sys

import activities, worker, workflows
from temporalio.workflow import _Definition

import slipway_operator

assert "slipway_operator.public" not in sys.modules, "the public names load on first use"
from slipway_operator import *
from slipway_operator.starter.main import main
from slipway_operator.worker.registry import all_apis, workflows_of
from slipway_operator.worker.temporal import sandbox


async def load_in_the_sandbox():
    for each in workflows_of(all_apis()):
        sandbox().prepare_workflow(_Definition.must_from_class(each))


asyncio.run(load_in_the_sandbox())
print(slipway_operator.__file__, Actuator.__name__, activities.OWNER, worker.OWNER, workflows.OWNER)
main(["crds"])
"""


def build(target, source, out):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", target, "-d", out], cwd=source, check=True)
    (built,) = out.iterdir()
    return built


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build("wheel", ROOT, tmp_path_factory.mktemp("wheel"))


def test_it_holds_the_package_with_the_four_linked_folders_and_nothing_else(wheel):
    homes = {"slipway_operator": "", **dict.fromkeys(LINKED, "slipway_operator/")}
    wanted = {
        prefix + Path(folder, name).relative_to(ROOT).as_posix()
        for home, prefix in homes.items()
        for folder, _, names in os.walk(ROOT / home)  # It follows no link.
        for name in names
        if "__pycache__" not in folder
    }
    held = {name for name in contents(wheel) if ".dist-info/" not in name}
    assert held == wanted
    assert {"slipway_operator/py.typed", "slipway_operator/lab/demo.py"} <= held
    assert not [name for name in held if "labs" in name.split("/")]


def test_a_wheel_from_the_sdist_is_the_same(wheel, tmp_path):
    with tarfile.open(build("sdist", ROOT, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    assert contents(build("wheel", source, tmp_path / "wheel")) == contents(wheel)


def test_a_users_own_activities_workflows_and_worker_break_nothing(wheel, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    for name in LINKED:
        (tmp_path / f"{name}.py").write_text("OWNER = 'user'")
    (tmp_path / "program.py").write_text(USERS_PROGRAM)
    env = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"{site}/slipway_operator/__init__.py Actuator user user user\n")
    assert "operations.operator.kubeadm.x-k8s.io" in done.stdout
