"""What can be checked of the manual without a cluster."""

import re
import shlex

import pytest
import typer

from tests.docs.pages import PAGES, lines_of
from tests.support.command_line import whole_command_line

each_page = pytest.mark.parametrize("page", PAGES)


@each_page
def test_every_slipway_command_line_parses(page):
    program = whole_command_line()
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
