"""Reconfigurations: Slipway's own kind."""

from slipway_operator.activities.admission import admission_grants
from slipway_operator.activities.api import Api, Served
from slipway_operator.activities.kubeadm.models import OPERATION
from slipway_operator.activities.node_rollout.models import RECORD
from slipway_operator.activities.reconfigure.adoption import COREDNS_DEPLOYMENT
from slipway_operator.activities.reconfigure.driver import ReconfigurationDriver
from slipway_operator.activities.reconfigure.models import (
    PARTS,
    PROXY_WORKLOAD,
    RECONFIGURATION,
    crds,
    options_of,
    spec_of,
)
from slipway_operator.core.kinds import CONFIG_MAP, DAEMON_SET
from slipway_operator.core.model import Json
from slipway_operator.core.rbac import COMMANDS_POLICY, MANAGE, Grant, status_of


def _validate(reconfiguration: Json) -> None:
    spec_of(reconfiguration, exact=True)
    options_of(reconfiguration)


API = Api(
    name="reconfigure",
    served=[
        Served(RECONFIGURATION, _validate, needs_work=ReconfigurationDriver.needs_work, rollout=ReconfigurationDriver)
    ],
    crds=crds,
    grants=[
        Grant(RECORD, MANAGE),
        status_of(RECORD),
        *admission_grants(COMMANDS_POLICY),
        Grant(CONFIG_MAP, ("get", "patch"), names=tuple(part.config_map for part in PARTS)),
        Grant(DAEMON_SET, ("patch",), names=(PROXY_WORKLOAD.name,)),
        # CoreDNS's Deployment names its adopted edits.
        Grant(COREDNS_DEPLOYMENT.kind, ("get", "patch"), names=(COREDNS_DEPLOYMENT.name,)),
        Grant(CONFIG_MAP, ("get",), names=(COREDNS_DEPLOYMENT.name,)),
        Grant(OPERATION, ("list",)),  # No upgrade may be under way.
    ],
)
