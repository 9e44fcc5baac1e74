"""Options that several commands share."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from slipway_operator.core.errors import BadInput
from slipway_operator.starter.input.flag_groups import FlagGroup

if TYPE_CHECKING:
    from slipway_operator.activities.context import Context
    from slipway_operator.starter.targets import Target

T = TypeVar("T")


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
        from slipway_operator.starter.handlers.running import with_cluster

        return with_cluster(self.kubeconfig, self.context, work, announce=self.announces)

    def run_on(self, name: str, work: Callable[["Target"], Awaitable[T]]) -> T:
        """Find the resource that a NAME argument stands for, and work on it."""
        from slipway_operator.starter.targets import find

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
    from slipway_operator.starter.targets import everything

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
