"""What the command offers before it reaches any cluster."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from slipway_operator.activities.kubeadm.options import KubeadmOptions
from slipway_operator.core.policy import ControlAnnotations, Policy
from slipway_operator.lab.processes import environment
from slipway_operator.starter import flags
from slipway_operator.starter.main import build

COMMANDS = typer.main.get_command(build()).commands
MANUAL = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
HELP = """
import sys
from slipway_operator.starter.main import main
try:
    main(sys.argv[1:])
finally:
    print(*sys.modules, file=sys.stderr)
"""


def flags_of(command):
    return {flag for parameter in COMMANDS[command].params for flag in (*parameter.opts, *parameter.secondary_opts)}


def spelt(fields):
    return {f"--{name.replace('_', '-')}" for name in fields}


def test_help_imports_nothing_slow():
    done = subprocess.run([sys.executable, "-c", HELP, "--help"], env=environment(), capture_output=True, text=True)
    assert set(re.findall(r"^  ([a-z][a-z-]+)  ", done.stdout, re.MULTILINE)) == set(COMMANDS)
    assert re.search(r"^Start work:\n  upgrade ", done.stdout, re.MULTILINE)
    loaded = {name.partition(".")[0] for name in done.stderr.split()}
    assert "typer" in loaded
    assert not loaded & {"aiohttp", "asyncio", "lab", "pydantic", "rich", "structlog", "temporalio", "yaml"}


def test_every_option_of_a_rollout_has_its_flag():
    for command in ("apply", "plan", "upgrade", "renew-certs"):
        assert spelt(Policy.model_fields) <= flags_of(command)
    internal = ("purpose", "taking_snapshot", "restored")
    assert spelt(KubeadmOptions.model_fields.keys() - {*ControlAnnotations.model_fields, *internal}) <= flags_of(
        "upgrade"
    )
    assert flags.PLANNED.keys() == Policy.PLANNED
    assert flags.PACING.keys() == Policy.model_fields.keys() - Policy.PLANNED


def test_flags_become_annotations_that_read_back_as_given():
    windows = ["Sat,Sun 01:00-05:00", "Mon-Fri 22:00-04:00"]
    given = {"window": windows, "exclude": ["a,b", "c"], "drain_force": True, "soft_taint": False, "canary": "10%"}
    options = KubeadmOptions.of({"metadata": {"annotations": flags.as_annotations(**given)}})
    assert {name: getattr(options, name) for name in given} == given | {"exclude": ["a", "b", "c"]}


def test_the_manual_names_only_flags_that_exist():
    everywhere = set().union(*map(flags_of, COMMANDS), {"--help", "--install-completion", "--show-completion"})
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", MANUAL)) <= everywhere


def test_the_shell_completes_commands_and_flags(cli):
    def completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": len(line.split()) - 1}
        return cli()(_SLIPWAY_COMPLETE="complete_bash", **words).stdout.split()

    assert completions("slipway ren") == ["renew-certs"]
    assert completions("slipway upgrade --max-un") == ["--max-unavailable"]


def test_as_a_kubectl_plugin_it_says_so(cli, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bin/kubectl-slipway"])
    assert cli()("status", "--help").stdout.startswith("Usage: kubectl slipway status")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["upgrade", "--to", "latest"], "--to: 'latest' is not a version"),
        (["upgrade", "--to", "1.34.3", "--dry-run", "--controlled"], "Choose one"),
        (["reboot", "-o", "json"], "Add --plan"),
        (["rollback", "--node", "a"], "or the kubelet's version with --to"),
        (["rollback", "up"], "either --node or --selector"),
        (["plan"], "Give either -f FILE"),
        (["set", "up"], "Say what to change"),
        (["set", "up", "--canary", "1"], "No such option"),
        (["report", "up", "-o", "json"], "a report is HTML"),
        (["crds", "--apis", "kubadm"], "Did you mean kubeadm?"),
        (["list"], "No kubeconfig at"),
    ],
)
def test_bad_arguments_exit_2_with_the_fix(cli, args, words):
    assert words in cli()(*args, code=2).stderr
