"""NodeRollouts and NodeHooks for tests."""

from slipway_operator.activities.node_rollout.models import NODE_ROLLOUT
from slipway_operator.core.objects import name_of
from tests.support.rollouts import Rollout

WORKERS = {"matchExpressions": [{"key": "node-role.kubernetes.io/control-plane", "operator": "DoesNotExist"}]}


def echo(*words):
    return {"name": " ".join(words), "command": ["echo", *words]}


def node_rollout(lab, name="job", **spec):
    return Rollout(lab, lab.apply(NODE_ROLLOUT.new(name) | {"spec": spec}))


def boot_ids(lab):
    return {name_of(node): node["status"]["nodeInfo"]["bootID"] for node in lab.list("Node")}
