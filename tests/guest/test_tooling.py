"""The parts of `./run guest` that need no guest."""

import hashlib
import json
import os
import signal
import tarfile

import pytest

from labs.guest import scenario
from labs.guest.cluster import Cluster
from labs.guest.host import Cache, require_tools
from labs.guest.images import Image, layer, write_archive
from labs.guest.workload import serving_after_each_stop
from slipway_operator.lab.errors import LabError


def test_missing_tools_are_named_with_their_packages(monkeypatch, tmp_path):
    if (os.uname().sysname, os.uname().machine) != ("Linux", "x86_64"):
        pytest.skip("the guests need Linux on x86-64")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LabError, match=r"qemu-system-x86_64.*apt-get install .*debootstrap.*qemu-system-x86"):
        require_tools()


def test_an_entry_is_built_again_only_after_a_failure_or_a_new_recipe(tmp_path):
    cache, built = Cache(tmp_path), []
    with pytest.raises(ZeroDivisionError):
        cache.built("disk", 1, lambda _: 1 / 0)
    entries = [cache.built("disk", recipe, built.append) for recipe in (1, 1, 2)]
    assert built == [entries[0], entries[2]]
    assert list(tmp_path.iterdir()) == [entries[2]]


def test_a_second_command_is_refused_the_cache(tmp_path):
    with Cache(tmp_path).locked(), pytest.raises(LabError, match="Another"), Cache(tmp_path).locked():
        pass


def test_down_ends_what_was_kept_in_its_cache_and_says_when_that_is_nothing(monkeypatch, tmp_path, capsys):
    kept = Cluster(tmp_path / "guest" / "run")
    for folder in ("logs", "pids"):
        (kept.home.state / folder).mkdir(parents=True)
    kept.processes.start("qemu-worker", ["sleep", "60"])

    monkeypatch.setenv("SLIPWAY_CACHE_DIR", str(tmp_path / "other"))
    scenario.down()
    assert f"Nothing is running in {tmp_path / 'other'}" in capsys.readouterr().out
    assert kept.processes.running() == ["qemu-worker"]

    monkeypatch.setenv("SLIPWAY_CACHE_DIR", str(tmp_path))
    scenario.down()
    assert "Stopped qemu-worker" in capsys.readouterr().out
    assert kept.processes.stop("qemu-worker", signal.SIGTERM) == -signal.SIGKILL


def test_an_archive_leaves_out_known_layers_but_still_lists_them(tmp_path):
    layers = [layer(Cache(tmp_path), name, {f"/{name}": b"text"}) for name in ("base", "top")]
    base, top = (hashlib.sha256(path.read_bytes()).hexdigest() for path in layers)
    write_archive([Image("localhost/one:1", layers)], tmp_path / "images.tar", [f"sha256:{base}"])
    with tarfile.open(tmp_path / "images.tar") as archive:
        files = {member.name.removeprefix("blobs/sha256/"): archive.extractfile(member).read() for member in archive}
    (listed,) = json.loads(files["index.json"])["manifests"]
    manifest = json.loads(files[listed["digest"].removeprefix("sha256:")])
    assert [each["digest"] for each in manifest["layers"]] == [f"sha256:{base}", f"sha256:{top}"]
    assert top in files and base not in files


def test_the_workloads_notes_show_a_broken_budget():
    start = ["10 up a", "10 up b", "20 down a"]
    assert serving_after_each_stop([*start, "45 down b", "45 up c"]) == [1, 1]
    assert serving_after_each_stop([*start, "21 down b", "45 up c"]) == [1, 0]
