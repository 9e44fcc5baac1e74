"""Commands that steer work which has begun."""

from typing import Annotated

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import Name, PacingFlags, Scope, ScopeFlags, Wait, with_flag_groups

Subjects = Annotated[
    list[str] | None,
    typer.Option("--node", "--cluster", metavar="NAME", help="Only this node, or this cluster of a fleet. Repeatable."),
]


def register(app: typer.Typer) -> None:
    for command in (pause, resume, approve, retry, skip, cancel, delete):
        app.command()(command)
    app.command("set")(set_pacing)


@with_flag_groups
def pause(name: Name, *, scope: ScopeFlags) -> None:
    """Stop after the steps in hand."""
    from slipway_operator.starter import steer

    scope.run_on(name, lambda target: steer.pause(target, True))


@with_flag_groups
def resume(name: Name, wait: Wait = False, *, scope: ScopeFlags) -> None:
    """Go on after a pause."""
    from slipway_operator.starter import steer

    scope.run_on(name, lambda target: steer.pause(target, False, wait=wait))


@with_flag_groups
def approve(name: Name, nodes: Subjects = None, wait: Wait = False, *, scope: ScopeFlags) -> None:
    """Let through what is waiting for approval."""
    _answer(scope, name, "approve", nodes, wait)


@with_flag_groups
def retry(name: Name, nodes: Subjects = None, wait: Wait = False, *, scope: ScopeFlags) -> None:
    """Run what failed once more."""
    _answer(scope, name, "retry", nodes, wait)


@with_flag_groups
def skip(
    name: Name,
    nodes: Subjects = None,
    whole_node: Annotated[bool, typer.Option("--whole-node", help="Skip the node's remaining steps too.")] = False,
    whole_cluster: Annotated[bool, typer.Option("--whole-cluster", help="In a fleet, leave the cluster out.")] = False,
    wait: Wait = False,
    *,
    scope: ScopeFlags,
) -> None:
    """Pass over the step that failed."""
    _answer(scope, name, "skip-cluster" if whole_cluster else "skip-node" if whole_node else "skip", nodes, wait)


@with_flag_groups
def cancel(
    name: Name,
    wait: Annotated[bool, typer.Option("--wait", help="Return when its nodes are released.")] = False,
    *,
    scope: ScopeFlags,
) -> None:
    """End it for good, and uncordon and unlock its nodes."""
    from slipway_operator.starter import steer

    scope.run_on(name, lambda target: steer.cancel(target, wait=wait))


@with_flag_groups
def delete(name: Name, *, scope: ScopeFlags) -> None:
    """Delete it with its records, and wait until its nodes are released."""
    from slipway_operator.starter import steer

    scope.run_on(name, steer.delete)


@with_flag_groups
def set_pacing(name: Name, *, pacing: PacingFlags, scope: ScopeFlags) -> None:
    """Change a rollout's pacing while it runs. An empty value restores the default."""
    if not pacing:
        raise BadInput("Say what to change, as in: slipway set NAME --max-unavailable 3")

    from slipway_operator.starter import steer

    scope.run_on(name, lambda target: steer.set_pacing(target, pacing))


def _answer(scope: Scope, name: str, verb: str, nodes: list[str] | None, wait: bool) -> None:
    from slipway_operator.starter import steer

    scope.run_on(name, lambda target: steer.answer(target, verb, nodes or [], wait=wait))
