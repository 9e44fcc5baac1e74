"""The two calls that every workflow makes: read what is asked of it, and say how that is going."""

from collections.abc import Callable, Mapping

from temporalio import activity

from slipway_operator.activities.context import Context
from slipway_operator.activities.status import publish
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import annotate
from slipway_operator.core.status import PREFIX, Event, Summary, fingerprint


class ResourceInput(Model):
    """Base of activity inputs. An activity that keeps failing publishes its cause on `owner`."""

    owner: Ref


class Cursor(Model):
    """All that crosses from one run of a workflow to the next. The rest is adopted from the cluster."""

    wave: int = 0
    finished: int = 0
    """The wave's first so many nodes are known to be over, and no other has begun."""
    milestones: int = 0
    """How many rows the stage has added to the resource's timeline."""
    needs_review: bool = False
    """A workflow was lost, so the nodes that have begun are finished and then a person looks."""
    pace: float = 0
    """The seconds that a node has lately taken."""


class Start(ResourceInput):
    """The input of every resource's workflow."""

    cursor: Cursor | None = None
    """Set when the run takes over from one that ended in good order: by continue-as-new, or in a migration."""
    cancelled: bool = False
    """In a migration: Temporal was asked to cancel the run that this one replaces, or a child of that run."""


class Request(Model):
    fingerprint: str = ""
    needs_work: bool = False
    gone: bool = False


class Publication(ResourceInput):
    summary: Summary
    events: list[Event] = []


class RequestActivities:
    def __init__(self, context: Context, needs_work: Mapping[Kind, Callable[[Json], bool]]) -> None:
        self._kube = context.kube
        self._needs_work = needs_work

    @activity.defn(name="read-request")
    async def read_request(self, about: ResourceInput) -> Request:
        obj = await self._kube.read(about.owner)
        if obj is None:
            return Request(gone=True)
        return Request(fingerprint=fingerprint(obj), needs_work=self._needs_work[about.owner.kind](obj))

    @activity.defn(name="publish-summary")
    async def publish(self, publication: Publication) -> None:
        await publish(self._kube, publication.owner, publication.summary, events=publication.events)

    @activity.defn(name="cancel-resource")
    async def cancel_resource(self, call: ResourceInput) -> None:
        """The resource is the truth, so a cancellation that only Temporal knew of would be undone by the watcher."""
        await self._kube.edit(call.owner, lambda _: annotate({f"{PREFIX}cancel": "true"}), manager="temporal-cancel")

    @activity.defn(name="cancel-run")
    async def cancel_run(self, call: ResourceInput) -> None:
        """A run can end as Canceled only once Temporal has been asked for that, and it cannot ask by itself."""
        info = activity.info()
        await activity.client().get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id).cancel()
