"""kubeadm Operations."""

from activities.kubeadm.driver import KubeadmDriver
from activities.rollout.records import owner_of_record
from kube.client import Kube
from resources.kinds import CONFIG_MAP, Ref
from resources.kubeadm.models import OPERATION, TASK, TASK_GROUP, crds, spec_of
from resources.kubeadm.runtimes import CSI_DRIVER
from resources.model import Json
from resources.objects import dig
from resources.rbac import MANAGE, Grant, UrlGrant, status_of
from resources.rollout.progress import FAILED
from worker.api import Api, Related, Served
from workflows.rollout import workflow_named


def _validate(operation: Json) -> None:
    spec_of(operation, exact=True)
    KubeadmDriver.options(operation)


async def _operation_of(_: Kube, task: Json) -> list[Ref]:
    owner = owner_of_record(task)
    return [owner] if owner and dig(task, "spec", "recoveryMode") else []


_RECOVERY = Related(TASK, _operation_of, lambda task: dig(task, "spec", "recoveryMode"), labels=FAILED)

API = Api(
    name="kubeadm",
    served=[
        Served(
            OPERATION,
            workflow_named(OPERATION.name),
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
        Grant(CSI_DRIVER, ("list",)),  # They say whose volumes SELinuxMount affects.
        UrlGrant("/metrics"),  # It says which deprecated APIs are in use.
    ],
)
