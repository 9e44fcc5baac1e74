"""The commands that steer work which has begun. Each is one write to the resource, as kubectl could make it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated

import typer

from slipway_operator.activities.api import RolloutDriver
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT
from slipway_operator.core.controls import Controls
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotate, annotations_of, controller_of, dig, is_controlled_by, is_deleting
from slipway_operator.core.policy import WIDEST
from slipway_operator.core.status import PREFIX, Phase, Question
from slipway_operator.core.text import printable, some
from slipway_operator.kube.client import FIELD_MANAGER, Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.built_in import built_in_of, see_through
from slipway_operator.starter.drafts import as_flags
from slipway_operator.starter.flags import ScopeFlags, Wait, changeable_flags
from slipway_operator.starter.resources import Name, Resource, everything, named, served_kinds
from slipway_operator.starter.views.text import say

_WHO_AM_I = Kind(
    api_version="authentication.k8s.io/v1", name="SelfSubjectReview", plural="selfsubjectreviews", namespaced=False
)
_ANSWERS = ("approve", "retry", "skip", "skip-node", "skip-cluster")
_KEPT_TOKENS = 2 * WIDEST
"""How many answers an annotation keeps. If one is dropped before its node starts, the question is asked again."""
Subjects = Annotated[
    list[str] | None,
    typer.Option("--node", "--cluster", metavar="NAME", help="Only this node, or this cluster of a fleet. Repeatable."),
]
ChangeFlags = Annotated[
    dict[str, str], changeable_flags(*(served.rollout.options_model for served in served_kinds() if served.rollout))
]


async def pause(name: Name, *, scope: ScopeFlags) -> None:
    async with named(scope, name) as resource:
        await _set_paused(resource, True)


async def resume(name: Name, wait: Wait = False, *, scope: ScopeFlags) -> None:
    async with named(scope, name) as resource:
        await _set_paused(resource, False, wait=wait)


async def approve(name: Name, nodes: Subjects = None, wait: Wait = False, *, scope: ScopeFlags) -> None:
    async with named(scope, name) as resource:
        await _answer(resource, "approve", nodes or [], wait=wait)


async def retry(name: Name, nodes: Subjects = None, wait: Wait = False, *, scope: ScopeFlags) -> None:
    async with named(scope, name) as resource:
        await _answer(resource, "retry", nodes or [], wait=wait)


async def skip(
    name: Name,
    nodes: Subjects = None,
    whole_node: Annotated[bool, typer.Option("--whole-node", help="Skip the node's remaining steps too.")] = False,
    whole_cluster: Annotated[bool, typer.Option("--whole-cluster", help="In a fleet, leave the cluster out.")] = False,
    wait: Wait = False,
    *,
    scope: ScopeFlags,
) -> None:
    verb = "skip-cluster" if whole_cluster else "skip-node" if whole_node else "skip"
    async with named(scope, name) as resource:
        await _answer(resource, verb, nodes or [], wait=wait)


async def cancel(
    name: Name,
    wait: Annotated[bool, typer.Option("--wait", help="Return when its nodes are released.")] = False,
    *,
    scope: ScopeFlags,
) -> None:
    async with named(scope, name) as resource:
        await request_cancel(resource, wait=wait)


async def delete(name: Name, *, scope: ScopeFlags) -> None:
    async with named(scope, name) as resource:
        await _delete(resource)
        if resource.served.standing and await built_in_of(resource):  # No later command would name its rollouts.
            for each in await everything(resource.context, None):
                if is_controlled_by(each.obj, resource.ref.uid):
                    await _delete(each)


async def _delete(resource: Resource) -> None:
    await resource.context.kube.delete(resource.ref)
    if remains := await resource.context.kube.read(resource.ref):
        await see_through(replace(resource, obj=remains), wait=True, hoped=None)
    else:
        say(f"{resource.ref} was deleted.")


async def set_options(name: Name, *, flags: ChangeFlags, scope: ScopeFlags) -> None:
    if not flags:
        raise BadInput("Say what to change, as in: slipway set NAME --max-unavailable 3")
    async with named(scope, name) as resource:
        # A resource that is being deleted still takes --override, since its deletion may wait for a command.
        driver = resource.driver if flags.keys() == {PREFIX + "override"} and is_deleting(resource.obj) else None
        driver = driver or _rollout(resource, "set")
        for option in sorted(key.removeprefix(PREFIX) for key in flags):
            if option.replace("-", "_") not in changeable_flags(driver.options_model).flags:
                raise BadInput(f"--{option} does not apply to the kind {resource.ref.kind.name}. Leave it out.")
        with as_flags(flags):
            driver.options(resource.obj | annotate({**annotations_of(resource.obj), **flags}))
        done = ", ".join(f"{key.removeprefix(PREFIX)}={value or '(default)'}" for key, value in flags.items())
        patch = annotate({key: value or None for key, value in flags.items()})
        await _write(resource, lambda _: patch, f"now has {done}", needs_worker=False)
        if any(question.answer == "retry" for question in resource.summary.questions):
            say(f"To try what failed with that, run: slipway retry {resource.ref.argument}")


async def _set_paused(resource: Resource, paused: bool, *, wait: bool = False) -> None:
    verb = "pause" if paused else "resume"
    _require_live(resource, verb)
    patch = (resource.served.rollout or RolloutDriver).pause(paused)
    done = "paused; steps in hand will finish first" if paused else "resumed"
    if Controls.of(resource.obj).paused == paused:
        patch = {}
        done = "is already paused" if paused else "is not paused"
    await _write(resource, lambda _: patch, done, wait=wait, needs_worker=not paused)


async def request_cancel(resource: Resource, *, wait: bool, needs_worker: bool = True) -> Resource:
    if resource.has_stopped and resource.summary.phase == Phase.CANCELLED:
        say(f"{resource.ref} is already cancelled")
        return resource
    _require_live(resource, "cancel")
    if resource.has_stopped and resource.summary.phase == Phase.SUCCEEDED:
        raise BadInput(f"{resource.ref} has succeeded, and there is nothing to cancel.")
    done = "is being cancelled; commands in hand will finish first"
    patch = annotate({PREFIX + "cancel": "true"})
    await _write(resource, lambda _: patch, done, wait=wait, hoped=Phase.CANCELLED, needs_worker=needs_worker)
    return resource


async def _answer(resource: Resource, verb: str, nodes: Sequence[str], *, wait: bool) -> None:
    """Answer the open questions, or those about `nodes`. `verb` names the annotation."""
    is_fleet = resource.ref.kind == FLEET_ROLLOUT
    if verb == "skip-cluster" and not is_fleet:
        raise BadInput(f"--whole-cluster applies only to a FleetRollout, which {resource.ref} is not.")
    if verb.startswith("skip") and not is_fleet:
        _rollout(resource, "skip")
    questions = _questions(resource, verb, nodes)
    answered = {token for other in _ANSWERS for token in Controls.of(resource.obj).tokens(other)}
    fresh = [question for question in questions if question.token not in answered]
    if not fresh and any(question.token not in Controls.of(resource.obj).tokens(verb) for question in questions):
        raise BadInput(f"{resource.ref} already has another answer to that, which no worker has acted on yet.")

    def add(obj: Json) -> Json:
        tokens = list(dict.fromkeys([*Controls.of(obj).tokens(verb), *(question.token for question in fresh)]))
        return annotate({PREFIX + verb: ",".join(tokens[-_KEPT_TOKENS:])})

    subject = some(question.node for question in fresh if question.node)
    done = {
        "approve": f"approved: {subject or resource.summary.waiting_for.removeprefix('approval of ')}",
        "retry": f"will retry {subject}".strip(),
        "skip": f"will skip what failed in {subject}" if is_fleet else f"will skip the failed step on {subject}",
        "skip-node": f"will leave out the failed nodes of {subject}" if is_fleet else f"will leave out {subject}",
        "skip-cluster": f"will leave out {subject}",
    }[verb]
    await _write(resource, add, done if fresh else "already has that answer", wait=wait)


def _questions(resource: Resource, verb: str, nodes: Sequence[str]) -> list[Question]:
    summary = resource.summary
    command = verb.partition("-")[0]
    wanted = "approve" if verb == "approve" else "retry"
    questions = [each for each in summary.questions if each.answer == wanted and (command != "skip" or each.node)]
    if not questions:
        waiting = f", waiting for {summary.waiting_for}" if summary.waiting_for else ""
        raise BadInput(
            f"{resource.ref} has nothing to {command}: it is {summary.phase}{waiting}. "
            f"See: slipway status {resource.ref.argument}"
        )
    asking = {question.node for question in questions if question.node}
    if unknown := set(nodes) - asking:
        advice = f"Choose from {some(asking, 20)}." if asking else "Leave --node out."
        raise BadInput(f"--node: there is nothing to {command} on {some(unknown)}. {advice}")
    return [question for question in questions if not nodes or question.node in nodes]


def _rollout(resource: Resource, command: str) -> RolloutDriver:
    if (driver := resource.driver) is None:
        raise _does_not_apply(resource, command)
    _require_live(resource, command)
    return driver


def _does_not_apply(resource: Resource, command: str) -> BadInput:
    takes = "pause, resume, cancel and retry" if resource.served.steerable else "only retry"
    takes = "edits to its spec instead" if resource.ref.kind == FLEET_ROLLOUT else takes
    return BadInput(f"{command} does not apply to the kind {resource.ref.kind.name}, which takes {takes}.")


def _require_live(resource: Resource, command: str) -> None:
    ref = resource.ref
    if not (resource.served.rollout or resource.served.steerable):
        raise _does_not_apply(resource, command)
    if is_deleting(resource.obj):
        raise BadInput(f"{ref} is being deleted, so {command} would have no effect.")
    if resource.has_no_workflow and (owner := controller_of(resource.obj)):
        raise BadInput(f"{ref} is part of {owner['kind'].lower()}/{owner['name']}. Run {command} on that.")
    if resource.summary.finished or resource.has_no_workflow:
        raise BadInput(f"{ref} has ended ({resource.summary.phase}), so {command} would have no effect.")


async def _write(
    resource: Resource,
    change: Callable[[Json], Json],
    done: str,
    *,
    wait: bool = False,
    hoped: Phase = Phase.SUCCEEDED,
    needs_worker: bool = True,
) -> None:
    kube = resource.context.kube
    written = await kube.edit(resource.ref, change, known=resource.obj, manager=await _field_manager(kube))
    if written is None:
        raise BadInput(f"{resource.ref} has just been deleted.")
    say(f"{resource.ref} {done}")
    if needs_worker:
        await see_through(replace(resource, obj=written), wait=wait, hoped=hoped)


async def _field_manager(kube: Kube) -> str:
    """The field manager's name is all that Kubernetes keeps of who wrote a field, so it carries the user's."""
    with suppress(KubeError):
        user = dig(await kube.create(_WHO_AM_I, _WHO_AM_I.new("")), "status", "userInfo", "username")
        return f"{FIELD_MANAGER} ({printable(user)[:100]})"
    return FIELD_MANAGER
