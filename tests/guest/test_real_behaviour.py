"""What real nodes were seen to do in `./run guest run`, played back by the simulated lab."""

import json

import pytest

from labs.guest import kubeadm
from labs.guest.kubeadm import NEW_VERSION, OLD_VERSION
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.agent.host import Host
from slipway_operator.agent.kubelet import KUBECONFIG, api_server_address
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.objects import dig
from slipway_operator.lab.settings import NAMESPACE
from tests.support import wait_until

PATCH_BEFORE = "v1.34.1"
"""From here an upgrade has no stage for etcd, which these tests are not about."""


def upgrade(lab, *options):
    result = lab.slipway("upgrade", "--to", NEW_VERSION, "--wait", *options)
    assert result.exit_code == 0, result.output
    for node in lab.list("Node"):
        assert dig(node, "status", "nodeInfo", "kubeletVersion") == NEW_VERSION
        assert not dig(node, "spec", "unschedulable")


@pytest.mark.parametrize(
    "outage",
    [
        pytest.param({"step": "upgrade apply", "seconds": 4}, id="during apply"),
        pytest.param({"step": "restart kubelet", "seconds": 4}, id="after the kubelet's restart"),
        pytest.param({"step": "upgrade apply", "forbidden_for": 6}, id="then 403 to permitted users"),
    ],
)
def test_an_api_outage_repeats_no_command(make_lab, outage):
    lab = make_lab(control_planes=1, workers=1, version=PATCH_BEFORE, proxy=True)
    lab.fault("api-outage", "cp-1", **outage)
    upgrade(lab)
    assert [fault["struck"] for fault in lab.faults()] == [1]
    assert len(lab.ledger("upgrade apply")) == len(lab.ledger("restart kubelet", node="cp-1")) == 1


def test_an_agent_whose_service_address_dies_reports_at_the_kubelets_address(make_lab):
    lab = make_lab(control_planes=1, workers=0, version=PATCH_BEFORE, proxy=True, agents="processes")
    direct = {"clusters": [{"name": "default", "cluster": {"server": lab.home.api_url()}}]}
    (lab.root("cp-1") / KUBECONFIG.lstrip("/")).write_text(json.dumps(direct))
    lab.fault("hang", "cp-1", "restart kubelet")
    assert lab.slipway("upgrade", "--to", NEW_VERSION).exit_code == 0
    wait_until(lambda: lab.ledger("restart kubelet"))
    lab.fault("api-no-route", "cp-1", count=0)
    lab.clear_faults("hang")
    upgrade(lab)
    assert lab.faults()[0]["struck"] and len(lab.ledger("restart kubelet")) == 1


@pytest.mark.parametrize(
    "text", [None, "", "kind: KubeletConfiguration", "clusters: [", "clusters: [{cluster: {server: 'http://plain'}}]"]
)
def test_a_kubelet_conf_with_no_safe_address_offers_none(tmp_path, text):
    host = Host(tmp_path, execute=None)
    if text is not None:
        host.write(KUBECONFIG, text.encode())
    assert api_server_address(host) == ""


def test_a_stale_ready_does_not_pass_the_health_gate(make_lab):
    lab = make_lab(control_planes=1, workers=1, version=PATCH_BEFORE, pace=2)
    upgrade(lab)
    for node in ("cp-1", "worker-1"):
        # The node read Ready throughout, so only its version can have held the uncordon back.
        events = [moment.event for moment in lab.timeline("cordon", "not-ready", "kubelet", "uncordon", node=node)]
        assert events[events.index("cordon") :] == ["cordon", "kubelet", "uncordon"]


def test_the_running_kubelet_is_replaced_and_never_written_to(make_lab):
    lab = make_lab(control_planes=1, workers=1, version=OLD_VERSION)
    lab.set_version("cp-1", control_plane=NEW_VERSION, kubelet=NEW_VERSION)
    kubelet = lab.root("worker-1") / "usr/bin/kubelet"
    before = kubelet.read_bytes()
    with kubelet.open("rb") as running:
        upgrade(lab)
        assert running.read() == before != kubelet.read_bytes()


def test_kubeadm_refuses_patches_beside_a_config_so_the_config_names_them(make_lab):
    lab = make_lab(control_planes=1, workers=0, version=OLD_VERSION)
    refused = lab.execute("cp-1", "kubeadm", "upgrade", "node", "--config=/etc/hostname", "--patches=/etc")
    assert "can not mix '--config' with arguments [patches]" in refused.output
    for name, data in {"config": {"config.yaml": kubeadm.UPGRADE_CONFIG}, "patches": kubeadm.PATCHES}.items():
        lab.apply(CONFIG_MAP.new(name, NAMESPACE) | {"data": data})
    upgrade(lab, "--kubeadm-config", "config", "--kubeadm-patches", "patches")


@pytest.mark.slow
def test_a_worker_that_starts_while_the_api_server_is_away_finishes_the_upgrade(make_lab):
    lab = make_lab(control_planes=1, workers=1, version=OLD_VERSION, proxy=True)
    lab.fault("hang", "cp-1", "upgrade apply")
    assert lab.slipway("upgrade", "--to", NEW_VERSION).exit_code == 0
    wait_until(lambda: lab.ledger("upgrade apply"))
    lab.fault("api-outage")
    lab.kill_worker()
    starts = lab.logs().count("cannot reach the cluster")
    lab.start_worker({"SLIPWAY_WAIT_FOR_CLUSTER": "true"}, wait=False)
    wait_until(lambda: lab.logs().count("cannot reach the cluster") > starts or not lab.processes.pid("worker"))
    assert lab.processes.pid("worker"), lab.logs(last=5)
    lab.clear_faults()
    upgrade(lab)
    assert len(lab.ledger("upgrade apply")) == 1


def test_a_server_that_shuts_down_during_bookkeeping_fails_no_workflow(make_lab):
    lab = make_lab(control_planes=1, workers=0, version=PATCH_BEFORE, proxy=True)
    lab.fault("api-error", step="worker PATCH operations status", status=503, output="apiserver is shutting down")
    upgrade(lab)
    assert [fault["struck"] for fault in lab.faults()] == [1]
    (operation,) = lab.list(OPERATION.plural)
    query = f"WorkflowId = '{Ref.to(OPERATION, operation).workflow_id}'"
    runs = json.loads(lab.run("temporal", "workflow", "list", "--query", query, "--output=json").stdout)
    assert runs and "WORKFLOW_EXECUTION_STATUS_FAILED" not in [run["status"] for run in runs]
