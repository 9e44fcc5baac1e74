"""Running a command again goes on with its work. This finds that work, whatever name it was given."""

import itertools
from collections.abc import Sequence
from contextlib import suppress

from slipway_operator.activities.context import Context
from slipway_operator.core.decisions import decisions_of
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, dig, is_deleting, name_of
from slipway_operator.core.status import PREFIX, summary_of
from slipway_operator.starter.drafts import MANAGER, Draft, request_of
from slipway_operator.starter.views.text import warn


async def of_a_command(context: Context, draft: Draft, *, is_named: bool) -> Draft:
    """For a resource that a command built. Without --name it is numbered, if the last of its name has ended."""
    stem = draft.ref.name
    for obj in [] if is_named else await _made_by_commands(context, draft):
        if _is_under_way(obj) and (again := await _repeating(context, draft, obj)):
            return again
    for number in itertools.count(2):
        existing = await draft.stored(context.kube)
        if is_named or not existing or _is_under_way(existing):
            break
        draft = draft.but(name=f"{stem}-{number}")
    if not existing or not _is_under_way(existing):
        return draft
    if again := await _repeating(context, draft, existing):
        return again
    # Repeating a command with fewer flags must not lift the limits on a rollout that is under way.
    raise BadInput(
        f"{draft.ref} is under way with other options. Follow it with `slipway watch {draft.ref}`, "
        f"change its pacing with `slipway set {draft.ref}`, cancel it, or start another with --name."
    )


async def of_a_file(context: Context, drafts: Sequence[Draft]) -> list[Draft]:
    """Documents with a generateName keep their last names for as long as any of the file's work is under way."""
    if not any(draft.name_prefix for draft in drafts):
        return list(drafts)
    found: dict[Ref, Draft] = {}
    for draft in drafts:
        for obj in await _made_by_commands(context, draft) if draft.name_prefix else []:
            is_free = draft.but(name=name_of(obj)).ref not in found
            fits = is_free and name_of(obj).startswith(draft.name_prefix)
            if fits and (again := await _repeating(context, draft, obj)):
                draft = again
                break
        found[draft.ref] = draft
    stored = [await draft.stored(context.kube) for draft in found.values() if draft.served]
    if any(obj and _is_under_way(obj) for obj in stored):
        return list(found.values())
    # New work gets new names, but a second copy of a hook would run twice.
    return [new if new.served else old for new, old in zip(drafts, found.values(), strict=True)]


def _is_under_way(obj: Json) -> bool:
    return not (summary_of(obj).finished or is_deleting(obj))


async def _made_by_commands(context: Context, draft: Draft) -> list[Json]:
    """Those under way come first, and then the newest."""
    listed = await context.kube.list_if_served(draft.kind, draft.ref.namespace)
    found = [obj for obj in listed if MANAGER in _annotations_by_manager(obj) and not is_deleting(obj)]
    return sorted(found, key=lambda obj: (_is_under_way(obj), obj["metadata"]["creationTimestamp"]), reverse=True)


async def _repeating(context: Context, draft: Draft, obj: Json) -> Draft | None:
    """The draft that leaves `obj` as it is, or None if it asks for something else. What was set since stays."""
    asked = annotations_of(draft.manifest)
    driver = draft.driver(context)
    frozen = {PREFIX + name.replace("_", "-") for name in driver.options_model.PLANNED} if driver else set(asked)
    steered = {key for key in _steered(obj) & asked.keys() - frozen if asked[key] != annotations_of(obj).get(key)}
    again = draft.but(name=name_of(obj), annotations={key: asked[key] for key in asked.keys() - steered})
    with suppress(BadInput):  # The server may refuse to make one resource into another.
        if request_of(await again.dry_run(context.kube)) == request_of(obj):
            for key in sorted(steered):
                now = annotations_of(obj).get(key, "(default)")
                warn(f"warning: {again.ref} keeps {key.removeprefix(PREFIX)}={now}, which has been set since.")
            return again
    return None


def _steered(obj: Json) -> set[str]:
    """An option that was removed has no manager, and is known only from the log."""
    logged = {PREFIX + each.subject.partition("=")[0] for each in decisions_of(obj) if each.verb == "set"}
    return logged.union(*(keys for manager, keys in _annotations_by_manager(obj).items() if manager != MANAGER))


def _annotations_by_manager(obj: Json) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for entry in dig(obj, "metadata", "managedFields", default=[]):
        keys = dig(entry, "fieldsV1", "f:metadata", "f:annotations", default={})
        found.setdefault(entry.get("manager", ""), set()).update(key.removeprefix("f:") for key in keys)
    return found
