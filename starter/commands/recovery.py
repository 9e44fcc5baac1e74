"""Commands for a kubeadm cluster in trouble, or about to be."""

from typing import Annotated

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import Format, Launch, Output, PacingFlags, ScopeFlags, Wait, Yes, with_flag_groups


def register(app: typer.Typer) -> None:
    app.command()(certs)
    app.command()(rollback)


@with_flag_groups
def certs(output: Output = Format.TEXT, yes: Yes = False, *, scope: ScopeFlags) -> None:
    """Show when the control planes' certificates expire."""
    from slipway_operator.starter.recover import report_certificates

    scope.run(lambda context: report_certificates(context, output, yes=yes))


@with_flag_groups
def rollback(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="The upgrade. Without it, give --to.")] = "",
    node: Annotated[list[str] | None, typer.Option("--node", metavar="NODE", help="This node. Repeatable.")] = None,
    selector: Annotated[
        str, typer.Option("--selector", "-l", metavar="SELECTOR", help="The nodes with these labels.")
    ] = "",
    to: Annotated[str, typer.Option("--to", metavar="VERSION", help="A kubelet that the nodes have kept.")] = "",
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the upgrade if it still holds a node.")] = False,
    plan: Annotated[bool, typer.Option("--plan", help="Only show the plan.")] = False,
    output: Output = Format.TEXT,
    wait: Wait = False,
    yes: Yes = False,
    *,
    scope: ScopeFlags,
    pacing: PacingFlags,
) -> None:
    """Drain nodes, and put back the kubelets that they ran before an upgrade."""
    from slipway_operator.core.versions import Version

    if not (name or to):
        raise BadInput("Give the NAME of the upgrade, or the kubelet's version with --to.")
    if bool(node) == bool(selector):
        raise BadInput("Say which nodes to roll back, with either --node or --selector.")
    try:
        version = Version.parse(to) if to else None
    except ValueError as error:
        raise BadInput(f"--to: {error}.") from None
    how = Launch(plan=plan, output=output, wait=wait, yes=yes)

    from slipway_operator.starter.recover import roll_back

    scope.run(
        lambda context: roll_back(
            context, name, names=node or [], selector=selector, to=version, cancel=cancel, pacing=pacing, how=how
        )
    )
