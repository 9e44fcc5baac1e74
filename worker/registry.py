"""The APIs that Slipway serves."""

from collections.abc import Sequence

from slipway_operator.activities.api import Api, Served
from slipway_operator.activities.dataplane import api as dataplane
from slipway_operator.activities.eks_anywhere import api as eks_anywhere
from slipway_operator.activities.fleet import api as fleet
from slipway_operator.activities.gardener import api as gardener
from slipway_operator.activities.kubeadm import api as kubeadm
from slipway_operator.activities.maintenance import api as maintenance
from slipway_operator.activities.node_observability import api as node_observability
from slipway_operator.activities.node_rollout import api as node_rollout
from slipway_operator.activities.reconfigure import api as reconfigure
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.workflows.dataplane import DataPlaneWorkflow, NodeWorkflow, RoleWorkflow
from slipway_operator.workflows.fleet import ClusterWorkflow, FleetWorkflow
from slipway_operator.workflows.gardener import ContainerRuntimeWorkflow
from slipway_operator.workflows.maintenance import PolicyWorkflow
from slipway_operator.workflows.node import MaintainNode
from slipway_operator.workflows.node_observability import ProfilingWorkflow
from slipway_operator.workflows.notification import Notify
from slipway_operator.workflows.rollout import workflow_named
from slipway_operator.workflows.stage import StageWorkflow

_WORKFLOWS: dict[str, Sequence[type]] = {
    maintenance.API.name: [PolicyWorkflow],
    fleet.API.name: [FleetWorkflow, ClusterWorkflow],
    node_observability.API.name: [ProfilingWorkflow],
    gardener.API.name: [ContainerRuntimeWorkflow],
    dataplane.API.name: [DataPlaneWorkflow, RoleWorkflow, NodeWorkflow],
}
"""Of the APIs that are not rollouts. A rollout's kinds all get the engine's workflow."""


def all_apis() -> tuple[Api, ...]:
    return (
        kubeadm.API,
        node_rollout.API,
        reconfigure.API,
        maintenance.API,
        fleet.API,
        eks_anywhere.API,
        node_observability.API,
        gardener.API,
        dataplane.API,
    )


def select_apis(names: Sequence[str]) -> tuple[Api, ...]:
    """No names means all of them."""
    known = [api.name for api in all_apis()]
    for name in names:
        if name not in known:
            raise BadInput(f"--apis: unknown API {name}.{did_you_mean(name, known)} Choose from {', '.join(known)}.")
    return tuple(api for api in all_apis() if not names or api.name in names)


def served_by(chosen: Sequence[Api]) -> list[Served]:
    return [served for api in chosen for served in api.served]


def workflows_of(apis: Sequence[Api]) -> list[type]:
    rollouts = [workflow_named(served.kind.name) for served in served_by(apis) if served.rollout]
    others = [each for api in apis for each in _WORKFLOWS.get(api.name, ())]
    return [StageWorkflow, MaintainNode, Notify, *rollouts, *others]
