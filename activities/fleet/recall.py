"""Passes a stop or a pause on to a member that missed it, also when the FleetRollout has ended or is gone."""

from functools import partial

from slipway_operator.activities.context import Context
from slipway_operator.activities.fleet.members import reach
from slipway_operator.activities.fleet.models import FLEET_ROLLOUT, Member
from slipway_operator.activities.fleet.plan import FLEET_UID_LABEL, HUB_LABEL, KINDS
from slipway_operator.activities.fleet.promotion import Promotion, recall_of
from slipway_operator.core.kinds import Ref
from slipway_operator.core.objects import labels_of
from slipway_operator.core.status import summary_of


async def recall(hub: Context, member: Member, *, deleted: str = "") -> None:
    """`deleted` is the uid of a FleetRollout that this hub is known to have had."""
    kube = (await reach(hub, member)).kube
    made = [
        (Ref.to(kind, resource), labels_of(resource))
        for kind in KINDS.values()
        for resource in await kube.list_if_served(kind, metadata_only=True)
        if FLEET_UID_LABEL in labels_of(resource) and not summary_of(resource).finished
    ]
    # The FleetRollouts are read last, so that each status knows of every rollout that was found.
    fleets = {each["metadata"]["uid"]: each for each in await hub.kube.list(FLEET_ROLLOUT)} if made else {}
    for ref, labels in made:
        fleet = fleets.get(labels[FLEET_UID_LABEL])
        if fleet or labels[FLEET_UID_LABEL] == deleted or labels.get(HUB_LABEL) == member.account:
            await kube.edit(ref, partial(recall_of, Promotion.of(fleet) if fleet else None, member.name))
