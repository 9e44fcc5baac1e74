"""What can be checked of the manual without a cluster."""

import re
import shlex

import pytest
import typer

from deploy import reference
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
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def anchors_of(file):
    headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_generated_pages_are_current():
    for name, text in reference.pages().items():
        assert (reference.FOLDER / name).read_text() == text, "run: python -m deploy.generate"


def test_the_index_names_every_page_of_the_reference():
    linked = set(re.findall(r"\]\(([\w-]+\.md)\)", (reference.FOLDER / "README.md").read_text()))
    assert linked == {file.name for file in reference.FOLDER.glob("*.md")} - {"README.md"}
