"""How a command reaches its cluster, and the resources that it works on there, whatever their kind."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated

import typer

from slipway_operator.activities.api import RolloutDriver, Served
from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet.members import reach, read_member
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterStatus
from slipway_operator.activities.fleet.plan import kind_of
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import NODE, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import is_cordoned
from slipway_operator.core.objects import dig, is_deleting, name_of
from slipway_operator.core.progress import NodeProgress, progress_of
from slipway_operator.core.status import Phase, Summary, changed_since_the_end, fingerprint, summary_of
from slipway_operator.core.text import first_line, some
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.flags import (
    Scope,
)
from slipway_operator.starter.views.text import warn
from slipway_operator.worker.connections import open_context
from slipway_operator.worker.enrolment import DRIVERS
from slipway_operator.worker.registry import all_apis, served_by
from slipway_operator.worker.settings import Settings

MEMBER_PATIENCE = 15
"""Seconds that a command waits for a fleet's member that it only reads."""
_ENDS = (Phase.SUCCEEDED, Phase.FAILED, Phase.CANCELLED)


@dataclass(frozen=True)
class Resource:
    """An object of a kind that Slipway serves."""

    context: Context
    served: Served
    obj: Json

    @property
    def ref(self) -> Ref:
        return Ref.to(self.served.kind, self.obj)

    @property
    def driver(self) -> RolloutDriver | None:
        return self.served.rollout(self.context) if self.served.rollout else None

    @property
    def summary(self) -> Summary:
        if not self.has_no_workflow:
            return summary_of(self.obj)
        if progress := progress_of(self.obj):
            return progress.summary("")
        succeeded = dig(self.obj, "status", "phase") == Phase.SUCCEEDED
        phase = Phase.SUCCEEDED if succeeded else Phase.PENDING
        return Summary(phase=phase, message="Slipway has not worked on it, and sees nothing to do.")

    @property
    def is_current(self) -> bool:
        """Whether the summary speaks of the request as it stands, and not of the one before the last edit."""
        summary = summary_of(self.obj)
        if summary.finished or self.has_no_workflow:
            return not (changed_since_the_end(self.obj) and self.served.needs_work(self.obj))
        return summary.observed == fingerprint(self.obj) and not (summary.settled and self.served.needs_work(self.obj))

    @property
    def has_stopped(self) -> bool:
        """Nothing more will happen unless a person acts."""
        if self.has_no_workflow and not progress_of(self.obj):
            return not is_deleting(self.obj)
        return self.is_current and (self.summary.finished or self.summary.phase in _ENDS or self.is_at_rest)

    @property
    def is_at_rest(self) -> bool:
        """Whether it is Pending only because it asks for no work, as a data plane does that is not to be deployed."""
        return self.summary.settled and self.summary.phase == Phase.PENDING and not self.summary.waiting_for

    @property
    def has_no_workflow(self) -> bool:
        """True of a resource that another controller completed, and of one that is part of a larger rollout."""
        return not summary_of(self.obj).workflow_id and not self.served.needs_work(self.obj)

    async def cordoned(self) -> list[str]:
        """The nodes that it has in hand, and that are cordoned now."""
        held = {progress.node async for progress in self.records() if progress.holding}
        return [node for node in sorted(held) if is_cordoned(await self.context.kube.get(NODE, node) or {})]

    async def records(self) -> AsyncIterator[NodeProgress]:
        """The progress of each node that has begun a stage."""
        if own := progress_of(self.obj):
            yield own
        elif driver := self.served.rollout:
            async for _, progress in progress_of_all(self.context.kube, driver.record_kind, self.ref):
                yield progress
        elif self.served.kind == FLEET_ROLLOUT:
            for progress in await _records_in_members(self.context, self.obj):
                yield progress


async def still_cordoned(resources: Sequence[Resource]) -> list[str]:
    """A line for someone who has pressed Ctrl-C, and so must not be kept waiting."""
    with suppress(KubeError, TimeoutError):
        async with asyncio.timeout(5):
            cordoned = [node for each in resources for node in await each.cordoned()]
            return [f"Still cordoned: {some(cordoned, 20)}."] if cordoned else []
    return ["The cluster did not say which nodes are cordoned. To see them, run: kubectl get nodes"]


@contextmanager
def without_traceback() -> Iterator[None]:
    """Turn a cluster's refusal or absence into a message."""
    try:
        yield
    except KubeError as error:
        advice = "\nCheck that the cluster is up, and --kubeconfig, --context or KUBECONFIG." if not error.code else ""
        raise BadInput(f"{error}{advice}") from None
    except NotYet as error:
        raise BadInput(str(error)) from None


@asynccontextmanager
async def connected(scope: Scope, *, announce: bool = True) -> AsyncIterator[Context]:
    """Every plan and every change first announces which cluster it is for."""
    with without_traceback():
        context = open_context(Settings.load(kubeconfig=scope.kubeconfig, context=scope.context))
        if announce:
            warn(f"Cluster {context.kube.credentials.choice}")
        try:
            yield context
        finally:
            await context.close()


