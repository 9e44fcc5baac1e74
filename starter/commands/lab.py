"""`slipway lab`: a real control plane and Temporal on loopback, with simulated machines."""

import json
import re
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slipway_operator.core.errors import BadInput

if TYPE_CHECKING:
    from slipway_operator.lab.handle import Lab

Directory = Annotated[
    Path | None,
    typer.Option("--dir", envvar="SLIPWAY_LAB_DIR", help="The lab's directory. Default: lab, in Slipway's cache."),
]


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Run a local cluster with simulated machines.", no_args_is_help=True, rich_markup_mode=None
    )
    for command in (up, env, hosts, ledger, fault, down):
        group.command()(command)
    app.add_typer(group, name="lab")


@contextmanager
def _lab(directory: Path | None, *, existing: bool = True) -> Iterator["Lab"]:
    from slipway_operator.lab.errors import LabError
    from slipway_operator.lab.handle import Lab
    from slipway_operator.lab.install import cache_dir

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
    from slipway_operator.core.model import parse
    from slipway_operator.lab.settings import Fleet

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
    from slipway_operator.lab.ssh_hosts import ANSIBLE_WORKER, KEY_SECRET, SshHosts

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
