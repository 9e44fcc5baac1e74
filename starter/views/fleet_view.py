"""A FleetRollout's clusters, for `plan`, `status`, `logs` and `report`."""

import asyncio
from collections.abc import Sequence

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet.members import reach, read_member
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterStatus, FleetStage
from slipway_operator.activities.fleet.plan import kind_of, spec_of
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.activities.fleet.status import in_a_line, in_a_word
from slipway_operator.activities.rollout.node.records import progress_of_all
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.progress import NodeProgress
from slipway_operator.core.text import count, first_line, format_duration
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.views.text import say, say_json, table, warn
from slipway_operator.worker.enrolment import DRIVERS

_PATIENCE = 15


def outline_lines(fleet: Json, clusters: Sequence[tuple[ClusterStatus, str]]) -> list[str]:
    """Each cluster comes with its plan in a line."""
    spec = spec_of(fleet)
    size = f"{count(len(clusters), 'cluster')} in {count(len(spec.stages), 'stage')}"
    lines = [f"{Ref.to(FLEET_ROLLOUT, fleet)}: {size}. Each is planned and checked before the first changes."]
    for number, stage in enumerate(spec.stages, 1):
        lines += ["", f"{number}. {stage.name} ({_pace(stage)})"]
        lines += [
            f"   {row}" for row in table([(each.name, plan) for each, plan in clusters if each.stage == stage.name])
        ]
    return lines


def _pace(stage: FleetStage) -> str:
    parts = ["after an approval"] if stage.approval else []
    parts.append("one at a time" if stage.max_concurrent == 1 else f"up to {stage.max_concurrent} at a time")
    parts += [f"a failure budget of {stage.failure_budget}"] if stage.failure_budget else []
    parts += [f"then a soak of {format_duration(stage.soak)}"] if stage.soak else []
    return ", ".join(parts)


def checked_lines(fleet: Json) -> list[str]:
    """The plan of one that has begun, as its checks found it."""
    clusters = Promotion.of(fleet).status.clusters
    if not clusters:
        return []
    warnings = [f"  {each.name}: {warning}" for each in clusters for warning in each.warnings]
    lines = outline_lines(fleet, [(each, each.plan or "not checked") for each in clusters])
    return [*lines, *(["", "Warnings:", *warnings] if warnings else [])]


def show_checked(fleet: Json, *, as_json: bool) -> None:
    if not (lines := checked_lines(fleet)):
        raise BadInput(f"It has no plan yet. See: slipway status {Ref.to(FLEET_ROLLOUT, fleet)}")
    if as_json:
        say_json({"owner": Ref.to(FLEET_ROLLOUT, fleet).model_dump(mode="json"), "clusters": clusters_json(fleet)})
    else:
        say(*lines)


def clusters_json(fleet: Json) -> list[Json]:
    return [cluster.model_dump(mode="json") for cluster in Promotion.of(fleet).status.clusters]


def cluster_lines(fleet: Json) -> list[str]:
    rows = [
        (
            each.name,
            each.stage,
            in_a_word(each),
            each.resource,
            f"{each.done}/{each.total}" * bool(each.total),
            in_a_line(each),
        )
        for each in Promotion.of(fleet).status.clusters
    ]
    return table([("CLUSTER", "STAGE", "STATE", "RESOURCE", "DONE", "DETAIL"), *rows]) if rows else []


async def records_in_members(hub: Context, fleet: Json) -> list[NodeProgress]:
    """Nodes are named CLUSTER/NODE. A member that cannot be read from here is named in a warning."""
    begun = [cluster for cluster in Promotion.of(fleet).status.clusters if cluster.uid]
    found = await asyncio.gather(*(_records(hub, kind_of(fleet), cluster) for cluster in begun))
    return [progress for records in found for progress in records]


async def _records(hub: Context, kind: Kind, cluster: ClusterStatus) -> list[NodeProgress]:
    owner = Ref(kind=kind, name=cluster.resource, uid=cluster.uid)
    try:
        async with asyncio.timeout(_PATIENCE):
            there = await reach(hub, await read_member(hub, cluster.name))
            records = progress_of_all(there.kube, DRIVERS[kind].record_kind, owner)
            return [each.but(node=f"{cluster.name}/{each.node}") async for _, each in records]
    except (KubeError, BadInput, NotYet, TimeoutError) as error:
        warn(f"warning: the nodes of {cluster.name} are left out: {first_line(str(error)) or 'it did not answer'}")
        return []
