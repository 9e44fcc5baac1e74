"""Starts work: every document is checked, tried on the server and planned before the first one is written."""

import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from slipway_operator.activities.context import Context
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.rollout.engine import signature_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NAMESPACE, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import finalizers_of, is_deleting
from slipway_operator.core.plan import Plan
from slipway_operator.core.status import summary_of
from slipway_operator.core.text import first_line
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.built_in import BuiltInWorker, built_in_for
from slipway_operator.starter.drafts import Draft, blaming, drafts_of, request_of
from slipway_operator.starter.flags import Format, Launch, Scope
from slipway_operator.starter.helm_releases import with_helm_warnings
from slipway_operator.starter.manifests import Document
from slipway_operator.starter.plans import fleet_warnings, plan_of, show_plans
from slipway_operator.starter.resources import Resource, connected
from slipway_operator.starter.views.progress import follow_all
from slipway_operator.starter.views.text import say, warn
from slipway_operator.worker.connections import connect_temporal
from slipway_operator.worker.settings import Settings

_FRESH_FOR = timedelta(minutes=5)
"""A plan that took longer to be confirmed is made again, since the cluster may have changed."""
First = Callable[[], Awaitable[None]] | None
"""What to do once nothing more can refuse the work, just before it is written."""


async def apply(scope: Scope, documents: Sequence[Document], flags: Mapping[str, str], how: Launch) -> None:
    async with connected(scope) as context:
        drafts = await drafts_of(context, documents, flags, scope.namespace)
        if how.plan:
            await show_plans(context, drafts, how.output)
        else:
            await _start(context, await built_in_for(context, [draft.kind for draft in drafts]), drafts, how)


async def launch(
    context: Context, kind: Kind, stem: str, spec: Json, flags: Mapping[str, str], how: Launch, first: First = None
) -> None:
    """Start a cluster-scoped resource that a command built. Its name is `stem`, numbered if that one has ended."""
    manifest = kind.new(how.name or stem) | {"spec": spec}
    documents = [Document("", manifest)]
    if how.plan:
        await show_plans(context, await drafts_of(context, documents, flags, None), how.output)
        return
    worker = await built_in_for(context, [kind])
    for number in itertools.count(2):
        (draft,) = await drafts_of(context, documents, flags, None)
        existing = await _stored(context, draft)
        if how.name or not existing or not (summary_of(existing).finished or is_deleting(existing)):
            break
        manifest["metadata"]["name"] = f"{stem}-{number}"
    # Repeating a command with fewer flags must not lift the limits on a rollout that is under way.
    under_way = existing and not summary_of(existing).finished
    if existing and under_way and request_of(await draft.dry_run(context.kube)) != request_of(existing):
        raise BadInput(
            f"{draft.ref} is under way with other options. Follow it with `slipway watch {draft.ref}`, "
            f"change its pacing with `slipway set {draft.ref}`, cancel it, or start another with --name."
        )
    await _start(context, worker, [draft], how, first)


async def _stored(context: Context, draft: Draft) -> Json | None:
    return await context.kube.read(draft.ref) if await context.kube.serves(draft.kind) else None


async def _start(
    context: Context, worker: BuiltInWorker | None, drafts: Sequence[Draft], how: Launch, first: First = None
) -> None:
    if not worker:
        resources = await _write(context, drafts, first, shown={})
        if how.wait:
            await follow_all(resources)
        elif len(resources) == 1:
            say(f"To follow it, run: slipway watch {resources[0].ref.argument}")
        return
    new = [draft for draft in drafts if draft.served and not await _stored(context, draft)]
    shown = await show_plans(context, [*(draft for draft in drafts if not draft.served), *new], Format.TEXT)
    stale_at = datetime.now(UTC) + _FRESH_FOR
    for draft in new:
        if draft.served and draft.served.standing:
            warn(f"warning: {draft.ref} will act only while a slipway command runs. It wants the Helm chart.")
    async with worker.starting([draft.ref for draft in drafts], is_new=bool(new), yes=how.yes):
        resources = await _write(context, drafts, first, shown if datetime.now(UTC) < stale_at else {})
        await follow_all(resources, attended=True)


async def _write(
    context: Context, drafts: Sequence[Draft], first: First, shown: Mapping[Ref, Plan | None]
) -> list[Resource]:
    """`shown` has the plans that a person has just confirmed, when this command is the worker."""
    changing: list[Draft] = []
    rehearsed = []
    for draft in drafts:
        with blaming(draft.origin):
            outcome = await _rehearse(context, draft, changing, is_planned=draft.ref in shown)
        rehearsed.append((draft, outcome))
        changing += [draft] if outcome != "unchanged" and not draft.served else []
        # Companions come first. One that changes, such as a NodeHook, may change the plan, so then the worker plans.
        if not changing and (plan := shown.get(draft.ref)) and (driver := draft.driver(context)):
            context.confirmed_plans[draft.ref] = plan, driver.options(draft.manifest)
    await _require_temporal()
    if first:
        await first()
    resources = []
    for draft, outcome in rehearsed:
        stored = await draft.write(context.kube)
        summary = summary_of(stored)
        say(f"{draft.ref} {outcome}" + (f"; it has already ended ({summary.phase})" if summary.finished else ""))
        resources += [Resource(context, draft.served, stored)] if draft.served else []
    return resources


async def _rehearse(context: Context, draft: Draft, changing: Sequence[Draft], *, is_planned: bool) -> str:
    """What a write would do: created, configured or unchanged. `changing` are companions that will be written first."""
    ref = draft.ref
    before = await context.kube.read(ref)
    homeless = not before and any((each.kind, each.ref.name) == (NAMESPACE, ref.namespace) for each in changing)
    after = await draft.dry_run(context.kube, stand_in="default" if homeless else "")
    if before and is_deleting(before):
        raise BadInput(f"{ref} is being deleted. Wait until it is gone, or use another name.")
    if before and request_of(before) == request_of(after):
        return "unchanged"
    driver = draft.driver(context)
    if before and driver and (summary_of(before).finished or driver.finalizer in finalizers_of(before)):
        if signature_of(driver, before) != signature_of(driver, after):
            raise BadInput(f"{ref} already has its plan, and this would change it. Use another name, or delete it.")
        return "configured"
    if not before:
        del after["metadata"]["uid"]
    if not is_planned:
        await _warn_of_plan(context, draft, after, changing)
    return "configured" if before else "created"


async def _warn_of_plan(context: Context, draft: Draft, obj: Json, changing: Sequence[Draft]) -> None:
    """Plan a resource to print its warnings, and to refuse now what the worker would refuse later."""
    try:
        if plan := await plan_of(context, draft, obj, changing):
            warnings = (await with_helm_warnings(context, plan)).warnings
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
