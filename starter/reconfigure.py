"""`reconfigure`: makes a Reconfiguration of the documents that kubeadm's users write, and has its check reviewed."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import typer

from slipway_operator.activities.kubeadm.cluster import mapping_in
from slipway_operator.activities.reconfigure.checks import finds_work
from slipway_operator.activities.reconfigure.models import (
    PARTS,
    RECONFIGURATION,
    Part,
    ReconfigurationOptions,
    ReconfigurationSpec,
)
from slipway_operator.activities.rollout.plan.store import read_plan
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, dig
from slipway_operator.core.policy import Policy
from slipway_operator.core.status import PREFIX, Phase
from slipway_operator.starter.drafts import blaming
from slipway_operator.starter.flags import LaunchFlags, PolicyFlags, ScopeFlags, flags_for
from slipway_operator.starter.launch import launch
from slipway_operator.starter.manifests import Document, read_manifests
from slipway_operator.starter.resources import Resource, connected
from slipway_operator.starter.views.progress import Follower, display_for, follow_all
from slipway_operator.starter.views.text import warn

_FOR_ONE_RUN = ("InitConfiguration", "JoinConfiguration", "ResetConfiguration", "UpgradeConfiguration")
_GATES = PREFIX + "gates"
OwnFlags = Annotated[dict[str, str], flags_for(ReconfigurationOptions, without=Policy.model_fields)]


async def reconfigure(
    files: Annotated[
        list[str] | None,
        typer.Option("--filename", "-f", metavar="FILE", help="Parts of kubeadm's configurations, or -. Repeatable."),
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Only show what would change on each node.")] = False,
    adopt_edits: Annotated[
        bool, typer.Option("--adopt-edits", help="Turn hand edits into configuration or patches. Nothing restarts.")
    ] = False,
    drop_edits: Annotated[
        list[str] | None,
        typer.Option(metavar="[NODE/]COMPONENT[/SETTING]", help="Give up adopted patches. Repeatable."),
    ] = None,
    drain: Annotated[
        bool | None, typer.Option(help="Drain before a kubelet restarts. Default: if a setting needs it.")
    ] = None,
    *,
    how: LaunchFlags,
    options: OwnFlags,
    scope: ScopeFlags,
    policy: PolicyFlags,
) -> None:
    parts = parts_in(read_manifests(files)) if files else {}
    dropped = [name.strip() for names in drop_edits or () for name in names.split(",")]
    spec = ReconfigurationSpec(check_only=check, drain=drain, adopt_edits=adopt_edits, drop_edits=dropped).wire()
    spec |= {part.field: parts[part] for part in parts}
    flags = options | policy
    # With no file, only the nodes can say what will change, so the question comes after their check.
    needs_review = not (parts or check or adopt_edits or how.plan or how.yes)
    if needs_review and not (sys.stdin and sys.stdin.isatty()):
        raise BadInput(
            "There is no terminal on which to ask, so nothing was changed. "
            "To see what would change, add --check. To go ahead, add --yes."
        )
    if needs_review:
        flags[_GATES] = ",".join(filter(None, ("start", flags.get(_GATES))))
    async with connected(scope) as context:
        stem = ("adopt-edits" if adopt_edits else "reconfigure") + ("-check" if check else "")
        how = replace(how, wait=how.wait or check or adopt_edits or needs_review)
        await launch(context, RECONFIGURATION, stem, spec, flags, how, follow=_review if needs_review else follow_all)


def parts_in(documents: Sequence[Document]) -> dict[Part, Json]:
    found: dict[Part, Document] = {}
    for origin, body in map(_unwrapped, documents):
        if body.get("kind") in _FOR_ONE_RUN:
            warn(f"warning: {origin}: the {body['kind']} is ignored. It is for one run of kubeadm, on one node.")
            continue
        with blaming(origin):
            if (part := _part_of(body)) in found:
                raise BadInput(f"there is a {part.kind} in {found[part].origin} too. Merge the two.")
        found[part] = Document(origin, body)
    if not found:
        raise BadInput(f"There is nothing to apply. Give a document of one of these kinds: {_kinds()}.")
    return {part: found[part].body for part in PARTS if part in found}


def _unwrapped(document: Document) -> Document:
    """People save a configuration with `kubectl get configmap`, and edit that."""
    texts = [dig(document.body, "data", part.key) for part in PARTS if document.body.get("kind") == "ConfigMap"]
    return next((Document(document.origin, body) for text in texts if text and (body := mapping_in(text))), document)


def _part_of(body: Json) -> Part:
    """A document without a kind is known by its apiVersion, or else by its fields."""
    if kind := body.get("kind"):
        if found := next((part for part in PARTS if part.kind == kind), None):
            return found
        advice = did_you_mean(str(kind), [part.kind for part in PARTS]) or f" Use one of {_kinds()}."
        advice = " Use: slipway apply -f FILE" if kind == RECONFIGURATION.name else advice
        raise BadInput(f"kind: this command takes no {kind}.{advice}")
    fitting = [part for part in PARTS if body.keys() & part.shape.keys()]
    fitting = [part for part in fitting if body.keys() <= {"apiVersion", *part.shape}] or fitting
    fitting = [part for part in PARTS if body.get("apiVersion") in part.api_versions] or fitting
    if len(fitting) != 1:
        raise BadInput(f"kind: its fields do not say which configuration this is. Add one of {_kinds()}.")
    return fitting[0]


def _kinds() -> str:
    return ", ".join(part.kind for part in PARTS)


def _approvals(resource: Resource) -> list[str]:
    """Those that are asked for before the first change."""
    summary = resource.summary
    is_first = resource.is_current and summary.stage == 2 and not summary.stage_done
    return [each.token for each in summary.questions if each.answer == "approve" and is_first]


async def _review(resources: Sequence[Resource], *, attended: bool = False) -> None:
    (resource,) = resources
    follower = Follower(resource, display_for(), attended=attended, until=lambda each: bool(_approvals(each)))
    ending = await follower.run()
    if tokens := _approvals(follower.resource):
        plan = await read_plan(resource.context, resource.ref)
        is_agreed = (plan and not await finds_work(resource.context.kube, plan)) or await _agrees("Apply this?")
        answer = {PREFIX + "approve": ",".join(tokens)} if is_agreed else {PREFIX + "cancel": "true"}
        obj = await resource.context.kube.edit(resource.ref, lambda _: annotate({**answer}))
        await follow_all([replace(resource, obj=obj or resource.obj)], attended=attended)
    elif ending != Phase.SUCCEEDED:
        raise typer.Exit(1)


async def _agrees(question: str) -> bool:
    """This command may be the worker, so it must not block while it waits for the answer."""
    typer.echo(f"{question} [y/N]: ", nl=False, err=True)
    loop = asyncio.get_running_loop()
    typed = asyncio.Event()
    loop.add_reader(sys.stdin, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
