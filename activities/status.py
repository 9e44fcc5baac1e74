"""The one writer of a resource's status: its API's own fields, its Events and the `slipway.dev/status` annotation."""

from collections.abc import Callable, Sequence

from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import merged
from slipway_operator.core.status import Event, Summary
from slipway_operator.kube.client import Kube
from slipway_operator.kube.events import record

Change = Callable[[Json], Json]
"""Makes a merge patch from the object as it is now."""


async def publish(
    kube: Kube,
    ref: Ref,
    summary: Summary | Callable[[Json], Summary] | None,
    *,
    status: Change | None = None,
    events: Sequence[Event] = (),
    along_with: Change = lambda _: {},
    only_if: Callable[[Json], bool] = bool,
    known: Json | None = None,
) -> Json | None:
    """Returns the object as written, or None if it is gone or `only_if` does not hold of it.

    The summary goes last, because the watcher takes it as word that the rest is done. `along_with` goes in the same
    write, so that no crash can come between a resource's end and the removal of its finalizer.
    """

    def own_status(obj: Json) -> Json:
        return status(obj) if status and only_if(obj) else {}

    def annotation(obj: Json) -> Json:
        shown = summary(obj) if callable(summary) else summary
        if shown is None or not only_if(obj):
            return {}
        return merged(shown.but(workflow_id=shown.workflow_id or ref.workflow_id).patch(), along_with(obj))

    obj = await kube.edit(ref, own_status, subresource="status", known=known)
    if obj is None or not only_if(obj):
        return None
    for event in events:
        await record(kube, ref, event)
    return await kube.edit(ref, annotation, known=obj)
