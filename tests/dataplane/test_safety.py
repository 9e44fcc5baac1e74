"""No two playbooks on one host, no answer for another question, no stop undone, and no wait without an end."""

import os
import signal
from pathlib import Path

import pytest

from slipway_operator.activities.dataplane.leases import STOP, report_of
from slipway_operator.activities.dataplane.neighbours import IP_SET, NET_CONFIG
from slipway_operator.activities.dataplane.runs import is_ordered, run_of
from slipway_operator.core.objects import name_of
from slipway_operator.lab.processes import identity
from slipway_operator.lab.ssh_hosts import KEY_SECRET, SshHosts, find_sshd
from tests.support import wait_until
from tests.support.dataplane import Objects, add_secret, journal, manifest, playbooks, stand_in_crd
from tests.support.histories import save_history
from tests.support.upstream import install_crd

needs_sshd = pytest.mark.skipif(not find_sshd(), reason="needs sshd, from the package openssh-server")
HOME = "slipway-system"
GUARDED = """
- hosts: all
  gather_facts: false
  tasks:
    - name: Work
      raw: echo begin >> journal; while [ -e hold ]; do sleep 0.1; done; echo end >> journal
      tags: [work]
    - name: Follow up
      raw: echo follow-up >> journal
"""


@pytest.fixture
def busy(make_lab):
    """The role `compute` is within its first task on compute-0, and stays there until `hold` is removed."""
    lab = make_lab(control_planes=0, workers=0)
    hosts = SshHosts(lab)
    objects = Objects(lab)
    hosts.start(["compute-0"])
    hold = hosts.root("compute-0") / "hold"
    hold.touch()
    lab.apply(manifest("service", "guarded", play=GUARDED))
    template = {"ansibleSSHPrivateKeySecret": KEY_SECRET}
    lab.apply(manifest("role", "compute", services=["guarded"], nodeTemplate=template))
    lab.apply(manifest("node", "compute-0", role="compute"))
    hosts.start_worker()
    objects.deploy("role/compute")
    wait_until(lambda: journal(hosts, "compute-0") == ["begin"])
    yield lab, objects, hold, lambda: journal(hosts, "compute-0")
    hold.unlink(missing_ok=True)


def temporal(lab, verb, summary):
    done = lab.run("temporal", "workflow", verb, "-w", summary.workflow_id)
    assert done.exit_code == 0, done.output
    return done.stdout


def stop_seen(lab):
    """Waits until the playbook's process has renewed twice since it was told to stop."""
    seen = set()

    def check():
        seen.update(each["spec"]["renewTime"] for each in playbooks(lab) if STOP in each["metadata"]["annotations"])
        return len(seen) >= 3

    wait_until(check)


@needs_sshd
def test_a_host_stays_locked_for_as_long_as_a_command_may_run(busy):
    lab, objects, hold, ran = busy

    # Neither deleting the Lease nor a cancel in Temporal frees the host before the task has ended.
    lab.delete("Lease", name_of(*playbooks(lab)), HOME)
    objects.deploy("node/compute-0", ansibleTags="work")
    wait_until(lambda: "busy with guarded for openstackdataplanerole" in objects.summary("node/compute-0").retrying)
    temporal(lab, "cancel", objects.summary("role/compute"))
    stop_seen(lab)
    assert ran() == ["begin"]
    hold.unlink()
    cancelled = objects.settled("role/compute", "Cancelled")
    node = objects.settled("node/compute-0", "Succeeded")
    assert ran() == ["begin", "end", "begin", "end"]
    assert "slipway.dev/cancel" not in objects["role/compute"]["metadata"]["annotations"]
    assert objects.condition("role/compute", "Ready") == ("False", "NotRequested", "Deployment cancelled")
    save_history(lab, cancelled.workflow_id, "dataplane-role-cancelled")
    save_history(lab, node.workflow_id, "dataplane-node-deployed")

    # A playbook that dies leaves its command running. A retry that was written beforehand answers nothing.
    hold.touch()
    objects.deploy("role/compute")
    wait_until(lambda: len(ran()) == 5)
    objects.control("role/compute", "retry", run_of(objects["role/compute"]).token)
    (lease,) = playbooks(lab)
    runner = int(lease["spec"]["holderIdentity"].split()[1])
    (ansible,) = " ".join(file.read_text() for file in Path(f"/proc/{runner}/task").glob("*/children")).split()
    os.kill(runner, signal.SIGKILL)
    wait_until(lambda: not identity(int(ansible)), "Ansible to end with the process that held its Lease")
    lab.patch("Lease", name_of(lease), {"spec": {"leaseDurationSeconds": 1}}, HOME)
    failed = objects.settled("role/compute", "Failed")
    assert "is lost, so its outcome is unknown" in failed.message
    assert "so they stay locked" in failed.message
    objects.deploy("node/compute-0")
    advice = f"kubectl delete lease/{name_of(lease)} -n {HOME}"
    wait_until(lambda: advice in objects.summary("node/compute-0").retrying)
    objects.control("node/compute-0", "cancel")
    assert ran().count("begin") == 3

    hold.unlink()
    objects.control("role/compute", "retry", failed.questions[0].token)
    objects.settled("role/compute", "Succeeded")
    assert (ran().count("follow-up"), playbooks(lab)) == (1, [])
    objects.settled("node/compute-0", "Cancelled")
    assert ran().count("begin") == 4
    assert "HostsReleased" in [each["reason"] for each in lab.list("Event", "default")]


