"""Children, inventories and conditions. No Ansible worker runs here, so nothing reaches the samples' addresses."""

import pytest
import yaml

from slipway_operator.activities.dataplane import neighbours
from slipway_operator.activities.dataplane.host_keys import record_of
from slipway_operator.activities.dataplane.models import DEFAULT_SERVICES
from slipway_operator.core.kinds import CONFIG_MAP, NAMESPACE
from tests.support import apply_upstream_crds, upstream, wait_until
from tests.support.dataplane import Objects, add_secret, manifest, stand_in_crd
from tests.support.histories import save_history
from tests.support.upstream import install_crd

SAMPLE_SECRET = "dataplane-ansible-ssh-private-key-secret"
NOT_STARTED = ("False", "NotRequested", "Deployment not started")


@pytest.fixture
def lab(make_lab):
    return make_lab(control_planes=0, workers=0)


def test_upstreams_samples_yield_roles_nodes_inventories_and_conditions(lab):
    apply_upstream_crds(lab, "dataplane")
    samples = {}
    for suffix in ("", "_ceph", "_baremetal", "_baremetal_with_ipam"):
        file = upstream("dataplane", "samples", f"dataplane_v1beta1_openstackdataplane{suffix}.yaml")
        namespace = "sample" + suffix.replace("_", "-")
        lab.apply(NAMESPACE.new(namespace))
        add_secret(lab, SAMPLE_SECRET, namespace)
        lab.kubectl("apply", "-n", namespace, "-f", file)
        samples[namespace] = yaml.safe_load(file.read_text())["spec"]

    for namespace, spec in samples.items():
        objects = Objects(lab, namespace)
        role = "role/edpm-compute"
        objects.settled("plane/openstack-edpm", "Pending")
        assert namespace != "sample" or lab.slipway("watch", "osdp/openstack-edpm", "-n", namespace).exit_code == 0
        assert objects.condition("plane/openstack-edpm", "Ready") == NOT_STARTED
        assert objects.condition("plane/openstack-edpm", "SetupReady") == ("True", "Ready", "Setup complete")
        if "baremetal" in namespace:
            objects.waiting(role, "openstackbaremetalsets.baremetal.openstack.org, which is not installed")
            assert list(objects[role]["spec"]["baremetalSetTemplate"]["baremetalHosts"]) == sorted(spec["nodes"])
        else:
            objects.settled(role, "Pending")
            assert [(each["type"], each["status"]) for each in objects[role]["status"]["conditions"]] == [
                ("Ready", "False"),
                *([("ConfigureCephClientReady", "Unknown")] if "ceph" in namespace else []),
                ("DeploymentReady", "False"),
                ("InputReady", "True"),
                *((f"Role{each}Ready", "Unknown") for each in ("BaremetalProvision", "DNSData", "IPReservation")),
                ("SetupReady", "True"),
                *((f"{service} service ready", "Unknown") for service in sorted(DEFAULT_SERVICES)),
            ]
        assert objects[role]["metadata"]["labels"] == {"openstackdataplane": "openstack-edpm"}
        assert objects[role]["spec"]["deployStrategy"] == {"deploy": False}
        assert all(f"service/{name}" in objects for name in DEFAULT_SERVICES)
        group = objects.inventory(role)["edpm-compute"]
        template = spec["roles"]["edpm-compute"]["nodeTemplate"]
        assert group["vars"].items() >= yaml.safe_load(template["ansibleVars"]).items()
        assert (group["vars"]["ansible_port"], list(group["hosts"])) == (22, sorted(spec["nodes"]))
        for name, inline in spec["nodes"].items():
            objects.settled(f"node/{name}", "Pending")
            node = objects[f"node/{name}"]
            (owner,) = node["metadata"]["ownerReferences"]
            assert (owner["name"], owner["controller"], owner["blockOwnerDeletion"]) == ("openstack-edpm", True, True)
            assert node["metadata"]["labels"] == {"openstackdataplanerole": "edpm-compute"}
            assert node["spec"]["node"]["ansibleSSHPrivateKeySecret"] == SAMPLE_SECRET
            assert objects.condition(f"node/{name}", "Ready") == NOT_STARTED
            assert group["hosts"][name]["ansible_host"] == inline.get("ansibleHost", name)
            merged = {"networks": []} | group["vars"] | group["hosts"][name] | {"ansible_port": "22"}
            assert objects.inventory(f"node/{name}") == {"all": {"hosts": {name: merged}}}


