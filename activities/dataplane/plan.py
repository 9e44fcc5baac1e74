"""The Roles and Nodes that a data plane asks for, and the checks that upstream makes in its webhook."""

import re
from collections.abc import Collection

from slipway_operator.activities.dataplane.inventory import Addresses, HostGroup, read_variables, role_inventory
from slipway_operator.activities.dataplane.models import (
    PLANE_LABEL,
    PLANE_NODE,
    ROLE,
    ROLE_LABEL,
    BaremetalHost,
    Limits,
    NodeSpec,
    PlaneSpec,
    RoleSpec,
)
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, parse
from slipway_operator.core.objects import dig, fit, is_controlled_by, name_of
from slipway_operator.core.text import some

_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LONGEST_NAME = 253 - len("dataplanerole-")


def plane_spec(plane: Json) -> PlaneSpec:
    """Raises BadInput for a data plane that is wrong whatever else the cluster holds."""
    Limits.of(plane)
    spec = parse(PlaneSpec, plane.get("spec") or {}, at="spec")
    for field, names in (("roles", spec.roles), ("nodes", spec.nodes)):
        for name in names:
            if len(name) > _LONGEST_NAME or not re.fullmatch(rf"{_PART}(\.{_PART})*", name):
                raise BadInput(
                    f"spec.{field}.{name}: this becomes an object's name. "
                    f"Use at most {_LONGEST_NAME} lower-case letters, digits, hyphens and dots."
                )
    for name, role in spec.roles.items():
        group = HostGroup(name, role, {key: node for key, node in spec.nodes.items() if node.role == name})
        group.check()
        role_inventory(group, Addresses())
    for name, node in spec.nodes.items():
        if not node.role:
            HostGroup("", RoleSpec(), {name: node}).check()
    return spec


def role_spec(role: Json) -> RoleSpec:
    Limits.of(role)
    spec = parse(RoleSpec, role.get("spec") or {}, at="spec")
    read_variables(spec.node_template.ansible_vars, f"nodeTemplate.ansibleVars of role {name_of(role)}")
    return spec


def node_spec(node: Json) -> NodeSpec:
    Limits.of(node)
    spec = parse(NodeSpec, node.get("spec") or {}, at="spec")
    read_variables(spec.node.ansible_vars, f"node.ansibleVars of node {name_of(node)}")
    return spec


def plane_named_by(role: Json) -> str:
    return str(dig(role, "spec", "dataPlane", default=""))


def role_named_by(node: Json) -> str:
    return str(dig(node, "spec", "role", default=""))


def owned(kind: Kind, name: str, owner: Ref, **metadata: object) -> Json:
    """The head of a manifest that `owner` controls."""
    references = [owner.as_owner() | {"blockOwnerDeletion": True}]
    return kind.new(name, owner.namespace, ownerReferences=references, **metadata)


def parent_label(kind: Kind, spec: Json) -> dict[str, str | None]:
    """The label by which a Role names its data plane and a Node its role. None when it names none."""
    label, field = (PLANE_LABEL, "dataPlane") if kind == ROLE else (ROLE_LABEL, "role")
    return {label: fit(spec[field], 63) if spec.get(field) else None}


def wanted_nodes(owner: Ref, plane: Json, existing: dict[str, Json]) -> list[Json]:
    """The data plane's Nodes. Each keeps its own `deploy` flag, since a data plane asks for a deploy with an Order."""
    result = []
    for name, inline in sorted(dig(plane, "spec", "nodes", default={}).items()):
        section = dict(inline.get("node", {}))
        key = "ansibleSSHPrivateKeySecret"
        shared = dig(plane, "spec", "roles", inline.get("role", ""), "nodeTemplate", key)
        if secret := section.get(key) or shared:
            section[key] = secret
        own = dig(existing.get(name), "spec", "deployStrategy", default={"deploy": False})
        strategy = inline.get("deployStrategy", own) | {"deploy": own["deploy"]}
        spec = inline | {"hostName": inline.get("hostName") or name, "node": section, "deployStrategy": strategy}
        result.append(_child(PLANE_NODE, name, owner, spec))
    return result


def wanted_roles(owner: Ref, plane: Json, existing: dict[str, Json], nodes: list[Json]) -> list[Json]:
    """`nodes` are all those of the namespace, since one that stands alone may name a role of this data plane."""
    result = []
    for name, inline in sorted(dig(plane, "spec", "roles", default={}).items()):
        present = dig(existing.get(name), "spec", default={})
        spec = inline | {"dataPlane": owner.name, "deployStrategy": present.get("deployStrategy", {"deploy": False})}
        # As upstream, the flag only empties the host map. On the Role it would also give up the CtlPlane addresses.
        if not present.get("preProvisioned"):
            spec.pop("preProvisioned", None)
        members = [node for node in nodes if role_named_by(node) == name]
        template = dict((inline if members else present).get("baremetalSetTemplate", {}))
        template.pop("baremetalHosts", None)
        if members and not inline.get("preProvisioned"):
            template["baremetalHosts"] = _host_map(members)
        spec.pop("baremetalSetTemplate", None)
        if template:
            spec["baremetalSetTemplate"] = {"ctlplaneInterface": "", "deploymentSSHSecret": ""} | template
        result.append(_child(ROLE, name, owner, spec))
    return result


def unlisted(owner: Ref, kind: Kind, existing: dict[str, Json], listed: Collection[str]) -> list[str]:
    """A note on the children that have left the spec. They stay, because hosts go with them."""
    names = [name for name, child in existing.items() if is_controlled_by(child, owner.uid) and name not in listed]
    command = f"kubectl delete {kind.name.lower()} NAME -n {owner.namespace}"
    return [f"No longer listed, and kept: {kind.name} {some(names)}. To remove one, run: {command}"] if names else []


def _host_map(nodes: list[Json]) -> Json:
    hosts = {}
    for node in sorted(nodes, key=name_of):
        spec = NodeSpec.model_validate(node["spec"])
        host = BaremetalHost(user_data=spec.node.user_data, network_data=spec.node.network_data)
        hosts[spec.host_name or name_of(node)] = host.wire()
    return hosts


def _child(kind: Kind, name: str, owner: Ref, spec: Json) -> Json:
    labels = {key: value for key, value in parent_label(kind, spec).items() if value}
    return owned(kind, name, owner, labels=labels) | {"spec": spec}
