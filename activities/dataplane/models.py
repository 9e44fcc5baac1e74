"""The dataplane.openstack.org kinds. A field's CRD default is repeated in `x-default`."""

from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from slipway_operator.core.crd import Column, definition
from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import annotations_of
from slipway_operator.core.policy import Timeout
from slipway_operator.core.status import PREFIX


def _kind(name: str) -> Kind:
    return Kind(api_version="dataplane.openstack.org/v1beta1", name=name, plural=f"{name.lower()}s")


PLANE = _kind("OpenStackDataPlane")
ROLE = _kind("OpenStackDataPlaneRole")
PLANE_NODE = _kind("OpenStackDataPlaneNode")
SERVICE = _kind("OpenStackDataPlaneService")

PLANE_LABEL = "openstackdataplane"
ROLE_LABEL = "openstackdataplanerole"
PRIVATE_KEY = "ssh-privatekey"
DEFAULT_SERVICES = ["configure-network", "validate-network", "install-os", "configure-os", "run-os"]

NetworkName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9][a-zA-Z0-9\-_]*[a-zA-Z0-9]$")]


def _served(default: Any, alias: str | None = None) -> Any:
    """A default that the API server fills in too."""
    extra: Json = {"x-default": default}
    return Field(default, alias=alias, json_schema_extra=extra) if alias else Field(default, json_schema_extra=extra)


