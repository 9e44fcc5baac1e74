"""kubeadm Operations."""

from slipway_operator.activities.admission import admission_grants
from slipway_operator.activities.api import Api, Related, Served
from slipway_operator.activities.kubeadm.driver import KubeadmDriver
from slipway_operator.activities.kubeadm.findings import CSI_DRIVER
from slipway_operator.activities.kubeadm.models import (
    OPERATION,
    TASK,
    TASK_GROUP,
    crds,
    refuse_misplaced_options,
    spec_of,
)
from slipway_operator.activities.reconfigure.models import RECONFIGURATION
from slipway_operator.activities.rollout.node.records import owner_of_record
from slipway_operator.core.kinds import CONFIG_MAP, Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.progress import FAILED
from slipway_operator.core.rbac import COMMANDS_POLICY, MANAGE, Grant, UrlGrant, status_of
from slipway_operator.kube.client import Kube


def _validate(operation: Json) -> None:
    refuse_misplaced_options(spec_of(operation, exact=True), KubeadmDriver.options(operation))


async def _operation_of(_: Kube, task: Json) -> list[Ref]:
    owner = owner_of_record(task)
    return [owner] if owner and dig(task, "spec", "recoveryMode") else []


_RECOVERY = Related(TASK, _operation_of, lambda task: dig(task, "spec", "recoveryMode"), labels=FAILED)

API = Api(
    name="kubeadm",
    served=[
        Served(
            OPERATION,
            _validate,
            needs_work=KubeadmDriver.needs_work,
            related=[_RECOVERY],
            rollout=KubeadmDriver,
        )
    ],
    crds=crds,
    grants=[
        Grant(TASK_GROUP, MANAGE),
        status_of(TASK_GROUP),
        Grant(TASK, MANAGE),
        status_of(TASK),
        Grant(CONFIG_MAP, ("get",), names=("kubeadm-config", "kubelet-config", "coredns", "kube-proxy")),
        Grant(CONFIG_MAP, ("patch",), names=("kubeadm-config",)),  # A rollback puts its version back.
        Grant(CSI_DRIVER, ("list",)),  # They say whose volumes SELinuxMount affects.
        Grant(RECONFIGURATION, ("list",)),  # None may be under way.
        UrlGrant("/metrics"),  # It says which deprecated APIs are in use.
        *admission_grants(COMMANDS_POLICY),
    ],
)
