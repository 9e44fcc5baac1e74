"""Limits on YAML and JSON that others wrote, checked before anything is built from it."""

import re
from dataclasses import dataclass

import yaml

MOST_BYTES = 8 * 2**20
MOST_VALUES = 250_000
DEEPEST = 100

_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|[^\s"\[\]{},:]++')


class TooBig(ValueError):
    """The message names the limit."""


@dataclass
class Budget:
    """What is left for some documents together. A key is a value too, and an alias costs what it stands for."""

    characters: int = MOST_BYTES
    values: int = MOST_VALUES

    def spend_on_json(self, text: str) -> None:
        self._spend(len(text), 0)
        depth = 0
        for token in _JSON_TOKEN.finditer(text):
            first = text[token.start()]
            if first in "]}" and depth:
                depth -= 1
            else:
                depth += first in "[{"
                self._spend(0, 1, depth)

    def spend_on_yaml(self, text: str | bytes) -> None:
        """Raises yaml.YAMLError if it is not YAML."""
        anchored: dict[str | None, _Node] = {}
        parents = [_Node()]
        for event in yaml.parse(text, yaml.CSafeLoader):
            if isinstance(event, yaml.CollectionEndEvent):
                node = parents.pop()
                node.closed = True
            elif isinstance(event, yaml.AliasEvent):
                node = anchored.get(event.anchor, _Node(closed=True))
                if not node.closed:
                    raise TooBig(f"the alias *{event.anchor} contains itself")
                self._spend(node.characters, node.values, len(parents) - 1 + node.height)
            elif isinstance(event, yaml.ScalarEvent):
                node = anchored[event.anchor] = _Node(len(event.value), closed=True)
                self._spend(node.characters, 1)
            elif isinstance(event, yaml.CollectionStartEvent):
                self._spend(0, 1, len(parents))
                anchored[event.anchor] = _Node(height=1)
                parents.append(anchored[event.anchor])
                continue
            else:
                self._spend(0, 1)  # Empty documents take time too.
                continue
            parents[-1].add(node)

    def _spend(self, characters: int, values: int, depth: int = 0) -> None:
        self.characters -= characters
        self.values -= values
        if depth > DEEPEST:
            raise TooBig(f"it nests deeper than the limit of {DEEPEST} levels")
        if self.values < 0:
            raise TooBig(f"with any aliases expanded, the input passes the limit of {MOST_VALUES:,} values")
        if self.characters < 0:
            raise TooBig(f"with any aliases expanded, the input passes the limit of {MOST_BYTES >> 20} MiB")


@dataclass(slots=True)
class _Node:
    characters: int = 0
    values: int = 1
    height: int = 0
    closed: bool = False

    def add(self, child: "_Node") -> None:
        self.characters += child.characters
        self.values += child.values
        self.height = max(self.height, child.height + 1)
