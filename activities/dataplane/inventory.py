"""A role with its nodes, their `ansibleVars`, and the inventories made of them, laid out as upstream does."""

import ipaddress
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from slipway_operator.activities.dataplane.models import Network, NodeSection, NodeSpec, RoleSpec
from slipway_operator.core.documents import DEEPEST, Budget, TooBig
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json

_MOST_VALUES = 50_000
_TAG = "tag:yaml.org,2002:"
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
class HostGroup:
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


def address_of(variables: Json) -> str:
    return f"{variables['ansible_host']}:{variables.get('ansible_port', 22)}".replace(" ", "")


def node_address(group: HostGroup, name: str) -> str:
    return address_of(_role_variables(group) | _host_variables(group, name, Addresses()))


def inventory_name(owner: Ref) -> str:
    return f"{owner.kind.name.lower().removeprefix('openstack')}-{owner.name}"


def role_inventory(group: HostGroup, addresses: Addresses) -> dict[str, str]:
    """The data of a Role's ConfigMap."""
    hosts = {name: _sorted(_host_variables(group, name, addresses)) for name in _sorted(group.nodes)}
    parts = {"vars": _sorted(_role_variables(group)), "hosts": hosts}
    inventory = {group.name: {key: value for key, value in parts.items() if value}}
    return {"inventory": to_yaml(inventory), "network": group.role.node_template.network_config.template}


def node_inventory(group: HostGroup, addresses: Addresses) -> dict[str, str]:
    """The data of a Node's ConfigMap. Unlike a Role's, it spells out unset values, and the port is text."""
    ((name, node),) = group.nodes.items()
    blanks = {"ansible_user": "", "ansible_port": 0, "management_network": "", "networks": []}
    variables = blanks | _role_variables(group) | _host_variables(group, name, addresses)
    variables["ansible_port"] = str(variables["ansible_port"])
    template = node.node.network_config.template or group.role.node_template.network_config.template
    return {"inventory": to_yaml({"all": {"hosts": {name: _sorted(variables)}}}), "network": template}


def _sorted(variables: Json) -> Json:
    """Sorts the top level only: `ansibleVars` are sorted already, and a network's fields must keep their order."""
    return {key: variables[key] for key in in_order(dict.fromkeys(variables))}


def _role_variables(group: HostGroup) -> Json:
    return _section_variables(group.role.node_template, f"nodeTemplate.ansibleVars of role {group.name}")


def _host_variables(group: HostGroup, name: str, addresses: Addresses) -> Json:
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
            prefix = "ctlplane"
            length = "subnet_cidr"
            values["dns_nameservers"] = name_servers
            variables["gateway_ip"] = each.get("gateway")
        else:
            prefix = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", each["network"])
            length = "cidr"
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


class _Loader(yaml.SafeLoader):
    """Reads YAML 1.2, as upstream does. In 1.1, the MAC address 52:54:00:12:34:56 is a number, and `no` is false."""

    yaml_implicit_resolvers = {}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> object:
        if node.tag.startswith("!"):
            raise yaml.MarkedYAMLError(problem=f"the tag {node.tag} is not supported", problem_mark=node.start_mark)
        return super().construct_object(node, deep)


for _type, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0[0-7]*|[1-9][0-9_]*|0x[0-9a-fA-F]+)",
    "float": r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _type, re.compile(rf"(?:{_pattern})\Z"), None)


# Text that Go's YAML would read as something else, and Python's would not.
_AMBIGUOUS = re.compile(r"[yYnN]|[-+]?(0o[0-7_]+|(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?)")
_UNFIT_FOR_A_BLOCK = re.compile(r"\A(?=\s).*\n|[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    """Lays YAML out as upstream's library does, so that taking over rewrites no inventory."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        self.indents.append(self.indent)
        if self.indent is None:
            self.indent = 0
        else:
            self.indent += 2 if self.sequence_context else self.best_indent - self.indent % self.best_indent

    def represent_text(self, text: str) -> yaml.ScalarNode:
        tag = self.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
        if tag != _TAG + "str" or _AMBIGUOUS.fullmatch(text) or _UNFIT_FOR_A_BLOCK.search(text):
            return self.represent_scalar(_TAG + "str", text, '"')
        return self.represent_scalar(tag, text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def in_order(value: Any) -> Any:
    """With every mapping sorted as upstream's are: signs, then numbers by their value, then letters."""

    def rank(key: object) -> list[tuple[int, int]]:
        parts = re.findall(r"[0-9]+|.", str(key), re.DOTALL)
        return [(1, int(p)) if p.isascii() and p.isdigit() else (2 if p.isalpha() else 0, ord(p)) for p in parts]

    if isinstance(value, dict):
        return {key: in_order(value[key]) for key in sorted(value, key=rank)}
    return [in_order(each) for each in value] if isinstance(value, list) else value


def read_variables(text: str, field: str) -> Json:
    try:
        Budget(characters=2**20, values=_MOST_VALUES).spend_on_yaml(text)
        variables = yaml.load(text, _Loader)
        to_yaml(variables)
    except TooBig:
        raise BadInput(
            f"{field}: with its aliases expanded it passes 1 MiB, {_MOST_VALUES:,} values or {DEEPEST} levels. "
            "Shorten it, or look for a circular alias."
        ) from None
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        line = min(error.problem_mark.line, text.count("\n")) + 1 if error.problem_mark else 1
        raise BadInput(f"{field}: line {line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise BadInput(f"{field}: is not valid YAML. Look for a control character.") from None
    if variables is not None and not (isinstance(variables, dict) and all(isinstance(k, str) for k in variables)):
        raise BadInput(f"{field}: should be a mapping of names to values, such as `timezone: UTC`.")
    return variables or {}


def to_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, indent=4, width=1 << 30, allow_unicode=True, sort_keys=False)