def test_upstreams_cases_without_nodes(lab):
    """Its functional tests, and its kuttl tests of a deploy with no nodes and of a service with its own image."""
    objects = Objects(lab)
    role = {"nodeTemplate": {"ansibleSSHPrivateKeySecret": "key"}}
    add_secret(lab, "key")
    tasks = [{"name": "test task", "import_role": {"name": "test role"}}]
    lab.apply(manifest("service", "own", openStackAnsibleEERunnerImage="lab.invalid/runner", role={"tasks": tasks}))
    lab.apply(manifest("role", "alone"))
    lab.apply(manifest("plane", "site", roles={"empty": role, "custom": role | {"services": ["own"]}}))
    for name in ("plane/site", "role/empty", "role/alone"):
        objects.settled(name, "Pending")
        assert (objects.condition(name, "Ready"), objects[name]["status"].get("deployed")) == (NOT_STARTED, None)
    assert objects["role/empty"]["spec"]["deployStrategy"] == {"deploy": False}
    assert objects["role/empty"]["spec"]["nodeTemplate"] == role["nodeTemplate"]

    objects.deploy("plane/site")

    objects.settled("plane/site", "Succeeded")
    result = lab.run("temporal", "workflow", "result", "-w", objects.settled("role/custom", "Succeeded").workflow_id)
    assert "Succeeded: Deploy 1 ran 1 service." in result.stdout
    assert [(each["type"], each["message"]) for each in objects["plane/site"]["status"]["conditions"]] == [
        ("Ready", "DataPlane ready"),
        ("DeploymentReady", "Deployment completed"),
        ("SetupReady", "Setup complete"),
    ]
    assert [(each["type"], each["message"]) for each in objects["role/empty"]["status"]["conditions"]] == [
        ("Ready", "DataPlaneRole ready"),
        ("DeploymentReady", "Deployment completed"),
        ("InputReady", "Input data complete"),
        ("NovaComputeReady", "NovaComputeReady ready"),
        *((f"Role{each}Ready", "Init") for each in ("BaremetalProvision", "DNSData", "IPReservation")),
        ("SetupReady", "Setup complete"),
        *((f"{service} service ready",) * 2 for service in sorted(DEFAULT_SERVICES)),
    ]
    assert objects.condition("role/custom", "own service ready")[0] == "True"
    assert all(objects[name]["status"]["deployed"] for name in ("plane/site", "role/empty"))


@pytest.mark.slow
def test_edits_and_removals_reach_the_children_and_mistakes_are_named(lab):
    objects = Objects(lab)
    template = {"ansibleSSHPrivateKeySecret": "key", "ansibleUser": "core"}
    role = {"preProvisioned": True, "services": ["run-os"], "nodeTemplate": template}
    nodes = {"a": {"role": "web"}, "b": {"role": "web"}, "c": {"role": "webb", "node": template}}
    lab.apply(manifest("plane", "site", roles={"web": role, "spare": role}, nodes=nodes))
    objects.waiting("role/web", "secret/key")
    assert objects.condition("role/web", "Ready") == (
        "False",
        "Requested",
        "Waiting for input secret/key, not yet ready",
    )
    assert (
        "no OpenStackDataPlaneRole webb in namespace default. Did you mean web?"
        in objects.settled("node/c", "Failed").message
    )
    assert objects.condition("node/c", "Ready")[:2] == ("False", "Error")
    assert objects["node/a"]["spec"]["hostName"] == "a"

    add_secret(lab, "key")
    objects.edit("role/web", deployStrategy={"deploy": False, "ansibleTags": "mine"})
    edited = {"spare": None, "web": {"nodeTemplate": {"ansibleUser": None, "ansiblePort": 2222}}}
    objects.edit("plane/site", roles=edited, nodes={"b": None, "c": {"role": "web"}})
    wait_until(lambda: "kept: OpenStackDataPlaneNode b" in objects.summary("plane/site").message)
    lab.delete("OpenStackDataPlaneNode", "b")
    hosts = {"a": {"ansible_host": "a"}, "c": {"ansible_host": "c", "ansible_user": "core"}}
    wait_until(lambda: objects.inventory("role/web") == {"web": {"vars": {"ansible_port": 2222}, "hosts": hosts}})
    wait_until(lambda: objects.inventory("node/a")["all"]["hosts"]["a"]["ansible_port"] == "2222")
    assert "node/b" not in objects
    assert "role/spare" in objects
    assert objects["role/web"]["spec"]["deployStrategy"] == {"deploy": False, "ansibleTags": "mine"}
    objects.settled("role/web", "Pending")
    lab.delete("ConfigMap", "dataplanerole-web")
    lab.delete("OpenStackDataPlaneNode", "a")
    wait_until(lambda: objects.inventory("role/web")["web"]["hosts"] == hosts and "node/a" in objects)

    # An invalid edit changes no child, and neither does a second data plane that wants the same names.
    objects.edit("plane/site", nodes={"c": None, "a": {"node": {"ansibleVars": "password: [hunter2"}}})
    lab.apply(manifest("plane", "rival", roles={"web": role}))
    message = objects.settled("plane/site", "Failed").message
    assert message.startswith("node.ansibleVars of node a: line 1 is not valid YAML")
    assert "hunter2" not in message
    assert "node/c" in objects
    assert "web belongs to OpenStackDataPlane site" in objects.settled("plane/rival", "Failed").message

    # A node's flag inside the data plane counts once. While paused, nothing is launched, and a cancel ends it.
    objects.control("node/a", "paused")
    objects.edit("plane/site", nodes={"a": {"node": None, "deployStrategy": {"deploy": True}}})
    wait_until(lambda: objects.summary("node/a").phase == "Paused")
    objects.settled("plane/site", "Pending")
    assert objects["plane/site"]["spec"]["nodes"]["a"]["deployStrategy"] == {"deploy": False}
    objects.control("node/a", "cancel")
    objects.settled("node/a", "Cancelled")

    objects.control("plane/site", "paused")
    objects.deploy("plane/site")
    wait_until(lambda: objects.summary("role/web").phase == "Paused")
    objects.control("plane/site", "paused", None)
    objects.waiting("plane/site", "an Ansible worker")
    objects.control("plane/site", "cancel")
    objects.settled("plane/site", "Cancelled")
    save_history(lab, objects.settled("role/web", "Cancelled").workflow_id, "dataplane-role-without-worker")


