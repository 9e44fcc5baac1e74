"""OpenShift's NodeObservabilityMachineConfig."""

from slipway_operator.activities.api import Api, Controller, Related, Served, Upstream
from slipway_operator.activities.node_observability import models
from slipway_operator.activities.node_observability.models import MACHINE_CONFIG, POOL, POOL_NAME, PROFILING
from slipway_operator.activities.node_observability.steps import ProfilingActivities, outdated, outdated_by_node
from slipway_operator.core.kinds import NODE
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig
from slipway_operator.core.rbac import EDIT, READ, Grant

_STOP = (
    "delete its Subscription and ClusterServiceVersion in {namespace}, or without OLM scale it to 0. "
    "NodeObservabilityRun then stops working"
)


def _if_managed(obj: Json) -> models.PoolNode | None:
    """Nodes that the Machine Config Operator does not manage cause no calls."""
    node = models.PoolNode.of(obj)
    return node if node.current else None


def _pool_mark(obj: Json) -> object:
    pool = models.Pool(obj)
    return dig(obj, "spec", "nodeSelector"), pool.target, pool.paused


API = Api(
    name="node-observability",
    served=[
        Served(
            kind=PROFILING,
            validate=models.validate,
            related=[
                Related(NODE, outdated_by_node, _if_managed, labels=models.WORKER_LABEL),
                Related(POOL, outdated, _pool_mark),
                # These two matter on a deletion. The second also catches up with what changed while no worker ran.
                Related(MACHINE_CONFIG, outdated, lambda _: None, labels=f"{models.ROLE}={POOL_NAME}"),
                Related(PROFILING, outdated, lambda _: True),
            ],
        )
    ],
    crds=lambda: [models.crd()],
    grants=[
        Grant(NODE, EDIT),
        Grant(MACHINE_CONFIG, (*READ, "create")),
        Grant(MACHINE_CONFIG, ("patch", "delete"), names=(models.CONFIG_NAME,)),
        Grant(POOL, (*READ, "create")),
        Grant(POOL, ("patch", "delete"), names=(POOL_NAME,)),
    ],
    activities=lambda context: [ProfilingActivities(context)],
    upstream=Upstream([Controller("node-observability-operator-controller-manager", _STOP)]),
)
