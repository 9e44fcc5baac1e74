"""What the command offers before it reaches any cluster."""

import re
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest

from slipway_operator.activities.kubeadm.models import KubeadmOptions
from slipway_operator.core.policy import ControlAnnotations, Policy, Topic
from slipway_operator.lab.processes import environment
from slipway_operator.starter import flags
from slipway_operator.starter.resources import served_kinds
from tests.support.command_line import whole_command_line

COMMANDS = whole_command_line().commands
MANUAL = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text()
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


def help_of(*args):
    """What it printed, and the top-level packages that it imported."""
    argv = [sys.executable, "-c", HELP, *args, "--help"]
    done = subprocess.run(argv, env=environment(), capture_output=True, text=True, check=True)
    return done.stdout, {name.partition(".")[0] for name in done.stderr.split()}


def test_help_imports_nothing_slow():
    text, loaded = help_of()
    assert set(re.findall(r"^  ([a-z][a-z-]+)  ", text, re.MULTILINE)) == set(COMMANDS)
    assert re.search(r"^Start work:\n  upgrade ", text, re.MULTILINE)
    assert "typer" in loaded
    assert not loaded & {"aiohttp", "asyncio", "pydantic", "rich", "structlog", "temporalio", "yaml"}


@pytest.mark.parametrize(("command", "flag"), [("upgrade", "--drain-once"), ("agent", "--host-root")])
def test_the_longest_help_and_the_agent_load_no_worker(command, flag):
    text, loaded = help_of(command)
    assert flag in text
    assert not loaded & {"aiohttp", "temporalio", "urllib3"}  # Either client of kubernetes would load one of these.


def test_without_the_lab_it_offers_neither_lab_nor_demo():
    script = f"import sys; sys.modules['slipway_operator.lab'] = None{HELP}"
    done = subprocess.run([sys.executable, "-c", script, "--help"], env=environment(), capture_output=True, text=True)
    assert set(re.findall(r"^  ([a-z][a-z-]+)  ", done.stdout, re.MULTILINE)) == set(COMMANDS) - {"demo", "lab"}


def test_ctrl_c_while_a_command_starts_prints_no_traceback():
    script = f"import signal, typer; typer.main.get_command = lambda _: signal.raise_signal(signal.SIGINT){HELP}"
    done = subprocess.run([sys.executable, "-c", script, "list"], env=environment(), capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)


def test_every_option_of_a_rollout_has_its_flag():
    for command in ("apply", "plan", "upgrade", "renew-certs"):
        assert spelt(Policy.model_fields) <= flags_of(command)
    internal = ("purpose", "taking_snapshot", "restored", "package_pins")
    assert spelt(KubeadmOptions.model_fields.keys() - {*ControlAnnotations.model_fields, *internal}) <= flags_of(
        "upgrade"
    )


@pytest.mark.parametrize("served", [each for each in served_kinds() if each.rollout], ids=lambda each: each.kind.name)
def test_set_takes_every_option_that_the_plan_does_not_freeze(served):
    model = served.rollout.options_model
    not_options = {*ControlAnnotations.model_fields, "taking_snapshot", "restored"}
    assert spelt(model.model_fields.keys() - not_options) - flags_of("set") == spelt(model.PLANNED)


@pytest.mark.parametrize("command", [name for name in COMMANDS if len(COMMANDS[name].params) > 16])
def test_a_long_help_lists_each_flag_once_under_a_heading_with_few_others(cli, command):
    sections = re.split(r"^(\w[\w ]+):\n", cli()(command, "--help").stdout, flags=re.MULTILINE)
    listed = {
        heading: re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.MULTILINE)
        for heading, text in zip(sections[1::2], sections[2::2], strict=True)
    }
    options = [each for each in COMMANDS[command].params if each.param_type_name == "option"]
    assert sorted(chain(*listed.values())) == sorted(["--help", *(max(each.opts, key=len) for each in options)])
    assert max(map(len, listed.values())) <= 12
    assert "--kubeconfig" in listed[Topic.CLUSTER]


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
        (["rollback", "up"], "one of --node, --selector and --control-plane"),
        (["plan"], "Give either -f FILE"),
        (["set", "up"], "Say what to change"),
        (["set", "up", "--canary", "1"], "No such option"),
        (["report", "up", "-o", "json"], "a report is HTML"),
        (["crds", "--apis", "kubadm"], "Did you mean kubeadm?"),
        (["list"], "No kubeconfig at"),
        (["agent"], "needs --node and --owner"),
        (["agent", "perform", "--action=a", "--step=s", "--arguments={"], "--arguments: not JSON"),
        (["fleet", "add", "dev", "--context", "dev", "--window", "soon"], "--window: "),
    ],
)
def test_bad_arguments_exit_2_with_the_fix(cli, args, words):
    assert words in cli()(*args, code=2).stderr
