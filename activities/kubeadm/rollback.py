"""A rollback puts kept kubelets back, on one node or on a pool. It is stored as a custom workflow."""

from collections import Counter
from collections.abc import Mapping, Sequence

from slipway_operator.activities.kubeadm import actions
from slipway_operator.activities.kubeadm.models import ROLLBACKS
from slipway_operator.activities.kubeadm.rules import most_minors_behind
from slipway_operator.activities.kubeadm.steps import (
    DrainNode,
    KubeadmEnvironment,
    KubeadmStep,
    ReplaceKubelet,
    UncordonNode,
    group_of,
)
from slipway_operator.core.errors import BadInput, did_you_mean
from slipway_operator.core.model import Json
from slipway_operator.core.nodes import kubelet_version
from slipway_operator.core.objects import dig, labels_of, name_of
from slipway_operator.core.selectors import LabelSelector, Requirement
from slipway_operator.core.status import user_annotations
from slipway_operator.core.steps import OnNode, Step
from slipway_operator.core.text import some
from slipway_operator.core.versions import Version

_HOSTNAME = "kubernetes.io/hostname"


class LookForKeptKubelet(KubeadmStep):
    version: str

    def expand(self, environment: KubeadmEnvironment) -> list[Step]:
        return [OnNode.doing(actions.FindKeptKubelet(version=self.version))]


class PutKubeletBack(ReplaceKubelet):
    local: bool = True

    def action(self, environment: KubeadmEnvironment) -> actions.WithBinaries:
        patience = environment.options.ready_timeout
        return actions.RestoreKubelet(**environment.with_binaries(), version=self.version, patience=patience)


def procedure(written: list[KubeadmStep]) -> list[KubeadmStep]:
    """From the steps of a stored group. The search comes first, so that no node is drained for a kubelet it lacks."""
    return [
        *(LookForKeptKubelet(version=step.version) for step in written if isinstance(step, ReplaceKubelet)),
        *(PutKubeletBack(version=step.version) if isinstance(step, ReplaceKubelet) else step for step in written),
    ]


def is_rollback(operation: Json) -> bool:
    return user_annotations(operation).get("purpose") in ROLLBACKS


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
        selector = LabelSelector(match_expressions=[Requirement(key=_HOSTNAME, operator="In", values=values)])
        steps = [DrainNode(), PutKubeletBack(version=str(version)), UncordonNode()]
        groups.append({"spec": group_of(steps, selector).wire()})
    return {"custom": {"workflow": groups}}


def part_asked_for(rollback: Json, asked: Mapping[str, tuple[Json, Version]]) -> dict[str, Version]:
    """A stored rollback's nodes and versions, if it does nothing but what is asked, and all of it that is left."""
    stored = {
        (hostname, command["upgradeKubeletAndKubeactl"]["kubernetesVersion"])
        for group in dig(rollback, "spec", "custom", "workflow", default=[])
        for requirement in dig(group, "spec", "nodeSelector", "matchExpressions", default=[])
        for hostname in requirement.get("values", [])
        for command in dig(group, "spec", "template", "spec", "commands", default=[])
        if "upgradeKubeletAndKubeactl" in command
    }
    part = {
        name: version
        for name, (node, version) in asked.items()
        if (labels_of(node).get(_HOSTNAME), str(version)) in stored
    }
    left = {name for name, (node, version) in asked.items() if version < (kubelet_version(node) or version)}
    return part if len(part) == len(stored) and left <= part.keys() else {}
