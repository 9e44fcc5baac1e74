"""The entry point. Exit 0 on success, 1 when the operation failed, 2 on bad input."""

import gc
import io
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from slipway_operator.core.errors import BadInput
from slipway_operator.kube.quick_import import defer_unused_imports

# For each command: the module and the function (or the dict of subcommands) behind it, and its help.
# A module is imported only when one of its commands is named, so that `slipway --help` is quick.
_JOBS = {
    "Start work": {
        "upgrade": ("start.upgrade", "Upgrade a kubeadm cluster."),
        "reboot": ("start.reboot", "Reboot nodes, one at a time unless told otherwise."),
        "renew-certs": ("start.renew_certs", "Renew the control planes' certificates."),
        "reconfigure": ("reconfigure.reconfigure", "Change how the control plane, kubelets or kube-proxy are set up."),
        "apply": ("start.apply", "Check, plan and start the resources in a file."),
        "plan": ("start.plan", "Show what a file would do, and change nothing. Exit 1 if something will block it."),
        "mirror": ("mirror.mirror", "List all that a site without the internet must hold for an upgrade."),
    },
    "Follow it": {
        "list": ("read.list_resources", "List resources, oldest first. Without -n, those of every namespace."),
        "status": ("read.status", "Show how a resource and its nodes stand."),
        "watch": (
            "read.watch",
            "Show progress until it ends. Exit 1 if it fails, is cancelled or deleted, or ignores an edit.",
        ),
        "logs": (
            "read.logs",
            "Show each step that ran on the nodes, with its output. A resource without any shows its Events.",
        ),
        "report": ("read.report", "Write one HTML page with a timeline of the nodes."),
    },
    "Steer it": {
        "pause": ("steer.pause", "Stop after the steps in hand."),
        "resume": ("steer.resume", "Go on after a pause."),
        "approve": ("steer.approve", "Let through what is waiting for approval."),
        "retry": ("steer.retry", "Run what failed once more."),
        "skip": ("steer.skip", "Pass over the step that failed."),
        "set": ("steer.set_options", "Change a rollout's options while it runs. An empty value restores the default."),
        "cancel": ("steer.cancel", "End it for good, and uncordon and unlock its nodes."),
        "delete": ("steer.delete", "Delete it with its records, and wait until its nodes are released."),
    },
    "Check and repair a cluster": {
        "certs": ("recover.certs", "Show when the control planes' certificates expire."),
        "rollback": ("recover.rollback", "Put back the kubelets, or the control plane, from before an upgrade."),
    },
    "Work on many clusters": {"fleet": ("fleet.COMMANDS", "Manage the clusters that a FleetRollout can reach.")},
    "Look after Slipway": {
        "doctor": ("doctor.doctor", "Check the installation, and say how to fix it. Exit 1 if a check fails."),
        "uninstall": ("operate.uninstall", "Remove what commands installed on a cluster without a worker."),
        "crds": ("operate.crds", "Print Slipway's CRDs, or install them."),
        "rbac": ("operate.rbac", "Print Slipway's namespace, accounts, roles and admission policies."),
        "replay": ("replay.check_histories", "Check that this version can take over workflows. Exit 1 if it cannot."),
        "worker": (
            "operate.worker",
            "Run the Temporal worker and the watcher. Each option is also a variable, such as SLIPWAY_AGENT_IMAGE.",
        ),
        "agent": ("main.agent", "Run one node's tasks."),
    },
}
if find_spec("slipway_operator.lab"):  # The image has no lab.
    _JOBS["Try it without a cluster"] = {
        "demo": ("lab.run_demo", "Watch an upgrade survive a crash, in a local lab."),
        "lab": ("lab.COMMANDS", "Run a local cluster with simulated machines."),
    }
_COMMANDS = {name: entry for commands in _JOBS.values() for name, entry in commands.items()}


def load(name: str) -> Any:
    """Import a command, with its flags and subcommands."""
    place, meaning = _COMMANDS[name]
    module, _, attribute = place.partition(".")
    found = getattr(import_module(f"slipway_operator.starter.{module}"), attribute)
    app = typer.Typer(name=name, add_completion=False, rich_markup_mode=None)
    if found is agent:
        unparsed = {"ignore_unknown_options": True, "allow_extra_args": True}
        app.command(name, add_help_option=False, context_settings=unparsed)(agent)
        return typer.main.get_command(app)

    from slipway_operator.starter.flags import WithHeadings, for_typer

    if isinstance(found, dict):
        app.callback(help=meaning, no_args_is_help=True)(lambda: None)
        for subcommand, function in found.items():
            app.command(subcommand, cls=WithHeadings)(for_typer(function))
    else:
        app.command(name, cls=WithHeadings, help=meaning)(for_typer(found))
    return typer.main.get_command(app)


class _OnDemand(TyperGroup):
    """It holds only the commands' names and help, until one of them is chosen."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, _, rest = super().resolve_command(ctx, args)
        return name, load(name) if name else None, rest

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, names in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].get_short_help_str(formatter.width)) for name in names]
                )


def agent(invocation: typer.Context) -> None:
    """The agent parses its own arguments, as in its bundle. Only this installation can lend it a kubeconfig."""
    from slipway_operator.agent.main import SILENCE
    from slipway_operator.agent.main import main as run_agent

    @asynccontextmanager
    async def connect(kubeconfig: str | None) -> AsyncIterator[Any]:
        from slipway_operator.kube.client import Kube
        from slipway_operator.kube.credentials import from_environment

        async with Kube(from_environment(kubeconfig), silence=SILENCE) as kube:
            await kube.credentials.current()
            yield kube

    raise typer.Exit(run_agent(invocation.args, connect))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"slipway {version('slipway-operator')}")
        except PackageNotFoundError:
            print("slipway, from a checkout that is not installed")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Upgrade and reconfigure Kubernetes nodes as durable Temporal workflows."""


def build() -> typer.Typer:
    app = typer.Typer(
        name="slipway",
        cls=_OnDemand,
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, (_, meaning) in _COMMANDS.items():
        app.command(name, help=meaning)(lambda: None)
    return app


def _scope_last(argv: list[str]) -> list[str]:
    """kubectl takes these flags before the command as well, and so its users put them there."""
    early = 0
    while early < len(argv) and argv[early].partition("=")[0] in ("--kubeconfig", "--context", "--namespace", "-n"):
        early += 1 if "=" in argv[early] else 2
    return argv[early:] + argv[:early]


def main(argv: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # At the default, collecting takes a good part of the time that the imports do.
    if isinstance(sys.stdout, io.TextIOWrapper):  # People's own words may be in any script, whatever the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    name = "kubectl slipway" if Path(sys.argv[0]).name == "kubectl-slipway" else "slipway"
    try:
        defer_unused_imports()
        build()(_scope_last(sys.argv[1:] if argv is None else argv), prog_name=name)
    except BadInput as error:
        from slipway_operator.starter.views.text import warn

        warn(f"error: {error}")
        sys.exit(2)
    except KeyboardInterrupt:  # Typer does the same, but only once it has built the commands.
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
