"""Real Ansible, through a real sshd on loopback."""

import base64
import json

import pytest

from slipway_operator.activities.dataplane.leases import report_of
from slipway_operator.activities.dataplane.runs import run_of
from slipway_operator.core.kinds import SECRET
from slipway_operator.lab.ssh_hosts import ANSIBLE_WORKER, KEY_SECRET, SshHosts, find_sshd
from tests.support import wait_until
from tests.support.dataplane import EXAMPLE, Objects, journal, manifest, playbooks
from tests.support.histories import save_history

pytestmark = pytest.mark.skipif(not find_sshd(), reason="needs sshd, from the package openssh-server")


@pytest.fixture
def site(make_lab):
    lab = make_lab(control_planes=0, workers=0)
    hosts = SshHosts(lab)
    hosts.start(["compute-0", "compute-1", "network-0"])
    return lab, hosts, Objects(lab)


def history(lab, summary):
    return lab.run("temporal", "workflow", "show", "-w", summary.workflow_id, "-o", "json").stdout


def test_the_example_outlives_its_workers_and_resumes_after_a_failed_task(site):
    lab, hosts, objects = site
    (hosts.root("compute-0") / "hold").touch()
    (hosts.root("compute-1") / "broken").write_text("no space left on device")
    (hosts.root("network-0") / "broken").write_text("mirror is down")
    hosts.start_worker()
    lab.kubectl("apply", "-f", EXAMPLE)

    # One role fails while the other is still at work.
    wait_until(lambda: journal(hosts, "compute-0") and "mirror is down" in objects.condition("plane/edge", "Ready")[2])
    assert objects.summary("plane/edge").phase == "Running"
    assert (hosts.root("compute-0") / "motd").read_text() == "compute-0 is a hypervisor in east\n"
    assert (hosts.root("compute-1") / "motd").read_text() == "compute-1 is a hypervisor in west\n"
    assert objects["plane/edge"]["spec"]["deployStrategy"]["deploy"] is False

    lab.kill_worker(ANSIBLE_WORKER)
    lab.kill_worker()
    (hosts.root("compute-0") / "hold").unlink()
    wait_until(lambda: "failed" in [report_of(lease).state for lease in playbooks(lab)], "the orphan's report")
    lab.start_worker(wait=False)
    hosts.start_worker()
    failed = objects.settled("plane/edge", "Failed")
    assert 'compute-1: ok=0 changed=0, failed in task "Install the packages"' in failed.message
    assert "compute-0: ok=1 changed=1\n" in failed.message
    _, reason, message = objects.condition("plane/edge", "DeploymentReady")
    assert reason == "Error"
    assert message.startswith("DataPlane error occurred DeployDataplane error(s): [role.Name: compute error: Service")
    assert "no space left on device" in message
    assert "Warning" not in message
    assert "role.Name: network" in message
    assert objects.condition("role/compute", "identify service ready")[0] == "True"
    assert objects.condition("role/compute", "activate service ready")[0] == "Unknown"
    assert [journal(hosts, host) for host in ("compute-0", "compute-1")] == [["install"], ["install"]]
    assert "no space left on device" in lab.slipway("status", "openstackdataplane/edge").stdout
    save_history(lab, failed.workflow_id, "dataplane-plane-failed")
    save_history(lab, objects.summary("role/compute").workflow_id, "dataplane-role-failed")

    timeline = json.loads(history(lab, objects.summary("role/compute")))["events"]
    playing = [row for row in dict.fromkeys(rows(timeline)) if row.startswith(("Write", "Begin", "Launch", "Run "))]
    assert playing == [
        "Write the inventory",
        "Begin a deploy, if one is asked for",
        *(f"{verb} {service}" for service in ("identify", "install") for verb in ("Launch", "Run")),
    ]
    assert "no space left" in json.dumps([each.get("activityTaskFailedEventAttributes") for each in timeline])

    for host in ("compute-1", "network-0"):
        (hosts.root(host) / "broken").unlink()
    (hosts.root("compute-0") / "motd").unlink()
    assert lab.slipway("retry", "openstackdataplane/edge").exit_code == 0
    done = objects.settled("plane/edge", "Succeeded")
    assert journal(hosts, "compute-0") == ["install", "activate"]
    assert journal(hosts, "compute-1") == ["install", "install", "activate"]
    assert journal(hosts, "network-0") == ["install", "install"]
    assert not (hosts.root("compute-0") / "motd").exists()
    assert (done.done, done.total) == (4, 4)
    assert objects.condition("plane/edge", "Ready") == ("True", "Ready", "DataPlane ready")
    assert objects.condition("role/compute", "Ready") == ("True", "Ready", "DataPlaneRole ready")
    wait_until(lambda: objects.condition("node/compute-0", "Ready") == ("True", "Ready", "DataPlaneNode ready"))
    assert all(objects[name]["status"]["deployed"] for name in ("plane/edge", "role/network", "node/compute-0"))
    assert playbooks(lab) == []
    save_history(lab, objects.summary("role/compute").workflow_id, "dataplane-role-retried")

    # A second deploy really runs, on the tasks and hosts that it selects.
    objects.edit("plane/edge", roles={"compute": {"services": ["identify"]}})
    (hosts.root("compute-1") / "motd").unlink()
    objects.deploy("plane/edge", ansibleLimit="compute-0")
    objects.settled("plane/edge", "Succeeded")
    assert [(hosts.root(host) / "motd").exists() for host in ("compute-0", "compute-1")] == [True, False]
    assert journal(hosts, "network-0") == ["install", "install"]
    assert "ran nothing" in objects.summary("role/network").message
    assert [objects.condition("role/network", type_)[0] for type_ in ("Ready", "install service ready")] == ["True"] * 2
    save_history(lab, done.workflow_id, "dataplane-plane-deployed")

    key = base64.b64decode(lab.get("Secret", KEY_SECRET)["data"]["ssh-privatekey"]).decode().splitlines()[3]
    events = json.loads(history(lab, objects.summary("role/compute")))
    everything = [lab.logs(), lab.logs(ANSIBLE_WORKER), json.dumps(objects["role/compute"]), *payloads(events)]
    assert any("compute-0" in text for text in payloads(events))
    assert not any(key in text for text in everything)


