"""Passes a stop or a pause on to a member that missed it, also when the FleetRollout has ended or is gone."""

from functools import partial

from slipway_operator.activities.context import Context
from slipway_operator.activities.fleet.members import reach
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, Member
from slipway_operator.activities.fleet.plan import FLEET_UID_LABEL, HUB_LABEL, KINDS
from slipway_operator.activities.fleet.promotion import Promotion, recall_of
from slipway_operator.activities.reconfigure.models import RECONFIGURATION
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import labels_of
from slipway_operator.core.status import summary_of
from slipway_operator.kube.client import Kube
from slipway_operator.kube.errors import KubeError


async def rollouts_in(member: Kube) -> dict[Ref, Json]:
    """Of every kind that a hub makes, with their metadata only."""
    found: dict[Ref, Json] = {}
    for kind in KINDS.values():
        try:
            found |= {Ref.to(kind, each): each for each in await member.list_if_served(kind, metadata_only=True)}
        except KubeError as error:
            if (error.code, kind) != (403, RECONFIGURATION):  # An earlier release gave the hub no right to that kind.
                raise
    return found


async def recall(hub: Context, member: Member, *, deleted: str = "") -> None:
    """`deleted` is the uid of a FleetRollout that this hub is known to have had."""
    kube = (await reach(hub, member)).kube
    made = [
        (ref, labels_of(resource))
        for ref, resource in (await rollouts_in(kube)).items()
        if FLEET_UID_LABEL in labels_of(resource) and not summary_of(resource).finished
    ]
    # The FleetRollouts are read last, so that each status knows of every rollout that was found.
    fleets = {each["metadata"]["uid"]: each for each in await hub.kube.list(FLEET_ROLLOUT)} if made else {}
    for ref, labels in made:
        fleet = fleets.get(labels[FLEET_UID_LABEL])
        if fleet or labels[FLEET_UID_LABEL] == deleted or labels.get(HUB_LABEL) == member.account:
            await kube.edit(ref, partial(recall_of, Promotion.of(fleet) if fleet else None, member.name))
