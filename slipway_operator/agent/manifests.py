"""Changing one value in a static pod's manifest, and keeping its comments and its layout."""

import json
from collections.abc import Sequence
from typing import Any

import yaml

Path = Sequence[str | int]


def with_value(text: str, path: Path, value: str) -> str:
    """Mappings that are missing on the way are made. JSON stays JSON."""
    edited, wanted = _spliced(text, path, value), _set(yaml.safe_load(text), path, value)
    # An alias shares its text with another field, and then only a rewrite can change the one without the other.
    return edited if _loaded(edited) == wanted else yaml.safe_dump(wanted, sort_keys=False, width=1 << 20)


def _spliced(text: str, path: Path, value: str) -> str:
    node: Any = yaml.compose(text, yaml.SafeLoader)
    rest = list(path)
    while rest and (child := _child(node, rest[0])):
        node, rest = child, rest[1:]
    new = json.dumps(_set(None, rest, value))
    if not isinstance(node, yaml.MappingNode) or not node.value:
        start, end = int(node.start_mark.index), int(node.end_mark.index)
        return text[:start] + " " * (start == end) + new + text[end:]
    first: yaml.Mark = node.value[0][0].start_mark
    line_end = "\r\n" if "\r\n" in text else "\n"
    gap = ", " if node.flow_style else line_end + " " * first.column
    return text[: first.index] + new[1:-1] + gap + text[first.index :]


def _child(node: Any, key: str | int) -> Any:
    if isinstance(node, yaml.MappingNode):
        return next((value for name, value in node.value if name.value == key), None)
    return node.value[key] if isinstance(node, yaml.SequenceNode) else None


def _set(document: Any, path: Path, value: str) -> Any:
    if not path:
        return value
    key, *rest = path
    if isinstance(key, int):
        return [_set(each, rest, value) if index == key else each for index, each in enumerate(document)]
    return (document or {}) | {key: _set((document or {}).get(key), rest, value)}


def _loaded(text: str) -> object:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None
