"""How an API declares itself to the worker, the installer and `slipway doctor`."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from slipway_operator.activities.context import Context
from slipway_operator.activities.rollout.contract import Contract
from slipway_operator.activities.rollout.engine import Parent
from slipway_operator.activities.rollout.node.run import NodeRun
from slipway_operator.core.kinds import CRD, DEPLOYMENT, Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, full_name, name_of
from slipway_operator.core.rbac import Permission
from slipway_operator.core.status import is_settled
from slipway_operator.core.text import some
from slipway_operator.kube.client import Kube

_WEBHOOK_KINDS = tuple(
    Kind(api_version="admissionregistration.k8s.io/v1", name=name, plural=f"{name.lower()}s", namespaced=False)
    for name in ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")
)


class RolloutDriver(Contract[NodeRun]):
    """The base of every API's driver. `Contract` lists what one supplies."""


class Conflict(NamedTuple):
    detail: str
    fix: str
    serious: bool = True
    """False makes it a warning."""


@dataclass(frozen=True)
class Controller:
    deployment: str
    """The name of its Deployment, in any namespace. `*` stands for anything."""
    fix: str = "kubectl scale deployment {name} -n {namespace} --replicas=0"


@dataclass(frozen=True)
class Upstream:
    controllers: Sequence[Controller] = ()
    webhooks: Sequence[str] = ()
    """The admission webhooks that those controllers serve, by `webhooks[].name`. `*` stands for anything."""
    checks: Sequence[Callable[[Kube], Awaitable[Sequence[Conflict]]]] = ()
    """For what only this API has. They run with the rights of whoever runs `slipway doctor`, and only read."""

    async def conflicts(self, kube: Kube, kinds: Sequence[Kind]) -> list[Conflict]:
        searches = self._running_controllers(kube), self._closed_webhooks(kube), _needed_conversions(kube, kinds)
        found = [conflict for search in searches async for conflict in search]
        return found + [conflict for check in self.checks for conflict in await check(kube)]

    async def _running_controllers(self, kube: Kube) -> AsyncIterator[Conflict]:
        if not self.controllers:
            return
        async for obj in kube.each(DEPLOYMENT):
            for controller in self.controllers:
                runs = dig(obj, "spec", "replicas") or dig(obj, "status", "replicas")
                if runs and fnmatchcase(name_of(obj), controller.deployment):
                    detail = f"Deployment {full_name(obj)} serves the same resources as Slipway"
                    yield Conflict(detail, controller.fix.format_map(obj["metadata"]))

    async def _closed_webhooks(self, kube: Kube) -> AsyncIterator[Conflict]:
        for kind in _WEBHOOK_KINDS if self.webhooks else ():
            for obj in await kube.list(kind):
                hooks = obj.get("webhooks", [])
                closed = [
                    hook["name"]
                    for hook in hooks
                    if hook["failurePolicy"] == "Fail"
                    if any(fnmatchcase(hook["name"], pattern) for pattern in self.webhooks)
                ]
                if closed:
                    where = f"{kind.name.lower()} {name_of(obj)}"
                    detail = f"{where} refuses writes while upstream's controller is stopped: {some(closed)}"
                    edit = f"kubectl edit {where}, and remove those webhooks"
                    yield Conflict(detail, f"kubectl delete {where}" if len(closed) == len(hooks) else edit)


async def _needed_conversions(kube: Kube, kinds: Sequence[Kind]) -> AsyncIterator[Conflict]:
    """A conversion webhook is called only for an object that is stored at another version than the one asked for."""
    for kind in kinds:
        crd = await kube.get(CRD, kind.qualified)
        others = set(dig(crd, "status", "storedVersions", default=[])) - {kind.version}
        if others and dig(crd, "spec", "conversion", "strategy") == "Webhook":
            yield Conflict(
                f"{kind.qualified} may be stored as {some(others)}, which takes upstream's conversion webhook to read",
                f"while upstream's controller runs, store each as {kind.version} and trim status.storedVersions",
            )


@dataclass(frozen=True)
class Related:
    """Other objects whose changes give work to objects of the served kind."""

    kind: Kind
    wakes: Callable[[Kube, Json], Awaitable[Sequence[Ref]]]
    """The objects to wake, with their uids. It is also called for a related object that was deleted."""
    fingerprint: Callable[[Json], object]
    """Only a change of this value wakes anything, and a false value never does. On start-up, every true one does."""
    labels: str = ""


@dataclass(frozen=True)
class Gauge:
    """A metric: the least value that any object of the served kind has, or 0 when none has one."""

    name: str
    description: str
    read: Callable[[Json], float | None]


@dataclass(frozen=True)
class Served:
    """A kind whose objects each get a workflow."""

    kind: Kind
    validate: Callable[[Json], object]
    """Raises BadInput for a manifest that is wrong whatever the cluster holds. `slipway apply` calls it first."""
    needs_work: Callable[[Json], bool] = lambda obj: not is_settled(obj)
    triggers: tuple[str, ...] = ()
    """Annotations outside `slipway.dev/` whose changes matter."""
    related: Sequence[Related] = ()
    rollout: type[RolloutDriver] | None = None
    """For kinds that the shared rollout engine runs."""
    parent: Parent | None = None
    """For a kind that makes rollouts. The engine asks it before each step that leads to a change of a node."""
    steerable: bool = False
    """It is not a rollout, but it honours `slipway.dev/paused` and `slipway.dev/cancel`."""
    standing: bool = False
    """It works through other resources, which tell of their own stalls and successes."""
    unhurried: bool = False
    """It may stand still for days, and asks a question when something is wrong."""
    part_of: Callable[[Json], Ref | None] = lambda obj: None
    """The resource whose work needs this one's, where that may not be its controller."""
    gauges: Sequence[Gauge] = ()


@dataclass(frozen=True)
class Api:
    name: str
    """As in `slipway worker --apis`."""
    served: Sequence[Served]
    crds: Callable[[], Sequence[Json]]
    grants: Sequence[Permission]
    """What the worker needs for this API, beyond what every API has."""
    activities: Callable[[Context], Sequence[object]] = lambda context: ()
    """Objects whose `@activity.defn` methods the worker registers."""
    queues: dict[str, Callable[[Context], Sequence[Any]]] = field(default_factory=dict)
    """Activities on task queues of their own, which a worker serves only when `--queues` names them."""
    upstream: Upstream | None = None
    """For an API that another project's controller serves too: what `slipway doctor` looks for."""
