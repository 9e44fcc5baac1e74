"""`demo` and `lab`: a real control plane and Temporal on loopback, with simulated machines. The image has no lab."""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import parse
from slipway_operator.core.status import Phase
from slipway_operator.lab import demo
from slipway_operator.lab.errors import LabError
from slipway_operator.lab.handle import Lab
from slipway_operator.lab.install import cache_dir
from slipway_operator.lab.processes import environment
from slipway_operator.lab.settings import Fleet
from slipway_operator.lab.ssh_hosts import ANSIBLE_WORKER, KEY_SECRET, SshHosts
from slipway_operator.starter.flags import (
    Scope,
)
from slipway_operator.starter.views.text import say, table

_DEMO = "demo"
_UPGRADE = ("upgrade", "--to", demo.TARGET, "--name", _DEMO, "--canary", "1", "--max-unavailable", "2")
Directory = Annotated[
    Path | None,
    typer.Option("--dir", envvar="SLIPWAY_LAB_DIR", help="The lab's directory. Default: lab, in Slipway's cache."),
]


@contextmanager
def _lab(directory: Path | None, *, existing: bool = True) -> Iterator[Lab]:
    lab = Lab(directory or cache_dir() / "lab")
    try:
        if existing:
            _ = lab.home.settings
        yield lab
    except (LabError, OSError) as error:
        if isinstance(error, BrokenPipeError):
            raise
        raise BadInput(str(error)) from None


def up(
    directory: Directory = None,
    nodes: Annotated[int, typer.Option(min=0, help="Worker nodes.")] = 3,
    control_planes: Annotated[int, typer.Option(min=1, help="Control-plane nodes.")] = 1,
    node_version: Annotated[str, typer.Option(help="The version that the nodes start at.")] = "v1.33.5",
    worker: Annotated[bool, typer.Option(help="Run `slipway worker` too.")] = True,
    pace: Annotated[float, typer.Option(min=0, help="Seconds that a simulated `kubeadm upgrade node` takes.")] = 1.0,
    agents: Annotated[str, typer.Option(help="processes (one for each node), shared, none or auto.")] = "auto",
    proxy: Annotated[bool, typer.Option(help="Send the worker and agents through the proxy for api-* faults.")] = False,
    audit: Annotated[bool, typer.Option(help="Log each API request by the worker and agents.")] = False,
) -> None:
    """Start a lab, and return when it is ready."""
    shape = {"control_planes": control_planes, "workers": nodes, "version": node_version, "pace": pace}
    fleet = parse(Fleet, shape | {"agents": agents, "proxy": proxy})
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that a half-started lab is taken down.
    with _lab(directory, existing=False) as place:
        print(f"Starting a lab in {place.home.path}", file=sys.stderr)
        lab = place.up(place.home.path, fleet, worker=worker, audit=audit)
    where = f" --dir {shlex.quote(str(directory))}" if directory else ""
    print(f"The lab is ready: {fleet.size} nodes at {fleet.version}. Temporal UI: {lab.temporal_ui}")
    print(f'Use it:  eval "$(slipway lab env{where})"\nEnd it:  slipway lab down{where}')


def env(directory: Directory = None) -> None:
    """Print the exports that point kubectl, temporal and slipway at the lab."""
    with _lab(directory) as lab:
        lab.require_running()
        for name, value in lab.env().items():
            print(f"export {name}={shlex.quote(value)}")


def hosts(
    names: Annotated[list[str], typer.Argument(help="The hosts' names, as a data plane's nodes give them.")],
    directory: Directory = None,
) -> None:
    """Start an sshd on loopback for each name, and an Ansible worker that connects only to them."""
    for name in names:
        if not re.fullmatch(r"[a-z0-9][a-z0-9.-]{0,62}", name):
            raise BadInput(f"{name!r} is not a host name. Use lower-case letters, digits, hyphens and dots.")
    with _lab(directory) as lab:
        lab.require_running()
        started = SshHosts(lab)
        started.start(sorted(set(names)))
        lab.stop_worker(ANSIBLE_WORKER)
        started.start_worker()
    print(f"The hosts' files are in {started.root('NAME')}. Their key is in the Secret default/{KEY_SECRET}.")


def ledger(
    directory: Directory = None,
    probes: Annotated[bool, typer.Option(help="Include read-only probes and the handling of units.")] = False,
) -> None:
    """Print a JSON line for each command that ran on a node."""
    with _lab(directory) as lab:
        for run in lab.ledger(probes=probes):
            print(json.dumps({key: value for key, value in vars(run).items() if probes or key != "probe"}))


