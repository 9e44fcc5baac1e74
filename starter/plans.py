"""Computes the plans of what is about to be written, reads those that are frozen, and shows either."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from slipway_operator.activities.context import Cluster, Context, NotYet
from slipway_operator.activities.fleet.members import list_members, reach
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, ClusterStatus, FleetSpec, Member
from slipway_operator.activities.fleet.plan import choose_clusters, kind_of, manifest_for, options_for, spec_of
from slipway_operator.activities.fleet.status import in_brief
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.activities.rollout.engine import make_plan
from slipway_operator.activities.rollout.plan.freeze import default_options
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, merged
from slipway_operator.core.plan import Plan
from slipway_operator.core.policy import Policy
from slipway_operator.core.text import first_line
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.drafts import Draft, as_flags, blaming
from slipway_operator.starter.flags import Format, Scope
from slipway_operator.starter.policy_plans import PolicyReview, review_policy
from slipway_operator.starter.resources import named
from slipway_operator.starter.review import Review, missing_releases, review
from slipway_operator.starter.views.plan import checked_lines, outline_lines
from slipway_operator.starter.views.status import clusters_json
from slipway_operator.starter.views.text import say, say_json
from slipway_operator.worker.enrolment import DRIVERS


class _WithCompanions(Kube):
    """The cluster as it will be once a file's other documents, such as its hooks, have been written."""

    def __init__(self, kube: Kube, objects: Mapping[Ref, Json]) -> None:
        super().__init__(kube.credentials, silence=kube.silence)
        self._kube = kube
        self._objects = objects

    def open(self, method: str, path: str, **options: Any) -> Any:
        return self._kube.open(method, path, **options)

    async def serves(self, kind: Kind) -> bool:
        return any(ref.kind == kind for ref in self._objects) or await self._kube.serves(kind)

    async def get(self, kind: Kind, name: str, namespace: str = "") -> Json | None:
        ref = Ref(kind=kind, name=name, namespace=namespace if kind.namespaced else "")
        return self._objects.get(ref) or await self._kube.get(kind, name, namespace)

    async def each(
        self, kind: Kind, namespace: str = "", *, labels: str = "", fields: str = "", metadata_only: bool = False
    ) -> AsyncIterator[Json]:
        """Only the server can apply selectors, so a list with any shows the cluster as it is."""
        new = {ref: obj for ref, obj in self._objects.items() if ref.kind == kind and namespace in ("", ref.namespace)}
        new = {} if labels or fields else new
        if not new or await self._kube.serves(kind):
            async for obj in super().each(kind, namespace, labels=labels, fields=fields, metadata_only=metadata_only):
                yield new.pop(Ref.to(kind, obj).but(uid=""), obj) if new else obj
        for obj in new.values():
            yield obj


@asynccontextmanager
async def with_companions(context: Context, drafts: Sequence[Draft]) -> AsyncIterator[Context]:
    objects = {draft.ref: await draft.foreseen(context.kube) for draft in drafts if not draft.served}
    home = Cluster(_WithCompanions(context.kube, objects))
    try:
        yield replace(context, home=home)
    finally:
        await home.close()


async def plan_of(context: Context, draft: Draft, obj: Json) -> Plan | None:
    """None for a kind that is not a rollout."""
    if not (driver := draft.driver(context)):
        return None
    try:
        with as_flags(draft.flags):
            return await make_plan(driver, draft.kind, merged(obj, default_options(driver, obj)))
    except NotYet as error:
        raise BadInput(str(error)) from None


class Shown(NamedTuple):
    plans: dict[Ref, Plan | None]
    blocks: bool


async def show_plans(context: Context, drafts: Sequence[Draft], output: Format) -> Shown:
    reviews: dict[Ref, Review | PolicyReview | None] = {}
    blocks = False
    async with with_companions(context, drafts) as foreseen:
        for draft in (draft for draft in drafts if draft.served):
            with blaming(draft.origin):
                if draft.kind == FLEET_ROLLOUT:
                    blocks |= await _show_fleet(context, draft.manifest, output)
                elif draft.kind == MAINTENANCE_POLICY:
                    reviews[draft.ref] = await review_policy(foreseen, draft)
                elif plan := await plan_of(foreseen, draft, draft.manifest):
                    reviews[draft.ref] = await review(
                        foreseen, plan.warned(blockers=await missing_releases(context, plan))
                    )
                else:
                    reviews[draft.ref] = None
    if reviews:
        _show(reviews, output)
    plans = {ref: each.plan if isinstance(each, Review) else None for ref, each in reviews.items()}
    return Shown(plans, blocks or any(each and each.blocks for each in reviews.values()))


