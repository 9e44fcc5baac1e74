"""The resource, the two OpenShift objects made for it, and what the Machine Config Operator says of its pools."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from typing import Literal, Self

from pydantic import Field, ValidationError

from slipway_operator.core.crd import Column, definition
from slipway_operator.core.kinds import Kind, Ref
from slipway_operator.core.model import Json, Model, parse
from slipway_operator.core.objects import (
    OWNER_UID,
    annotate,
    annotations_of,
    condition_of,
    dig,
    is_true,
    labels_of,
    name_of,
)
from slipway_operator.core.selectors import LabelSelector
from slipway_operator.core.status import PREFIX, user_annotations
from slipway_operator.core.text import Duration

GROUP = "machineconfiguration.openshift.io"
MACHINE_CONFIG = Kind(api_version=f"{GROUP}/v1", name="MachineConfig", plural="machineconfigs", namespaced=False)
POOL = Kind(api_version=f"{GROUP}/v1", name="MachineConfigPool", plural="machineconfigpools", namespaced=False)
ROLE = f"{GROUP}/role"
WORKER = "worker"
MASTER = "master"
WORKER_LABEL = f"node-role.kubernetes.io/{WORKER}"
PROFILING = Kind(
    api_version="nodeobservability.olm.openshift.io/v1alpha2",
    name="NodeObservabilityMachineConfig",
    plural="nodeobservabilitymachineconfigs",
    namespaced=False,
)
FINALIZER = "NodeObservabilityMachineConfig"
POOL_NAME = "nodeobservability"
CONFIG_NAME = "10-crio-nodeobservability"
NODE_LABEL = f"node-role.kubernetes.io/{POOL_NAME}"
INHERITED = f"{PREFIX}inherited-generation"
"""Label on a resource that upstream's controller has served: the generation that it had when Slipway took over."""
PAUSED_BY_SLIPWAY = f"{PREFIX}paused-by-slipway"
"""Annotation on the pool, which tells Slipway's pause from a person's."""
_SWITCH = "ENABLE_PROFILE_UNIX_SOCKET=true"


