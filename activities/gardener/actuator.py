"""The interface between the extension contract, which Slipway keeps, and the work for one type of runtime."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache, cached_property
from importlib.metadata import EntryPoint, entry_points

from temporalio import activity

from slipway_operator.activities.context import Cluster, Context
from slipway_operator.activities.gardener import contract
from slipway_operator.activities.gardener.contract import Operation
from slipway_operator.activities.gardener.models import KUBECONFIG_SECRETS, ContainerRuntimeSpec, Shoot, spec_of
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import ClusterRef, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.status import summary_of
from slipway_operator.core.text import gist
from slipway_operator.kube.client import Kube

LONGEST_MESSAGE = 4000
_GROUP = "slipway.actuators"
_BUILT_IN = (EntryPoint("gvisor", "slipway_operator.activities.gardener.gvisor:GVisor", _GROUP),)


class ActuatorError(Exception):
    """A failure that may heal. The text and Gardener's error codes go into `status.lastError`."""

    def __init__(self, message: str, *, codes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.codes = list(codes)


class Job:
    """One call of an actuator, for one ContainerRuntime."""

    def __init__(self, context: Context, ref: Ref, obj: Json, shoot: Shoot, operation: Operation) -> None:
        self._context = context
        self._operation = operation
        self.ref = ref
        self.manifest = obj
        self.shoot = shoot
        self.seed: Kube = context.kube
        """The cluster that holds the resource, with the worker's permissions."""
        self.agents = context.agents
        self.agent_image = context.agents.pulled
        info = activity.info()
        self.asked = operation.asked and info.attempt == 1
        """Someone has just set the reconcile annotation. False when Slipway retries by itself, or after a crash."""
        self.began = info.scheduled_time
        """When this call was first made. A crash does not move it, so deadlines count from here."""

    @cached_property
    def spec(self) -> ContainerRuntimeSpec:
        return spec_of(self.manifest)

    @property
    def state(self) -> Json:
        """What `save_state` stored. Gardener carries it to the new seed before `restore`."""
        return dict(dig(self.manifest, "status", "state", default={}))

    async def save_state(self, state: Json) -> None:
        """Merge into `status.state`. A value of None removes its key."""
        saved = await publish(self.seed, self.ref, None, status=lambda _: {"status": {"state": state}})
        self.manifest = saved or self.manifest

    async def connect(self) -> Cluster:
        """A client for the Shoot, and its watches. Slipway shares and closes it."""
        place = ClusterRef(namespace=self.ref.namespace, secrets=KUBECONFIG_SECRETS, key="kubeconfig")
        try:
            cluster = await self._context.cluster(place)
            await cluster.kube.credentials.current()
        except BadInput as error:
            # Repairing the Secret does not change the resource, so this has to be retried.
            raise ActuatorError(str(error)) from None
        return cluster

    async def report(self, message: str, *, done: int = 0, total: int = 0, waiting_for: str = "") -> None:
        """Show progress in `status.lastOperation` and `slipway status`. Saying the same again writes nothing."""
        operation = self._operation
        percent = min(99, max(1, 100 * done // max(total, 1)))
        message = message[:LONGEST_MESSAGE]
        description = f"{operation.verb.doing}: {gist(message)}"
        shown = {"phase": operation.phase, "message": message, "waiting_for": waiting_for[:LONGEST_MESSAGE]}
        await publish(
            self.seed,
            self.ref,
            lambda obj: summary_of(obj).but(done=done, total=total, **shown),
            status=lambda obj: contract.processing(obj, operation, description, percent, datetime.now(UTC)),
        )


class Actuator(ABC):
    """Does the work for one `spec.type`. Register a subclass under the entry point group `slipway.actuators`.

    A method may run again after a crash, and is cancelled when the request changes, so it must be safe to repeat.
    It returns when the work is done, optionally with a sentence for the status. `BadInput` stops until the resource
    changes; any other exception is retried.
    """

    def validate(self, spec: ContainerRuntimeSpec) -> None:  # noqa: B027
        """Raise BadInput for a spec that cannot work. Called by `slipway apply`, and before reconcile and restore."""

    @abstractmethod
    async def reconcile(self, job: Job) -> str | None:
        """Make the runtime available on the pool's nodes."""

    @abstractmethod
    async def delete(self, job: Job) -> str | None:
        """Remove what `reconcile` made. It may have made only a part of it, or nothing."""

    async def migrate(self, job: Job) -> str | None:
        """The Shoot moves to another seed. Save state and clean up in this seed, but leave the Shoot alone."""
        return None

    async def restore(self, job: Job) -> str | None:
        """The Shoot has arrived from another seed."""
        return await self.reconcile(job)

    async def stop(self, job: Job) -> str | None:
        """A person has cancelled the operation. Halt what would otherwise go on by itself, and undo nothing."""
        return None


@cache
def actuator_types() -> dict[str, EntryPoint]:
    """An installed package may replace a built-in actuator."""
    return {entry.name: entry for entry in (*_BUILT_IN, *entry_points(group=_GROUP))}


@cache
def actuator_for(type_: str) -> Actuator:
    """Loaded on first use, so that a broken package fails its own resources and nothing else."""
    entry = actuator_types()[type_]
    try:
        actuator = entry.load()()
    except Exception as error:
        raise ActuatorError(f"cannot load the actuator {entry.value}: {type(error).__name__}: {error}") from None
    if not isinstance(actuator, Actuator):
        raise ActuatorError(f"the actuator {entry.value} must be a subclass of slipway_operator.Actuator")
    return actuator
