"""Slipway starts among the objects that dataplane-operator v0.1.0 leaves. No Ansible worker runs here."""

import json

import pytest

from slipway_operator.activities.dataplane import neighbours
from slipway_operator.activities.dataplane.models import PLANE, PLANE_NODE, ROLE
from slipway_operator.activities.dataplane.neighbours import (
    BAREMETAL_SET,
    DNS_DATA,
    DNS_MASQ,
    IP_SET,
    NET_CONFIG,
    NOVA_COMPUTE,
)
from slipway_operator.activities.dataplane.plan import owned
from slipway_operator.activities.dataplane.runs import run_of
from slipway_operator.activities.dataplane.status import met
from slipway_operator.core.kinds import CONFIG_MAP, Kind, Ref
from slipway_operator.core.objects import is_true, name_of
from tests.support import apply_upstream_crds, wait_until
from tests.support.dataplane import Objects, add_secret, manifest, stand_in_crd
from tests.support.upstream import install_crd

NETWORKS = [{"name": "CtlPlane", "subnetName": "one"}]
ON = {"deployStrategy": {"deploy": True}}
# Go writes a struct even when it is unset.
TEMPLATE = {"ansibleSSHPrivateKeySecret": "key", "networks": NETWORKS, "networkConfig": {}}
NO_METAL = {"ctlplaneInterface": "", "deploymentSSHSecret": "", "hardwareReqs": {"cpuReqs": {"countReq": {}}}}
ROLES = {"listed": "metal", "dropped": "metal", "installed": "plain"}
ADDRESSES = {"listed": "192.0.2.1", "dropped": "192.0.2.2", "installed": "192.0.2.3"}
PLAIN_INVENTORY = """\
plain:
    vars:
        networks:
            - name: CtlPlane
              subnetname: one
              fixedip: null
              defaultroute: null
    hosts:
        installed:
            ansible_host: installed
            ctlplane_dns_nameservers:
                - 192.0.2.53
            ctlplane_host_routes: []
            ctlplane_ip: 192.0.2.3
            ctlplane_mtu: 1500
            ctlplane_subnet_cidr: 24
            dns_search_domains:
                - example.com
            gateway_ip: 192.0.2.254
"""


def leave_what_upstream_does(lab):
    """A deployed data plane, from whose spec the node `dropped` and the role `retired` were later removed."""

    def leave(head, spec, *conditions, **status):
        obj = lab.apply(head | {"spec": spec})
        status["conditions"] = [met(each) | {"lastTransitionTime": "2023-08-01T00:00:00Z"} for each in conditions]
        return lab.patch(obj["kind"], name_of(obj), {"status": status}, subresource="status")

    def node(name):
        section = {"ansibleSSHPrivateKeySecret": "key", "networkConfig": {}}
        return {"role": ROLES[name], "hostName": name, "node": section, **ON}

    for kind in (NET_CONFIG, IP_SET, DNS_MASQ, DNS_DATA, BAREMETAL_SET, NOVA_COMPUTE):
        install_crd(lab, stand_in_crd(kind))
    add_secret(lab, "key")
    lab.apply(NET_CONFIG.new("nets", "default"))
    leave(DNS_MASQ.new("dns", "default"), {}, "Ready", dnsAddresses=["192.0.2.53"])
    role = {"services": ["run-os"], "nodeTemplate": TEMPLATE, "baremetalSetTemplate": NO_METAL}
    roles = {"metal": role | {"nodeTemplate": TEMPLATE | {"nova": {}}}, "plain": role | {"preProvisioned": True}}
    spec = {"roles": roles, "nodes": {name: node(name) for name in ("listed", "installed")}, **ON}
    deployed = ("Ready", "DeploymentReady", "SetupReady")
    plane = Ref.to(PLANE, leave(PLANE.new("site", "default"), spec, *deployed, deployed=True))
    deployed += ("InputReady", "NovaComputeReady", "run-os service ready")
    metal = roles["metal"] | {"baremetalSetTemplate": NO_METAL | {"baremetalHosts": {"dropped": {}, "listed": {}}}}
    owners = {}
    for name, spec in (("metal", metal), ("plain", role), ("retired", role)):
        head = owned(ROLE, name, plane, labels={"openstackdataplane": "site"})
        owners[name] = Ref.to(ROLE, leave(head, spec | ON | {"dataPlane": "site"}, *deployed, deployed=True))
        members = sorted(each for each in ROLES if ROLES[each] == name)
        records = [{"ip": ADDRESSES[each], "hostnames": [f"{each}.example.com"]} for each in members]
        spec = {"dnsDataLabelSelectorValue": "dnsdata"} | ({"hosts": records} if records else {})
        leave(owned(DNS_DATA, name, owners[name]), spec, "Ready")
    for name, role_name in ROLES.items():
        head = owned(PLANE_NODE, name, plane, labels={"openstackdataplanerole": role_name})
        leave(head, node(name), *deployed, deployed=True)
        reservation = {"network": "CtlPlane", "address": ADDRESSES[name], "cidr": "192.0.2.0/24", "mtu": 1500}
        reservation |= {"gateway": "192.0.2.254", "dnsDomain": "example.com"}
        leave(owned(IP_SET, name, owners[role_name]), {"networks": NETWORKS}, "Ready", reservations=[reservation])
    hosts = {name: {"ctlPlaneIP": ADDRESSES[name]} for name in ("listed", "dropped")}
    spec = lab.get(ROLE.name, "metal")["spec"]["baremetalSetTemplate"] | {
        "baremetalHosts": hosts | {"forgotten": {"ctlPlaneIP": "192.0.2.9"}},
        "deploymentSSHSecret": "key",
        "ctlplaneGateway": "192.0.2.254",
        "bootstrapDns": ["192.0.2.53"],
        "dnsSearchDomains": ["example.com"],
        "osImage": "set-by-its-webhook.qcow2",
    }
    leave(owned(BAREMETAL_SET, "metal", owners["metal"]), spec, "Ready")
    leave(owned(NOVA_COMPUTE, "listed", owners["metal"]), {"cellName": "cell1"}, "Ready")
    inventory = owned(CONFIG_MAP, "dataplanerole-plain", owners["plain"])
    lab.apply(inventory | {"data": {"inventory": PLAIN_INVENTORY, "network": ""}})


