"""Starts work: every document is checked, tried on the server and planned before the first one is written."""

import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.activities.rollout.engine import make_plan, signature_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NAMESPACE, Kind
from slipway_operator.core.model import Json
from slipway_operator.core.objects import finalizers_of, is_deleting
from slipway_operator.core.plan import Plan
from slipway_operator.core.status import summary_of
from slipway_operator.core.text import first_line, some
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter import plans as fleet_plans
from slipway_operator.starter.built_in import Host, host_for
from slipway_operator.starter.drafts import Draft, as_flags, blaming, drafts_of, request_of
from slipway_operator.starter.flags import Format, Launch
from slipway_operator.starter.helm_releases import with_helm_warnings
from slipway_operator.starter.manifests import Document
from slipway_operator.starter.resources import Target
from slipway_operator.starter.views import plan as plan_view
from slipway_operator.starter.views.progress import follow_all
from slipway_operator.starter.views.text import say, warn
from slipway_operator.worker.connections import connect_temporal
from slipway_operator.worker.settings import Settings

First = Callable[[], Awaitable[None]] | None
"""What to do once nothing more can refuse the work, just before it is written."""


async def preview(
    context: Context, documents: Sequence[Document], flags: Mapping[str, str], namespace: str | None, output: Format
) -> None:
    await _show_plans(context, await drafts_of(context, documents, flags, namespace), flags, output)


async def _show_plans(context: Context, drafts: Sequence[Draft], flags: Mapping[str, str], output: Format) -> None:
    plans = []
    companions = [draft for draft in drafts if not draft.served]
    for draft in drafts[len(companions) :]:
        with blaming(draft.origin):
            if draft.kind == FLEET_ROLLOUT:
                await fleet_plans.show(context, draft.manifest, output)
            else:
                plan = await _plan(context, draft, draft.manifest, flags, companions)
                plans.append((draft.ref, plan and await with_helm_warnings(context, plan)))
    if plans:
        plan_view.show(plans, output)


async def apply(
    context: Context,
    documents: Sequence[Document],
    flags: Mapping[str, str],
    namespace: str | None,
    *,
    wait: bool,
    yes: bool = False,
) -> None:
    drafts = await drafts_of(context, documents, flags, namespace)
    host = await host_for(context, [draft.kind for draft in drafts])
    await _start(context, host, drafts, flags, Launch(wait=wait, yes=yes))


async def launch(
    context: Context, kind: Kind, stem: str, spec: Json, flags: Mapping[str, str], how: Launch, first: First = None
) -> None:
    """Start a cluster-scoped resource that a command built. Its name is `stem`, numbered if that one has ended."""
    manifest = kind.new(how.name or stem) | {"spec": spec}
    documents, meta = [Document("", manifest)], manifest["metadata"]
    if how.plan:
        return await preview(context, documents, flags, None, how.output)
    host = await host_for(context, [kind])
    for number in itertools.count(2):
        (draft,) = await drafts_of(context, documents, flags, None)
        existing = await _stored(context, draft)
        if how.name or not existing or not (summary_of(existing).finished or is_deleting(existing)):
            break
        meta["name"] = f"{stem}-{number}"
    # Repeating a command with fewer flags must not lift the limits on a rollout that is under way.
    under_way = existing and not summary_of(existing).finished
    if existing and under_way and request_of(await draft.dry_run(context.kube)) != request_of(existing):
        raise BadInput(
            f"{draft.ref} is under way with other options. Follow it with `slipway watch {draft.ref}`, "
            f"change its pacing with `slipway set {draft.ref}`, cancel it, or start another with --name."
        )
    return await _start(context, host, [draft], flags, how, first)


async def _stored(context: Context, draft: Draft) -> Json | None:
    return await context.kube.read(draft.ref) if await context.kube.serves(draft.kind) else None


