"""Installs programs from conda-forge into the user's cache, once, however many labs ask at once."""

from collections.abc import Sequence
from pathlib import Path

from slipway_operator.lab.blocking import run_blocking
from slipway_operator.lab.errors import LabError
from slipway_operator.worker import programs
from slipway_operator.worker.programs import cache_dir as cache_dir

LAB_PACKAGES = ("kubernetes-server=1.34.3", "kubernetes-client=1.34.3", "etcd=3.4.16", "temporalio-cli=1.7.0")


def install(packages: Sequence[str] = LAB_PACKAGES, *, channel: str = "conda-forge") -> Path:
    """Returns the folder that holds the programs of `packages`, each given as `name=version`."""
    try:
        return run_blocking(programs.install(packages, channel))
    except programs.NotInstalled as error:
        raise LabError(str(error)) from None
