"""The shortcut that builds a NodeRollout which only reboots."""

from typing import Annotated

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import LaunchFlags, PolicyFlags, ScopeFlags, with_flag_groups


def register(app: typer.Typer) -> None:
    app.command()(reboot)


@with_flag_groups
def reboot(
    *,
    if_required: Annotated[bool, typer.Option("--if-required", help="Only the nodes that ask for one.")] = False,
    selector: Annotated[
        str, typer.Option("--selector", "-l", metavar="SELECTOR", help="The nodes with these labels. Default: all.")
    ] = "",
    drain: Annotated[bool, typer.Option(help="Drain each node first.")] = True,
    how: LaunchFlags,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    """Reboot nodes, one at a time unless told otherwise."""
    from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT, NodeRolloutSpec
    from slipway_operator.core.selectors import LabelSelector
    from slipway_operator.starter.launch import launch

    try:
        nodes = LabelSelector.parse(selector)
    except ValueError as error:
        raise BadInput(f"--selector: {error}.") from None
    spec = NodeRolloutSpec(node_selector=nodes, drain=drain, reboot="IfRequired" if if_required else "Always")
    scope.run(lambda context: launch(context, NODE_ROLLOUT, "reboot", spec.wire(), policy, how))
