"""The objects that a data plane, a Role or a Node owns or deploys to: reading them, and keeping them as it wants."""

from dataclasses import dataclass
from typing import Any

from slipway_operator.activities.dataplane.children import node_spec, role_named_by, role_spec
from slipway_operator.activities.dataplane.inventory import Group
from slipway_operator.activities.dataplane.models import PLANE_NODE, ROLE, EnvVar, ExtraMount, RoleSpec, Selection
from slipway_operator.activities.dataplane.services import CEPH_CLIENT
from slipway_operator.activities.dataplane.status import DEPLOYMENT
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import changes, controller_of, dig, is_deleting, is_true, name_of, replacing
from slipway_operator.kube.client import FIELD_MANAGER, Kube

_EMPTY_HAS_MEANING = ("baremetalHosts", "bmhLabelSelector")
"""Maps in which a key counts even if its value is empty."""


async def by_name(kube: Kube, kind: Kind, namespace: str) -> dict[str, Json]:
    """In the order of their names. There are none of a kind whose CRD is not installed."""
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
    """An apply keeps what the other operator adds. The first owner stays, be it the Role or the Node."""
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
class Target:
    """A Role or a Node, with a Node's settings over its role's."""

    owner: Ref
    obj: Json
    group: Group
    nodes: list[Json]
    selection: Selection
    env: list[EnvVar]
    mounts: list[ExtraMount]
    role_is_ready: bool = False

    @property
    def services(self) -> list[str]:
        has_ceph = any(each.extra_vol_type == "Ceph" for each in self.mounts)
        return [*self.group.role.services, *([CEPH_CLIENT] if has_ceph else [])]


async def read_target(kube: Kube, owner: Ref, obj: Json) -> Target:
    if owner.kind == ROLE:
        spec = role_spec(obj)
        everyone = await by_name(kube, PLANE_NODE, owner.namespace)
        nodes = {name: n for name, n in everyone.items() if role_named_by(n) == owner.name and not is_deleting(n)}
        group = Group(owner.name, spec, {name: node_spec(node) for name, node in nodes.items()})
        selection = spec.deploy_strategy.over(Selection())
        return Target(owner, obj, group, list(nodes.values()), selection, spec.env, spec.node_template.extra_mounts)
    node = node_spec(obj)
    role = await kube.get(ROLE, node.role, owner.namespace) if node.role else None
    if node.role and not role:
        known = await by_name(kube, ROLE, owner.namespace)
        advice = did_you_mean(node.role, known) or " Create it, or name another."
        raise BadInput(f"spec.role: there is no {ROLE.name} {node.role} in namespace {owner.namespace}.{advice}")
    spec = role_spec(role) if role else RoleSpec(services=[])
    return Target(
        owner,
        obj,
        Group(node.role, spec, {owner.name: node}),
        [obj],
        node.deploy_strategy.over(spec.deploy_strategy),
        node.env or spec.env,
        node.node.extra_mounts or spec.node_template.extra_mounts,
        is_true(role or {}, DEPLOYMENT),
    )
