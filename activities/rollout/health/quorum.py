"""Whether control planes are healthy: each one's Node, and the mirror pods of its API server and its etcd."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from slipway_operator.core.health import NodeBaseline
from slipway_operator.core.model import Json
from slipway_operator.core.objects import dig, is_true, labels_of, name_of

NAMESPACE = "kube-system"
PODS = "component in (etcd,kube-apiserver)"


@dataclass(frozen=True)
class ControlPlanes:
    nodes: dict[str, Json]
    pods: dict[str, dict[str, Json]]
    """By node and component."""

    @classmethod
    def of(cls, nodes: Iterable[Json], pods: Iterable[Json]) -> Self:
        by_name = {name_of(node): node for node in nodes}
        by_node: dict[str, dict[str, Json]] = {name: {} for name in by_name}
        for pod in pods:
            by_node.get(dig(pod, "spec", "nodeName"), {})[labels_of(pod)["component"]] = pod
        return cls(by_name, by_node)

    @property
    def has_external_etcd(self) -> bool:
        """No control plane has a pod of etcd, and an API server names its servers."""
        specs = [(component, pod["spec"]) for pods in self.pods.values() for component, pod in pods.items()]
        words = (
            word for _, spec in specs for key in ("command", "args") for word in spec["containers"][0].get(key, ())
        )
        return all(component != "etcd" for component, _ in specs) and any("--etcd-servers" in word for word in words)

    def containers(self, node: str) -> dict[str, str]:
        return {component: _container_id(pod) for component, pod in self.pods.get(node, {}).items()}

    def ailment(self, node: str, before: NodeBaseline | None = None) -> str:
        """What one control plane runs, all should. So a stopped member is missed, and an external etcd is not."""
        if not is_true(self.nodes[node], "Ready"):
            return "is not Ready"
        before = before or NodeBaseline()
        rebooted = before.boot_id not in ("", dig(self.nodes[node], "status", "nodeInfo", "bootID"))
        for component in sorted({each for pods in self.pods.values() for each in pods} | before.containers.keys()):
            pod = self.pods[node].get(component)
            if pod is None or not is_true(pod, "Ready"):
                return f"has no ready {component}"
            if rebooted and _container_id(pod) and _container_id(pod) == before.containers.get(component):
                return f"has not reported on its {component} since it booted"
        return ""

    def ailing(self, but: str = "") -> dict[str, str]:
        return {node: why for node in sorted(self.nodes) if node != but and (why := self.ailment(node))}


def _container_id(pod: Json) -> str:
    return str((dig(pod, "status", "containerStatuses") or [{}])[0].get("containerID", ""))
