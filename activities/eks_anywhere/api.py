"""EKS Anywhere's in-place upgrades. In a workload cluster the worker acts with that cluster's own kubeconfig."""

from slipway_operator.activities.api import Api, Conflict, Served, Upstream
from slipway_operator.activities.eks_anywhere import cluster_api
from slipway_operator.activities.eks_anywhere.cluster_api import MACHINE, MACHINE_DEPLOYMENT, MACHINE_SET
from slipway_operator.activities.eks_anywhere.driver import NodeUpgradeDriver
from slipway_operator.activities.eks_anywhere.groups import ControlPlaneDriver, MachineDeploymentDriver
from slipway_operator.activities.eks_anywhere.models import EKSA_SYSTEM, NODE_UPGRADE, crds
from slipway_operator.activities.eks_anywhere.plan import IMAGES
from slipway_operator.core.kinds import CONFIG_MAP, CRD, DEPLOYMENT, SECRET
from slipway_operator.core.objects import dig
from slipway_operator.core.rbac import Grant
from slipway_operator.kube.client import Kube


async def _manager(kube: Kube) -> list[Conflict]:
    """Warns of EKS Anywhere's manager. A build without its three reconcilers may run, and looks the same from here."""
    if not dig(await kube.get(DEPLOYMENT, "eksa-controller-manager", EKSA_SYSTEM), "spec", "replicas"):
        return []
    detail = f"Deployment {EKSA_SYSTEM}/eksa-controller-manager runs, and as released it upgrades nodes too"
    fix = (
        "run a build without the NodeUpgrade, ControlPlaneUpgrade and MachineDeploymentUpgrade reconcilers, or stop it"
    )
    return [Conflict(detail, fix, serious=False)]


API = Api(
    name="eks-anywhere",
    served=[
        Served(driver.kind, driver.validate, needs_work=driver.needs_work, rollout=driver)
        for driver in (MachineDeploymentDriver, ControlPlaneDriver, NodeUpgradeDriver)
    ],
    crds=crds,
    upstream=Upstream(checks=[_manager]),
    grants=[
        Grant(NODE_UPGRADE, ("create", "delete")),
        Grant(MACHINE, ("get", "list", "patch")),
        Grant(MACHINE_SET, ("get", "list", "patch")),
        Grant(MACHINE_DEPLOYMENT, ("get",)),
        *(Grant(kind, ("get", "patch")) for kind in (cluster_api.KUBEADM_CONFIG, *cluster_api.INFRASTRUCTURE_MACHINES)),
        Grant(CRD, ("get",), names=tuple(kind.qualified for kind in (MACHINE, MACHINE_SET, MACHINE_DEPLOYMENT))),
        Grant(CONFIG_MAP, ("get",), names=(IMAGES.name,)),
        Grant(SECRET, ("get",)),
    ],
)
