"""Starts work: every document is checked, tried on the server and planned before the first one is written."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import replace

import typer

from slipway_operator.activities.context import Context
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.rollout.engine import signature_of
from slipway_operator.activities.rollout.hooks.models import NODE_HOOK
from slipway_operator.activities.rollout.plan.store import plan_ref
from slipway_operator.core.controls import Controls
from slipway_operator.core.decisions import PLAN_TOKEN
from slipway_operator.core.errors import BadInput
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import NAMESPACE, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, finalizers_of, is_deleting
from slipway_operator.core.plan import DIFFERENCES
from slipway_operator.core.status import CONFIRMED_PLAN, PREFIX, summary_of
from slipway_operator.core.text import first_line, some
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter import reruns
from slipway_operator.starter.built_in import BuiltInWorker, built_in_for
from slipway_operator.starter.drafts import Draft, blaming, drafts_of, request_of
from slipway_operator.starter.flags import Format, Launch, Scope
from slipway_operator.starter.helm_releases import with_helm_warnings
from slipway_operator.starter.manifests import Document
from slipway_operator.starter.plans import fleet_warnings, plan_of, show_plans, with_companions
from slipway_operator.starter.resources import Resource, connected
from slipway_operator.starter.views.plan import section_lines
from slipway_operator.starter.views.progress import follow_all
from slipway_operator.starter.views.text import say, warn
from slipway_operator.worker.connections import connect_temporal
from slipway_operator.worker.settings import Settings

First = Callable[[], Awaitable[Resource]] | None
"""What to do to another resource once nothing more can refuse the work, just before it is written."""
Follow = Callable[..., Awaitable[None]]
"""`follow_all`, or something in its place that takes the resources and `attended`."""


async def apply(scope: Scope, documents: Sequence[Document], flags: Mapping[str, str], how: Launch) -> None:
    async with connected(scope) as context:
        drafts = await drafts_of(context, documents, flags, scope.namespace)
        if how.plan:
            await _only_plan(context, drafts, how.output)
        else:
            worker = await built_in_for(context, [draft.kind for draft in drafts])
            await _start(context, worker, await reruns.of_a_file(context, drafts), how)


async def launch(
    context: Context,
    kind: Kind,
    stem: str,
    spec: Json,
    flags: Mapping[str, str],
    how: Launch,
    first: First = None,
    follow: Follow = follow_all,
) -> None:
    """Start a cluster-scoped resource that a command built, or go on with the one that it built the last time."""
    (draft,) = await drafts_of(context, [Document("", kind.new(how.name or stem) | {"spec": spec})], flags, None)
    if how.plan:
        await _only_plan(context, [draft], how.output)
        return
    worker = await built_in_for(context, [kind])
    draft = await reruns.of_a_command(context, draft, is_named=bool(how.name))
    await _start(context, worker, [draft], how, first, follow)


async def _only_plan(context: Context, drafts: Sequence[Draft], output: Format) -> None:
    if (await show_plans(context, drafts, output)).blocks:
        raise typer.Exit(1)


async def _start(
    context: Context,
    worker: BuiltInWorker | None,
    drafts: Sequence[Draft],
    how: Launch,
    first: First = None,
    follow: Follow = follow_all,
) -> None:
    stored = {draft.ref: obj for draft in drafts if draft.served and (obj := await draft.stored(context.kube))}
    begun = {draft.ref for draft in drafts if await _has_begun(context, draft, stored.get(draft.ref))}
    confirmed = {ref: annotations_of(obj).get(CONFIRMED_PLAN, "") for ref, obj in stored.items()}
    if not worker:
        drafts = [_confirming(draft, confirmed[draft.ref] if draft.ref in begun else "") for draft in drafts]
        planned = {draft.ref for draft in drafts if draft.ref in begun and draft.driver(context)}
        resources = (await _write(context, drafts, first, planned))[bool(first) :]
        if how.wait:
            await follow(resources)
        elif len(resources) == 1:
            say(f"To follow it, run: slipway watch {resources[0].ref.argument}")
        return
    unplanned = [draft for draft in drafts if draft.ref not in begun]
    foreseen = [replace(draft, manifest=await draft.foreseen(context.kube)) for draft in unplanned]
    plans = (await show_plans(context, foreseen, Format.TEXT)).plans
    shown = {ref: plan.id if plan else "" for ref, plan in plans.items()}
    drafts = [_confirming(draft, (confirmed | shown).get(draft.ref, "")) for draft in drafts]
    for draft in unplanned:
        if draft.served and draft.served.standing:
            warn(f"warning: {draft.ref} will act only while a slipway command serves it. It wants the Helm chart.")

    async def write(fenced: Context) -> list[Resource]:
        written = await _write(fenced, drafts, first, planned={*begun, *shown})
        return [await _planning_again(each) if each.ref.but(uid="") in shown else each for each in written]

    is_new = any(confirmed.get(ref) != plan for ref, plan in shown.items())
    async with worker.starting(write, is_new=is_new, yes=how.yes) as resources:
        await follow(resources[bool(first) :], attended=True)


async def _has_begun(context: Context, draft: Draft, obj: Json | None) -> bool:
    """Whether it is past planning. A rollout that only exists, or that was refused, is not."""
    if not (obj and draft.served and draft.served.rollout):
        return bool(obj)
    resource = Resource(context, draft.served, obj)
    if resource.has_no_workflow or resource.summary.finished or resource.summary.stage or Controls.of(obj).stop:
        return True
    try:
        return bool(await context.kube.read(plan_ref(context.namespace, resource.ref)))
    except KubeError as error:
        if error.code != 403:
            raise
        return draft.served.rollout.finalizer in finalizers_of(obj)


def _confirming(draft: Draft, plan_id: str) -> Draft:
    """The worker freezes no other plan. An id that the file itself gives wins."""
    return draft.but(annotations={CONFIRMED_PLAN: plan_id} | annotations_of(draft.manifest)) if plan_id else draft


async def _planning_again(resource: Resource) -> Resource:
    """The worker refused to plan it, but this command has just done so."""
    tokens = [each.token for each in resource.summary.questions if each.token.startswith(PLAN_TOKEN)]
    if not (tokens and resource.is_current):
        return resource
    obj = await resource.context.kube.edit(resource.ref, lambda _: annotate({PREFIX + "retry": tokens[0]}))
    return replace(resource, obj=obj or resource.obj)


async def _write(context: Context, drafts: Sequence[Draft], first: First, planned: Collection[Ref]) -> list[Resource]:
    """Returns the resource that `first` changed, and then the drafts'. The `planned` are not planned here again."""
    outcomes = []
    async with with_companions(context, drafts) as foreseen:
        for draft in drafts:
            with blaming(draft.origin):
                outcome, obj = await _rehearse(context, draft, drafts)
                if outcome != "unchanged" and draft.served and draft.ref not in planned:
                    await _warn_of_plan(foreseen, draft, obj)
            outcomes.append(outcome)
    await _require_temporal()
    resources = [await first()] if first else []
    guards = []
    for draft, outcome in zip(drafts, outcomes, strict=True):  # Companions come first, so the worker sees them.
        stored = await draft.write(context.kube)
        summary = summary_of(stored)
        say(f"{draft.ref} {outcome}" + (f"; it has already ended ({summary.phase})" if summary.finished else ""))
        resources += [Resource(context, draft.served, stored)] if draft.served else []
        guards += [str(draft.ref)] if draft.kind in (NODE_HOOK, HEALTH_CHECK) and outcome != "unchanged" else []
        if guards and summary.stage and not summary.finished:
            warn(f"warning: {draft.ref} keeps the plan that it has, without the change to {some(guards)}.")
    return resources


