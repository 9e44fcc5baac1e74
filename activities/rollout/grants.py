"""What the worker needs, in the cluster that holds the nodes, to run any rollout."""

from slipway_operator.core.health import WORKLOAD_KINDS
from slipway_operator.core.health_checks import HEALTH_CHECK
from slipway_operator.core.kinds import BUDGET, CONFIG_MAP, DAEMON_SET, EVENT, JOB, LEASE, NAMESPACE, NODE, POD
from slipway_operator.core.node_task import NODE_TASK
from slipway_operator.core.rbac import EDIT, READ, Grant

_OWN = (*READ, "create", "delete")

ROLLOUT_GRANTS = (
    Grant(NODE, EDIT),
    Grant(POD, READ),
    Grant(POD, ("create",), "eviction"),
    Grant(BUDGET, READ),
    Grant(HEALTH_CHECK, ("list",)),
    Grant(DAEMON_SET, READ),
    *(Grant(kind, READ) for kind in WORKLOAD_KINDS.values()),
    Grant(NAMESPACE, ("get",), names=("kube-system",)),
    Grant(NAMESPACE, ("get",), at_home=True),
    Grant(EVENT, ("list",), at_home=True),
    Grant(CONFIG_MAP, ("get", "list", "create", "patch", "delete"), at_home=True),
    Grant(JOB, (*_OWN, "patch"), at_home=True),
    Grant(DAEMON_SET, ("create", "delete"), at_home=True),
    Grant(LEASE, _OWN, at_home=True),
    Grant(NODE_TASK, (*_OWN, "deletecollection"), at_home=True),
)
