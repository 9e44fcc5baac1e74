"""Cleaning up in a cluster other than the resource's own, which may be gone for good."""

from collections.abc import Awaitable, Callable

from slipway_operator.activities.context import Cluster, Context, NotYet
from slipway_operator.core.controls import Controls, how_to_override, overrides_of
from slipway_operator.core.kinds import ClusterRef, Ref
from slipway_operator.core.model import Json
from slipway_operator.kube.errors import KubeError


async def clean_up_in(
    context: Context, place: ClusterRef | None, ref: Ref, owner: Json | None, work: Callable[[Cluster], Awaitable[None]]
) -> bool:
    """False means that the cluster was given up on: by an override, or by deleting both the resource and its Secret."""
    if place is None:
        await work(context.home)
        return True
    if f"cluster/{place.name}" in overrides_of(owner):
        return False
    cluster = None
    try:
        cluster = await context.cluster(place)
        await work(cluster)
    except (NotYet, KubeError) as error:
        if isinstance(error, KubeError) and error.is_final:
            raise
        if cluster is None and isinstance(error, NotYet) and Controls.of(owner).deleting:
            return False
        override = how_to_override(ref, overrides_of(owner), "cluster", place.name)
        raise NotYet(f"{str(error)[:250]}. If the cluster {place.name} is gone for good, run: {override}") from None
    return True
