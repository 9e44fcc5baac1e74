"""Text for the Temporal UI, which reads a workflow's details as Markdown."""

import re
from itertools import groupby

from slipway_operator.core.text import printable

_MEANINGFUL = re.compile(r"[\\`*_\[\]<>#|~&]|(?<=\w)[:.](?=//|\w)|^[-+=]|(?<=^\d)[.)]")
_COMMAND = re.compile(r"(?<=: )(?=(?:slipway|kubectl|helm) )")


def as_markdown(headline: str, text: str) -> str:
    """Nothing is wrapped, so commands can be pasted, and nothing that a node printed is read as markup.

    Indented lines and commands go in code blocks. The rest is escaped, so that the browser can fold it.
    """
    lines = [part for line in printable(text).splitlines() for part in _parts(line)]
    blocks = [f"**{_escaped(headline)}**"]
    for is_code, group in groupby(lines, key=lambda line: line.startswith("  ")):
        shown = [f"  {line}" if is_code else _escaped(line) for line in group if line.strip()]
        blocks.append(("\n" if is_code else "  \n").join(shown))
    return "\n\n".join(filter(None, blocks))


def _parts(line: str) -> list[str]:
    prose, *command = _COMMAND.split(line, maxsplit=1)
    return [prose, *(f"  {each}" for each in command)]


def _escaped(text: str) -> str:
    return _MEANINGFUL.sub(r"\\\g<0>", text.strip())
