"""`rollback` and `certs`. Each is a custom Operation, so RBAC, locks and audit apply."""

import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Annotated

import typer

from slipway_operator.activities.context import Context
from slipway_operator.activities.kubeadm.certificates import Certificate
from slipway_operator.activities.kubeadm.discovery import read_control_plane, read_masters
from slipway_operator.activities.kubeadm.models import (
    OPERATION,
    REPORT_CERTIFICATES,
    ROLL_BACK,
    ROLL_BACK_CONTROL_PLANE,
)
from slipway_operator.activities.kubeadm.plan import certificate_report_spec
from slipway_operator.activities.kubeadm.rollback import is_rollback, nodes_asked_for, part_asked_for, rollback_spec
from slipway_operator.activities.kubeadm.steps import KUBELET_BEFORE
from slipway_operator.activities.kubeadm.trial import refuse_if_committed
from slipway_operator.activities.kubeadm.way_back import version_before, way_back_spec
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import NODE, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import essentials, kubelet_version
from slipway_operator.core.objects import annotations_of, dig, fit, name_of
from slipway_operator.core.progress import State
from slipway_operator.core.status import PREFIX, Phase
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import changes_to
from slipway_operator.starter.built_in import built_in_for
from slipway_operator.starter.flags import Format, Launch, OnlyPlan, Output, PacingFlags, ScopeFlags, Wait, Yes
from slipway_operator.starter.launch import First, launch
from slipway_operator.starter.resources import Resource, connected, everything, find, kind_named, served_kinds
from slipway_operator.starter.steer import request_cancel
from slipway_operator.starter.views.status import unheard
from slipway_operator.starter.views.text import say, say_json, table, warn

_INHERITED = (
    *("binary-dir", "drain-force", "drain-delete-emptydir-data", "drain-grace-period", "drain-timeout"),
    *("ignore-do-not-evict", "wait-for-pods"),
)
_PURPOSE = f"{PREFIX}purpose"
_WITHOUT_IT = "If the upgrade has been deleted, leave out its name, and give the earlier version with --to."
_REPORT_PATIENCE = timedelta(minutes=5)
_UNHEARD_AFTER = timedelta(seconds=10)


async def rollback(
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="The upgrade. Without it, give --to.")] = "",
    node: Annotated[list[str] | None, typer.Option("--node", metavar="NODE", help="This node. Repeatable.")] = None,
    selector: Annotated[
        str, typer.Option("--selector", "-l", metavar="SELECTOR", help="The nodes with these labels.")
    ] = "",
    control_plane: Annotated[
        bool, typer.Option("--control-plane", help="Take back a trial or a patch of the control plane, not kubelets.")
    ] = False,
    to: Annotated[
        str, typer.Option("--to", metavar="VERSION", help="A kubelet that the nodes have kept, or the earlier patch.")
    ] = "",
    cancel: Annotated[bool, typer.Option("--cancel", help="First cancel the upgrade, unless it has ended.")] = False,
    plan: OnlyPlan = False,
    output: Output = Format.TEXT,
    wait: Wait = False,
    yes: Yes = False,
    *,
    scope: ScopeFlags,
    pacing: PacingFlags,
) -> None:
    if not (name or to or control_plane):
        raise BadInput("Give the NAME of the upgrade, or the kubelet's version with --to.")
    if cancel and not name:
        raise BadInput("--cancel: give the NAME of the upgrade that is to be cancelled.")
    if bool(node) + bool(selector) + control_plane != 1:
        raise BadInput("Say which nodes to roll back, with one of --node, --selector and --control-plane.")
    try:
        version = Version.parse(to) if to else None
    except ValueError as error:
        raise BadInput(f"--to: {error}.") from None
    how = Launch(plan=plan, output=output, wait=wait, yes=yes)
    async with connected(scope) as context:
        if control_plane:
            await _roll_back_control_plane(context, name, version, pacing, how, cancel=cancel)
        else:
            await _roll_back(context, name, node or [], selector, version, pacing, how, cancel=cancel)


async def _roll_back_control_plane(
    context: Context, name: str, to: Version | None, pacing: Mapping[str, str], how: Launch, *, cancel: bool
) -> None:
    upgrade = await _find_upgrade(context, name) if name else None
    if upgrade and not dig(upgrade.obj, "spec", "upgrade"):
        raise BadInput(f"{upgrade.ref} is not an upgrade. To see those that there are, run: slipway list operation")
    plane = await read_control_plane(context.kube)
    version = to or version_before(plane, await read_plan(context, upgrade.ref) if upgrade else None)
    refuse_if_committed(plane, await read_masters(context.kube), version)
    under_way = await _under_way(context)
    for each in [] if how.plan else under_way:
        is_named = upgrade and each.ref == upgrade.ref
        if dig(each.obj, "spec", "upgrade") and not (Controls.of(each.obj).stop or (cancel and is_named)):
            end = "Add --cancel to end it" if is_named else f"Name it, and add --cancel: {each.ref.argument}"
            raise BadInput(f"{each.ref} has not ended, and would undo the rollback. {end}")
    if not (under_way or plane.trials or max([plane.configured or version, *plane.versions()]) > version):
        raise BadInput(f"The control plane is not on trial, and is no newer than {version}. Nothing is to go back.")
    options = _inherited(upgrade, "binary-dir", "ignore-findings") | {**pacing, _PURPOSE: ROLL_BACK_CONTROL_PLANE}
    first = _cancelling(upgrade) if cancel else None
    await launch(context, OPERATION, "rollback-control-plane", way_back_spec(version), options, how, first)


