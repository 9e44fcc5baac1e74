"""NodeRollouts: Slipway's own kind."""

from slipway_operator.activities.admission import admission_grants
from slipway_operator.activities.api import Api, Served
from slipway_operator.activities.node_rollout.driver import NodeRolloutDriver
from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT, RECORD, crds, options_of, spec_of
from slipway_operator.core.model import Json
from slipway_operator.core.rbac import COMMANDS_POLICY, MANAGE, Grant, status_of


def _validate(rollout: Json) -> None:
    spec_of(rollout, exact=True)
    options_of(rollout)


API = Api(
    name="node-rollout",
    served=[Served(NODE_ROLLOUT, _validate, needs_work=NodeRolloutDriver.needs_work, rollout=NodeRolloutDriver)],
    crds=crds,
    grants=[Grant(RECORD, MANAGE), status_of(RECORD), *admission_grants(COMMANDS_POLICY)],
)
