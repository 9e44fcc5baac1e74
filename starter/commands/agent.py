"""`slipway agent`: what runs on a node."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.flags import Format, Kubeconfig, Output


def register(app: typer.Typer) -> None:
    group = typer.Typer(callback=agent, invoke_without_command=True, rich_markup_mode=None)
    for command in (journal, perform):
        group.command()(command)
    app.add_typer(group, name="agent")


def agent(
    invocation: typer.Context,
    node: Annotated[str, typer.Option(help="This node's name.")] = "",
    owner: Annotated[str, typer.Option(help="The uid of the resource whose tasks to run.")] = "",
    namespace: Annotated[str, typer.Option(help="Where the tasks are.")] = "slipway-system",
    host_root: Annotated[Path, typer.Option(help="Where the host's / is mounted.")] = Path("/host"),
    service_account: Annotated[Path | None, typer.Option(help="Where the pod's token is mounted.")] = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Run one node's tasks. The worker starts this in a DaemonSet."""
    if invocation.invoked_subcommand:
        return None

    import asyncio

    from slipway_operator.agent import main
    from slipway_operator.agent.host import Host, enter_host
    from slipway_operator.kube.in_pod import SERVICE_ACCOUNT

    host, whose = Host(host_root, enter_host), {"node": node, "owner_uid": owner, "namespace": namespace}
    main.check(host, node, owner)
    if "KUBERNETES_SERVICE_HOST" in os.environ and not (kubeconfig or os.environ.get("KUBECONFIG")):
        return asyncio.run(main.run_in_pod(host, service_account or SERVICE_ACCOUNT, **whose))

    from slipway_operator.kube.client import Kube
    from slipway_operator.kube.credentials import from_environment

    async def with_kubeconfig() -> None:
        async with Kube(from_environment(kubeconfig), silence=main.SILENCE) as kube:
            await kube.credentials.current()
            await main.serve(kube, host, **whose)

    return asyncio.run(with_kubeconfig())


def journal(
    host_root: Annotated[Path, typer.Option(help="Where the host's / is. In an agent's pod: /host.")] = Path("/"),
    output: Output = Format.TEXT,
) -> None:
    """Show what ran on this node and what remains. It needs no API server."""
    from slipway_operator.agent import journal
    from slipway_operator.agent.host import STATE, Host, enter_host
    from slipway_operator.agent.journal import DamagedJournal
    from slipway_operator.starter.views.text import say, say_json

    try:
        found = journal.read(Host(host_root, enter_host))
    except (DamagedJournal, OSError) as error:
        raise BadInput(f"Cannot read the journal: {error}") from None
    if output == Format.JSON:
        return say_json(found)
    for work in found:
        say(f"Resource {work['owner']}")
        for step in work["steps"]:
            say(f"  {step['at']}  {step['phase']:9}  {step['title']}  {step['message']}".rstrip())
            for command in step["commands"]:
                code = "unknown" if command["exitCode"] is None else command["exitCode"]
                state = f"exit {code}" if command["ended"] else "no result yet"
                say(f"    $ {shlex.join(command['argv'])}  ({state}; {STATE}/logs/{command['unit']}.log)")
        say(*(["  Remaining:", *(f"    {title}" for title in work["remaining"])] if work["remaining"] else []))
    return None if found else say(f"Nothing has run here: {host_root / STATE[1:]} holds no journal.")


def perform(
    action: Annotated[str, typer.Option(help="The action's name.")],
    step: Annotated[str, typer.Option(help="Names the journal. Within one, no command runs twice.")],
    arguments: Annotated[str, typer.Option(help="The action's arguments, as JSON.")] = "{}",
    host_root: Annotated[Path, typer.Option(help="Where the host's / is mounted.")] = Path("/host"),
) -> None:
    """Perform one action on this node and exit, with 1 if it failed. Installer DaemonSets start this."""
    import asyncio

    from slipway_operator.agent.host import Host, enter_host
    from slipway_operator.agent.main import perform_once
    from slipway_operator.starter.views.text import say

    try:
        given = json.loads(arguments)
    except ValueError as error:
        raise BadInput(f"--arguments: not JSON ({error}).") from None
    exit_code, report = asyncio.run(perform_once(Host(host_root, enter_host), action, given, step))
    say(report)
    raise typer.Exit(exit_code)