@needs_sshd
@pytest.mark.parametrize("name", ["role/second", "plane/site"])
@pytest.mark.parametrize(("control", "phase"), [("cancel", "Cancelled"), ("paused", "Paused")])
def test_no_playbook_starts_after_a_cancel_or_a_pause_that_no_workflow_has_heard_of(busy, name, control, phase):
    lab, objects, hold, ran = busy
    role = {"preProvisioned": True, "services": ["guarded"], "nodeTemplate": {"ansibleSSHPrivateKeySecret": KEY_SECRET}}
    twin = {"role": "second", "ansibleHost": "compute-0"}
    lab.apply(manifest("plane", "site", roles={"second": role}, nodes={"twin": twin}, deployStrategy={"deploy": True}))
    wait_until(lambda: "role/second" in objects and "is busy with" in objects.summary("role/second").retrying)
    lab.kill_worker()
    objects.control(name, control)
    hold.unlink()
    wait_until(lambda: "follow-up" in ran())
    wait_until(lambda: f"is {phase.lower()}" in objects.summary("role/second").retrying or len(ran()) > 3)
    assert ran() == ["begin", "end", "follow-up"]

    lab.start_worker()
    wait_until(lambda: objects.summary("role/second").phase == phase)
    assert (ran(), objects.summary("role/second").retrying) == (["begin", "end", "follow-up"], "")


@needs_sshd
def test_a_cancel_or_a_deletion_stops_a_playbook_while_no_worker_runs(busy):
    lab, objects, hold, ran = busy
    (hold.parent / "journal").write_text("")

    def stops(request):
        lab.kill_worker()
        request()
        stop_seen(lab)
        hold.unlink()
        wait_until(lambda: [report_of(lease).state for lease in playbooks(lab)] == ["stopped"])
        assert "follow-up" not in ran()
        hold.touch()
        lab.start_worker()
        wait_until(lambda: not playbooks(lab))

    stops(lambda: lab.delete("OpenStackDataPlaneRole", "compute"))
    role = {"preProvisioned": True, "services": ["guarded"], "nodeTemplate": {"ansibleSSHPrivateKeySecret": KEY_SECRET}}
    twin = {"role": "second", "ansibleHost": "compute-0"}
    lab.apply(manifest("plane", "site", roles={"second": role}, nodes={"twin": twin}, deployStrategy={"deploy": True}))
    wait_until(lambda: ran() == ["end", "begin"])
    stops(lambda: objects.control("plane/site", "cancel"))
    objects.settled("plane/site", "Cancelled")


@needs_sshd
def test_a_deploy_does_only_what_is_still_asked_and_no_pause_outlives_its_data_plane(make_lab):
    lab = make_lab(control_planes=0, workers=0)
    objects = Objects(lab)
    add_secret(lab, "key")
    lab.apply(manifest("service", "edited", play=GUARDED))
    roles = {
        name: {"preProvisioned": True, "services": services, "nodeTemplate": {"ansibleSSHPrivateKeySecret": secret}}
        for name, services, secret in (("held", ["edited"], "key"), ("dropped", [], "late"))
    }
    plane = manifest("plane", "site", roles=roles, nodes={"a": {"role": "held"}}, deployStrategy={"deploy": True})
    plane["metadata"]["annotations"] = {"slipway.dev/paused": "true"}
    lab.apply(plane)
    wait_until(lambda: "role/held" in objects and "role/dropped" in objects and is_ordered(objects["role/dropped"]))
    objects.waiting("role/held", "slipway resume openstackdataplane/site -n default")

    objects.edit("plane/site", roles={"dropped": None})
    wait_until(lambda: not is_ordered(objects["role/dropped"]))
    add_secret(lab, "late")
    objects.settled("role/dropped", "Pending")

    objects.edit("service/edited", play="[]")
    objects.edit("plane/site", nodes={"Not a name": {"role": "held"}})
    objects.settled("plane/site", "Failed")
    objects.control("plane/site", "paused", None)
    objects.waiting("role/held", "an Ansible worker")
    SshHosts(lab).start_worker()
    assert "Service edited, `env` or `extraMounts` was edited" in objects.settled("role/held", "Failed").message

    objects.edit("plane/site", nodes={"a": {"deployStrategy": {"deploy": True}}})
    objects.control("plane/site", "cancel")
    wait_until(lambda: not objects["plane/site"]["spec"]["nodes"]["a"]["deployStrategy"]["deploy"])
    assert not is_ordered(objects["node/a"])