async def _under_way(context: Context) -> list[Resource]:
    operations = [served for served in served_kinds() if served.kind == OPERATION]
    return [each for each in await everything(context, None, operations) if not each.summary.finished]


def _inherited(upgrade: Resource | None, *options: str) -> dict[str, str]:
    given = annotations_of(upgrade.obj) if upgrade else {}
    return {PREFIX + key: given[PREFIX + key] for key in options if PREFIX + key in given}


def _cancelling(upgrade: Resource | None) -> First:
    is_going_on = upgrade and not upgrade.summary.finished
    return partial(request_cancel, upgrade, wait=False, needs_worker=False) if upgrade and is_going_on else None


async def _roll_back(
    context: Context,
    name: str,
    names: Sequence[str],
    selector: str,
    to: Version | None,
    pacing: Mapping[str, str],
    how: Launch,
    *,
    cancel: bool,
) -> None:
    """A selector takes only the nodes that need a rollback. A node that is named is taken in any case."""
    everyone = [essentials(node) async for node in context.kube.each(NODE)]
    asked = {name_of(node): node for node in nodes_asked_for(everyone, names, selector)}
    upgrade = await _find_upgrade(context, name) if name else None
    before, unfinished = await _ask_records(upgrade, asked) if upgrade else ({}, set())
    versions = dict.fromkeys(asked, to) if to else before
    if upgrade and (untouched := set(names) - versions.keys() if versions else set(asked)):
        ref = upgrade.ref
        raise BadInput(f"{ref} has replaced no kubelet on {some(untouched)}. See: slipway status {ref.argument}")
    under_way = await _under_way(context)
    wanted = _begun_already(under_way, versions, asked) or {
        node: version
        for node, version in versions.items()
        if node in names
        or (node in unfinished and node in before)
        or version < (kubelet_version(asked[node]) or version)
    }
    if not wanted:
        raise BadInput(f"--selector: no kubelet is newer than the one to put back, on {some(asked)}.")
    going_on = upgrade if upgrade and not upgrade.summary.finished else None
    if not how.plan:
        others = [each for each in under_way if not (cancel and upgrade and each.ref == upgrade.ref)]
        await _refuse_if_undone(others, {node: asked[node] for node in wanted}, named=upgrade)
    if going_on and not cancel:
        warn(f"warning: {going_on.ref} goes on with its other nodes. To end it: slipway cancel {going_on.ref.argument}")
    spec = rollback_spec(wanted, everyone, (await read_control_plane(context.kube)).versions())
    options = _inherited(upgrade, *_INHERITED) | {**pacing, _PURPOSE: ROLL_BACK}
    stem = fit(f"rollback-{min(wanted)}" + (f"-and-{len(wanted) - 1}-more" if len(wanted) > 1 else ""), 60)
    await launch(context, OPERATION, stem, spec, options, how, _cancelling(upgrade) if cancel else None)


async def _find_upgrade(context: Context, name: str) -> Resource:
    try:
        return await find(context, name, None)
    except BadInput as error:
        raise BadInput(f"{error}\n{_WITHOUT_IT}") from None


def _begun_already(
    operations: Sequence[Resource], versions: Mapping[str, Version], nodes: Mapping[str, Json]
) -> dict[str, Version]:
    """The nodes of a rollback that the same command has begun. Those that are done no longer look in need of one."""
    asked = {node: (nodes[node], version) for node, version in versions.items()}
    for each in operations:
        if is_rollback(each.obj) and not Controls.of(each.obj).stop and (begun := part_asked_for(each.obj, asked)):
            return begun
    return {}


async def _refuse_if_undone(operations: Sequence[Resource], nodes: Mapping[str, Json], named: Resource | None) -> None:
    """An upgrade that is not done with a node would put the new kubelet back."""
    for each in operations:
        is_upgrade = dig(each.obj, "spec", "upgrade") or (named and each.ref == named.ref)
        if is_upgrade and not Controls.of(each.obj).stop and (unfinished := (await _ask_records(each, nodes))[1]):
            end = "Add --cancel to end it" if named and each.ref == named.ref else f"Cancel {each.ref.argument}"
            raise BadInput(f"{each.ref} is not done with {some(unfinished)}. {end}, or first let it finish there.")


