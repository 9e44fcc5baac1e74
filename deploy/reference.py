"""The pages of the reference that come from the code: commands, options, resources and settings.

To change a sentence in one of their tables, change the help or the description that it comes from.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from slipway_operator.activities.fleet.models import FleetSpec
from slipway_operator.activities.gardener.gvisor import GVisorSettings
from slipway_operator.activities.maintenance.models import PolicySpec
from slipway_operator.activities.node_rollout.models import NodeRolloutSpec
from slipway_operator.activities.reconfigure.models import ReconfigurationSpec
from slipway_operator.activities.rollout.hooks.models import NodeHookSpec
from slipway_operator.core.health_checks import HealthCheckSpec
from slipway_operator.core.model import Json
from slipway_operator.core.policy import Flag, Policy
from slipway_operator.core.text import format_duration
from slipway_operator.starter import main
from slipway_operator.worker.registry import all_apis, served_by
from slipway_operator.worker.settings import BuiltInSettings, Settings, variable_of

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
SPECS: dict[str, tuple[type[BaseModel], str]] = {
    "NodeRollout": (NodeRolloutSpec, "node-rollout.md"),
    "MaintenancePolicy": (PolicySpec, "maintenance-policy.md"),
    "Reconfiguration": (ReconfigurationSpec, "reconfigure.md"),
    "NodeHook": (NodeHookSpec, "hooks.md"),
    "HealthCheck": (HealthCheckSpec, "health-checks.md"),
    "FleetRollout": (FleetSpec, "fleet.md"),
}
"""The kinds that people write, each with the page that explains it."""
_SHARED = {"nodeSelector": "The nodes that it is for. Default: all.", "policy": "Pace, drains and timeouts."}
_ELSEWHERE = {"Policy": "[options](options.md#every-rollout)", "LabelSelector": "label selector", "Requirement": ""}


def pages() -> dict[str, str]:
    notice = "<!-- Written by deploy/reference.py. To bring it up to date, run: python -m deploy.generate -->"
    writers = {"commands.md": _commands, "options.md": _options, "resources.md": _resources, "settings.md": _settings}
    return {name: "\n\n".join([notice, *write()]) + "\n" for name, write in writers.items()}


def _commands() -> Iterator[str]:
    yield "# Commands and flags"
    yield (
        "This page lists every command of `slipway` with its flags, as `--help` does.\n"
        "[The `slipway` command](cli.md) explains how they behave, and gives the exit codes."
    )
    jobs = {
        job: [leaf for name in names for leaf in _leaves(name, main.load(name))] for job, names in main._JOBS.items()
    }
    options = {(_spelt(name), flag.help) for name, field in _option_fields().items() if (flag := _flag(field))}
    uses = Counter(_row(each) for leaves in jobs.values() for _, command in leaves for each in _flags(command))
    shared: dict[tuple[str, str], None] = {}
    sections = []
    for job, leaves in jobs.items():
        sections.append(f"## {job}")
        for name, command in leaves:
            arguments = [each for each in command.params if each.param_type_name == "argument"]
            as_options = [each for each in _flags(command) if (each.opts[0][2:], each.help) in options]
            others = [each for each in _flags(command) if each not in as_options]
            common = [each for each in others if uses[_row(each)] > 3]
            shared |= dict.fromkeys(map(_row, common))
            sections += [f"### slipway {name}", command.help]
            if name == "worker":
                sections.append("Its flags are listed with [the worker's settings](settings.md#the-worker).")
                continue
            if own := [*arguments, *(each for each in others if each not in common)]:
                sections.append(_table(("Argument or flag", "Meaning"), map(_row, own)))
            sections += filter(None, [_also_takes(common, as_options)])
    yield "## Shared flags"
    yield _table(("Flag", "Meaning"), shared)
    yield from sections


def _leaves(name: str, command: Any) -> list[tuple[str, Any]]:
    subcommands = getattr(command, "commands", {})
    return [(f"{name} {word}", each) for word, each in subcommands.items()] or [(name, command)]


def _flags(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "option" and not each.hidden]


def _row(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        return _code(parameter.metavar or parameter.name.upper()), parameter.help or ""
    value = "" if parameter.is_flag else f" {parameter.metavar or 'VALUE'}"
    default = parameter.default and not parameter.is_flag and "Default" not in (parameter.help or "")
    notes = parameter.help, "Required." * parameter.required, f"Default: {_value(parameter.default)}." * bool(default)
    return _code(", ".join(parameter.opts + parameter.secondary_opts) + value), " ".join(filter(None, notes))


def _also_takes(common: Sequence[Any], as_options: Sequence[Any]) -> str:
    names = [each.opts[0] for each in as_options]
    of_every_rollout = {f"--{_spelt(name)}" for name in Policy.model_fields}
    lines = [f"[Shared flags](#shared-flags): {_codes(each.opts[0] for each in common)}."] if common else []
    if of_every_rollout <= set(names):
        lines.append("It takes [the options of every rollout](options.md#every-rollout).")
        names = [name for name in names if name not in of_every_rollout]
    if names:
        lines.append(f"It takes these [options](options.md): {_codes(names)}.")
    return "\n".join(lines)


def _options() -> Iterator[str]:
    yield "# Options"
    yield (
        "Options say how a rollout goes through the nodes. [Rollouts](rollouts.md) explains them with examples.\n"
        "You can give an option in three ways:"
    )
    yield (
        "- as a flag, such as `--max-unavailable 3`\n"
        '- as the annotation of the same name, such as `slipway.dev/max-unavailable: "3"`\n'
        "- as a field of `spec.policy`, such as `maxUnavailable: 3`, on a [kind that has it](resources.md)"
    )
    yield (
        "A flag writes the annotation, and an annotation wins over the field. A duration is written as `90s`, `1h30m`\n"
        "or `30d`, and a timeout of `0` means no limit. An option that cannot change mid-run is\n"
        "[frozen with the plan](rollouts.md#frozen-with-the-plan). The annotations that pause, approve and cancel are\n"
        "under [Steer it](cli.md#steer-it)."
    )
    models = {each.kind.name: each.rollout.options_model for each in served_by(all_apis()) if each.rollout}
    groups = defaultdict(list)
    for name, field in _option_fields().items():
        kinds = [kind for kind, model in models.items() if name in model.model_fields]
        flag = _flag(field)
        spellings = flag and ", ".join(filter(None, (f"--{_spelt(name)}", flag.short)))
        meaning, _, default = (flag.help if flag else field.description or "").partition(" Default: ")
        row = {
            "Flag": _code(f"{spellings} {flag.value or ''}".strip()) if flag else f"None. Annotate `{_spelt(name)}`",
            **({"Field": _code(field.alias or name)} if name in Policy.model_fields else {}),
            "Default": default.rstrip(".") or _value(field.default),
            "Can change mid-run": "No" if name in models[kinds[0]].PLANNED else "Yes",
            "Meaning": meaning,
        }
        groups["Every rollout" if name in Policy.model_fields else f"Only for {', '.join(kinds)}"].append(row)
    for heading, rows in groups.items():
        yield f"## {heading}"
        yield _table(list(rows[0]), (row.values() for row in rows))


def _option_fields() -> dict[str, FieldInfo]:
    """A field with neither a flag nor a description is a control, or a mark that only Slipway writes."""
    models = [each.rollout.options_model for each in served_by(all_apis()) if each.rollout]
    fields = {name: field for model in models for name, field in model.model_fields.items()}
    return {name: field for name, field in fields.items() if _flag(field) or field.description}


def _flag(field: FieldInfo) -> Flag | None:
    return next((each for each in field.metadata if isinstance(each, Flag)), None)


def _resources() -> Iterator[str]:
    yield "# Resources"
    yield (
        "This page lists the fields under `spec` of the kinds that you write with `apiVersion: slipway.dev/v1alpha1`.\n"
        "A kubeadm [Operation](kubeadm.md) and [the vendors' kinds](README.md#other-projects-apis) keep the fields\n"
        "that their own projects gave them."
    )
    parts: Json = {}
    for kind, (model, page) in SPECS.items():
        schema = model.model_json_schema()
        parts |= schema.get("$defs", {})
        yield f"## {kind}"
        yield f"See [how it works]({page})."
        yield _fields(schema)
    yield "## Parts of those kinds"
    for name, schema in sorted(parts.items()):
        if name not in _ELSEWHERE:
            yield f"### {name}"
            yield from filter(None, [schema.get("description"), _fields(schema)])


def _fields(schema: Json) -> str:
    def default(name: str, field: Json) -> str:
        if name in schema.get("required", ()):
            return "Required"
        if isinstance(value := field.get("default"), str) and value.startswith("PT"):  # JSON Schema's own durations.
            value = TypeAdapter(timedelta).validate_python(value)
        return "" if isinstance(value, dict) else _value(value)

    rows = [
        (_code(name), _type(field), default(name, field), field.get("description") or _SHARED.get(name, ""))
        for name, field in schema["properties"].items()
    ]
    return _table(("Field", "Type", "Default", "Meaning"), rows)


def _type(field: Json) -> str:
    if name := field.get("$ref", "").rpartition("/")[2]:
        return _ELSEWHERE.get(name) or f"[{name}](#{name.lower()})"
    if "anyOf" in field:
        return " or ".join(_type(each) for each in field["anyOf"] if each.get("type") != "null")
    if "enum" in field:
        return _codes(field["enum"])
    return f"list of {_type(field['items'])}" if "items" in field else str(field["type"])


def _settings() -> Iterator[str]:
    yield "# Settings"
    yield "This page lists the environment variables that Slipway reads, and the values of its Helm chart."
    flags = {each.name: each.opts[0] for each in _flags(main.load("worker"))}
    yield "## The worker"
    yield "Most of these are also a flag of `slipway worker`. The flag wins over the variable."
    yield _variables(Settings, flags)
    yield "Slipway also reads [Temporal's own variables and profiles](connecting.md#temporal)."
    yield "## A command that is its own worker"
    yield "These apply [on a cluster with nothing installed](built-in.md)."
    yield _variables(BuiltInSettings, {})
    yield "## Gardener"
    yield "Set these on a worker that [installs gVisor for Gardener](../vendors/gardener.md)."
    yield _variables(GVisorSettings, {})
    yield "## The chart"
    yield "These are the chart's values with their defaults. [Install](install.md) says which ones you need."
    yield f"```yaml\n{(Path(__file__).parent / 'chart' / 'values.yaml').read_text()}```"


def _variables(model: type[BaseModel], flags: dict[str, str]) -> str:
    rows = []
    for name, field in model.model_fields.items():
        meaning, _, default = (field.description or "").partition(" Default: ")
        names = _codes(filter(None, (variable_of(name, field), flags.get(name))))
        rows.append((names, default.rstrip(".") or _value(field.default), meaning))
    return _table(("Variable and flag" if flags else "Variable", "Default", "Meaning"), rows)


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    lines = ["| " + " | ".join(map(_cell, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _cell(text: str) -> str:
    """Help is plain text. Markdown would take a bar for the end of the cell, and a pair of dollars for a formula."""
    text = re.sub(r"(`[^`]*`)|\$\(\w+\)|(?<![\w-])--[a-z][a-z-]*", lambda found: found[1] or _code(found[0]), text)
    return text.replace("|", r"\|").replace("\n", " ")


def _value(value: object) -> str:
    match value:
        case bool():
            return _code(str(value).lower())
        case timedelta():
            return _code(format_duration(value))
        case list() | dict():
            return _codes(value)
        case _:
            return "" if value in (None, "") else _code(value)


def _spelt(name: str) -> str:
    return name.replace("_", "-")


def _code(text: object) -> str:
    return f"`{text}`"


def _codes(texts: Iterable[object]) -> str:
    return ", ".join(map(_code, texts))