@asynccontextmanager
async def named(scope: Scope, name: str, *, announce: bool = True) -> AsyncIterator[Resource]:
    """The resource that a NAME argument stands for."""
    async with connected(scope, announce=announce) as context:
        yield await find(context, name, scope.namespace)


def _complete_name(invocation: typer.Context, incomplete: str) -> list[str]:
    flags = invocation.params

    async def listed() -> list[Resource]:
        async with connected(Scope(flags.get("kubeconfig"), flags.get("context")), announce=False) as context:
            return await everything(context, flags.get("namespace"))

    try:
        found = asyncio.run(listed())
    except BadInput:
        return []
    names = {name for resource in found for name in (resource.ref.name, str(resource.ref)) if incomplete or "/" in name}
    return sorted(name for name in names if name.startswith(incomplete))


Name = Annotated[
    str, typer.Argument(metavar="NAME", help="A resource, as name or kind/name.", autocompletion=_complete_name)
]


def served_kinds() -> list[Served]:
    return served_by(all_apis())


async def default_namespace(context: Context) -> str:
    return (await context.kube.credentials.current()).namespace


async def everything(context: Context, namespace: str | None, kinds: list[Served] | None = None) -> list[Resource]:
    """No namespace means all of them. Kinds that the cluster lacks, or that the user may not read, are left out."""
    refusals: list[KubeError] = []

    async def of_kind(served: Served) -> list[Resource] | None:
        try:
            return [Resource(context, served, obj) async for obj in context.kube.each(served.kind, namespace or "")]
        except KubeError as error:
            if error.code not in (403, 404):
                raise
            refusals.append(error)
            return None

    lists = await asyncio.gather(*map(of_kind, kinds or served_kinds()))
    if all(found is None for found in lists) and (forbidden := [each for each in refusals if each.code == 403]):
        raise forbidden[0]
    return [resource for found in lists for resource in found or []]


async def find(context: Context, argument: str, namespace: str | None) -> Resource:
    kind, _, name = argument.rpartition("/")
    if not name.strip("."):
        raise BadInput(f"{argument!r} names no resource. Give name or kind/name; slipway list shows them.")
    kinds = [kind_named(kind)] if kind else served_kinds()
    namespace = namespace or await default_namespace(context)

    async def look(served: Served) -> Resource | None:
        try:
            obj = await context.kube.get(served.kind, name, namespace)
        except KubeError as error:
            if error.code != 404 and (kind or error.code != 403):
                raise
            return None
        return Resource(context, served, obj) if obj else None

    found = [resource for resource in await asyncio.gather(*map(look, kinds)) if resource]
    if len(found) > 1:
        raise BadInput(f"{name} is ambiguous. Say {' or '.join(str(resource.ref) for resource in found)}.")
    if not found:
        raise BadInput(f"{argument} was not found.{_hint(name, await everything(context, None, kinds))}")
    return found[0]


def _hint(name: str, known: list[Resource]) -> str:
    if elsewhere := [resource.ref.argument for resource in known if resource.ref.name == name]:
        return f" Did you mean {' or '.join(elsewhere[:3])}?"
    return did_you_mean(name, {resource.ref.name for resource in known}) or " To see what there is, run: slipway list"


def kind_named(word: str) -> Served:
    """The served kind that kubectl would take `word` for."""
    kinds = served_kinds()
    for served in kinds:
        kind = served.kind
        if word.lower().removesuffix(f".{kind.group}") in (kind.name.lower(), kind.plural):
            return served
    short = {name_of(crd): crd["spec"]["names"].get("shortNames", []) for api in all_apis() for crd in api.crds()}
    if match := next((served for served in kinds if word.lower() in short.get(served.kind.qualified, [])), None):
        return match
    names = [served.kind.name.lower() for served in kinds]
    raise BadInput(f"Slipway serves no kind {word}.{did_you_mean(word, names)} It serves {', '.join(names)}.")


async def _records_in_members(hub: Context, fleet: Json) -> list[NodeProgress]:
    """Nodes are named CLUSTER/NODE. A member that cannot be read from here is named in a warning."""
    begun = [cluster for cluster in Promotion.of(fleet).status.clusters if cluster.uid]
    found = await asyncio.gather(*(_records_in(hub, kind_of(fleet), cluster) for cluster in begun))
    return [progress for records in found for progress in records]


async def _records_in(hub: Context, kind: Kind, cluster: ClusterStatus) -> list[NodeProgress]:
    owner = Ref(kind=kind, name=cluster.resource, uid=cluster.uid)
    try:
        async with asyncio.timeout(MEMBER_PATIENCE):
            there = await reach(hub, await read_member(hub, cluster.name))
            records = progress_of_all(there.kube, DRIVERS[kind].record_kind, owner)
            return [each.but(node=f"{cluster.name}/{each.node}") async for _, each in records]
    except (KubeError, BadInput, NotYet, TimeoutError) as error:
        warn(f"warning: the nodes of {cluster.name} are left out: {first_line(str(error)) or 'it did not answer'}")
        return []