def _each_once(services: list[str]) -> list[str]:
    if repeated := [name for name in services if services.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice. A service runs once in a deploy, so remove one")
    return services


class Selection(Model):
    """Which tasks run on which hosts."""

    ansible_tags: str = ""
    ansible_skip_tags: str = ""
    ansible_limit: str = ""

    def over(self, other: "Selection") -> "Selection":
        return Selection(**{name: getattr(self, name) or getattr(other, name) for name in Selection.model_fields})


class DeployStrategy(Selection):
    deploy: bool = _served(True)


class SecretReference(Model):
    name: str = ""
    namespace: str = ""


class Network(Model):
    name: NetworkName
    subnet_name: NetworkName
    fixed_ip: str | None = Field(None, alias="fixedIP")
    default_route: bool | None = None


class NetworkConfig(Model):
    template: str = ""


class Nova(Model):
    cell_name: str = _served("cell1")
    nova_instance: str = _served("nova")
    custom_service_config: str = ""
    deploy: bool = _served(True)


class Mount(Model):
    name: str
    mount_path: str
    mount_propagation: str = ""
    read_only: bool = False
    sub_path: str = ""
    sub_path_expr: str = ""


class ExtraMount(Model):
    extra_vol_type: str = ""
    mounts: list[Mount]
    propagation: list[str] = []
    volumes: list[Json]


class EnvVar(Model):
    name: str
    value: str = ""
    value_from: Json = {}


class NodeSection(Model):
    """A Role's `nodeTemplate`, and a Node's `node`."""

    ansible_port: int = 0
    ssh_secret: str = Field("", alias="ansibleSSHPrivateKeySecret")
    ansible_user: str = ""
    ansible_vars: str = ""
    extra_mounts: list[ExtraMount] = []
    management_network: str = ""
    network_config: NetworkConfig = NetworkConfig()
    network_data: SecretReference | None = None
    networks: list[Network] = []
    nova: Nova | None = None
    user_data: SecretReference | None = None


class BaremetalHost(Model):
    ctl_plane_ip: str = Field("", alias="ctlPlaneIP")
    network_data: SecretReference | None = None
    user_data: SecretReference | None = None


class BaremetalSetTemplate(Model):
    automated_cleaning_mode: Literal["metadata", "disabled"] = _served("metadata")
    baremetal_hosts: dict[str, BaremetalHost] = {}
    bmh_label_selector: dict[str, str] = {}
    bmh_namespace: str = _served("openshift-machine-api")
    bootstrap_dns: list[str] = []
    cloud_user_name: str = _served("cloud-admin")
    ctlplane_gateway: str = ""
    ctlplane_interface: str = ""
    ctlplane_netmask: str = _served("255.255.255.0")
    deployment_ssh_secret: str = Field("", alias="deploymentSSHSecret")
    dns_search_domains: list[str] = []
    domain_name: str = ""
    hardware_reqs: Json = {}
    network_data: SecretReference | None = None
    os_image: str = ""
    password_secret: SecretReference | None = None
    provision_server_name: str = ""
    provisioning_interface: str = ""
    user_data: SecretReference | None = None


class Deployable(Model):
    deploy_strategy: DeployStrategy = DeployStrategy(deploy=False)


class RoleSpec(Deployable):
    baremetal_set_template: BaremetalSetTemplate = BaremetalSetTemplate()
    data_plane: str = ""
    env: list[EnvVar] = []
    network_attachments: list[str] = []
    node_template: NodeSection = NodeSection()
    pre_provisioned: bool = False
    services: Annotated[list[str], AfterValidator(_each_once)] = _served(DEFAULT_SERVICES)


class NodeSpec(Deployable):
    ansible_host: str = ""
    env: list[EnvVar] = []
    host_name: str = ""
    network_attachments: list[str] = []
    node: NodeSection = NodeSection()
    role: str = ""


class PlaneSpec(Deployable):
    nodes: dict[str, NodeSpec] = {}
    roles: dict[str, RoleSpec] = {}


class ImportRole(Model):
    name: str
    tasks_from: str = Field("", alias="tasks_from")


class AnsibleTask(Model):
    name: str
    import_role: ImportRole = Field(alias="import_role")
    tags: list[str] = []
    vars: list[str] = []
    when: str = ""


class Play(Model):
    name: str = _served("Run Standalone Role")
    hosts: str = _served("{{ primary_role_name | default([]) }}:{{ deploy_target_host | default('overcloud') }}")
    strategy: str = _served("linear")
    any_errors_fatal: bool = _served(True, "any_errors_fatal")
    become: bool = _served(False)
    gather_facts: bool = _served(False, "gather_facts")
    tasks: list[AnsibleTask] = []


class ServiceSpec(Model):
    label: str = ""
    runner_image: str = Field("", alias="openStackAnsibleEERunnerImage")
    play: str = ""
    role: Play | None = None


class _PlaneCondition(Model):
    type: str
    status: str
    last_transition_time: str
    reason: str = ""
    severity: str = ""
    message: str = ""


class _ServiceStatus(Model):
    conditions: list[_PlaneCondition] = []


class _Status(_ServiceStatus):
    deployed: bool = False


def crds() -> list[Json]:
    columns = [Column("Status", ".status.conditions[0].status"), Column("Message", ".status.conditions[0].message")]
    plane_names = ["osdataplane", "osdataplanes", "osdp", "osdps"]
    return [
        definition(PLANE, PlaneSpec, _Status, columns=columns, names={"shortNames": plane_names}),
        definition(ROLE, RoleSpec, _Status, columns=columns, names={"shortNames": ["osdprole", "osdproles"]}),
        definition(PLANE_NODE, NodeSpec, _Status, columns=columns, names={"shortNames": ["osdpnode", "osdpnodes"]}),
        definition(SERVICE, ServiceSpec, _ServiceStatus, names={"shortNames": ["osdpservice", "osdpservices"]}),
    ]


class Limits(Model):
    ready_timeout: Timeout = Field(default=timedelta(hours=2), alias=f"{PREFIX}ready-timeout")
    """For another operator to call its resource ready."""
    lock_timeout: Timeout = Field(default=timedelta(hours=2), alias=f"{PREFIX}lock-timeout")
    """For an Ansible worker, and for other playbooks to leave the hosts."""
    command_timeout: Timeout = Field(default=timedelta(hours=6), alias=f"{PREFIX}command-timeout")
    """For one playbook."""

    @classmethod
    def of(cls, *objects: Json) -> Self:
        """A later object's annotations win."""
        given = {key: value for obj in objects for key, value in annotations_of(obj).items() if value.strip()}
        return parse(cls, given)
