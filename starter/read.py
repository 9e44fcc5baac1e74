"""`list`, `status`, `watch`, `logs` and `report`."""

import asyncio
import sys
from pathlib import Path
from typing import Annotated

import typer

from slipway_operator.activities.rollout.plan.warnings import read_trial_notice
from slipway_operator.core.errors import BadInput
from slipway_operator.starter.built_in import is_unattended, see_through
from slipway_operator.starter.flags import (
    Format,
    Output,
    Scope,
    ScopeFlags,
)
from slipway_operator.starter.fleet_overview import fleet_lines, fleet_rows
from slipway_operator.starter.resources import Name, connected, everything, kind_named, named
from slipway_operator.starter.views.report import events_of, history_of, report_on
from slipway_operator.starter.views.status import NodeRow, list_lines, most_telling, resource_json, status_lines
from slipway_operator.starter.views.text import say, say_json, warn

_MOST_ROWS = 40
Nodes = Annotated[list[str] | None, typer.Option("--node", metavar="NODE", help="Only this node. Repeatable.")]


async def list_resources(
    kind: Annotated[str, typer.Argument(metavar="[KIND]", help="Default: every kind that Slipway serves.")] = "",
    output: Output = Format.TEXT,
    fleet: Annotated[bool, typer.Option("--fleet", help="One row for each of a hub's clusters instead.")] = False,
    *,
    scope: ScopeFlags,
) -> None:
    if fleet and (kind or scope.namespace):
        raise BadInput("--fleet shows every kind of work in each cluster. Leave out KIND and -n.")
    if fleet:
        await _list_fleet(scope, output)
        return
    async with connected(scope, announce=False) as context:
        resources = await everything(context, scope.namespace, [kind_named(kind)] if kind else None)
    resources.sort(key=lambda resource: resource.obj["metadata"]["creationTimestamp"])
    if output == Format.JSON:
        say_json([resource_json(resource) for resource in resources])
    elif resources:
        say(*list_lines(resources))
    else:
        warn("No resources found.")


async def _list_fleet(scope: Scope, output: Format) -> None:
    async with connected(scope, announce=False) as hub:
        rows = await fleet_rows(hub)
    if output == Format.JSON:
        say_json([row.model_dump(mode="json") for row in rows])
    else:
        say(*fleet_lines(rows))


async def status(
    name: Name,
    every_row: Annotated[bool, typer.Option("--all", help="Show every node, however many.")] = False,
    output: Output = Format.TEXT,
    *,
    scope: ScopeFlags,
) -> None:
    async with named(scope, name, announce=False) as resource:
        rows = [NodeRow.of(progress) async for progress in resource.records()]
        trial = await read_trial_notice(resource.context.kube)
        if output == Format.JSON:
            nodes = [row.json() for row in most_telling(rows, len(rows))]
            say_json(resource_json(resource) | {"nodes": nodes} | ({"trial": trial} if trial else {}))
        else:
            say(*status_lines(resource, rows, len(rows) if every_row else _MOST_ROWS), *(["", trial] if trial else []))
        if await is_unattended(resource):
            warn(f"No command is working on it now. To go on, run: slipway watch {resource.ref.argument}")


async def watch(name: Name, output: Output = Format.TEXT, *, scope: ScopeFlags) -> None:
    async with named(scope, name, announce=False) as resource:
        await see_through(resource, wait=True, output=output)


async def logs(name: Name, nodes: Nodes = None, output: Output = Format.TEXT, *, scope: ScopeFlags) -> None:
    async with named(scope, name, announce=False) as resource:
        history = await history_of(resource, nodes or [])
        history.steps = history.steps or await events_of(resource)
    if output == Format.JSON:
        say_json([entry.model_dump(mode="json") for entry in history.steps])
    elif lines := history.lines():
        say(*lines)
    else:
        warn(f"Nothing has happened to {name} yet.")


async def report(
    name: Name,
    file: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Or - for standard output. Default: NAME.html.")
    ] = "",
    *,
    scope: ScopeFlags,
) -> None:
    if file in tuple(Format):
        raise BadInput(f"--output: a report is HTML, and this names its file. Try: slipway logs {name} -o {file}")
    async with named(scope, name, announce=False) as resource:
        page = (await report_on(resource)).encode(errors="replace")
    if file == "-":
        sys.stdout.buffer.write(page)
        return
    path = Path(file or f"{name.rpartition('/')[2]}.html")
    try:
        await asyncio.to_thread(path.write_bytes, page)
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}")
