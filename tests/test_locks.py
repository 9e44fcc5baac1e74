"""pyproject.toml declares what Slipway imports, and the locks agree with it. requirements/refresh mends the locks."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions, requires, version
from pathlib import Path

import grimp
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
NEEDED, EXTRAS = PYPROJECT["project"]["dependencies"], PYPROJECT["project"]["optional-dependencies"]
WANTED = {
    "build": PYPROJECT["build-system"]["requires"],
    "image": [*NEEDED, *EXTRAS["ansible"]],
    "dev": [*NEEDED, *EXTRAS["ansible"], *(each for each in EXTRAS["dev"] if not each.startswith("slipway-"))],
}


def applying(lines, extras=()):
    """Those that are for this machine."""
    found = map(Requirement, lines)
    return [r for r in found if not r.marker or any(r.marker.evaluate({"extra": each}) for each in ("", *extras))]


def pins(lock):
    lines = (ROOT / f"requirements/{lock}.txt").read_text().replace("\\\n", "").splitlines()
    entries = [re.fullmatch(r"([\w.-]+==[^/]+?)( +--hash=sha256:\w{64})+", line) for line in lines if line[0] != "#"]
    assert all(entries), "every line is a version with its hashes, and none names an index or a path"
    return {each.name: str(each.specifier).removeprefix("==") for each in applying(entry[1] for entry in entries)}


@pytest.mark.parametrize("lock", WANTED)
def test_a_lock_holds_what_is_needed_at_the_versions_that_the_tests_run_with(lock):
    locked, ahead, reached = pins(lock), applying(WANTED[lock]), set()
    while ahead:
        needed = ahead.pop()
        name = canonicalize_name(needed.name)
        assert name in locked and needed.specifier.contains(locked[name]), f"{lock}.txt does not satisfy {needed}"
        assert version(name) == locked[name], f"{name} is installed at another version. ./run installs the lock's."
        if name not in reached or needed.extras:
            reached.add(name)
            ahead += applying(requires(name) or (), needed.extras)
    assert locked.keys() == reached


def test_what_is_declared_is_what_is_imported():
    graph = grimp.build_graph("slipway_operator", include_external_packages=True, cache_dir=None)
    packages = {name for name in graph.modules if "." not in name} - sys.stdlib_module_names - {"slipway_operator"}
    providers = packages_distributions()
    imported = {canonicalize_name(providers[name][0]) for name in packages} | {"tzdata"}  # zoneinfo imports that.
    assert imported == {canonicalize_name(Requirement(each).name) for each in (*NEEDED, *EXTRAS["ansible"])}


def test_the_chart_has_the_packages_version():
    chart = yaml.safe_load((ROOT / "deploy/chart/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == PYPROJECT["project"]["version"]
