"""What the data plane's steps share: their inputs and results, and reading and writing the objects they work on."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from temporalio import activity

from slipway_operator.activities.context import Activities
from slipway_operator.activities.dataplane import runs
from slipway_operator.activities.dataplane.inventory import HostGroup
from slipway_operator.activities.dataplane.models import (
    PLANE,
    PLANE_NODE,
    ROLE,
    EnvVar,
    ExtraMount,
    Limits,
    RoleSpec,
    Selection,
)
from slipway_operator.activities.dataplane.plan import node_spec, plane_named_by, role_named_by, role_spec
from slipway_operator.activities.dataplane.playbooks import CEPH_CLIENT
from slipway_operator.activities.dataplane.status import DEPLOYMENT, SETUP, failed, status_patch
from slipway_operator.activities.requests import ResourceInput
from slipway_operator.activities.status import publish
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model
from slipway_operator.core.objects import changes, controller_of, dig, digest, is_deleting, is_true, name_of, replacing
from slipway_operator.core.status import Summary, fingerprint
from slipway_operator.kube.client import FIELD_MANAGER, Kube
from slipway_operator.kube.errors import KubeError
from slipway_operator.kube.waits import Subject

_EMPTY_HAS_MEANING = ("baremetalHosts", "bmhLabelSelector")
"""Maps in which a key counts even if its value is empty."""
DEPLOY_FAILED = "DeployFailed"
"""The type of a step's error when the failure is on the resource, and waits for a retry."""
# Secrets are polled, because watching them would take the right to list every Secret of the cluster.
_POLL_SECONDS = 5


async def by_name(kube: Kube, kind: Kind, namespace: str) -> dict[str, Json]:
    """A namespace's objects of one kind, sorted by name. Empty if the kind's CRD is not installed."""
    return {name_of(obj): obj for obj in sorted(await kube.list_if_served(kind, namespace), key=name_of)}


def check_free(kind: Kind, obj: Json, owner: Ref) -> None:
    """An object that nobody controls may be adopted, and so may one of an earlier owner of the same name."""
    other = controller_of(obj)
    if other and (other["kind"], other["name"]) != (owner.kind.name, owner.name):
        raise BadInput(f"{kind.name} {name_of(obj)} belongs to {other['kind']} {other['name']}. Choose another name.")


async def put(kube: Kube, kind: Kind, wanted: Json, existing: Json | None) -> Json:
    """Create the child, or give it exactly the wanted spec or data. Raises a 409 if it changed since it was read."""
    if existing:
        others = [ref for ref in dig(existing, "metadata", "ownerReferences", default=[]) if not ref.get("controller")]
        metadata = wanted["metadata"] | {"ownerReferences": others + wanted["metadata"]["ownerReferences"]}
        differing = [
            key for key in ("spec", "data") if without_blanks(wanted.get(key)) != without_blanks(existing.get(key))
        ]
        content: Json = {key: replacing(existing.get(key), wanted[key]) for key in differing}
        if patched := await kube.patch(kind, existing, {"metadata": metadata, **content}):
            return patched
    return await kube.create(kind, wanted)


async def hand_over(kube: Kube, kind: Kind, wanted: Json, existing: Json | None) -> Json:
    """Apply an object that another operator serves, keeping that operator's fields and the object's first owner."""
    if existing:
        managers = {
            (each["manager"], each["operation"]) for each in dig(existing, "metadata", "managedFields", default=[])
        }
        if (FIELD_MANAGER, "Apply") not in managers and not changes(existing, without_blanks({"spec": wanted["spec"]})):
            return existing  # Upstream's controller made it, and it is right.
        if owners := dig(existing, "metadata", "ownerReferences"):
            wanted["metadata"]["ownerReferences"] = owners
    return await kube.apply(kind, wanted)


def without_blanks(value: Any) -> Any:
    """Go writes an unset struct as `{}` and leaves an empty list out, which makes no difference to what is meant."""
    if not isinstance(value, dict):
        return value
    parts = {key: part if key in _EMPTY_HAS_MEANING and part else without_blanks(part) for key, part in value.items()}
    return {key: part for key, part in parts.items() if part not in ("", [], {})}


@dataclass(frozen=True)
class DeployTarget:
    """A Role or a Node, with a Node's settings over its role's."""

    owner: Ref
    obj: Json
    group: HostGroup
    nodes: list[Json]
    selection: Selection
    env: list[EnvVar]
    mounts: list[ExtraMount]
    role_is_ready: bool = False

    @property
    def services(self) -> list[str]:
        has_ceph = any(each.extra_vol_type == "Ceph" for each in self.mounts)
        return [*self.group.role.services, *([CEPH_CLIENT] if has_ceph else [])]

    def definition(self, service: Json | None) -> str:
        """A digest of what a service would run, apart from the inventory and the content of Secrets and ConfigMaps."""
        return digest([dig(service, "spec"), [each.wire() for each in (*self.env, *self.mounts)]])