async def _ask_records(upgrade: Resource, nodes: Mapping[str, Json]) -> tuple[dict[str, Version], set[str]]:
    """The kubelet that each node ran before it was last upgraded, and the nodes that the upgrade is not done with."""
    if (plan := await read_plan(upgrade.context, upgrade.ref)) is None:
        return {}, set()
    same = {name for name, node in plan.nodes.items() if dig(nodes.get(name), "metadata", "uid") == node.uid}
    before: dict[str, Version] = {}
    ahead = {(stage.name, node) for stage in plan.stages if not stage.non_disruptive for node in stage.nodes}
    preparing = {stage.name: stage.preparing for stage in plan.stages}
    async for progress in upgrade.records():
        # A node that was only prepared still runs that kubelet, and has no copy to put back.
        went_on = progress.step > preparing[progress.stage] or (progress.holding and not progress.ahead)
        if progress.node in same and went_on and (text := progress.data.get(KUBELET_BEFORE)):
            before[progress.node] = max(Version.parse(text), before.get(progress.node, Version(0, 0, 0)))
        if progress.over:
            ahead.discard((progress.stage, progress.node))
    return before, set() if upgrade.summary.finished else same & {node for _, node in ahead}


async def certs(output: Output = Format.TEXT, yes: Yes = False, *, scope: ScopeFlags) -> None:
    async with connected(scope) as context:
        if worker := await built_in_for(context, [OPERATION]):
            async with worker.starting(partial(_ask_for_report, alone=True), is_new=False, yes=yes) as resources:
                await _report_certificates(context, resources[-1].ref, output)
        else:
            await _report_certificates(context, (await _ask_for_report(context, alone=False))[-1].ref, output)


async def _ask_for_report(context: Context, *, alone: bool) -> list[Resource]:
    """The new Operation comes last. Those of commands that were killed are deleted, since their dates may be stale."""
    served = kind_named(OPERATION.name)
    stale_at = datetime.now(UTC) - 2 * _REPORT_PATIENCE
    left = [
        each
        for each in await everything(context, None, [served])
        if re.fullmatch("certs-[0-9a-f]{6}", each.ref.name)
        and annotations_of(each.obj).get(_PURPOSE) == REPORT_CERTIFICATES
        and (alone or datetime.fromisoformat(each.obj["metadata"]["creationTimestamp"]) < stale_at)
    ]
    for each in left:
        await context.kube.delete(each.ref)
    options = {_PURPOSE: REPORT_CERTIFICATES, f"{PREFIX}agent-timeout": "3m"}
    manifest = OPERATION.new(f"certs-{secrets.token_hex(3)}", annotations=options)
    created = await context.kube.create(OPERATION, manifest | {"spec": certificate_report_spec()})
    return [*left, Resource(context, served, created)]


async def _report_certificates(context: Context, ref: Ref, output: Format) -> None:
    """Exit 1 when a control plane could not be read. The others are still shown."""

    async def heard() -> bool:
        return bool((await find(context, str(ref), None)).summary.workflow_id)

    async def ended() -> bool:
        resource = await find(context, str(ref), None)
        if resource.summary.phase not in (Phase.SUCCEEDED, Phase.FAILED):
            return False
        return all([progress.state != State.RUNNING async for progress in resource.records()])

    try:
        if not await context.home.waits.until(heard, changes_to(ref), deadline=datetime.now(UTC) + _UNHEARD_AFTER):
            warn(unheard(await find(context, str(ref), None)))
        await context.home.waits.until(ended, changes_to(ref), deadline=datetime.now(UTC) + _REPORT_PATIENCE)
        resource = await find(context, str(ref), None)
        nodes = {progress.node: progress.data.get("certificates", []) async for progress in resource.records()}
    finally:
        with suppress(KubeError):  # The next run removes it.
            await context.kube.delete(ref)
    found = [(node, Certificate.model_validate(each)) for node in sorted(nodes) for each in nodes[node]]
    if output == Format.JSON:
        say_json([{"node": node, **each.model_dump(mode="json")} for node, each in found])
    elif found:
        say(*table([("NODE", "CERTIFICATE", "EXPIRES", "LEFT", "CA"), *(_row(*each) for each in found)]))
    if resource.summary.phase != Phase.SUCCEEDED:
        warn(resource.summary.message.partition("\nFix the cause")[0] or "No worker answered. Run: slipway doctor")
        raise typer.Exit(1)


def _row(node: str, certificate: Certificate) -> tuple[str, ...]:
    days = (certificate.expires - datetime.now(UTC)).days
    authority = certificate.authority + (" (external)" if certificate.external else "")
    return node, certificate.name, f"{certificate.expires:%Y-%m-%d}", "expired" if days < 0 else f"{days}d", authority