def rows(events):
    """The labels that the Temporal UI shows."""
    return [json.loads(text) for event in events for text in payloads(event.get("userMetadata", {}).get("summary"))]


def payloads(value):
    if isinstance(value, dict) and "metadata" in value and "data" in value:
        yield base64.b64decode(value["data"]).decode(errors="replace")
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from payloads(each)


def apply_role(lab, services, template=(), **spec):
    template = {"ansibleSSHPrivateKeySecret": KEY_SECRET, **dict(template)}
    lab.apply(manifest("role", "compute", services=services, nodeTemplate=template, **spec))
    lab.apply(manifest("node", "compute-0", role="compute"))


@pytest.mark.slow
def test_a_built_in_service_runs_its_collection_and_what_is_missing_is_named(site, tmp_path):
    lab, hosts, objects = site
    hosts.start_worker({"ANSIBLE_COLLECTIONS_PATH": str(tmp_path)})
    ceph = {"extraVolType": "Ceph", "mounts": [{"name": "ceph", "mountPath": "/etc/ceph"}]}
    ceph["volumes"] = [{"name": "ceph", "secret": {"secretName": "ceph"}}]
    template = {"extraMounts": [ceph], "networkConfig": {"template": "nic1"}}
    env = [{"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "ceph", "key": "keyring"}}}]
    apply_role(lab, ["validate-network", "absent"], template, env=env)
    objects.deploy("role/compute")
    objects.waiting("role/compute", "service/absent")
    lab.apply(SECRET.new("ceph", "default") | {"stringData": {"keyring": "hunter2-hunter2"}})
    objects.edit("role/compute", services=["validate-network"])
    failed = objects.settled("role/compute", "Failed")
    assert "role osp.edpm.edpm_nodes_validation was not found. Install the collection osp.edpm" in failed.message

    # Stand-ins for the collection's roles, which show what reaches them.
    seen = "{{ lookup('file', edpm_network_config_template) }} [{{ lookup('env', 'KUBECONFIG') }}]"
    leak = "{{ lookup('file', edpm_ceph_client_files_source + '/keyring') == lookup('env', 'TOKEN') }} $TOKEN"
    for role, task in {
        "edpm_nodes_validation": {"shell": f"echo '{seen}' >> journal"},
        "edpm_ceph_client_files": {"fail": {"msg": leak.replace("$TOKEN", "{{ lookup('env', 'TOKEN') }}")}},
    }.items():
        folder = tmp_path / "ansible_collections" / "osp" / "edpm" / "roles" / role / "tasks"
        folder.mkdir(parents=True)
        (folder / "main.yml").write_text(json.dumps([{"name": role, **task}]))
    objects.control("role/compute", "retry", failed.questions[0].token)
    failed = objects.settled("role/compute", "Failed")
    assert journal(hosts, "compute-0") == ["nic1", "[]"]
    assert objects.condition("role/compute", "ConfigureCephClientReady")[2].endswith('client_files": True ***')
    assert run_of(objects["role/compute"]).number == 1
