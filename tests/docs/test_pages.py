"""What can be checked of the manual without a cluster."""

import re
import shlex

import pytest
import typer.main

from slipway_operator.starter.main import build
from tests.docs.pages import PAGES, lines_of

each_page = pytest.mark.parametrize("page", PAGES)


@each_page
def test_every_slipway_command_line_parses(page):
    program = typer.main.get_command(build())
    for line in lines_of(page):
        if match := re.match(r"\s*(?:sudo )?slipway (.*?)(?: \|.*| >.*| &.*)?$", line):
            command, words = program, shlex.split(match[1], comments=True)
            while words and words[0] in getattr(command, "commands", {}):
                command = command.commands[words.pop(0)]
            assert command is not program or words[0].startswith("--"), line
            command.make_parser(typer.Context(command)).parse_args(words)


@each_page
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page].read_text()):
        assert (PAGES[page].parent / target).exists(), target
