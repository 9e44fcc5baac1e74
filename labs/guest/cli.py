"""`./run guest`: real kubeadm nodes in qemu guests."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

DebianMirror = Annotated[str | None, typer.Option(metavar="URL", help="Default: the mirror that this host's apt uses.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Test Slipway on real kubeadm nodes in qemu.", no_args_is_help=True, rich_markup_mode=None)
    for command in (run, build, down):
        group.command()(command)
    app.add_typer(group, name="guest")


@contextmanager
def reported() -> Iterator[None]:
    from slipway_operator.lab.errors import LabError

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that what was started is stopped.
    try:
        yield
    except LabError as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def run(
    checks: Annotated[list[str] | None, typer.Argument(metavar="[CHECK]...", help="Default: all, in order.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the guests up, for a look or the next run.")] = False,
    debian_mirror: DebianMirror = None,
) -> None:
    """Boot a two-node cluster, upgrade it with this checkout's Slipway, and check the result."""
    from labs.guest import scenario

    with reported():
        scenario.run(checks or [], debian_mirror, keep=keep)


def build(debian_mirror: DebianMirror = None) -> None:
    """Build and cache the cluster's disks. `run` does this when it has to."""
    from labs.guest import scenario

    with reported():
        scenario.build_only(debian_mirror)


def down() -> None:
    """Stop guests that were kept."""
    from labs.guest import scenario

    with reported():
        scenario.down()
