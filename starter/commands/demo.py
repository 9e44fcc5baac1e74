"""`slipway demo`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from slipway_operator.core.errors import BadInput


def register(app: typer.Typer) -> None:
    app.command()(demo)


def demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave the lab up afterwards.")] = False,
    directory: Annotated[Path | None, typer.Option("--dir", help="Default: demo, in Slipway's cache.")] = None,
) -> None:
    """Watch an upgrade survive a crash, in a local lab."""
    from slipway_operator.lab.errors import LabError
    from slipway_operator.lab.install import cache_dir
    from slipway_operator.starter.demo import run_demo

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # So that the lab is taken down.
    try:
        if not run_demo((directory or cache_dir() / "demo").absolute(), keep=keep):
            raise typer.Exit(1)
    except (LabError, PermissionError, NotADirectoryError) as error:
        raise BadInput(str(error)) from None
