"""The custom Operation that puts old kubelets back, on one node or on a pool."""

from collections import Counter
from collections.abc import Mapping, Sequence

from slipway_operator.activities.kubeadm.rules import most_minors_behind
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.model import Json
from slipway_operator.core.objects import labels_of, name_of
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

_HOSTNAME = "kubernetes.io/hostname"


def nodes_asked_for(everyone: Sequence[Json], names: Sequence[str], selector: str) -> list[Json]:
    known = {name_of(node) for node in everyone}
    for name in sorted(set(names) - known):
        raise BadInput(f"--node: the cluster has no node {name}.{did_you_mean(name, known)}")
    try:
        pool = LabelSelector.parse(selector)
    except ValueError as error:
        raise BadInput(f"--selector: {error}.") from None
    found = [node for node in everyone if (name_of(node) in names if names else pool.matches(labels_of(node)))]
    if not found:
        raise BadInput(f"--selector: no node matches {pool}. Check the nodes' labels.")
    return found


def rollback_spec(wanted: Mapping[str, Version], everyone: Sequence[Json], api_servers: Sequence[Version]) -> Json:
    """One group for each version. A group selects by label, so each node's hostname must be its own."""
    hostnames = {name_of(node): labels_of(node).get(_HOSTNAME, "") for node in everyone}
    users = Counter(hostnames.values())
    if unclear := [node for node in wanted if not hostnames[node] or users[hostnames[node]] > 1]:
        raise BadInput(f"The label {_HOSTNAME} does not single out {some(unclear)}. Make it unique.")
    groups = []
    for version in sorted(set(wanted.values())):
        for server in api_servers:
            if not 0 <= server.minor - version.minor <= most_minors_behind(server):
                raise BadInput(f"The skew policy allows no kubelet {version} beside the API server {server}.")
        values = sorted(hostnames[node] for node in wanted if wanted[node] == version)
        kubelet = {"upgradeKubeletAndKubeactl": {"kubernetesVersion": str(version), "local": True}}
        group = {
            "nodeSelector": {"matchExpressions": [{"key": _HOSTNAME, "operator": "In", "values": values}]},
            "template": {"spec": {"commands": [{"kubectlDrain": {}}, kubelet, {"kubectlUncordon": {}}]}},
        }
        groups.append({"spec": group})
    return {"custom": {"workflow": groups}}
