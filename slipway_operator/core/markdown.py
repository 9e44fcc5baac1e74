"""Text for the Temporal UI, which reads a workflow's details as Markdown, and curls quotes and joins dashes."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby

from slipway_operator.core.text import printable

_MEANINGFUL = re.compile(
    r"[\\`*_\[\]<>#|~&$]|(?<=\w)[:.](?=//|\w)|^[-+=]|(?<=^\d)[.)]|-(?=-)|(?<=-)-|\.(?=\.)|\((?=\w+\))"
)
_VERBATIM = re.compile(r"""`([^`]+)`|((?<!\w)(?:"[^"`]*"|'[^'`]*')(?!\w)|[^\s`]*(?:"|\d/\d)[^\s`]*)""")
"""What is in backticks, and what no escape can keep from being set as prose: quotes and fractions."""
_FAILED_COMMAND = re.compile(r"(.*?)`(.+)` (exited with .*)")
_ADVISED_COMMAND = re.compile(r"(.*?:) ((?:slipway|kubectl|helm) .*)()")


def as_markdown(headline: str, text: str, links: Mapping[str, str]) -> str:
    """Commands can be pasted, and nothing that a node printed is read as markup. `links` has each label's target.

    Indented lines and commands go in code blocks. The rest is escaped, so that the browser can fold it.
    """
    lines = [part for line in printable(text).splitlines() for part in _parts(line)]
    blocks = [f"**{_prose(headline)}**"]
    for is_code, group in groupby(lines, key=lambda line: line.startswith("  ")):
        shown = [f"  {line}" if is_code else _prose(line) for line in group if line.strip()]
        blocks.append("\n".join(shown))
    blocks.append("\n".join(f"[{_prose(label)}]({target})" for label, target in links.items()))
    return "\n\n".join(filter(None, blocks))


def _parts(line: str) -> Iterator[str]:
    found = not line.startswith("  ") and (_FAILED_COMMAND.fullmatch(line) or _ADVISED_COMMAND.fullmatch(line))
    yield from filter(None, (found[1], f"  {found[2]}", found[3])) if found else [line]


def _prose(text: str) -> str:
    """Splitting gives prose, and then the two groups of which one has matched, in turn."""
    pieces = _VERBATIM.split(text.strip())
    return "".join(
        f"`{piece}`" if index % 3 else _MEANINGFUL.sub(r"\\\g<0>", piece) for index, piece in enumerate(pieces) if piece
    )
