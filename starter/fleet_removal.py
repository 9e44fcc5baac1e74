"""`slipway fleet remove`. The hub forgets the member last, so the same command goes on after an interruption."""

import asyncio
from contextlib import suppress

from slipway_operator.activities.context import Context, NotYet
from slipway_operator.activities.fleet.members import list_members, queue_suffix, reach, why_unreachable
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, Member, secret_name
from slipway_operator.activities.fleet.plan import FLEET_UID_LABEL
from slipway_operator.activities.fleet.promotion import Promotion
from slipway_operator.activities.fleet.recall import recall, rollouts_in
from slipway_operator.activities.maintenance.models import MAINTENANCE_POLICY
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import NODE, SECRET, Ref
from slipway_operator.core.nodes import CORDONED_BY
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.status import Summary, is_in_hand, summary_of
from slipway_operator.core.text import gist, printable, some
from slipway_operator.kube.errors import KubeError
from slipway_operator.starter.resources import MEMBER_PATIENCE
from slipway_operator.starter.views.text import say, table
from slipway_operator.worker import enrolment
from slipway_operator.worker.cluster_lease import CLAIMS, standing_claims
from slipway_operator.worker.task_queue import cluster_id

_OUT_OF_REACH = (KubeError, BadInput, NotYet, TimeoutError)


async def remove_member(hub: Context, name: str, own_way: Context | None, *, force: bool) -> None:
    """`own_way` reaches the cluster with the user's credentials, also after the hub has forgotten it."""
    member = await _find(hub, name, own_way)
    fleets = [
        promotion
        for fleet in await hub.kube.list_if_served(FLEET_ROLLOUT)
        if is_in_hand(fleet) and (promotion := Promotion.of(fleet))
        if any(cluster.name == name and promotion.task_of(cluster) for cluster in promotion.status.clusters)
    ]
    try:
        async with asyncio.timeout(2 * MEMBER_PATIENCE):
            there = own_way or await reach(hub, member)
            work = await _unfinished(there, member)
            busy = [str(each.ref) for each in fleets] + [f"its {ref}" for ref in work if not member.own_worker]
            if busy and not force:
                raise _Busy(f"{name} has unfinished work: {some(busy)}. Let that end or cancel it, or add --force.")
            with suppress(KubeError, BadInput, NotYet):
                await recall(hub, member)
            lines = await _as_left(there, member, work)
            await enrolment.leave(there.kube, hub.namespace, member)
    except _Busy:
        raise
    except _OUT_OF_REACH as error:
        cause = why_unreachable(None if own_way else member, error)
        again = f"slipway fleet remove {name} --force --context CONTEXT"
        if not force:
            raise BadInput(
                f"{name} is unreachable: {cause}\n"
                "To reach it with your own credentials, add --context CONTEXT. To forget it anyway, add --force."
            ) from None
        lines = [
            f"It is unreachable: {cause}",
            "The hub's tokens there are not revoked, and its work stays as it is, with any node that it had cordoned.",
            f"When it answers, revoke them and leave it to the built-in worker with: {again}",
        ]
    await hub.kube.delete(Ref(kind=SECRET, name=secret_name(name), namespace=hub.namespace))
    for waiting in (each.ref for each in fleets if not each.stop):
        lines.append(
            f"{waiting} will wait for it. To go on, run: slipway skip {waiting} --whole-cluster --cluster {name}"
        )
    say(f"{name} removed. {lines[0]}", *lines[1:])


class _Busy(BadInput):
    """The member has answered, and has work."""


async def _find(hub: Context, name: str, own_way: Context | None) -> Member:
    members = {member.name: member for member in await list_members(hub)}
    if own_way is None:
        if name not in members:
            raise BadInput(f"{name} is not a member of this fleet.{did_you_mean(name, members)}")
        return members[name]
    cluster = await cluster_id(own_way.kube)
    if name in members and members[name].cluster != cluster:
        raise BadInput(f"That context leads to another cluster than {name}. Nothing was changed.")
    for other in members.values():
        if other.cluster == cluster and other.name != name:
            raise BadInput(f"That context leads to the member {other.name}. Nothing was changed.")
    if name in members:
        return members[name]
    account = enrolment.account_for(await cluster_id(hub.kube))
    claims = standing_claims(await own_way.kube.read(CLAIMS) or {})
    hubs = [claim.task_queue for claim in claims if queue_suffix("") in claim.task_queue]
    if hubs and not hubs[0].endswith(queue_suffix(name)):
        raise BadInput(f"A hub knows that cluster as {hubs[0].rpartition('.')[2]}. Nothing was changed.")
    return Member(name=name, account=account, own_worker=bool(claims) and not hubs)


async def _unfinished(there: Context, member: Member) -> dict[Ref, Summary]:
    """What the hub was running there, or had asked the member's own worker for."""
    return {
        ref: summary_of(each)
        for ref, each in (await rollouts_in(there.kube)).items()
        if (
            not summary_of(each).finished
            if FLEET_UID_LABEL in labels_of(each)
            else is_in_hand(each) and not member.own_worker
        )
    }


async def _as_left(there: Context, member: Member, work: dict[Ref, Summary]) -> list[str]:
    by_hand = "Its kubeconfig was not made by slipway fleet add, so revoke that yourself."
    lines = ["The hub's tokens there are revoked." if member.account else by_hand]
    if work:
        rows = [
            (f"  {ref}", each.phase, printable(each.waiting_for or gist(each.message))) for ref, each in work.items()
        ]
        lines += ["Left unfinished there:", *table(rows)]
    if cordoned := [name_of(node) async for node in there.kube.each(NODE, labels=CORDONED_BY, metadata_only=True)]:
        lines.append(f"Still cordoned: {some(cordoned, 20)}.")
    if not member.own_worker:
        with suppress(KubeError):  # An earlier release gave the hub no right to policies.
            if policies := await there.kube.list_if_served(MAINTENANCE_POLICY, metadata_only=True):
                lines.append(f"Nothing serves its MaintenancePolicies any more: {some(map(name_of, policies))}.")
    if work and member.own_worker:
        lines.append(f"Its own worker goes on. To stop that, run in that cluster: slipway cancel {next(iter(work))}")
    elif work:
        lines.append("It has no worker now, so nothing moves until you run one of these in that cluster:")
        lines += [f"  slipway {verb} {next(iter(work))}" for verb in ("watch", "cancel")]
    return lines
