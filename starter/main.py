"""The entry point. Exit 0 on success, 1 when the operation failed, 2 on bad input."""

import gc
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.commands import (
    agent,
    demo,
    fleet,
    kubeadm,
    lab,
    operate,
    read,
    reboot,
    recovery,
    start,
    steer,
    worker,
)

_COMMANDS = (start, kubeadm, reboot, read, steer, recovery, fleet, operate, worker, agent)
_LAB_COMMANDS = (demo, lab)
"""The image has no lab."""
_JOBS = {
    "Start work": ("upgrade", "reboot", "renew-certs", "apply", "plan"),
    "Follow it": ("list", "status", "watch", "logs", "report"),
    "Steer it": ("pause", "resume", "approve", "retry", "skip", "set", "cancel", "delete"),
    "Check and repair a cluster": ("certs", "rollback"),
    "Work on many clusters": ("fleet",),
    "Look after Slipway": ("doctor", "uninstall", "crds", "rbac", "replay", "worker", "agent"),
    "Try it without a cluster": ("demo", "lab"),
}


class _ByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, names in _JOBS.items():
            commands = {name: self.commands[name] for name in names if name in self.commands}
            rows = [(name.ljust(width), each.get_short_help_str(formatter.width)) for name, each in commands.items()]
            if rows:
                with formatter.section(job):
                    formatter.write_dl(rows)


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
        cls=_ByJob,
        callback=_root,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for module in (*_COMMANDS, *(_LAB_COMMANDS if find_spec("slipway_operator.lab") else ())):
        module.register(app)
    return app


def _scope_last(argv: list[str]) -> list[str]:
    """kubectl takes these flags before the command as well, and so its users put them there."""
    early = 0
    while early < len(argv) and argv[early].partition("=")[0] in ("--kubeconfig", "--context", "--namespace", "-n"):
        early += 1 if "=" in argv[early] else 2
    return argv[early:] + argv[:early]


def main(argv: list[str] | None = None) -> None:
    gc.set_threshold(50_000)  # At the default, collecting takes a good part of the time that the imports do.
    name = "kubectl slipway" if Path(sys.argv[0]).name == "kubectl-slipway" else "slipway"
    try:
        build()(_scope_last(sys.argv[1:] if argv is None else argv), prog_name=name)
    except BadInput as error:
        from slipway_operator.starter.views.text import warn

        warn(f"error: {error}")
        sys.exit(2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