@needs_sshd
def test_a_playbook_ends_after_its_task_when_it_times_out_or_its_role_is_deleted(busy):
    lab, objects, hold, ran = busy
    objects.control("role/compute", "command-timeout", "1s")
    stop_seen(lab)
    hold.unlink()
    failed = objects.settled("role/compute", "Failed")
    assert "failed in guarded: timed out after 1s (slipway.dev/command-timeout)" in failed.message
    assert (ran(), playbooks(lab)) == (["begin", "end"], [])

    hold.touch()
    objects.control("role/compute", "command-timeout", None)
    objects.control("role/compute", "retry", failed.questions[0].token)
    wait_until(lambda: len(ran()) == 3)
    temporal(lab, "terminate", failed)
    lab.delete("OpenStackDataPlaneRole", "compute")
    stop_seen(lab)
    hold.unlink()
    wait_until(lambda: not playbooks(lab))
    assert ran() == ["begin", "end"] * 2
    save_history(lab, failed.workflow_id, "dataplane-role-deleted")


def test_waits_end_and_what_was_stopped_or_deleted_does_not_come_back(make_lab):
    lab = make_lab(control_planes=0, workers=0)
    objects = Objects(lab)
    template = {"ansibleSSHPrivateKeySecret": "key"}
    for kind in (NET_CONFIG, IP_SET):
        install_crd(lab, stand_in_crd(kind))
    lab.apply(NET_CONFIG.new("nets", "default"))
    add_secret(lab, "key")
    roles = {
        "unserved": {"services": ["run-os"], "nodeTemplate": template},
        "nova": {"services": [], "nodeTemplate": template | {"nova": {}}},
        "ipam": {"services": [], "nodeTemplate": template | {"networks": [{"name": "Tenant", "subnetName": "one"}]}},
        "keyless": {"services": [], "nodeTemplate": {"ansibleSSHPrivateKeySecret": "absent"}},
    }
    nodes = {f"{name}-0": {"role": name} for name in ("unserved", "nova", "ipam")}
    roles = {name: role | {"preProvisioned": True} for name, role in roles.items()}
    plane = manifest("plane", "site", roles=roles, nodes=nodes, deployStrategy={})
    plane["metadata"]["annotations"] = {"slipway.dev/ready-timeout": "2s", "slipway.dev/lock-timeout": "1s"}
    lab.apply(plane)

    def failure(role, words):
        wait_until(lambda: words in objects.settled(f"role/{role}", "Failed").message, f"{role} to fail on {words}")

    failure("unserved", "timed out after 1s (slipway.dev/lock-timeout), waiting for an Ansible worker")
    failure("nova", "to deploy without it, remove `nova`")
    wait_until(lambda: all(objects.summary(f"role/{role}").questions for role in ("unserved", "nova")))
    failure("ipam", "timed out after 2s (slipway.dev/ready-timeout), waiting for IPSet ipam-0")
    wait_until(lambda: objects.condition("role/ipam", "Ready")[1] == "Error")
    lab.patch(
        "IPSet", "ipam-0", {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}, subresource="status"
    )
    objects.settled("role/ipam", "Succeeded")
    assert objects.summary("role/keyless").waiting_for == "secret/absent"

    lab.delete("OpenStackDataPlaneRole", "ipam")
    wait_until(lambda: "ipam error: it was deleted during the deploy" in objects.condition("plane/site", "Ready")[2])
    temporal(lab, "cancel", objects.summary("plane/site"))
    cancelled = objects.settled("plane/site", "Cancelled")
    save_history(lab, cancelled.workflow_id, "dataplane-plane-cancelled")
    add_secret(lab, "absent")
    objects.settled("role/keyless", "Cancelled")
    assert [run_of(objects[f"role/{name}"]).number for name in ("ipam", "keyless")] == [0, 0]
