"""Reads manifests as kubectl would: YAML or JSON, many documents, Lists, folders and standard input."""

import codecs
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import yaml

from slipway_operator.core.documents import MOST_BYTES, Budget, TooBig
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json
from slipway_operator.core.text import first_line

_SUFFIXES = (".yaml", ".yml", ".json")
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))
_SLIPS = {
    r"(?m)^```": "Remove the ``` lines around it.",
    "\xa0": "It holds a no-break space, as text copied from a web page may. Use plain spaces.",
    r'\A\s*(//|\{\s*")': "JSON allows no comments, and needs every comma and bracket.",
    r"(?m)^ *\t": "Indent with spaces, not tabs.",
}
_MOST_FILES = 2000
_NOT_BLANK = re.compile(r"\S")
_TAG = "tag:yaml.org,2002:"


class Document(NamedTuple):
    origin: str
    """Its file and its number there, for error messages. Empty for a document that a command built."""
    body: Json


class _Loader(yaml.CSafeLoader):
    """Yields only what JSON can hold, and refuses a repeated key rather than letting the last one win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"{key.value} appears twice; remove one, or put --- between documents"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = _TAG + "str"
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> object:
        """PyYAML alone reads 22:30 as a number in base 60."""
        if ":" in node.value:
            return node.value
        return self.construct_yaml_int(node) if node.tag == _TAG + "int" else self.construct_yaml_float(node)


for _name in ("int", "float"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_number)
for _name in ("timestamp", "value"):
    _Loader.add_constructor(_TAG + _name, lambda _, node: node.value)


def read_manifests(sources: Sequence[str]) -> list[Document]:
    documents = parse(_read(sources))
    if not documents:
        raise BadInput(f"{', '.join(sources)} holds no resource.")
    return documents


def _read(sources: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    left = MOST_BYTES

    def take(name: str, file: BinaryIO) -> tuple[str, bytes]:
        nonlocal left
        data = file.read(left + 1)
        left -= len(data)
        if left < 0:
            raise BadInput(f"{name}: the input passes the limit of {MOST_BYTES >> 20} MiB. Apply it in parts.")
        return name, data

    for source in sources:
        try:
            if source == "-":
                yield take("standard input", sys.stdin.buffer)
                continue
            for path in _files(Path(source)):
                with path.open("rb") as file:
                    yield take(str(path), file)
        except OSError as error:
            raise BadInput(f"Cannot read {error.filename or source}: {error.strerror}.") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = list(islice((each for each in path.iterdir() if each.suffix in _SUFFIXES), _MOST_FILES + 1))
    if len(files) > _MOST_FILES:
        raise BadInput(f"{path}: the folder passes the limit of {_MOST_FILES:,} manifests. Apply it in parts.")
    return sorted(files)


def parse(files: Iterable[tuple[str, bytes]]) -> list[Document]:
    """Building YAML is the slow part, so none is built until all of the input is known to be within the limits."""
    budget = Budget()
    measured = []
    for name, data in list(files):
        text = _decoded(data, name)
        with _explained(name, text):
            measured.append((name, text, _values(text, budget)))
    documents = []
    for name, text, values in measured:
        with _explained(name, text):
            bodies = list(_flatten(json.loads(json.dumps(list(values), allow_nan=False))))
        for number, body in enumerate(bodies, 1):
            origin = f"{name}, document {number}" if len(bodies) > 1 else name
            if not isinstance(body, dict):
                raise BadInput(f"{origin}: should be a mapping with apiVersion, kind, metadata and spec.")
            documents.append(Document(origin, body))
    return documents


def _decoded(data: bytes, name: str) -> str:
    try:
        text = data.decode(next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    # Files that were joined with cat keep a byte order mark each.
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


@contextmanager
def _explained(name: str, text: str) -> Iterator[None]:
    try:
        yield
    except TooBig as error:
        raise BadInput(f"{name}: not a valid manifest: {error}. Simplify it, or apply it in parts.") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = next((f" {fix}" for sign, fix in _SLIPS.items() if re.search(sign, text)), "")
        raise BadInput(f"{name}{place}: not valid YAML or JSON: {error.problem}.{advice}") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise BadInput(f"{name}: not a valid manifest: {first_line(str(error))}.") from None


def _values(text: str, budget: Budget) -> Iterable[object]:
    """JSON is tried first: it may be indented with tabs, or be several values in a row, and YAML takes neither."""
    if re.match(r"\s*[\[{]", text):
        trial = replace(budget)
        trial.spend_on_json(text)
        with suppress(json.JSONDecodeError):
            values = list(_json_values(text))
            budget.characters = trial.characters
            budget.values = trial.values
            return values
    budget.spend_on_yaml(text)
    return yaml.load_all(text, _Loader)


def _json_values(text: str) -> Iterator[object]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    end = 0
    while start := _NOT_BLANK.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield value


def _without_repeats(pairs: list[tuple[str, object]]) -> Json:
    mapping: Json = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key} appears twice; remove one")
        mapping[key] = value
    return mapping


def _flatten(value: object) -> Iterator[object]:
    if isinstance(value, dict) and str(value.get("kind")).endswith("List") and "items" in value:
        yield from _flatten(value["items"])
    elif isinstance(value, list):
        for item in value:
            yield from _flatten(item)
    elif value is not None and value != {}:
        yield value