async def read_target(kube: Kube, owner: Ref, obj: Json) -> DeployTarget:
    if owner.kind == ROLE:
        spec = role_spec(obj)
        everyone = await by_name(kube, PLANE_NODE, owner.namespace)
        nodes = {name: n for name, n in everyone.items() if role_named_by(n) == owner.name and not is_deleting(n)}
        group = HostGroup(owner.name, spec, {name: node_spec(node) for name, node in nodes.items()})
        selection = spec.deploy_strategy.over(Selection())
        return DeployTarget(
            owner, obj, group, list(nodes.values()), selection, spec.env, spec.node_template.extra_mounts
        )
    node = node_spec(obj)
    role = await kube.get(ROLE, node.role, owner.namespace) if node.role else None
    if node.role and not role:
        known = await by_name(kube, ROLE, owner.namespace)
        advice = did_you_mean(node.role, known) or " Create it, or name another."
        raise BadInput(f"spec.role: there is no {ROLE.name} {node.role} in namespace {owner.namespace}.{advice}")
    spec = role_spec(role) if role else RoleSpec(services=[])
    return DeployTarget(
        owner,
        obj,
        HostGroup(node.role, spec, {owner.name: node}),
        [obj],
        node.deploy_strategy.over(spec.deploy_strategy),
        node.env or spec.env,
        node.node.extra_mounts or spec.node_template.extra_mounts,
        is_true(role or {}, DEPLOYMENT),
    )


class Playbook(ResourceInput):
    """One attempt at one service."""

    service: str
    token: str


async def plane_of(kube: Kube, owner: Ref, obj: Json) -> Json | None:
    """The data plane whose controls reach the object. None reach a Node."""
    name = plane_named_by(obj) if owner.kind == ROLE else ""
    return await kube.get(PLANE, name, owner.namespace) if name else None


async def is_called_off(kube: Kube, playbook: Playbook) -> bool:
    """This includes a cancel that the data plane has yet to pass down."""
    obj = await kube.read(playbook.owner)
    if obj is None or runs.must_stop(obj, playbook.token):
        return True
    plane = await plane_of(kube, playbook.owner, obj)
    return plane is not None and runs.is_cancelled(plane) and runs.run_of(plane).is_open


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
StepActivity = Callable[[Any, Query], Awaitable[Observation]]


def step(name: str, *watched: Subject) -> Callable[[Act], StepActivity]:
    """Makes an activity of a method of `Steps`, which gets the object as it is now. `watched` are in its namespace."""

    def decorate(act: Act) -> StepActivity:
        async def run(self, query: Query) -> Observation:  # type: ignore[no-untyped-def]  # The SDK wants `self` bare.
            subjects = [each._replace(namespace=query.owner.namespace) for each in watched]
            return await Steps.observe(self, query, partial(act, self, query), *subjects)

        return activity.defn(name=name)(run)

    return decorate


class Steps(Activities):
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
                await self.show(owner, seen)
            return None if seen.outcome == "waiting" and query.wait else seen

        itself = Subject(owner.kind, owner.namespace, name=owner.name, mark=fingerprint)
        seen = await self.context.home.waits.until(check, itself, *more, deadline=None, poll=_POLL_SECONDS)
        assert seen
        return seen

    async def limits(self, obj: Json) -> Limits:
        """The object's timeouts, or else its data plane's. The setup reports an invalid one; here it is ignored."""
        parent = controller_of(obj)
        plane = await self.kube.get(PLANE, parent["name"], obj["metadata"]["namespace"]) if parent else None
        with suppress(BadInput):
            return Limits.of(plane or {}, obj)
        return Limits()

    async def show(self, owner: Ref, seen: Observation) -> None:
        """Publish the summary from within a long step, so that the step stays one row of the timeline."""
        await publish(self.kube, owner, seen.summary.but(observed=seen.fingerprint))

    async def write_status(
        self, owner: Ref, obj: Json | None, conditions: Sequence[Json] = (), target: DeployTarget | None = None
    ) -> None:
        services = target.services if target else None
        role_is_ready = bool(target and target.role_is_ready)

        def change(current: Json) -> Json:
            return status_patch(owner.kind, current, conditions, datetime.now(UTC), services, role_is_ready)

        await publish(self.kube, owner, None, status=change, known=obj)

    async def patch(self, owner: Ref, obj: Json, patch: Json) -> Json:
        return await self.kube.patch(owner.kind, obj, patch) or obj
