"""`slipway fleet`: the member clusters of a hub."""

from typing import Annotated

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import FlagGroup, Format, Output, Scope, with_flag_groups

_HUB = {
    "hub_kubeconfig": Annotated[str | None, typer.Option(help="The hub's kubeconfig. Default: KUBECONFIG.")],
    "hub_context": Annotated[str | None, typer.Option(help="The hub's context. Default: the current one.")],
}
Hub = Annotated[
    Scope, FlagGroup(_HUB, lambda hub_kubeconfig=None, hub_context=None: Scope(hub_kubeconfig, hub_context))
]
MemberName = Annotated[str, typer.Argument(metavar="NAME", help="The member's name in the fleet.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Manage the clusters that a FleetRollout can reach.", no_args_is_help=True, rich_markup_mode=None
    )
    group.command()(add)
    group.command("list")(list_members)
    group.command()(remove)
    app.add_typer(group, name="fleet")


@with_flag_groups
def add(
    name: MemberName,
    *,
    context: Annotated[str | None, typer.Option(help="The context of the cluster to add.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="The kubeconfig that has it. Default: KUBECONFIG.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For a clusterSelector. KEY- removes one. Repeatable.")
    ] = None,
    window: Annotated[
        list[str] | None,
        typer.Option(metavar="WINDOW", help="Change it only then, such as 'Sat 01:00-05:00'. Repeatable."),
    ] = None,
    time_zone: Annotated[str | None, typer.Option(metavar="ZONE", help="The windows' time zone.")] = None,
    own_worker: Annotated[
        bool | None, typer.Option(help="Leave it to a worker of its own. Default: if there is any sign of one.")
    ] = None,
    server: Annotated[str | None, typer.Option(help="Its address as the hub sees it. Default: the context's.")] = None,
    agent_api_server: Annotated[str | None, typer.Option(help="https://host:port for its agents to use.")] = None,
    hub: Hub,
) -> None:
    """Give the hub an account in a cluster. Run it again to change a member; what you leave out stays."""
    if not (context or kubeconfig):
        raise BadInput(f"Say which cluster to add, as in: slipway fleet add {name} --context CONTEXT")

    from slipway_operator.starter import fleet

    request = fleet.Request(
        name=name,
        labels=label or [],
        window=None if window is None else ";".join(window),
        time_zone=time_zone,
        own_worker=own_worker,
        server=server,
        agent_api_server=agent_api_server,
    )
    request.check()
    hub.run(lambda opened: fleet.add(opened, request, kubeconfig, context))


@with_flag_groups
def list_members(output: Output = Format.TEXT, *, hub: Hub) -> None:
    """Show the members, and whether each answers."""
    from slipway_operator.starter import fleet

    hub.reading().run(lambda opened: fleet.show(opened, output))


@with_flag_groups
def remove(
    name: MemberName,
    force: Annotated[bool, typer.Option("--force", help="Even if it does not answer, or has unfinished work.")] = False,
    *,
    hub: Hub,
) -> None:
    """Forget a member, and revoke the hub's token there."""
    from slipway_operator.starter import fleet

    hub.run(lambda opened: fleet.remove(opened, name, force=force))
