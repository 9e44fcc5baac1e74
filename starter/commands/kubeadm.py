"""Shortcuts that build a kubeadm Operation."""

import re
from typing import Annotated, Any

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import (
    FlagGroup,
    Launch,
    LaunchFlags,
    PolicyFlags,
    Scope,
    ScopeFlags,
    as_annotations,
    several,
    switch,
    text,
    with_flag_groups,
)

_UPGRADE = {
    "drain_once": switch("Across several minors, drain each worker as seldom as the skew policy allows."),
    "control_plane_only": switch("Leave the workers for later."),
    "selector": Annotated[
        str | None, typer.Option("--selector", "-l", metavar="SELECTOR", help="Only the nodes with these labels.")
    ],
    "via": several("VERSION,...", "The releases for the minors in between. Default: the latest."),
    "release_url": text("URL", "Where binaries come from. Default: the worker's setting."),
    "package_repository": text("URL", "A mirror of pkgs.k8s.io, with {minor} and {format} in it."),
    "binary_dir": text("PATH", "Where nodes keep the binaries. Default: where systemd runs the kubelet."),
    "kubeadm_config": text("CONFIGMAP", "Holds an UpgradeConfiguration; in Slipway's namespace."),
    "kubeadm_patches": text("CONFIGMAP", "Holds kubeadm's patch files; in Slipway's namespace."),
    "etcd_tag": several("TAG,...", "The patch of etcd to use before its next minor, such as 3.5.32-0."),
    "ignore_preflight_errors": several("CHECK,...", "Passed to kubeadm."),
    "ignore_findings": several("NAME,...", "Findings of Slipway's preflight to accept."),
    "release_ca": text("CONFIGMAP", "Holds the mirror's CA; in Slipway's namespace."),
    "backup_copy_dir": text("PATH", "A folder on the control planes that gets a copy of each backup."),
}


def _execution_mode(dry_run: bool = False, controlled: bool = False) -> str:
    if dry_run and controlled:
        raise BadInput("--dry-run and --controlled are different execution modes. Choose one.")
    return "DryRun" if dry_run else "Controlled" if controlled else "Auto"


_MODES = {
    "dry_run": Annotated[bool, typer.Option("--dry-run", help="Go through every step without touching a node.")],
    "controlled": Annotated[bool, typer.Option("--controlled", help="Wait for approval before each node.")],
}
ModeFlags = Annotated[str, FlagGroup(_MODES, _execution_mode)]
UpgradeFlags = Annotated[dict[str, str], FlagGroup(_UPGRADE, as_annotations)]


def register(app: typer.Typer) -> None:
    app.command()(upgrade)
    app.command()(renew_certs)


@with_flag_groups
def upgrade(
    *,
    to: Annotated[str, typer.Option("--to", metavar="VERSION", help="Such as v1.34.3, or v1.34 for its latest.")],
    how: LaunchFlags,
    mode: ModeFlags,
    local: Annotated[bool, typer.Option("--local", help="Use the binaries already on each node.")] = False,
    kube_proxy_last: Annotated[bool, typer.Option("--kube-proxy-last", help="Upgrade kube-proxy at the end.")] = False,
    options: UpgradeFlags,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    """Upgrade a kubeadm cluster."""
    from slipway_operator.core.versions import version_or_minor

    try:
        version = version_or_minor(to)
    except ValueError as error:
        raise BadInput(f"--to: {error}.") from None
    wanted = {"kubernetesVersion": version, "local": local, "upgradeKubeProxyAtLast": kube_proxy_last}
    stem = "upgrade-" + re.sub(r"[^a-z0-9]+", "-", version.lower()).strip("-")
    spec = {"upgrade": {key: value for key, value in wanted.items() if value}}
    _launch(scope, stem, spec, mode, options | policy, how)


@with_flag_groups
def renew_certs(
    certificates: Annotated[
        list[str] | None, typer.Argument(metavar="[CERT]...", help="As kubeadm names them. Default: all.")
    ] = None,
    *,
    how: LaunchFlags,
    mode: ModeFlags,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    """Renew the control planes' certificates."""
    _launch(scope, "renew-certs", {"renewCertificates": {"commands": certificates or ["all"]}}, mode, policy, how)


def _launch(scope: Scope, stem: str, spec: dict[str, Any], mode: str, flags: dict[str, str], how: Launch) -> None:
    from slipway_operator.activities.kubeadm.models import OPERATION
    from slipway_operator.starter.launch import launch

    stem += "-dry-run" if mode == "DryRun" else ""
    scope.run(lambda context: launch(context, OPERATION, stem, spec | {"executionMode": mode}, flags, how))