async def show_frozen(scope: Scope, name: str, output: Format) -> None:
    """With the pacing that the resource has now."""
    async with named(scope, name) as resource:
        if resource.ref.kind == FLEET_ROLLOUT:
            _show_checked(resource.obj, output)
            return
        plan = await read_plan(resource.context, resource.ref)
        if not plan or not (driver := resource.driver):
            raise BadInput(f"{resource.ref} has no stored plan. See: slipway status {resource.ref.argument}")
        options = driver.options(resource.obj)
        pacing = {name: getattr(options, name) for name in Policy.model_fields.keys() - Policy.PLANNED}
        shown = await review(resource.context, plan.but(policy=plan.policy.but(**pacing)))
        # Today's image need not be the one that it ran with.
        _show({resource.ref: replace(shown, agent_image="") if resource.summary.finished else shown}, output)


def _show(reviews: Mapping[Ref, Review | PolicyReview | None], output: Format) -> None:
    if output == Format.JSON:
        found = [each.json() if each else {"owner": ref.model_dump(mode="json")} for ref, each in reviews.items()]
        say_json(found[0] if len(found) == 1 else found)
    else:
        valid = "is valid. It is not a rollout over nodes, so it has no plan."
        say("\n\n".join("\n".join(each.lines()) if each else f"{ref} {valid}" for ref, each in reviews.items()))


@dataclass(frozen=True)
class ClusterPlan:
    cluster: ClusterStatus
    review: Review | None = None
    refusal: str = ""
    outage: str = ""

    @property
    def in_brief(self) -> str:
        return in_brief(self.review.plan) + ", and blocked" * self.review.blocks if self.review else "unreachable"

    @property
    def warnings(self) -> list[str]:
        unseen = [f"it cannot be planned from here, so the hub will check it: {self.outage}"] if self.outage else []
        return [f"{self.cluster.name}: {each}" for each in (self.review.plan.warnings if self.review else unseen)]


async def _plan_fleet(hub: Context, fleet: Json) -> list[ClusterPlan]:
    """Each member is read with the hub's account there, so this takes the right to read the members' Secrets."""
    spec = spec_of(fleet)
    members = {member.name: member for member in await list_members(hub)}
    clusters = choose_clusters(spec, list(members.values()))
    plans = await asyncio.gather(*(_plan_member(hub, fleet, spec, members[each.name], each) for each in clusters))
    if refusals := [f"{each.cluster.name}: {each.refusal}" for each in plans if each.refusal]:
        raise BadInput("\n".join(refusals))
    return plans


async def _plan_member(
    hub: Context, fleet: Json, spec: FleetSpec, member: Member, cluster: ClusterStatus
) -> ClusterPlan:
    ref = Ref.to(FLEET_ROLLOUT, fleet)
    kind = kind_of(fleet)
    options = options_for(spec.template, member, check=False)
    manifest = manifest_for(ref, ref.name, spec.template, options, check=False)
    try:
        there = await reach(hub, member)
    except (BadInput, NotYet) as error:
        return ClusterPlan(cluster, outage=first_line(str(error)))
    try:
        plan = await make_plan(DRIVERS[kind](there), kind, manifest)
        return ClusterPlan(cluster, await review(there, plan))
    except (BadInput, NotYet) as error:
        return ClusterPlan(cluster, refusal=str(error))
    except KubeError as error:
        return ClusterPlan(cluster, outage=first_line(str(error)))


async def fleet_warnings(hub: Context, fleet: Json) -> list[str]:
    """A FleetRollout that has begun is not planned again, since it has changed its members."""
    if dig(fleet, "status", "clusters"):
        return []
    return [warning for each in await _plan_fleet(hub, fleet) for warning in each.warnings]


async def _show_fleet(hub: Context, fleet: Json, output: Format) -> bool:
    """Whether something will block in any cluster."""
    plans = await _plan_fleet(hub, fleet)
    blocks = any(each.review and each.review.blocks for each in plans)
    if output == Format.JSON:
        clusters = [
            {"name": each.cluster.name, "stage": each.cluster.stage, "outage": each.outage}
            | {"plan": each.review and each.review.json()}
            for each in plans
        ]
        say_json({"owner": Ref.to(FLEET_ROLLOUT, fleet).model_dump(mode="json"), "clusters": clusters})
        return blocks
    lines = outline_lines(fleet, [(each.cluster, each.in_brief) for each in plans])
    if warnings := [warning for each in plans for warning in each.warnings]:
        lines += ["", "Warnings:", *(f"  {warning}" for warning in warnings)]
    for each in plans:
        if each.review:
            lines += ["", f"In {each.cluster.name}:", *(f"  {line}".rstrip() for line in each.review.lines()[1:])]
    say(*lines)
    return blocks


def _show_checked(fleet: Json, output: Format) -> None:
    ref = Ref.to(FLEET_ROLLOUT, fleet)
    if not (lines := checked_lines(fleet)):
        raise BadInput(f"It has no plan yet. See: slipway status {ref}")
    if output == Format.JSON:
        say_json({"owner": ref.model_dump(mode="json"), "clusters": clusters_json(fleet)})
    else:
        say(*lines)
