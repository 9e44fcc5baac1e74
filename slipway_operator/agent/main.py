"""The agent's process and its command line. It can stop at any moment: commands run in host units, with a journal."""

import asyncio
import json
import re
import signal
import sys
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path

from slipway_operator.agent.handlers import perform
from slipway_operator.agent.host import Finished, Host, enter_host
from slipway_operator.agent.kubelet import api_server_address
from slipway_operator.agent.runner import Agent
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import parse
from slipway_operator.core.node_task import NodeTaskSpec
from slipway_operator.kube.calls import Calls
from slipway_operator.kube.in_pod import SERVICE_ACCOUNT, PodKube, own_server

# Longer than the worker's: every node holds a watch, and each one reconnects within this time.
SILENCE = 60


async def perform_once(host: Host, action: str, arguments: object, step: str) -> Finished:
    if not re.fullmatch(r"\w[\w.-]*", step):
        raise BadInput(f"--step: {step!r} cannot name a journal. Use letters, digits, dots and dashes.")
    if not host.path("/etc").is_dir():
        raise BadInput(f"--host-root: {host.root} is not a host's root. Mount the node's / there.")
    spec = parse(NodeTaskSpec, {"nodeName": "", "action": action, "arguments": arguments, "step": step})
    status = await perform(host, spec)
    if status.phase == "Succeeded":
        return Finished(0, f"{action}: done")
    return Finished(1, "\n".join([status.message, *(f"  {line}" for line in status.output.splitlines()[-5:])]))


def check(host: Host, node: str, owner_uid: str) -> None:
    if not node or not owner_uid:
        raise BadInput("slipway agent needs --node and --owner. The worker's DaemonSet passes both.")
    if not host.path("/etc").is_dir():
        raise BadInput(f"--host-root: {host.root} is not a host's root. Mount the node's / there.")


async def run_in_pod(host: Host, account: Path, *, node: str, owner_uid: str, namespace: str) -> None:
    check(host, node, owner_uid)
    # The pod's own address is a Service, and the kube-proxy behind it is among the things that an upgrade replaces.
    servers = list(dict.fromkeys(filter(None, [own_server(), api_server_address(host)])))
    await serve(PodKube(servers, account, silence=SILENCE), host, node=node, owner_uid=owner_uid, namespace=namespace)


async def serve(kube: Calls, host: Host, *, node: str, owner_uid: str, namespace: str) -> None:
    running = asyncio.create_task(Agent(kube, host, node=node, owner_uid=owner_uid, namespace=namespace).run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    with suppress(asyncio.CancelledError):
        await running


def main(arguments: list[str]) -> int:
    parser = ArgumentParser(prog="agent")
    parser.add_argument("command", nargs="?", choices=["perform"])
    for flag in ("--node", "--owner", "--namespace", "--action", "--step"):
        parser.add_argument(flag, default="")
    parser.add_argument("--arguments", type=json.loads, default={})
    parser.add_argument("--host-root", type=Path, default=Path("/host"))
    parser.add_argument("--service-account", type=Path, default=SERVICE_ACCOUNT)
    given = parser.parse_args(arguments)
    host = Host(given.host_root, enter_host)
    try:
        if given.command == "perform":
            exit_code, report = asyncio.run(perform_once(host, given.action, given.arguments, given.step))
            print(report)
            return exit_code
        account = given.service_account
        asyncio.run(run_in_pod(host, account, node=given.node, owner_uid=given.owner, namespace=given.namespace))
    except BadInput as error:
        print(error, file=sys.stderr)
        return 2
    return 0
