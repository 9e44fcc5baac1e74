"""Planning every cluster of a FleetRollout from here, before the hub is asked."""

import asyncio
from dataclasses import dataclass

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet.members import list_members, reach
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterStatus, FleetSpec, Member
from slipway_operator.activities.fleet.plan import choose_clusters, kind_of, manifest_for, options_for, spec_of
from slipway_operator.activities.fleet.status import in_brief
from slipway_operator.activities.rollout.engine import make_plan
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.plan import Plan
from slipway_operator.core.text import first_line
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.flags import Format
from slipway_operator.starter.helm_releases import with_helm_warnings
from slipway_operator.starter.views.fleet_view import outline_lines
from slipway_operator.starter.views.plan import plan_lines
from slipway_operator.starter.views.text import say, say_json
from slipway_operator.worker.enrolment import DRIVERS


@dataclass(frozen=True)
class ClusterPlan:
    cluster: ClusterStatus
    plan: Plan | None = None
    refusal: str = ""
    outage: str = ""

    @property
    def warnings(self) -> list[str]:
        unseen = [f"it cannot be planned from here, so the hub will check it: {self.outage}"] if self.outage else []
        return [f"{self.cluster.name}: {each}" for each in (self.plan.warnings if self.plan else unseen)]


async def plan_fleet(hub: Context, fleet: Json) -> list[ClusterPlan]:
    """Each member is read with the hub's account there, so this takes the right to read the members' Secrets."""
    spec, members = spec_of(fleet), {member.name: member for member in await list_members(hub)}
    clusters = choose_clusters(spec, list(members.values()))
    plans = await asyncio.gather(*(_plan(hub, fleet, spec, members[each.name], each) for each in clusters))
    if refusals := [f"{each.cluster.name}: {each.refusal}" for each in plans if each.refusal]:
        raise BadInput("\n".join(refusals))
    return plans


async def _plan(hub: Context, fleet: Json, spec: FleetSpec, member: Member, cluster: ClusterStatus) -> ClusterPlan:
    ref, kind = Ref.to(FLEET_ROLLOUT, fleet), kind_of(fleet)
    options = options_for(spec.template, member, check=False)
    manifest = manifest_for(ref, ref.name, spec.template, options, check=False)
    try:
        there = await reach(hub, member)
    except (BadInput, NotYet) as error:
        return ClusterPlan(cluster, outage=first_line(str(error)))
    try:
        plan = await make_plan(DRIVERS[kind](there), kind, manifest)
        return ClusterPlan(cluster, await with_helm_warnings(there, plan))
    except (BadInput, NotYet) as error:
        return ClusterPlan(cluster, refusal=str(error))
    except KubeError as error:
        return ClusterPlan(cluster, outage=first_line(str(error)))


async def warnings_for(hub: Context, fleet: Json) -> list[str]:
    """Of one that has begun, the members are no longer as the template expects to find them."""
    if dig(fleet, "status", "clusters"):
        return []
    return [warning for each in await plan_fleet(hub, fleet) for warning in each.warnings]


async def show(hub: Context, fleet: Json, output: Format) -> None:
    plans = await plan_fleet(hub, fleet)
    if output == Format.JSON:
        clusters = [
            {"name": each.cluster.name, "stage": each.cluster.stage, "outage": each.outage}
            | {"plan": each.plan and {"id": each.plan.id, **each.plan.model_dump(mode="json")}}
            for each in plans
        ]
        return say_json({"owner": Ref.to(FLEET_ROLLOUT, fleet).model_dump(mode="json"), "clusters": clusters})
    lines = outline_lines(
        fleet, [(each.cluster, in_brief(each.plan) if each.plan else "unreachable") for each in plans]
    )
    if warnings := [warning for each in plans for warning in each.warnings]:
        lines += ["", "Warnings:", *(f"  {warning}" for warning in warnings)]
    for each in plans:
        if each.plan:
            lines += ["", f"In {each.cluster.name}:", *(f"  {line}".rstrip() for line in plan_lines(each.plan)[1:])]
    return say(*lines)
