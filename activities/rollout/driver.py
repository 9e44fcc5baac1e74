"""The base of every API's driver. `Contract` lists what one supplies."""

from slipway_operator.activities.rollout.contract import Contract
from slipway_operator.activities.rollout.node.run import NodeRun


class RolloutDriver(Contract[NodeRun]): ...
