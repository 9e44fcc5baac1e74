"""Commands that only read."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import Format, Name, Nodes, Output, ScopeFlags, with_flag_groups

if TYPE_CHECKING:
    from slipway_operator.starter.resources import Target

_MOST_ROWS = 40


def register(app: typer.Typer) -> None:
    app.command("list")(list_resources)
    for command in (status, watch, logs, report):
        app.command()(command)


@with_flag_groups
def list_resources(
    kind: Annotated[str, typer.Argument(metavar="[KIND]", help="Default: every kind that Slipway serves.")] = "",
    output: Output = Format.TEXT,
    *,
    scope: ScopeFlags,
) -> None:
    """List resources, oldest first. Without -n, those of every namespace."""
    from slipway_operator.starter.resources import everything, kind_named
    from slipway_operator.starter.views.status import list_lines, resource_json
    from slipway_operator.starter.views.text import say, say_json, warn

    targets = scope.reading().run(
        lambda context: everything(context, scope.namespace, [kind_named(kind)] if kind else None)
    )
    targets.sort(key=lambda target: target.obj["metadata"]["creationTimestamp"])
    if output == Format.JSON:
        say_json([resource_json(target) for target in targets])
    elif targets:
        say(*list_lines(targets))
    else:
        warn("No resources found.")


@with_flag_groups
def status(
    name: Name,
    every_row: Annotated[bool, typer.Option("--all", help="Show every node, however many.")] = False,
    output: Output = Format.TEXT,
    *,
    scope: ScopeFlags,
) -> None:
    """Show how a resource and its nodes stand."""
    from slipway_operator.starter.built_in import is_unattended
    from slipway_operator.starter.views.status import NodeRow, most_telling, resource_json, status_lines
    from slipway_operator.starter.views.text import say, say_json, warn

    async def show(target: "Target") -> None:
        rows = [NodeRow.of(progress) async for progress in target.records()]
        if output == Format.JSON:
            say_json(resource_json(target) | {"nodes": [row.json() for row in most_telling(rows, len(rows))]})
        else:
            say(*status_lines(target, rows, len(rows) if every_row else _MOST_ROWS))
        if await is_unattended(target):
            warn(f"No command is working on it now. To go on, run: slipway watch {target.ref.argument}")

    scope.reading().run_on(name, show)


@with_flag_groups
def watch(name: Name, output: Output = Format.TEXT, *, scope: ScopeFlags) -> None:
    """Show progress until it ends. Exit 1 if it fails, is cancelled or deleted, or ignores an edit."""
    from slipway_operator.starter.built_in import see_through

    scope.reading().run_on(name, lambda target: see_through(target, wait=True, output=output))


@with_flag_groups
def logs(name: Name, nodes: Nodes = None, output: Output = Format.TEXT, *, scope: ScopeFlags) -> None:
    """Show each step that ran on the nodes, with its output. A resource without any shows its Events."""
    from slipway_operator.starter.views.report import events_of, history_of
    from slipway_operator.starter.views.text import say, say_json, warn

    async def show(target: "Target") -> None:
        history = await history_of(target, nodes or [])
        history.steps = history.steps or await events_of(target)
        if output == Format.JSON:
            say_json([entry.model_dump(mode="json") for entry in history.steps])
        elif lines := history.lines():
            say(*lines)
        else:
            warn(f"Nothing has happened to {name} yet.")

    scope.reading().run_on(name, show)


@with_flag_groups
def report(
    name: Name,
    file: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Or - for standard output. Default: NAME.html.")
    ] = "",
    *,
    scope: ScopeFlags,
) -> None:
    """Write one HTML page with a timeline of the nodes."""
    if file in tuple(Format):
        raise BadInput(f"--output: a report is HTML, and this names its file. Try: slipway logs {name} -o {file}")

    from slipway_operator.starter.views.report import report_on

    page = scope.reading().run_on(name, report_on).encode(errors="replace")
    if file == "-":
        sys.stdout.buffer.write(page)
        return
    path = Path(file or f"{name.rpartition('/')[2]}.html")
    try:
        path.write_bytes(page)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}")
