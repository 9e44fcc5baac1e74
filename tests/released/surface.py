"""Every name that a user's program or stored data may rely on. Print today's with `python -m tests.released.surface`.

Names are filed under what they belong to on the wire, never under a Python name, since those are free to change.
"""

import ast
import importlib
import inspect
import re
from collections import defaultdict
from pathlib import Path

import yaml
from pydantic import BaseModel, TypeAdapter
from temporalio import workflow

import slipway_operator
from slipway_operator.agent.journal import Entry
from slipway_operator.agent.main import command_line as agent_command_line
from slipway_operator.core.node_task import Action
from slipway_operator.core.plan import Plan
from slipway_operator.core.policy import Options
from slipway_operator.core.progress import NodeProgress
from slipway_operator.core.status import Summary
from slipway_operator.worker import install
from slipway_operator.worker.registry import all_apis, workflows_of
from slipway_operator.worker.settings import Settings
from slipway_operator.workflows import search
from tests.support.command_line import whole_command_line

ROOT = Path(__file__).parents[2]
_PRODUCT = ("activities", "agent", "core", "kube", "starter", "worker", "workflows")
_STORED = {"plan": Plan, "progress": NodeProgress, "status": Summary, "journal": Entry}
_KEY = re.compile(r"([a-z.]+\.)?slipway\.dev/(?!v1)[a-z-]*")


def surface():
    found = defaultdict(set)
    for part in (_keys, _temporal, _stored, _command_line, _settings, _library):
        for heading, names in part():
            found[heading].update(names)
    return found


def parse(text):
    """The inverse of what this module prints."""
    return {heading: set(names.split()) for heading, _, names in (line.partition(": ") for line in text.splitlines())}


def _keys():
    """The keys of annotations, labels, taints and finalizers, and the metrics."""
    strings = set()
    for file in (file for package in _PRODUCT for file in (ROOT / "slipway_operator" / package).rglob("[!_]*.py")):
        module = importlib.import_module(".".join(file.relative_to(ROOT).with_suffix("").parts))
        written = [node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)]
        strings |= {value for value in (*written, *vars(module).values()) if isinstance(value, str)}
    strings |= {str(field.alias) for model in _descendants(BaseModel) for field in model.model_fields.values()}
    options = {name for model in (Options, *_descendants(Options)) for name in model.model_fields}
    strings |= {f"slipway.dev/{name.replace('_', '-')}" for name in options}
    yield "annotations and labels", filter(_KEY.fullmatch, strings)
    yield "metrics", re.findall(r'"(slipway_\w+)"', (ROOT / "worker/monitoring.py").read_text())


def _temporal():
    """What people search Temporal by. What workflows call may change with each generation."""
    yield "workflows", (workflow._Definition.must_from_class(each).name for each in workflows_of(all_apis()))
    yield "search attributes", (key.name for key in search.KEYS)


def _stored():
    for name, model in _STORED.items():
        yield f"stored {name}", _fields(model)
    for action in _descendants(Action):
        if name := getattr(action, "name", None):
            yield "agent actions", [name]
            yield f"agent action {name} takes", _fields(action)
    yield "apis", (api.name for api in all_apis())
    for crd in install.crds():
        for version in crd["spec"]["versions"]:
            schema = version["schema"]["openAPIV3Schema"]
            yield f"resource {crd['metadata']['name']} {version['name']}", _paths(schema, {})


def _command_line():
    def walk(command, path):
        yield "commands", ["/".join(path)]
        flags = [flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-"]
        yield f"flags of {' '.join(path)}", flags
        yield "settings", (each.envvar for each in command.params if each.envvar)
        for name, child in getattr(command, "commands", {}).items():
            yield from walk(child, [*path, name])

    def walk_agent(parser, path):
        yield "commands", ["/".join(path)]
        for action in parser._actions:
            yield f"flags of {' '.join(path)}", set(action.option_strings) - {"-h", "--help"}
            for name, child in action.choices.items() if action.dest == "command" else ():
                yield from walk_agent(child, [*path, name])

    yield from walk(whole_command_line(), ["slipway"])
    yield from walk_agent(agent_command_line(), ["slipway", "agent"])


def _settings():
    for name, field in Settings.model_fields.items():
        yield "settings", getattr(field.validation_alias, "choices", [f"SLIPWAY_{name.upper()}"])

    def walk(values, path):
        for key, value in values.items():
            yield path + key
            yield from walk(value, f"{path}{key}.") if isinstance(value, dict) else ()

    yield "chart values", walk(yaml.safe_load((ROOT / "deploy/chart/values.yaml").read_text()), "")


def _library():
    yield "slipway_operator", slipway_operator.__all__
    for name in slipway_operator.__all__:
        cls = getattr(slipway_operator, name)
        ours = [base for base in cls.__mro__ if base.__module__.startswith("slipway_operator.")]
        members = {member for base in ours for member in (*vars(base), *inspect.get_annotations(base))}
        yield f"slipway_operator.{name}", (each for each in members if not each.startswith(("_", "model_")))


def _descendants(cls):
    return [each for child in cls.__subclasses__() for each in (child, *_descendants(child))]


def _fields(*types):
    schemas = [TypeAdapter(each).json_schema() for each in types]
    return [path for schema in schemas for path in _paths(schema, schema.get("$defs", {}))]


def _paths(schema, definitions, path=""):
    """`a.b` for each field, and `a.b=c` for each value of one that has a fixed choice."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        rest = {key: value for key, value in definitions.items() if key != name}  # A model may contain itself.
        yield from _paths(definitions.get(name), rest, path)
    yield from (f"{path}={value}" for value in schema.get("enum", [schema["const"]] if "const" in schema else []))
    for name, field in schema.get("properties", {}).items():
        yield (inner := f"{path}.{name}".lstrip("."))
        yield from _paths(field, definitions, inner)
    parts = [
        schema.get("items"),
        schema.get("additionalProperties"),
        *schema.get("anyOf", []),
        *schema.get("oneOf", []),
    ]
    for part in parts:
        yield from _paths(part, definitions, path)


if __name__ == "__main__":
    for heading, names in sorted(surface().items()):
        if names:
            print(f"{heading}:", *sorted(names))
