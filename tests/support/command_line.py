"""The `slipway` command with every subcommand loaded."""

import typer

from slipway_operator.starter.main import build, load


def whole_command_line():
    program = typer.main.get_command(build())
    program.commands = {name: load(name) for name in program.commands}
    return program
