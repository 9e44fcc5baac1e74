"""FleetRollouts, which work through ordinary rollouts in the hub's members."""

from functools import partial

from slipway_operator.activities.admission import admission_grants
from slipway_operator.activities.api import Api, Served
from slipway_operator.activities.fleet.member_sync import ClusterActivities
from slipway_operator.activities.fleet.models import FINALIZER, FLEET_ROLLOUT, crd
from slipway_operator.activities.fleet.promotion import validate
from slipway_operator.activities.fleet.steps import FleetActivities
from slipway_operator.core.kinds import CONFIG_MAP, SECRET
from slipway_operator.core.model import Json
from slipway_operator.core.objects import finalizers_of, is_deleting
from slipway_operator.core.rbac import EDIT, FLEET_POLICY, Grant
from slipway_operator.core.status import is_settled


def _needs_work(fleet: Json) -> bool:
    return FINALIZER in finalizers_of(fleet) if is_deleting(fleet) else not is_settled(fleet)


API = Api(
    name="fleet",
    served=[Served(FLEET_ROLLOUT, partial(validate, exact=True), _needs_work, steerable=True, unhurried=True)],
    crds=lambda: [crd()],
    grants=[
        Grant(SECRET, EDIT, at_home=True),
        Grant(CONFIG_MAP, ("get", "create", "patch"), at_home=True),
        *admission_grants(FLEET_POLICY),
    ],
    activities=lambda context: [FleetActivities(context), ClusterActivities(context)],
)