def test_other_operators_resources_are_created_and_waited_for(lab):
    def make_ready(kind, name, **status):
        obj = wait_until(lambda: lab.find(kind.name, name))
        ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}], **status}}
        lab.patch(kind.name, name, ready, subresource="status")
        return obj.get("spec")

    for kind in (neighbours.NET_CONFIG, neighbours.IP_SET, neighbours.DNS_MASQ, neighbours.DNS_DATA):
        install_crd(lab, stand_in_crd(kind))
    install_crd(lab, stand_in_crd(neighbours.BAREMETAL_SET))
    lab.apply(neighbours.NET_CONFIG.new("nets", "default"))
    lab.apply(neighbours.DNS_MASQ.new("dns", "default"))
    make_ready(neighbours.DNS_MASQ, "dns", dnsAddresses=["192.0.2.53"])
    add_secret(lab, "key")
    objects = Objects(lab)
    networks = [{"name": "CtlPlane", "subnetName": "one"}]
    template = {"ansibleSSHPrivateKeySecret": "key", "networks": networks, "nova": {"cellName": "cell2"}}
    roles = {"metal": {"services": [], "nodeTemplate": template}}
    host_key = CONFIG_MAP.new(record_of("a", "default").name, "default") | {"data": {"fingerprint": "SHA256:old"}}
    lab.apply(host_key)
    lab.apply(manifest("plane", "site", roles=roles, nodes={"a": {"role": "metal"}}, deployStrategy={}))

    objects.waiting("role/metal", "IPSet a")
    reservation = {"network": "CtlPlane", "address": "192.0.2.10", "cidr": "192.0.2.0/25", "dnsDomain": "example.com"}
    assert make_ready(neighbours.IP_SET, "a", reservations=[reservation]) == {"networks": networks}
    assert make_ready(neighbours.DNS_DATA, "metal")["hosts"] == [{"ip": "192.0.2.10", "hostnames": ["a.example.com"]}]
    objects.waiting("role/metal", "OpenStackBaremetalSet metal")
    assert not lab.get("ConfigMap", host_key["metadata"]["name"]).get("data")
    lab.patch("ConfigMap", host_key["metadata"]["name"], {"data": {"fingerprint": "SHA256:new"}})
    metal = make_ready(neighbours.BAREMETAL_SET, "metal")
    assert metal["baremetalHosts"] == {"a": {"ctlPlaneIP": "192.0.2.10"}}
    assert (metal["ctlplaneNetmask"], metal["deploymentSSHSecret"]) == ("255.255.255.128", "key")
    assert objects.inventory("role/metal")["metal"]["hosts"]["a"]["ctlplane_subnet_cidr"] == 25

    objects.waiting("plane/site", "novaexternalcomputes.nova.openstack.org, which is not installed")
    install_crd(lab, stand_in_crd(neighbours.NOVA_COMPUTE))
    nova = make_ready(neighbours.NOVA_COMPUTE, "a")
    assert (nova["cellName"], nova["inventoryConfigMapName"]) == ("cell2", "dataplanenode-a")
    assert lab.get("ConfigMap", host_key["metadata"]["name"])["data"] == {"fingerprint": "SHA256:new"}
    assert nova["dnsConfig"] == {"nameservers": ["192.0.2.53"], "searches": ["example.com"]}
    objects.settled("plane/site", "Succeeded")
    for type_ in ("RoleIPReservationReady", "RoleDNSDataReady", "RoleBaremetalProvisionReady", "NovaComputeReady"):
        assert objects.condition("role/metal", type_) == ("True", "Ready", f"{type_} ready")
    wait_until(lambda: objects.inventory("node/a")["all"]["hosts"]["a"]["ctlplane_ip"] == "192.0.2.10")
