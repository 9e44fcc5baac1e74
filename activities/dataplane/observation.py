"""What the data plane's workflows ask of a step, what they hear back, and what all steps have in common."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from temporalio import activity

from slipway_operator.activities.context import Context
from slipway_operator.activities.dataplane.child_objects import Target
from slipway_operator.activities.dataplane.models import PLANE, Limits
from slipway_operator.activities.dataplane.status import SETUP, failed, status_patch
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import controller_of, is_deleting
from slipway_operator.core.status import Summary, fingerprint
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

DEPLOY_FAILED = "DeployFailed"
"""The type of a step's error when the failure is on the resource, and waits for a retry."""
# Secrets are polled, because watching them would take the right to list every Secret of the cluster.
_POLL_SECONDS = 5


class Playbook(ResourceInput):
    """One attempt at one service."""

    service: str
    token: str


class Query(ResourceInput):
    request: str | None = ""
    """The fingerprint that the earlier steps worked for. None takes the object as it is."""
    wait: bool = False
    since: datetime | None = None
    """When the step first began. A deadline counts from then."""
    notes: list[str] = []
    """What the earlier steps want the status to say."""


class Observation(Model):
    outcome: Literal["done", "waiting", "superseded", "gone"] = "done"
    summary: Summary = Summary(settled=True)
    fingerprint: str = ""
    """Of the request that the summary speaks of."""
    notes: list[str] = []
    playbook: Playbook | None = None
    """What to run now."""
    launched: bool = False
    limits: Limits = Limits()


Act = Callable[[Any, Query, Json], Awaitable[Observation]]
Step = Callable[[Any, Query], Awaitable[Observation]]


def step(name: str, *watched: Subject) -> Callable[[Act], Step]:
    """Makes an activity of a method of `Steps`, which gets the object as it is now. `watched` are in its namespace."""

    def decorate(act: Act) -> Step:
        async def run(self, query: Query) -> Observation:  # type: ignore[no-untyped-def]  # The SDK wants `self` bare.
            subjects = [each._replace(namespace=query.owner.namespace) for each in watched]
            return await Steps.observe(self, query, partial(act, self, query), *subjects)

        return activity.defn(name=name)(run)

    return decorate


class Steps:
    def __init__(self, context: Context) -> None:
        self.context, self.kube = context, context.kube

    async def observe(self, query: Query, act: Callable[[Json], Awaitable[Observation]], *more: Subject) -> Observation:
        """Run one step on the object as it is now. With `query.wait`, repeat it for as long as it says "waiting"."""
        owner = query.owner

        async def check() -> Observation | None:
            obj = await self.kube.read(owner)
            if obj is None or is_deleting(obj):
                return Observation(outcome="gone")
            if query.request not in (None, fingerprint(obj)):
                return Observation(outcome="superseded")
            try:
                seen = await act(obj)
            except KubeError as error:
                if error.code != 409:
                    raise
                return await check()
            except BadInput as error:
                await self.write_status(owner, None, [failed(SETUP, owner.kind, str(error))])
                raise
            seen = seen.but(fingerprint=seen.fingerprint or fingerprint(obj))
            if seen.outcome == "waiting":
                await self.publish(owner, seen)
            return None if seen.outcome == "waiting" and query.wait else seen

        itself = Subject(owner.kind, owner.namespace, name=owner.name, mark=fingerprint)
        seen = await self.context.home.waits.until(check, itself, *more, deadline=None, poll=_POLL_SECONDS)
        assert seen
        return seen

    async def limits(self, obj: Json) -> Limits:
        """The object's, over its data plane's. One that is invalid fails the set-up, and holds nothing else up."""
        parent = controller_of(obj)
        plane = await self.kube.get(PLANE, parent["name"], obj["metadata"]["namespace"]) if parent else None
        with suppress(BadInput):
            return Limits.of(plane or {}, obj)
        return Limits()

    async def publish(self, owner: Ref, seen: Observation) -> None:
        """A long step reports from within, so that it stays one row of the timeline."""
        await publish(self.kube, owner, seen.summary.but(observed=seen.fingerprint))

    async def write_status(
        self, owner: Ref, obj: Json | None, conditions: Sequence[Json] = (), target: Target | None = None
    ) -> None:
        def change(current: Json) -> Json:
            known = (target.services, target.role_is_ready) if target else (None, False)
            return status_patch(owner.kind, current, conditions, datetime.now(UTC), *known)

        await self.kube.edit(owner, change, subresource="status", known=obj)

    async def patch(self, owner: Ref, obj: Json, patch: Json) -> Json:
        return await self.kube.patch(owner.kind, obj, patch) or obj
