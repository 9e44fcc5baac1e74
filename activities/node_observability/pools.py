"""What OpenShift's Machine Config Operator says of nodes and pools, and when to believe it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from pydantic import ValidationError

from slipway_operator.core.kinds import Kind
from slipway_operator.core.model import Json
from slipway_operator.core.objects import annotations_of, condition_of, dig, is_true, labels_of, name_of
from slipway_operator.core.selectors import LabelSelector

GROUP = "machineconfiguration.openshift.io"
MACHINE_CONFIG = Kind(api_version=f"{GROUP}/v1", name="MachineConfig", plural="machineconfigs", namespaced=False)
POOL = Kind(api_version=f"{GROUP}/v1", name="MachineConfigPool", plural="machineconfigpools", namespaced=False)
ROLE = f"{GROUP}/role"
WORKER, MASTER = "worker", "master"
WORKER_LABEL = f"node-role.kubernetes.io/{WORKER}"


@dataclass(frozen=True)
class Node:
    name: str
    labels: dict[str, str]
    current: str = ""
    desired: str = ""
    state: str = ""
    reason: str = ""
    ready: bool = True

    @classmethod
    def of(cls, obj: Json) -> Self:
        said = annotations_of(obj)
        current, desired, state, reason = (
            said.get(f"{GROUP}/{key}", "") for key in ("currentConfig", "desiredConfig", "state", "reason")
        )
        return cls(name_of(obj), labels_of(obj), current, desired, state, reason, is_true(obj, "Ready"))

    @property
    def degraded(self) -> bool:
        return self.state in ("Degraded", "Unreconcilable")

    def runs(self, config: str) -> bool:
        return bool(config) and self.current == self.desired == config and self.state == "Done"

    def configs_from(self, pool: str) -> set[str]:
        """Those of its current and desired configs that were rendered for that pool."""
        return {config for config in (self.current, self.desired) if config.rpartition("-")[0] == f"rendered-{pool}"}


@dataclass(frozen=True)
class Pool:
    obj: Json

    @property
    def name(self) -> str:
        return name_of(self.obj)

    @property
    def target(self) -> str:
        """The rendered config that its nodes should run. Empty until there is one."""
        return str(dig(self.obj, "spec", "configuration", "name", default=""))

    @property
    def paused(self) -> bool:
        return bool(dig(self.obj, "spec", "paused"))

    @property
    def render_failure(self) -> str:
        failed = is_true(self.obj, "RenderDegraded")
        return (condition_of(self.obj, "RenderDegraded").get("message") or "no reason given") if failed else ""

    def count(self, field: str) -> int:
        return int(dig(self.obj, "status", field, default=0))

    def has_rendered(self, config: str) -> bool:
        sources = dig(self.obj, "spec", "configuration", "source", default=[])
        return bool(self.target) and any(source.get("name") == config for source in sources)

    def confirms(self, members: Sequence[Node]) -> bool:
        """`Updated` alone proves nothing: it stays true for a while after a node or a config is added."""
        counts = {self.count(field) for field in ("machineCount", "updatedMachineCount", "readyMachineCount")}
        return (
            all(node.runs(self.target) and node.ready for node in members)
            and counts == {len(members)}
            and self.count("observedGeneration") == dig(self.obj, "metadata", "generation")
            and dig(self.obj, "status", "configuration", "name") == self.target
            and is_true(self.obj, "Updated")
            and not (self.count("degradedMachineCount") or is_true(self.obj, "Degraded"))
        )

    def selects(self, node: Node) -> bool:
        """Unlike elsewhere in Kubernetes, an empty selector matches nothing."""
        return bool(self._selector.match_labels or self._selector.match_expressions) and self._selector.matches(
            node.labels
        )

    @cached_property
    def _selector(self) -> LabelSelector:
        try:
            return LabelSelector.model_validate(dig(self.obj, "spec", "nodeSelector", default={}))
        except ValidationError:
            return LabelSelector()


def pool_of(node: Node, pools: Iterable[Pool]) -> str:
    """The pool that manages a node: master before a custom pool before worker. With two custom pools, none does."""
    names = {pool.name for pool in pools if pool.selects(node)}
    custom = names - {MASTER, WORKER}
    if len(custom) > 1 or node.labels.get("kubernetes.io/os") == "windows":
        return ""
    return MASTER if MASTER in names else min(custom or names, default="")
