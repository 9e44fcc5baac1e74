"""The built-in services, and the playbook that a service stands for."""

from slipway_operator.activities.dataplane.models import SERVICE, ImportRole, Play, ServiceSpec, Task
from slipway_operator.activities.dataplane.variables import read_variables, to_yaml
from slipway_operator.core.errors import BadInput
from slipway_operator.core.model import Json

EDPM_VERSION = "v0.1.0"
"""The tag of the osp.edpm collection whose roles the built-in services name."""
CEPH_CLIENT = "ConfigureCephClient"
"""The step that follows a role's services when it mounts Ceph's files. No Service can have this name."""

# Each word is a role of the osp.edpm collection without its `edpm_` prefix, and the task file to use.
_BUILT_IN = {
    "configure-network": "growvols bootstrap/bootstrap kernel tuned kernel/kernelargs network_config",
    "validate-network": "nodes_validation",
    "install-os": "bootstrap/bootstrap kernel podman/install sshd/install chrony/install ovn/install "
    "logrotate_crond/install iscsid/install",
    "configure-os": "podman/configure container_manage/shutdown nftables/service-bootstrap sshd/configure "
    "chrony/config timezone/configure ovn/configure ssh_known_hosts logrotate_crond/configure iscsid/configure "
    "nftables/configure",
    "run-os": "sshd/run chrony/run chrony/online chrony/sync timezone/run ovn/run nftables/run logrotate_crond/run "
    "iscsid/run",
    **{
        f"{stage}-{role.replace('_', '-')}": f"{role}/{stage}"
        for role in ("frr", "ovn_bgp_agent")
        for stage in ("install", "configure", "run")
    },
}
_ONLY_WHEN = {"nftables/run": "deploy_edpm_openstack_run_firewall|default(true)|bool"}
_WITHOUT_BECOME = ("configure-network", "validate-network", CEPH_CLIENT)


def built_in_service(name: str, namespace: str) -> Json | None:
    if name not in _BUILT_IN:
        return None
    spec = ServiceSpec(label=f"dataplane-deployment-{name}", role=_play(name, _BUILT_IN[name]))
    return SERVICE.new(name, namespace) | {"spec": spec.wire()}


def ceph_client() -> ServiceSpec:
    return ServiceSpec(role=_play(CEPH_CLIENT, "ceph_client_files/main"))


def _play(name: str, words: str) -> Play:
    tasks = []
    for word in words.split():
        role, _, file = word.partition("/")
        imported = ImportRole(name=f"osp.edpm.edpm_{role}", tasks_from=file and f"{file}.yml")
        tag = "edpm_firewall" if role == "nftables" else f"edpm_{role}"
        tasks.append(Task(name=f"edpm_{word}", import_role=imported, tags=[tag], when=_ONLY_WHEN.get(word, "")))
    return Play(name=name, hosts="all", become=name not in _WITHOUT_BECOME, tasks=tasks)


def playbook_of(name: str, spec: ServiceSpec) -> str:
    if spec.play.strip():
        return spec.play
    if not spec.role or not spec.role.tasks:
        raise BadInput(f"Service {name} has nothing to run. Give it spec.play or spec.role.tasks.")
    tasks = []
    for index, task in enumerate(spec.role.tasks):
        field = f"spec.role.tasks[{index}].vars of Service {name}"
        variables = {key: value for line in task.vars for key, value in read_variables(line, field).items()}
        tasks.append(task.wire() | ({"vars": variables} if task.vars else {}))
    return to_yaml([spec.role.model_dump() | {"tasks": tasks}])
