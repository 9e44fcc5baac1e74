"""Unpacks Debian packages into the user's cache."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from labs.driver.commands import run
from slipway_operator.lab.errors import LabError
from slipway_operator.worker import programs
from slipway_operator.worker.programs import cache_dir as cache_dir

DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


def unpack(packages: Sequence[str], *, suite: str, mirror: str | None = None) -> Path:
    """Likewise for the packages of a Debian suite, without their dependencies. None of their scripts runs."""
    prefix = programs.prefix_of(packages, suite)
    with programs.filling(prefix, packages) as needed:
        if needed:
            _with_apt(packages, suite, mirror or debian_mirror(), prefix)
    return prefix / "usr/bin"


def debian_mirror() -> str:
    try:
        targets = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    except FileNotFoundError:
        targets = []
    if not targets:
        raise LabError("apt knows no Debian mirror here. Run `apt-get update`, or pass --debian-mirror URL.")
    return targets[0]


def _with_apt(packages: Sequence[str], suite: str, mirror: str, prefix: Path) -> None:
    """apt keeps the machine's settings for the network, but has sources, lists and a cache of its own, and no hooks."""
    if not DEBIAN_KEYRING.exists():
        raise LabError(f"{DEBIAN_KEYRING} is missing. Run: apt-get install debian-archive-keyring")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "sources.list").write_text(f"deb [signed-by={DEBIAN_KEYRING}] {mirror} {suite} main\n")
        (folder / "apt.conf").write_text(
            f'Dir::Etc {{ SourceList "{folder}/sources.list"; SourceParts "-"; }};\n'
            f'Dir::State {{ Lists "{folder}/lists"; status "/dev/null"; }};\n'
            f'Dir::Cache "{folder}";\n'
            "#clear APT::Update;\n"
        )
        apt = ("env", f"--chdir={folder}", "apt-get", "--config-file=apt.conf")
        run(*apt, "update", "--error-on=any")
        run(*apt, "download", *packages)
        for package in folder.glob("*.deb"):
            run("dpkg-deb", "--extract", package, prefix)
