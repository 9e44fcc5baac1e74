"""The agent's process and its command line. It can stop at any moment: commands run in host units, with a journal."""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path

from slipway_operator.agent import journal
from slipway_operator.agent.handlers import perform
from slipway_operator.agent.host import STATE, Finished, Host, enter_host
from slipway_operator.agent.kubelet import api_server_address
from slipway_operator.agent.runner import Agent
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import parse
from slipway_operator.core.node_task import NodeTaskSpec
from slipway_operator.core.text import printable
from slipway_operator.kube.calls import Calls
from slipway_operator.kube.in_pod import SERVICE_ACCOUNT, PodKube, own_server

# Longer than the worker's: every node holds a watch, and each one reconnects within this time.
SILENCE = 60
Connect = Callable[[str | None], AbstractAsyncContextManager[Calls]]
"""Opens a client from a kubeconfig. The bundle has no such client."""


def command_line() -> ArgumentParser:
    """Of both the bundle and `slipway agent`."""
    mounted = "Where the host's / is mounted."
    about = "Run one node's tasks. The worker starts this in a DaemonSet."
    parser = ArgumentParser(prog="slipway agent", description=about, allow_abbrev=False)
    parser.add_argument("--node", default="", help="This node's name.")
    parser.add_argument("--owner", default="", help="The uid of the resource whose tasks to run.")
    parser.add_argument("--namespace", default="slipway-system", help="Where the tasks are. Default: %(default)s.")
    parser.add_argument("--host-root", type=Path, default="/host", help=f"{mounted} Default: /host.")
    parser.add_argument("--service-account", type=Path, help="Where the pod's token is mounted.")
    parser.add_argument("--kubeconfig", help="As in kubectl. Default: KUBECONFIG.")
    commands = parser.add_subparsers(title="commands", dest="command")

    about = "Show what ran on this node and what remains. It needs no API server."
    show = commands.add_parser("journal", help=about, description=about, allow_abbrev=False)
    show.add_argument("--host-root", type=Path, default="/", help="Where the host's / is. In an agent's pod: /host.")
    show.add_argument("-o", "--output", choices=["text", "json"], default="text", help="Default: text.")

    about = "Perform one action on this node and exit, with 1 if it failed. Installer DaemonSets start this."
    once = commands.add_parser("perform", help=about, description=about, allow_abbrev=False)
    once.add_argument("--action", required=True, help="The action's name.")
    once.add_argument("--step", required=True, help="Names the journal. Within one, no command runs twice.")
    once.add_argument("--arguments", default="{}", help="The action's arguments, as JSON.")
    once.add_argument("--host-root", type=Path, default="/host", help=f"{mounted} Default: /host.")
    return parser


def main(arguments: list[str], connect: Connect | None = None) -> int:
    given = command_line().parse_args(arguments)
    host = Host(given.host_root, enter_host)
    try:
        if given.command == "perform":
            exit_code, report = asyncio.run(perform_once(host, given.action, _from_json(given.arguments), given.step))
            print(printable(report))
            return exit_code
        if given.command == "journal":
            print(_journal_text(host, given.output))
        else:
            asyncio.run(_serve(host, given, connect))
    except BadInput as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return 2
    return 0


async def perform_once(host: Host, action: str, arguments: object, step: str) -> Finished:
    if not re.fullmatch(r"\w[\w.-]*", step):
        raise BadInput(f"--step: {step!r} cannot name a journal. Use letters, digits, dots and dashes.")
    _require_root(host)
    spec = parse(NodeTaskSpec, {"nodeName": "", "action": action, "arguments": arguments, "step": step})
    status = await perform(host, spec)
    if status.phase == "Succeeded":
        return Finished(0, f"{action}: done")
    return Finished(1, "\n".join([status.message, *(f"  {line}" for line in status.output.splitlines()[-5:])]))


def _from_json(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError as error:
        raise BadInput(f"--arguments: not JSON ({error}).") from None


def _require_root(host: Host) -> None:
    if not host.path("/etc").is_dir():
        raise BadInput(f"--host-root: {host.root} is not a host's root. Mount the node's / there.")


async def _serve(host: Host, given: Namespace, connect: Connect | None) -> None:
    if not given.node or not given.owner:
        raise BadInput("slipway agent needs --node and --owner. The worker's DaemonSet passes both.")
    _require_root(host)
    async with _client(host, given, connect) as kube:
        agent = Agent(kube, host, node=given.node, owner_uid=given.owner, namespace=given.namespace)
        running = asyncio.create_task(agent.run())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        with suppress(asyncio.CancelledError):
            await running


def _client(host: Host, given: Namespace, connect: Connect | None) -> AbstractAsyncContextManager[Calls]:
    if connect and (given.kubeconfig or os.environ.get("KUBECONFIG") or "KUBERNETES_SERVICE_HOST" not in os.environ):
        return connect(given.kubeconfig)
    if given.kubeconfig:
        raise BadInput("--kubeconfig: the bundle uses only its pod's account. Run `slipway agent` instead.")
    # The pod's own address is a Service, and the kube-proxy behind it is among the things that an upgrade replaces.
    servers = list(dict.fromkeys(filter(None, [own_server(), api_server_address(host)])))
    return nullcontext(PodKube(servers, given.service_account or SERVICE_ACCOUNT, silence=SILENCE))


def _journal_text(host: Host, output: str) -> str:
    try:
        found = journal.read(host)
    except (journal.DamagedJournal, OSError) as error:
        raise BadInput(f"Cannot read the journal: {error}") from None
    if output == "json":
        return json.dumps(found, indent=2)
    lines = []
    for work in found:
        lines.append(f"Resource {work['owner']}")
        for step in work["steps"]:
            lines.append(f"  {step['at']}  {step['phase']:9}  {step['title']}  {step['message']}".rstrip())
            for command in step["commands"]:
                code = "unknown" if command["exitCode"] is None else command["exitCode"]
                state = f"exit {code}" if command["ended"] else "no result yet"
                lines.append(f"    $ {shlex.join(command['argv'])}  ({state}; {STATE}/logs/{command['unit']}.log)")
        if work["remaining"]:
            lines += ["  Remaining:", *(f"    {title}" for title in work["remaining"])]
        else:
            lines.append("")
    return printable("\n".join(lines) or f"Nothing has run here: {host.root / STATE[1:]} holds no journal.")
