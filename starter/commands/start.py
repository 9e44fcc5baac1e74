"""Commands that take manifests."""

from typing import Annotated

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import Format, Output, PolicyFlags, ScopeFlags, Wait, Yes, with_flag_groups

_FILES = typer.Option("--filename", "-f", metavar="FILE", help="A manifest, a folder of them, or -. Repeatable.")


def register(app: typer.Typer) -> None:
    app.command()(apply)
    app.command()(plan)


@with_flag_groups
def apply(
    files: Annotated[list[str], _FILES], wait: Wait = False, yes: Yes = False, *, scope: ScopeFlags, policy: PolicyFlags
) -> None:
    """Check, plan and start the resources in a file."""
    from slipway_operator.starter.manifests import read_manifests

    documents = read_manifests(files)  # Before the slow imports, so that a refusal comes at once.

    from slipway_operator.starter import launch

    scope.run(lambda context: launch.apply(context, documents, policy, scope.namespace, wait=wait, yes=yes))


@with_flag_groups
def plan(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="Show this resource's frozen plan instead.")] = "",
    files: Annotated[list[str] | None, _FILES] = None,
    output: Output = Format.TEXT,
    *,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    """Show what a file would do, and change nothing."""
    if bool(name) == bool(files) or (name and policy):
        raise BadInput("Give either -f FILE, with any policy flags, or the NAME of a resource that has begun.")

    from slipway_operator.starter.manifests import read_manifests

    documents = read_manifests(files) if files else []

    from slipway_operator.starter import launch
    from slipway_operator.starter.views import plan as plan_view

    if name:
        scope.run_on(name, lambda target: plan_view.show_frozen(target, output))
        return
    scope.run(lambda context: launch.preview(context, documents, policy, scope.namespace, output))
