"""The flags that several commands share, and those that come from the models of a rollout's options."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, get_origin

import typer
from typer.core import TyperCommand

from slipway_operator.core.errors import BadInput
from slipway_operator.core.policy import Flag, Policy, Topic
from slipway_operator.core.status import PREFIX


@dataclass(frozen=True, eq=False)
class FlagGroup:
    """Lets one parameter, `Annotated[T, FlagGroup(...)]`, stand for many flags. `build` makes a T of those given."""

    flags: Mapping[str, Any]
    build: Callable[..., object]


def by_heading(parameters: Iterable[Any]) -> dict[str, list[Any]]:
    """A command's arguments and flags, as its help lists them. A flag names its Topic in `rich_help_panel`."""
    groups: dict[str, list[Any]] = {heading: [] for heading in ("Arguments", "Options", *Topic)}
    for each in parameters:
        groups["Arguments" if each.param_type_name == "argument" else each.rich_help_panel or "Options"].append(each)
    return {heading: group for heading, group in groups.items() if group}


class WithHeadings(TyperCommand):
    """Typer groups flags only in the help that rich draws, which is slow to import and hard to grep."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, group in by_heading(self.get_params(ctx)).items():
            with formatter.section(heading):
                formatter.write_dl([row for each in group if (row := each.get_help_record(ctx))])


def for_typer(command: Callable[..., Any]) -> Callable[..., None]:
    """Typer can neither expand a FlagGroup nor run a coroutine, so it gets a function that does both."""
    groups: dict[str, FlagGroup] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        group = next(iter(getattr(parameter.annotation, "__metadata__", ())), None)
        if isinstance(group, FlagGroup):
            groups[parameter.name] = group
            parameters += [
                inspect.Parameter(name, parameter.KEYWORD_ONLY, default=None, annotation=annotation)
                for name, annotation in group.flags.items()
            ]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def flat(**given: object) -> None:
        for name, group in groups.items():
            values = {flag: given.pop(flag) for flag in group.flags}
            given[name] = group.build(**{flag: value for flag, value in values.items() if value is not None})
        if inspect.iscoroutine(work := command(**given)):
            asyncio.run(work)

    vars(flat)["__signature__"] = inspect.Signature(parameters)
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def flags_for(model: type[Policy], without: Collection[str] = ()) -> FlagGroup:
    """A flag for each field that is marked with a Flag. Those given become annotations, which the model judges."""
    flags = {}
    for name, field in model.model_fields.items():
        for flag in field.metadata:
            if isinstance(flag, Flag) and name not in without:
                takes: Any = bool if field.annotation is bool else str
                takes = list[str] if get_origin(field.annotation) is list else takes
                spellings = [f"--{name.replace('_', '-')}", flag.short] if flag.short else []
                option = typer.Option(*spellings, metavar=flag.value, help=flag.help, rich_help_panel=flag.topic)
                flags[name] = Annotated[takes | None, option]
    return FlagGroup(flags, as_annotations)


def changeable_flags(*models: type[Policy]) -> FlagGroup:
    """The flags of every option that one of the models does not freeze with the plan."""
    groups = [flags_for(model, without=model.PLANNED) for model in models]
    return FlagGroup({name: flag for group in groups for name, flag in group.flags.items()}, as_annotations)


def under(topic: Topic, meaning: str, *spellings: str) -> Any:
    """A flag that `--help` lists under a heading."""
    return typer.Option(*spellings, help=meaning, rich_help_panel=topic)


def as_annotations(**given: str | bool | list[str]) -> dict[str, str]:
    def spell(name: str, value: str | bool | list[str]) -> str:
        if isinstance(value, list):
            return (";" if name == "window" else ",").join(value)
        return str(value).lower() if isinstance(value, bool) else value

    return {PREFIX + name.replace("_", "-"): spell(name, value) for name, value in given.items()}


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


@dataclass(frozen=True)
class Scope:
    """The cluster and namespace that a command works in."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None


@dataclass(frozen=True)
class Launch:
    """What to do with the resources that a command has read or built."""

    name: str = ""
    plan: bool = False
    wait: bool = False
    yes: bool = False
    output: Format = Format.TEXT

    def __post_init__(self) -> None:
        if self.output != Format.TEXT and not self.plan:
            raise BadInput("--output is the plan's format. Add --plan, or follow the work with: slipway watch -o json")


Kubeconfig = Annotated[str | None, under(Topic.CLUSTER, "As in kubectl. Default: KUBECONFIG.", "--kubeconfig")]
KubeContext = Annotated[str | None, under(Topic.CLUSTER, "The kubeconfig context to use.", "--context")]
Namespace = Annotated[str | None, under(Topic.CLUSTER, "The resource's namespace.", "--namespace", "-n")]
SystemNamespace = Annotated[
    str | None, typer.Option("--system-namespace", "--namespace", "-n", help="Slipway's own. Default: slipway-system.")
]
TemporalAddress = Annotated[str | None, under(Topic.TEMPORAL, "host:port. Default: TEMPORAL_ADDRESS.")]
TemporalNamespace = Annotated[str | None, under(Topic.TEMPORAL, "Default: TEMPORAL_NAMESPACE, or default.")]
Apis = Annotated[str | None, typer.Option(help="Comma-separated APIs. Default: all.")]
Output = Annotated[Format, typer.Option("--output", "-o", help="text or json.")]
OnlyPlan = Annotated[bool, typer.Option("--plan", help="Only show the plan.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it ends. Exit 1 if it fails.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first, on a cluster without a worker.")]

_SCOPE = {"kubeconfig": Kubeconfig, "context": KubeContext, "namespace": Namespace}
_LAUNCH = {
    "name": Annotated[str | None, typer.Option(help="The resource's name. Default: one that says what it does.")],
    "plan": OnlyPlan,
    "output": Annotated[Format | None, typer.Option("--output", "-o", help="With --plan: text or json.")],
    "wait": Wait,
    "yes": Yes,
}
ScopeFlags = Annotated[Scope, FlagGroup(_SCOPE, Scope)]
LaunchFlags = Annotated[Launch, FlagGroup(_LAUNCH, Launch)]
PolicyFlags = Annotated[dict[str, str], flags_for(Policy)]
PacingFlags = Annotated[dict[str, str], changeable_flags(Policy)]
