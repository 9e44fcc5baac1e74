"""The built-in services and the osp.edpm collection, with real Ansible. No host is contacted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from slipway_operator.activities.dataplane.inventory import NETWORK_TEMPLATE, TEMPLATE_VARIABLE
from slipway_operator.activities.dataplane.launch import AnsibleHost, PlaybookJob
from slipway_operator.activities.dataplane.models import DEFAULT_SERVICES, ServiceSpec
from slipway_operator.activities.dataplane.playbooks import EDPM_VERSION, built_in_service, ceph_client, playbook_of
from slipway_operator.activities.dataplane.runner import AnsibleRun

OPTIONAL = [f"{stage}-{each}" for stage in ("install", "configure", "run") for each in ("frr", "ovn-bgp-agent")]


@pytest.mark.slow
@pytest.mark.skipif(
    "SLIPWAY_TEST_COLLECTIONS" not in os.environ,
    reason=f"needs osp.edpm {EDPM_VERSION} and its requirements in the folder SLIPWAY_TEST_COLLECTIONS",
)
def test_the_built_in_services_resolve_against_the_named_collection(tmp_path):
    specs = {name: ServiceSpec(**built_in_service(name, "a")["spec"]) for name in [*DEFAULT_SERVICES, *OPTIONAL]}
    for name, spec in (specs | {"ceph": ceph_client()}).items():
        (tmp_path / f"{name}.yaml").write_text(playbook_of(name, spec))
    argv = [Path(sys.executable).with_name("ansible-playbook"), "-i", "none,", "--list-tasks", *tmp_path.glob("*.yaml")]
    env = os.environ | {"ANSIBLE_COLLECTIONS_PATH": os.environ["SLIPWAY_TEST_COLLECTIONS"], "ANSIBLE_HOME": tmp_path}
    done = subprocess.run(argv, input="", env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("playbook: "), done.stdout.count("osp.edpm.") > 100) == (12, True)


@pytest.mark.parametrize(
    ("value", "goes_on"), [(NETWORK_TEMPLATE, False), ("templates/nics.j2", False), ("network_config: []", True)]
)
@pytest.mark.e2e
def test_a_later_collection_never_gets_a_path_as_the_network_config(tmp_path, value, goes_on):
    # The later role's argument, given to a module that needs no host.
    task = {"ansible.builtin.set_fact": {"content": "{{ edpm_network_config_template }}"}}
    job = PlaybookJob(
        playbook=json.dumps([{"hosts": "all", "gather_facts": False, "tasks": [task]}]),
        inventory=json.dumps({"web": {"hosts": {"a": {TEMPLATE_VARIABLE: value}}}}),
        hosts={"a": AnsibleHost(address="a:22", secret="key", network_template="nic1")},
        keys={"key": "unused"},
        env={"ANSIBLE_HOME": str(tmp_path)},
        **dict.fromkeys(["tags", "skip_tags", "ceph_path"], ""),
        limit=[],
        files={},
        secrets=[],
    )
    report = AnsibleRun(job, lambda *_: None).play()
    assert (report.state, bool(report.hosts)) == (("succeeded", True) if goes_on else ("failed", False))
    assert ("takes edpm_network_config_template as content" in report.error) != goes_on