def fault(
    kind: Annotated[str, typer.Argument(help="fail, hang, slow, never-ready... Without one, lists them all.")] = "",
    directory: Directory = None,
    node: Annotated[str | None, typer.Option(help="Default: any node.")] = None,
    step: Annotated[str, typer.Option(help="Words of the command to strike, such as 'upgrade apply'.")] = "",
    count: Annotated[int, typer.Option(min=0, help="How often it strikes; 0 means until cleared.")] = 1,
    seconds: Annotated[float, typer.Option(min=0, help="How long it takes or lasts.")] = 0,
    output: Annotated[str, typer.Option(help="What the failing program says.")] = "",
    exit_code: Annotated[int, typer.Option(min=1, max=255)] = 1,
    status: Annotated[int, typer.Option(min=400, max=599, help="The HTTP status of an api-error.")] = 500,
    forbidden_for: Annotated[float, typer.Option(min=0, help="Seconds of 403 after an api-outage.")] = 0,
    clear: Annotated[bool, typer.Option("--clear", help="Clear faults instead: all, or a kind's or a node's.")] = False,
) -> None:
    """Inject a fault, or clear faults."""
    with _lab(directory) as lab:
        if clear:
            lab.clear_faults(kind or None, node)
        elif kind:
            how = {"output": output, "exit_code": exit_code, "status": status, "forbidden_for": forbidden_for}
            lab.fault(kind, node, step, count=count, seconds=seconds, **how)
        else:
            for name, meaning in sorted(lab.call("fault_kinds").items()):
                print(f"{name:20}{meaning}")


def down(directory: Directory = None) -> None:
    """End every process of the lab. Its logs and ledger stay."""
    with _lab(directory) as lab:
        lab.down()


COMMANDS = {command.__name__: command for command in (up, env, hosts, ledger, fault, down)}


def run_demo(
    keep: Annotated[bool, typer.Option("--keep", help="Leave the lab up afterwards.")] = False,
    directory: Annotated[Path | None, typer.Option("--dir", help="Default: demo, in Slipway's cache.")] = None,
) -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # So that the lab is taken down.
    path = (directory or cache_dir() / "demo").absolute()
    fleet = demo.FLEET
    say(
        "Starting a real Kubernetes control plane and Temporal on loopback, with simulated machines:",
        f"{fleet.control_planes} control planes and {fleet.workers} workers at {fleet.version}, and a shop of "
        f"{demo.REPLICAS} pods whose disruption budget needs {demo.NEEDED}.",
    )
    try:
        lab = demo.set_stage(path, keep=keep)
        try:
            _perform(lab)
        finally:
            _end_demo(lab, path, keep=keep)
    except (LabError, PermissionError, NotADirectoryError) as error:
        raise BadInput(str(error)) from None


def _end_demo(lab: Lab, path: Path, *, keep: bool) -> None:
    if keep:
        where = f"--dir {shlex.quote(str(path))}"
        say("", f"The lab is still up. Temporal UI: {lab.temporal_ui}")
        say(f'Use it:  eval "$(slipway lab env {where})"; slipway status {_DEMO}', f"End it:  slipway lab down {where}")
    else:
        lab.down()
        say("", "The lab is down again. To look around in it and in the Temporal UI, run: slipway demo --keep")


def _perform(lab: Lab) -> None:
    """Start and follow the upgrade as a user would. Exit 1 unless all that the demo claims comes true."""
    # From here on, nothing in the user's environment may point this process at another cluster or a proxy.
    own = environment(lab.env())
    os.environ.clear()
    os.environ.update(own)
    say("", f"$ slipway {' '.join(_UPGRADE)}")
    if (started := lab.slipway(*_UPGRADE)).exit_code:
        raise LabError(started.output)
    phase = asyncio.run(_follow(lab))
    checks = demo.verdict(lab)
    say("", "How often each command ran, from the ledger that the machines keep:", "")
    say(*table(demo.commands_by_node(lab)), "")
    say(*(f"{'ok    ' if check.holds else 'FAILED'}  {check.text}" for check in checks))
    if phase != Phase.SUCCEEDED or not all(check.holds for check in checks):
        raise typer.Exit(1)


async def _follow(lab: Lab) -> Phase | None:
    # These load the whole worker, which the commands of `lab` do without.
    from slipway_operator.starter.resources import named
    from slipway_operator.starter.views.progress import Follower, display_for

    display = display_for()
    async with named(Scope(), _DEMO, announce=False) as resource:
        workflow = quote(resource.ref.workflow_id, safe="")
        say(f"Temporal UI: {lab.temporal_ui}/namespaces/default/workflows/{workflow}", "")
        following = asyncio.create_task(Follower(resource, display).run())
        crash = asyncio.create_task(demo.crash_the_worker(lab, lambda text: display.note(f">>> {text}")))
        await asyncio.wait([following, crash], return_when=asyncio.FIRST_COMPLETED)
        if crash.done():
            crash.result()
        return await following