async def _start(
    context: Context,
    host: Host | None,
    drafts: Sequence[Draft],
    flags: Mapping[str, str],
    how: Launch,
    first: First = None,
) -> None:
    if not host:
        targets = await _write(context, drafts, flags, first, warns=True)
        if how.wait:
            await follow_all(targets)
        elif len(targets) == 1:
            say(f"To follow it, run: slipway watch {targets[0].ref.argument}")
        return
    new = [draft for draft in drafts if draft.served and not await _stored(context, draft)]
    if new:
        await _show_plans(context, [*(draft for draft in drafts if not draft.served), *new], flags, Format.TEXT)
    for draft in new:
        if draft.served and draft.served.standing:
            warn(f"warning: {draft.ref} will act only while a slipway command runs. It wants the Helm chart.")
    async with host.starting([draft.ref for draft in drafts], is_new=bool(new), yes=how.yes):
        await follow_all(await _write(context, drafts, flags, first, warns=not new), attended=True)


async def _write(
    context: Context, drafts: Sequence[Draft], flags: Mapping[str, str], first: First, *, warns: bool
) -> list[Target]:
    changing: list[Draft] = []
    rehearsed = []
    for draft in drafts:
        with blaming(draft.origin):
            outcome = await _rehearse(context, draft, flags, changing, warns=warns)
        rehearsed.append((draft, outcome))
        changing += [draft] if outcome != "unchanged" and not draft.served else []
    await _require_temporal()
    if first:
        await first()
    targets = []
    for draft, outcome in rehearsed:
        stored = await draft.write(context.kube)
        summary = summary_of(stored)
        say(f"{draft.ref} {outcome}" + (f"; it has already ended ({summary.phase})" if summary.finished else ""))
        targets += [Target(context, draft.served, stored)] if draft.served else []
    return targets


async def _rehearse(
    context: Context, draft: Draft, flags: Mapping[str, str], changing: Sequence[Draft], *, warns: bool
) -> str:
    """What a write would do: created, configured or unchanged. `changing` are companions that will be written first."""
    kube, ref = context.kube, draft.ref
    before = await kube.read(ref)
    homeless = not before and any((each.kind, each.ref.name) == (NAMESPACE, ref.namespace) for each in changing)
    after = await draft.dry_run(kube, stand_in="default" if homeless else "")
    if before and is_deleting(before):
        raise BadInput(f"{ref} is being deleted. Wait until it is gone, or use another name.")
    if before and request_of(before) == request_of(after):
        return "unchanged"
    driver = draft.served.rollout(context) if draft.served and draft.served.rollout else None
    if before and driver and (summary_of(before).finished or driver.finalizer in finalizers_of(before)):
        if signature_of(driver, before) != signature_of(driver, after):
            raise BadInput(f"{ref} already has its plan, and this would change it. Use another name, or delete it.")
        return "configured"
    if not before:
        del after["metadata"]["uid"]
    try:
        plan = await _plan(context, draft, after, flags, changing)
        of_members = await fleet_plans.warnings_for(context, after) if draft.kind == FLEET_ROLLOUT else []
    except KubeError as error:
        if error.code != 403:
            raise
        warn(f"warning: only the worker can plan {ref}: {first_line(str(error))}")
    else:
        if warns:
            for warning in (await with_helm_warnings(context, plan)).warnings if plan else of_members:
                warn(f"warning: {warning}")
    return "configured" if before else "created"


async def _plan(
    context: Context, draft: Draft, obj: Json, flags: Mapping[str, str], unwritten: Sequence[Draft]
) -> Plan | None:
    """None for a kind that is not a rollout."""
    if not (draft.served and draft.served.rollout):
        return None
    try:
        with as_flags(flags):
            return await make_plan(draft.served.rollout(context), draft.kind, obj)
    except (BadInput, NotYet) as error:
        names = some(str(each.ref) for each in unwritten)
        advice = f"\nPlanning sees only the cluster. If it needs {names}, apply that with kubectl first."
        raise BadInput(f"{error}{advice if unwritten else ''}") from None


async def _require_temporal() -> None:
    """Commands need no Temporal. But a user who names one that is down would wait for work that cannot begin."""
    settings = Settings.load().with_profile()
    if "temporal_address" in settings.model_fields_set:
        await connect_temporal(settings)
