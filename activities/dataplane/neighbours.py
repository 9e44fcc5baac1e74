"""The resources through which other operators reserve addresses, provision bare metal and set up Nova."""

from slipway_operator.activities.dataplane.inventory import (
    CONTROL_NETWORK,
    Addresses,
    HostGroup,
    inventory_name,
    subnet_of,
)
from slipway_operator.activities.dataplane.models import PLANE_NODE, Nova
from slipway_operator.activities.dataplane.plan import owned
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import fit

_NETWORK = "network.openstack.org/v1beta1"
NET_CONFIG = Kind(api_version=_NETWORK, name="NetConfig", plural="netconfigs")
IP_SET = Kind(api_version=_NETWORK, name="IPSet", plural="ipsets")
DNS_MASQ = Kind(api_version=_NETWORK, name="DNSMasq", plural="dnsmasqs")
DNS_DATA = Kind(api_version=_NETWORK, name="DNSData", plural="dnsdata")
BAREMETAL_SET = Kind(
    api_version="baremetal.openstack.org/v1beta1", name="OpenStackBaremetalSet", plural="openstackbaremetalsets"
)
NOVA_COMPUTE = Kind(api_version="nova.openstack.org/v1beta1", name="NovaExternalCompute", plural="novaexternalcomputes")
NODE_SET = PLANE_NODE.but(name="OpenStackDataPlaneNodeSet", plural="openstackdataplanenodesets")
LATER_OPERATOR = (
    f"This cluster has {NODE_SET.qualified}, from a later OpenStack operator, "
    "whose OpenStackDataPlaneService has other fields and owns the short name osdps"
)
ATTACHMENT = Kind(
    api_version="k8s.cni.cncf.io/v1", name="NetworkAttachmentDefinition", plural="network-attachment-definitions"
)


def ip_sets(owner: Ref, group: HostGroup) -> list[Json]:
    result = []
    for name in group.nodes:
        # A host that is already provisioned has its control plane address.
        networks = [n for n in group.networks(name) if not (group.role.pre_provisioned and n.name == CONTROL_NETWORK)]
        if networks:
            result.append(owned(IP_SET, name, owner) | {"spec": {"networks": [each.wire() for each in networks]}})
    return result


def dns_data(owner: Ref, group: HostGroup, addresses: Addresses) -> Json:
    hosts = [
        {"ip": each["address"], "hostnames": [f"{group.host_name(name)}.{each.get('dnsDomain', '')}".rstrip(".")]}
        for name, reservations in sorted(addresses.reservations.items())
        for each in reservations
    ]
    return owned(DNS_DATA, owner.name, owner) | {"spec": {"hosts": hosts, "dnsDataLabelSelectorValue": "dnsdata"}}


def host_names(group: HostGroup) -> set[str]:
    return {*group.role.baremetal_set_template.baremetal_hosts, *map(group.host_name, group.nodes)}


def baremetal_set(owner: Ref, group: HostGroup, addresses: Addresses, provisioned: Json) -> Json:
    """`provisioned` are the set's present hosts, all of which stay."""
    template = group.role.baremetal_set_template
    spec = template.model_dump(mode="json", exclude_unset=True)
    spec["deploymentSSHSecret"] = template.deployment_ssh_secret or group.role.node_template.ssh_secret
    for name, node in group.nodes.items():
        host = spec["baremetalHosts"].setdefault(group.host_name(name), {})
        if node.ansible_host:
            host["ctlPlaneIP"] = node.ansible_host
        for each in addresses.reservations.get(name, []):
            if each["network"] != CONTROL_NETWORK:
                continue
            host["ctlPlaneIP"] = each["address"]
            subnet = subnet_of(each)
            found = {
                "ctlplaneGateway": each.get("gateway"),
                "ctlplaneNetmask": subnet and str(subnet.netmask),
                "bootstrapDns": addresses.name_servers,
                "dnsSearchDomains": each.get("dnsDomain") and [each["dnsDomain"]],
            }
            spec |= {key: value for key, value in found.items() if value}
    spec["baremetalHosts"] |= {name: host for name, host in provisioned.items() if not spec["baremetalHosts"].get(name)}
    return owned(BAREMETAL_SET, owner.name, owner) | {"spec": spec}


def nova_computes(owner: Ref, group: HostGroup, addresses: Addresses) -> list[Json]:
    reservations = [each for name in sorted(addresses.reservations) for each in addresses.reservations[name]]
    domains = [
        each["dnsDomain"] for each in reservations if each["network"] == CONTROL_NETWORK and each.get("dnsDomain")
    ]
    dns = {"nameservers": addresses.name_servers, "searches": domains[:1]}
    result = []
    for name, node in group.nodes.items():
        layers = [
            each.model_dump(exclude_unset=True) for each in (group.role.node_template.nova, node.node.nova) if each
        ]
        if not layers:
            continue
        spec = Nova().model_dump() | {key: value for layer in layers for key, value in layer.items() if value != ""}
        spec |= {"dnsConfig": dns} if all(dns.values()) else {}
        spec |= {
            "inventoryConfigMapName": inventory_name(Ref(kind=PLANE_NODE, name=name)),
            "sshKeySecretName": group.secret(name),
            "networkAttachments": node.network_attachments or group.role.network_attachments,
        }
        labels = {"openstackdataplanenode": fit(name, 63)}
        result.append(owned(NOVA_COMPUTE, name, owner, labels=labels) | {"spec": spec})
    return result
