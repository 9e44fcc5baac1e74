"""`upgrade`, `reboot`, `renew-certs`, `apply` and `plan`.

They import the engine only once their arguments are known to be good, so that help and refusals come at once.
"""

import asyncio
import re
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from slipway_operator.activities.kubeadm.models import OPERATION, KubeadmOptions
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT, NodeRolloutSpec
from slipway_operator.activities.rollout.visit.models import VisitOptions
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, advice_for
from slipway_operator.core.packages import Wanted
from slipway_operator.core.policy import Policy, Topic
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.versions import version_or_minor
from slipway_operator.starter.flags import (
    FlagGroup,
    Format,
    Launch,
    LaunchFlags,
    Output,
    PolicyFlags,
    Scope,
    ScopeFlags,
    Wait,
    Yes,
    flags_for,
    under,
)
from slipway_operator.starter.manifests import read_manifests

_FILES = typer.Option("--filename", "-f", metavar="FILE", help="A manifest, a folder of them, or -. Repeatable.")
To = Annotated[str, typer.Option("--to", metavar="VERSION", help="Such as v1.34.3, or v1.34 for its latest.")]


def version_in(to: str) -> str:
    try:
        return version_or_minor(to)
    except ValueError as error:
        raise BadInput(f"--to: {error}.") from None


def _execution_mode(dry_run: bool = False, controlled: bool = False) -> str:
    if dry_run and controlled:
        raise BadInput("--dry-run and --controlled are different execution modes. Choose one.")
    return "DryRun" if dry_run else "Controlled" if controlled else "Auto"


_MODES = {
    "dry_run": Annotated[bool, typer.Option("--dry-run", help="Go through every step without touching a node.")],
    "controlled": Annotated[bool, typer.Option("--controlled", help="Wait for approval before each node.")],
}

ModeFlags = Annotated[str, FlagGroup(_MODES, _execution_mode)]
UpgradeFlags = Annotated[dict[str, str], flags_for(KubeadmOptions, without=Policy.model_fields)]
VisitFlags = Annotated[dict[str, str], flags_for(VisitOptions, without=Policy.model_fields)]


def upgrade(
    *,
    to: To,
    how: LaunchFlags,
    mode: ModeFlags,
    local: Annotated[bool, under(Topic.RELEASES, "Use the binaries already on each node.", "--local")] = False,
    kube_proxy_last: Annotated[
        bool, under(Topic.KUBEADM, "Upgrade kube-proxy at the end.", "--kube-proxy-last")
    ] = False,
    options: UpgradeFlags,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    version = version_in(to)
    wanted = {"kubernetesVersion": version, "local": local, "upgradeKubeProxyAtLast": kube_proxy_last}
    stem = "upgrade-" + re.sub(r"[^a-z0-9]+", "-", version.lower()).strip("-")
    spec = {"upgrade": {key: value for key, value in wanted.items() if value}}
    _launch_operation(scope, stem, spec, mode, options | policy, how)


def renew_certs(
    certificates: Annotated[
        list[str] | None, typer.Argument(metavar="[CERT]...", help="As kubeadm names them. Default: all.")
    ] = None,
    *,
    how: LaunchFlags,
    mode: ModeFlags,
    visit: VisitFlags,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    _launch_operation(
        scope, "renew-certs", {"renewCertificates": {"commands": certificates or ["all"]}}, mode, visit | policy, how
    )


def reboot(
    *,
    if_required: Annotated[bool, typer.Option("--if-required", help="Only the nodes that ask for one.")] = False,
    selector: Annotated[
        str, typer.Option("--selector", "-l", metavar="SELECTOR", help="The nodes with these labels. Default: all.")
    ] = "",
    packages: Annotated[
        list[str] | None,
        typer.Option(metavar="PACKAGE,...", help="Update these first: all, security, NAME or NAME=VERSION."),
    ] = None,
    drain: Annotated[bool, typer.Option(help="Drain each node first.")] = True,
    how: LaunchFlags,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    try:
        nodes = LabelSelector.parse(selector)
    except ValueError as error:
        raise BadInput(f"--selector: {error}.") from None
    try:
        wanted = TypeAdapter(Wanted).validate_python(",".join(packages or []))
    except ValidationError as error:
        raise BadInput(f"--packages: {advice_for(error.errors()[0])}") from None
    when = "IfRequired" if if_required else "Always"
    spec = NodeRolloutSpec(node_selector=nodes, drain=drain, packages=wanted, reboot=when)
    _launch(scope, NODE_ROLLOUT, "reboot", spec.wire(), policy, how)


def apply(
    files: Annotated[list[str], _FILES], wait: Wait = False, yes: Yes = False, *, scope: ScopeFlags, policy: PolicyFlags
) -> None:
    _apply(scope, files, policy, Launch(wait=wait, yes=yes))


def plan(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="Show this resource's frozen plan instead.")] = "",
    files: Annotated[list[str] | None, _FILES] = None,
    output: Output = Format.TEXT,
    *,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    if bool(name) == bool(files) or (name and policy):
        raise BadInput("Give either -f FILE, with any policy flags, or the NAME of a resource that has begun.")
    if files:
        _apply(scope, files, policy, Launch(plan=True, output=output))
    else:
        from slipway_operator.starter.plans import show_frozen

        asyncio.run(show_frozen(scope, name, output))


def _apply(scope: Scope, files: list[str], flags: dict[str, str], how: Launch) -> None:
    documents = read_manifests(files)

    from slipway_operator.starter import launch

    asyncio.run(launch.apply(scope, documents, flags, how))


def _launch_operation(scope: Scope, stem: str, spec: Json, mode: str, flags: dict[str, str], how: Launch) -> None:
    stem += "-dry-run" if mode == "DryRun" else ""
    _launch(scope, OPERATION, stem, spec | {"executionMode": mode}, flags, how)


def _launch(scope: Scope, kind: Kind, stem: str, spec: Json, flags: dict[str, str], how: Launch) -> None:
    from slipway_operator.starter.launch import launch
    from slipway_operator.starter.resources import connected

    async def start() -> None:
        async with connected(scope) as context:
            await launch(context, kind, stem, spec, flags, how)

    asyncio.run(start())
