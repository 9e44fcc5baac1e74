"""How agents get their image and their code, and what happens when either is wrong."""

import base64

import pytest

from slipway_operator.activities.bundles import own_bundle
from slipway_operator.core.agent_pods import BUNDLE_OF, FILE, PYTHON_IMAGE, Bundle, bundle_in
from slipway_operator.lab.settings import NAMESPACE
from tests.support import wait_until
from tests.support.node_rollouts import WORKERS, node_rollout
from tests.support.rollouts import assert_nothing_left

MIRRORED = "mirror.invalid/python:3.13"


def test_an_image_that_cannot_be_pulled_stops_all_work_until_a_worker_names_another(make_lab):
    lab = make_lab(control_planes=0, workers=1, pace=0, agents="processes")
    lab.fault("agent-image", step=PYTHON_IMAGE, count=0)
    steps = [{"name": "mark", "command": ["touch", "/run/marked"]}]
    rollout = node_rollout(lab, nodeSelector=WORKERS, steps=steps)
    said = rollout.until("Running", f"the image {PYTHON_IMAGE} cannot be pulled").message
    assert "Set SLIPWAY_PYTHON_IMAGE" in said
    assert (lab.timeline("cordon"), lab.ledger()) == ([], [])
    (stored,) = lab.list("ConfigMap", NAMESPACE, labels=BUNDLE_OF)
    (daemon_set,) = lab.list("DaemonSet", NAMESPACE)
    assert stored["immutable"] and stored["metadata"]["name"] == bundle_in(daemon_set["spec"]["template"])
    assert base64.b64decode(stored["binaryData"][FILE]) == own_bundle().content

    # Meanwhile someone replaces the bundle, and an earlier worker's lies about.
    lab.stop_worker()
    lab.delete("ConfigMap", stored["metadata"]["name"], NAMESPACE)
    lab.apply(own_bundle().config_map(rollout.uid, NAMESPACE) | {"binaryData": {FILE: "b3RoZXI="}})
    lab.apply(Bundle(b"earlier").config_map(rollout.uid, NAMESPACE))
    lab.start_worker({"SLIPWAY_PYTHON_IMAGE": MIRRORED})
    rollout.until("Succeeded")
    assert [run.command for run in lab.ledger()] == ["touch /run/marked"]
    wait_until(lambda: not lab.list("ConfigMap", NAMESPACE, labels=BUNDLE_OF))
    assert_nothing_left(lab)


@pytest.mark.slow
@pytest.mark.parametrize("swapped", [True, False])
def test_a_bundle_that_is_swapped_or_deleted_under_a_daemon_set_is_put_right(make_lab, swapped):
    lab = make_lab(control_planes=0, workers=1, pace=0, agents="processes")
    lab.fault("agent-image", count=0)
    rollout = node_rollout(lab, nodeSelector=WORKERS, steps=[{"name": "mark", "command": ["touch", "/run/marked"]}])
    (pod,) = wait_until(lambda: lab.list("Pod", NAMESPACE))
    lab.delete("ConfigMap", bundle_in(pod), NAMESPACE)
    if swapped:
        lab.apply(own_bundle().config_map(rollout.uid, NAMESPACE) | {"binaryData": {FILE: "b3RoZXI="}})
    lab.clear_faults()
    rollout.until("Succeeded")
    assert not swapped or f"does not have the SHA-256 {own_bundle().sha256}" in lab.logs("agents")
    assert [run.command for run in lab.ledger()] == ["touch /run/marked"]