@dataclass(frozen=True)
class PoolNode:
    name: str
    labels: dict[str, str]
    current: str = ""
    desired: str = ""
    state: str = ""
    reason: str = ""
    ready: bool = True
    hindrance: str = ""
    """Why the operator counts the node as unavailable even when it is Ready and has no update in hand."""

    @classmethod
    def of(cls, obj: Json) -> Self:
        said = annotations_of(obj)
        current, desired, state, reason = (
            said.get(f"{GROUP}/{key}", "") for key in ("currentConfig", "desiredConfig", "state", "reason")
        )
        troubles = ["cordoned"] if dig(obj, "spec", "unschedulable") else []
        for type_ in ("DiskPressure", "NetworkUnavailable"):
            troubles += [type_] if condition_of(obj, type_).get("status", "False") != "False" else []
        ready = is_true(obj, "Ready")
        return cls(name_of(obj), labels_of(obj), current, desired, state, reason, ready, ", ".join(troubles))

    @property
    def available(self) -> bool:
        return self.ready and not self.hindrance and self.runs(self.current)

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
    def paused_by_slipway(self) -> bool:
        return PAUSED_BY_SLIPWAY in annotations_of(self.obj)

    @property
    def is_observed(self) -> bool:
        return bool(self.count("observedGeneration") == dig(self.obj, "metadata", "generation"))

    @property
    def is_still(self) -> bool:
        """The operator will send no further node this pool's config.

        A sync that has listed a node sends it the config even after its label has gone, and writes the status last.
        So no count proves this. A pool's syncs take turns, though, and one that has seen the pause sends nothing.
        """
        return self.paused and (self.is_observed or not self.target)

    def max_unavailable(self, size: int) -> int:
        given = str(dig(self.obj, "spec", "maxUnavailable", default=1))
        number = int(digits) if (digits := given.removesuffix("%")).isdecimal() else 1
        return max(1, number * size // 100 if given.endswith("%") else number)

    @property
    def render_failure(self) -> str:
        failed = is_true(self.obj, "RenderDegraded")
        return (condition_of(self.obj, "RenderDegraded").get("message") or "no reason given") if failed else ""

    def count(self, field: str) -> int:
        return int(dig(self.obj, "status", field, default=0))

    def has_rendered(self, config: str) -> bool:
        sources = dig(self.obj, "spec", "configuration", "source", default=[])
        return bool(self.target) and any(source.get("name") == config for source in sources)

    def confirms(self, members: Sequence[PoolNode]) -> bool:
        """`Updated` alone proves nothing: it stays true for a while after a node or a config is added."""
        # The operator never calls a pool updated while one of its nodes is cordoned, whatever that node runs.
        hindered = any(node.hindrance for node in members)
        updated = (
            self.count("readyMachineCount") == len(members)
            and dig(self.obj, "status", "configuration", "name") == self.target
            and is_true(self.obj, "Updated")
        )
        return (
            all(node.runs(self.target) and node.ready for node in members)
            and self.count("machineCount") == self.count("updatedMachineCount") == len(members)
            and self.is_observed
            and (updated or hindered)
            and not (self.count("degradedMachineCount") or is_true(self.obj, "Degraded"))
        )

    def selects(self, node: PoolNode) -> bool:
        """Unlike elsewhere in Kubernetes, an empty selector matches nothing."""
        return bool(str(self._selector)) and self._selector.matches(node.labels)

    @cached_property
    def _selector(self) -> LabelSelector:
        try:
            return LabelSelector.model_validate(dig(self.obj, "spec", "nodeSelector", default={}))
        except ValidationError:
            return LabelSelector()


def pool_of(node: PoolNode, pools: Iterable[Pool]) -> str:
    """The pool that manages a node: master before a custom pool before worker. With two custom pools, none does."""
    names = {pool.name for pool in pools if pool.selects(node)}
    custom = names - {MASTER, WORKER}
    if len(custom) > 1 or node.labels.get("kubernetes.io/os") == "windows":
        return ""
    return MASTER if MASTER in names else min(custom or names, default="")


class Debug(Model):
    enable_crio_profiling: bool = Field(default=False, description="Serve CRI-O's profiles on its Unix socket.")


class ProfilingSpec(Model):
    node_selector: dict[str, str] = Field(description="The labels that a node must have. Empty selects every node.")
    debug: Debug = Debug()


class ProfilingCondition(Model):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str
    last_transition_time: datetime
    observed_generation: int = 0


class ProfilingStatus(Model):
    conditions: list[ProfilingCondition] = []
    last_reconcile: datetime | None = Field(json_schema_extra={"nullable": True})


class ProfilingOptions(Model):
    stall_timeout: Duration = Field(default=timedelta(minutes=30), alias=f"{PREFIX}stall-timeout")
    retry: str = Field(default="", alias=f"{PREFIX}retry")
    """A new value takes up a request that was cancelled."""


def spec_of(obj: Json) -> ProfilingSpec:
    return parse(ProfilingSpec, obj.get("spec", {}), at="spec")


def options_of(obj: Json) -> ProfilingOptions:
    given = {PREFIX + key: value for key, value in user_annotations(obj).items()}
    return parse(ProfilingOptions, given, at="metadata.annotations", exact=True)


def validate(obj: Json) -> None:
    spec_of(obj)
    options_of(obj)


def crd() -> Json:
    ready = '.status.conditions[?(@.type=="Ready")]'
    columns = [
        Column("Profiling", ".spec.debug.enableCrioProfiling", "boolean"),
        Column("Ready", f"{ready}.status"),
        Column("Reason", f"{ready}.reason"),
        Column("Age", ".metadata.creationTimestamp", "date"),
    ]
    return definition(PROFILING, ProfilingSpec, ProfilingStatus, columns=columns, names={"shortNames": ["nobmc"]})


def ownership(owner: Ref, worker_pool: Json) -> Json:
    """Metadata for the MachineConfig and the pool.

    With the resource as their only owner, a foreground deletion or a removed finalizer would let the garbage collector
    take the pool, and with it the rendered config that nodes still run. The worker pool, as a second owner, stops that.
    """
    anchor = Ref.to(POOL, worker_pool).as_owner() | {"controller": False}
    return {"labels": {ROLE: POOL_NAME, OWNER_UID: owner.uid}, "ownerReferences": [owner.as_owner(), anchor]}


def machine_config(metadata: Json) -> Json:
    drop_in = {
        "name": "10-mco-profile-unix-socket.conf",
        "contents": f'[Service]\nEnvironment="{_SWITCH}"',
    }
    config = {"ignition": {"version": "3.2.0"}, "systemd": {"units": [{"name": "crio.service", "dropins": [drop_in]}]}}
    return MACHINE_CONFIG.new(CONFIG_NAME, **metadata) | {"spec": {"config": config}}


def enables_profiling(config: Json | None) -> bool:
    units = dig(config, "spec", "config", "systemd", "units", default=[])
    drop_ins = [each for unit in units if unit.get("name") == "crio.service" for each in unit.get("dropins") or []]
    return any(_SWITCH in (each.get("contents") or "") for each in drop_ins)


def pausing(paused: bool) -> Json:
    return annotate({PAUSED_BY_SLIPWAY: "true" if paused else None}) | {"spec": {"paused": paused}}


def pool(metadata: Json, *, paused: bool = False) -> Json:
    source = {"apiVersion": MACHINE_CONFIG.api_version, "kind": MACHINE_CONFIG.name, "name": CONFIG_NAME}
    roles = {"key": ROLE, "operator": "In", "values": [WORKER, POOL_NAME]}
    pause = pausing(True) if paused else {"metadata": {}, "spec": {}}
    return POOL.new(POOL_NAME, **metadata, **pause["metadata"]) | {
        "spec": {
            "nodeSelector": {"matchLabels": {NODE_LABEL: ""}},
            "machineConfigSelector": {"matchExpressions": [roles]},
            "configuration": {"source": [source]},
            **pause["spec"],
        }
    }
