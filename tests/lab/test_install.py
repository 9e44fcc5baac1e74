import hashlib
import io
import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from slipway_operator.lab.errors import LabError
from slipway_operator.lab.install import install

PROGRAM = b"#!/bin/sh\necho hello\n"


@pytest.fixture
def channel(tmp_path):
    """A conda channel in a folder, with one small package."""
    folder = tmp_path / "channel" / "noarch"
    folder.mkdir(parents=True)
    index = {"name": "hello", "version": "1.0", "build": "0", "build_number": 0, "depends": [], "subdir": "noarch"}
    listed = {
        "_path": "bin/hello",
        "path_type": "hardlink",
        "sha256": hashlib.sha256(PROGRAM).hexdigest(),
        "size_in_bytes": len(PROGRAM),
    }
    files = {
        "bin/hello": PROGRAM,
        "info/index.json": json.dumps(index).encode(),
        "info/paths.json": json.dumps({"paths_version": 1, "paths": [listed]}).encode(),
    }
    package = folder / "hello-1.0-0.tar.bz2"
    with tarfile.open(package, "w:bz2") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    record = index | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest(), "size": package.stat().st_size}
    (folder / "repodata.json").write_text(
        json.dumps({"info": {"subdir": "noarch"}, "packages": {package.name: record}})
    )
    return folder.parent.as_uri()


@pytest.fixture(params=["micromamba", "rattler"], autouse=True)
def installer(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SLIPWAY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", str(tmp_path / "mamba"))
    if request.param == "rattler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif not shutil.which("micromamba"):
        pytest.skip("micromamba is not on PATH")


def test_callers_at_the_same_time_share_one_install(channel, capfd):
    with ThreadPoolExecutor() as pool:
        (folder,) = set(pool.map(lambda _: install(["hello=1.0"], channel=channel), range(3)))
    assert (folder / "hello").read_bytes() == PROGRAM
    shown = capfd.readouterr()
    assert (shown.out, shown.err.count("Installing hello=1.0 into")) == ("", 1)


def test_a_failed_install_is_not_taken_for_a_finished_one(channel):
    for _ in range(2):
        with pytest.raises(LabError, match=r"not install hello=2\.0"):
            install(["hello=2.0"], channel=channel)
