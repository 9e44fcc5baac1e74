"""kubeadm's options can be corrected mid-run, though the first release froze them with the plan."""

from types import SimpleNamespace

from slipway_operator.activities.kubeadm.driver import KubeadmDriver
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.rollout.engine import is_edited, signature_of
from slipway_operator.core.policy import Policy

DRIVER = KubeadmDriver(SimpleNamespace(kube=None))
OPTIONS = {"ignore-preflight-errors": "Swap", "kubeadm-config": "c"}
RELEASED_SIGNATURE = "35f034fa3e5e"


def operation(options):
    annotations = {f"slipway.dev/{key}": value for key, value in options.items()}
    return OPERATION.new("up", annotations=annotations) | {"spec": {"upgrade": {"kubernetesVersion": "v1.34.3"}}}


def test_a_released_plan_with_these_options_does_not_read_as_edited():
    assert not is_edited(DRIVER, operation(OPTIONS), SimpleNamespace(format=1, signature=RELEASED_SIGNATURE))


def test_correcting_them_is_no_edit_but_changing_a_frozen_one_is():
    plan = SimpleNamespace(format=2, policy=Policy(), signature=signature_of(DRIVER, operation(OPTIONS)))
    assert not is_edited(DRIVER, operation({"kubeadm-patches": "p", "package-repository": "https://r"}), plan)
    assert is_edited(DRIVER, operation(OPTIONS | {"binary-dir": "/opt/bin"}), plan)
    assert is_edited(DRIVER, operation(OPTIONS | {"soft-taint": "false"}), plan)