def everything(lab):
    """Slipway writes its annotations and conditions on its own kinds, and nothing at all on the others'."""
    own = [(obj, obj["spec"]) for kind in (PLANE, ROLE, PLANE_NODE) for obj in lab.list(kind.name)]
    others = [(obj, obj) for kind in (IP_SET, DNS_DATA, BAREMETAL_SET, NOVA_COMPUTE) for obj in lab.list(kind.name)]
    inventory = lab.get("ConfigMap", "dataplanerole-plain")
    return {obj["metadata"]["uid"]: content for obj, content in [*own, *others, (inventory, inventory["data"])]}


@pytest.mark.parametrize("crds", ["own", "upstream's"])
def test_taking_over_changes_nothing_until_someone_asks(make_lab, crds):
    lab = make_lab(control_planes=0, workers=0, worker=False)
    if crds != "own":
        apply_upstream_crds(lab, "dataplane")
    leave_what_upstream_does(lab)
    objects = Objects(lab)
    before = everything(lab)

    lab.start_worker()

    for name in [*(f"node/{each}" for each in ROLES), "role/metal", "role/plain", "role/retired", "plane/site"]:
        objects.at_rest(name)
        assert run_of(objects[name]).state == "none"
        assert (is_true(objects[name], "Ready"), objects[name]["status"]["deployed"]) == (True, True)
    assert everything(lab) == before
    assert objects.condition("role/metal", "run-os service ready")[0] == "True"
    message = objects.summary("plane/site").message
    assert "kept: OpenStackDataPlaneRole retired" in message
    assert "kept: OpenStackDataPlaneNode dropped" in message
    assert "true in spec, spec.nodes.installed, spec.nodes.listed. It was set before Slipway took over" in message
    if crds != "own":
        return

    def provisioned():
        return set(lab.get(BAREMETAL_SET.name, "metal")["spec"]["baremetalHosts"])

    # Not even deleting its Node wipes a host. That takes its name, and the request counts once.
    lab.delete(PLANE_NODE.name, "dropped")
    wait_until(lambda: "still provisioned: dropped, forgotten" in objects.summary("role/metal").message)
    assert provisioned() == {"listed", "dropped", "forgotten"}
    objects.control("role/metal", "deprovision", "dropped,listed")
    wait_until(lambda: "slipway.dev/deprovision" not in objects["role/metal"]["metadata"]["annotations"])
    objects.at_rest("role/metal")
    assert provisioned() == {"listed", "forgotten"}
    said = {each["reason"]: each["message"] for each in lab.list("Event", "default")}
    assert said["Deprovisioned"].startswith("dropped left")
    assert "listed is not in the set, or is listed" in said["Refused"]
    assert len(lab.list(IP_SET.name)) == 3

    objects.edit("plane/site", deployStrategy={"deploy": False})
    objects.at_rest("plane/site")
    objects.deploy("plane/site")
    wait_until(lambda: [run_of(objects[f"role/{each}"]).state for each in ("metal", "plain")] == ["running"] * 2)
    assert [run_of(objects[name]).state for name in ("role/retired", "node/listed")] == ["none"] * 2


def test_what_is_left_of_upstream_is_named(make_lab):
    lab = make_lab(control_planes=0, workers=0)
    install_crd(lab, stand_in_crd(neighbours.NODE_SET))
    lab.apply(manifest("role", "web"))
    assert "from a later OpenStack operator" in Objects(lab).settled("role/web", "Failed").message
    assert lab.list("OpenStackDataPlaneService") == []

    labels = {"control-plane": "controller-manager"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "manager", "image": "lab.invalid/none"}]}}
    head = Kind(api_version="apps/v1", name="Deployment", plural="deployments")
    spec = {"selector": {"matchLabels": labels}, "template": pod}
    lab.apply(head.new("dataplane-operator-controller-manager", "default") | {"spec": spec})
    hook = {"name": "vopenstackdataplane.kb.io", "sideEffects": "None", "admissionReviewVersions": ["v1"]}
    hook["clientConfig"] = {"service": {"name": "absent", "namespace": "default"}}
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    lab.apply(head | {"metadata": {"name": "left-behind"}, "webhooks": [hook]})
    found = json.dumps(json.loads(lab.slipway("doctor", "-o", "json").stdout))
    for words in ("dataplane-operator-controller-manager serves", "left-behind refuses writes", "short name osdps"):
        assert words in found
