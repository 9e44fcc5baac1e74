"""Options that several commands share."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from slipway_operator.core.errors import BadInput

if TYPE_CHECKING:
    from slipway_operator.activities.context import Context
    from slipway_operator.starter.resources import Target

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class FlagGroup:
    """Use it as `Annotated[T, FlagGroup(...)]`. `build` gets the flags that were given, as keywords, and makes a T."""

    flags: Mapping[str, Any]
    build: Callable[..., object]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each group's flags in place of the parameter that stands for them."""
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
        command(**given)

    vars(flat)["__signature__"] = inspect.Signature(parameters)
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


@dataclass(frozen=True)
class Scope:
    """The cluster and namespace that a command works in."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    announces: bool = True
    """Whether it first names the cluster, as every plan and every change does."""

    def reading(self) -> "Scope":
        return replace(self, announces=False)

    def run(self, work: Callable[["Context"], Awaitable[T]]) -> T:
        from slipway_operator.starter.resources import with_cluster

        return with_cluster(self.kubeconfig, self.context, work, announce=self.announces)

    def run_on(self, name: str, work: Callable[["Target"], Awaitable[T]]) -> T:
        """Find the resource that a NAME argument stands for, and work on it."""
        from slipway_operator.starter.resources import find

        async def found(context: "Context") -> T:
            return await work(await find(context, name, self.namespace))

        return self.run(found)


@dataclass(frozen=True)
class Launch:
    """What to do with a resource that a command builds."""

    name: str = ""
    plan: bool = False
    wait: bool = False
    yes: bool = False
    output: Format = Format.TEXT

    def __post_init__(self) -> None:
        if self.output != Format.TEXT and not self.plan:
            raise BadInput("--output is the plan's format. Add --plan, or follow the work with: slipway watch -o json")


def _complete_name(invocation: typer.Context, incomplete: str) -> list[str]:
    from slipway_operator.starter.resources import everything

    flags = invocation.params
    scope = Scope(flags.get("kubeconfig"), flags.get("context"), flags.get("namespace"))
    try:
        found = scope.reading().run(lambda context: everything(context, scope.namespace))
    except BadInput:
        return []
    names = {name for target in found for name in (target.ref.name, str(target.ref)) if incomplete or "/" in name}
    return sorted(name for name in names if name.startswith(incomplete))


Kubeconfig = Annotated[str | None, typer.Option("--kubeconfig", help="As in kubectl. Default: KUBECONFIG.")]
KubeContext = Annotated[str | None, typer.Option("--context", help="The kubeconfig context to use.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="The resource's namespace.")]
_SCOPE = {"kubeconfig": Kubeconfig, "context": KubeContext, "namespace": Namespace}
ScopeFlags = Annotated[Scope, FlagGroup(_SCOPE, Scope)]
"""--kubeconfig, --context and -n. The command needs `@with_flag_groups`."""

Output = Annotated[Format, typer.Option("--output", "-o", help="text or json.")]
Name = Annotated[
    str, typer.Argument(metavar="NAME", help="A resource, as name or kind/name.", autocompletion=_complete_name)
]
Nodes = Annotated[list[str] | None, typer.Option("--node", metavar="NODE", help="Only this node. Repeatable.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it ends. Exit 1 if it fails.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first, on a cluster without a worker.")]
_LAUNCH = {
    "name": Annotated[str | None, typer.Option(help="The resource's name. Default: one that says what it does.")],
    "plan": Annotated[bool, typer.Option("--plan", help="Only show the plan.")],
    "output": Annotated[Format | None, typer.Option("--output", "-o", help="With --plan: text or json.")],
    "wait": Wait,
    "yes": Yes,
}
LaunchFlags = Annotated[Launch, FlagGroup(_LAUNCH, Launch)]
TemporalAddress = Annotated[str | None, typer.Option(help="host:port. Default: TEMPORAL_ADDRESS.")]
TemporalNamespace = Annotated[str | None, typer.Option(help="Default: TEMPORAL_NAMESPACE, or default.")]
Apis = Annotated[str | None, typer.Option(help="Comma-separated APIs. Default: all.")]


def text(metavar: str, meaning: str) -> Any:
    return Annotated[str | None, typer.Option(metavar=metavar, help=meaning)]


def several(metavar: str, meaning: str) -> Any:
    return Annotated[list[str] | None, typer.Option(metavar=metavar, help=meaning)]


def switch(meaning: str) -> Any:
    return Annotated[bool | None, typer.Option(help=meaning)]


def as_annotations(**given: str | bool | list[str]) -> dict[str, str]:
    def spell(name: str, value: str | bool | list[str]) -> str:
        if isinstance(value, list):
            return (";" if name == "window" else ",").join(value)
        return str(value).lower() if isinstance(value, bool) else value

    return {f"slipway.dev/{name.replace('_', '-')}": spell(name, value) for name, value in given.items()}


PLANNED = {
    "canary": text("N|N%", "Do this many workers first, one at a time."),
    "canary_nodes": several("NODE,...", "Use these nodes as the canaries."),
    "exclude": several("NODE,...", "Leave these nodes out."),
    "exclude_selector": text("SELECTOR", "Leave out the nodes with these labels."),
    "one_zone_at_a_time": switch("Finish each zone before the next begins."),
    "zone_label": text("LABEL", "The label that names a node's zone."),
    "soft_taint": switch("Steer evicted pods away from the nodes still to come. Default: on."),
}
PACING = {
    "max_unavailable": text("N|N%", "How many nodes may be down at once. Default: work on one."),
    "failure_budget": text("N|N%", "How many workers may fail before it stops."),
    "soak": text("DURATION", "How long the canaries must stay healthy, such as 10m."),
    "gates": several("GATE,...", "Wait for approval at: start, canary, zone, stage, node."),
    "window": several("WINDOW", "Start nodes only then, such as 'Mon-Fri 22:00-04:00'. Repeatable."),
    "time_zone": text("ZONE", "The windows' time zone, such as Europe/Berlin."),
    "drain_force": switch("Also evict pods that no controller manages."),
    "drain_delete_emptydir_data": switch("Also evict pods with emptyDir volumes."),
    "drain_grace_period": text("DURATION", "Replaces each pod's own grace period."),
    "ignore_do_not_evict": switch("Also evict pods that are annotated against an autoscaler's evictions."),
    "wait_for_pods": text("SELECTOR", "Let these pods finish rather than evict them."),
    "prometheus_url": text("URL", "Where to send --prometheus-query."),
    "prometheus_query": text("QUERY", "A node is healthy only when this returns something."),
    "lock_timeout": text("DURATION", "How long to wait for a node's turn."),
    "agent_timeout": text("DURATION", "How long to wait for a node's agent."),
    "command_timeout": text("DURATION", "How long to wait for a command on a node."),
    "drain_timeout": text("DURATION", "How long a drain may take."),
    "ready_timeout": text("DURATION", "How long a node may take to become healthy."),
    "detach_timeout": text("DURATION", "How long a reboot waits for the drained node's volumes to detach."),
    "override": several(
        "CHECK/NODE,...",
        "Go on despite a safety check: control-plane, agent, command, volumes, hook/NAME or health/NAME.",
    ),
}

PolicyFlags = Annotated[dict[str, str], FlagGroup(PLANNED | PACING, as_annotations)]
"""The flags that were given, as annotations. The command needs `@with_flag_groups`."""
PacingFlags = Annotated[dict[str, str], FlagGroup(PACING, as_annotations)]
"""Only those that may change while a rollout runs."""
