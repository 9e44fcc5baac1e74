"""`./run real`: real kubeadm, etcd and control planes, in namespaces."""

from typing import Annotated

import typer

from labs.guest.cli import DebianMirror, reported
from slipway_operator.core.errors import BadInput

From = Annotated[str, typer.Option("--from", metavar="VERSION", help="The release that the cluster starts at.")]
ControlPlanes = Annotated[int, typer.Option(min=1, max=5, metavar="N")]
Workers = Annotated[int, typer.Option(min=0, max=9, metavar="N")]
ExternalEtcd = Annotated[bool, typer.Option("--external-etcd", help="Run etcd under systemd, as Kubespray does.")]
_OLDEST = "v1.31.4"


def register(app: typer.Typer) -> None:
    about = "Test Slipway on real kubeadm and etcd, in namespaces."
    group = typer.Typer(help=about, no_args_is_help=True, rich_markup_mode=None)
    for command in (check, shell):
        group.command()(command)
    app.add_typer(group, name="real")


def check(
    checks: Annotated[
        list[str] | None, typer.Argument(metavar="[CHECK]...", help="Default: the usual ones, in order.")
    ] = None,
    first_version: From = _OLDEST,
    control_planes: ControlPlanes = 3,
    workers: Workers = 2,
    debian_mirror: DebianMirror = None,
    external_etcd: ExternalEtcd = False,
) -> None:
    """Build a cluster with kubeadm, put this checkout's Slipway to work on it, and check the results."""
    from labs.real.checks import CHECKS, USUAL, USUAL_WITH_EXTERNAL_ETCD

    if unknown := [name for name in checks or () if name not in CHECKS]:
        raise BadInput(f"There is no check {unknown[0]}. Choose from: {', '.join(CHECKS)}")
    usual = USUAL_WITH_EXTERNAL_ETCD if external_etcd else USUAL
    _run(first_version, control_planes, workers, debian_mirror, external_etcd, ["check", *(checks or usual)])


def shell(
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="Default: bash.")] = None,
    first_version: From = _OLDEST,
    control_planes: ControlPlanes = 3,
    workers: Workers = 2,
    debian_mirror: DebianMirror = None,
    external_etcd: ExternalEtcd = False,
) -> None:
    """Build a cluster with kubeadm, start Slipway, and open a shell beside them. Both end with the shell."""
    _run(first_version, control_planes, workers, debian_mirror, external_etcd, ["shell", *(command or ())])


def _run(
    first_version: str,
    control_planes: int,
    workers: int,
    debian_mirror: str | None,
    external_etcd: bool,
    words: list[str],
) -> None:
    from labs.real import launch

    with reported():
        layout = launch.prepare(first_version, control_planes, workers, debian_mirror, external_etcd=external_etcd)
        logs = launch.new_log_folder()
        print(f"Logs are in {logs}", flush=True)
        raise typer.Exit(launch.run_cluster(layout, logs, *words))