async def _rehearse(context: Context, draft: Draft, drafts: Sequence[Draft]) -> tuple[str, Json]:
    """What a write would do (created, configured or unchanged), and the object that it would leave."""
    ref = draft.ref
    before = await context.kube.read(ref)
    home = next((each for each in drafts if (each.kind, each.ref.name) == (NAMESPACE, ref.namespace)), None)
    homeless = home and not await context.kube.read(home.ref)
    after = await draft.dry_run(context.kube, stand_in="default" if homeless else "")
    if not before:
        del after["metadata"]["uid"]
        return "created", after
    if is_deleting(before):
        raise BadInput(f"{ref} is being deleted. Use another name, or see that through: slipway watch {ref.argument}")
    if request_of(before) == request_of(after):
        return "unchanged", after
    driver = draft.driver(context)
    is_frozen = driver and (summary_of(before).finished or driver.finalizer in finalizers_of(before))
    if driver and is_frozen and signature_of(driver, before) != signature_of(driver, after):
        raise BadInput(f"{ref} already has its plan, and this would change it. Use another name, or delete it.")
    return "configured", after


async def _warn_of_plan(context: Context, draft: Draft, obj: Json) -> None:
    """Plan a resource to print its warnings, and to refuse now what the worker would refuse later."""
    try:
        if plan := await plan_of(context, draft, obj):
            warnings = (await with_helm_warnings(context, plan)).warnings
            if differences := section_lines(plan.detail.get(DIFFERENCES, {})):
                say(*differences[1:], "")
        else:
            warnings = await fleet_warnings(context, obj) if draft.kind == FLEET_ROLLOUT else []
    except KubeError as error:
        if error.code != 403:
            raise
        warnings = [f"only the worker can plan {draft.ref}: {first_line(str(error))}"]
    for warning in warnings:
        warn(f"warning: {warning}")


async def _require_temporal() -> None:
    """Commands need no Temporal. But a user who names one that is down would wait for work that cannot begin."""
    settings = Settings.load().with_profile()
    if "temporal_address" in settings.model_fields_set:
        await connect_temporal(settings)
