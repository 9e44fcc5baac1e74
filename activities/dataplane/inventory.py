"""A role with its nodes, the values that each node ends up with, and the inventories made of them."""

import ipaddress
import re
from dataclasses import dataclass, field

from slipway_operator.activities.dataplane.models import Network, NodeSection, NodeSpec, RoleSpec
from slipway_operator.activities.dataplane.variables import in_order, read_variables, to_yaml
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json

NETWORK_TEMPLATE = "/runner/network/nic-config-template"
TEMPLATE_VARIABLE = "edpm_network_config_template"
CONTROL_NETWORK = "CtlPlane"


@dataclass(frozen=True)
class Addresses:
    """What other operators have handed out."""

    reservations: dict[str, list[Json]] = field(default_factory=dict)
    """By node."""
    name_servers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Group:
    """The hosts that one deploy covers: all of a role's nodes, or one. A node without a role has an unnamed one."""

    name: str
    role: RoleSpec
    nodes: dict[str, NodeSpec]

    def host_name(self, node: str) -> str:
        return self.nodes[node].host_name or node

    def secret(self, node: str) -> str:
        return self.nodes[node].node.ssh_secret or self.role.node_template.ssh_secret

    def networks(self, node: str) -> list[Network]:
        return self.nodes[node].node.networks or self.role.node_template.networks

    def check(self) -> None:
        """Raises BadInput for values that do not go together."""
        attachments = {f"role {self.name}": self.role.network_attachments}
        attachments |= {f"node {name}": node.network_attachments for name, node in self.nodes.items()}
        holders = {tuple(value): holder for holder, value in attachments.items() if value}
        if len(holders) > 1:
            raise BadInput(f"networkAttachments differ between {' and '.join(holders.values())}. Make them equal.")
        for name in self.nodes:
            if not self.secret(name):
                raise BadInput(
                    f"SSH key not provided for Node {name}. Set ansibleSSHPrivateKeySecret in its `node`, "
                    "or in its role's `nodeTemplate`."
                )


def inventory_name(owner: Ref) -> str:
    return f"{owner.kind.name.lower().removeprefix('openstack')}-{owner.name}"


def role_inventory(group: Group, addresses: Addresses) -> dict[str, str]:
    """The data of a Role's ConfigMap."""
    hosts = {name: _sorted(_host_variables(group, name, addresses)) for name in _sorted(group.nodes)}
    parts = {"vars": _sorted(_role_variables(group)), "hosts": hosts}
    inventory = {group.name: {key: value for key, value in parts.items() if value}}
    return {"inventory": to_yaml(inventory), "network": group.role.node_template.network_config.template}


def node_inventory(group: Group, addresses: Addresses) -> dict[str, str]:
    """The data of a Node's ConfigMap. Unlike a Role's, it spells out unset values, and the port is text."""
    ((name, node),) = group.nodes.items()
    blanks = {"ansible_user": "", "ansible_port": 0, "management_network": "", "networks": []}
    variables = blanks | _role_variables(group) | _host_variables(group, name, addresses)
    variables["ansible_port"] = str(variables["ansible_port"])
    template = node.node.network_config.template or group.role.node_template.network_config.template
    return {"inventory": to_yaml({"all": {"hosts": {name: _sorted(variables)}}}), "network": template}


def _sorted(variables: Json) -> Json:
    """The values keep their order: those of `ansibleVars` are sorted already, and a network's fields are not."""
    return {key: variables[key] for key in in_order(dict.fromkeys(variables))}


def _role_variables(group: Group) -> Json:
    return _section_variables(group.role.node_template, f"nodeTemplate.ansibleVars of role {group.name}")


def _host_variables(group: Group, name: str, addresses: Addresses) -> Json:
    node = group.nodes[name]
    return (
        {"ansible_host": node.ansible_host or group.host_name(name)}
        | _address_variables(addresses.reservations.get(name, []), addresses.name_servers)
        | _section_variables(node.node, f"node.ansibleVars of node {name}")
    )


def _section_variables(section: NodeSection, where: str) -> Json:
    fields = {
        "ansible_user": section.ansible_user,
        "ansible_port": max(section.ansible_port, 0),
        "management_network": section.management_network,
        TEMPLATE_VARIABLE: section.network_config.template and NETWORK_TEMPLATE,
        # Upstream writes these keys in lower case.
        "networks": [{key.lower(): value for key, value in each.model_dump().items()} for each in section.networks],
    }
    given: Json = in_order(read_variables(section.ansible_vars, where))
    return {key: value for key, value in fields.items() if value} | given


def _address_variables(reservations: list[Json], name_servers: list[str]) -> Json:
    variables: Json = {}
    for each in reservations:
        values = {"ip": each["address"], "mtu": each.get("mtu", 0), "host_routes": each.get("routes", [])}
        subnet = subnet_of(each)
        if each["network"] == CONTROL_NETWORK:
            prefix, length = "ctlplane", "subnet_cidr"
            values["dns_nameservers"] = name_servers
            variables["gateway_ip"] = each.get("gateway")
        else:
            prefix, length = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", each["network"]), "cidr"
            values |= {"vlan_id": each.get("vlan"), "gateway_ip": each.get("gateway")}
        if subnet:
            values[length] = subnet.prefixlen
        variables |= {f"{prefix.lower()}_{key}": value for key, value in values.items()}
        variables.setdefault("dns_search_domains", []).append(each.get("dnsDomain", ""))
    return variables


def subnet_of(reservation: Json) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    try:
        return ipaddress.ip_network(reservation.get("cidr", ""), strict=False)
    except ValueError:
        return None
