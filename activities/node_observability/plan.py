"""The cluster as it was observed once, and what the resource should do about it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from slipway_operator.activities.node_observability.models import (
    CONFIG_NAME,
    FINALIZER,
    INHERITED,
    NODE_LABEL,
    POOL_NAME,
    PROFILING,
    WORKER,
    Pool,
    PoolNode,
    pausing,
    pool_of,
    spec_of,
    validate,
)
from slipway_operator.core.errors import BadInput
from slipway_operator.core.kinds import Ref
from slipway_operator.core.model import Json
from slipway_operator.core.objects import (
    OWNER_UID,
    condition_of,
    controller_of,
    dig,
    finalizers_of,
    is_deleting,
    labels_of,
    name_of,
)


class Goal(StrEnum):
    ENABLE = "enable"
    DISABLE = "disable"
    DELETE = "delete"
    LEAVE = "leave"
    """The resource is going, and nothing in the cluster is its own."""
    REFUSE = "refuse"
    AWAIT_OPERATOR = "await-operator"

    @property
    def acts(self) -> bool:
        return self in (Goal.ENABLE, Goal.DISABLE, Goal.DELETE)


@dataclass(frozen=True)
class Snapshot:
    owner: Ref
    resources: list[Json]
    """Every NodeObservabilityMachineConfig."""
    nodes: list[PoolNode]
    pools: dict[str, Pool]
    configs: dict[str, Json]
    """The metadata of every MachineConfig."""
    built_in: bool = False
    """The worker pool's own config turns profiling on, so moving a node would gain nothing."""
    with_setting: frozenset[str] = frozenset()
    """The rendered configs in use that turn profiling on. A pool's target says nothing of what its nodes run."""

    @cached_property
    def resource(self) -> Json:
        """Empty when it is gone."""
        return next((each for each in self.resources if _uid(each) == self.owner.uid), {})

    @cached_property
    def goal(self) -> Goal:
        if not self.resource:
            return Goal.DELETE if self.owner.uid in map(maker_of, self.shared) else Goal.LEAVE
        if is_deleting(self.resource):
            return Goal.LEAVE if self._conflict or not self.pools else Goal.DELETE
        if self.refusal:
            return Goal.REFUSE
        if WORKER not in self.pools:
            return Goal.AWAIT_OPERATOR
        return Goal.ENABLE if spec_of(self.resource).debug.enable_crio_profiling else Goal.DISABLE

    @cached_property
    def refusal(self) -> str:
        try:
            validate(self.resource)
        except BadInput as error:
            return str(error)
        return self._conflict

    @property
    def shared(self) -> list[Json]:
        """Whichever exist of the MachineConfig and the pool, which have fixed names."""
        pool = self.pools.get(POOL_NAME)
        return [obj for obj in (self.configs.get(CONFIG_NAME), pool and pool.obj) if obj]

    @cached_property
    def _conflict(self) -> str:
        """The fixed names belong to the resource that made the objects, or else to the one that came first."""
        makers = [maker_of(obj) for obj in self.shared]
        if "" in makers:
            return (
                f"MachineConfigPool {POOL_NAME} or MachineConfig {CONFIG_NAME} exists, and no {PROFILING.name} made it."
                "\nSlipway will not take it over. Remove it once no node uses it."
            )

        def precedence(each: Json) -> tuple[object, ...]:
            made = [maker != _uid(each) for maker in makers]
            return made, FINALIZER not in finalizers_of(each), each["metadata"]["creationTimestamp"], name_of(each)

        holder = min(self.resources, key=precedence)
        if _uid(holder) == self.owner.uid:
            return ""
        return (
            f"A cluster can have only one {PROFILING.name}, and {name_of(holder)} came first.\n"
            f"Both would use MachineConfigPool {POOL_NAME}, so this one does nothing while {name_of(holder)} exists.\n"
            f"Delete this one and edit the spec.nodeSelector of {name_of(holder)}."
        )

    @cached_property
    def selected(self) -> dict[str, str]:
        """The nodes that should profile, each with its home pool."""
        if self.goal != Goal.ENABLE:
            return {}
        selector = spec_of(self.resource).node_selector.items()
        return {node.name: home_of(node, self.pools.values()) for node in self.nodes if selector <= node.labels.items()}

    @cached_property
    def inherited(self) -> str:
        """The generation, if the spec is still the one that upstream served. Upstream's conditions name none."""
        generation = str(dig(self.resource, "metadata", "generation"))
        conditions = dig(self.resource, "status", "conditions", default=[])
        upstreams = conditions and not any("observedGeneration" in each for each in conditions)
        marked = labels_of(self.resource).get(INHERITED, generation if upstreams else "")
        return generation if self.goal == Goal.ENABLE and marked == generation else ""

    @cached_property
    def labelled(self) -> set[str]:
        return {node.name for node in self.nodes if NODE_LABEL in node.labels}

    @cached_property
    def kept(self) -> set[str]:
        """Upstream leaves its label on nodes that Slipway would release. Taking over must not reboot those."""
        chosen = {name for name, pool in self.selected.items() if pool == WORKER}
        return self.labelled - chosen if self.inherited else set()

    @cached_property
    def wanted(self) -> set[str]:
        """Only workers can move: a master ignores the label, and a node in two custom pools is no longer managed."""
        names = self.kept | (self.selected.keys() & self.labelled if self.built_in else self.selected.keys())
        return {node.name for node in self.nodes if node.name in names and home_of(node, self.pools.values()) == WORKER}

    @property
    def mislabelled(self) -> list[str]:
        return sorted(self.labelled ^ (self.wanted | self.kept)) if self.goal.acts else []

    def relabel(self, node: Json) -> Json:
        return {"metadata": {"labels": {NODE_LABEL: "" if name_of(node) in self.wanted else None}}}

    @property
    def needs_pool(self) -> bool:
        """The MachineConfig or the pool must be created, or adopted from a resource that is gone."""
        makers = [maker_of(obj) for obj in self.shared]
        return bool(self.wanted) and makers != [self.owner.uid] * 2

    @cached_property
    def leaving(self) -> list[PoolNode]:
        """Nodes that should not profile, but run the pool's rendered config or are about to."""
        staying = self.wanted | self.kept
        return [node for node in self.nodes if node.configs_from(POOL_NAME) and node.name not in staying]

    @cached_property
    def returning(self) -> list[PoolNode]:
        """The nodes that leave, and any that got its old config back during an update, which it ends first."""
        if POOL_NAME not in self.pools or not self.is_emptying:
            return self.leaving
        turned = [node for node in self.members(WORKER) if node.state == "Working" and node.current == node.desired]
        return self.leaving + [node for node in turned if node not in self.leaving]

    @property
    def is_emptying(self) -> bool:
        """Every node must leave the pool, and has not yet been seen to for this spec."""
        ready = condition_of(self.resource, "Ready")
        generation = dig(self.resource, "metadata", "generation")
        seen = ready.get("reason") == "Disabled" and ready.get("observedGeneration", generation) == generation
        return self.goal == Goal.DELETE or (self.goal == Goal.DISABLE and not seen)

    @property
    def must_pause(self) -> bool:
        """The pool takes in the worker configs, so it would release whatever a paused worker pool holds back."""
        return self.is_emptying or (WORKER in self.pools and self.pools[WORKER].paused)

    @property
    def pause_patch(self) -> Json:
        """Empty when the pool is as it should be. A pause that a person set is never lifted."""
        pool = self.pools.get(POOL_NAME)
        if not (pool and (self.goal.acts or maker_of(pool.obj) == self.owner.uid)):
            return {}
        is_wrong = not pool.paused if self.must_pause else pool.paused_by_slipway
        return pausing(self.must_pause) if is_wrong else {}

    @property
    def has_work(self) -> bool:
        return bool(self.needs_pool or self.pause_patch or self.mislabelled)

    def members(self, pool: str) -> list[PoolNode]:
        return [node for node in self.nodes if pool_of(node, self.pools.values()) == pool]


def home_of(node: PoolNode, pools: Iterable[Pool]) -> str:
    """The pool that a node is in when it does not profile."""
    return pool_of(node, (pool for pool in pools if pool.name != POOL_NAME))


def maker_of(obj: Json) -> str:
    """The uid of the resource that made an object. The label outlasts the owner reference in some deletions."""
    controller = controller_of(obj) or {}
    return labels_of(obj).get(OWNER_UID, controller["uid"] if controller.get("kind") == PROFILING.name else "")


def is_astray(node: PoolNode, resource: Json) -> bool:
    """A quick test, without a whole snapshot, of whether a node may give a settled resource work."""
    enabled = bool(dig(resource, "spec", "debug", "enableCrioProfiling"))
    selected = enabled and dig(resource, "spec", "nodeSelector", default={}).items() <= node.labels.items()
    profiles = bool(node.configs_from(POOL_NAME))
    return not selected == (NODE_LABEL in node.labels) == profiles or (profiles and node.degraded)


def _uid(obj: Json) -> str:
    return str(obj["metadata"]["uid"])
