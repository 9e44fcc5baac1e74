"""`ansibleVars`: YAML inside a string, read by the rules of YAML 1.2, as upstream reads it."""

import re
from typing import Any

import yaml

from slipway_operator.core.documents import DEEPEST, Budget, TooBig
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json

_MOST_VALUES = 50_000
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Under YAML 1.1, the MAC address 52:54:00:12:34:56 would be a number in base 60, and `no` would be false."""

    yaml_implicit_resolvers = {}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        if node.tag.startswith("!"):
            raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not supported", problem_mark=node.start_mark)
        return super().construct_object(node, deep)


for _type, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0[0-7]*|[1-9][0-9_]*|0x[0-9a-fA-F]+)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _type, re.compile(rf"(?:{_pattern})\Z"), None)


# Text that Go's YAML would read as something else, and Python's would not.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+]?(0o[0-7_]+|(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?)")
_UNFIT_FOR_A_BLOCK = re.compile(r"\A(?=\s).*\n|[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    """Lays YAML out as upstream's library does, so that taking over rewrites no inventory."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        self.indents.append(self.indent)
        if self.indent is None:
            self.indent = 0
        else:
            self.indent += 2 if self.sequence_context else self.best_indent - self.indent % self.best_indent

    def represent_text(self, text: str) -> yaml.ScalarNode:
        tag = self.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
        if tag != _TAG + "str" or _AMBIGUOUS.fullmatch(text) or _UNFIT_FOR_A_BLOCK.search(text):
            return self.represent_scalar(_TAG + "str", text, '"')
        return self.represent_scalar(tag, text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def in_order(value: Any) -> Any:
    """With every mapping sorted as upstream's are: signs, then numbers by their value, then letters."""

    def rank(key: object) -> list[tuple[int, int]]:
        parts = re.findall(r"[0-9]+|.", str(key), re.DOTALL)
        return [(1, int(p)) if p.isascii() and p.isdigit() else (2 if p.isalpha() else 0, ord(p)) for p in parts]

    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value, key=rank)}
    return [in_order(each) for each in value] if isinstance(value, list) else value


def read_variables(text: str, field: str) -> Json:
    try:
        Budget(characters=2**20, values=_MOST_VALUES).spend_on_yaml(text)
        variables = yaml.load(text, _Loader)
        to_yaml(variables)
    except TooBig:
        raise BadInput(
            f"{field}: with its aliases expanded it passes 1 MiB, {_MOST_VALUES:,} values or {DEEPEST} levels. "
            "Shorten it, or look for a circular alias."
        ) from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        line = min(error.problem_mark.line, text.count("\n")) + 1 if error.problem_mark else 1
        raise BadInput(f"{field}: line {line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise BadInput(f"{field}: is not valid YAML. Look for a control character.") from None
    if variables is not None and not (isinstance(variables, dict) and all(isinstance(k, str) for k in variables)):
        raise BadInput(f"{field}: should be a mapping of names to values, such as `timezone: UTC`.")
    return variables or {}


def to_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, indent=4, width=1 << 30, allow_unicode=True, sort_keys=False)
